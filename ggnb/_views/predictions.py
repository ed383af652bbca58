"""`Trace.predictions`: the likeliest next tokens, alone or beside a reference's."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ggnb._base.mistakes import is_whole
from ggnb._core import Array, Error, Trace, printable
from ggnb._diagnose.compare.sides.runs.logits import logit_error
from ggnb._views.lens import Lens, Wanted, lens_of
from ggnb._views.partners import Partners
from ggnb._views.text import layer_among, share, shown_rows, table
from ggnb._views.tokens import TextToken, at_rows, batch_of, labels, spelled, texts

_COLUMNS = 8  # of candidates, in the text


class Prediction(NamedTuple):
    id: int
    text: str | None  # None without a vocabulary
    logit: float
    probability: float  # by the softmax of the whole row, before any sampler


class Beside(NamedTuple):
    """One token at one layer, in a run and in its reference."""

    best: list[Prediction]
    theirs: list[Prediction] | None = None
    error: float | None = None  # the NMSE of the logits, about their mean

    @property
    def differs(self) -> bool:
        return self.theirs is not None and self.theirs[0].id != self.best[0].id


class Predictions(list[list[Prediction]]):
    """For each row, its best tokens. `tokens` has the tokens that they would follow."""

    def __init__(self, rows: Sequence[Beside], tokens: list[TextToken], layer: int | None) -> None:
        super().__init__(row.best for row in rows)
        self.tokens, self.layer = tokens, layer
        self._rows = rows

    def __repr__(self) -> str:
        source = "" if self.layer is None else f" from layer {self.layer}"
        if not self._rows:
            return f"Predictions{source}: none, since this evaluation outputs no row"
        names, lines = labels(self.tokens), []
        for n in shown_rows(len(self._rows)):
            if n is None:
                lines.append(["…"])
                continue
            row = self._rows[n]
            lines.append([names[n], "→", *_cells(row.best)])
            if row.theirs:
                lines.append(["  reference", "≠" if row.differs else "→", *_cells(row.theirs)])
        return table(f"Predictions{source}", lines)


def predictions(
    trace: Trace, k: Any = 5, layer: Any = None, partners: Partners | None = None
) -> Predictions:
    if not is_whole(k) or int(k) < 1:
        raise Error(f"predictions: k is how many tokens to give, from 1, but got {k!r}.")
    lens = lens_of(trace)
    layer = None if layer is None else layer_of(trace, lens, layer)
    rows = lens.rows(layer)
    found = beside(trace, lens, [(layer, row) for row in rows], int(k), partners)
    return Predictions(found, at_rows(batch_of(trace), rows) if rows else [], layer)


def layer_of(trace: Trace, lens: Lens, layer: Any) -> int:
    if not lens.layers:
        title = printable(trace.about.title)
        raise Error(f"predictions: layer= does not work on {title}, since {lens.why_not}.")
    return layer_among("predictions", layer, lens.layers, "residual with any token")


def beside(
    trace: Trace, lens: Lens, wanted: Sequence[Wanted], k: int, partners: Partners | None
) -> list[Beside]:
    """The reference's tokens are spelled by the run's vocabulary."""
    layers = list(dict.fromkeys(layer for layer, _ in wanted))

    def read(other: Trace, rows: list[int]) -> Mapping[int, dict[int | None, Array]]:
        theirs = lens_of(other)
        held = {n: set(theirs.rows(n)) for n in layers if n is None or n in theirs.layers}
        some = [(layer, row) for layer in held for row in rows if row in held[layer]]
        found: dict[int, dict[int | None, Array]] = {}
        for (layer, row), logits in zip(some, theirs.logits(some), strict=True):
            found.setdefault(row, {})[layer] = logits
        return found

    others = partners.read(list({row for _, row in wanted}), read) if partners else {}
    found = []
    for (layer, row), logits in zip(wanted, lens.logits(wanted), strict=True):
        entry = Beside(best(trace, logits, k))
        if (other := others.get(row, {}).get(layer)) is not None:
            size = min(len(logits), len(other))  # one of them may pad its vocabulary
            with np.errstate(all="ignore"):
                finite = np.isfinite(logits).any() and np.isfinite(other).any()
                error = logit_error(logits[:size], other[:size]) if finite else np.nan
            entry = entry._replace(theirs=best(trace, other, k), error=error)
        found.append(entry)
    return found


def best(trace: Trace, logits: Array, k: int) -> list[Prediction]:
    """A NaN comes first, to be seen. Of equals, the lowest id does, as in greedy sampling."""
    with np.errstate(invalid="ignore"):  # a signalling NaN
        logits = logits.astype(np.float64)
    ranked, k = np.where(np.isnan(logits), np.inf, logits), min(k, len(logits))
    ids = np.flatnonzero(ranked >= np.partition(ranked, -k)[-k])
    ids = ids[np.argsort(-ranked[ids], kind="stable")][:k]
    with np.errstate(invalid="ignore"):
        powers = np.exp(logits - logits.max())
    columns = ids.tolist(), texts(trace, ids.tolist()), logits[ids].tolist()
    return list(map(Prediction, *columns, (powers[ids] / powers.sum()).tolist()))


def _cells(row: Sequence[Prediction]) -> list[str]:
    cells = [f"{share(p.probability):>6} {spelled(p.id, p.text)}" for p in row[:_COLUMNS]]
    return [*cells, "…"] if len(row) > _COLUMNS else cells
