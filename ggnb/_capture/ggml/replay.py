"""Runs a graph on a build under the recorder, and gives the result as a Trace of that graph.

A node that the build cannot run is opaque in the result, and so unchecked. It holds its earlier
values, or else those of ggnb's native backend, so that the nodes after it can run.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ggnb._analysis.topology import inputs_of
from ggnb._backends.changes import Changes
from ggnb._backends.plan import Options, Plan
from ggnb._backends.run import execute
from ggnb._capture.ggml.build import Build
from ggnb._capture.ggml.process import Crash
from ggnb._capture.ggml.program import Program
from ggnb._capture.ggml.store import Given, Replayed
from ggnb._core import Bytes, Error, Gap, Graph, Provenance, Store, Tensor, Trace, counted
from ggnb._core.graph import edited
from ggnb._formats.ggtrace import interruption, sparse
from ggnb._formats.ggtrace.ending import Interruption
from ggnb._formats.ggtrace.store import FileStore
from ggnb._formats.metadata import Metadata

_LACKING = Gap(
    "some nodes could not run, because values that they need are missing",
    "Record the run in full, and put its model beside the recording or name it with --weights.",
)


def replayed(
    build: Build,
    changes: Changes,
    wanted: Collection[Tensor] | None = None,
    *,
    reuse: bool = True,
    fill: int = 0,
) -> Trace:
    """Compute the `wanted` owners of `changes.graph`, by default all. See `Build.run`."""
    graph = changes.graph
    if wanted is None:
        wanted = {node.owner for node in graph.nodes if "skipped" not in node.flags}
    start = _Start(changes)
    known = {*changes.buffers, *(node for node in graph.nodes if node.opaque)}
    refused = build.refusals(Program(Plan.of(graph, wanted, known), graph.outputs))
    start.stand_in(refused, known)
    plan = start.runnable(Plan.of(graph, wanted, known | refused.keys()))
    program = Program(plan, graph.outputs, whole_caches=True)
    run = functools.partial(build.record, buffers=start.buffer, reuse=reuse, fill=fill)
    recorded, crash = None, None
    if plan.steps:
        build.open_models(start.models())
        recorded, crash = run(program)

    fields: dict[Tensor, dict[str, Any]] = {n: {"backend": None} for n in graph.nodes if n.backend}
    fields |= {m.tensor: {"backend": build.device} for m in program.nodes if m.tensor}
    fields |= {node: {"backend": None, "opaque": reason} for node, reason in refused.items()}
    result = edited(graph, fields)
    result.index.twins = changes.before.index.of
    new = dict(zip(graph, result, strict=True))
    store = start.store(result, new, recorded.store if recorded else Store())
    if recorded:
        store.ours = {theirs: new[ours] for theirs, ours in _pairs(program, recorded.graph)}
        kept = {new[node] for node in plan.kept}
        store.results = {ours: theirs for theirs, ours in store.ours.items() if ours in kept}
    for tensor in result:
        if tensor.owner is tensor and tensor not in store.results and not store.has(tensor):
            _explain_absence(store, tensor)
    if recorded and crash:
        running, cause = _running(program, recorded), str(crash)
        if not running:
            running = [] if crash.hung else _fused_nodes(plan, run)
            cause += ", but not node by node,"
        nodes = tuple(graph.index.of[node] for node in running or plan.steps)
        store.interruption = Interruption(nodes, cause, crashed=True)
    metadata = functools.partial(_metadata, graph, recorded, build.provenance)
    notes = list(_notes(build, store, refused))
    return Trace(result, store, title=build.title, metadata=Metadata(metadata), notes=notes)


class _Start:
    """Gathers the buffers that a run starts from."""

    def __init__(self, changes: Changes) -> None:
        self.changes, self.graph = changes, changes.graph
        self.old = dict(zip(changes.graph, changes.before, strict=True))
        owners = (tensor for tensor in self.graph if tensor.owner is tensor)
        self.sources: dict[Tensor, tuple[Store, Tensor]] = {
            t: (changes, t) for t in owners if t.is_leaf or t.opaque or t in changes.buffers
            if changes.has(t)
        }  # fmt: skip
        self.reasons: dict[Tensor, str] = {}

    def buffer(self, owner: Tensor) -> Bytes:
        if owner not in self.sources:  # nothing reads it, before a write replaces all of it
            return sparse.zeros(owner.capacity)
        store, tensor = self.sources[owner]
        return store.buffer(tensor)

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
            self.reasons[node] = f"it needs {self.graph.index.label(cause)}, which has none"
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
        for leaf in self.graph.leaves:
            old = self.old[leaf]
            if leaf.owner is leaf and leaf not in self.sources:
                store.reasons[new[leaf]] = before.why_missing(old)
            if isinstance(before, FileStore) and old in before.stored and leaf in self.sources:
                file, stored = before.models.find(before.stored[old].model), before.stored[old]
                if file and leaf not in self.changes.buffers:
                    model = stored.model._replace(path=str(file.path))
                    store.stored[new[leaf]] = stored._replace(model=model)
        return store


def _explain_absence(store: Replayed, owner: Tensor) -> None:
    if owner.opaque:
        store.reasons.setdefault(owner, owner.opaque)
    elif owner not in store.reasons:
        is_skipped = "skipped" in owner.flags
        reason = "ggml was told to skip it" if is_skipped else "keep= or until= left it out"
        store.reasons[owner] = reason
        store.left_out.add(owner)


def _pairs(program: Program, recorded: Graph) -> Iterator[tuple[Tensor, Tensor]]:
    """Each recorded tensor, with the one that it stands for."""
    for made, node in zip(program.nodes, recorded.nodes, strict=True):
        if made.tensor:
            yield node, made.tensor
        for ours, theirs in zip(made.src, node.src, strict=False):
            if ours and theirs and ours.tensor and theirs.is_leaf:
                yield theirs, ours.tensor


def _running(program: Program, recorded: Trace) -> list[Tensor]:
    """The node that was running, or that a copy of ours was running for."""
    end = interruption(recorded)
    later = program.nodes[end.nodes[0] :] if end and end.nodes else []
    return [made.tensor for made in later if made.tensor and made.computes][:1]


def _fused_nodes(plan: Plan, run: Any) -> Sequence[Tensor]:
    """The last two steps of the shortest beginning of the graph that crashes."""
    sound, crashing = 1, len(plan.steps)
    while crashing - sound > 1:
        middle = (sound + crashing) // 2
        beginning = dataclasses.replace(plan, steps=plan.steps[:middle])
        _, crash = run(Program(beginning, plan.graph.outputs))
        sound, crashing = (sound, middle) if isinstance(crash, Crash) else (middle, crashing)
    return plan.steps[max(crashing - 2, 0) : crashing]


def _metadata(graph: Graph, recorded: Trace | None, build: Provenance) -> dict[str, Any]:
    """What is said of the model stays, and what is said of the program is the child's."""
    child = Provenance.of(recorded.metadata if recorded else {})
    own = child._replace(command=None, model_paths=None).metadata()
    stale = Provenance(command=[]).metadata().keys() | own.keys()
    kept = {key: graph.metadata[key] for key in graph.metadata if key not in stale}
    return kept | own | build.metadata()


def _notes(build: Build, store: Replayed, refused: Collection[Tensor]) -> Iterator[str]:
    if store.interruption:
        yield f"Cut short: {store.interruption.describe(store.graph)}."
    if refused:
        yield (
            f"{counted(len(refused), 'node')} could not run on {build.device}, and had their "
            "earlier values or those of ggnb's native backend put in."
        )
