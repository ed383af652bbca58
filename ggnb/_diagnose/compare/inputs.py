"""Inputs are compared first: whatever follows a wrong one is wrong too."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ggnb._analysis.measures import nmse
from ggnb._analysis.tokens import Passage, common_prefix, ids_leaf, position_leaf
from ggnb._base.words import counted, listed, plural, ranges
from ggnb._core import Array, ElementType, Tensor, Trace
from ggnb._diagnose.compare import tolerances as tol
from ggnb._diagnose.compare.buffers import values_of
from ggnb._diagnose.compare.config.keys import override
from ggnb._diagnose.compare.mismatch import Mismatch
from ggnb._diagnose.compare.numbers import error_text
from ggnb._diagnose.compare.weights.deviations import Sides, deviation
from ggnb._diagnose.compare.weights.fit import Fit
from ggnb._diagnose.compare.weights.rows import row_sums
from ggnb._diagnose.kinds import CompareKind as Kind
from ggnb._formats.vocabulary import texts_of

FIRST = (-1.0,)  # the rank of a wrong input

_POSITIONS_SHOWN = 6
_NUMBERING = "Number the tokens from 0, and count on from one batch to the next."


def token_fault(
    run: Passage, ids: list[int], length: int, texts: Sequence[str] | None, whole: bool
) -> Mismatch | None:
    """How a run's tokens differ from the prompt, which is the first `length` of `ids`.

    whole: whether the run is all that there was, so that it should reach the prompt's end.
    """
    end = run.batch_end(length)
    if run.ids[:end] == ids[:end] and (end >= length or not whole):
        return None
    wanted = ids[:length]
    given = _given_for(wanted, run, end)
    edits = difflib.SequenceMatcher(None, wanted, given, autojunk=False).get_opcodes()
    (kind, i, j, k, m), *others = (edit for edit in edits if edit[0] != "equal")
    step = next((s for s in run.steps if k < s.start + len(s.ids)), run.steps[-1])
    trace, bos = step.trace, step.trace.metadata.get("tokenizer.ggml.bos_token_id")

    def shown(some: list[int], words: Sequence[str] | None = None) -> str:
        words = words or texts_of(trace.metadata, some)
        return listed(f"{id} {words[n]!r}" if words else id for n, id in enumerate(some))

    extra, missing = shown(given[k:m]), shown(wanted[i:j], texts[i:j] if texts else None)
    fix: str | None = "Check the tokenizer, and what the program feeds the model."
    if shift := _shift(np.array(given), np.array(wanted)):
        text = f"the tokens {shift}: they begin {shown(given[:3])}"
    elif len(given) == len(wanted) > 1 and len(offset := set(np.subtract(given, wanted))) == 1:
        text = f"every token id is off by {offset.pop()}"
    elif twice := _fed_twice(run, wanted):
        text = (
            f"the token {shown(given[twice : twice + 1])} is fed twice: it was restored at "
            f"position {twice - 1}, and is fed again at position {twice}"
        )
        fix = "After restoring a cache, feed only the tokens that it does not hold."
    elif kind == "replace":
        text = f"at position {k} the run has {extra}, where the reference has {missing}"
    else:
        odd = given[k:m] or wanted[i:j]
        what = "BOS token" if odd == [bos] else plural("token", len(odd))
        verb = "lacks the" if missing else "has an extra" if len(odd) == 1 else "has extra"
        text = f"the run {verb} {what} at position {k}: {extra or missing}"
        if odd == [bos] and k <= 1 and not others:
            fix = override("tokenizer.ggml.add_bos_token", bool(missing))
    leaf = ids_leaf(trace.graph)
    assert leaf is not None
    right = np.array(ids[step.start :][: len(step.ids)])
    fault = Mismatch(trace, Kind.INPUT, [leaf], text, fix, rank=FIRST)
    if len(given) == len(wanted) and len(right) == len(step.ids) == leaf.layout.size:
        fault.patch = {trace[leaf].index: str(right.tolist())}
        fault.expected = lambda: right.reshape(leaf.shape)
    return fault


def _given_for(wanted: list[int], run: Passage, end: int) -> list[int]:
    """The run's tokens that stand for the prompt, whose last batch ends at `end`."""
    given = run.ids[: max(run.prompt_length, min(end, len(wanted)))]
    if given == wanted:
        return run.ids[:end]
    if run.ids[: run.prompt_length] == wanted[1:]:
        return wanted[1:]  # with a generated token after it, this would look like a shift
    return given


def _fed_twice(run: Passage, wanted: list[int]) -> int | None:
    """The position of the first token fed, if it repeats the last restored one and should not."""
    at, ids = run.restored, run.ids
    if 0 < at < len(ids) and ids[at] == ids[at - 1] and common_prefix(ids, wanted) >= at:
        rest = ids[at + 1 : len(wanted) + 1]
        return at if rest == wanted[at : at + len(rest)] else None
    return None


def position_fault(
    trace: Trace, told: list[int], right: list[int], fix: str = _NUMBERING
) -> Mismatch | None:
    if told == right or not (leaf := position_leaf(trace.graph)):
        return None
    offsets = set(np.subtract(told, right).tolist())
    how = f"shifted by {offsets.pop()}" if len(offsets) == 1 else "wrong"
    counting = right == list(range(right[0], right[-1] + 1))
    wanted = ranges(right) if counting else listed(right, _POSITIONS_SHOWN)
    text = f"the positions are {how}: {listed(told, _POSITIONS_SHOWN)} for {wanted}"
    fault = Mismatch(trace, Kind.INPUT, [leaf], text, fix, rank=FIRST)
    if counting and leaf.layout.size == len(right):
        fault.patch = {trace[leaf].index: f"np.arange({right[0]}, {right[-1] + 1})"}
    return fault


class Partner(NamedTuple):
    """An input of the reference, laid out as the leaf that takes it."""

    leaf: Tensor
    name: str
    values: Array
    error: float


def partners(
    trace: Trace, leaves: Sequence[Tensor], theirs: Mapping[str, Array]
) -> Iterator[Partner]:
    """By values, and then by name. An input that matches no leaf goes to the only possible one."""
    options = [
        _partner(trace, leaf, name, array)
        for name, array in theirs.items()
        for leaf in leaves
        if (leaf.layout.size, leaf.layout.type.integer) == (array.size, array.dtype.kind == "i")
    ]
    options.sort(key=lambda option: (min(option.error, tol.ALIKE_INPUT), not _named(option)))
    while options:
        best = options.pop(0)
        others = [o for o in options if o.leaf is not best.leaf and o.name != best.name]
        rivals = (o for o in options if o.leaf is best.leaf or o.name == best.name)
        flagged = "input" in best.leaf.flags
        contested = any(not _named(o) and ("input" in o.leaf.flags or not flagged) for o in rivals)
        # A constant input, such as an attention mask of ones, need not be in the graph at all.
        if best.error < tol.ALIKE_INPUT or _named(best) or (not contested and np.ptp(best.values)):
            yield best
            options = others


def _named(option: Partner) -> bool:
    return option.leaf.name == option.name


def _partner(trace: Trace, leaf: Tensor, name: str, array: Array) -> Partner:
    values, squeezed = values_of(trace[leaf]), np.squeeze(array)
    ways = [array.reshape(leaf.shape)]
    if squeezed.shape != np.squeeze(values).shape == squeezed.T.shape:
        ways.append(squeezed.T.reshape(leaf.shape))
    return min((Partner(leaf, name, way, nmse(values, way)) for way in ways), key=lambda p: p.error)


def input_fault(
    trace: Trace, leaf: Tensor, name: str, right: Array, their_type: ElementType
) -> Mismatch | None:
    if fault := _fault(trace, leaf, f"the reference's {name}", right, their_type):
        fault.patch = {trace[leaf].index: f"ref[{name!r}].numpy().reshape{leaf.shape}"}
    return fault


def _fault(
    trace: Trace, leaf: Tensor, called: str, right: Array, their_type: ElementType
) -> Mismatch | None:
    values, integer = values_of(trace[leaf]), leaf.layout.type.integer
    mine, theirs = (side.reshape(-1, leaf.ne[0]).astype(np.float32) for side in (values, right))
    noise = max(tol.type_noise(leaf.layout.type), tol.type_noise(their_type), tol.COMPUTED)
    fit = Fit.of(row_sums(mine, theirs), leaf.ne[0], noise, 2 * noise)
    found = deviation(Sides(mine, theirs, fit, leaf.type, called))
    if np.array_equal(values, right) if integer else found is None:
        return None
    if shift := _shift(values, right):
        text = f"against {called}, its values {shift}"
    elif values.ndim > 1 and nmse(values, right.reshape(values.shape[::-1]).T) < tol.SAME_INPUT:
        text = f"it is the transpose of {called}"
    elif found and found.form:
        text = f"it {found.text}"
    else:
        text = f"it differs from {called}"
        wrong = np.argwhere(~np.isclose(values, right, rtol=0 if integer else tol.ALIKE_ELEMENT))
        if len(wrong):
            text += f" in {counted(len(wrong), 'element')}, first at {wrong[0].tolist()}"
        text += f" (NMSE {error_text(fit.error)})"
    fix = "Check how the input is prepared."
    return Mismatch(trace, Kind.INPUT, [leaf], text, fix, rank=FIRST, expected=lambda: right)


def handed_fault(trace: Trace, leaf: Tensor, right: Array) -> Mismatch | None:
    """How a leaf differs from the result that an earlier graph made for it."""
    return _fault(trace, leaf, "the result of the graph before", right, leaf.layout.type)


def _shift(values: Array, right: Array) -> str | None:
    """Words for a shift along one axis, if that is all the difference there is."""
    if values.shape != right.shape:
        return None
    limit = min(tol.SAME_INPUT, nmse(values, right) / tol.COLLAPSED)
    for by in (1, 2, 3, 4):
        for axis in (a for a, n in enumerate(values.shape) if n > 2 * by):
            a, b = np.moveaxis(values, axis, 0), np.moveaxis(right, axis, 0)
            for way, mine, theirs in (("later", a[by:], b[:-by]), ("earlier", a[:-by], b[by:])):
                if nmse(mine, theirs) <= (0 if a.dtype.kind == "i" else limit) and np.ptp(mine):
                    along = f" along axis {a.ndim - 1 - axis}" if a.ndim > 1 else ""
                    return f"are shifted by {by}{along}, to {way} positions"
    return None
