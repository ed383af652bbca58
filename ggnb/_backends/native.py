"""Runs a plan in C++."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ggnb import _native
from ggnb._backends.plan import Options, Plan
from ggnb._core import Bytes, Error, Layout, Store, Tensor, printable
from ggnb.ops._op import OPS
from ggnb.ops._params import encode

if TYPE_CHECKING:
    from ggnb._native import _Operand, _Step


def execute(plan: Plan, buffers: Sequence[Bytes], options: Options) -> Store:
    try:
        if "native" not in plan.compiled:
            program = _native.Program([owner.capacity for owner in plan.given], describe(plan))
            plan.compiled["native"] = program, {node: n for n, node in enumerate(plan.steps)}
        program, steps = plan.compiled["native"]
        results = program.run(buffers, options.rounding == "ggml", options.threads or 0)
    except _native.StepError as error:
        step, reason, index = error.args
        node = plan.steps[step]
        if index:
            raise plan.index_error(node, *index) from None
        raise Error(f"{plan.graph.index.label(node)}: {printable(reason)}.") from None
    except ValueError as error:
        raise Error(f"run: {error}.") from None
    return _Computed(results, steps, plan.kept)


def describe(plan: Plan) -> list["_Step"]:
    """The steps as `_native.Program` takes them."""
    numbers = {owner: number for number, owner in enumerate((*plan.given, *plan.steps))}

    def operand(owner: Tensor | None, layout: Layout) -> "_Operand":
        return numbers[owner] if owner else -1, layout.type.name, *layout[1:]

    def step(node: Tensor) -> "_Step":
        pairs = zip(node.src, node.reads, strict=True)
        sources = [operand(owner, source.layout) if source else None for source, owner in pairs]
        params = encode(OPS[node.op], node.params)
        result = operand(node.over, node.layout)
        return node.op, params, sources, result, node.capacity, node in plan.kept

    return [step(node) for node in plan.steps]


class _Computed(Store):
    def __init__(
        self, results: _native.Results, steps: dict[Tensor, int], kept: frozenset[Tensor]
    ) -> None:
        super().__init__()
        self.results, self.steps, self.kept = results, steps, kept

    def has(self, owner: Tensor) -> bool:
        return owner in self.kept

    def buffer(self, owner: Tensor) -> Bytes:
        return self.results.buffer(self.steps[owner])

    def seconds(self, node: Tensor) -> float | None:
        return self.results.seconds(self.steps[node]) if node in self.steps else None
