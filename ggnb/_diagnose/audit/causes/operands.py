"""An operand that is ignored, taken for another, or misread as numbers."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ggnb._core import TYPES, Array, Strided
from ggnb._diagnose.audit.causes.suspect import Mistake, Suspect
from ggnb._diagnose.isolate import Isolated
from ggnb._diagnose.kinds import AuditKind as Kind
from ggnb.ops import _traits as traits
from ggnb.ops._op import OPS

_LARGEST = 2**23  # elements of an operand that is worth replacing
_SAME_SIZE = {"f16": "bf16", "bf16": "f16"}
_BITS = (8, 16, 15, 7, 12, 10, 24)  # that an index may be narrowed to


def ignored(suspect: Suspect) -> Iterator[Mistake]:
    node = suspect.node
    for slot, (role, required) in enumerate(OPS[node.op].slots.items()):
        if (operand := node.get(slot)) is None:
            continue
        name = suspect.names[slot]
        if not required:
            without = replace(
                node, operands=(*node.operands[:slot], None, *node.operands[slot + 1 :])
            )
            text = f"ignores {name}, its operand {role} (src{slot})"
            yield Mistake(Kind.OPERAND_IGNORED, text, rules=[("without", slot)], node=without)
        if operand.layout.size > _LARGEST or operand.layout.type.quantised:
            continue
        for value in (0, 1):
            filled = np.full(operand.layout.ne[::-1], value, operand.layout.type.dtype)
            text = f"ignores {name} (src{slot}), as if it held only {'ones' if value else 'zeros'}"
            changed = node.with_operands({slot: filled})
            yield Mistake(Kind.OPERAND_IGNORED, text, rules=[("without", slot)], node=changed)


def confused(suspect: Suspect) -> Iterator[Mistake]:
    node = suspect.node
    given = {slot: operand for slot, operand in enumerate(node.operands) if operand}
    for a, b in itertools.permutations(given, 2):
        if given[a].layout.ne != given[b].layout.ne:
            continue
        first, second = f"{suspect.names[a]} (src{a})", f"{suspect.names[b]} (src{b})"
        if a < b:
            changed = node.with_operands({a: given[b], b: given[a]})
            text = f"exchanges its operands {first} and {second}"
            yield Mistake(Kind.WRONG_INDEX, text, rules=[("exchanged", a, b)], node=changed)
        text, changed = (
            f"ignores {first}, and reads {second} for it",
            node.with_operands({a: given[b]}),
        )
        yield Mistake(Kind.OPERAND_IGNORED, text, rules=[("instead", a, b)], node=changed)
    for slot, (buffer, layout) in given.items():
        if other := _SAME_SIZE.get(layout.type.name):
            text = f"reads the {layout.type.name} of {suspect.names[slot]} as {other}"
            changed = node.with_operands(
                {slot: Strided(buffer, layout._replace(type=TYPES[other]))}
            )
            yield Mistake(Kind.WRONG_RESULT, text, rules=[("type", slot)], node=changed)


def numbers(suspect: Suspect) -> Iterator[Mistake]:
    """Positions and indices that are off, or too narrow; masks that are misread."""
    node = suspect.node
    for slot, role in enumerate(OPS[node.op].slots):
        operand = node.get(slot)
        if operand is None or operand.layout.size > _LARGEST:
            continue
        options: Iterator[tuple[Kind, str, Array]] = iter(())
        if operand.layout.type.integer:
            options = _indices(operand.numpy().astype(np.int64))
        elif role == "mask" and node.op in traits.ATTENTION:
            options = itertools.chain(_masks(operand.numpy()), _slopes(node, operand.numpy()))
        dtype = operand.layout.type.dtype if operand.layout.type.integer else np.dtype(np.float32)
        for kind, words, values in options:
            if not np.array_equal(values, operand.numpy()):
                changed = node.with_operands({slot: values.astype(dtype)})
                text = words.format(suspect.names[slot])
                yield Mistake(kind, text, rules=[(words, slot)], node=changed)


def _indices(values: Array) -> Iterator[tuple[Kind, str, Array]]:
    counting = np.broadcast_to(np.arange(values.shape[-1]), values.shape)
    yield Kind.OPERAND_IGNORED, "ignores {}, and counts 0, 1, 2 and on instead", counting
    yield (
        Kind.OPERAND_IGNORED,
        "reads only the first of {}, and counts on",
        counting + values[..., :1],
    )
    yield Kind.WRONG_INDEX, "is off by one: it adds 1 to {}", values + 1
    yield Kind.WRONG_INDEX, "is off by one: it takes 1 from {}", values - 1
    yield Kind.WRONG_INDEX, "is off by one: it takes 1 from {}", np.maximum(values - 1, 0)
    yield Kind.WRONG_INDEX, "negates {}", -values
    yield Kind.WRONG_INDEX, "drops the sign of {}", np.abs(values)
    for bits in _BITS:
        yield Kind.WRONG_INDEX, f"keeps only {bits} bits of {{}}", values % 2**bits
        signed = (values + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)
        yield Kind.WRONG_INDEX, f"keeps only {bits} bits of {{}}", signed
    for type in ("f16", "bf16"):
        rounded = values.astype(np.float32).astype(TYPES[type].dtype).astype(np.float64)
        yield Kind.LOW_PRECISION, f"rounds {{}} to {type}", np.nan_to_num(rounded)


def _slopes(node: Isolated, mask: Array) -> Iterator[tuple[Kind, str, Array]]:
    """ALiBi's slopes fall by one factor from head to head."""
    if (bias := node.params.get("max_bias", 0)) > 0:
        step = 2 ** (bias / 2 ** (node[0].layout.ne[2].bit_length() - 1))
        for which, factor in (("before", step), ("after", 1 / step)):
            words = f"is off by one in ALiBi: it scales {{}} by the slope of the head {which}"
            yield Kind.WRONG_INDEX, words, mask.astype(np.float32) * np.float32(factor)


def _masks(mask: Array) -> Iterator[tuple[Kind, str, Array]]:
    visible = np.isfinite(mask)
    rank, count = visible.cumsum(-1), visible.sum(-1, keepdims=True)
    for end, lost in (("last", rank == count), ("first", rank == 1)):
        words = f"drops the {end} cell that {{}} lets each row see"
        yield Kind.TERMS_DROPPED, words, np.where(lost & (count > 1), -np.inf, mask)
        yield Kind.TERMS_DROPPED, words, np.where(lost, -np.inf, mask)
    after = np.roll(visible, 1, -1) & ~visible
    after[..., 0] = False
    yield (
        Kind.TERMS_ADDED,
        "sees one cell more than {} allows in each row",
        np.where(after, 0, mask),
    )
    yield Kind.OPERAND_IGNORED, "ignores the finite values of {}", np.where(visible, 0, mask)
    used = visible.any(axis=(0, 1, 2))
    yield Kind.TERMS_ADDED, "sees all the cells in use, whatever {} says", np.where(used, 0, mask)
    causal = np.arange(mask.shape[-1]) <= np.arange(mask.shape[-2])[:, None]
    words = "ignores {}, and lets row i see cells 0 to i"
    yield Kind.OPERAND_IGNORED, words, np.broadcast_to(np.where(causal, 0, -np.inf), mask.shape)
