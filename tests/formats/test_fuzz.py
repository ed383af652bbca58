import os
import subprocess
import sys

import pytest
from formats.fuzzing import SEEDS

from support import needs

COMPARED = ("vulkan", "splits", "listings", "logits")  # so each case takes longer


@pytest.mark.slow
@pytest.mark.parametrize("kind", SEEDS)
def test_a_damaged_file_gives_a_result_or_an_error(kind, tmp_path, exhaustive):
    count = ((150, 3000) if kind in COMPARED else (500, 10_000))[bool(exhaustive)]
    command = [sys.executable, "-m", "formats.fuzzing", kind, str(count), tmp_path]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    tests = needs.ROOT / "tests"
    done = subprocess.run(command, cwd=tests, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, f"{tmp_path / 'case'}:\n{done.stderr}"
    opened, refused = map(int, done.stdout.split())
    print(f"{kind}: {opened} opened, {refused} refused")
    assert min(opened, refused) > count / 100  # the damage reaches both outcomes
