"""What to feed another implementation, so that it computes what an evaluation's tokens should."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum

from ggnb._analysis import topology
from ggnb._analysis.caches import rotation_of
from ggnb._analysis.contexts import Batch, Contexts, Sight
from ggnb._analysis.masks import hidden, mask_slot
from ggnb._analysis.memory import Token
from ggnb._analysis.tokens import Passage, Step
from ggnb._core import Trace


class Unfollowed(Enum):
    """Why a sequence's tokens are not known."""

    EMBEDDINGS = "its sequence holds embeddings in place of tokens"
    UNRECORDED = "it continues evaluations that were not recorded"
    UNIDENTIFIED = "it sees restored cells whose tokens cannot be told"
    STATE = "it goes on from a state that was restored or shifted, or was not replayed"
    DISORDER = "its cache was shifted or changed in a way that cannot be followed"


@dataclass(eq=False)
class Line:
    """One sequence, as far as an evaluation takes it. A token's index is its right position."""

    tokens: list[Token]  # without those that a shift has dropped
    rows: list[int]  # of the evaluation's own tokens, which are the last
    shifted: bool = False
    unfollowed: Unfollowed | None = None
    cells: list[dict[int, int]] = field(default_factory=list)  # by Sight: the index in each cell

    @property
    def start(self) -> int:
        return len(self.tokens) - len(self.rows)

    @property
    def ids(self) -> list[int]:
        """Of a line that is followed."""
        return [token.id or 0 for token in self.tokens]


class Lines:
    """Follows a run's evaluations, in order.

    prompt: if an evaluation begins with these ids, it is one sequence whatever its positions say.
    """

    def __init__(self, prompt: Sequence[int] = ()) -> None:
        self._contexts, self._prompt = Contexts(), list(prompt)
        self._last: Token | None = None
        self._misnumbered = False  # whether the positions up to `_last` jump
        self._complete = True  # whether all that was done to the caches was seen

    def follow(self, trace: Trace, embeddings: Sequence[int] = ()) -> tuple[Batch, list[Line]]:
        """embeddings: ids for a batch that has no tokens."""
        batch = self._contexts.follow(trace)
        if len(embeddings) == len(batch.tokens):
            for token, id in zip(batch.tokens, embeddings, strict=True):
                token.id = id
        self._mend(batch)
        parents = {token.parent for token in batch.tokens}
        lines = [_line(batch, token) for token in batch.tokens if token not in parents]
        for sight in batch.sights:
            self._complete &= not sight.changes and trace.store.has(sight.pool.caches[0].read)
        for line in lines:
            line.unfollowed = _unfollowed(batch, line) or self._unexplained(batch, line)
        return batch, lines

    def _unexplained(self, batch: Batch, line: Line) -> Unfollowed | None:
        """A line that sees other tokens than its own is at fault, if all is known of them."""
        others: list[Token | None] = []
        for sight, cells in zip(batch.sights, line.cells, strict=True):
            others += map(sight.memory.tokens.get, _seen(sight, line) - cells.keys())
        if any(token is None or token.row is None for token in others):
            return Unfollowed.UNIDENTIFIED
        # Keys that no RoPE has turned are shifted without a graph.
        if others and not (self._complete and any(map(rotation_of, batch.sights[0].pool.caches))):
            return Unfollowed.DISORDER
        return None

    def _mend(self, batch: Batch) -> None:
        """Join what only a wrong mask or wrong positions have parted."""
        ids = [token.id for token in batch.tokens]
        prompted = len(self._prompt) > 1 and ids[: len(self._prompt)] == self._prompt[: len(ids)]
        if prompted and len(ids) <= len(self._prompt) and ids and not batch.tokens[0].parent:
            for before, token in itertools.pairwise(batch.tokens):
                token.parent = before
        for token in batch.tokens:
            last, self._last = self._last, token
            gap = token.parent is None or token.parent.position < token.position - 1
            if gap and batch.sights and last and last.position == token.position - 1:
                token.parent = last
            # Once a sequence's positions are out of order, only its mask tells how it goes on.
            if last and (self._misnumbered or token.parent is last) and _sees(batch, token, last):
                token.parent = last
                self._misnumbered |= token.position != last.position + 1
            else:
                self._misnumbered = False


def _sees(batch: Batch, token: Token, other: Token) -> bool:
    """Whether a token sees another, which no shift has moved."""
    for sight in batch.sights:
        memory, cells = sight.memory, sight.seen[token.row or 0]
        unmoved = cells[(memory.contexts[cells, 0] == other.context) & ~memory.moved[cells]]
        if any(memory.tokens.get(cell) is other for cell in unmoved.tolist()):
            return True
    return False


def _line(batch: Batch, end: Token) -> Line:
    own, lineage = set(batch.tokens), end.lineage()
    rows = [token.row or 0 for token in lineage if token in own]
    line = Line(lineage, rows)
    if moved := _moved(batch, line):
        line.shifted, line.tokens = True, _remaining(lineage, moved)
    line.cells = [_cells(sight, line) for sight in batch.sights]
    return line


def _moved(batch: Batch, line: Line) -> dict[int, int]:
    """By context, the positions to which shifts have moved the tokens that a line sees."""
    found = {}
    for sight in batch.sights:
        memory, seen = sight.memory, sight.seen[line.rows[-1]]
        for cell in seen[memory.moved[seen]].tolist():
            if cell in memory.tokens:
                found[memory.tokens[cell].context] = int(memory.positions[cell])
    return found


def _remaining(lineage: Sequence[Token], moved: Mapping[int, int]) -> list[Token]:
    """Of the tokens that have had a position, the latest has it now."""
    found: list[Token] = []
    for token in reversed(lineage):
        if moved.get(token.context, token.position) == lineage[-1].position - len(found):
            found.append(token)
    return found[::-1]


def _cells(sight: Sight, line: Line) -> dict[int, int]:
    """One cell in the line's stream for each of its tokens: if there is a choice, one that it sees.

    Another sequence may have the same text, so of two that it sees, the token's own.
    """
    index = {token.context: place for place, token in enumerate(line.tokens)}
    size, seen = sight.pool.caches[0].size, _seen(sight, line)
    stream, own = sight.cells[line.rows[0]] // size, set(line.tokens)
    held = sight.memory.tokens
    fitting = (c for c, token in held.items() if c // size == stream and token.context in index)
    best_last = sorted(fitting, key=lambda c: (c in seen, held[c] in own))
    chosen = {index[held[cell].context]: cell for cell in best_last}
    chosen |= {place: int(sight.cells[row]) for place, row in enumerate(line.rows, line.start)}
    return {cell: place for place, cell in chosen.items()}


def _seen(sight: Sight, line: Line) -> set[int]:
    return {cell for row in line.rows for cell in sight.seen[row].tolist()}


def _unfollowed(batch: Batch, line: Line) -> Unfollowed | None:
    if unknown := [token for token in line.tokens if token.id is None]:
        if unknown[0].row is not None:
            return Unfollowed.EMBEDDINGS
        return Unfollowed.UNIDENTIFIED if batch.sights else Unfollowed.STATE
    if line.shifted and (line.start < 0 or len(line.tokens) != line.tokens[-1].position + 1):
        return Unfollowed.DISORDER
    first = line.tokens[0]
    if first.position and not line.shifted and (first.row is None or _has_history(batch, line)):
        return Unfollowed.UNRECORDED
    return None


def _has_history(batch: Batch, line: Line) -> bool:
    """Whether, in a cache that is not understood, a line attends to more cells than it wrote."""
    if batch.sights:
        return False
    for node in topology.working(batch.trace.graph):
        slot = mask_slot(node)
        if slot is not None and (mask := batch.trace.store.operand(node, slot)):
            return bool((~hidden(mask.numpy()[0, 0])).any(axis=0).sum() > len(line.tokens))
    return False


def passages(followed: Iterable[tuple[Batch, Sequence[Line]]]) -> list[Passage]:
    """Each sequence that these evaluations work on, from its start until a shift."""
    traces: dict[Token, Trace] = {}
    ends: dict[Token, Line] = {}
    for batch, lines in followed:
        for line in (line for line in lines if not line.shifted and not line.unfollowed):
            traces |= dict.fromkeys(line.tokens[line.start :], batch.trace)
            if line.start:
                ends.pop(line.tokens[line.start - 1], None)
            ends[line.tokens[-1]] = line
    return [_passage(line, traces) for line in ends.values()]


def _passage(line: Line, traces: Mapping[Token, Trace]) -> Passage:
    restored = sum(token.row is None for token in line.tokens)
    pairs = enumerate(itertools.pairwise(line.tokens), 1)
    ends = [at for at, (a, b) in pairs if a.evaluation not in (None, b.evaluation)]
    return Passage(list(_steps(line, traces)), line.ids, restored, ends)


def _steps(line: Line, traces: Mapping[Token, Trace]) -> Iterator[Step]:
    """Tokens that none of the evaluations computed count to the next that comes."""
    ids, start, end = line.ids, 0, 0
    for trace, tokens in itertools.groupby(line.tokens, traces.get):
        end += len(list(tokens))
        if trace is not None:
            yield Step(trace, start, ids[start:end])
            start = end
