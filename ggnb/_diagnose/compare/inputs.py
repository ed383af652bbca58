"""Inputs are compared first: whatever follows a wrong one is wrong too."""

import difflib
from collections.abc import Iterator, Sequence

import numpy as np

from ggnb._analysis.measures import nmse
from ggnb._analysis.tokens import Passage, Step, position_leaf, token_leaf
from ggnb._core.tensor import Tensor
from ggnb._core.trace import Trace
from ggnb._core.types import Array, ElementType
from ggnb._core.words import counted
from ggnb._diagnose.compare.keys import override
from ggnb._diagnose.compare.ledger import Fault
from ggnb._diagnose.compare.rows import row_sums, values_of
from ggnb._diagnose.compare.weights import Fit, deviation, type_noise
from ggnb._diagnose.compare.wording import error_text, listed, ranges
from ggnb._formats.vocabulary import texts_of

FIRST = (-1.0,)  # the rank of a wrong input


def token_fault(
    run: Passage, ids: list[int], length: int, texts: Sequence[str] | None, whole: bool
) -> Fault | None:
    """How a run's tokens differ from the prompt, which is the first `length` of `ids`.

    whole: whether the run is all that there was, so that it should reach the prompt's end.
    """
    end = run.batch_end(length)
    if run.ids[:end] == ids[:end] and (end >= length or not whole):
        return None
    given, wanted = run.ids[: max(run.prompt_length, min(end, length))], ids[:length]
    if given == wanted:
        given = run.ids[:end]
    edits = difflib.SequenceMatcher(None, wanted, given, autojunk=False).get_opcodes()
    kind, i, j, k, m = next(edit for edit in edits if edit[0] != "equal")
    step = next((s for s in run.steps if k < s.start + len(s.ids)), run.steps[-1])
    trace, bos = step.trace, step.trace.metadata.get("tokenizer.ggml.bos_token_id")

    def shown(some: list[int], words: Sequence[str] | None) -> str:
        words = words or texts_of(trace.metadata, some)
        return listed(f"{id} {words[n]!r}" if words else id for n, id in enumerate(some))

    extra, missing = shown(given[k:m], None), shown(wanted[i:j], texts[i:j] if texts else None)
    remedy = "Check the tokenizer, and what the program feeds the model."
    if shift := _shift(np.array(given), np.array(wanted)):
        text = f"the tokens {shift}: they begin {shown(given[:3], None)}"
    elif len(given) == len(wanted) > 1 and len(offset := set(np.subtract(given, wanted))) == 1:
        text = f"every token id is off by {offset.pop()}"
    elif kind == "replace":
        text = f"at position {k} the run has {extra}, where the reference has {missing}"
    else:
        odd = given[k:m] or wanted[i:j]
        what = "BOS token" if odd == [bos] else "token" + "s" * (len(odd) > 1)
        verb = f"has {'an ' * (len(odd) == 1)}extra" if kind == "insert" else "lacks the"
        text = f"the run {verb} {what} at position {k}: {extra or missing}"
        if odd == [bos] and not i + k > 2:
            remedy = f"Try {override('tokenizer.ggml.add_bos_token', kind != 'insert')}"
    leaf = token_leaf(trace.graph)
    assert leaf is not None
    right = np.array(ids[step.start :][: len(step.ids)])
    fault = Fault(trace, "input", text, remedy, FIRST, [leaf])
    if len(given) == len(wanted) and len(right) == len(step.ids):
        fault.patch = {trace[leaf].index: str(right.tolist())}
        fault.expected = lambda: right.reshape(leaf.shape)
    return fault


def position_fault(step: Step) -> Fault | None:
    right = list(range(step.start, step.start + len(step.ids)))
    if step.positions in (None, right) or (leaf := position_leaf(step.trace.graph)) is None:
        return None
    assert step.positions is not None
    offsets = set(np.subtract(step.positions, right).tolist())
    how = f"shifted by {offsets.pop()}" if len(offsets) == 1 else "wrong"
    text = f"the positions are {how}: {listed(step.positions, 6)} for {ranges(right)}"
    fault = Fault(step.trace, "input", text, "Number the tokens from 0.", FIRST, [leaf])
    if leaf.layout.size == len(right):
        fault.patch = {step.trace[leaf].index: f"np.arange({right[0]}, {right[-1] + 1})"}
    return fault


def paired_inputs(
    trace: Trace, leaves: Sequence[Tensor], theirs: dict[str, Array]
) -> Iterator[tuple[Tensor, str, Array]]:
    """Each of the reference's inputs with its leaf, laid out as the leaf is.

    An input that matches no leaf's values goes to the only leaf that it could be.
    """
    options = []
    for name, array in theirs.items():
        for leaf in leaves:
            if leaf.layout.size == array.size and leaf.layout.type.integer == (
                array.dtype.kind == "i"
            ):
                values, squeezed = values_of(trace[leaf]), np.squeeze(array)
                ways = [array.reshape(leaf.shape)]
                if squeezed.shape != np.squeeze(values).shape == squeezed.T.shape:
                    ways.append(squeezed.T.reshape(leaf.shape))
                right = min(ways, key=lambda way: nmse(values, way))
                options.append(
                    (min(nmse(values, right), 1e-2), leaf.name != name, leaf, name, right)
                )
    options.sort(key=lambda option: option[:2])
    while options:
        error, unnamed, leaf, name, right = options[0]
        rivals = [o for o in options[1:] if (o[2] is leaf or o[3] == name) and o[1]]
        rivals = [o for o in rivals if "input" in o[2].flags or "input" not in leaf.flags]
        # A constant input, such as an attention mask of ones, need not be in the graph at all.
        if error < 1e-2 or not unnamed or (not rivals and np.ptp(right)):
            yield leaf, name, right
            options = [o for o in options if o[2] is not leaf and o[3] != name]
        else:
            options.pop(0)


def input_fault(
    trace: Trace, leaf: Tensor, name: str, right: Array, their_type: ElementType
) -> Fault | None:
    values = values_of(trace[leaf])
    sides = [side.reshape(-1, leaf.ne[0]).astype(np.float32) for side in (values, right)]
    noise = max(type_noise(leaf.layout.type), type_noise(their_type), 1e-13)
    fit = Fit.of(row_sums(*sides), leaf.ne[0], noise, 2 * noise)
    found = deviation(sides[0], sides[1], fit, leaf.type, f"the reference's {name}")
    if np.array_equal(values, right) if leaf.layout.type.integer else found is None:
        return None
    if shift := _shift(values, right):
        text = f"against the reference's {name}, its values {shift}"
    elif values.ndim > 1 and nmse(values, right.reshape(values.shape[::-1]).T) < 1e-6:
        text = f"it is the transpose of the reference's {name}"
    elif found and found.scale is not None:
        text = f"it {found.text}"
    else:
        wrong = np.argwhere(~np.isclose(values, right, rtol=1e-2 * (not leaf.layout.type.integer)))
        where = (
            f" in {counted(len(wrong), 'element')}, first at {wrong[0].tolist()}"
            if len(wrong)
            else ""
        )
        text = f"it differs from the reference's {name}{where} (NMSE {error_text(fit.error)})"
    remedy = "Check how the input is prepared."
    fault = Fault(trace, "input", text, remedy, FIRST, [leaf], expected=lambda: right)
    if np.squeeze(right).shape == np.squeeze(values).shape:
        fault.patch = {trace[leaf].index: f"ref[{name!r}].numpy().reshape{leaf.shape}"}
    return fault


def _shift(values: Array, right: Array) -> str | None:
    """Words for a shift along one axis, if that is all the difference there is."""
    if values.shape != right.shape:
        return None
    exact = values.dtype.kind == "i"
    for distance in (1, 2, 3, 4):
        for axis in (a for a, n in enumerate(values.shape) if n > 2 * distance):
            a, b = np.moveaxis(values, axis, 0), np.moveaxis(right, axis, 0)
            for way, mine, theirs in (
                ("later", a[distance:], b[:-distance]),
                ("earlier", a[:-distance], b[distance:]),
            ):
                if nmse(mine, theirs) <= (0 if exact else min(1e-6, nmse(a, b) / 100)) and np.ptp(
                    mine
                ):
                    along = f" along axis {values.ndim - 1 - axis}" * (values.ndim > 1)
                    return f"are shifted by {distance}{along}, to {way} positions"
    return None
