"""The losses of precision that account for a wrong result."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ggnb._core import Array, Strided, counted, listed
from ggnb._diagnose.audit import imitation
from ggnb._diagnose.audit.arithmetic import Arithmetic, coarser
from ggnb._diagnose.audit.arithmetic.operands import Quantised, Shortened, shortened
from ggnb._diagnose.audit.imitation import Online, Order
from ggnb._diagnose.audit.terms import finite
from ggnb._diagnose.audit.texture import Errors
from ggnb._diagnose.isolate import Isolated
from ggnb._diagnose.pieces import Piece
from ggnb.ops import _traits as traits
from ggnb.ops._op import OPS

_SHORT = ("f16", "bf16")
# With whether they are truncated. f16 and TF32 differ only in range, so the likelier comes first.
_FLOATS = (("f16", False), ("tf32", True), ("bf16", False), ("bf16", True), ("tf32", False))
_LEFT = 0.05  # of the errors' energy, which a reproduction leaves at most: some roundings flip
_EXACT = 1e-4  # of it: no other way could do better
_ENOUGH = 8  # distinct errors, for an order of summation not to match by chance
_LANES, _STEPS = (2, 4, 8, 16, 32, 64, 128), (2, 4, 8, 16, 32, 256)
_THREADS, _SPLIT_CELLS = (2, 3, 4, 6, 8, 12, 16), 512  # the CPU splits a long cache for one token
_SUM_IN_F32 = "Keep the running sum in f32."
_OLD_ATTENTION = (
    f"{_SUM_IN_F32} ggml's CPU backend does so from 1.0 on; before that, turn flash attention off."
)

Cause = tuple[str, str | None]  # a text that follows the node's name, and a fix


class _Loss(NamedTuple):
    text: str  # may have a place for the number of {terms}
    name: str  # a plural
    fix: str
    gives: Callable[[Isolated], tuple[Array, int]]  # the result, and that number


def lower_precisions(node: Isolated, result: Strided, backend: str) -> Iterator[Cause]:
    """The loss that reproduces the result, if any; then the arithmetics whose noise it has."""
    type = result.layout.type
    if type.integer or type.quantised or not node.operands:
        return
    errors = Errors(node, result, backend)
    if not errors.are_spread:
        return
    if found := reproduced(errors):
        yield found
    if errors.are_noise:
        text = "is less precise than its backend should be, though within the noise of"
        for name in dict.fromkeys(a.name for a in coarser(node) if errors.are_within(a)):
            yield f"{text} {name}", None


def reproduced(errors: Errors, lanes: Iterable[int] = _LANES) -> Cause | None:
    """The plainest loss that gives the errors of a sample, which has the worst of them."""
    samples = errors.samples()
    judge = partial(_best, samples, errors.fit.arithmetic)
    found = judge(_roundings(errors, samples))
    if not found and errors.result.layout.size >= _ENOUGH:
        is_attention = errors.node.op in traits.FLASH_ATTENTION
        found = judge(_attention(errors) if is_attention else _sums(errors, samples[0], lanes))
    if not found:
        return None
    loss, terms = found
    share = f"lose {100 * math.sqrt(errors.fit.squares.nmse):.2g}%"
    effect = "overflow" if errors.fit.not_finite else share
    text = loss.text.format(terms=counted(terms, "term"))
    return f"{text}: {loss.name} reproduce the result, and {effect}", loss.fix


def _best(
    samples: list[Piece], exact: Arithmetic, losses: Iterable[_Loss]
) -> tuple[_Loss, int] | None:
    actual = [piece.result.numpy() for piece in samples]
    right = [_computed(exact, piece.node)[0] for piece in samples]
    best, least = None, _LEFT
    for loss in losses:
        worst, longest = 0.0, 0
        for piece, seen, expected in zip(samples, actual, right, strict=True):
            values, terms = loss.gives(piece.node)
            worst, longest = max(worst, _left(seen, expected, values)), max(longest, terms)
            if worst >= least:
                break
        else:
            best, least = (loss, longest), worst
        if least < _EXACT:
            break
    return best


def _left(actual: Array, expected: Array, values: Array) -> float:
    """The share of the errors' energy that `values` leave."""
    values = values.astype(actual.dtype)
    good = np.isfinite(actual)
    if (good != np.isfinite(values)).any():
        return math.inf
    before, after = (
        np.square((finite(actual) - finite(x))[good]).sum() for x in (expected, values)
    )
    return float(after / before) if after else 0.0


def _computed(arithmetic: Arithmetic, node: Isolated) -> tuple[Array, int]:
    return arithmetic.prepare(node).compute("reference", arithmetic.rounding).numpy(), 0


def _roundings(errors: Errors, samples: list[Piece]) -> Iterator[_Loss]:
    """Of the result, of some operands, and of both."""

    def stored(way: Arithmetic, type: str, truncate: bool, node: Isolated) -> tuple[Array, int]:
        return shortened(_computed(way, node)[0], type, truncate=truncate), 0

    actual = samples[0].result.numpy()
    holding = [t for t in _SHORT if np.array_equal(shortened(actual, t), actual, equal_nan=True)]
    results = [(t, cut) for t in holding if actual.itemsize > 2 for cut in (False, True)]
    for (type, truncate), way in itertools.product(results, errors.exact):
        text = f"{_verb(truncate)} its results to {type}"
        gives = partial(stored, way, type, truncate)
        yield _Loss(text, f"{type} results", "Keep the results in f32.", gives)
    operands = list(_rounded_operands(errors.node))
    fix = "Keep the operands as precise as they are given."
    for text, way in operands:
        yield _Loss(text, way.name, fix, partial(_computed, way))
    for (type, truncate), (text, way) in itertools.product(results, operands):
        both = f"{text} and {_verb(truncate)} its results to {type}"
        yield _Loss(both, f"{way.name} and results", fix, partial(stored, way, type, truncate))


def _rounded_operands(node: Isolated) -> Iterator[tuple[str, Arithmetic]]:
    layouts = {slot: operand.layout for slot, operand in enumerate(node.operands) if operand}
    slots = [s for s, x in layouts.items() if not x.type.integer and s != OPS[node.op].writes]
    for chosen in dict.fromkeys([*((slot,) for slot in slots), tuple(slots)]):
        names = _named(node, chosen)
        for (type, truncate), rounding in itertools.product(_FLOATS, ("none", "ggml")):
            prepare, short = (
                Shortened(type, chosen, truncate, overflow=True),
                type.replace("tf", "TF"),
            )
            way = Arithmetic(f"{short} operands", rounding, prepare)
            yield f"{_verb(truncate)} {names} to {short}", way
        if len(chosen) == 1 and layouts[chosen[0]].type.name == "f32":
            for block, f16_scales in ((32, True), (32, False), (256, False)):
                if layouts[chosen[0]].ne[0] % block == 0:
                    way = Arithmetic("8-bit codes", "none", Quantised(chosen[0], block, f16_scales))
                    yield f"rounds {names} to 8 bits in blocks of {block}", way


def _sums(errors: Errors, sample: Piece, lanes: Iterable[int]) -> Iterator[_Loss]:
    def gives(way: Arithmetic, order: Order, node: Isolated) -> tuple[Array, int]:
        return imitation.with_short_sums(way.prepare(node), way.rounding, order)

    nearest = errors.fit.arithmetic
    if not (length := gives(nearest, Order("f16", lanes=_LANES[-1]), sample.node)[1]):
        return
    for type in _SHORT:
        orders = {Order(type): "one by one"}
        orders |= {Order(type, step=n): f"{n} at a time" for n in _STEPS if n < length}
        for count, end in itertools.product(lanes, (False, True)):
            orders[Order(type, count, short_end=end)] = f"in {count} lanes"
        # The sums' own error hides which way the operands were rounded.
        ways = {way.name: way for way in (*errors.exact[::-1], nearest)}
        if errors.node.op in traits.PRODUCT:
            ways["both"] = Arithmetic("both", "none", Shortened(type, (0, 1), overflow=True))
        for (order, how), way, short in itertools.product(orders.items(), ways.values(), (0, 1)):
            exactly = partial(gives, way, order._replace(short_terms=bool(short)))
            yield _Loss(f"sums its {{terms}} {how} in {type}", f"{type} sums", _SUM_IN_F32, exactly)


def _attention(errors: Errors) -> Iterator[_Loss]:
    def gives(way: Arithmetic, online: Online, node: Isolated) -> tuple[Array, int]:
        return imitation.attention(way.prepare(node), way.rounding, online)

    tokens, cells = (errors.node[slot].layout.ne[1] for slot in (0, 1))
    threads = _THREADS if tokens == 1 and cells >= _SPLIT_CELLS else ()
    ways = [Online("f16", n, short) for n in (1, *threads) for short in (False, True)]
    ways += [Online("f16", rescales=False), Online("bf16"), Online("bf16", rescales=False)]
    for online, way in itertools.product(ways, {a.name: a for a in errors.exact[::-1]}.values()):
        fix = _OLD_ATTENTION if online.type == "f16" and online.rescales else _SUM_IN_F32
        text = f"sums its {{terms}} one by one in {online.type}"
        yield _Loss(text, f"{online.type} sums", fix, partial(gives, way, online))


def _named(node: Isolated, slots: tuple[int, ...]) -> str:
    if node.op in traits.PRODUCT:
        return "its " + listed([("weights", "activations")[slot] for slot in slots])
    if sum(operand is not None for operand in node.operands) == 1:
        return "its operand"
    return f"src{slots[0]}" if len(slots) == 1 else "its operands"


def _verb(truncate: bool) -> str:
    return "truncates" if truncate else "rounds"
