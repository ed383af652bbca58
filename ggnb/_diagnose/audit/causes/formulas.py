"""Slips in the steps of a formula: a divisor, an epsilon, an argument, a running maximum."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ggnb._core import Array
from ggnb._diagnose.audit.arithmetic import Arithmetic
from ggnb._diagnose.audit.arithmetic.operands import shortened
from ggnb._diagnose.audit.causes.formula import Over, Slips
from ggnb._diagnose.audit.causes.suspect import Mistake, Suspect
from ggnb._diagnose.audit.terms import Attention, finite
from ggnb._diagnose.kinds import AuditKind as Kind
from ggnb.ops import _traits as traits

_WIDTHS = (8, 32, 256)  # to which a row may be padded
_TILES = (1, 8, 16, 32, 64, 128)  # cells for which attention may find one new maximum
_ARGUMENTS = {"angles": ("cos", "sin"), "exponents": ("exp",), "arguments of tanh": ("tanh",)}


def divisors(suspect: Suspect) -> Iterator[Mistake]:
    for mean in (found for found in suspect.steps.sums if found.what is Over.MEAN):
        n = mean.length
        wrong = {"n - 1": n - 1, "n + 1": n + 1, "1": 1}
        wrong |= {f"n rounded up to {width}": n + -n % width for width in _WIDTHS if n % width}
        for rule, divisor in wrong.items():
            text = f"divides a sum of {n:,} terms by {divisor:,}, which is {rule}, to get its mean"
            slips = Slips(divisors={mean: divisor})
            yield Mistake(Kind.WRONG_PARAMETER, text, rules=[rule], slips=slips)
    if (eps := suspect.node.params.get("eps")) and "sqrt" in suspect.steps.functions:
        node = replace(suspect.node, params={**suspect.node.params, "eps": 0.0})
        slips = Slips(functions={"sqrt": lambda x: np.sqrt(x) + eps})
        text, fix = "adds eps to the square root", "Add it under the root."
        yield Mistake(Kind.WRONG_PARAMETER, text, fix, rules=["eps"], node=node, slips=slips)


def arguments(suspect: Suspect) -> Iterator[Mistake]:
    """A function's argument is held in a short float."""
    for what, names in _ARGUMENTS.items():
        for type in ("f16", "bf16") if names[0] in suspect.steps.functions else ():
            slips = Slips(functions={f: functools.partial(_rounding, f, type) for f in names})
            text, fix = f"rounds its {what} to {type}", "Keep them in f32."
            yield Mistake(Kind.LOW_PRECISION, text, fix, rules=[text], slips=slips, is_rough=True)


def _rounding(function: str, type: str, values: Array) -> Array:
    rounded = shortened(np.asarray(values, np.float32), type).astype(np.float64)
    return np.asarray(getattr(np, function)(rounded))


def online(suspect: Suspect) -> Iterator[Mistake]:
    """Flash attention must scale down what it has summed whenever it meets a new maximum."""
    if suspect.node.op not in traits.FLASH_ATTENTION:
        return
    attention = functools.cache(functools.partial(_attention, suspect))

    def gives(tile: int, values: bool, total: bool, arithmetic: Arithmetic) -> Array:
        _, scores, cache, sinks = attention(arithmetic)
        running = np.maximum.accumulate(scores, axis=-1)
        ends = np.minimum((np.arange(scores.shape[-1]) // tile + 1) * tile, scores.shape[-1]) - 1
        top = np.maximum(running[..., -1:], sinks)
        right, stale = (finite(np.exp(scores - x)) for x in (top, running[..., ends]))
        shares = (stale if values else right) / (
            (stale if total else right).sum(-1, keepdims=True) + finite(np.exp(sinks - top))
        )
        return attention(arithmetic).products.product(cache.mT, finite(shares)).swapaxes(1, 2)

    parts = {"its sum of values": (True, False), "its denominator": (False, True)}
    for what, which in (parts | {"either of its sums": (True, True)}).items():
        for tile in _TILES:
            tiles = f" in a tile of {tile} cells" if tile > 1 else ""
            text = f"does not rescale {what} when it meets a new maximum{tiles}"
            made = functools.partial(gives, tile, *which)
            fix = "Multiply both by exp(old maximum - new maximum)."
            yield Mistake(Kind.WRONG_RESULT, text, fix, rules=[what], gives=made)


def _attention(suspect: Suspect, arithmetic: Arithmetic) -> Attention:
    return Attention.of(arithmetic.prepare(suspect.sample.node), arithmetic.rounding)
