"""A finding as a small recording of one node, with a notebook that tests for the fault."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ggnb._analysis.identity import keys
from ggnb._analysis.measures import nmse
from ggnb._analysis.topology import read_slots, root, working
from ggnb._backends.run import run
from ggnb._core import Array, Error, Finding, Four, Provenance, Store, Strided, Tensor, Trace
from ggnb._core.graph import Graph, graph_of
from ggnb._diagnose import notebook
from ggnb._diagnose.audit import audit
from ggnb._diagnose.check import check
from ggnb._diagnose.isolate import Isolated, dense, leaf_of, operands_of
from ggnb._diagnose.kinds import AuditKind, CheckKind
from ggnb._diagnose.notebook import Criterion, Region, Test
from ggnb._diagnose.pieces import Piece, pieces, portions
from ggnb._formats.ggtrace.recording import Recording
from ggnb._formats.ggtrace.writer import write_trace
from ggnb._formats.guard import check_output, replacing
from ggnb._formats.kinds import Kind

_BUDGET = 2**18  # elements in an operand that can be cut down
_UNREAD = 2**22  # bytes; a larger table is left out when an index never reached it


class _Excerpt(NamedTuple):
    trace: Trace  # tensor 0 is the one at fault
    region: Region  # where that lies in the original


def save_finding(finding: Finding, path: str | os.PathLike[str]) -> None:
    """Write `path`, a .ggtrace, and beside it a notebook of the same name."""
    trace = finding.about.trace
    if trace is None or not 0 <= finding.index < len(trace):
        raise Error(f"The finding about {finding.node!r} has no tensor with values to save.")
    source = trace.about.recording
    check_output(path, Kind.GGTRACE, [source.path] if isinstance(source, Recording) else [])
    tensor = trace.graph[finding.index]
    if tensor.is_leaf and finding.kind in (CheckKind.BAD_INPUT, CheckKind.NAN_UNDER_THE_MASK):
        tensor = _first_reader(trace, tensor) or tensor
    try:
        expected = finding.about.expected() if finding.about.expected else None
        excerpt, test = _smallest(finding, trace, tensor, expected)
    except Error as error:
        raise Error(f"{trace.graph.index.label(tensor)} cannot be saved: {error}.") from None
    path = Path(path)
    evaluation = None if "weight" in tensor.flags else trace.evaluation  # a model has none
    backend = _live_backend(trace, excerpt, test)
    text = notebook.text(finding, path.name, keys(trace.graph)[tensor], evaluation, test, backend)
    with replacing(path.with_suffix(".ipynb"), Kind.NOTEBOOK) as file:
        write_trace(excerpt.trace, path)
        file.write(text.encode())


def _smallest(
    finding: Finding, trace: Trace, tensor: Tensor, expected: Array | None
) -> tuple[_Excerpt, Test]:
    """A part of the tensor that still shows the fault, and the test that it fails."""
    if expected is not None:
        expected = np.asarray(expected)
        expected = expected.reshape(tensor.shape) if expected.size == tensor.layout.size else None
    worst: tuple[float, _Excerpt] | None = None
    for excerpt in _excerpts(trace, tensor, expected):
        if finding.kind in set(AuditKind) and audit(excerpt.trace[0]).findings:
            return excerpt, Test(Criterion.AUDIT)
        if finding.kind in set(CheckKind) and check(excerpt.trace[0]).findings:
            return excerpt, Test(Criterion.CHECK)
        error = _error(excerpt.trace)
        if worst is None or error > worst[0]:
            worst = error, excerpt
    assert worst is not None
    return worst[1], _comparison(worst[1])


def _comparison(excerpt: _Excerpt) -> Test:
    """For a fault that only a reference shows: the error must fall to a quarter of what it is."""
    small = excerpt.trace
    if not small[0].complete:
        return Test(Criterion.FINISHED)
    if not (error := _error(small)):
        return Test(Criterion.CHANGED, excerpt.region)
    actual, expected = (small[i].numpy().astype(np.float64) for i in (0, len(small) - 1))
    with np.errstate(all="ignore"):
        slope = float(np.vdot(actual, expected) / np.vdot(expected, expected))
    # A factor on quantised weights can be far smaller than their noise, which no fix removes.
    in_the_noise = small[0].tensor.layout.type.quantised and (slope - 1) ** 2 < error * 0.75
    if in_the_noise and error < 0.05 and abs(slope - 1) > 0.003:
        return Test(Criterion.SLOPE, excerpt.region, abs(slope - 1) / 2)
    return Test(Criterion.NMSE, excerpt.region, min(error, 1.0) / 4)


def _error(small: Trace) -> float:
    last = small[len(small) - 1]
    if last.index == 0 or last.name != notebook.EXPECTED or not small[0].complete:
        return 0.0
    return nmse(small[0].numpy(), last.numpy())


def _excerpts(trace: Trace, tensor: Tensor, expected: Array | None) -> Iterator[_Excerpt]:
    store = trace.store
    if tensor.is_leaf or tensor.alias:
        if not store.has(tensor.owner):
            raise Error(f"it has no values: {store.why_missing(tensor)}")
        for start, part in portions(store.strided(tensor), _BUDGET):
            leaf = _named(trace, leaf_of(part), tensor)
            yield _excerpt(trace, graph_of((), [leaf]), {}, _region(tensor, part, start), expected)
        return
    whole = Isolated(tensor.op, tensor.params, operands_of(trace, tensor))
    if not store.has(tensor):
        yield _excerpt(trace, _graph(trace, tensor, whole, finished=False), {}, (), expected)
        return
    result = store.strided(tensor)
    parts = [Piece(whole, result)] if tensor.opaque else pieces(whole, result, _BUDGET)
    for piece in parts:
        graph = _graph(trace, tensor, piece.node, finished=True)
        (node,) = graph.nodes
        buffer = np.zeros(node.capacity, np.uint8)
        if node.over and node.over.data:
            buffer[:] = node.over.data()
        Strided(buffer, node.layout).elements()[...] = piece.result.elements()
        region = _region(tensor, piece.result, piece.start, piece.rows)
        yield _excerpt(trace, graph, {node: buffer}, region, expected)


def _graph(trace: Trace, original: Tensor, alone: Isolated, finished: bool) -> Graph:
    if original.opaque:
        leaves = alone.leaves()
        layout = original.layout.dense(original.layout.type, original.ne)
        node = Tensor(original.op, layout, leaves, params=original.params, opaque=original.opaque)
    else:
        (node,) = alone.graph().nodes
    node.backend, node.name = original.backend, trace[original].name
    for leaf, source, owner in zip(node.src, original.src, original.reads, strict=False):
        if leaf and source and owner:
            _named(trace, leaf, owner if owner.is_leaf else source)
            if not finished and leaf.capacity > _UNREAD and not leaf.layout.type.integer:
                leaf.data = None
    return graph_of([node], list(filter(None, node.src)))


def _named(trace: Trace, leaf: Tensor, original: Tensor) -> Tensor:
    leaf.flags = original.flags & {"weight"}
    return leaf.named(trace[original].name)


def _excerpt(
    trace: Trace, graph: Graph, buffers: Any, region: Region, expected: Array | None
) -> _Excerpt:
    if expected is not None:
        kept = expected[region].astype(np.int32 if expected.dtype.kind in "iu" else np.float32)
        leaf = leaf_of(dense(kept.reshape(graph[0].shape))).named(notebook.EXPECTED)
        graph = graph_of(graph.nodes, [*graph.leaves, leaf])
    known = Provenance.of(trace.metadata)
    build = Provenance(
        machine=known.machine, ggml_version=known.ggml_version, ggml_commit=known.ggml_commit
    )
    small = Trace(graph, Store(buffers), title=trace.about.title, metadata=build.metadata())
    return _Excerpt(small, region)


def _region(whole: Tensor, part: Strided, start: Four, rows: Array | None = None) -> Region:
    if part.layout.ne == whole.ne:
        return ()
    ranges: list[Any] = [slice(at, at + n) for at, n in zip(start, part.layout.ne, strict=True)]
    if rows is not None:
        ranges[1] = rows.tolist()
    return tuple(ranges[: len(whole.shape)][::-1])


def _first_reader(trace: Trace, leaf: Tensor) -> Tensor | None:
    """The first node that reads values of `leaf` that are not finite."""
    for node in working(trace.graph):
        for slot in read_slots(node):
            owner = node.reads[slot]
            operand = trace.store.operand(node, slot) if owner and root(owner) is leaf else None
            if operand and (stats := operand.stats()).nan + stats.inf:
                return node
    return None


def _live_backend(trace: Trace, excerpt: _Excerpt, test: Test) -> str | None:
    """The backend of ggnb's that made the trace, if it makes the same mistake on the excerpt."""
    backend = trace.about.backend
    if test.criterion is not Criterion.AUDIT or backend is None:
        return None
    return backend if audit(run(excerpt.trace.graph, backend=backend)[0]).findings else None
