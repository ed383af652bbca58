"""`gg.save(small, "bug.cpp")`: a program that needs only ggml, and tests for the trace's fault."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ggnb._analysis.topology import working
from ggnb._core import Bytes, Error, Finding, Provenance, Strided, Tensor, Trace, Value
from ggnb._core.coerce import trace_of
from ggnb._core.graph import Graph, edited
from ggnb._diagnose.audit import audit
from ggnb._diagnose.isolate import Isolated, isolate
from ggnb._diagnose.kinds import CheckKind
from ggnb._diagnose.pieces import Piece, attended, pieces
from ggnb._diagnose.reduce.case import Case, Repacking
from ggnb._diagnose.reduce.cpp.program import LARGEST, TooLarge, check_makeable, program_text
from ggnb._diagnose.reduce.culprits import culprits_of
from ggnb._formats.guard import check_output, replacing
from ggnb._formats.kinds import Kind

_REDUCE = "small = gg.reduce(finding, library=…), or `ggnb reduce`"
_CUT = "It was cut from a larger node without being run, so it may miss a fault of that size."
_DIVISOR = 4  # of a piece's size, from one cut to the next


def write_program(obj: Any, path: Path) -> None:
    """A Finding or a Value gives its own nodes, and anything else all of its graph."""
    check_output(path, Kind.PROGRAM)
    try:
        with np.errstate(all="ignore"):
            content = _of_finding(obj, path) if isinstance(obj, Finding) else _of_trace(obj, path)
    except TooLarge:
        raise Error(
            f"save: the program would take over {LARGEST // 1000} kB. Reduce it first: {_REDUCE}."
        ) from None
    with replacing(path, Kind.PROGRAM) as file:
        file.write(content)


def _of_trace(obj: Any, path: Path, remark: str = "") -> bytes:
    trace = trace_of(obj, "save")
    nodes = [obj.tensor.owner] if isinstance(obj, Value) else working(trace.graph)
    if not nodes or nodes[0].is_leaf:
        raise Error("save: a .cpp computes a graph, but there is no node to compute here.")
    check_makeable(trace.graph, nodes)
    if isinstance(obj, Value):
        trace = _apart(trace, nodes)
    if sum(leaf.capacity for leaf in trace.graph.leaves) > 2**28 or len(nodes) > 2**8:
        raise TooLarge
    try:
        findings = audit(trace).findings
        return program_text(trace, findings[0] if findings else None, path.name, remark)
    except TooLarge:
        raise
    except Error as error:
        cause = str(error).removeprefix("save: ").removesuffix(".")
        raise Error(f"save: no program can be written: {cause}.") from None


def _of_finding(finding: Finding, path: Path) -> bytes:
    """Its nodes as they are; or else the largest part of its node that fits and is wrong."""
    trace, nodes = culprits_of(finding, "save")
    with contextlib.suppress(TooLarge):
        return program_text(_apart(trace, nodes), finding, path.name)
    if len(nodes) == 1 and finding.kind != CheckKind.CRASH and not nodes[0].over:
        for part in _wrong_parts(trace, nodes[0]):
            with contextlib.suppress(TooLarge):
                return _of_trace(part, path, _CUT)
    raise TooLarge


def _apart(trace: Trace, nodes: Sequence[Tensor]) -> Trace:
    """Some nodes of a trace, with their inputs and the results that they had."""
    graph = Case.of(trace, nodes).graph()
    ordered = sorted(nodes, key=trace.graph.index.of.__getitem__)
    results = [trace.store.strided(n) if trace.store.has(n) else None for n in ordered]
    return _with_results(trace, graph, nodes[0], results)


def _with_results(
    trace: Trace, graph: Graph, like: Tensor, results: Sequence[Strided | None]
) -> Trace:
    kinds = {leaf: place.name for leaf in graph.leaves if (place := graph.store.place(leaf))}
    graph = edited(graph, {node: {"backend": like.backend} for node in graph.nodes})
    store = Repacking(kinds, buffers := dict[Tensor, Bytes]())
    for node, result in zip(working(graph), results, strict=False):
        if result and (not node.over or store.has(node.over)):
            old = store.buffer(node.over) if node.over else np.zeros(node.capacity, np.uint8)
            buffers[node] = old.copy()
            Strided(buffers[node], node.layout).elements()[...] = result.elements()
    known = Provenance.of(trace.metadata)._replace(command=None, model_paths=None)
    return Trace(graph, store, title=trace.about.title, metadata=known.metadata())


def _wrong_parts(trace: Trace, node: Tensor) -> Iterator[Trace]:
    """Ever smaller ones, for as long as its op can be divided."""
    piece = Piece(attended(isolate(trace, node)), trace.store.strided(node))
    size = max(operand.layout.size for operand in piece.node.operands if operand)
    while size := size // _DIVISOR:
        for smaller in pieces(piece.node, piece.result, size):
            part = _as_trace(trace, node, smaller.node, smaller.result)
            if audit(part).findings:
                piece = smaller
                yield part
                break
        else:
            return


def _as_trace(trace: Trace, node: Tensor, alone: Isolated, result: Strided) -> Trace:
    graph = alone.graph()
    for leaf, source in zip(graph.nodes[0].src, node.src, strict=False):
        if leaf and source:
            leaf.name = trace.graph.index.name(source)
    graph.nodes[0].name = trace.graph.index.name(node)
    return _with_results(trace, graph, node, [result])
