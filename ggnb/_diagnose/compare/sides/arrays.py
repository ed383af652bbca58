"""Bare arrays: they belong to tensors by name, by the user's word, or else by being alike."""

from collections.abc import Mapping, Sequence

from ggnb._analysis.topology import working
from ggnb._core import Four, Trace, Value
from ggnb._diagnose.compare import tolerances as tol
from ggnb._diagnose.compare.mismatch import Mismatch
from ggnb._diagnose.compare.numbers import error_text
from ggnb._diagnose.compare.sides import Chosen, Shown, values
from ggnb._diagnose.compare.sides.values import Match, fits, is_known, matched
from ggnb._diagnose.findings import Ledger
from ggnb._diagnose.kinds import CompareKind as Kind

_BEHIND, _TRIED = 8, 24  # nodes before the last match, and nodes in all, that an array may be


def against_arrays(
    ledger: Ledger, mine: Trace, focus: Value | None, theirs: Trace, chosen: Chosen
) -> Shown:
    known = [value for value in theirs if is_known(value)]
    others = [value for value in known if "weight" not in value.tensor.flags] or known
    if pairs := _by_names(mine, focus, theirs, others, chosen):
        found = (matched(value, other) for value, other in pairs.items() if other)
        matches = sorted(filter(None, found), key=lambda match: match.mine.index)
        fault, logged = _misfit(pairs) or _too_far(mine, others, matches), False
    else:
        matches, fault = _by_values(mine, others)
        logged = any(not value.complete for value in (*others, *(m.mine for m in matches)))
    if fault:
        ledger.add(fault.kind, fault)
    unpaired = {value.name for value, other in pairs.items() if other is None}
    asked = [] if focus and pairs else [other for other in others if other.name not in unpaired]
    values.count(ledger, mine, matches, asked, everything=not (focus and pairs))
    return values.conclude(ledger, mine, matches, "a log" if logged else "bare arrays")


def _by_names(
    mine: Trace, focus: Value | None, theirs: Trace, others: Sequence[Value], chosen: Chosen
) -> dict[Value, Value | None]:
    pairs = {mine[key]: None if name is None else theirs[name] for key, name in chosen.items()}
    for other in others:
        namesakes = [
            v
            for v in map(mine.__getitem__, mine.graph.index.by_name.get(other.name, ()))
            if fits(v, other)
        ]
        if namesakes and other not in pairs.values():
            pairs.setdefault(focus if focus in namesakes else namesakes[-1], other)
    if focus:
        pairs = {focus: pairs[focus]} if focus in pairs else {}
    if not pairs and len(others) == 1:
        return {focus or mine[mine.graph.outputs[-1] if mine.graph.outputs else -1]: others[0]}
    return pairs


def _misfit(pairs: Mapping[Value, Value | None]) -> Mismatch | None:
    for value, other in pairs.items():
        if other and not fits(value, other):
            text = f"it has shape {value.shape}, but the reference's {other.name} has {other.shape}"
            return Mismatch(value.trace, Kind.SHAPE, [value.tensor], text)
    return None


def _too_far(mine: Trace, others: Sequence[Value], matches: Sequence[Match]) -> Mismatch | None:
    types = {t.layout.type for t in (*mine.graph, *(value.tensor for value in others))}
    noise = max((tol.type_noise(t) for t in types if t.id >= 0 and not t.integer), default=0)
    floor = tol.RUN_FLOOR if mine.graph.nodes else tol.ARRAY_FLOOR
    limit = min(max(tol.BUILD_UP * noise, floor), tol.UNRELATED)
    first = next((match for match in matches if match.error > limit), None)
    return first.parting(f", where rounding would explain {error_text(limit)}") if first else None


def _by_values(mine: Trace, others: Sequence[Value]) -> tuple[list[Match], Mismatch | None]:
    """Follow the reference's activations through a graph that names them differently."""
    by_shape: dict[Four, list[Value]] = {}
    for node in working(mine.graph):
        if is_known(mine[node]):
            by_shape.setdefault(node.ne, []).append(mine[node])
    matches: list[Match] = []
    lost: Match | None = None
    for other in (value for value in others if not value.tensor.layout.type.integer):
        after = matches[-1].mine.index if matches else -1
        options = [v for v in by_shape.get(other.ne, ()) if v.index > after - _BEHIND][:_TRIED]
        found = sorted(filter(None, (matched(v, other) for v in options)), key=lambda m: m.error)
        if found and found[0].error <= tol.LOOSE:
            matches.append(found[0])
            lost = None
        elif matches and not lost:
            lost = next((match for match in found if match.mine.index > after), None)
    if lost is None:
        return matches, None
    return matches, lost.parting(f"; nothing after {matches[-1].mine.name} is like the reference")
