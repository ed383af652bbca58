"""How two runs differ in what went in: their prompts, their positions, and what a token sees."""

import math
from dataclasses import dataclass, replace

from ggnb._analysis import caches, tokens
from ggnb._analysis.memory import Token
from ggnb._capture.prompt import prompt_of
from ggnb._core import Provenance, Trace, counted
from ggnb._diagnose.compare import inputs, tolerances as tol
from ggnb._diagnose.compare.mismatch import Mismatch
from ggnb._diagnose.compare.sides.runs.partners import Alone, Departure, Partners, Place, View
from ggnb._diagnose.kinds import CompareKind as Kind

_KEPT = 4  # prompts that differ; each keeps a trace


@dataclass
class _Prompt:
    trace: Trace  # in which it leaves the reference's
    departure: Departure | None  # None if it only ends earlier
    last: Token


class Prompts:
    """A prompt is wrong if it leaves one of the reference's that the run never gets through."""

    def __init__(self, partners: Partners, first: Trace) -> None:
        self.partners, self.reference = partners, partners.reference
        both = first, self.reference.subject.first
        mine, theirs = (prompt_of(Provenance.of(trace.metadata).command) for trace in both)
        # In batches of one, only the command lines tell a prompt's tokens from generated ones.
        self.differ = bool(mine and theirs and mine.certain and theirs.certain and mine != theirs)
        self._prompts: dict[Token, _Prompt] = {}  # by the token that departs
        self._short: _Prompt | None = None
        self._went_on = False  # with the reference's next token, after the first logits

    def see(self, trace: Trace, place: Place, fate: Place | Departure) -> None:
        token = place.token
        if isinstance(fate, Place):
            self._went_on |= self._short is not None
            is_end = place.predicts and not self._went_on
            self._short = _Prompt(trace, None, token) if is_end else None
        elif fate.why is Alone.PROMPT:
            if fate.token not in self._prompts and len(self._prompts) < _KEPT:
                start = token.parent if self.partners.was_generated(place) else None
                self._prompts[fate.token] = _Prompt(trace, fate, start or token)
            prompt = self._prompts.get(fate.token)
            if prompt and prompt.last is token.parent and not self.partners.was_generated(place):
                prompt.last = token

    def fault(self) -> Mismatch | None:
        for prompt in self._prompts.values():
            departure = prompt.departure
            assert departure is not None
            if (end := self._missed_end(departure)) and (fault := _fault(prompt, end)):
                return fault
            if self.differ and departure.rivals:
                return _fault(replace(prompt, last=departure.token), departure.rivals[0])
        if self._short and self._short.last in self.reference.lineages:
            return _fault(self._short, self.reference.prompt_end(self._short.last))
        return None

    def _missed_end(self, departure: Departure) -> Token | None:
        """The last token of the reference's prompt that the run should have had there."""
        ends = [self.reference.prompt_end(rival) for rival in departure.rivals]
        missed = [end for end in ends if end.context not in self.partners.reached]
        if ends and not missed:
            return None
        before = departure.parent
        if before and self.reference.prompt_end(before).context == before.context:
            return before  # the run's prompt is longer
        return missed[0] if missed else None


def _fault(prompt: _Prompt, end: Token) -> Mismatch | None:
    trace, mine, theirs = prompt.trace, prompt.last.lineage(), end.lineage()
    given, wanted = ([t.id for t in side if t.id is not None] for side in (mine, theirs))
    batch = tokens.token_ids(trace) or []
    start = next((n for n, t in enumerate(mine) if t.evaluation == trace.evaluation), 0)
    run = tokens.Passage([tokens.Step(trace, start, given[start:])], given)
    if fault := inputs.token_fault(run, wanted, len(wanted), None, whole=True):
        if batch != given[start:]:
            fault.patch, fault.expected = {}, None
        return fault
    if prompt.departure is None:
        return None
    token, rival = prompt.departure.token, prompt.departure.rivals[0]
    leaf = tokens.position_leaf(trace.graph) or tokens.token_leaf(trace.graph)
    assert leaf is not None
    text = f"token {token.id} has position {token.position}, but {rival.position} in the reference"
    if token.position == rival.position:
        return None
    return Mismatch(trace, Kind.INPUT, [leaf], text, "Check the positions.", rank=inputs.FIRST)


def batch_fault(mine: Trace, theirs: Trace) -> Mismatch | None:
    """How the tokens differ, of two evaluations that are compared whole."""
    given, wanted = tokens.token_ids(mine), tokens.token_ids(theirs)
    if not given or not wanted:
        return None
    run = tokens.Passage([tokens.Step(mine, 0, given)], given)
    return inputs.token_fault(run, wanted, len(wanted), None, whole=True)


def sight_fault(trace: Trace, mine: Place, theirs: Place) -> Mismatch | None:
    """How what a token sees differs from what its partner does, in any layer."""
    for pool, view in zip(caches.pools(trace.graph), mine.views, strict=False):
        for other in theirs.views:
            if view.layers & other.layers and (text := _other_sight(view, other)):
                text = f"the token at position {mine.token.position} {text}"
                fix = "Check the mask: its window, and which sequences share cells."
                return Mismatch(trace, Kind.MASK, [pool.mask], text, fix, rank=inputs.FIRST)
    return None


def _other_sight(mine: View, theirs: View) -> str | None:
    if mine.positions != theirs.positions:
        here, there = _extent(mine), _extent(theirs)
        if here == there:
            return f"sees {here}, but not the same ones as in the reference"
        return f"sees {here}; in the reference it sees {there}"
    if mine.contexts and theirs.contexts and mine.contexts != theirs.contexts:
        return "sees other tokens than in the reference, at the same positions"
    if not math.isclose(mine.bias, theirs.bias, rel_tol=tol.ALIKE_ELEMENT):
        return "has other values in its row of the mask than in the reference"
    return None


def _extent(view: View) -> str:
    return f"{counted(view.tokens, 'token')}, at positions {view.first} to {view.last}"
