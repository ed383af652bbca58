"""The buffers that a run on a build starts from, and the steps that those allow."""

import contextlib
import dataclasses
from collections.abc import Collection

from ggnb._analysis.topology import inputs_of
from ggnb._backends.changes import Changes
from ggnb._backends.plan import Options, Plan
from ggnb._backends.run import execute
from ggnb._capture.ggml.store import Given, Replayed
from ggnb._core import Bytes, Error, Gap, Graph, Store, Tensor
from ggnb._core.memory import Place
from ggnb._formats.ggtrace import sparse
from ggnb._formats.ggtrace.store import FileStore

_LACKING = Gap(
    "some nodes could not run, because values that they need are missing",
    "Record the run in full, and put its model beside the recording or name it with --weights.",
)


class Start:
    def __init__(self, changes: Changes) -> None:
        self.changes, self.graph = changes, changes.graph
        self.old = dict(zip(changes.graph, changes.before, strict=True))
        owners = (tensor for tensor in self.graph if tensor.owner is tensor and changes.has(tensor))
        given = (
            owner for owner in owners if owner.is_leaf or owner.opaque or owner in changes.buffers
        )
        self.sources: dict[Tensor, tuple[Store, Tensor]] = {t: (changes, t) for t in given}
        self.reasons: dict[Tensor, str] = {}

    def buffer(self, owner: Tensor) -> Bytes:
        if owner not in self.sources:  # nothing reads it, before a write replaces all of it
            return sparse.zeros(owner.capacity)
        store, tensor = self.sources[owner]
        return store.buffer(tensor)

    def place(self, leaf: Tensor) -> Place | None:
        return self.changes.before.store.place(self.old[leaf])

    def stand_in(self, nodes: Collection[Tensor], known: Collection[Tensor]) -> None:
        before = self.changes.before
        if not self.changes.buffers and self.graph is before:
            self.sources |= {n: (before.store, n) for n in nodes if before.store.has(n)}
        if rest := set(nodes) - self.sources.keys():
            plan = self.runnable(Plan.of(self.graph, rest, known))
            with contextlib.suppress(Error):
                computed = execute("native", plan, list(map(self.buffer, plan.given)), Options())
                self.sources |= {node: (computed, node) for node in plan.kept}

    def runnable(self, plan: Plan) -> Plan:
        """Without the steps that need values which are missing."""
        lacking = {owner: owner for owner in plan.given if owner not in self.sources}
        for node in plan.steps:
            cause = next((lacking[owner] for owner in inputs_of(node) if owner in lacking), None)
            if cause is None:
                continue
            if cause.is_leaf and self.changes.before.store.unrun:
                self.changes.buffer(cause)  # raises the error that asks for an array
            lacking[node] = cause
            why = self.changes.before.store.why_missing(self.old[cause]) if cause.is_leaf else None
            why = why or cause.opaque or f"{self.graph.index.label(cause)} could not be computed"
            self.reasons[node] = f"nor has what it is computed from, since {why}"
        steps = tuple(node for node in plan.steps if node not in lacking)
        failed = tuple(node for node in plan.steps if node in lacking)
        given = (*plan.given, *failed)
        return dataclasses.replace(plan, given=given, steps=steps, kept=plan.kept - set(failed))

    def models(self) -> list[str]:
        store = self.changes.before.store
        if not isinstance(store, FileStore):
            return []
        return [str(file.path) for file in map(store.models.find, store.files) if file]

    def store(self, graph: Graph, new: dict[Tensor, Tensor], recorded: Store) -> Replayed:
        given = Given({new[owner]: source for owner, source in self.sources.items()})
        store, before = Replayed(graph, given, recorded), self.changes.before.store
        store.reasons = {new[node]: reason for node, reason in self.reasons.items()}
        store.gaps = [_LACKING] if self.reasons else []
        illegal = before.illegal_views()
        store.illegal = {new[t]: illegal[old] for t, old in self.old.items() if old in illegal}
        for leaf in (tensor for tensor in self.graph if tensor.is_leaf):
            old = self.old[leaf]
            if leaf.owner is leaf and leaf not in self.sources:
                store.reasons[new[leaf]] = before.why_missing(old)
            if isinstance(before, FileStore) and old in before.stored and leaf in self.sources:
                file, stored = before.models.find(before.stored[old].model), before.stored[old]
                if file and leaf not in self.changes.buffers:
                    model = stored.model._replace(path=str(file.path))
                    store.stored[new[leaf]] = stored._replace(model=model)
        return store
