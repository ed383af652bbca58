"""`gg.compare`: tells what kind of pair it was given."""

import dataclasses
import os
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

import numpy as np

from ggnb._analysis.tokens import history
from ggnb._capture.transformers import Pretrained
from ggnb._core import LEAF, Error, Gap, Provenance, Report, Store, Tensor, Trace, Value, graph_of
from ggnb._core.encode import stored
from ggnb._core.progress import progress
from ggnb._core.unchecked import Tally
from ggnb._diagnose.compare.sides import Chosen, Shown, arrays, files, logs, runs, torch
from ggnb._diagnose.findings import Ledger, amended
from ggnb._diagnose.subject import Subject, subject_of
from ggnb._diagnose.tool import in_turn
from ggnb._formats.dumps.log_header import TORCH_OP
from ggnb._formats.dumps.outline import Outline

_COLLECTED = 8  # evaluations; the sides need all of theirs at once


class Side(Enum):
    RUN = auto()
    TORCH = auto()
    MODEL = auto()
    LOG = auto()
    ARRAYS = auto()


# By the kind of reference: how to get more of it compared.
_REMEDIES = {
    Side.RUN: "Record both runs in full, on the same input, or match their nodes with pairs=.",
    Side.TORCH: "Run the reference on the run's own input, as gg.from_transformers(name, like=run) "
    "does, or match nodes and modules with pairs=.",
    Side.MODEL: "Check that both are the same model, or match their tensors with pairs=.",
    Side.LOG: "Print both logs in full, on the same input, or record both runs with gg.record.",
    Side.ARRAYS: "Name each array as its node is named, or match them with pairs=.",
}


def compare(obj: Any, ref: Any, *, pairs: Mapping[Any, Any] | None = None) -> Report:
    """Find where `obj` parts from a reference, and why.

    obj, ref: each a Trace, a Recording or a path; or a Value, an array or a dict of arrays.
        - A ggml run and `gg.from_torch`'s or `gg.from_transformers`' Trace: names the input,
          weight or node that is wrong, and the change that puts it right.
        - Two ggml runs, paired by context: what differs, and where and why the texts part.
        - Two model files: each tensor's error, and faults of conversion.
        - A log or bare arrays: only where the values part.
    pairs: overrides the pairing, which `report.tables` shows. It maps a weight or node of `obj`,
        by name or index, to a tensor of `ref`, or to None to leave it unpaired.
    """
    if pairs is not None and not isinstance(pairs, Mapping):
        raise Error(f"compare: pairs is a dict by tensor name, but got {type(pairs).__name__}.")
    mine, theirs = _subject(obj), _subject(ref)
    ledger = _ledger(mine.title, theirs)
    ledger.lose(mine.losses)
    with np.errstate(all="ignore"):
        shown = _compare(ledger, mine, theirs, pairs or {})
    ledger.notes += mine.notes
    return _report(ledger, theirs, shown)


def _ledger(title: str, theirs: Subject) -> Ledger:
    ledger = Ledger(f"compare of {title} with {theirs.title}")
    ledger.remedy = _REMEDIES[_side(theirs.first)]
    return ledger


def _report(ledger: Ledger, theirs: Subject, shown: Shown) -> Report:
    # The reference may have lost its end after all that was needed of it.
    if ledger.missed or (not theirs.focus and theirs.first.store.losses()):
        for missing, remedy in theirs.losses:
            ledger.incomplete(f"in the reference, {missing}", remedy)
    ledger.tables = {name: table for name, table in ledger.tables.items() if table.rows}
    return ledger.report(*shown)


class Comparison:
    """The `Tool` that compares a run with a model that is yet to be run, or as `compare` does."""

    def __init__(self, reference: Any) -> None:
        self.reference = reference
        # An unusable one is refused before the run.
        self.theirs = None if isinstance(reference, Pretrained) else _subject(reference)
        self.runs: runs.Runs | None = None
        self.collected: list[Trace] = []
        self.rest = Ledger("compare")
        self._report: Report | None = None  # of those collected

    def feed(self, trace: Trace) -> None:
        if trace.warmup:
            return
        theirs = self.theirs
        if theirs and not theirs.focus and (self.runs or _side(theirs.first) is Side.RUN):
            with np.errstate(all="ignore"):
                self.runs = self.runs or runs.Runs(
                    _ledger(trace.about.title, theirs), trace, theirs, {}
                )
                self.runs.feed(trace)
            return
        if len(self.collected) == _COLLECTED:
            self.rest.cover(trace, (), f"only the first {_COLLECTED} evaluations are compared")
            return
        self.collected.append(trace)
        self._report = None
        if len(self.collected) == _COLLECTED:
            self.report()  # while the run's earlier evaluations can still be read

    def report(self) -> Report:
        if self.runs and self.theirs:
            ledger = self.runs.ledger.copy()
            return _report(ledger, self.theirs, self.runs.conclude(ledger))
        if not self.collected:
            return self.rest.report()
        if self._report is None:
            reference = self.reference
            if isinstance(reference, Pretrained):
                reference = reference.like(self.collected)
            self._report = compare(self.collected, reference)
        unchecked = Tally(self._report.unchecked)
        unchecked.extend(self.rest.unchecked)
        report = dataclasses.replace(self._report, unchecked=unchecked.copy())
        if self.rest.unchecked and report.checked < len(unchecked):
            missing = f"only the first {_COLLECTED} evaluations were compared"
            return amended(report, [Gap(missing, "Keep the recording, and use compare on it.")])
        return report


def _compare(ledger: Ledger, mine: Subject, theirs: Subject, chosen: Chosen) -> Shown:
    a, b = mine.first, theirs.first
    if mine.focus or theirs.focus:
        b = _arrays({theirs.focus.name: theirs.focus}) if theirs.focus else b
        return arrays.against_arrays(ledger, a, mine.focus, b, chosen)
    match _side(a), _side(b):
        case Side.TORCH, Side.RUN:
            raise Error("compare takes the ggml run first, and the PyTorch reference second.")
        case Side.RUN, Side.TORCH:
            return torch.against_torch(ledger, list(mine), history(a)[:-1], b, chosen)
        case Side.RUN, Side.RUN:
            both = runs.Runs(ledger, a, theirs, chosen)
            for trace in in_turn(progress(mine.with_warmups(), "compare", len(mine.source))):
                both.feed(trace)
            return both.conclude(ledger)
        case Side.RUN | Side.LOG, Side.RUN | Side.LOG:
            return logs.against_log(ledger, list(mine), list(theirs), chosen)
        case sides if Side.MODEL in sides and not {Side.LOG, Side.ARRAYS} & {*sides}:
            return files.against_file(ledger, a, b, chosen)
    return arrays.against_arrays(ledger, a, None, b, chosen)


def _side(trace: Trace) -> Side:
    nodes = trace.graph.nodes
    if Provenance.of(trace.metadata).calls is not None:
        return Side.TORCH
    if isinstance(trace.store, Outline):
        return Side.ARRAYS if all(node.op == TORCH_OP for node in nodes) else Side.LOG
    if nodes:
        return Side.RUN
    named = any(leaf.name.endswith(("weight", "bias")) for leaf in trace.graph.leaves)
    return Side.MODEL if named or "general.architecture" in trace.metadata else Side.ARRAYS


def _subject(obj: Any) -> Subject:
    if hasattr(obj, "state_dict"):
        raise Error("compare: run the module first, with gg.from_torch or gg.from_transformers.")
    if isinstance(obj, Mapping):
        obj = _arrays(obj)
    elif hasattr(obj, "__array__") and not isinstance(obj, Value | os.PathLike):
        obj = _arrays({"array": obj})
    return subject_of("compare", obj)


def _arrays(given: Mapping[Any, Any]) -> Trace:
    buffers = {}
    for name, array in given.items():
        plain = array.detach().cpu().float() if hasattr(array, "detach") else array
        buffer, layout = stored(f"compare: {name}", plain)
        buffers[Tensor(LEAF, layout, name=str(name))] = buffer
    if not buffers:
        raise Error("compare: the dict holds no arrays.")
    return Trace(graph_of([], list(buffers)), Store(buffers), title="arrays")
