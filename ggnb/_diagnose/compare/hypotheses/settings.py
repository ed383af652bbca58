"""A node has another mode, count or real parameter, or is another op that looks the same."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ggnb._analysis.topology import by_op
from ggnb._core import Error, Tensor
from ggnb._diagnose.alternatives import alternatives
from ggnb._diagnose.compare.config.effects import BOUND, SOFT_CAP
from ggnb._diagnose.compare.hypotheses import (
    Change,
    Failure,
    Kind,
    Parameter,
    Setting,
    hypothesis,
    parameter_change,
    setting_edit,
)
from ggnb._diagnose.compare.numbers import literal
from ggnb._diagnose.compare.replay import Edit
from ggnb._diagnose.compare.tolerances import SAME_NUMBER
from ggnb.ops import _glu, _unary
from ggnb.ops._arithmetic import CLAMP, SCALE
from ggnb.ops._op import OPS, variants
from ggnb.ops._params import HINTS, Float
from ggnb.ops._softmax import SOFT_MAX

_GLOSSES = dict.fromkeys((_unary.GELU.name, _glu.GEGLU.name), " (the tanh form)")
_GATES = {SOFT_MAX.name: _unary.SIGMOID, _unary.SIGMOID.name: SOFT_MAX}  # routers use either


@hypothesis("other ops and modes", cost=20, combines=True)
def modes_and_ops(failure: Failure) -> Iterator[Change]:
    for nodes in failure.groups():
        node = nodes[0]
        for param in (param for param in OPS[node.op].params if param.name not in HINTS):
            old = node.params.get(param.name)
            for new in alternatives(param.kind, old, node.ne[0]):
                if new != old and all(_accepts(n, param.name, new) for n in nodes):
                    yield parameter_change(nodes, param.name, old, new)
        yield from (_replaced(nodes, op) for op in variants(node.op))
        if node.op in _GATES and len(node.src) == 1:
            new = _GATES[node.op].name
            text, fix = f"the op is {node.op}; {new}", f"Use ggml_{new.lower()}."
            yield Change(Kind.OP, {node: _with_defaults(new)}, text, fix)


@hypothesis("fitting each parameter", cost=40, combines=True)
@hypothesis("fitting each parameter", cost=80, combines=True, far=True)
def real_parameters(failure: Failure) -> Iterator[Parameter]:
    scales = [node for node in failure.suspects if node.op == SCALE.name]
    for inner, outer in itertools.combinations(scales, 2):
        if math.isclose(inner.params["s"] * outer.params["s"], 1, rel_tol=SAME_NUMBER):
            yield Parameter(functools.partial(_recapped, inner, outer), outer.params["s"])
    for nodes in failure.groups():
        node = nodes[0]
        if node.op == CLAMP.name and node.params["min"] == -node.params["max"]:
            yield Parameter(functools.partial(_bounded, nodes), node.params["max"])
        for param in OPS[node.op].params:
            old = node.params.get(param.name)
            if isinstance(param.kind, Float) and old is not None and math.isfinite(old):
                others = (
                    n.params.get(param.name) for n in by_op(failure.replay.graph).get(node.op, ())
                )
                likely = (v for v in dict.fromkeys((param.default, *others)) if type(v) is float)
                yield Parameter(
                    functools.partial(parameter_change, nodes, param.name, old), old, tuple(likely)
                )


def _replaced(nodes: list[Tensor], new: str) -> Change:
    old, edits = nodes[0].op, dict.fromkeys(nodes, setting_edit("op", new))
    text = f"the op is {old}{_GLOSSES.get(old, '')}; {new}{_GLOSSES.get(new, '')}"
    return Change(Kind.OP, edits, text, f"Use ggml_{new.lower()}.", setting=Setting("op", old, new))


def _recapped(inner: Tensor, outer: Tensor, cap: float) -> Change:
    """cap · f(x / cap), where both factors come from one number."""
    old = outer.params["s"]
    edits = {inner: setting_edit("s", 1 / cap if cap else math.inf), outer: setting_edit("s", cap)}
    text, fix = f"the soft cap is {literal(old)}; {literal(cap)}", f"Set it to {literal(cap)}."
    return Change(Kind.PARAMETER, edits, text, fix, setting=Setting(SOFT_CAP, old, cap))


def _bounded(nodes: list[Tensor], bound: float) -> Change:
    old = nodes[0].params["max"]
    edits = dict.fromkeys(nodes, lambda rule, replay, node, x: np.clip(x[0], -bound, bound))
    text, fix = f"the bound is ±{literal(old)}; ±{literal(bound)}", f"Clamp to ±{literal(bound)}."
    return Change(Kind.PARAMETER, edits, text, fix, setting=Setting(BOUND, old, bound))


def _with_defaults(op: str) -> Edit:
    params = OPS[op].checked({})
    return lambda rule, _, node, x: rule(Tensor(op, node.layout, node.src, params=params), x)


def _accepts(node: Tensor, name: str, value: Any) -> bool:
    op = OPS[node.op]
    try:
        return op.shape(*node.src, **op.checked({**node.params, name: value})).ne == node.ne
    except Error:
        return False
