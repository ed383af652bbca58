"""Indices out of range. XLA would clamp them, so each program also reports on its indices."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ggnb._backends.jax import views
from ggnb._backends.jax.stacks import Home
from ggnb._backends.plan import Plan
from ggnb._core import Layout, Tensor
from ggnb.ops._op import OPS


class Rule(NamedTuple):
    """The elements of `layout` must lie in `range(lowest, bound)`."""

    layout: Layout
    lowest: int
    bound: int


class Check(NamedTuple):
    owner: Tensor
    rule: Rule
    node: Tensor
    slot: int


def checks(nodes: Iterable[Tensor], held: views.Held) -> list[Check]:
    """What `nodes` need checked, in order. Indices that many share are checked for the first."""
    found: dict[tuple[Tensor, Rule], Check] = {}
    for node in nodes:
        op = OPS[node.op]
        if op.indices is None or not node.layout.size:
            continue
        for slot, bound in op.indices(node).items():
            source, owner = node.src[slot], node.reads[slot]
            if source and owner and source.layout.size:
                rule = Rule(views.retyped(source.layout, held.get(owner)), op.lowest_index, bound)
                found.setdefault((owner, rule), Check(owner, rule, node, slot))
    return list(found.values())


def verdicts_form() -> views.Form:
    return views.Form((2,), jax.dtypes.canonicalize_dtype(np.int64))


@functools.partial(jax.jit, static_argnames="rule")
def verdict(buffer: Any, rule: Rule) -> Any:
    """Whether an index breaks the rule, and the first that does."""
    indices = views.read(buffer, rule.layout).reshape(-1).astype(verdicts_form().dtype)
    outside = (indices < rule.lowest) | (indices > min(rule.bound - 1, np.iinfo(indices.dtype).max))
    return jnp.stack([outside.any(), indices[outside.argmax()]])


def raise_first(plan: Plan, made: Mapping[Check, int], homes: Mapping[int, Home]) -> None:
    """`made` has the number of each check's verdict."""
    for check, number in made.items():
        array, row = homes[number]
        verdicts = np.asarray(array if array.is_fully_addressable else array.addressable_data(0))
        failed, index = (verdicts if row is None else verdicts[row]).tolist()
        if failed:
            raise plan.index_error(check.node, check.slot, index, check.rule.bound)
