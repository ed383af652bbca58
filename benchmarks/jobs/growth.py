"""Ten times the tokens, and ten times the evaluations, for record, diagnose and the widget.

The peer is ten times the job a tenth the size. Start-up can hide growth, so each note also has a
run of one token. The program's own rows show what a longer context costs without ggnb.
"""

import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ggnb as gg
from benchmarks.harness import Pair, Seconds, job
from benchmarks.jobs.commands import GGNB
from benchmarks.jobs.recording import completion

_TOKENS, _EVALUATIONS = 100, 20  # in the smaller job

# What the browser asks for when a user opens the last evaluation, colours it and visits the panels.
_WIDGET = """
import sys, ggnb as gg
from ggnb._widgets.handlers import answer
view = gg.show(gg.Recording(sys.argv[1]))
view._repr_mimebundle_()

def ask(method, **args):
    reply, _ = answer(view._session, {"method": method, "args": args})
    assert "error" not in reply, reply
    return reply["result"]

view.evaluation = -1
ask("view"), ask("tokens")
strip = ask("strip")
while not strip["done"]:
    strip = ask("strip", known=strip["run"], start=strip["start"] + len(strip["tokens"]))
start = 0
while start is not None:
    start = ask("metric", name="largest", start=start)["next"]
for view.panel in ("predictions", "attention"):
    ask("panels"), ask(view.panel)
"""

_Run = Callable[[int], list[str]]
_Command = Callable[[list[str], Path], list[Any]]


def _prompt(tokens: int) -> list[str]:
    """In one evaluation."""
    words = (["one", "two", "three", "four"] * tokens)[:tokens]
    return completion("-p", " ".join(words), "-ub", "2048")


def _generation(evaluations: int) -> list[str]:
    return completion("-p", "one", "-n", str(evaluations), "--ignore-eos")


def _program(program: list[str], out: Path) -> list[Any]:
    return program


def _record(program: list[str], out: Path) -> list[Any]:
    return [*GGNB, "record", "-o", out, "--", *program]


def _diagnose(program: list[str], out: Path) -> list[Any]:
    return [*GGNB, "diagnose", "--", *program]


def _widget(program: list[str], out: Path) -> list[Any]:
    return [sys.executable, "-c", _WIDGET, gg.record(program, out=out).path]


def _tenfold(command: _Command, run: _Run, size: int) -> Iterator[Pair]:
    from support import footprint

    def measure(size: int) -> footprint.Footprint:
        with tempfile.TemporaryDirectory() as folder:
            used = footprint.measured(command(run(size), Path(folder, "run.ggtrace")), Path(folder))
        if used.status:
            raise RuntimeError(f"it exited with status {used.status}: {used.stdout}")
        return used

    def middle(size: int) -> footprint.Footprint:
        return sorted(map(measure, [size] * 3), key=lambda used: used.seconds)[1]

    least, small, large = middle(1), middle(size), measure(10 * size)
    seconds = ", ".join(f"{used.seconds:.1f}" for used in (least, small, large))
    memory = ", ".join(f"{used.memory / 1e6:.0f}" for used in (least, small, large))
    yield Pair(
        lambda: Seconds(large.seconds),
        lambda: Seconds(10 * small.seconds),
        f"for 1, {size} and {10 * size}: {seconds} s and {memory} MB",
    )


def _declare(name: str, command: _Command, what: str, run: _Run, size: int) -> None:
    title = f"{name.capitalize()}, {10 * size:,} {what}"
    declare = job(f"growth-{name}-{what}", title, peer=f"10 × {size}", target=None, rounds=1)
    declare(lambda: _tenfold(command, run, size))


_COMMANDS = {"program": _program, "record": _record, "diagnose": _diagnose, "widget": _widget}
for _name, _command in _COMMANDS.items():
    _declare(_name, _command, "tokens", _prompt, _TOKENS)
    _declare(_name, _command, "evaluations", _generation, _EVALUATIONS)
