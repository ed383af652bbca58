"""Importing the package, in a new interpreter each time."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from benchmarks.harness import Pair, Seconds, job

_CODE = "from time import perf_counter as now; start = now(); import {}; print(now() - start)"


@job(
    "import",
    "`import ggnb`, and the first use of `gg.load`",
    peer="`import numpy`",
    target=2.0,
    rounds=15,
)
def import_time() -> Iterator[Pair]:
    """Both sides have cached bytecode, as after an install, even in a checkout."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}

        def timed(module: str) -> Seconds:
            command = [sys.executable, "-c", _CODE.format(module)]
            return Seconds(subprocess.check_output(command, env=environment))

        yield Pair(lambda: timed("ggnb; ggnb.load"), lambda: timed("numpy"))
