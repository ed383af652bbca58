"""A token sees one sequence, each position once, up to itself, and as far back as its window."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ggnb._analysis.contexts import Batch, Sight
from ggnb._analysis.memory import Memory, Token
from ggnb._core import Array, counted
from ggnb._core.words import plural, ranges
from ggnb._diagnose.check.ledger import Cause
from ggnb._diagnose.check.run.shifts import misplaced_keys
from ggnb._diagnose.check.run.wording import called, origin
from ggnb._diagnose.kinds import CheckKind as Kind

_MASK = "Check how the mask is filled, and the sequences and positions that the cells are given."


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


class Visibility:
    def __init__(self) -> None:
        self._windows: dict[Memory, Window] = {}
        self._ends: list[Token] = []  # the last evaluation's tokens that it did not continue

    def judge(self, batch: Batch) -> Iterator[Cause]:
        for sight in batch.sights:
            tokens = sight.memory.tokens.items()
            embedded = np.array([cell for cell, token in tokens if token.id is None], int)
            for row in np.argsort([token.position for token in batch.tokens], kind="stable"):
                # The tokens of an image may share a position, and see one another.
                ordered = not np.isin(sight.seen[row], embedded).any()
                if ordered and (cause := misplaced_keys(batch, sight, row)):
                    yield cause
                    return
                if len(sight.seen[row]) and (found := self._fault(batch, sight, row, ordered)):
                    kind, text = found
                    text = (
                        f"In {batch.trace.graph.index.name(sight.pool.mask)}, row {row} is "
                        f"{called(batch.trace, batch.tokens[row])}. {text}"
                    )
                    yield Cause(batch.trace, kind, [sight.pool.attention], text, _MASK, root=kind)
                    return
        self._ends = [token for token in batch.tokens if not token.continued] or self._ends

    def _fault(
        self, batch: Batch, sight: Sight, row: int, ordered: bool
    ) -> tuple[Kind, str] | None:
        memory, token, own = sight.memory, batch.tokens[row], int(sight.cells[row])
        if own not in sight.seen[row]:
            return Kind.MISSING_CONTEXT, f"It does not see its own cell, {own}."
        if not ordered:
            return None
        cells = sight.seen[row][np.argsort(memory.positions[sight.seen[row]], kind="stable")]
        positions, steps = memory.positions[cells], np.diff(memory.positions[cells])
        later = [memory.tokens[cell] for cell in cells[positions > token.position].tolist()]
        if later and all(other.sequence == token.sequence for other in later):
            return self._future(batch, sight, row, later)
        if text := _mixture(batch, memory, cells, token, later):
            return Kind.OTHER_SEQUENCE, text
        if (gaps := np.flatnonzero(steps > 1)).size:
            lost = range(positions[gaps[0]] + 1, positions[gaps[0] + 1])
            where = f"{plural('position', len(lost))} {ranges(lost)}"
            return Kind.MISSING_CONTEXT, f"It sees earlier tokens, but none at {where}."
        text = self._cut_short(batch, memory, int(cells[0]), token)
        return (Kind.MISSING_CONTEXT, text) if text else None

    def _future(
        self, batch: Batch, sight: Sight, row: int, later: list[Token]
    ) -> tuple[Kind, str] | None:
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
        return Kind.FUTURE_TOKEN, text + f"from {called(batch.trace, later[0])} on."

    def _cut_short(self, batch: Batch, memory: Memory, cell: int, token: Token) -> str | None:
        first = int(memory.positions[cell])
        if token.parent is None and batch.told:
            before = next((t for t in self._ends if t.position == token.position - 1), None)
            if before and not before.continued:
                return (
                    f"It sees nothing but itself, though it follows {called(batch.trace, before)}."
                )
        window = self._windows.setdefault(memory, Window())
        cut = first > 0 and memory.tokens[cell].parent is not None
        if window.admits(first, token.position, cut):
            return None
        del self._windows[memory]
        span = token.position - first + 1
        seen = f"It sees back to position {first}, which is {counted(span, 'token')}"
        if cut and window.most > span:
            return f"{seen}, where an earlier token saw {window.most}."
        return f"{seen}, where an earlier token was kept to the last {window.width}."


def _predicts(batch: Batch) -> bool:
    """Whether the graph ends in a value for each token of the vocabulary, and in nothing else."""
    size = len(batch.trace.metadata.get("tokenizer.ggml.tokens", ()))
    return not size or batch.trace.graph.nodes[-1].ne[0] == size


def _mixture(
    batch: Batch, memory: Memory, cells: Array, token: Token, later: list[Token]
) -> str | None:
    """Words for what shows that `cells`, in order of position, are of several sequences."""
    trace, moved = batch.trace, memory.moved[cells]

    def held(place: int) -> str:
        other = memory.tokens[int(cells[place])]
        about = f"{called(trace, other)}, sequence {other.sequence}, {origin(other)}"
        return f"cell {cells[place]} ({about})"

    # A shift may squeeze tokens together, and drops those that the next ones were computed after.
    steady, steps = ~moved[1:] & ~moved[:-1], np.diff(memory.positions[cells])
    if (twice := np.flatnonzero(steady & (steps == 0))).size:
        return f"It sees two tokens at one position: {held(twice[0])} and {held(twice[0] + 1)}."
    if later:
        return f"It is of sequence {token.sequence}, and sees {held(len(cells) - len(later))}."
    strange = memory.contexts[cells[1:], 1] != memory.contexts[cells[:-1], 0]
    for place in np.flatnonzero(steady & (steps == 1) & strange).tolist():
        if memory.tokens[int(cells[place])].row is not None:
            return f"It sees {held(place + 1)}, which was not computed after {held(place)}."
    return None
