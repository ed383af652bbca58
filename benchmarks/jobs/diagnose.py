"""Auditing and checking a recording, and diagnosing a long run."""

import functools
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import ggnb as gg
from benchmarks.harness import Pair, Seconds, job
from benchmarks.jobs.recording import completion

_PLAIN = "plain llama-completion"


def _diagnosed(diagnose: Callable[[Path], gg.Report]) -> Iterator[Pair]:
    """Our side starts from the file's path; the peer is a whole run of the recorded program."""
    command = completion()
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "run.ggtrace")
        gg.record(command, out=out)
        yield Pair(
            lambda: diagnose(out).raise_if_failed(strict=True),
            lambda: subprocess.run(command, capture_output=True, check=True),
        )


@job(
    "audit-reference", "Audit 64 tokens on the reference alone", peer=_PLAIN, target=10.0, rounds=5
)
def audit() -> Iterator[Pair]:
    yield from _diagnosed(functools.partial(gg.audit, backend="reference"))


@job("audit-native", "The same on the native backend alone", peer=_PLAIN, target=10.0, rounds=5)
def audit_native() -> Iterator[Pair]:
    yield from _diagnosed(functools.partial(gg.audit, backend="native"))


@job("check", "Check that recording", peer=_PLAIN, target=None, rounds=5)
def check() -> Iterator[Pair]:
    yield from _diagnosed(gg.check)


@job("diagnose-long", "Diagnose 500 tokens with context shifts", peer=_PLAIN, target=None, rounds=1)
def long_run() -> Iterator[Pair]:
    """It takes minutes, so our side runs only once, while its memory and disk are sampled."""
    from support import footprint, models, recordings

    command = recordings.shifting_command(models.smollm2_gguf("Q8_0"), tokens=500, context=128)
    with tempfile.TemporaryDirectory() as folder:
        diagnosis = [sys.executable, "-m", "ggnb", "diagnose", "--", *command]
        used = footprint.measured(diagnosis, Path(folder))
    if used.status:
        raise RuntimeError(used.stdout)
    yield Pair(
        lambda: Seconds(used.seconds),
        lambda: subprocess.run(command, capture_output=True, check=True),
        f"{used.memory / 1e6:.0f} MB of memory, {used.disk / 1e6:.0f} MB of disk",
    )
