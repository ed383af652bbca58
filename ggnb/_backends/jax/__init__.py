"""The JAX backend: a plan as one XLA program."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np

from ggnb._backends.jax.kernel import index_bounds
from ggnb._backends.jax.placement import Form, Placement, place
from ggnb._backends.jax.program import Structure, program
from ggnb._backends.jax.settings import exact
from ggnb._backends.jax.store import DeviceStore, HostStore
from ggnb._backends.plan import Options, Plan
from ggnb._core.progress import progress
from ggnb._core.store import Store
from ggnb._core.tensor import Tensor, buffers_used
from ggnb._core.types import Bytes

# XLA's compile time grows faster than the graph, so longer plans run a node at a time.
MAX_STEPS = 4096


def execute(plan: Plan, buffers: Sequence[Bytes], options: Options) -> Store:
    placement = Placement.of(options.device)
    if not plan.steps:
        return Store()
    key = ("jax", options.rounding, placement)
    with exact("running the graph"):
        if key not in plan.compiled:
            plan.compiled[key] = _Runner(plan, options.rounding, placement)
        arrays = plan.compiled[key].run(plan, buffers)
    return (HostStore if placement.platform == "cpu" else DeviceStore)(arrays)


class _Runner:
    """What a plan keeps between runs: its program, and its weights' place on the devices."""

    def __init__(self, plan: Plan, rounding: str, placement: Placement) -> None:
        self.rounding, self.placement = rounding, placement
        written = {node.over for node in plan.steps}
        self.forms = {t: placement.form(t, written=t in written) for t in plan.given}
        self.residents: Any = None
        self.whole = None
        if len(plan.steps) <= MAX_STEPS:
            self.whole = self._program(plan, self.forms, plan.steps, plan.kept)

    def run(self, plan: Plan, buffers: Sequence[Bytes]) -> dict[Tensor, Any]:
        residents = place(buffers, list(self.forms.values()))
        if len(plan.steps) > 1:  # an audit's one-node plans must not gather the model on the device
            self.residents = residents
        given = [resident.array for resident in residents]
        if self.whole is None:
            return self._by_node(plan, dict(zip(plan.given, given, strict=True)))
        results, checks = jax.block_until_ready(self.whole(*given))
        _raise_bad_index(plan, plan.steps, checks)
        return dict(zip((n for n in plan.steps if n in plan.kept), results, strict=True))

    def _by_node(self, plan: Plan, arrays: dict[Tensor, Any]) -> dict[Tensor, Any]:
        last_reader = {owner: node for node in plan.steps for owner in buffers_used(node)}
        for node in progress(plan.steps, "Running"):
            used = {owner: arrays[owner] for owner in buffers_used(node)}
            forms = {owner: Form(a.shape, a.dtype, a.sharding) for owner, a in used.items()}
            (arrays[node],), checks = self._program(plan, forms, [node], [node])(*used.values())
            _raise_bad_index(plan, [node], checks)
            for owner in used:
                if last_reader[owner] is node and owner not in plan.kept:
                    del arrays[owner]
        jax.block_until_ready(list(arrays.values()))
        return arrays

    def _program(
        self,
        plan: Plan,
        given: dict[Tensor, Form],
        nodes: Sequence[Tensor],
        kept: Collection[Tensor],
    ) -> Any:
        names = [plan.graph._names[plan.graph._indices[node]] for node in nodes]
        return program(Structure.of(given, nodes, kept, self.rounding, self.placement), names)


def _raise_bad_index(plan: Plan, nodes: Sequence[Tensor], checks: Any) -> None:
    """`checks` has a row for each checked operand: whether an index was out of range, and which."""
    if checks is None or not (rows := np.asarray(checks.addressable_data(0)))[:, 0].any():
        return
    operands = [(node, *pair) for node in nodes for pair in index_bounds(node).items()]
    first = int(rows[:, 0].argmax())
    node, slot, bound = operands[first]
    raise plan.index_error(node, slot, int(rows[first, 1]), bound)
