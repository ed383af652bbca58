"""A token sees one sequence, each position once, up to itself, and as far back as its window."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ggnb._analysis.contexts import Batch, Sight
from ggnb._analysis.memory import Memory, Token
from ggnb._base.words import plural, ranges
from ggnb._core import Array, counted
from ggnb._diagnose.check.ledger import Cause, CheckLedger
from ggnb._diagnose.check.run.evictions import Fate, before, fate_of
from ggnb._diagnose.check.run.positions import wrong_position
from ggnb._diagnose.check.run.shifts import disordered_keys, misplaced_keys
from ggnb._diagnose.check.run.wording import called, origin
from ggnb._diagnose.kinds import CheckKind as Kind

_MASK = "Check how the mask is filled, and the sequences and positions that the cells are given."
_ROLLBACK = (
    "After a rollback past what a sliding cache keeps, evaluate the sequence again; "
    "or keep every cell (--swa-full)."
)
_HELD = "The cache still holds them, for this sequence or another: writes pass their cells by."
_EVICTED = (
    "Tokens that are no longer seen are taken for evicted on purpose: their cells are reused."
)
_UNDECIDED = (
    "earlier tokens are no longer seen, and the run does not show whether they were evicted",
    "If the program removes none, check how the mask is filled.",
)


@dataclass
class Window:
    """What the tokens so far allow a pool's window to be: sliding, in chunks, or none."""

    most: int = 0  # positions that a token has seen
    width: int | None = None  # that the tokens have seen which do not reach back to the start
    sliding: bool = True
    chunk: int = 0  # the greatest divisor of where those begin

    def admits(self, first: int, position: int, cut: bool) -> bool:
        span = position - first + 1
        self.most = max(self.most, span)
        if cut:
            self.width, self.chunk = self.width or span, math.gcd(self.chunk, first)
            self.sliding = self.sliding and span == self.width
        return (
            self.width is None
            or self.most <= (self.width if self.sliding else 0)
            or self.most <= self.chunk
        )


class Flaw(NamedTuple):
    kind: Kind
    text: str
    fix: str = _MASK


class Visibility:
    def __init__(self, ledger: CheckLedger) -> None:
        self._ledger = ledger
        self._windows: dict[Memory, Window] = {}
        self._ends: list[Token] = []  # the last evaluation's tokens that it did not continue
        self._fates: dict[tuple[Memory, int, Token], Fate] = {}  # in this evaluation
        self._evicting: set[Memory] = set()  # whose windows may be no more than evictions

    def judge(self, batch: Batch) -> Iterator[Cause]:
        self._fates.clear()
        for sight in batch.sights:
            tokens = sight.memory.tokens.items()
            embedded = np.array([cell for cell, token in tokens if token.id is None], int)
            for row in np.argsort([token.position for token in batch.tokens], kind="stable"):
                # The tokens of an image may share a position, and see one another.
                ordered = not np.isin(sight.seen[row], embedded).any()
                for judge in (misplaced_keys, disordered_keys, wrong_position) if ordered else ():
                    if cause := judge(batch, sight, row):
                        yield cause
                        return
                if len(sight.seen[row]) and (found := self._fault(batch, sight, row, ordered)):
                    kind, text, fix = found
                    text = (
                        f"In {batch.trace.graph.index.name(sight.pool.mask)}, row {row} is "
                        f"{called(batch.trace, batch.tokens[row])}. {text}"
                    )
                    yield Cause(batch.trace, kind, [sight.pool.attention], text, fix, root=kind)
                    return
        self._ends = [token for token in batch.tokens if not token.continued] or self._ends

    def _fault(self, batch: Batch, sight: Sight, row: int, ordered: bool) -> Flaw | None:
        memory, token, own = sight.memory, batch.tokens[row], int(sight.cells[row])
        if own not in (view := sight.pool.attended(row)):
            text = f"Its own cell, {own}, lies outside the view of the cache that attention reads, "
            fix = "Make that view (n_kv) reach the last cell in use."
            return Flaw(Kind.MISSING_CONTEXT, f"{text}cells {view[0]} to {view[-1]}.", fix)
        if own not in sight.seen[row]:
            return Flaw(Kind.MISSING_CONTEXT, f"It does not see its own cell, {own}.")
        if not ordered:
            return None
        cells = sight.seen[row][np.argsort(memory.positions[sight.seen[row]], kind="stable")]
        positions = memory.positions[cells]
        later = [memory.tokens[cell] for cell in cells[positions > token.position].tolist()]
        if later and all(other.sequence == token.sequence for other in later):
            return self._future(batch, sight, row, later)
        if flaw := _mixture(batch, memory, cells, token, later):
            return flaw
        for place in np.flatnonzero(np.diff(positions) > 1).tolist():
            if flaw := self._gap(sight, row, *cells[place : place + 2].tolist()):
                return flaw
        if token.parent is None and token.position > 0 and batch.told:
            return self._alone(batch, sight, row)
        return self._cut_short(batch, sight, row, int(cells[0]))

    def _future(self, batch: Batch, sight: Sight, row: int, later: list[Token]) -> Flaw | None:
        """Embedding models may attend both ways. No model that generates does."""
        sequence = batch.tokens[row].sequence
        rows = [n for n, token in enumerate(batch.tokens) if token.sequence == sequence]
        metadata = batch.trace.metadata
        if all(np.array_equal(sight.seen[n], sight.seen[row]) for n in rows):
            if metadata.get(f"{metadata.get('general.architecture')}.attention.causal") is False:
                return None
            if not _predicts(batch):
                return None
        text = f"It sees {counted(len(later), 'later token')} of its sequence, "
        return Flaw(Kind.FUTURE_TOKEN, text + f"from {called(batch.trace, later[0])} on.")

    def _gap(self, sight: Sight, row: int, below: int, above: int) -> Flaw | None:
        """It sees these two cells, and none of the positions between them."""
        memory = sight.memory
        lost = range(memory.positions[below] + 1, memory.positions[above])
        where = f"{plural('position', len(lost))} {ranges(lost)}"
        text = f"It sees earlier tokens, but none at {where}."
        *hidden, start = before(memory.tokens[above], len(lost) + 1) or [memory.tokens[above]]
        if len(hidden) != len(lost) or start.context != memory.tokens[below].context:
            return Flaw(Kind.MISSING_CONTEXT, text)
        if self._is_held(sight, row, hidden):
            return Flaw(Kind.MISSING_CONTEXT, f"{text} {_HELD}")
        return None

    def _is_held(self, sight: Sight, row: int, hidden: list[Token]) -> bool:
        """Whether the cache shows that it still has them. If not, the report says what is known."""
        key = sight.memory, sight.pool.attended(row).start, hidden[0]
        if key not in self._fates:
            self._fates[key] = fate_of(sight, row, hidden)
        if self._fates[key] is Fate.UNKNOWN:
            self._ledger.incomplete(*_UNDECIDED)
        elif self._fates[key] is Fate.EVICTED and sight.memory not in self._evicting:
            self._evicting.add(sight.memory)
            self._ledger.notes.append(_EVICTED)
        return self._fates[key] is Fate.HELD

    def _alone(self, batch: Batch, sight: Sight, row: int) -> Flaw | None:
        """It begins above position 0, as is right only if the program chose so."""
        memory, position = sight.memory, batch.tokens[row].position
        alone = "It sees nothing but itself, though"
        last = next((t for t in self._ends if t.position == position - 1), None)
        if last and not last.continued:
            return Flaw(Kind.MISSING_CONTEXT, f"{alone} it follows {called(batch.trace, last)}.")
        held = (t for c, t in memory.tokens.items() if memory.positions[c] == position - 1)
        replaced = (t for t in sight.replaced.values() if t.position == position - 1)
        if (last := next(itertools.chain(held, replaced), None)) is None:
            note = f"A sequence begins at position {position}, with nothing before it."
            self._ledger.notes.append(note)
            return None
        if fate_of(sight, row, last.lineage()) is Fate.EVICTED:
            self._ledger.incomplete(
                "a sequence begins above position 0, in cells that were freed of earlier positions",
                "If the program is meant to clear the sequence, it should begin again at 0.",
            )
            return None
        text = f"{alone} the cache holds {called(batch.trace, last, position - 1)}."
        fix = "Check that its sequence is given the prefix's cells, and how the mask is filled."
        return Flaw(Kind.MISSING_CONTEXT, text, fix)

    def _cut_short(self, batch: Batch, sight: Sight, row: int, cell: int) -> Flaw | None:
        memory, token = sight.memory, batch.tokens[row]
        first, missing = int(memory.positions[cell]), memory.tokens[cell].parent
        window = self._windows.setdefault(memory, Window())
        cut, tried = first > 0 and missing is not None, replace(window)
        if tried.admits(first, token.position, cut):
            self._windows[memory] = tried
            return None
        span = token.position - first + 1
        seen = f"It sees back to position {first}, which is {counted(span, 'token')}"
        shorter = cut and tried.most > span
        if shorter:
            text = f"{seen}, where an earlier token saw {tried.most}."
        else:
            text = f"{seen}, where an earlier token was kept to the last {tried.width}."
        if not cut or missing is None:
            del self._windows[memory]
            return Flaw(Kind.MISSING_CONTEXT, text)
        # What the program removes is gone from every pool, while a window hides it in one.
        windowed = any(other.context == missing.context for _, other in batch.visible(row))
        if shorter and window.width and len(batch.sights) == 1:
            windowed = memory not in self._evicting
        lost = memory.evicted.get((missing, cell // memory.size))
        removable = not windowed and (shorter or lost is not None)
        if removable and not self._is_held(sight, row, before(memory.tokens[cell], first)):
            return None
        del self._windows[memory]
        if lost is None or not shorter:
            return Flaw(Kind.MISSING_CONTEXT, f"{text} {_HELD}" if removable else text)
        text += f" Cell {lost} was written over, so {called(batch.trace, missing)} was evicted."
        return Flaw(Kind.MISSING_CONTEXT, text, _ROLLBACK if windowed else _MASK)


def _predicts(batch: Batch) -> bool:
    """Whether the graph ends in a value for each token of the vocabulary, and in nothing else."""
    size = len(batch.trace.metadata.get("tokenizer.ggml.tokens", ()))
    return not size or batch.trace.graph.nodes[-1].ne[0] == size


def _mixture(
    batch: Batch, memory: Memory, cells: Array, token: Token, later: list[Token]
) -> Flaw | None:
    """What shows that `cells`, in order of position, are not of one line of tokens."""
    trace, moved = batch.trace, memory.moved[cells]

    def held(place: int) -> str:
        other = memory.tokens[int(cells[place])]
        return f"cell {cells[place]} ({called(trace, other)}, {origin(other)})"

    # A shift may squeeze tokens together, and drops those that the next ones were computed after.
    steady, steps = ~moved[1:] & ~moved[:-1], np.diff(memory.positions[cells])
    strange = memory.contexts[cells[1:], 1] != memory.contexts[cells[:-1], 0]
    breaks = np.flatnonzero(steady & (steps == 1) & strange).tolist()
    breaks = [place for place in breaks if memory.tokens[int(cells[place])].row is not None]
    if (twice := np.flatnonzero(steady & (steps == 0))).size:
        text = f"It sees two tokens at one position: {held(twice[0])} and {held(twice[0] + 1)}."
    elif later:
        text = f"It sees {held(len(cells) - len(later))}."
    elif breaks:
        text = f"It sees {held(breaks[0] + 1)}, which was not computed after {held(breaks[0])}."
    else:
        return None
    if _is_another_sequence(batch, token, {memory.tokens[cell] for cell in cells.tolist()}):
        return Flaw(Kind.OTHER_SEQUENCE, text)
    text += " That is a branch that it does not continue, left from a rollback or another sequence."
    fix = "Check that a rollback frees the rejected cells, and that the mask hides free cells and "
    return Flaw(Kind.OTHER_BRANCH, text, f"{fix}those of other sequences.")


def _is_another_sequence(batch: Batch, token: Token, seen: set[Token]) -> bool:
    """Whether a token that it sees, and does not follow, goes on in the batch or began apart."""
    own = set(token.lineage())
    foreign = seen - own
    parents = {other.parent for other in batch.tokens}
    ends = (other for other in batch.tokens if other not in parents)
    if any(not foreign.isdisjoint(end.lineage()) for end in ends):
        return True
    return any(own.isdisjoint(other.lineage()) for other in foreign)
