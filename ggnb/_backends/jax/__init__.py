"""The JAX backend: a plan as one XLA program."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from ggnb._backends.jax import indices
from ggnb._backends.jax.kernel import Kernel
from ggnb._backends.jax.placement import Form, Placement, Resident, place
from ggnb._backends.jax.programs import Step, Structure, cost, program
from ggnb._backends.jax.settings import exact
from ggnb._backends.jax.store import DeviceStore, HostStore
from ggnb._backends.plan import Options, Plan
from ggnb._core import Bytes, Store
from ggnb._core.progress import progress
from ggnb._core.tensor import Tensor, buffers_used

# XLA's compile time grows faster than the graph, so a costlier plan runs a node at a time.
MAX_COST = 1024

Arrays = dict[Tensor, Any]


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
        self.residents: list[Resident] = []
        self.whole = None
        if cost([Kernel.of(node) for node in plan.steps]) <= MAX_COST:
            kept = [node for node in plan.steps if node in plan.kept]
            self.whole = self._compiled(plan, self.forms, plan.steps, kept)

    def run(self, plan: Plan, buffers: Sequence[Bytes]) -> Arrays:
        residents = place(buffers, list(self.forms.values()))
        if len(plan.steps) > 1:  # an audit's one-node plans must not gather the model on the device
            self.residents = residents
        given = {owner: r.array for owner, r in zip(plan.given, residents, strict=True)}
        arrays = self.whole(plan, given) if self.whole else self._by_node(plan, given)
        jax.block_until_ready(list(arrays.values()))
        return arrays

    def _by_node(self, plan: Plan, arrays: Arrays) -> Arrays:
        last_reader = {owner: node for node in plan.steps for owner in buffers_used(node)}
        for node in progress(plan.steps, "Running"):
            used = {owner: arrays[owner] for owner in buffers_used(node)}
            forms = {owner: Form(a.shape, a.dtype, a.sharding) for owner, a in used.items()}
            arrays |= self._compiled(plan, forms, [node], [node])(plan, used)
            for owner in used:
                if last_reader[owner] is node and owner not in plan.kept:
                    del arrays[owner]
        return arrays

    def _compiled(
        self, plan: Plan, forms: dict[Tensor, Form], nodes: Sequence[Tensor], kept: Sequence[Tensor]
    ) -> Callable[[Plan, Arrays], Arrays]:
        checks = indices.checks(nodes)
        numbers: dict[Tensor | None, int] = {owner: n for n, owner in enumerate((*forms, *nodes))}
        steps = tuple(
            Step(Kernel.of(node), tuple(map(numbers.get, node.reads)), numbers.get(node.over))
            for node in nodes
        )
        outputs = tuple(numbers[node] for node in kept)
        rules = tuple((numbers[check.owner], check.rule) for check in checks)
        given = tuple(forms.values())
        structure = Structure(given, steps, outputs, rules, self.rounding, self.placement)
        compiled = program(structure, [plan.graph.index.name(n) for n in nodes])

        def call(plan: Plan, given: Arrays) -> Arrays:
            results, verdicts = compiled(*given.values())
            indices.raise_first(plan, checks, verdicts)
            return dict(zip(kept, results, strict=True))

        return call
