"""Weights that stack one matrix for each expert, and the order in which those stand."""

import re
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from ggnb._analysis import topology
from ggnb._analysis.routers import routers
from ggnb._base.words import plural, ranges
from ggnb._core import Graph, Tensor, Value, listed, per_graph
from ggnb._diagnose.compare.config.keys import own_keys
from ggnb._diagnose.compare.weights.rows import Catalogue, Rows
from ggnb.ops import _traits as traits

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)(?!.*\.\d+\.)")  # the last part of a name that is a number
_SHOWN = 8  # experts of an order


def count_of(weight: Value) -> int | None:
    """How many experts a weight has a part for. A file has no graph, and goes by key and name."""
    if weight.tensor in _indexed(weight.trace.graph):
        return weight.shape[0]
    named = any(part in weight.name for part in ("_exps", "ffn_gate_inp.", "exp_probs"))
    count = own_keys(weight.trace.metadata)[1].get("expert_count") if named else None
    return count if weight.shape[0] == count else None


@per_graph
def _indexed(graph: Graph) -> set[Tensor | None]:
    """The leaves whose first axis is the experts'."""
    found: set[Tensor | None] = set()
    for node in (node for node in topology.working(graph) if node.op in traits.ROUTING):
        found.add(topology.leaf_behind(node, 0 if node.op in traits.PRODUCT else 1))
    for router in routers(graph):
        found |= {router.bias, *router.parameters}
    return found


def stacked(some: Iterable[Rows], count: int, catalogue: Catalogue) -> Rows | None:
    """The rows that a stack should have, going by most of those that a few of its experts have."""
    whole = (rows for rows in some if len(rows.sources) == 1 and not rows.origin.any())
    stacks = filter(catalogue.holds, (_stack(rows, count, catalogue) for rows in whole))
    found: dict[Hashable, Rows] = {}
    for stack in stacks:
        if (key := (stack.sources, stack.row.tobytes())) in found:
            return stack
        found[key] = stack
    return next(iter(found.values()), None)


def _stack(one: Rows, count: int, catalogue: Catalogue) -> Rows:
    (source,), each = one.sources, len(one.row)
    total = catalogue.size(source.name) // one.width
    if total >= count * each:  # the reference stacks them too
        right = np.add.outer(total // count * np.arange(count), one.row % (total // count))
        return Rows((source,), np.zeros(right.size, int), right.ravel(), one.width)
    names = (_NUMBER.sub(str(n), source.name, count=1) for n in range(count))
    sources = tuple(source._replace(name=name) for name in names)
    return Rows(sources, np.arange(count).repeat(each), np.tile(one.row, count), one.width)


def described(order: Sequence[int]) -> str:
    """How experts stand, against the reference's order."""
    moved = [place for place, expert in enumerate(order) if place != expert]
    if len(set(order)) < len(order):
        return listed(f"expert {place} is a copy of expert {order[place]}" for place in moved)
    if all(order[order[place]] == place for place in moved) and len(moved) <= _SHOWN:
        pairs = (f"{place} and {order[place]}" for place in moved if place < order[place])
        return f"experts {', and '.join(pairs)} are exchanged"
    start = ", ".join(map(str, order[:_SHOWN])) + (", …" if len(order) > _SHOWN else "")
    as_text = list(order) == sorted(order, key=str)
    return f"the experts stand in the order {start}{', sorted as text' if as_text else ''}"


def rows_text(rows: Sequence[int], total: int, count: int | None) -> str:
    """Some of a weight's `total` rows, by their experts if it has `count` of those."""
    if not count or total % count:
        return f"{plural('row', len(rows))} {ranges(rows)}"
    each = total // count
    experts = sorted({row // each for row in rows})
    text = f"{plural('expert', len(experts))} {ranges(experts)}"
    if len(rows) == each * len(experts):
        return text
    return f"{rows_text(sorted({row % each for row in rows}), each, None)} of {text}"
