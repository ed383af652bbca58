"""`gg.compare`: tells what kind of pair it was given."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ggnb._analysis.tokens import history
from ggnb._core.encode import stored
from ggnb._core.errors import Error
from ggnb._core.graph import graph_of
from ggnb._core.provenance import Provenance
from ggnb._core.report import Report
from ggnb._core.store import Store
from ggnb._core.tensor import LEAF, Tensor
from ggnb._core.trace import Trace
from ggnb._core.value import Value
from ggnb._diagnose.compare.against_torch import against_torch
from ggnb._diagnose.compare.coarse import compare_arrays, compare_logs
from ggnb._diagnose.compare.files import compare_files
from ggnb._diagnose.compare.runs import compare_runs
from ggnb._diagnose.subject import Subject, subject_of
from ggnb._formats.dumps.log_header import TORCH_OP
from ggnb._formats.dumps.outline import Outline


def compare(obj: Any, ref: Any, *, pairs: Mapping[Any, Any] | None = None) -> Report:
    """Find where `obj` parts from a reference, and why.

    obj, ref: each a Trace, a Recording or a path; or a Value, an array or a dict of arrays.
        - A ggml run and `gg.from_torch`'s or `gg.from_transformers`' Trace: names the input,
          weight or node that is wrong, and the change that puts it right.
        - Two ggml runs: differing parameters, and each node's own and inherited error.
        - Two model files: each tensor's error, and faults of conversion.
        - A log or bare arrays: only where the values part.
    pairs: overrides the pairing, which `report.tables` shows. It maps a weight or node of `obj`,
        by name or index, to a tensor of `ref`, or to None to leave it unpaired.
    """
    if pairs is not None and not isinstance(pairs, Mapping):
        raise Error(f"compare: pairs is a dict by tensor name, but got {type(pairs).__name__}.")
    mine, theirs = _subject(obj), _subject(ref)
    with np.errstate(all="ignore"):
        report = _compared(mine, theirs, pairs or {})
    title = f"compare of {mine.title} with {theirs.title}"
    notes = list(dict.fromkeys([*report.notes, *mine.notes]))
    return dataclasses.replace(report, about=report.about._replace(title=title), notes=notes)


def _compared(mine: Subject, theirs: Subject, pairs: Mapping[Any, Any]) -> Report:
    a, b = mine.first, theirs.first
    kinds = _kind(a), _kind(b)
    if theirs.focus:
        b = _arrays({theirs.focus.name: theirs.focus})
    if mine.focus or theirs.focus:
        return compare_arrays(a, mine.focus, b, pairs)
    if kinds == ("torch", "run"):
        raise Error("compare takes the ggml run first, and the PyTorch reference second.")
    if kinds == ("run", "torch"):
        return against_torch(list(mine), _earlier(mine), b, pairs)
    if kinds == ("run", "run"):
        before = _earlier(mine), _earlier(theirs)
        skip = len(before[0]) * (len(before[0]) == len(before[1]))
        return compare_runs([*before[0][:skip], *mine], [*before[1][:skip], *theirs], skip, pairs)
    if {*kinds} <= {"run", "log"}:
        return compare_logs(list(mine), list(theirs), pairs)
    if "model" in kinds and {*kinds} <= {"model", "run", "torch"}:
        return compare_files(a, b, pairs)
    return compare_arrays(a, None, b, pairs)


def _kind(trace: Trace) -> str:
    nodes = trace.graph.nodes
    if Provenance.of(trace.metadata).calls is not None:
        return "torch"
    if isinstance(trace.store, Outline):
        return "arrays" if all(node.op == TORCH_OP for node in nodes) else "log"
    if nodes:
        return "run"
    named = any(leaf.name.endswith(("weight", "bias")) for leaf in trace.graph.leaves)
    return "model" if named or "general.architecture" in trace.metadata else "arrays"


def _earlier(subject: Subject) -> list[Trace]:
    return history(subject.first)[:-1]


def _subject(obj: Any) -> Subject:
    if hasattr(obj, "state_dict"):
        raise Error("compare: run the module first, with gg.from_torch or gg.from_transformers.")
    if isinstance(obj, Mapping):
        obj = _arrays(obj)
    elif hasattr(obj, "__array__") and not isinstance(obj, Value | os.PathLike):
        obj = _arrays({"array": obj})
    return subject_of("compare", obj)


def _arrays(arrays: Mapping[Any, Any]) -> Trace:
    buffers = {}
    for name, array in arrays.items():
        plain = array.detach().cpu().float() if hasattr(array, "detach") else array
        buffer, layout = stored(f"compare: {name}", plain)
        buffers[Tensor(LEAF, layout, name=str(name))] = buffer
    if not buffers:
        raise Error("compare: the dict holds no arrays.")
    return Trace(graph_of([], list(buffers)), Store(buffers), title="arrays")
