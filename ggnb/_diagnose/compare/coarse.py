"""Logs and bare arrays: values can be set side by side, but nothing can be replayed."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ggnb._analysis.matching import paired
from ggnb._analysis.measures import nmse
from ggnb._analysis.topology import origins, working
from ggnb._core.report import Overview, Report, Table, Unchecked
from ggnb._core.store import Corners
from ggnb._core.tensor import Tensor
from ggnb._core.trace import Trace
from ggnb._core.types import Array
from ggnb._core.value import Value, label_of
from ggnb._diagnose.compare.ledger import Fault
from ggnb._diagnose.compare.replay import computed
from ggnb._diagnose.compare.weights import type_noise
from ggnb._diagnose.compare.wording import FLOOR, error_text, rounded
from ggnb.ops import _traits as traits

_RESOLUTION = 1.01e-4  # a log prints four decimals
_DRIFT = 100  # how much larger than any before it an error may be, and still be inherited
_LOOSE = 0.1  # how far apart two builds or two quantisations may be at the first op that rounds
_UNSEEN = 1e-4  # and after nodes without a partner, such as attention that is not fused
_ROUNDING = (
    traits.PRODUCT
    | traits.GATED
    | {"GET_ROWS", "FLASH_ATTN_EXT", "CPY", "SET_ROWS", "GELU", "SILU"}
)
_ADVICE = "To find out why, record both runs with gg.record, or use gg.from_torch."
_NOTE = (
    "Only a coarse comparison is possible with {}: it shows where values part, "
    "but cannot tell a small fault from rounding, nor name the cause."
)


class Match(NamedTuple):
    mine: Value
    theirs: Value
    error: float
    detail: str = ""  # the largest difference, in words


def compare_logs(
    mine: Sequence[Trace], theirs: Sequence[Trace], chosen: Mapping[Any, Any]
) -> Report:
    """Two ggml runs, of which at least one is a log."""
    reports = []
    for a, b in zip(mine, theirs, strict=False):
        given = {
            a[k].tensor: None if name is None else b[name].tensor for k, name in chosen.items()
        }
        pairs = paired(a.graph, b.graph, given)
        found = (_match(a[n], b[pairs[n]]) for n in working(a.graph) if n in pairs)
        matches = [match for match in found if match]
        fault = _other_input(a, b) or _parting(matches, origins(a.graph))
        reports.append(_report(a, matches, fault, "a log"))
        if fault:
            break
    rest = [(trace, n) for trace in mine[len(reports) :] for n in computed(trace)]
    why = "the logs have parted" if reports[-1].findings else "the reference has no such evaluation"
    shown = reports[-1] if reports[-1].findings else reports[0]
    unchecked = [entry for report in reports for entry in report.unchecked]
    unchecked += [Unchecked(trace[node].name, node.op, why) for trace, node in rest]
    return dataclasses.replace(shown, checked=sum(r.checked for r in reports), unchecked=unchecked)


def compare_arrays(
    mine: Trace, focus: Value | None, theirs: Trace, chosen: Mapping[Any, Any]
) -> Report:
    """Values that belong together by name, by the user's word, or else by being alike."""
    others = [value for value in theirs if _is_known(value) and "weight" not in value.tensor.flags]
    others = others or [value for value in theirs if _is_known(value)]
    pairs = {mine[key]: None if name is None else theirs[name] for key, name in chosen.items()}
    for other in others:
        namesakes = [v for v in mine.find(other.name) if v.name == other.name and _fits(v, other)]
        if namesakes and other not in pairs.values():
            pairs.setdefault(focus if focus in namesakes else namesakes[-1], other)
    if focus:
        pairs = {focus: pairs[focus]} if focus in pairs else {}
    if not pairs and len(others) == 1:
        pairs = {focus or mine[mine.graph.outputs[-1] if mine.graph.outputs else -1]: others[0]}
    types = [t.layout.type for t in (*mine.graph, *(v.tensor for v in others))]
    noise = max(
        (type_noise(type) for type in types if type.id >= 0 and not type.integer), default=0
    )
    # Rounding builds up from layer to layer. Of a bare array, it is not known how it was made.
    limit = min(max(3000 * noise, 1e-6 if mine.graph.nodes else 1e-4), 0.5)
    if not pairs:
        return _by_values(mine, others)
    found = (_match(value, other) for value, other in pairs.items() if other)
    matches = sorted(filter(None, found), key=lambda match: match.mine.index)
    fault = None
    if misfit := next(((v, o) for v, o in pairs.items() if o and not _fits(v, o)), None):
        value, other = misfit
        text = f"it has shape {value.shape}, but the reference's {other.name} has {other.shape}"
        fault = Fault(mine, "shape", text, None, (0,), [value.tensor])
    elif first := next((match for match in matches if match.error > limit), None):
        fault = _fault(first, f", where rounding would explain {error_text(limit)}")
    return _report(mine, matches, fault, "bare arrays", everything=not focus)


def _by_values(mine: Trace, others: Sequence[Value]) -> Report:
    """Follow the reference's activations through a graph that names them differently."""
    by_shape: dict[Any, list[Value]] = {}
    for node in working(mine.graph):
        if _is_known(mine[node]):
            by_shape.setdefault(node.ne, []).append(mine[node])
    matches: list[Match] = []
    lost: Match | None = None
    for other in (value for value in others if not value.tensor.layout.type.integer):
        after = matches[-1].mine.index if matches else -1
        options = [v for v in by_shape.get(other.ne, ()) if v.index > after - 8][:24]
        found = [match for value in options if (match := _match(value, other))]
        best = min(found, key=lambda match: match.error, default=None)
        if best and best.error <= _LOOSE:
            matches.append(best)
            lost = None
        elif matches and not lost:
            lost = min(
                (m for m in found if m.mine.index > after), key=lambda m: m.error, default=None
            )
    fault = lost and _fault(lost, f"; nothing after {matches[-1].mine.name} is like the reference")
    logged = any(not value.complete for value in (*others, *(m.mine for m in matches)))
    return _report(mine, matches, fault, "a log" if logged else "bare arrays")


def _other_input(a: Trace, b: Trace) -> Fault | None:
    mine, theirs = (next(iter(working(trace.graph)), None) for trace in (a, b))
    if mine and theirs and mine.op == theirs.op and mine.ne != theirs.ne:
        text = f"it has shape {mine.shape}, but the reference's has {theirs.shape}"
        return Fault(a, "input", text, "Give both runs the same input.", (0,), [mine])
    return None


def _parting(
    matches: Sequence[Match], sources: Mapping[Tensor, Sequence[Tensor | None]]
) -> Fault | None:
    """The first node that differs by far more than anything before it."""
    noise, seen = 0.0, set()
    exact: set[str] = set()  # the ops that have agreed before, and so round alike on both sides
    for match in matches:
        op = match.mine.op
        limit = min(_DRIFT * noise, 0.9)
        if op in _ROUNDING and op not in exact:
            limit = max(limit, _LOOSE)
        elif any(s and not s.is_leaf and s not in seen for s in sources[match.mine.tensor]):
            limit = max(limit, _UNSEEN)
        seen.add(match.mine.tensor)
        if match.error > limit + FLOOR and match.error > 3 * noise:
            before = f"to NMSE {error_text(noise)}" if noise else "in every printed digit"
            return _fault(match, f"; before it they agree {before}" * (match is not matches[0]))
        if not match.error:
            exact.add(op)
        noise = max(noise, match.error)
    return None


def _fault(match: Match, more: str) -> Fault:
    mine, theirs = match.mine, match.theirs
    name = f"'s {theirs.name}" * (theirs.name != mine.name)
    size = f"NMSE {error_text(match.error)}{match.detail}"
    text = f"this is where it parts from the reference{name} ({size}){more}"
    return Fault(mine.trace, "difference", text, _ADVICE, (0,), [mine.tensor])


def _report(
    trace: Trace,
    matches: Sequence[Match],
    fault: Fault | None,
    source: str,
    everything: bool = True,
) -> Report:
    compared: set[Tensor] = {match.mine.tensor for match in matches}
    nodes = computed(trace) or list(trace.graph.leaves)
    for node in nodes:
        if node.op in traits.VIEW and node.src and node.src[0] in compared:
            compared.add(node)
    reason = "the two sides do not both have values for it"
    notes = [_NOTE.format(source)]
    if not fault and (first := next((m for m in matches if m.error > FLOOR), None)):
        worst = max(match.error for match in matches)
        notes.append(
            f"They first differ at {label_of(first.mine)}, by NMSE {error_text(first.error)}, "
            f"and by {error_text(worst)} at most. Rounding could explain that."
        )
    rows = [
        {"index": m.mine.index, "node": m.mine.name, "op": m.mine.op}
        | {"reference": m.theirs.name, "nmse": rounded(m.error)}
        for m in matches
    ]
    partners = {match.mine.index: match for match in matches}

    def other_side(index: int) -> Array | None:
        match = partners.get(index)
        return _as_shape(match.theirs, match.mine) if match and match.theirs.complete else None

    return Report(
        checked=len(compared),
        findings=[fault.finding()] if fault else [],
        unchecked=[
            Unchecked(trace[n].name, n.op, reason)
            for n in nodes
            if everything and n not in compared
        ],
        notes=notes,
        tables={"nodes": Table("The values that both sides have", rows)} if rows else {},
        about=Overview(
            "", trace, {index: match.error for index, match in partners.items()}, other_side
        ),
    )


def _is_known(value: Value) -> bool:
    readable = value.complete and value.tensor.layout.type.id >= 0
    return bool(value.tensor.layout.size) and (readable or _printed(value) is not None)


def _printed(value: Value) -> Corners | None:
    return None if value.complete else value.trace.store.corners(value.tensor)


def _fits(mine: Value, theirs: Value) -> bool:
    """Whether they are of a size, or the reference has all the rows and the run only the last."""
    size = mine.tensor.layout.size
    return size == theirs.tensor.layout.size or (size == mine.ne[0] == theirs.ne[0])


def _as_shape(value: Value, like: Value) -> Array:
    return value.numpy().reshape(-1)[-like.tensor.layout.size :].reshape(like.shape)


def _match(mine: Value, theirs: Value) -> Match | None:
    if not (_is_known(mine) and _is_known(theirs) and _fits(mine, theirs)):
        return None
    if mine.complete and theirs.complete:
        return Match(mine, theirs, nmse(mine.numpy(), _as_shape(theirs, mine)))
    if mine.ne != theirs.ne:
        return None
    found = list(_logged(mine, theirs))
    return Match(mine, theirs, *max(found)) if found else None


def _logged(mine: Value, theirs: Value) -> Iterator[tuple[float, str]]:
    """The errors that corners and sums show, beyond the digits that printing loses."""
    shown = list(filter(None, map(_printed, (mine, theirs))))
    axes = zip(shown[0].indices, shown[-1].indices, strict=True)
    common = [np.intersect1d(*axis) for axis in axes]
    (a, sum_a), (b, sum_b) = _sample(mine, common), _sample(theirs, common)
    if a.size:
        same = np.isclose(a, b, rtol=2e-6, atol=_RESOLUTION, equal_nan=True)
        at = np.argmax(np.where(same, 0, np.nan_to_num(abs(a - b), nan=np.inf)))
        yield nmse(np.where(same, b, a), b), f": {a[at]:.4f} for {b[at]:.4f}"
    if sum_a is None or sum_b is None:
        return
    detail = f": the sum is {sum_a:.6g} for {sum_b:.6g}"
    if not (math.isfinite(sum_a) and math.isfinite(sum_b)):
        yield nmse([sum_a], [sum_b]), detail
        return
    # Errors of NMSE e move a sum by about sqrt(e) times this, and f32 summation adds its own.
    size, finite = mine.tensor.layout.size, b[np.isfinite(b)]
    reach = abs(sum_b) + 3 * math.sqrt(size * np.mean(finite**2) if finite.size else size) + 1e-3
    yield max(abs(sum_a - sum_b) / reach - 2e-7 * math.sqrt(size) - 1e-6 / reach, 0) ** 2, detail


def _sample(value: Value, indices: Sequence[Array]) -> tuple[Array, float | None]:
    """The values at these indices, flat, and the sum of all values if that is known."""
    if (corners := _printed(value)) is None:
        values = value.trace.store.take(value.tensor, indices)
        return values.astype(float).reshape(-1), float(value.numpy().sum(dtype=float))
    values = corners.values[np.ix_(*map(np.searchsorted, corners.indices, indices))]
    return values.astype(float).reshape(-1), corners.sum if corners.sum_is_whole else None
