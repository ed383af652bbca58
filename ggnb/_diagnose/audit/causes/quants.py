"""Quantised blocks that are decoded wrongly."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from ggnb._core import Array, ElementType, blocks
from ggnb._diagnose.audit.causes.formula import Over, Slips
from ggnb._diagnose.audit.causes.suspect import Mistake, Suspect
from ggnb._diagnose.kinds import AuditKind as Kind
from ggnb.ops._namespace import Packed

Parts = blocks.Unpacked
Change = Callable[[Parts], Parts]

_LARGEST_CODE = 127
_BYTE = 8
_NIBBLE = 4


def decodings(suspect: Suspect) -> Iterator[Mistake]:
    types = {x.layout.type: x for x in suspect.sample.node.operands if x}
    for type in (type for type in types if type.quantised):
        parts = blocks.unpack(np, type, types[type].elements()[:1, :1, :_BYTE])
        for kind, words, change in (*_of_scales(parts), *_of_codes(type, parts)):
            decode = functools.partial(_decoded, type, change)
            slips = Slips(decode=decode, minima=_minima(parts, change))
            yield Mistake(kind, words.format(type.name), rules=[words], slips=slips)


def quantisers(suspect: Suspect) -> Iterator[Mistake]:
    """The activations' own 8-bit codes are made wrongly."""
    has_blocks = any(x.layout.type.quantised for x in suspect.node.operands if x)
    if not has_blocks or not any(found.what is Over.DOT for found in suspect.steps.sums):
        return
    for verb, whole in (("truncates", np.trunc), ("rounds down", np.floor)):
        for by_reciprocal in (True, False):
            slips = Slips(quantise=functools.partial(_quantised, whole, by_reciprocal))
            text, fix = f"{verb} its activations when it quantises them", "Round to the nearest."
            yield Mistake(Kind.LOW_PRECISION, text, fix, rules=[verb], slips=slips)


def _quantised(
    whole: Callable[[Array], Array], by_reciprocal: bool, values: Array, type: ElementType
) -> Array:
    rows = values.astype(np.float32).reshape(-1, type.block)
    top = np.abs(rows).max(-1, keepdims=True)
    scale = top / _LARGEST_CODE
    codes = np.nan_to_num(whole(rows * (1 / scale if by_reciprocal else _LARGEST_CODE / top)))
    stored = scale if type.name == "q8_K" else scale.astype(np.float16)
    coded: Array = (codes * stored.astype(np.float64)).reshape(values.shape)
    return coded


def _minima(parts: Parts, change: Change) -> float:
    """The factor by which a mistake changes every block's minimum."""
    if parts.offsets is None:
        return 1
    changed = change(parts).offsets
    return 0 if changed is None else -1 if np.array_equal(changed, -parts.offsets) else 1


def _of_scales(parts: Parts) -> Iterator[tuple[Kind, str, Change]]:
    def scales(move: Callable[[Array], Array]) -> Change:
        return lambda p: p._replace(scales=move(p.scales))

    def both(move: Callable[[Array], Array]) -> Change:
        return lambda p: Parts(move(p.scales), p.codes, move(p.offsets))

    yield Kind.OPERAND_IGNORED, "ignores the scales of its {} blocks", scales(np.ones_like)
    yield Kind.OPERAND_IGNORED, "drops the sign of each {} block's scale", scales(np.abs)
    changes = [scales]
    if parts.offsets is not None:
        words = "ignores the minimum of each {} block"
        yield Kind.OPERAND_IGNORED, words, lambda p: p._replace(offsets=None)
        words = "applies the minimum of each {} block with the wrong sign"
        yield Kind.WRONG_RESULT, words, lambda p: p._replace(offsets=-p.offsets)
        changes.append(both)
    for axis, name in ((-2, "block"), (-1, "sub-block")):
        n = parts.scales.shape[axis]
        for which, places in _neighbours(n) if n > 1 else ():
            move = functools.partial(np.take, indices=places, axis=axis)
            for change in changes:
                words = f"decodes each {{}} {name} with the scale of {which.format(name)}"
                yield Kind.WRONG_INDEX, words, change(move)


def _neighbours(n: int) -> Iterator[tuple[str, Array]]:
    index = np.arange(n)
    yield "the first {}", 0 * index
    for which, by in (("the next {}", 1), ("the {} before", -1)):
        yield from ((which, (index + by) % n), (which, (index + by).clip(0, n - 1)))
    yield "the first {} of its pair", index & ~1
    yield "the other {} of its pair", np.minimum(index ^ 1, n - 1)


def _of_codes(type: ElementType, parts: Parts) -> Iterator[tuple[Kind, str, Change]]:
    def codes(change: Callable[[Array], Array]) -> Change:
        return lambda p: p._replace(codes=change(p.codes.astype(np.int32)))

    def taken(places: Array) -> Change:
        return codes(lambda x: x[..., places])

    index, bits = np.arange(type.block), min(int(type.bits), _BYTE)
    for flip in (2**n for n in range(type.block.bit_length() - 1)):
        words = f"reads code i ^ {flip} of each {{}} block for code i"
        if 2 * flip == type.block and bits in (_NIBBLE, _NIBBLE + 1):
            words = "exchanges the low and high nibbles of each {} block"
        yield Kind.WRONG_INDEX, words, taken(index ^ flip)
    words = "unpacks the two halves of each {} block by turns, not one after the other"
    yield Kind.WRONG_INDEX, words, taken(index.reshape(2, -1).T.reshape(-1))
    words = "unpacks the even codes of each {} block first, and then the odd"
    yield Kind.WRONG_INDEX, words, taken(index.reshape(-1, 2).T.reshape(-1))

    zero = 2 ** (bits - 1) if parts.offsets is None else 0
    for shift in dict.fromkeys(filter(None, (zero, 1, -1))):
        words = f"decodes {{}} with a zero point that is off by {shift}"
        if shift == zero:
            words = f"does not subtract the zero point, {zero}, from its {{}} codes"
        yield Kind.WRONG_RESULT, words, codes(functools.partial(np.add, shift))
    yield Kind.WRONG_RESULT, "reads its signed {} codes as unsigned", codes(lambda x: x % 2**_BYTE)
    if bits < _BYTE:
        for bit in range(bits):
            words = f"loses bit {bit} of each {{}} code"
            yield Kind.WRONG_RESULT, words, codes(functools.partial(_with_bit, 2**bit, zero, None))
        half = type.block // 2
        sources = {f"i % {half}": index % half, f"i ^ {half}": index ^ half, "i ^ 1": index ^ 1}
        for source, places in sources.items():
            words = f"takes the high bit of each {{}} code i from code {source}"
            high = functools.partial(_with_bit, 2 ** (bits - 1), zero, places)
            yield Kind.WRONG_INDEX, words, codes(high)


def _with_bit(bit: int, zero: int, places: Array | None, codes: Array) -> Array:
    """The codes with one bit from other places, or from none."""
    stored = codes + zero
    changed: Array = (stored & ~bit | (0 if places is None else stored[..., places] & bit)) - zero
    return changed


def _decoded(type: ElementType, change: Change, packed: Packed) -> Array:
    parts = blocks.unpack(np, packed.type, packed.data)
    scales, codes, offsets = change(parts) if packed.type == type else parts
    values = scales[..., None] * codes.reshape(*scales.shape, -1).astype(np.float32)
    if offsets is not None:
        values = values + offsets[..., None]
    decoded: Array = values.reshape(*packed.data.shape[:-2], -1)
    return decoded
