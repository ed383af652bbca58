"""JAX is not to take 75% of a GPU's memory. A stand-in plugin shows what CUDA's would see."""

import json
import os
import subprocess
import sys

import pytest

from ggnb._backends.jax.settings import _MEMORY_SETTINGS, _PREALLOCATE

PLUGIN = """
from jaxlib import xla_client

def initialize():
    global options
    options = xla_client.generate_pjrt_gpu_plugin_options()
"""
PROGRAM = f"""
import json, os, ggnb as gg
{{}}
from jax_plugins import looking
print(json.dumps([looking.options.get("preallocate"), os.environ.get("{_PREALLOCATE}")]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "users", "seen"),
    [
        ("gg.run(gg.ops.tensor([1.0]), backend='jax')", {}, [False, None]),
        ("gg.to_jax(gg.ops.tensor([1.0]))", {}, [False, None]),
        ("gg.to_jax(gg.ops.tensor([1.0]))", {_PREALLOCATE: "true"}, [True, "true"]),
        ("gg.to_jax(gg.ops.tensor([1.0]))", {"XLA_CLIENT_MEM_FRACTION": ".5"}, [None, None]),
    ],
)
def test_only_the_plugins_are_told_not_to_preallocate(tmp_path, call, users, seen):
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins" / "looking.py").write_text(PLUGIN)
    environment = {k: v for k, v in os.environ.items() if k not in _MEMORY_SETTINGS}
    command = [sys.executable, "-c", PROGRAM.format(call)]
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment | users)
    assert json.loads(printed) == seen
