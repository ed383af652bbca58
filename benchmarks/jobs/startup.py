"""Importing the package, in a new interpreter each time."""

import subprocess
import sys
from collections.abc import Iterator

from benchmarks.harness import Pair, Seconds, job


def _import(module: str) -> Seconds:
    code = f"from time import perf_counter as now; t = now(); import {module}; print(now() - t)"
    return Seconds(subprocess.check_output([sys.executable, "-c", code]))


@job("import", "`import ggnb`", peer="`import numpy`", target=2.0, rounds=15)
def import_time() -> Iterator[Pair]:
    yield Pair(lambda: _import("ggnb"), lambda: _import("numpy"))
