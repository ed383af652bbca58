"""Folds the nodes that fail into one finding for each fault, and keeps other faults apart."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from ggnb._analysis.identity import Key, keys
from ggnb._analysis.layers import layers
from ggnb._core import Array, Table, Tensor, trimmed
from ggnb._diagnose.audit.contrast import Signature, contrast
from ggnb._diagnose.audit.explain import Explanation, explain, where
from ggnb._diagnose.audit.miss import Miss
from ggnb._diagnose.audit.pattern import Extent
from ggnb._diagnose.audit.races import Again, run_again
from ggnb._diagnose.findings import Fault, Ledger
from ggnb._diagnose.kinds import AuditKind as Kind
from ggnb.ops import _traits as traits

# A search takes up to a few seconds, and so does running a node again.
_FRUITLESS = 3  # searches in nodes that look alike, after which there are no more
_MOST_CAUSES = 24  # for one op on one backend; any more are told apart only by their looks
_MOST_RERUNS = 8
_MOST_SIGNATURES = 4096  # that are kept for one op, or one fault

_ALONE = "Run again alone from the same inputs, it"
_FIXED = {
    Again.WRONG: f"{_ALONE} is wrong in the same way each time, so this is no race.",
    Again.THREADS: f"{_ALONE} is wrong in the same way each time, but right with one thread.",
    Again.RIGHT: f"{_ALONE} is right each time, so the fault needs more than its inputs: "
    "the memory around it, what ran before, or rare timing.",
}
_RACES = {
    Again.RACE: f"{_ALONE} gives different results, but with one thread always the right one: "
    "its threads race.",
    Again.VARIES: f"{_ALONE} gives different results: it has a race, "
    "or reads memory that is not its own.",
    Again.RUN_VARIES: "Two runs of the evaluation from the same inputs differ, so it has a race, "
    "or reads memory that is not its own.",
}
_BARRIER = "Look for a missing barrier, or for scratch memory that threads share."
_EDITED = "The program's eval callback has changed what the kernel gave."
_CALLBACK = "Run without that callback, to judge the kernel alone."
_MAY_RACE = "As it strikes only some of the nodes that are alike, it may be a race."
_REPLAY = "To have the node run again, use `ggnb replay` with that build, or `ggnb diagnose`."


@dataclass(eq=False)
class _Failure:
    """One fault, with the first node that had it."""

    first: Miss
    explanation: Explanation
    fault: Fault
    again: Again = Again.UNKNOWN
    searches: int = 1
    nodes: set[Key | None] = field(default_factory=set)  # of a model, that have it
    signatures: Counter[Signature] = field(default_factory=Counter)
    examples: dict[Signature, dict[str, Any]] = field(default_factory=dict)

    @property
    def is_race(self) -> bool:
        if self.again is Again.RUN_VARIES:  # which another node may be the cause of
            return not self.explanation.is_complete
        return self.again in _RACES

    def resembles(self, miss: Miss) -> bool:
        """For a fault without a cause. A race spoils another part each time."""
        if self.is_race or self.explanation.holds:
            return self.is_race
        return _identity(miss) in self.nodes or _looks(self.first) == _looks(miss)


class Failures:
    """Without `search`, no cause is sought. Without `rerun`, no node is run again."""

    def __init__(self, ledger: Ledger, *, search: bool = True, rerun: bool = True) -> None:
        self.ledger, self.search = ledger, search
        self.by_kernel: dict[Hashable, list[_Failure]] = defaultdict(list)
        self.passing: dict[str, Counter[Signature]] = defaultdict(Counter)
        self.reruns = _MOST_RERUNS if rerun else 0  # that are left
        self.has_nan = False  # which any kernel passes on, so that passing tells nothing

    def passed(self, node: Tensor) -> None:
        if not self.has_nan:
            _count(self.passing[node.op], Signature.of(node))

    def add(self, miss: Miss, expected: Callable[[], Array]) -> None:
        trace, node = miss.trace, miss.tensor
        rank = trace.evaluation or 0, trace.graph.index.of[node]
        fault = Fault(trace, Kind.WRONG_RESULT, [node], "", rank=rank, expected=expected)
        failure = self._failure(miss, fault)
        self.has_nan |= miss.nearest.not_finite > 0
        self.ledger.add(failure, fault)
        if len(failure.nodes) < _MOST_SIGNATURES and (key := _identity(miss)):
            failure.nodes.add(key)
        if _count(failure.signatures, signature := Signature.of(node)):
            first = trace[node]
            place = {"index": first.index, "node": first.name, "evaluation": trace.evaluation}
            failure.examples.setdefault(signature, place)
        miss.release()

    def conclude(self) -> None:
        """Put into words what is known so far."""
        rows = []
        for failure in (failure for some in self.by_kernel.values() for failure in some):
            self._word(failure)
            for signature, count in failure.signatures.items():
                sources = (f"{x.type} {trimmed(x.ne)}" for x in signature.tensors[:-1] if x)
                rows.append(
                    {"kind": failure.fault.kind.value, **failure.examples[signature]}
                    | {"op": signature.op, "sources": ", ".join(sources), "count": count}
                )
        if rows:
            self.ledger.tables["failures"] = Table("Each type and shape that fails", rows)

    def _failure(self, miss: Miss, fault: Fault) -> _Failure:
        """The known one that this node repeats, or else a new one."""
        # One dot product serves plain and routed products.
        op = "product" if miss.node.op in traits.PRODUCT else miss.node.op
        known = self.by_kernel[op, miss.tensor.backend]
        caused = [f for f in known if f.explanation.holds and not f.is_race]
        for failure in caused:
            if failure.explanation.holds and failure.explanation.holds(miss):
                return failure
        alike = next((failure for failure in known if failure.resembles(miss)), None)
        is_full = len(caused) >= _MOST_CAUSES
        if alike and is_full:
            return alike
        search = self.search and not is_full and not (alike and alike.searches >= _FRUITLESS)
        found = explain(miss, search=search)
        if is_full:
            found = found._replace(holds=None)
        if alike and not (found.is_complete if alike.is_race else found.holds):
            alike.searches += 1
            return alike
        if earlier := self._explained_too(known, found):
            return earlier
        failure = _Failure(miss, found, fault)
        # Alone, it would have memory of its own, and no callback. Rounding is no race.
        is_settled = found.kind is Kind.OVERLAP or (found.kind is Kind.LOW_PRECISION and found.fix)
        if self.reruns and not is_settled and not miss.is_edited:
            self.reruns -= 1
            failure.again = run_again(miss)
        if failure.is_race and alike:  # whose own race may not have shown
            alike.again = alike.again if alike.is_race else failure.again
            return alike
        known.append(failure)
        return failure

    def _explained_too(self, known: list[_Failure], found: Explanation) -> _Failure | None:
        """An earlier node may have had too few values to show this cause, or fit another too."""
        for failure in known:
            first = failure.first
            is_open = not failure.explanation.holds or failure.signatures.total() < _FRUITLESS
            if found.holds and is_open and not failure.is_race and (own := found.holds(first)):
                failure.explanation = own()
                first.release()
                return failure
            first.release()
        return None

    def _word(self, failure: _Failure) -> None:
        miss, fault, again = failure.first, failure.fault, failure.again
        fault.kind, text, fault.fix = failure.explanation[:3]
        if failure.is_race:
            fault.kind, fault.fix = Kind.RACE, _BARRIER
            text = text if failure.explanation.is_complete else where(miss)
        passing: Counter[Signature] = Counter()
        for op in {signature.op for signature in failure.signatures}:
            passing.update(self.passing[op])
        is_recorded = miss.tensor.backend is not None
        if miss.is_edited:
            fault.fix = _CALLBACK
        elif again is Again.UNKNOWN and is_recorded and not failure.explanation.holds:
            has_twins = any(signature in passing for signature in failure.signatures)
            doubt = _MAY_RACE if has_twins else ""
            fault.fix = " ".join(filter(None, (fault.fix, doubt, _REPLAY)))
        place = f" on {miss.tensor.backend}" if is_recorded else ""
        sentences = [f"{miss.trace.graph.index.label(miss.tensor)}{place} {text}"]
        sentences.append((_RACES if again in _RACES else _FIXED).get(again, ""))
        sentences.append(_EDITED * miss.is_edited)
        sentences.append(contrast(failure.signatures, passing))
        fault.text = " ".join(filter(None, sentences))


def _identity(miss: Miss) -> Key | None:
    """The graphs of a test suite have no layers, and the same names for other nodes."""
    graph = miss.trace.graph
    return keys(graph)[miss.tensor] if any(n is not None for n in layers(graph)) else None


def _looks(miss: Miss) -> Hashable:
    """What is left to tell faults apart by, without their causes."""
    signature, extent = Signature.of(miss.tensor), miss.pattern.extent
    modes = tuple(pair for pair in signature.params if isinstance(pair[1], str | bool))
    is_spread = extent in (Extent.ALL, Extent.SCATTERED) or signature.op in traits.SELECTION
    return signature.op, signature.types, modes, is_spread, miss.nearest.not_finite > 0


def _count(counts: Counter[Signature], signature: Signature) -> bool:
    is_kept = signature in counts or len(counts) < _MOST_SIGNATURES
    if is_kept:
        counts[signature] += 1
    return is_kept
