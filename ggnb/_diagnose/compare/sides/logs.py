"""Two ggml runs, of which at least one is a log."""

from collections.abc import Sequence

from ggnb._analysis import matching, topology
from ggnb._core import Tensor, Trace
from ggnb._diagnose.compare import tolerances as tol
from ggnb._diagnose.compare.mismatch import Mismatch
from ggnb._diagnose.compare.numbers import error_text
from ggnb._diagnose.compare.sides import Chosen, Shown, is_unrecorded, values
from ggnb._diagnose.findings import Ledger
from ggnb._diagnose.kinds import CompareKind as Kind
from ggnb._formats.dumps.outline import Outline
from ggnb.ops import _traits as traits
from ggnb.ops._copies import CPY
from ggnb.ops._unary import GELU, SILU

# The ops that two builds or two quantisations may round differently.
_ROUNDING = traits.PRODUCT | traits.GATED | traits.LOOKUP | traits.FLASH_ATTENTION | traits.SCATTER
_ROUNDING |= {CPY.name, GELU.name, SILU.name}


def against_log(
    ledger: Ledger, mine: Sequence[Trace], theirs: Sequence[Trace], chosen: Chosen
) -> Shown:
    shown = None
    for number, a in enumerate(mine):
        if ledger.faults or number >= len(theirs):
            why = (
                "the logs have parted" if ledger.faults else "the reference has no such evaluation"
            )
            by_choice = _is_log(theirs[0]) or is_unrecorded(mine, theirs, number)
            ledger.cover(a, (), why, by_choice=by_choice)
            continue
        b = theirs[number]
        given = {a[k].tensor: None if v is None else b[v].tensor for k, v in chosen.items()}
        pairs = matching.paired(a.graph, b.graph, given)
        found = (values.matched(a[n], b[pairs[n]]) for n in topology.working(a.graph) if n in pairs)
        matches = list(filter(None, found))
        log = b if _is_log(b) else a  # it asks only about what it holds
        asked = filter(values.is_known, (log[node] for node in topology.working(log.graph)))
        values.count(ledger, a, matches, asked, everything=True)
        if fault := _other_input(a, b) or _parting(a, matches):
            ledger.add(fault.kind, fault)
        if fault or shown is None:
            shown = a, matches
    assert shown is not None
    return values.conclude(ledger, *shown, "a log")


def is_excerpt(trace: Trace) -> bool:
    """Whether a text's first and last nodes are not those of a run, or have no shape."""
    return _is_log(trace) and bool(trace.store.losses())


def _is_log(trace: Trace) -> bool:
    return isinstance(trace.store, Outline)


def _other_input(a: Trace, b: Trace) -> Mismatch | None:
    if is_excerpt(a) or is_excerpt(b):
        return None
    mine, theirs = (next(iter(topology.working(trace.graph)), None) for trace in (a, b))
    if mine and theirs and mine.op == theirs.op and mine.ne != theirs.ne:
        text = f"it has shape {mine.shape}, but the reference's has {theirs.shape}"
        return Mismatch(a, Kind.INPUT, [mine], text, "Give both runs the same input.")
    return None


def _parting(trace: Trace, matches: Sequence[values.Match]) -> Mismatch | None:
    """The first node that differs by far more than anything before it."""
    noise, seen = 0.0, set[Tensor]()
    exact: set[str] = set()  # the ops that have agreed before, and so round alike on both sides
    for match in matches:
        node = match.mine.tensor
        limit = min(tol.DRIFT * noise, tol.NEARLY_ALL)
        if node.op in _ROUNDING and node.op not in exact:
            limit = max(limit, tol.LOOSE)
        elif any(
            x and not x.is_leaf and x not in seen for x in topology.origins(trace.graph)[node]
        ):
            limit = max(limit, tol.UNSEEN)
        if match.error > limit + tol.FLOOR and match.error > tol.STEP * noise:
            before = f"to NMSE {error_text(noise)}" if noise else "in every printed digit"
            return match.parting(f"; before it they agree {before}" if seen else "")
        seen.add(node)
        if not match.error:
            exact.add(node.op)
        noise = max(noise, match.error)
    return None
