"""The commands as whole processes, from start to exit, on a prompt of 64 tokens."""

import functools
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import ggnb as gg
from benchmarks.harness import Pair, job
from benchmarks.jobs.recording import PROMPT, completion

GGNB = [sys.executable, "-m", "ggnb"]

_PLAIN = "the program"
_RUN_ONCE = """
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
ids = transformers.AutoTokenizer.from_pretrained(sys.argv[1])(sys.argv[2], return_tensors="pt")
with torch.no_grad():
    model(**ids)
"""


def _process(*command: object) -> Callable[[], object]:
    """A diagnosis that is not "ok" fails the job."""
    words = list(map(str, command))
    return functools.partial(
        subprocess.run, words, stdin=subprocess.DEVNULL, capture_output=True, check=True
    )


@job("command-record", "`ggnb record`", peer=_PLAIN, target=1.3, rounds=15)
def record() -> Iterator[Pair]:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "run.ggtrace")
        yield Pair(
            _process(*GGNB, "record", "-o", out, "--", *completion()), _process(*completion())
        )


def _audit(program: list[str]) -> Iterator[Pair]:
    with tempfile.TemporaryDirectory() as folder:
        path = gg.record(program, out=Path(folder, "run.ggtrace")).path
        yield Pair(_process(*GGNB, "audit", "--strict", path), _process(*program))


@job("command-audit", "`ggnb audit`", peer=_PLAIN, target=2.0)
def audit() -> Iterator[Pair]:
    yield from _audit(completion())


@job("command-audit-12", "The same with 11 more evaluations", peer=_PLAIN, target=None, rounds=5)
def audit_generation() -> Iterator[Pair]:
    yield from _audit(completion("-n", "12", "--ignore-eos"))


@job(
    "command-diagnose",
    "`ggnb diagnose --hf`",
    peer="a process that loads the model in transformers and runs it once",
    target=1.5,
    rounds=5,
)
def diagnose() -> Iterator[Pair]:
    from support import models

    folder = models.hub_folder()
    yield Pair(
        _process(*GGNB, "diagnose", "--hf", folder, "--", *completion()),
        _process(sys.executable, "-c", _RUN_ONCE, folder, PROMPT),
    )
