"""Each way of installing, into a new environment outside the checkout.

Every test builds ggnb and installs its dependencies, so only the sdist's wheel is tried without
`--exhaustive`, and that borrows the dependencies of the environment that runs the tests.
"""

import os
import site
import subprocess
import sys
import tarfile
import venv

import pytest

from support import models, needs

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


def do_the_main_job(python, model, folder):
    bare = os.environ | {"PATH": str(python.parent)}  # no compiler, no Node
    assert (
        run(python, "-c", MAIN_JOB, *models.decode_command(model), cwd=folder, env=bare) == "done\n"
    )
    assert run(python.with_name("ggnb"), "check", "run.ggtrace", cwd=folder, env=bare)


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    needs.module("build")
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--sdist", "-o", folder, needs.ROOT, cwd=folder)
    return next(folder.glob("*.tar.gz"))


@pytest.fixture
def unpacked(sdist, tmp_path):
    with tarfile.open(sdist) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / sdist.name.removesuffix(".tar.gz")


def pytest_generate_tests(metafunc):
    if "way" in metafunc.fixturenames:
        full = metafunc.config.getoption("--exhaustive")
        ways = ["wheel", "sdist", "git", "binder", "editable"]
        metafunc.parametrize("way", ways if full else ["wheel"])


@pytest.mark.xdist_group("install")
def test_the_main_job_runs_after_installing(way, sdist, unpacked, tmp_path, exhaustive):
    needs.program("npm")
    model = models.tiny_models("llama-dense")["llama-dense"]
    python = new_python(tmp_path)
    install = [python, "-m", "pip", "install"]
    if way == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", sdist, cwd=tmp_path)
        options = ["--only-binary=:all:"] if exhaustive else ["--no-deps"]
        bare = os.environ | {"PATH": str(python.parent)}
        run(*install, *options, next(tmp_path.glob("ggnb-*.whl")), cwd=tmp_path, env=bare)
        if not exhaustive:
            packages = next(python.parents[1].glob("lib/*/site-packages"))
            (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    elif way == "binder":
        path = f"{python.parent}{os.pathsep}{os.environ['PATH']}"
        run("bash", "binder/postBuild", cwd=unpacked, env=os.environ | {"PATH": path})
    elif way == "editable":
        run(*install, "--editable", unpacked, cwd=tmp_path)
    else:
        run(*install, sdist if way == "sdist" else f"git+{needs.ROOT.as_uri()}", cwd=tmp_path)
    do_the_main_job(python, model, tmp_path)


@pytest.mark.xdist_group("install")
@pytest.mark.parametrize(
    ("programs", "message"),
    [((), "apt install g++"), (("c++", "as", "ld"), "Node.js 20 or newer")],
    ids=["compiler", "node"],
)
def test_a_missing_build_tool_is_named(unpacked, tmp_path, programs, message):
    (tools := tmp_path / "bin").mkdir()
    for name in ("make", "sh", "uname", *programs):
        (tools / name).symlink_to(needs.program(name))
    hidden = {"PATH": str(tools)} | ({} if programs else {"CXX": "no-such-compiler"})
    command = [needs.program("cmake"), "-S", unpacked, "-B", tmp_path / "build"]
    done = subprocess.run(command, env=hidden, capture_output=True, text=True)
    assert done.returncode != 0
    assert message in " ".join(done.stderr.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "call", "extra"),
    [
        ("torch", "gg.from_torch(None)", "[torch]"),
        ("transformers", "gg.from_transformers('a/b', prompt='c')", "[torch]"),
        ("jupyterlab", "sys.exit(main(['demo']))", "[lab]"),
    ],
)
def test_a_missing_extra_is_named(tmp_path, module, call, extra):
    code = f"import sys, ggnb as gg; from ggnb._cli import main; sys.modules[{module!r}] = None; "
    done = subprocess.run(
        [sys.executable, "-c", code + call], cwd=tmp_path, capture_output=True, text=True
    )
    assert extra in done.stderr.splitlines()[-1]
