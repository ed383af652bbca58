"""New environments outside the checkout, and the job that must work in each."""

import os
import subprocess
import venv

from support import models

MAIN_JOB = """
import sys, ggnb as gg
from pathlib import Path
from ggnb._base.assets import built
assert gg.__file__.startswith(str(Path(sys.prefix).parent)), gg.__file__
assert built("_course/01-tour.ipynb", "").is_file()
assert Path(sys.prefix, "etc/jupyter/jupyter_server_config.d/ggnb.json").is_file()
recording = gg.record(sys.argv[1:], out="run.ggtrace")
trace = recording.first()
gg.check(recording).raise_if_failed(strict=True)
gg.audit(recording, backend="native").raise_if_failed(strict=True)
best = {int(gg.run(trace.graph, backend=b)[-1].numpy().argmax()) for b in ("jax", "reference")}
assert best == {trace[-1].numpy().argmax()}
assert "render" in gg.show(trace)._esm
gg.save(trace, "run.html")
print("done")
"""


def run(*command, cwd, env=None):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    return done.stdout


def new_python(folder):
    venv.create(folder / "venv", with_pip=True)
    return folder / "venv" / "bin" / "python"


def without_tools(python):
    """Variables under which there is no compiler and no Node."""
    return os.environ | {"PATH": str(python.parent)}


def do_the_main_job(python, folder):
    command = models.decode_command(models.tiny_models("llama-dense")["llama-dense"])
    bare = without_tools(python)
    assert run(python, "-c", MAIN_JOB, *command, cwd=folder, env=bare) == "done\n"
    assert run(python.with_name("ggnb"), "check", "run.ggtrace", cwd=folder, env=bare)
