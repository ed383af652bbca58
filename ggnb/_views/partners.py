"""The tokens of a reference that have the same contexts as a run's, and where the two part."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

from ggnb._analysis.memory import Token
from ggnb._core import Trace
from ggnb._views.history import History, Run
from ggnb._views.tokens import have_same_tokens

T = TypeVar("T")


class Partners:
    """by_row: the reference is this very evaluation, as it was before an edit."""

    def __init__(self, trace: Trace, reference: Trace, *, by_row: bool = False) -> None:
        self.trace, self.reference = trace, reference
        # `gg.run` of a recorded graph has its tokens, but not the evaluations that came before.
        is_rerun = trace.about.backend or reference.about.backend
        self.by_row = by_row or bool(is_rerun and have_same_tokens(trace, reference))

    def read(
        self, rows: Sequence[int], read: Callable[[Trace, list[int]], Mapping[int, T]]
    ) -> dict[int, T]:
        """By this run's row. `read` gives what one of the reference's evaluations has of some."""
        found: dict[int, T] = {}
        for trace, pairs in self._evaluations(rows):
            theirs = read(trace, list(dict.fromkeys(pairs.values())))
            found = {row: theirs[other] for row, other in pairs.items() if other in theirs} | found
        return found

    def _evaluations(self, rows: Sequence[int]) -> Iterator[tuple[Trace, dict[int, int]]]:
        if self.by_row:
            yield self.reference, {row: row for row in rows}
            return
        batch, other = Run.through(self.trace).batch, Run(self.reference)
        contexts = {row: batch[row].context for row in rows if 0 <= row < len(batch)}
        known = other.history.by_context
        for count in range(len(other.history.batches), len(other)):
            if all(context in known for context in contexts.values()):
                break
            other.follow(count + 1)
        pairs: dict[int, dict[int, int]] = {}
        for row, context in contexts.items():
            for token in known.get(context, ()):
                if token.row is not None:
                    number = (token.evaluation or 0) if len(other.traces) > 1 else 0
                    pairs.setdefault(number, {})[row] = token.row
        for number in sorted(pairs):
            yield other.traces[number], pairs[number]


def partings(mine: History, theirs: History) -> dict[int, Token]:
    """By place in `mine.tokens`: where the reference goes on with another token, and with which."""
    found = {}
    for place, token in enumerate(mine.tokens):
        if token.id is not None and token.context not in theirs.by_context:
            rival = theirs.successors.get(token.parent.context if token.parent else None)
            if rival and rival.id is not None:
                found[place] = rival
    return found
