"""Stepping through a graph: each node is computed once, when a step first reaches it."""

import contextlib
from collections.abc import Sequence

from ggnb._backends.run import run
from ggnb._core import Array, Bytes, Corners, Error, Gap, Stats, Store, Strided, Tensor, Trace
from ggnb._core.graph import with_values


class Stepper:
    """A trace, and what stepping has computed beyond its last known node, `reached`."""

    def __init__(self, trace: Trace, backend: str) -> None:
        self.trace, self.backend = trace, backend
        self.buffers: dict[Tensor, Bytes] = {}
        self.seconds: dict[Tensor, float | None] = {}
        self.stepped = Store(self.buffers, self.seconds)
        self.last = len(trace.graph.nodes) - 1
        self.reached = self.last
        while self.reached >= 0 and not self._ran(trace.graph.nodes[self.reached]):
            self.reached -= 1

    def _ran(self, node: Tensor) -> bool:
        store = self.trace.store
        if node.is_leaf or (node.alias and node is not self.trace.graph.nodes[-1]):
            return False
        if node.alias and node.alias.is_leaf:
            return False
        return store.has(node.owner) or bool(store.corners(node) or store.stats(node))

    def at(self, position: int) -> Trace:
        """The trace as it stood after node `position`."""
        self.reach(position)
        source = self.trace
        return Trace(
            source.graph,
            _Until(self, position),
            title=source.about.title,
            metadata=source.metadata,
            notes=source.about.notes,
            evaluation=source.evaluation,
            warmup=source.warmup,
            recording=source.about.recording,
        )

    def reach(self, position: int) -> None:
        if position <= self.reached:
            return
        new = self.trace.graph.nodes[self.reached + 1 : position + 1]
        owners = [node for node in new if not node.alias and not node.is_leaf]
        if owners:
            graph = with_values(self.trace.graph, _Until(self, self.reached), self.trace.metadata)
            store = run(graph, until=position, patch={}, backend=self.backend).store
            for node in filter(store.has, owners):
                self.buffers[node], self.seconds[node] = store.buffer(node), store.seconds(node)
        self.reached = position

    def finished(self) -> Trace:
        """The trace, run to its end or for as far as it goes."""
        with contextlib.suppress(Error):
            self.reach(self.last)
        return self.at(self.reached)


class _Until(Store):
    """What a Stepper knows, without the nodes after `position`."""

    def __init__(self, stepper: Stepper, position: int) -> None:
        super().__init__()
        self.stepper, self.base, self.position = stepper, stepper.trace.store, position

    def _holder(self, tensor: Tensor) -> Store:
        return self.stepper.stepped if tensor.owner in self.stepper.buffers else self.base

    def _later(self, tensor: Tensor) -> bool:
        return not tensor.is_leaf and self.stepper.trace.graph.index.of[tensor] > self.position

    def has(self, owner: Tensor) -> bool:
        return not self._later(owner) and self._holder(owner).has(owner)

    def buffer(self, owner: Tensor) -> Bytes:
        return self._holder(owner).buffer(owner)

    def strided(self, tensor: Tensor) -> Strided:
        return self._holder(tensor).strided(tensor)

    def take(self, tensor: Tensor, indices: Sequence[Array]) -> Array:
        return self._holder(tensor).take(tensor, indices)

    def stats(self, tensor: Tensor) -> Stats | None:
        return None if self._later(tensor.owner) else self._holder(tensor).cached_stats(tensor)

    def corners(self, tensor: Tensor) -> Corners | None:
        return None if self._later(tensor) else self.base.corners(tensor)

    def seconds(self, node: Tensor) -> float | None:
        if self._later(node):
            return None
        return self.stepper.seconds.get(node) or self.base.seconds(node)

    def why_missing(self, tensor: Tensor) -> str:
        if self._later(tensor):
            return "stepping has not reached it yet"
        return self.base.why_missing(tensor)

    def is_left_out(self, tensor: Tensor) -> bool:
        return self._later(tensor) or self.base.is_left_out(tensor)

    def losses(self) -> Sequence[Gap]:
        return self.base.losses()
