"""The faults that `check` knows, each told in a sentence or two."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from ggnb._analysis.masks import mask_slot
from ggnb._analysis.topology import read_slots
from ggnb._core import Array, Error, Layout, Tensor, counted
from ggnb._diagnose.check.attention import mask_of
from ggnb._diagnose.check.evidence import Element, Evidence, Seen, index_in, source_of
from ggnb._diagnose.check.headroom import BLOCK, F16_MAX, Half, Inner, inner_halves, safe_scale
from ggnb._diagnose.check.ledger import Cause
from ggnb._diagnose.isolate import isolate, on_gpu
from ggnb._diagnose.kinds import AuditKind, CheckKind as Kind, title_of
from ggnb._diagnose.pieces import attended, pieces
from ggnb._diagnose.wording import number, place
from ggnb.ops import _traits as traits
from ggnb.ops._op import OPS

SQUARE_MAX = float(np.sqrt(np.finfo(np.float32).max))
_EXP_MAX = 80  # exp() overflows f32 from 88.7, and no op but a division does so sooner
_SUM_MAX = 0.98 * F16_MAX  # a kernel sums the rounded values, which may come to a little more
_LARGE = 1000  # healthy activations get this far, so a smaller value needs no explaining
# How an operand comes to meet an f16, and where.
_ROUNDINGS = {
    Inner.CAST: ("cast to f16", " on GPUs and before ggml 1.0"),
    Inner.SUMS: ("rounded to q8_1, whose block sums are f16", " on the CPU backend"),
    Inner.SCALES: ("rounded to 8 bits, whose block scales are f16", " on the CPU backend"),
}


class Causes:
    """The causes that can be laid at one leaf or node."""

    def __init__(self, evidence: Evidence, node: Tensor) -> None:
        self.evidence, self.node = evidence, node
        self.label = evidence.trace.graph.index.label

    def held(self, seen: Seen, view: Layout) -> Cause:
        """A leaf that is not finite where `view` shows it."""
        leaf, type = self.node, self.node.layout.type
        name, first = self.label(leaf), seen.first_dirty()
        index = index_in(leaf.layout, view, first.at) if first else None
        if type.quantised and index:
            row = f" of row {place(index[:3], leaf.ne[1:])}" if len(leaf.shape) > 1 else ""
            text = (
                f"{name} has a bad {type.name} block: block {index[3] // type.block}{row} "
                f"decodes to {self._not_finite(seen, first, index, 'decoded value')}."
            )
            return self._cause(Kind.BAD_BLOCK, text, "Fetch or quantise the model again.")
        holds = f"holds {self._not_finite(seen, first, index)}"
        if "weight" in leaf.flags:
            fix = "Fetch or convert the model again."
            return self._cause(Kind.BAD_WEIGHT, f"The weight {name} {holds}.", fix)
        before = " before any node runs" if self.evidence.trace.graph.nodes else ""
        return self._cause(Kind.BAD_INPUT, f"{name} {holds}{before}.")

    def born(self) -> Cause:
        """A result that is not finite, from operands that hold nothing worse than a mask."""
        node, seen = self.node, self.evidence.in_full(self.node)
        assert seen is not None
        first = seen.first_dirty()
        at = first.at if first else None
        gives = f"{self.label(node)} gives {self._not_finite(seen, first, at)}"
        for half in inner_halves(self.evidence, node):
            if half.peak > (_SUM_MAX if half.what is Inner.SUMS else F16_MAX):
                return self.overflow(half, f"{gives} from finite inputs")

        operands = {s: self.evidence.operand(node, s, values=True) for s in read_slots(node)}
        known = {slot: operand for slot, operand in operands.items() if operand}
        domain = OPS[node.op].domain if node.op in OPS else None
        if domain and domain.slot in known and (bad := known[domain.slot].find(domain.outside)):
            text = f"{gives}: {domain.trouble}. {self._element(source_of(node, domain.slot), bad)}."
            return self._cause(Kind.UNDEFINED_RESULT, text, root=node.reads[domain.slot])
        masked = [slot for slot, operand in known.items() if operand.neg_inf]
        if masked and not self._takes_masks(masked):
            text = f"{gives} by doing arithmetic on the -Inf of {self._names(*masked)}."
            return self._cause(Kind.UNDEFINED_RESULT, text, root=node.reads[masked[0]])
        if unknown := [slot for slot in operands if slot not in known or not known[slot].sure]:
            doubt = f"It may come from {self._names(*unknown)}, which cannot be checked."
            fix = "Record the run in full to find out."
            return self._cause(Kind.NOT_FINITE, f"{gives}, the first to be seen. {doubt}", fix)
        if self._is_inexplicable(at):
            text = (
                f"{gives} from finite inputs, which cannot explain it: its formula is finite there."
            )
            if masked:
                text += f" The -Inf of {self._names(*masked)} only hides cells, never a whole row."
            fix = (
                "Look in the kernel for memory that is read but was never written: 0 × NaN is NaN. "
                "audit shows which elements are wrong."
            )
            cause = self._cause(Kind.NOT_FINITE, text, fix)
            cause.title = title_of(AuditKind.UNEXPLAINED_NAN)
            return cause
        return self._from_finite(gives)

    def _takes_masks(self, slots: list[int]) -> bool:
        """A fully masked row has been looked for already."""
        node = self.node
        allowed = {mask_slot(node), *([0] if node.op in traits.SOFTMAX else [])}
        return node.op in traits.ATTENTION and allowed.issuperset(slots)

    def _is_inexplicable(self, at: tuple[int, ...] | None) -> bool:
        """Whether the formula is finite there, and no legitimate kernel overflows on the way."""
        node, sizes = self.node, self._sizes(self.node)
        peak = max(sizes.values(), default=0)
        may_exponentiate = node.op in traits.ELEMENTWISE - traits.BINARY
        if at is None or peak >= (_EXP_MAX if may_exponentiate else SQUARE_MAX):
            return False
        if self._may_sum_past_f16(sizes):
            return False
        try:
            whole = isolate(self.evidence.trace, node)
            for piece in pieces(attended(whole), self.evidence.trace.store.strided(node)):
                bad = ~np.isfinite(piece.result.numpy())
                if bad.any():
                    return bool(np.isfinite(piece.node.compute().numpy()[bad]).all())
        except Error:
            return False
        return False

    def _may_sum_past_f16(self, sizes: dict[int, float]) -> bool:
        node = self.node
        if node.op in traits.PRODUCT and on_gpu(node):
            a, b = sizes.get(0, 0), sizes.get(1, 0)
            return max(a, b, a * b * source_of(node, 0).ne[0]) > F16_MAX
        if node.op in traits.FLASH_ATTENTION:  # the CPU too sums f16 values in f16
            q, k, v = (sizes.get(slot, 0) for slot in range(3))
            length, cells = source_of(node, 1).ne[:2]
            return max(q, v * cells, q * k * length * on_gpu(node)) > F16_MAX
        return False

    def _from_finite(self, gives: str) -> Cause:
        node, sizes = self.node, self._sizes(self.node)
        if not sizes:
            return self._cause(Kind.NOT_FINITE, f"{gives}.")
        slot = max(sizes, key=sizes.__getitem__)
        source, peak = self._size_source(slot), sizes[slot]
        culprit = self._largest(slot, source)
        if node.type == "f16" and node.op in traits.MOVE | traits.ELEMENTWISE and peak > 1:
            fix = f"Keep it in f32 or bf16, or scale it by {_fraction(safe_scale(peak))}."
            fix = fix if node.op in traits.MOVE else "Compute it in f32."
            text = f"{gives}: the result is stored as f16, which ends at 65504. {culprit}"
            return self._cause(Kind.F16_OVERFLOW, text, fix, source)
        if node.op in traits.NORM and not node.params.get("eps", 1) and peak < SQUARE_MAX:
            text = f"{gives}: its eps is 0, so a row of zeros is divided by zero."
            return self._cause(Kind.UNDEFINED_RESULT, text, "Use an eps above 0.", "eps")
        if node.op in traits.PRODUCT and on_gpu(node) and peak < SQUARE_MAX:
            text = f"{gives} from finite inputs: {node.backend} may have summed in f16. {culprit}"
            return self._cause(Kind.F16_OVERFLOW, text, "Ask for GGML_PREC_F32.", source)
        text = f"{gives} from finite inputs. {culprit}"
        if peak < _EXP_MAX and node.op not in traits.DIVISION:
            return self._cause(Kind.NOT_FINITE, text, "Run audit to see if the kernel is at fault.")
        return self._cause(Kind.OVERFLOW, text, root=source)

    def overflow(self, half: Half, gives: str | None = None) -> Cause:
        """An f16 inside the op is too small. Without `gives`, this run did not use that f16."""
        slot, other = half.slot, source_of(self.node, 1 - half.slot)
        source, scale = self._size_source(slot), safe_scale(half.peak)
        kind, instead, culprit = Kind.F16_OVERFLOW, "bf16 or f32", self._largest(slot, source)
        if half.block:
            *row, start = half.block.at
            block = place([*row, f"{start}:{start + BLOCK}"], source_of(self.node, slot).ne)
            why = self._because(slot, source)
            culprit = f"Its elements {block} sum to {number(half.block.value)}{why}."
            kind, instead = Kind.Q8_1_OVERFLOW, "a type without block minima"
        how, where = _ROUNDINGS[half.what]
        if gives is None:
            start_of_text = f"{self.label(self.node)} stayed finite here, but overflows elsewhere"
        else:
            start_of_text, where = gives, ""
        text = (
            f"{start_of_text}: to multiply it by the {other.type} of {self.label(other)}, "
            f"{self._names(slot)} is {how}{where}, and f16 ends at 65504. {culprit}"
        )
        fix = (
            f"Scale that input by {_fraction(scale)} and the result by {1 / scale:.0f}, "
            f"or store {self.label(other)} as {instead}."
        )
        return Cause(
            self.evidence.trace, kind, [self.node], text, fix, root=source, latent=not gives
        )

    def squares_overflow(self) -> Cause:
        source = self._size_source(0)
        text = (
            f"{self.label(self.node)} squares a value that is too large for f32, which "
            f"turns its row into zeros. {self._largest(0, source)}"
        )
        return self._cause(Kind.OVERFLOW, text, root=source)

    def fully_masked(self, rows: Array | None) -> Cause:
        """Attention in which some rows see nothing; `rows` is None if they cannot be told."""
        mask = mask_of(self.node) or source_of(self.node, 0)
        label, name = self.label(self.node), self.label(mask)
        if rows is None:
            text = f"{label} gives NaN from finite scores, as when a row of {name} is all -Inf."
        else:
            row = place(rows[0].tolist(), mask.ne[1:])
            more = f" (and {counted(len(rows) - 1, 'other')})" if len(rows) > 1 else ""
            flash = self.node.op in traits.FLASH_ATTENTION
            text = f"{label} has a fully masked row: row {row}{more} of {name} hides every cell."
            text += f" That gives {'0 on the CPU, and may give NaN elsewhere' if flash else 'NaN'}."
        fix = "Let every token attend to at least one cell, such as its own."
        return self._cause(Kind.FULLY_MASKED_ROW, text, fix, mask.owner)

    def stray_index(self, slot: int, bound: int) -> Cause:
        node, lowest = self.node, OPS[self.node.op].lowest_index
        seen = self.evidence.operand(node, slot, values=True)
        assert seen is not None
        holds = f"{self._names(slot)} holds {seen.high if seen.high >= bound else seen.low:.0f}"
        if stray := seen.find(lambda x: (x < lowest) | (x >= bound)):
            holds = self._element(source_of(node, slot), stray)
        text = f"{self.label(node)} takes indices from 0 to {bound - 1}, but {holds}."
        return self._cause(Kind.INDEX_OUT_OF_RANGE, text, root=node.reads[slot])

    def _cause(self, kind: Kind, text: str, fix: str | None = None, root: Hashable = None) -> Cause:
        return Cause(self.evidence.trace, kind, [self.node], text, fix, root=root)

    def _sizes(self, node: Tensor) -> dict[int, float]:
        """The largest magnitude in each known operand, indices aside."""
        slots = [s for s in read_slots(node) if not source_of(node, s).layout.type.integer]
        return {s: seen.peak for s in slots if (seen := self.evidence.operand(node, s))}

    def _size_source(self, slot: int) -> Tensor:
        """Follow a large operand upstream for as long as one input accounts for most of it."""
        tensor, peak = self.node.reads[slot], self._sizes(self.node).get(slot, 0.0)
        assert tensor is not None
        while peak > _LARGE:
            largest, slot = max(((x, s) for s, x in self._sizes(tensor).items()), default=(0.0, 0))
            if largest < 2 * peak**0.5:
                break
            tensor, peak = tensor.reads[slot] or tensor, largest
        return tensor

    def _largest(self, slot: int, source: Tensor) -> str:
        seen = self.evidence.operand(self.node, slot, values=True)
        return f"{self._peak(source_of(self.node, slot), seen)}{self._because(slot, source)}."

    def _because(self, slot: int, source: Tensor) -> str:
        if source is self.node.reads[slot]:
            return ""
        return f", because {self._peak(source, self.evidence.in_full(source))}"

    def _peak(self, tensor: Tensor, seen: Seen | None) -> str:
        if seen and (element := seen.largest()):
            return self._element(tensor, element)
        return f"{self.label(tensor)} reaches {number(seen.peak if seen else 0)}"

    def _not_finite(self, seen: Seen, first: Element | None, at: Any, noun: str = "value") -> str:
        """Such as "NaN at [3, 17] (5 values not finite)"."""
        text = number(first.value if first else seen.worst)
        if at:
            text += f" at {place(at, self.node.ne)}"
        count = seen.bad or seen.neg_inf
        return f"{text} ({counted(count, noun)} not finite)" if count > 1 else text

    def _element(self, tensor: Tensor, element: Element) -> str:
        value = f"{element.value:.0f}" if tensor.layout.type.integer else number(element.value)
        return f"{self.label(tensor)} is {value} at {place(element.at, tensor.ne)}"

    def _names(self, *slots: int) -> str:
        return " and ".join(self.label(source_of(self.node, slot)) for slot in slots)


def _fraction(scale: float) -> str:
    return f"1/{1 / scale:.0f}" if scale >= 2**-30 else f"{scale:.1e}"
