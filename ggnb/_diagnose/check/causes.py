"""The faults that `check` knows, each told in a sentence or two."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ggnb._analysis.masks import mask_slot
from ggnb._core.layout import Layout
from ggnb._core.tensor import Tensor
from ggnb._core.trace import Trace
from ggnb._core.types import Array
from ggnb._core.words import counted
from ggnb._diagnose.check.evidence import Element, Evidence, Seen, index_in
from ggnb._diagnose.check.headroom import CAST, F16_MAX, SUMS, Hidden, hidden_halves, safe_scale
from ggnb._diagnose.isolate import on_gpu
from ggnb._diagnose.wording import number, place
from ggnb.ops import _traits as traits
from ggnb.ops._op import OPS

CheckKind = Literal[
    "bad block",
    "bad weight",
    "bad input",
    "NaN under the mask",
    "fully masked row",
    "index out of range",
    "f16 overflow",
    "q8_1 overflow",
    "overflow",
    "undefined result",
    "not finite",
    "crash",
]

SQUARE_MAX = float(np.sqrt(np.finfo(np.float32).max))

# The operand values that an op has no finite result for: the slot, a test, and what goes wrong.
_DOMAINS: dict[str, tuple[int, Callable[[Array], Array], str]] = {
    "DIV": (1, lambda x: x == 0, "division by zero"),
    "LOG": (0, lambda x: x <= 0, "logarithm of a number that is not positive"),
    "SQRT": (0, lambda x: x < 0, "square root of a negative number"),
}


@dataclass(eq=False)
class Cause:
    """A fault, and what became of the values that it spoilt."""

    trace: Trace
    tensor: Tensor
    kind: CheckKind
    text: str
    fix: str | None = None
    root: Any = None  # causes of one kind with the same root are one finding
    latent: bool = False  # this run got away with it
    echoes: int = 0  # other nodes with the same fault
    reached: int = 0  # nodes that inherited it
    reader: Tensor | None = None  # the first node to read it
    swallower: Tensor | None = None  # the first to turn it into finite numbers
    masker: Tensor | None = None  # the attention whose mask covers it all
    escapes: bool = False  # it got to an output


def held(evidence: Evidence, leaf: Tensor, seen: Seen, view: Layout) -> Cause:
    """A leaf that is not finite where `view` shows it."""
    trace, type = evidence.trace, leaf.layout.type
    name, first = trace.graph.index.label(leaf), seen.first_dirty()
    index = first and index_in(leaf.layout, view, first.at)
    if type.quantised and index:
        row = f" of row {place(index[:3], leaf.ne[1:])}" if len(leaf.shape) > 1 else ""
        text = (
            f"{name} has a bad {type.name} block: block {index[3] // type.block}{row} decodes to "
            f"{_spoilt(seen, first, index, leaf, 'decoded value')}."
        )
        return Cause(trace, leaf, "bad block", text, "Fetch or quantise the model again.")
    holds = f"holds {_spoilt(seen, first, index, leaf)}"
    if "weight" in leaf.flags:
        fix = "Fetch or convert the model again."
        return Cause(trace, leaf, "bad weight", f"The weight {name} {holds}.", fix)
    before = " before any node runs" if trace.graph.nodes else ""
    return Cause(trace, leaf, "bad input", f"{name} {holds}{before}.")


def born(evidence: Evidence, node: Tensor) -> Cause:
    """A result that is not finite, from operands that hold nothing worse than a mask."""
    trace, label = evidence.trace, evidence.trace.graph.index.label
    seen = evidence.in_full(node)
    assert seen is not None
    first = seen.first_dirty()
    gives = f"{label(node)} gives {_spoilt(seen, first, first and first.at, node)}"
    slots = read_slots(node)
    operands = {slot: evidence.operand(node, slot, values=True) for slot in slots}
    for hidden in hidden_halves(evidence, node):
        if hidden.peak > F16_MAX * (0.98 if hidden.what == SUMS else 1):
            return overflow(evidence, node, hidden, f"{gives} from finite inputs")

    slot, outside, trouble = _DOMAINS.get(node.op, (-1, np.isnan, ""))
    if (operand := operands.get(slot)) and (culprit := operand.find(outside)):
        text = f"{gives}: {trouble}. {_element(trace, node.src[slot], culprit)}."
        return Cause(trace, node, "undefined result", text, root=node.reads[slot])
    known = {slot: operand for slot, operand in operands.items() if operand}
    if masked := [slot for slot, operand in known.items() if operand.neg_inf]:
        names = " and ".join(_name(trace, node.src[slot]) for slot in masked)
        text = f"{gives} by doing arithmetic on the -Inf of {names}."
        return Cause(trace, node, "undefined result", text, root=node.reads[masked[0]])
    if unknown := [slot for slot in slots if slot not in known or not known[slot].sure]:
        names = " and ".join(_name(trace, node.src[slot]) for slot in unknown)
        text = f"{gives}, the first to be seen. It may come from {names}, which cannot be checked."
        return Cause(trace, node, "not finite", text, "Record the run in full to find out.")
    return _from_finite(evidence, node, gives, known)


def _from_finite(evidence: Evidence, node: Tensor, gives: str, known: dict[int, Seen]) -> Cause:
    trace = evidence.trace
    sizes = {
        s: seen.peak for s, seen in known.items() if not source_of(node, s).layout.type.integer
    }
    slot = max(sizes, key=sizes.__getitem__, default=None)
    if slot is None:
        return Cause(trace, node, "not finite", f"{gives}.")
    source, peak = size_source(evidence, node, slot), sizes[slot]
    culprit = _largest(evidence, node, slot, source)
    stored = node.layout.type
    if stored.name == "f16" and node.op in traits.MOVE | traits.ELEMENTWISE and peak > 1:
        fix = f"Keep it in f32 or bf16, or scale it by {_fraction(safe_scale(peak))}."
        fix = fix if node.op in traits.MOVE else "Compute it in f32."
        text = f"{gives}: the result is stored as f16, which ends at 65504. {culprit}"
        return Cause(trace, node, "f16 overflow", text, fix, root=source)
    if node.op in traits.NORM and not node.params.get("eps", 1) and peak < SQUARE_MAX:
        text = f"{gives}: its eps is 0, so a row of zeros is divided by zero."
        return Cause(trace, node, "undefined result", text, "Use an eps above 0.", root="eps")
    if node.op in traits.PRODUCT and on_gpu(node) and peak < SQUARE_MAX:
        text = f"{gives} from finite inputs: {node.backend} may have summed in f16. {culprit}"
        return Cause(trace, node, "f16 overflow", text, "Ask for GGML_PREC_F32.", root=source)
    text = f"{gives} from finite inputs. {culprit}"
    if peak < 80 and node.op not in ("DIV", "SOLVE_TRI"):  # too small for even exp() to overflow
        return Cause(trace, node, "not finite", text, "Run audit to see if the kernel is at fault.")
    return Cause(trace, node, "overflow", text, root=source)


def overflow(evidence: Evidence, node: Tensor, hidden: Hidden, gives: str | None = None) -> Cause:
    """An f16 inside the op is too small. Without `gives`, this run did not use that f16."""
    trace, slot = evidence.trace, hidden.slot
    source = size_source(evidence, node, slot)
    operand, other = _name(trace, node.src[slot]), source_of(node, 1 - slot)
    factor = f"to multiply it by the {other.type} of {_name(trace, other)}"
    culprit = _largest(evidence, node, slot, source)
    if hidden.what == CAST:
        how = f"{factor}, {operand} is cast to f16"
    elif hidden.block:
        *row, start = hidden.block.at
        block = place([*row, f"{start}:{start + 32}"], source_of(node, slot).ne)
        how = f"{factor}, {operand} is rounded to q8_1, whose block sums are f16"
        why = _because(evidence, node, slot, source)
        culprit = f"Its elements {block} sum to {number(hidden.block.value)}{why}."
    else:
        how = f"{factor}, {operand} is rounded to 8 bits, whose block scales are f16"
    start_of_text = (
        gives or f"{trace.graph.index.label(node)} stayed finite here, but overflows elsewhere"
    )
    if not gives:
        how += " on GPUs and before ggml 1.0" if hidden.what == CAST else " on the CPU backend"
    scale = safe_scale(hidden.peak)
    instead = "bf16 or f32" if hidden.block is None else "a type without block minima"
    return Cause(
        trace,
        node,
        "q8_1 overflow" if hidden.block else "f16 overflow",
        f"{start_of_text}: {how}, and f16 ends at 65504. {culprit}",
        f"Scale that input by {_fraction(scale)} and the result by {1 / scale:.0f}, "
        f"or store {_name(trace, other)} as {instead}.",
        root=source,
        latent=not gives,
    )


def squares_overflow(evidence: Evidence, node: Tensor) -> Cause:
    source = size_source(evidence, node, 0)
    text = (
        f"{_name(evidence.trace, node)} squares a value that is too large for f32, which "
        f"turns its row into zeros. {_largest(evidence, node, 0, source)}"
    )
    return Cause(evidence.trace, node, "overflow", text, root=source)


def blind(trace: Trace, node: Tensor, rows: Array | None) -> Cause:
    """Attention in which some rows see nothing; `rows` is None if they cannot be told."""
    slot = mask_slot(node) or 0
    mask = next(filter(None, node.src[slot : slot + 1]), None) or source_of(node, 0)
    label, name = trace.graph.index.label(node), _name(trace, mask)
    if rows is None:
        text = f"{label} gives NaN from finite scores, as when a row of {name} is all -Inf."
    else:
        row = place(rows[0].tolist(), mask.ne[1:])
        more = f" (and {counted(len(rows) - 1, 'other')})" if len(rows) > 1 else ""
        result = "NaN" if node.op == "SOFT_MAX" else "0 on the CPU, and may give NaN elsewhere"
        text = f"{label} has a fully masked row: row {row}{more} of {name} hides every cell."
        text += f" That gives {result}."
    fix = "Let every token attend to at least one cell, such as its own."
    return Cause(trace, node, "fully masked row", text, fix, root=mask.owner)


def stray_index(evidence: Evidence, node: Tensor, slot: int, bound: int) -> Cause:
    trace, lowest = evidence.trace, OPS[node.op].lowest_index
    seen = evidence.operand(node, slot, values=True)
    assert seen is not None
    stray = seen.find(lambda x: (x < lowest) | (x >= bound))
    extreme = seen.high if seen.high >= bound else seen.low
    holds = f"{_name(trace, node.src[slot])} holds {extreme:.0f}"
    if stray:
        holds = _element(trace, node.src[slot], stray)
    text = f"{trace.graph.index.label(node)} takes indices from 0 to {bound - 1}, but {holds}."
    return Cause(trace, node, "index out of range", text, root=node.reads[slot])


def read_slots(node: Tensor) -> list[int]:
    """The slots whose values go into the result: all but a write's destination."""
    written = OPS[node.op].writes if node.op in OPS else None
    return [slot for slot, source in enumerate(node.src) if source and slot != written]


def size_source(evidence: Evidence, node: Tensor, slot: int) -> Tensor:
    """Follow a large operand upstream for as long as one input accounts for most of its size."""
    tensor, seen = node.reads[slot], evidence.operand(node, slot)
    assert tensor is not None
    peak = seen.peak if seen else 0.0
    while peak > 1000:
        operands = ((evidence.operand(tensor, s), s) for s in read_slots(tensor))
        peaks = [
            (x.peak, s) for x, s in operands if x and not source_of(tensor, s).layout.type.integer
        ]
        largest, slot = max(peaks, default=(0.0, 0))
        if largest < 2 * peak**0.5:
            break
        tensor, peak = tensor.reads[slot] or tensor, largest
    return tensor


def _largest(evidence: Evidence, node: Tensor, slot: int, source: Tensor) -> str:
    peak = _peak(evidence.trace, node.src[slot], evidence.operand(node, slot, values=True))
    return f"{peak}{_because(evidence, node, slot, source)}."


def _because(evidence: Evidence, node: Tensor, slot: int, source: Tensor) -> str:
    if source is node.reads[slot]:
        return ""
    return f", because {_peak(evidence.trace, source, evidence.in_full(source))}"


def _peak(trace: Trace, tensor: Tensor | None, seen: Seen | None) -> str:
    if element := seen and seen.largest():
        return _element(trace, tensor, element)
    return f"{_name(trace, tensor)} reaches {number(seen.peak if seen else 0)}"


def _spoilt(
    seen: Seen, first: Element | None, index: Any, tensor: Tensor, noun: str = "value"
) -> str:
    """Such as "NaN at [3, 17] (5 values not finite)"."""
    value = first.value if first else np.nan if seen.nan else np.inf if seen.bad else -np.inf
    at = f" at {place(index, tensor.ne)}" if index else ""
    count = seen.bad or seen.neg_inf
    return f"{number(value)}{at}" + f" ({counted(count, noun)} not finite)" * (count > 1)


def _element(trace: Trace, tensor: Tensor | None, element: Element) -> str:
    assert tensor is not None
    value = f"{element.value:.0f}" if tensor.layout.type.integer else number(element.value)
    return f"{_name(trace, tensor)} is {value} at {place(element.at, tensor.ne)}"


def source_of(node: Tensor, slot: int) -> Tensor:
    source = node.src[slot]
    assert source is not None
    return source


def _name(trace: Trace, tensor: Tensor | None) -> str:
    assert tensor is not None
    return trace.graph.index.label(tensor)


def _fraction(scale: float) -> str:
    return f"1/{1 / scale:.0f}" if scale >= 2**-30 else f"{scale:.1e}"
