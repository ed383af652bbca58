"""The JAX backend: a plan as one XLA program."""

from collections.abc import Sequence

import jax

from ggnb._backends.jax import indices, stacks, views
from ggnb._backends.jax.placement import Placement
from ggnb._backends.jax.programs import program
from ggnb._backends.jax.residents import Resident, place
from ggnb._backends.jax.settings import compiled_mode, exact
from ggnb._backends.jax.stacks import Home
from ggnb._backends.jax.store import DeviceStore, HostStore
from ggnb._backends.jax.structure import lower
from ggnb._backends.plan import Options, Plan
from ggnb._core import Bytes, Store
from ggnb._core.progress import progress
from ggnb._core.tensor import Tensor, buffers_used

# XLA's compile time grows faster than the program, so a costlier one runs a node at a time.
MAX_COST = 1024

Homes = dict[Tensor, Home]


def execute(plan: Plan, buffers: Sequence[Bytes], options: Options) -> Store:
    placement = Placement.of(options.device)
    if not plan.steps:
        return Store()
    key = ("jax", options.rounding, placement)
    with exact("running the graph"):
        if key not in plan.compiled:
            plan.compiled[key] = _Runner(plan, options.rounding, placement)
        homes = plan.compiled[key].run(plan, buffers)
    return (HostStore if placement.platform == "cpu" else DeviceStore)(homes)


class _Runner:
    """What a plan keeps between runs: its program, and its weights' place on the devices."""

    def __init__(self, plan: Plan, rounding: str, placement: Placement) -> None:
        self.placement = placement
        self.mode = compiled_mode(rounding, placement.platform, placement.mesh is not None)
        written = {node.over for node in plan.steps}
        forms = [placement.form(owner, written=owner in written) for owner in plan.given]
        self.lowered = lower(plan, forms, self.mode)
        self.residents: list[Resident] = []
        structure = self.lowered.structure
        if structure.cost <= MAX_COST:
            self.groups = structure.groups()
            self.whole = program(structure, placement, self.lowered.names)
        else:
            self.groups, self.whole = [(number,) for number in range(len(forms))], None
        self.forms = [placement.placed(forms[group[0]]) for group in self.groups]

    def run(self, plan: Plan, buffers: Sequence[Bytes]) -> Homes:
        residents, arrays = place([[buffers[n] for n in g] for g in self.groups], self.forms)
        if len(plan.steps) > 1:  # an audit's one-node plans must not gather the model on the device
            self.residents = residents
        if self.whole is None:
            return self._by_node(plan, dict(zip(plan.given, map(Home, arrays), strict=True)))
        homes = stacks.homes(jax.block_until_ready(self.whole(*arrays)))
        indices.raise_first(plan, self.lowered.checks, homes)
        return {owner: homes[self.lowered.numbers[owner]] for owner in plan.kept}

    def _by_node(self, plan: Plan, live: Homes) -> Homes:
        last_reader = {owner: node for node in plan.steps for owner in buffers_used(node)}
        for node in progress(plan.steps, "Running"):
            used = {owner: live[owner].array for owner in buffers_used(node)}
            forms = [views.Form(a.shape, a.dtype, a.sharding) for a in used.values()]
            alone = Plan(plan.graph, tuple(used), (node,), frozenset({node}))
            structure, numbers, names, checks = lower(alone, forms, self.mode)
            homes = stacks.homes(program(structure, self.placement, names)(*used.values()))
            indices.raise_first(plan, checks, homes)
            live[node] = homes[numbers[node]]
            for owner in used:
                if last_reader[owner] is node and owner not in plan.kept:
                    del live[owner]
        jax.block_until_ready([home.array for home in live.values()])
        return live
