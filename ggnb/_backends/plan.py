"""What a backend is asked to do."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ggnb._core import Error, Graph
from ggnb._core.tensor import Tensor, buffers_used


class Options(NamedTuple):
    rounding: str = "ggml"
    threads: int | None = None  # native; None is one for each core
    device: Any = None  # jax: a device, a platform's name or a mesh


@dataclass(frozen=True, eq=False)
class Plan:
    """Compute `steps` in order from the buffers of `given`, and return the buffers of `kept`.

    All three hold owners only: a view is no step, but a layout that its consumer applies.
    A graph keeps its plans, so a backend can keep what it derives from one in `compiled`.
    """

    graph: Graph
    given: tuple[Tensor, ...]
    steps: tuple[Tensor, ...]
    kept: frozenset[Tensor]
    compiled: dict[Any, Any] = field(default_factory=dict)

    @staticmethod
    def of(graph: Graph, wanted: Collection[Tensor], known: Collection[Tensor]) -> "Plan":
        """The least work that gives the `wanted` owners without computing any `known` one."""
        needed = set(wanted)
        steps = []
        for node in reversed(graph.nodes):
            if node in needed and node not in known and not node.is_leaf:
                steps.append(node)
                needed.update(buffers_used(node))
        steps.reverse()
        computed = frozenset(steps)
        used = dict.fromkeys(owner for node in steps for owner in buffers_used(node))
        given = tuple(owner for owner in used if owner not in computed)
        return Plan(graph, given, tuple(steps), computed.intersection(wanted))

    def index_error(self, node: Tensor, slot: int, index: int, bound: int) -> Error:
        """The error that every backend raises for an index out of range."""
        source = node.src[slot]
        assert source is not None
        label = self.graph.index.label
        return Error(
            f"{label(node)}: {label(source)} holds the index {index}, "
            f"but indices must be at least 0 and below {bound}."
        )
