"""Runs the jobs, and prints a Markdown table. Exits 1 if a target is missed or a job cannot run."""

import argparse
import importlib
import os
import pkgutil
import platform
import re
import sys
import traceback
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from benchmarks import jobs
from benchmarks.harness import JOBS, THREADS, Job, Timing
from ggnb import _native

_COLUMNS = ("Job", "Peer", "ggnb", "Peer's time", "Ratio (range)", "Target", "Result")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("jobs", nargs="*", help="names, their beginnings, or globs; default: all")
    parser.add_argument("--list", action="store_true", help="name the jobs, and run none")
    parser.add_argument("--rounds", type=int, help="how often to time each side")
    arguments = parser.parse_args()

    for module in pkgutil.iter_modules(jobs.__path__):
        importlib.import_module(f"{jobs.__name__}.{module.name}")
    chosen = {}
    for pattern in arguments.jobs or ["*"]:
        found = [name for name in JOBS if fnmatchcase(name, f"{pattern}*")]
        if not found:
            parser.error(f"no job is called {pattern!r}; the jobs are {', '.join(JOBS)}")
        chosen |= {name: JOBS[name] for name in ([pattern] if pattern in JOBS else found)}
    if arguments.list:
        print("\n".join(f"{job.name:28}{job.title}" for job in chosen.values()))
        return 0

    _pin()
    print(f"{_machine()}\n\n{_row(*_COLUMNS)}\n{_row(*['---'] * len(_COLUMNS))}", flush=True)
    well = [_report(job, arguments.rounds) for job in chosen.values()]
    return 0 if all(well) else 1


def _pin() -> None:
    """Hold every peer and child process to the same cores, however it counts its threads."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREADS])


def _machine() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text() if info.exists() else "")
    return (
        f"{model[1] if model else platform.processor()}, {THREADS} of {os.cpu_count()} cores, "
        f"{_native.targets()[-1]} kernels; {platform.system()} {platform.machine()}, "
        f"Python {platform.python_version()}. Load average at the start: {os.getloadavg()[0]:.1f}."
    )


def _report(job: Job, rounds: int | None) -> bool:
    """Print the job's row, and say whether all is well."""
    target = "" if job.target is None else f"≤ {job.target:g}"
    try:
        timing = job.measure(rounds)
    except (Exception, pytest.skip.Exception, pytest.fail.Exception) as error:
        if isinstance(error, Exception):
            traceback.print_exc()
        print(_row(job.title, job.peer, "", "", "", target, f"not run: {error}"), flush=True)
        return False
    met = job.target is None or timing.ratio <= job.target
    verdict = "" if job.target is None else "met" if met else "**missed**"
    result = "; ".join(filter(None, (verdict, timing.note)))
    print(_row(job.title, job.peer, *_figures(timing), target, result), flush=True)
    return met


def _figures(timing: Timing) -> tuple[str, str, str]:
    def duration(seconds: float) -> str:
        return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"

    ratio = f"{timing.ratio:.3g} ({timing.lowest:.3g} to {timing.highest:.3g})"
    return duration(timing.ours), duration(timing.peer), ratio


def _row(*cells: str) -> str:
    return f"| {' | '.join(' '.join(cell.split()) for cell in cells)} |"


if __name__ == "__main__":
    sys.exit(main())
