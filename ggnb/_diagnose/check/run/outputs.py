"""The rows that go on to the logits are those of the tokens that predict something."""

import itertools
from collections import Counter
from collections.abc import Sequence

from ggnb._analysis.contexts import Batch
from ggnb._analysis.memory import Token
from ggnb._analysis.token_rows import logits_of, token_rows
from ggnb._diagnose.check.ledger import Cause
from ggnb._diagnose.check.run.wording import called
from ggnb._diagnose.kinds import CheckKind as Kind

_FIX = "Check which tokens are marked for output, and how their rows' indices are filled."


class Outputs:
    """A sequence that has logits in a batch has them for its last token.

    A program that scores given endings needs none there. It shows by asking for the logits of
    several tokens in a row, or of the token at which the endings branch.
    """

    def __init__(self) -> None:
        self._scores = False
        self._earlier: set[Token] = set()  # the last evaluation's tokens with logits

    def judge(self, batch: Batch) -> Cause | None:
        trace, logits = batch.trace, logits_of(batch.trace.graph)
        if logits is None or not (batch.sights or batch.states):
            return None
        picked = token_rows(trace.graph)[logits]
        rows = picked.tokens(trace.store)
        if picked.picker is None or not all(0 <= row < len(batch.tokens) for row in rows):
            return None  # an index out of range is a finding already
        outputs = {batch.tokens[row] for row in rows}
        text = _disorder(batch, rows) or self._early(batch, outputs)
        self._earlier = outputs
        if text is None:
            return None
        return Cause(trace, Kind.WRONG_OUTPUT_ROW, [picked.picker], text, _FIX, root="outputs")

    def _early(self, batch: Batch, outputs: set[Token]) -> str | None:
        own, children = set(batch.tokens), Counter(token.parent for token in batch.tokens)
        found = None
        for end in batch.tokens:
            if children[end] or end in outputs:
                continue
            last: Token | None = end
            branches = False
            while last in own and last and last not in outputs:
                last = last.parent
                branches |= children[last] > 1
            if last and last in outputs:
                self._scores |= branches or last.parent in outputs or last.parent in self._earlier
                found = found or (last, end)
        if found is None or self._scores:
            return None
        last, end = found
        return (
            f"This index gives logits to row {last.row}, {called(batch.trace, last)}. The last "
            f"token of that sequence, {called(batch.trace, end)} in row {end.row}, gets none."
        )


def _disorder(batch: Batch, rows: Sequence[int]) -> str | None:
    for first, second in itertools.pairwise(rows):
        if first == second:
            token = called(batch.trace, batch.tokens[first])
            return f"This index gives logits to row {first}, {token}, twice."
        if first > second:
            return f"This index has row {first} before row {second}, so their logits change places."
    return None
