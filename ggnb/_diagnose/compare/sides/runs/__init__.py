"""Two ggml runs. Their tokens are paired by context, and their nodes by what they compute.

No error of a node is a finding by its size. A finding is a differing input, weight or sight, a
segment that computes something else from the same values, a node that `audit` flags, or a cache
that moves the logits.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ggnb._analysis import identity, lora, tokens, topology
from ggnb._analysis.contexts import Contexts
from ggnb._analysis.identity import Key
from ggnb._analysis.memory import Token
from ggnb._analysis.token_rows import logits_of, token_rows
from ggnb._core import Error, Table, Tensor, Trace, Value, counted, label_of
from ggnb._diagnose.compare import tolerances as tol
from ggnb._diagnose.compare.numbers import error_text
from ggnb._diagnose.compare.sides import Chosen, Shown, files
from ggnb._diagnose.compare.sides.runs.audits import Audits
from ggnb._diagnose.compare.sides.runs.cache_types import Suspicion, coarser
from ggnb._diagnose.compare.sides.runs.errors import Errors, Jumps, summary
from ggnb._diagnose.compare.sides.runs.inputs import Prompts, batch_fault, sight_fault
from ggnb._diagnose.compare.sides.runs.logits import Logits
from ggnb._diagnose.compare.sides.runs.numbering import Numbering
from ggnb._diagnose.compare.sides.runs.overlap import Overlap, Shared
from ggnb._diagnose.compare.sides.runs.partners import (
    Alone,
    Departure,
    Partners,
    Place,
    Reference,
    Sort,
    places_in,
    sort_of,
)
from ggnb._diagnose.compare.sides.runs.structure import Chain, Structure, longest_chain
from ggnb._diagnose.findings import Ledger, in_reference, under_half
from ggnb._diagnose.kinds import CompareKind as Kind
from ggnb._diagnose.subject import Subject
from ggnb._formats.ggtrace.recording import Recording
from ggnb._formats.ggtrace.store import interruption

Groups = dict[int, dict[int, Place]]  # partners, by their evaluation and then this run's row

_NO_PARTNER = "it has no partner with values in the other run"
_SAME_TEXT = "Give both runs the same prompt, with --temp 0, and let the reference run as long."
_ONE_AT_A_TIME = "Compare each run with transformers, or change one setting at a time."


class Runs:
    """Takes a run's evaluations in order, beginning with `first`, and keeps few of them."""

    def __init__(self, ledger: Ledger, first: Trace, theirs: Subject, chosen: Chosen) -> None:
        self.ledger, self.reference = ledger, Reference(theirs)
        a, b = first, theirs.first
        leaves = {key: name for key, name in chosen.items() if a[key].tensor.is_leaf}
        self.pairing = files.paired_weights(a, b, leaves)
        files.judge(ledger, self.pairing, topology.places(a.graph))
        self.given: dict[Key, Key | None] = {}
        here, there = identity.keys(a.graph), identity.keys(b.graph)
        for weight, pair in self.pairing.pairs.items():
            other = self.pairing.catalogue.values[pair.rows.names[0]]
            if len(pair.rows.names) == 1 and other.ne == weight.ne:
                self.given[here[weight.tensor]] = there[other.tensor]
        self.merges = {here[weight.tensor]: merge for weight, merge in self.pairing.merges.items()}
        merged = {key: merge.flat for key, merge in self.merges.items()}
        self.structure = Structure(ledger, set(self.given), merged)
        for key, name in chosen.items():
            if name is not None and not _are_as_large(a[key], b[name]):
                both = f"{label_of(a[key])} and {label_of(b[name])}"
                raise Error(f"compare: pairs=: {both} differ in size.")
            self.given[here[a[key].tensor]] = None if name is None else there[b[name].tensor]

        self.contexts, self.partners = Contexts(), Partners(self.reference, self._why_parted)
        self.prompts, self.logits = Prompts(self.partners, first), Logits(first.metadata)
        self.audits, self.jumps, self.numbering = Audits(), Jumps(), Numbering(self.reference)
        self.suspicions = [
            Suspicion(one, found) if (found := coarser(one.graph, other.graph)) else None
            for one, other in ((a, b), (b, a))
        ]
        self.shown, self.rows = Shown(first), list[dict[str, Any]]()
        self.fed = 0
        self._due = {sort: iter(numbers) for sort, numbers in self.reference.numbers.items()}

    def feed(self, trace: Trace) -> None:
        places = places_in(self.contexts.follow(trace), self.fed)
        if trace.warmup:
            return
        self.fed += 1
        sort = sort_of(trace)
        if sort is Sort.SEQUENCES or (sort is Sort.TOKENS and not self.reference.numbers[sort]):
            groups, why = self._pair(trace, places)
        else:
            groups, why = self._pair_whole(trace, sort)
        if not groups and why is None:
            return  # the texts have parted by their logits, which a note says
        if groups and (suspicion := self.suspicions[0]) and suspicion.wants_more:
            suspicion.replay(trace, self.fed - 1)
        covered, differing, cut = set[Tensor](), set[Tensor](), _was_cut(trace)
        for number, partners in groups.items():
            overlap, chain = self._overlap(trace, places, number, partners)
            given = self.structure.inputs(overlap)
            judged = self.structure.judge(overlap, chain, given)
            covered.update(trace.graph[index] for index in judged.covered)
            errors = Errors(overlap, {trace.graph[index] for index in judged.detours})
            mine, theirs = errors.differing()
            differing |= mine
            self.audits.of_reference(overlap.theirs, number, theirs)
            self.jumps.see(errors, self._see_logits(errors, places, partners) > tol.COARSE_LOGITS)
            cut |= _was_cut(overlap.theirs)
            if errors.tell_more(self.rows):
                self.rows = errors.rows(given)
                by_index = {trace.graph.index.of[node]: e for node, e in errors.total.items()}
                self.shown = Shown(trace, by_index, overlap.other_side)
        self.audits.of_run(trace, differing)
        cut |= not groups and why is Alone.BEYOND and self._is_reference_limited()
        reason = why.value if why else _NO_PARTNER
        self.ledger.cover(trace, topology.with_views(trace.graph, covered), reason, by_choice=cut)

    def _pair(self, trace: Trace, places: Sequence[Place]) -> tuple[Groups, Alone | None]:
        """The partners, and why most of the other tokens that should have one do not."""
        groups: Groups = {}
        reasons = Counter[Alone]()
        self.numbering.see(trace, places)
        for place in sorted(places, key=lambda place: place.token.position):
            if self.numbering.fault and place.token not in self.reference.lineages:
                self.partners.leave(Alone.POSITIONS)
                reasons[Alone.POSITIONS] += 1
                continue
            fate = self.partners.take(place)
            self.prompts.see(trace, place, fate)
            if isinstance(fate, Departure):
                reasons[fate.why] += 1
            elif fault := sight_fault(trace, place, fate):
                self.ledger.add(Kind.MASK, fault)
                self.partners.drop(Alone.SIGHT)
                reasons[Alone.SIGHT] += 1
            else:
                groups.setdefault(fate.number, {})[place.row] = fate
        missed = (why for why, _ in reasons.most_common() if why is not Alone.PARTED)
        return groups, next(missed, None)

    def _pair_whole(self, trace: Trace, sort: Sort) -> tuple[Groups, Alone | None]:
        """The same for an evaluation whose partner is the next of its sort."""
        if (number := next(self._due[sort], None)) is None:
            is_late = sort is Sort.SHIFT and self.partners.alone[Alone.PARTED]
            return {}, None if is_late else Alone.BEYOND
        other = self.reference.trace(number)
        if fault := batch_fault(trace, other):
            self.ledger.add((Kind.INPUT, "tokens"), fault)
        lengths = {len(tokens.token_ids(side) or ()) for side in (trace, other)}
        return ({number: {}}, None) if len(lengths) == 1 else ({}, Alone.PROMPT)

    def _why_parted(self, token: Token, rival: Token) -> Alone:
        return Alone.PROMPT if self.prompts.differ else self.logits.part(token, rival)

    def _overlap(
        self, a: Trace, places: Sequence[Place], number: int, partners: Mapping[int, Place]
    ) -> tuple[Overlap, Chain | None]:
        b = self.reference.trace(number)
        here, there = identity.by_key(a.graph), identity.by_key(b.graph)
        given = {
            here[key]: there.get(other) if other else None
            for key, other in self.given.items()
            if key in here
        }
        merged = {here[key]: given.get(here[key]) for key in self.merges if key in here}
        given |= lora.merged_nodes(a.graph, b.graph, merged)
        if not partners:
            return Overlap(a, b, given, None, same=True), None
        batch = self.reference.batches[number]
        shared: Shared = {row: partner.row for row, partner in partners.items()}
        same = len(places) == len(batch) == len(shared) and all(
            (place.token.id, place.token.position, place.cells)
            == (other.token.id, other.token.position, other.cells)
            and shared[place.row] == other.row
            for place, other in zip(places, batch, strict=True)
        )
        return Overlap(a, b, given, shared, same), longest_chain(places, batch, shared)

    def _see_logits(
        self, errors: Errors, places: Sequence[Place], partners: Mapping[int, Place]
    ) -> float:
        """Gives the largest error among the logits that both evaluations have."""
        a, b = errors.overlap.mine, errors.overlap.theirs
        node = logits_of(a.graph)
        if not partners or node is None or not (point := errors.overlap.points.get(node)):
            return 0.0
        rows, origin, worst = point.mine.rows.tokens(a.store), errors.origin(), 0.0
        both = zip(point.mine.which, point.mine.produced(a), point.theirs.produced(b), strict=True)
        for which, mine, theirs in both if point.mine.rows.shape == node.ne[:1] else ():
            place = places[rows[which]]
            partner = partners[place.row]
            worst = max(worst, self.logits.see(place.token, mine, theirs, origin))
            here, there = self.suspicions
            if here:
                here.see(place.number, place.row, mine, theirs)
            while there and there.wants_more and there.due <= partner.number:
                there.replay(self.reference.trace(there.due), there.due)
            if there:
                there.see(partner.number, partner.row, theirs, mine)
        return worst

    def _is_reference_limited(self) -> bool:
        source = self.reference.subject.source
        return isinstance(source, Recording) and source.about.is_limited

    def conclude(self, ledger: Ledger) -> Shown:
        """Enter what follows from all evaluations so far, in its own ledger or a copy of that."""
        if fault := self.numbering.fault or self.prompts.fault():
            ledger.add((Kind.INPUT, "prompt"), fault)
        is_explained = self.audits.conclude(ledger) or bool(ledger.faults)
        if not is_explained and not self._blame_caches(ledger):
            self._enter_gaps(ledger)
        ledger.notes += self.logits.notes()
        if parted := self.partners.alone[Alone.PARTED]:
            ledger.notes.append(
                f"Left out, and not counted: {counted(parted, 'token')} after the texts part."
            )
        if self.partners.alone:
            total = self.partners.paired + self.partners.alone.total()
            ledger.notes.append(f"Paired: {self.partners.paired:,} of {counted(total, 'token')}.")
        if self.rows:
            ledger.notes.append(summary(self.rows))
        weights = [self.pairing.describe(pair.weight) for pair in self.pairing.worst_first()]
        ledger.tables["nodes"] = Table(
            "Each node's error: its own, and what it inherits", self.rows
        )
        ledger.tables["parameters"] = Table("Parameters that differ", self.structure.parameters)
        ledger.tables["weights"] = Table("Each weight's error, worst first", weights)
        return self.shown._replace(against=self.reference.subject.source)

    def _blame_caches(self, ledger: Ledger) -> bool:
        mine, theirs = (s.fault(self.logits.error) if s else None for s in self.suspicions)
        if theirs:
            ledger.adopt(in_reference(theirs.finding()), theirs.rank or ())
        elif fault := mine or (None if any(self.suspicions) else self.jumps.fault):
            ledger.add(fault.kind, fault)
        return bool(theirs or ledger.faults)

    def _enter_gaps(self, ledger: Ledger) -> None:
        """What keeps two runs without a finding from being ok."""
        paired, alone = self.partners.paired, self.partners.alone
        excused = {Alone.PARTED, *([Alone.BEYOND] if self._is_reference_limited() else [])}
        missed = Counter({why.value: n for why, n in alone.items() if why not in excused})
        if missed:
            ledger.remedy = _SAME_TEXT
        if gap := under_half(paired, missed, "token", _SAME_TEXT):
            ledger.incomplete(*gap)
        elif paired < min(tol.FEWEST_SHARED, alone[Alone.PARTED]):
            ledger.incomplete(f"the runs share only {counted(paired, 'token')}", _SAME_TEXT)
        weights = max((pair.fit.error for pair in self.pairing.pairs.values()), default=0)
        error = self.logits.error
        apart = f"the logits are NMSE {error_text(error)} apart"
        if error > tol.COARSE_LOGITS and any(s and not s.is_tested for s in self.suspicions):
            ledger.incomplete(f"{apart}, and the cache's type may be why", _ONE_AT_A_TIME)
        elif error > tol.PARTLY * tol.COARSE_LOGITS and weights < tol.SHORT_FLOAT:
            ledger.incomplete(f"{apart}, and no cause was found", _ONE_AT_A_TIME)


def _are_as_large(mine: Value, theirs: Value) -> bool:
    """For one token, if both have tokens."""
    here, there = (token_rows(v.trace.graph).get(v.tensor) for v in (mine, theirs))
    if here and there and here.shape == there.shape:
        return True
    return mine.tensor.layout.size == theirs.tensor.layout.size


def _was_cut(trace: Trace) -> bool:
    """Whether the user chose to end the recording inside this evaluation."""
    end = interruption(trace)
    return end is not None and end.intended
