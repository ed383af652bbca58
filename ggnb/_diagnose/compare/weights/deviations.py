"""What sets a weight apart from its reference, in words."""

import math
from collections.abc import Collection, Hashable
from typing import NamedTuple

import numpy as np

from ggnb._analysis.measures import nmse
from ggnb._base.words import counted, listed
from ggnb._core import TYPES, Array
from ggnb._diagnose.compare import tolerances as tol
from ggnb._diagnose.compare.numbers import error_text, literal
from ggnb._diagnose.compare.weights import experts
from ggnb._diagnose.compare.weights.fit import Fit, form_of
from ggnb._diagnose.compare.weights.forms import Form
from ggnb._diagnose.compare.weights.low_rank import differs_by_low_rank
from ggnb._diagnose.compare.weights.names import family
from ggnb._diagnose.compare.weights.rows import SKETCH, Rows, row_sums
from ggnb._diagnose.kinds import CompareKind as Kind

LOW_RANK, ZERO, TRANSPOSED, SHUFFLED = "low rank", "zero", "transposed", "shuffled"  # details

_AGAIN = "Convert it again."
_ROWS_FITTED = 4096  # at most


class Deviation(NamedTuple):
    """A difference that rounding does not explain. The graph may yet be built to expect it."""

    kind: Kind
    text: str  # follows the weight's name, unless it is about `order`
    fix: str
    detail: Hashable = None  # tells it from others of its manner
    form: Form | None = None  # if the weight is that of the reference
    order: tuple[int, ...] = ()  # if it has the reference's experts in another order

    @property
    def manner(self) -> Hashable:
        return self.kind, self.form


class Sides(NamedTuple):
    matrix: Array
    reference: Array
    fit: Fit
    type: str  # the matrix's
    name: str  # the reference's
    shape: tuple[int, ...] = ()  # of the weight that the matrix is made of
    experts: int | None = None  # how many it has a part for

    def agree(self, reference: Array) -> bool:
        return nmse(self.matrix.reshape(-1), reference.reshape(-1)) <= self.fit.limit


def deviation(sides: Sides, folded: Collection[float] = ()) -> Deviation | None:
    matrix, reference, fit, type, name, *_ = sides
    if fit.healthy:
        return None
    if not np.isfinite(matrix).all():
        return None if sides.agree(reference) else _not_finite(sides)
    if not matrix.any():
        return Deviation(Kind.WEIGHT, f"is all zero, unlike {name}", _AGAIN, ZERO)
    if _was_rounded(matrix, reference):
        return None
    form = form_of(matrix, reference, fit, folded)
    if form and form.scale is not None:
        return _changed(name, form)
    if found := _moved_experts(sides) or _transposed(sides) or (not form and low_rank(sides)):
        return found
    if 0 < len(fit.bad_rows) <= len(matrix) // 2 and not (form and len({*form.scales} - {1}) > 1):
        return _in_rows(sides)._replace(form=form)
    if form:
        return _changed(name, form)
    if _is_shuffle(matrix, reference, fit):
        text = f"holds the values of {name} in another order"
        fix = "Check how the converter permutes or reshapes it."
        return Deviation(Kind.WEIGHT_ORDER, text, fix, SHUFFLED)
    size = f"NMSE {error_text(fit.error)}, where {type} explains {error_text(fit.limit, 0)}"
    return Deviation(Kind.WEIGHT, f"differs from {name} ({size})", _AGAIN, f"{fit.error:.0e}")


def low_rank(sides: Sides) -> Deviation | None:
    """A difference such as a LoRA makes that the two sides do not share."""
    if not differs_by_low_rank(sides.matrix, sides.reference, sides.fit.noise):
        return None
    text = f"differs from {sides.name} by a matrix of low rank, such as a LoRA adds"
    fix = (
        "If the reference has an adapter merged in, run with the same one (--lora), "
        "and check that the adapter's file has this weight."
    )
    return Deviation(Kind.WEIGHT, text, fix, LOW_RANK)


def other_form(found: Deviation, held: Form, needed: Form, name: str) -> Deviation:
    """`found` is against the needed form, of a weight that holds another one."""
    text = f"holds {held.text(name)}, where {needed.text(name)} is needed"
    kind = Kind.WEIGHT_OFFSET if held.offset != needed.offset else Kind.WEIGHT
    if found.kind is Kind.WEIGHT_SCALE and found.form and found.form.scale:
        kind, text = found.kind, f"{_scaled(found.form.scale)}: it {text}"
    fix = f"Have the converter store {needed.text(name)}."
    return Deviation(kind, text, fix, (held, needed), found.form)


def _not_finite(sides: Sides) -> Deviation:
    finite = np.isfinite(sides.matrix)
    count, row = int((~finite).sum()), int(np.argmin(finite.all(axis=1)))
    where = experts.rows_text([row], len(finite), sides.experts)
    text = (
        f"holds {counted(count, 'NaN or Inf value')}, the first in {where}; {sides.name} does not"
    )
    return Deviation(Kind.WEIGHT, text, _AGAIN, ("not finite", count, row))


def _changed(name: str, form: Form) -> Deviation:
    held = form.text(f"({name})" if " + " in name or " × " in name else name)
    if form.function or form.scale is None:
        kind = Kind.WEIGHT if form.function else Kind.WEIGHT_SCALE
        return Deviation(kind, f"holds {held}", f"Have the converter store {name}.", form=form)
    verb = "subtract" if form.offset > 0 else "add"
    undo = [f"{verb} {literal(abs(form.offset))}"] if form.offset else []
    if form.scale != 1:
        undo.append("negate it" if form.scale == -1 else f"divide by {literal(form.scale)}")
    kind = Kind.WEIGHT_OFFSET if form.offset else Kind.WEIGHT_SCALE
    text = f"{'is offset' if form.offset else _scaled(form.scale)}: it holds {held}"
    return Deviation(kind, text, f"In the converter, {listed(undo)}.", form=form)


def _scaled(factor: float) -> str:
    return "is negated" if factor == -1 else f"is scaled by {literal(factor)}"


def _moved_experts(sides: Sides) -> Deviation | None:
    if not sides.experts or sides.matrix.size % sides.experts:
        return None
    mine, theirs = (side.reshape(sides.experts, -1) for side in sides[:2])
    step = 1 + mine.shape[1] // (4 * SKETCH)
    apart = [np.square(theirs[:, ::step] - own[::step]).sum(axis=1) for own in mine]
    order = [n if d[n] == d.min() else int(d.argmin()) for n, d in enumerate(apart)]
    fit = Fit.of(row_sums(mine, theirs[order]), mine.shape[1], sides.fit.noise, math.inf)
    if order == list(range(sides.experts)) or not fit.healthy:
        return None
    text = experts.described(order)
    fix = "Have the converter stack the experts by their numbers."
    return Deviation(Kind.WEIGHT_ORDER, text, fix, order=tuple(order))


def _transposed(sides: Sides) -> Deviation | None:
    """With its shape kept, as llama.cpp would refuse another."""
    shape = [n for n in sides.shape if n > 1]
    if len(shape) < 2:
        return None
    ways = (shape, [*shape[:-2], shape[-1], shape[-2]])
    if not any(sides.agree(sides.reference.reshape(way).mT) for way in ways):
        return None
    text, fix = f"is transposed, against {sides.name}", "Transpose it in the converter."
    return Deviation(Kind.WEIGHT_ORDER, text, fix, TRANSPOSED)


def _in_rows(sides: Sides) -> Deviation:
    bad = sides.fit.bad_rows
    text = (
        f"differs from {sides.name} in {experts.rows_text(bad, len(sides.matrix), sides.experts)}"
    )
    mine, theirs = (side[bad[:_ROWS_FITTED]].astype(float) for side in sides[:2])
    part = Fit.of(row_sums(mine, theirs), mine.shape[1], sides.fit.noise)
    form = form_of(mine, theirs, part, ()) if mine.any() else Form((0.0,))
    scale = form.scale if form and not form.offset and not form.function else None
    if scale is not None:
        text += f", where it {_scaled(scale) if scale else 'is zero'}"
    return Deviation(Kind.WEIGHT, text, _AGAIN, (tuple(bad), scale))


def _was_rounded(matrix: Array, reference: Array) -> bool:
    """Whether one side passed through a short float on its way to a longer one."""
    sides = ((matrix, reference), (reference, matrix))
    dtypes = (TYPES["f16"].dtype, TYPES["bf16"].dtype)
    return any(np.array_equal(a, b.astype(d).astype(a.dtype)) for d in dtypes for a, b in sides)


def _is_shuffle(matrix: Array, reference: Array, fit: Fit) -> bool:
    if fit.error < tol.COLLAPSED * fit.noise:
        return False
    if fit.noise < tol.SHORT_FLOAT:
        return nmse(np.sort(matrix, None), np.sort(reference, None)) <= fit.limit
    # Once sorted, any two samples of a distribution are within a coarse type's noise.
    mine, theirs = (np.linalg.norm(side, axis=0) for side in (matrix, reference))
    limit = min(nmse(mine, theirs) / tol.COLLAPSED, fit.noise / tol.MARGIN)
    return nmse(np.sort(mine), np.sort(theirs)) < limit


def swap(name: str, right: Rows, other: str, held: Rows) -> Deviation:
    """Of a weight that should hold `right`, and holds another."""
    text, parts = f"holds {other} where {name} belongs", (held.content[1], right.content[1])
    if held.names == right.names:
        text = f"holds the wrong part of {other}: rows from {parts[0]} for rows from {parts[1]}"
    detail = *map(family, held.names), parts
    return Deviation(Kind.WEIGHT_SWAP, text, "Check the converter's name map.", detail)
