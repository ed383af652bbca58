"""Runs a graph on a build under the recorder, and gives the result as a Trace of that graph.

A node that the build cannot run is opaque in the result, and so unchecked. It holds its earlier
values, or else those of ggnb's native backend, so that the nodes after it can run.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ggnb._backends.changes import Changes
from ggnb._backends.plan import Plan
from ggnb._capture.ggml.build import Build
from ggnb._capture.ggml.process import Crash
from ggnb._capture.ggml.program import Program, is_repacked
from ggnb._capture.ggml.start import Start
from ggnb._capture.ggml.store import Replayed
from ggnb._core import Error, Graph, Provenance, Store, Tensor, Trace, counted
from ggnb._core.graph import edited
from ggnb._formats.ggtrace.ending import Interruption
from ggnb._formats.ggtrace.store import interruption
from ggnb._formats.metadata import Metadata


def replayed(
    build: Build,
    changes: Changes,
    wanted: Collection[Tensor] | None = None,
    *,
    reuse: bool = True,
    fill: int = 0,
) -> Trace:
    """Compute the `wanted` owners of `changes.graph`, by default all. See `Build.run`."""
    if wanted is None:
        wanted = {node.owner for node in changes.graph.nodes if "skipped" not in node.flags}
    with contextlib.suppress(Crash):  # an earlier graph may have corrupted the child's heap
        return _replayed(build, changes, wanted, reuse, fill)
    try:
        return _replayed(build, changes, wanted, reuse, fill)
    except Crash as crash:
        raise Error(f"The graph could not be set up on {build.title}: {crash}.") from None


def _replayed(
    build: Build, changes: Changes, wanted: Collection[Tensor], reuse: bool, fill: int
) -> Trace:
    graph = changes.graph
    start = Start(changes)
    known = {*changes.buffers, *(node for node in graph.nodes if node.opaque)}
    refused = build.refusals(Program(Plan.of(graph, wanted, known)))
    start.stand_in(refused, known)
    plan = start.runnable(Plan.of(graph, wanted, known | refused.keys()))
    program = Program(plan, start.place, whole_caches=True)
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
            running = [] if crash.hung else _fused_nodes(program, run)
            cause += ", but not node by node,"
        nodes = tuple(graph.index.of[node] for node in running or plan.steps)
        store.interruption = Interruption(nodes, cause, crashed=True)
    metadata = functools.partial(_metadata, graph, recorded, build.provenance)
    notes = list(_notes(build, store, refused))
    leaves = (new[leaf.tensor] for leaf in program.repacked if leaf.tensor)
    if plain := sum(not is_repacked(store.place(leaf)) for leaf in leaves):
        notes.append(
            f"{build.device} of this build does not repack {counted(plain, 'weight')} that the "
            "recorded program had repacked, so other kernels ran for them."
        )
    return Trace(result, store, title=build.title, metadata=Metadata(metadata), notes=notes)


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


def _running(program: Program, recorded: Trace) -> Sequence[Tensor]:
    """The node that was running, or that a copy of ours was running for."""
    end = interruption(recorded)
    later = program.nodes[end.nodes[0] :] if end and end.nodes else []
    return [made.tensor for made in later if made.tensor and made.computes][:1]


def _fused_nodes(program: Program, run: Any) -> Sequence[Tensor]:
    """The last two steps of the shortest beginning of the graph that crashes."""
    plan = program.plan
    sound, crashing = 1, len(plan.steps)
    while crashing - sound > 1:
        middle = (sound + crashing) // 2
        beginning = dataclasses.replace(plan, steps=plan.steps[:middle])
        _, crash = run(Program(beginning, program.place))
        sound, crashing = (sound, middle) if crash else (middle, crashing)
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
            f"Nodes that cannot run on {build.device} hold their earlier values, or else those of "
            f"ggnb's native backend: {len(refused):,}."
        )
