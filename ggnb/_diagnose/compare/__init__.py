"""`gg.compare`: tells what kind of pair it was given."""

import dataclasses
import os
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

import numpy as np

from ggnb._base.words import listed
from ggnb._capture.transformers import Pretrained
from ggnb._core import Error, Provenance, Report, Trace, Value
from ggnb._core.foreign import is_array
from ggnb._core.progress import progress
from ggnb._core.value import missing
from ggnb._diagnose.accepting import accepting, rules_of
from ggnb._diagnose.compare.sides import Chosen, Shown, arrays, files, listings, logs, runs, saved
from ggnb._diagnose.compare.sides.torch_run import AgainstTorch
from ggnb._diagnose.findings import Ledger
from ggnb._diagnose.quoted import last_to_fail, with_quoted
from ggnb._diagnose.subject import Subject, subject_of
from ggnb._diagnose.tool import in_turn
from ggnb._formats.configuration import configuration_trace, is_configuration
from ggnb._formats.dumps.listed import Listed
from ggnb._formats.dumps.log_header import TORCH_OP
from ggnb._formats.dumps.outline import Outline
from ggnb._formats.in_memory import trace_of_arrays
from ggnb._formats.scaled import with_scales


class Side(Enum):
    RUN = auto()
    TORCH = auto()
    MODEL = auto()
    LOG = auto()
    ARRAYS = auto()
    LISTING = auto()  # or a configuration


# By the kind of reference: how to get more of it compared.
_REMEDIES = {
    Side.RUN: "Record both runs in full, on the same input, or match their nodes with pairs=.",
    Side.TORCH: "Run the reference on the run's own input, as gg.from_transformers(name, like=run) "
    "does, or match nodes and modules with pairs=.",
    Side.MODEL: "Check that both are the same model, or match their tensors with pairs=.",
    Side.LOG: "Print both logs in full, on the same input, or record both runs with gg.record.",
    Side.ARRAYS: "Name each array as its node is named, or match them with pairs=.",
    Side.LISTING: "Give the whole listing, and the configuration of the same model.",
}


def compare(
    obj: Any, ref: Any, *, pairs: Mapping[Any, Any] | None = None, accept: Any = ()
) -> Report:
    """Find where `obj` parts from a reference, and why.

    obj, ref: each a Trace, a Recording or a path; or a Value, an array or a dict of arrays.
        - A ggml run and `gg.from_torch`'s or `gg.from_transformers`' Trace: names the input,
          weight or node that is wrong, and the change that puts it right.
        - Two ggml runs, paired by context: what differs, and where and why the texts part.
        - Two model files: each tensor's error, and faults of conversion.
        - A listing of a GGUF, or a transformers configuration: keys and shapes.
        - Saved logits or embeddings: their tokens, and how far their values are apart.
        - A log or bare arrays: only where the values part.
    pairs: overrides the pairing, which `report.tables` shows. It maps a weight or node of `obj`,
        by name or index, to a tensor of `ref`, or to None to leave it unpaired.
    accept: "KIND" or "KIND:GLOB", or several. Findings of that kind, on nodes with such names, go
        to `report.accepted`, and do not count against the verdict.
    """
    rules = rules_of(accept)
    if pairs is not None and not isinstance(pairs, Mapping):
        raise Error(f"compare: pairs is a dict by tensor name, but got {type(pairs).__name__}.")
    mine, theirs = _subject(obj), _subject(ref)
    theirs = saved.twin_of(mine, theirs) or theirs
    mine, theirs = _listing_in(mine, theirs), _listing_in(theirs, mine)
    ledger = _ledger(mine.title, theirs.title, _side(theirs.first))
    ledger.lose(mine.losses)
    with np.errstate(all="ignore"):
        shown = _compare(ledger, mine, theirs, pairs or {})
    ledger.notes += mine.notes
    return accepting(with_quoted(_report(ledger, theirs, shown), mine), rules)


class Comparison:
    """The `Tool` that compares a run with a model that is yet to be run, or as `compare` does."""

    def __init__(self, reference: Any) -> None:
        # An unusable one is refused before the run.
        self._reference = reference if isinstance(reference, Pretrained) else _subject(reference)
        self._side: AgainstTorch | runs.Runs | _AtOnce | None = None

    def feed(self, trace: Trace) -> None:
        if not trace.warmup:
            with np.errstate(all="ignore"):
                self._side = self._side or self._begin(trace)
                self._side.feed(trace)

    def fault_count(self) -> int:
        return len(self._side.ledger.faults) if self._side else 0

    def report(self) -> Report:
        side, theirs = self._side, self._reference
        if side is None:
            return Ledger("compare").report()
        with np.errstate(all="ignore"):
            if isinstance(side, AgainstTorch):
                side.flush()
            ledger = side.ledger.copy()
            shown = side.conclude(ledger)
        return _report(ledger, theirs if isinstance(theirs, Subject) else None, shown)

    def _begin(self, first: Trace) -> "AgainstTorch | runs.Runs | _AtOnce":
        theirs, title = self._reference, first.about.title
        if isinstance(theirs, Pretrained):
            if _side(first) is Side.RUN:
                return AgainstTorch(_ledger(title, theirs.title, Side.TORCH), theirs, {})
            is_listed = _side(first) is Side.LISTING or _listing_of(first) is not None
            theirs = _subject(theirs.model.config if is_listed else theirs.like([first]))
        elif twin := saved.twin_of(_subject(first), theirs):
            theirs = twin
        ledger = _ledger(title, theirs.title, _side(theirs.first))
        match _side(first), None if theirs.focus else _side(theirs.first):
            case Side.RUN, Side.TORCH:
                return AgainstTorch(ledger, theirs.first, {})
            case Side.RUN, Side.RUN:
                return runs.Runs(ledger, first, theirs, {})
        return _AtOnce(ledger, theirs)


class _AtOnce:
    """For logs, files and arrays: holds as many evaluations as the reference has."""

    def __init__(self, ledger: Ledger, theirs: Subject) -> None:
        self.ledger, self._theirs = ledger, theirs
        self._held: list[Trace] = []

    def feed(self, trace: Trace) -> None:
        if len(self._held) < len(self._theirs) or saved.awaits(self._held, self._theirs.first):
            self._held.append(trace)
            return
        by_choice = _side(self._theirs.first) in (Side.LOG, Side.ARRAYS)
        self.ledger.cover(trace, (), "the reference has no such evaluation", by_choice=by_choice)

    def conclude(self, ledger: Ledger) -> Shown:
        mine = _listing_in(held := _subject(self._held), self._theirs)
        ledger.lose(() if mine is held else mine.losses)
        return _compare(ledger, mine, self._theirs, {})


def _ledger(title: str, other: str, reference: Side) -> Ledger:
    ledger = Ledger(f"compare of {title} with {other}")
    ledger.remedy = _REMEDIES[reference]
    return ledger


def _report(ledger: Ledger, theirs: Subject | None, shown: Shown) -> Report:
    # The reference may have lost its end after all that was needed of it.
    if theirs and (ledger.missed or (not theirs.focus and theirs.first.store.losses())):
        for lost, remedy in theirs.losses:
            ledger.incomplete(f"in the reference, {lost}", remedy)
    if theirs and last_to_fail(theirs) is not None:
        ledger.incomplete("the reference failed its backend's own check", "Use a run that passes.")
    ledger.tables = {name: table for name, table in ledger.tables.items() if table.rows}
    report = ledger.report(shown.trace, shown.errors, shown.reference)
    return dataclasses.replace(report, about=report.about._replace(against=shown.against))


def _compare(ledger: Ledger, mine: Subject, theirs: Subject, chosen: Chosen) -> Shown:
    a, b = mine.first, theirs.first
    if mine.focus or theirs.focus:
        b = _arrays({theirs.focus.name: theirs.focus}) if theirs.focus else b
        b = b if chosen else saved.without_tokens(b)
        return arrays.against_arrays(ledger, a, mine.focus, b, chosen)
    if saved.is_asked(a, b) and not chosen:
        return saved.against_saved(ledger, mine, theirs)
    match _side(a), _side(b):
        case sides if Side.LISTING in sides:
            return listings.against_listing(ledger, a, b, chosen)
        case Side.TORCH, Side.RUN:
            raise Error("compare takes the ggml run first, and the PyTorch reference second.")
        case Side.RUN, Side.TORCH:
            side = AgainstTorch(ledger, b, chosen)
            side.catch_up(a)
            _feed(side, mine)
            side.flush()
            return side.conclude(ledger)
        case Side.RUN, Side.RUN:
            both = runs.Runs(ledger, a, theirs, chosen)
            _feed(both, mine)
            return both.conclude(ledger)
        case Side.RUN | Side.LOG, Side.RUN | Side.LOG:
            return logs.against_log(ledger, list(mine), list(theirs), chosen)
        case sides if Side.MODEL in sides and not {Side.LOG, Side.ARRAYS} & {*sides}:
            return files.against_file(ledger, _scaled(ledger, a), _scaled(ledger, b), chosen)
    return _by_values(ledger, a, b, chosen)


def _by_values(ledger: Ledger, a: Trace, b: Trace, chosen: Chosen) -> Shown:
    if chosen:
        return arrays.against_arrays(ledger, a, None, b, chosen)
    if logs.is_excerpt(a):
        ledger.cover(a, (), "nothing says which of the reference's tensors it is")
        return Shown(a)
    return arrays.against_arrays(ledger, saved.without_tokens(a), None, saved.without_tokens(b), {})


def _feed(side: AgainstTorch | runs.Runs, mine: Subject) -> None:
    for trace in in_turn(progress(mine.with_warmups(), "compare", len(mine.source))):
        if not trace.warmup:
            side.feed(trace)


def _scaled(ledger: Ledger, trace: Trace) -> Trace:
    """An FP8 or MXFP4 checkpoint with its scales applied."""
    if (scaled := with_scales(trace)) is not trace:
        ledger.notes += scaled.about.notes
        if unread := listed(value.name for value in scaled if not value.complete):
            ledger.incomplete(f"{unread} could not be read", "Compare the unquantised checkpoint.")
    return scaled


def _listing_in(subject: Subject, other: Subject) -> Subject:
    """Against a model, what counts in a log is the loader's listing at its start."""
    if subject.focus or other.focus or _side(other.first) not in (Side.MODEL, Side.LISTING):
        return subject
    return subject if (listing := _listing_of(subject.first)) is None else _subject(listing)


def _listing_of(trace: Trace) -> Trace | None:
    store = trace.store
    return store.listing() if isinstance(store, Outline) and store.listing else None


def _side(trace: Trace) -> Side:
    nodes = trace.graph.nodes
    if Provenance.of(trace.metadata).calls is not None:
        return Side.TORCH
    if isinstance(trace.store, Listed):
        return Side.LISTING
    if isinstance(trace.store, Outline):
        return Side.ARRAYS if all(node.op == TORCH_OP for node in nodes) else Side.LOG
    if nodes:
        return Side.RUN
    named = any(leaf.name.endswith(("weight", "bias")) for leaf in trace.graph.leaves)
    return Side.MODEL if named or "general.architecture" in trace.metadata else Side.ARRAYS


def _subject(obj: Any) -> Subject:
    if hasattr(obj, "state_dict"):
        raise Error("compare: run the module first, with gg.from_torch or gg.from_transformers.")
    settings = obj.to_dict() if hasattr(obj, "model_type") else obj
    if is_configuration(settings):
        obj = configuration_trace("the configuration", settings)
    elif isinstance(obj, Mapping):
        obj = _arrays(obj)
    elif is_array(obj) and not isinstance(obj, Value | os.PathLike):
        obj = _arrays({"array": obj})
    return subject_of("compare", obj)


def _arrays(given: Mapping[Any, Any]) -> Trace:
    trace = trace_of_arrays("compare", given)
    if unread := next((value for value in trace if not value.complete), None):
        raise missing(unread)
    return trace
