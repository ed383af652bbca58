"""A parameter that is ignored or has another value, or another op's formula."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ggnb._core import Array
from ggnb._diagnose.alternatives import alternatives
from ggnb._diagnose.audit.causes.formula import Over, Slips
from ggnb._diagnose.audit.causes.narrowing import roots, shortened
from ggnb._diagnose.audit.causes.suspect import Mistake, Suspect
from ggnb._diagnose.kinds import AuditKind as Kind
from ggnb._diagnose.wording import DIGITS, number
from ggnb.ops import _traits as traits
from ggnb.ops._op import OPS, variants
from ggnb.ops._params import HINTS, Float, Param

_SLIPS: dict[str, Callable[[float], float]] = {
    "twice": lambda x: x * x,
    "with the wrong sign": lambda x: -x,
    "inverted": lambda x: 1 / x,
    "under a square root": lambda x: math.sqrt(abs(x)),
}


def settings(suspect: Suspect) -> Iterator[Mistake]:
    node = suspect.node
    for param in _params(suspect):
        old = node.params[param.name]
        plain = (0.0, 1.0, math.copysign(math.inf, old)) if isinstance(old, float) else ()
        for new in (param.default, *plain):
            if type(new) is type(old) and new != old:
                text = f"ignores its {param.name} of {_told(old)}, and computes with {_told(new)}"
                yield _setting(suspect, param, new, text, "ignored")
        for new in alternatives(param.kind, old, suspect.result.layout.ne[0]):
            if new != old:
                yield _valued(suspect, param, new)
        if isinstance(param.kind, Float) and old and math.isfinite(old):
            for how, slip in _SLIPS.items():
                text = f"applies its {param.name} of {_told(old)} {how}"
                yield _setting(suspect, param, slip(old), text, how)


def other_ops(suspect: Suspect) -> Iterator[Mistake]:
    for op in variants(suspect.node.op):
        text = f"computes {op}, not {suspect.node.op}"
        yield Mistake(Kind.WRONG_OP, text, rules=[op], node=replace(suspect.node, op=op))


def overflows(suspect: Suspect) -> Iterator[Mistake]:
    """Intermediate values that leave the range of their type."""
    if np.isfinite(suspect.seen.actual[suspect.seen.wrong]).all():
        return
    has_maximum = any(found.what is Over.MAXIMUM for found in suspect.steps.sums)
    if suspect.node.op in traits.ATTENTION and has_maximum:
        text = "takes exp of the scores without subtracting each row's maximum, which overflows"
        slips = Slips(no_maximum=True, float=np.float32)
        fix = "Subtract the maximum first."
        yield Mistake(Kind.LOW_PRECISION, text, fix, rules=["no maximum"], slips=slips)
    text = "holds intermediate values in f16, which ends at 65504"
    slips = Slips(float=np.float16)
    yield Mistake(Kind.LOW_PRECISION, text, "Compute it in f32.", rules=["f16 range"], slips=slips)


def fitted(suspect: Suspect) -> Iterator[Mistake]:
    """A real parameter with any other value, given with the fewest digits that fit."""
    for param in _params(suspect):
        old = suspect.node.params[param.name]
        if isinstance(param.kind, Float) and math.isfinite(old):
            for start in (old,) if old else (1.0, -1.0):
                yield from _near(suspect, param, start)


def _near(suspect: Suspect, param: Param, start: float) -> Iterator[Mistake]:
    def errors(logarithm: float) -> Array:
        return suspect.errors(_valued(suspect, param, start * math.exp(logarithm)))

    for logarithm in roots(errors):
        for value in shortened(start * math.exp(logarithm)):
            yield _valued(suspect, param, value, fitted=1)


def _params(suspect: Suspect) -> list[Param]:
    params = OPS[suspect.node.op].params
    return [p for p in params if p.name not in HINTS and p.name in suspect.node.params]


def _valued(suspect: Suspect, param: Param, new: Any, fitted: int = 0) -> Mistake:
    old = suspect.node.params[param.name]
    text = f"computes with {param.name} = {_told(new)}, not {_told(old)}"
    if fitted:  # another mistake may amount to the same, for these values
        text = f"gives what {param.name} = {_told(new)} would, not {_told(old)}"
    return replace(_setting(suspect, param, new, text, new), fitted=fitted)


def _setting(suspect: Suspect, param: Param, new: Any, text: str, rule: Any) -> Mistake:
    node = replace(suspect.node, params={**suspect.node.params, param.name: new})
    return Mistake(Kind.WRONG_PARAMETER, text, rules=[(param.name, rule)], node=node)


def _told(value: Any) -> str:
    return number(value, DIGITS) if isinstance(value, float) else str(value)
