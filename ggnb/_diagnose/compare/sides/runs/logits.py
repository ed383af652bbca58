"""How far the logits of paired tokens are apart, and where the generated texts part."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ggnb._analysis.measures import nmse
from ggnb._analysis.memory import Token
from ggnb._core import Array
from ggnb._diagnose.compare import tolerances as tol
from ggnb._diagnose.compare.numbers import error_text
from ggnb._diagnose.compare.sides.runs.partners import Alone
from ggnb._formats.vocabulary import texts_of

_PENDING = 64  # sequences whose next token is awaited
_BRANCHING = 8  # predictions that are kept once used, since another sequence may branch off there
_PARTINGS = 3  # that are told
_TOKENS_SHOWN = 12  # of the shared text


def logit_error(mine: Array, theirs: Array) -> float:
    """The NMSE about the mean, since a softmax ignores what is added to every logit."""
    return nmse(_centred(mine), _centred(theirs))


def _centred(logits: Array) -> Array:
    finite = logits[np.isfinite(logits)]
    return logits - finite.mean(dtype=float) if finite.size else logits


class Prediction(NamedTuple):
    token: Token
    mine: Array
    theirs: Array
    origin: str  # a sentence on where their difference arises

    def margins(self, id: int, rival: int) -> tuple[float, float]:
        """By how much each run prefers the first token."""
        here, there = (float(logits[id] - logits[rival]) for logits in (self.mine, self.theirs))
        return here, there

    def decides(self, id: int, rival: int) -> bool:
        """Whether the run's logits prefer the first token, and the reference's the second."""
        here, there = self.margins(id, rival)
        return here >= 0 >= there and here != there


class Logits:
    """`metadata` has the vocabulary."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.metadata = metadata
        self.rows = 0
        self._partings: list[str] = []
        self._sum = 0.0
        self._pending: dict[int, Prediction] = {}  # by context

    @property
    def error(self) -> float:
        return self._sum / max(self.rows, 1)

    def see(self, token: Token, mine: Array, theirs: Array, origin: str) -> float:
        """Take the logits of a token and of its partner. Gives their error."""
        error = logit_error(mine, theirs)
        self.rows, self._sum = self.rows + 1, self._sum + error
        self._pending[token.context] = Prediction(token, mine.copy(), theirs.copy(), origin)
        used = [key for key, found in self._pending.items() if found.token.continued]
        for key in {*used[:-_BRANCHING], *list(self._pending)[:-_PENDING]}:
            del self._pending[key]
        return error

    def part(self, token: Token, rival: Token) -> Alone:
        """The run generated `token` where the reference generated `rival`. Gives the reason."""
        if token.parent is None or token.id is None or rival.id is None:
            return Alone.SAMPLED
        ids, prediction = (token.id, rival.id), self._pending.get(token.parent.context)
        if prediction and max(ids) >= len(prediction.mine):
            prediction = None
        if len(self._partings) < _PARTINGS:
            self._partings.append(self._parting("The texts part", token.parent, ids, prediction))
        return Alone.PARTED if prediction and prediction.decides(*ids) else Alone.SAMPLED

    def notes(self) -> list[str]:
        """A run's last token is never evaluated, so only the logits tell of it."""
        notes = list(self._partings)
        for last in (found for found in self._pending.values() if not found.token.continued):
            ids = int(last.mine.argmax()), int(last.theirs.argmax())
            if ids[0] != ids[1] and len(notes) < _PARTINGS:
                notes.append(self._parting("The likeliest tokens differ", last.token, ids, last))
        return notes

    def _parting(
        self, what: str, last: Token, ids: tuple[int, int], prediction: Prediction | None
    ) -> str:
        mine, theirs = (self._spelled([id]) for id in ids)
        before = [token.id for token in last.lineage() if token.id is not None]
        more = "…" if len(before) > _TOKENS_SHOWN else ""
        text = (
            f"{what} at position {last.position + 1}, after {more}"
            f"{self._spelled(before[-_TOKENS_SHOWN:])}: the run has {mine}, and the reference "
            f"{theirs}."
        )
        return f"{text} {_why(prediction, ids, mine)}" if prediction else text

    def _spelled(self, ids: Sequence[int]) -> str:
        texts = texts_of(self.metadata, ids)
        return repr("".join(texts)) if texts else " ".join(map(str, ids))


def _why(prediction: Prediction, ids: tuple[int, int], word: str) -> str:
    here, there = prediction.margins(*ids)
    error = logit_error(prediction.mine, prediction.theirs)
    margins = f"The margin for {word} is {here:+.2g} in the run, and {there:+.2g} in the reference."
    apart = f"(NMSE {error_text(error)})"
    if prediction.decides(*ids) and error > tol.COARSE_LOGITS:
        return f"{margins} The logits differ {apart}. {prediction.origin}"
    if prediction.decides(*ids):
        return f"{margins} That is a near tie, and the logits agree {apart}. {prediction.origin}"
    if error > tol.COARSE_LOGITS:
        return f"{margins} So sampling chose, from logits that differ {apart}. {prediction.origin}"
    if error > tol.FLOOR:
        return f"{margins} So sampling chose, from logits that agree {apart}."
    return f"{margins} The logits are equal, so the sampling differs: its seed or its settings."
