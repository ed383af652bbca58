"""`gg.compare`: decides what kind of pair it was given."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from ggnb._capture.tokens import history
from ggnb._capture.torch import CALLS
from ggnb._core.errors import Error
from ggnb._core.report import Report
from ggnb._core.trace import Trace
from ggnb._diagnose.compare.against_torch import against_torch
from ggnb._diagnose.subject import subject_of


def compare(obj: Any, ref: Any, *, pairs: Mapping[Any, Any] | None = None) -> Report:
    mine, theirs = subject_of("compare", obj), subject_of("compare", ref)
    traces = list(mine)
    with np.errstate(all="ignore"):
        report = against_torch(traces, history(traces[0])[:-1], theirs.first, pairs or {})
    title = f"compare of {mine.title} with {theirs.title}"
    return dataclasses.replace(report, _title=title, notes=[*mine.notes, *report.notes])
