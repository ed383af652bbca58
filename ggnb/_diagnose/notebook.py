"""The notebook that goes with a saved finding. Whatever came from a file is a literal in it."""

import json
from enum import Enum
from pathlib import PurePath
from typing import Any, NamedTuple

from ggnb._analysis.identity import Key
from ggnb._core import Finding

EXPECTED = "expected"
Region = tuple[Any, ...]  # a NumPy key

# By its heading and its cells' ids, `kind_of` knows a notebook that may be written over.
_INTRODUCTION = """\
# A fault found by ggnb

    {finding}

The `.ggtrace` file beside this notebook holds the tensor at fault, its real inputs and, where that
is known, the `expected` result. Large operands are cut down to a part that shows the fault.

The last cell fails while the fault stands: run it here, or with `pytest --nbval`. To test a fix,
record or save the same run again as the file that `AGAIN` names, or point `AGAIN` at a model."""

_LOAD = """\
from pathlib import Path

import numpy as np

import ggnb as gg

saved = gg.load({file!r})
AGAIN = Path({again!r})

if AGAIN.exists():
    value = gg.load(AGAIN{evaluation}).find({key.name!r}, op={key.op!r})[{key.occurrence}]
else:
    value = {saved}"""

_VALUES = "actual = value.numpy(){region}.astype(np.float64).ravel()\n"
_BOTH = f"{_VALUES}expected = saved[len(saved) - 1].numpy().astype(np.float64).ravel()\n"


class Criterion(Enum):
    """The last cell's code. It must run in later releases too, so it uses only public names."""

    AUDIT = "gg.audit(value).raise_if_failed(strict=True)"
    CHECK = "gg.check(value).raise_if_failed()"
    FINISHED = 'assert value.complete, "the program did not finish this node"'
    CHANGED = (
        _VALUES + "faulty = saved[0].numpy().ravel()\n"
        'assert not np.array_equal(actual, faulty, equal_nan=True), "the values are as they were"'
    )
    NMSE = (
        _BOTH + "differ = actual != expected\n"
        "error = np.sum((actual[differ] - expected[differ]) ** 2)\n"
        "energy = np.sum(expected[np.isfinite(expected)] ** 2)\n"
        'assert error <= {limit:.1e} * energy, f"NMSE is {{error / energy:.0e}}"'
    )
    SLOPE = (
        _BOTH + "slope = actual @ expected / (expected @ expected)\n"
        'assert abs(slope - 1) < {limit:.1e}, f"the values are {{slope:.3f}} times the expected"'
    )


class Test(NamedTuple):
    """How the notebook tells whether the fault stands."""

    criterion: Criterion
    region: Region = ()  # the part of a whole tensor that was saved
    limit: float = 0.0


def text(
    finding: Finding, file: str, key: Key, evaluation: int | None, test: Test, backend: str | None
) -> str:
    """The notebook as JSON. With `backend`, it computes the saved node afresh on that."""
    load = _LOAD.format(
        file=file,
        again=f"{PurePath(file).stem}.again.ggtrace",
        evaluation="" if evaluation is None else f", evaluation={evaluation}",
        key=key,
        saved=f"gg.run(saved.graph, backend={backend!r})[0]" if backend else "saved[0]",
    )
    parts = (f"{p.start}:{p.stop}" if isinstance(p, slice) else str(p) for p in test.region)
    region = f"[np.s_[{', '.join(parts)}] if AGAIN.exists() else ...]" if test.region else ""
    quoted = str(finding).replace("\n", "\n    ")  # indented, all of it is code to Markdown
    code: dict[str, Any] = {"cell_type": "code", "execution_count": None, "outputs": []}
    cells: list[dict[str, Any]] = [
        {"cell_type": "markdown", "source": _INTRODUCTION.format(finding=quoted)},
        {**code, "source": load},
        {**code, "source": test.criterion.value.format(region=region, limit=test.limit)},
    ]
    notebook = {
        "cells": [{**cell, "id": f"cell-{n}", "metadata": {}} for n, cell in enumerate(cells)],
        "metadata": {
            "kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}
        },
        "nbformat": 4,
        "nbformat_minor": 5,
    }
    return json.dumps(notebook, indent=1) + "\n"
