"""Judges a weight against its reference: is the difference more than its type explains?"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ggnb._analysis.layers import layer_in
from ggnb._core import Array, Value, listed
from ggnb._diagnose.compare import tolerances as tol
from ggnb._diagnose.compare.buffers import values_of
from ggnb._diagnose.compare.weights import deviations, experts
from ggnb._diagnose.compare.weights.deviations import Deviation, Sides
from ggnb._diagnose.compare.weights.fit import Fit
from ggnb._diagnose.compare.weights.forms import PLAIN, Form
from ggnb._diagnose.compare.weights.low_rank import CORNER
from ggnb._diagnose.compare.weights.merging import Merge, Scale
from ggnb._diagnose.compare.weights.rows import Catalogue, Rows, is_matrix, row_sums
from ggnb._diagnose.kinds import CompareKind as Kind


@dataclass
class Pair:
    weight: Value
    rows: Rows  # what it should be made of
    by: str
    fit: Fit
    deviation: Deviation | None = None  # from those rows in the needed form
    form: Form | None = PLAIN  # of those rows, that it holds; None if it holds none that is known
    needed: Form = PLAIN
    holds: Rows | None = None  # the other reference weight that it holds in place of its own,
    held_form: Form | None = None  # and in which form
    merge: Merge | None = None  # its LoRAs, which the reference has merged in
    scales: Sequence[Scale] = ()  # those that fit

    def right(self, catalogue: Catalogue, form: Form | None = None) -> Array:
        """The values with which the graph computes what the reference does."""
        values = (form or self.needed)(catalogue.gather(self.rows))
        return self.merge.unmerged(values) if self.merge else values

    @property
    def partner(self) -> str:
        return listed(self.rows.names, 2 if self.rows.names[4:] else 4)

    @property
    def called(self) -> str:
        """The partner as messages name it."""
        same = self.partner == self.weight.name
        return f"the reference's {self.partner}" if same else self.partner

    @property
    def follows_weight(self) -> bool:
        """Whether it is a bias that was paired row for row as its weight was."""
        return self.rows.width == 1


class Judge:
    """folded: the scales that the converter may have put into weights."""

    def __init__(
        self, catalogue: Catalogue, merges: Mapping[Value, Merge], folded: Collection[float]
    ) -> None:
        self.catalogue, self.merges, self.folded = catalogue, merges, folded

    def noise(self, weight: Value, names: Sequence[str]) -> float:
        theirs = (self.catalogue.values[name].tensor.layout.type for name in names)
        own = tol.type_noise(weight.tensor.layout.type)
        return max(own + max(map(tol.type_noise, theirs), default=0.0), tol.COMPUTED)

    def pair(self, weight: Value, rows: Rows, by: str, sums: Array | None = None) -> Pair:
        """sums: the `row_sums`, if they are at hand."""
        pair = Pair(weight, rows, by, Fit(0.0, 1.0, 0.0, [], 0.0), merge=self.merges.get(weight))
        self._examine(pair, sums)
        pair.form = pair.deviation.form if pair.deviation else PLAIN
        return pair

    def expect(self, pair: Pair, form: Form) -> Deviation | None:
        """Judge a weight by another form of the reference's values."""
        if form != pair.needed:
            pair.needed = form
            if not pair.holds:
                self._examine(pair)
            if pair.deviation and pair.form and form != PLAIN:
                pair.deviation = deviations.other_form(pair.deviation, pair.form, form, pair.called)
        return pair.deviation

    def _examine(self, pair: Pair, sums: Array | None = None) -> None:
        weight, rows, merge = pair.weight, pair.rows, pair.merge
        noise = self.noise(weight, rows.names)
        if merge:
            pair.scales, more = merge.fit(pair.needed(self.catalogue.gather(rows)))
            noise += more

        def matrices() -> tuple[Array, Array]:
            right = pair.needed(self.catalogue.gather(rows))
            if merge:
                right = merge.unmerged(right, [scale.ratio for scale in pair.scales])
            return values_of(weight).reshape(-1, rows.width), right

        theirs = self.catalogue.values[rows.names[0]].tensor.layout.type
        lean = tol.type_lean(weight.tensor.layout.type) + tol.type_lean(theirs)
        lean += tol.NOISY_REFERENCE * tol.type_noise(theirs) + pair.needed.slack
        sums = row_sums(*matrices()) if sums is None else sums
        pair.fit, pair.deviation = Fit.of(sums, rows.width, noise, lean), None
        name = pair.needed.text(pair.called)
        if merge and not merge.finite:
            text, fix = "has a LoRA that holds NaN or Inf", "Convert the adapter again."
            pair.deviation = Deviation(Kind.WEIGHT, text, fix, "LoRA not finite")
        elif not pair.fit.healthy:
            sides = Sides(*matrices(), pair.fit, weight.type, name, weight.shape)
            sides = sides._replace(experts=experts.count_of(weight))
            pair.deviation = deviations.deviation(
                sides, self.folded if pair.needed == PLAIN else ()
            )
        elif tol.SHORT_FLOAT < pair.fit.noise < tol.EVEN_NOISE and _is_plain_in_layer(pair):
            corners = matrices() if merge else self._first_rows(weight, rows)
            pair.deviation = deviations.low_rank(Sides(*corners, pair.fit, weight.type, name))

    def _first_rows(self, weight: Value, rows: Rows) -> tuple[Array, Array]:
        mine = np.asarray(weight[(0,) * (len(weight.shape) - 2) + (slice(CORNER),)], np.float32)
        first = replace(rows, origin=rows.origin[: len(mine)], row=rows.row[: len(mine)])
        return mine, self.catalogue.gather(first)


def _is_plain_in_layer(pair: Pair) -> bool:
    """Whether it is a layer's matrix. Embeddings have many equal rows, which round alike."""
    weight, rows = pair.weight, pair.rows
    whole = rows.width == weight.ne[0] and not rows.turned and pair.needed == PLAIN
    return is_matrix(weight) and whole and layer_in(weight.name) is not None
