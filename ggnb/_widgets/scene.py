"""A session as the plain data that the browser draws. js/src/types.ts has the same shapes."""

import hashlib
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ggnb._analysis.topology import source_indices
from ggnb._analysis.weights import is_weight
from ggnb._core import Finding, Graph, Report, Table, Tensor, Value, per_graph, printable, trimmed
from ggnb._core.report import caption_of, remarks
from ggnb._core.unchecked import by_reason
from ggnb._diagnose.profile import Profile
from ggnb._formats.ggtrace.recording import Recording
from ggnb._render.backends import backend_colours
from ggnb._render.groups import tree
from ggnb._render.labels import labels
from ggnb._widgets import metrics
from ggnb._widgets.reference import findings_in
from ggnb._widgets.session import Session
from ggnb.ops import _traits as traits

Json = dict[str, Any]

_ROWS = 500  # of each of a report's tables
_ERRORS = ("nmse", "own", "inherited")  # columns in which compare writes 0 for mere rounding


def number(x: Any) -> Any:
    """JSON has no NaN or Inf, so those travel as the words that JavaScript's `Number` reads."""
    x = float(x)
    return x if math.isfinite(x) else json.dumps(x)


@per_graph
def structure(graph: Graph) -> Json:
    """All that is drawn without values. `id` is the same for graphs that look the same."""
    groups, parents = tree(graph)
    gradients = set(graph.index.gradients.values())
    kinds: dict[tuple[Any, ...], int] = {}
    keys = (
        (t.op, t.type, t.ne, _role(t), t.backend, i in gradients, i in graph.index.gradients)
        for i, t in enumerate(graph)
    )
    functions: dict[str, int] = {}
    builders = (tensor.origin.function if tensor.origin else "" for tensor in graph)
    found = {
        "nodes": len(graph.nodes),
        "names": [printable(name) for name in graph.index.names],
        "labels": {index: printable(label) for index, label in labels(graph).items()},
        "function": [functions.setdefault(name, len(functions)) for name in builders],
        "functions": [printable(name) for name in functions],
        "kind": [kinds.setdefault(key, len(kinds)) for key in keys],
        "kinds": [
            {
                "op": printable(op),
                "type": printable(type),
                "ne": [] if backend_colours(graph) else list(trimmed(ne)),
                "role": role,
                "backend": printable(backend) if backend else None,
                "gradient": gradient,
                "differentiated": differentiated,
            }
            for op, type, ne, role, backend, gradient, differentiated in kinds
        ],
        "sources": source_indices(graph),
        "parents": parents,
        "groups": [vars(group) for group in groups],
    }
    found["id"] = hashlib.sha1(json.dumps(found).encode(), usedforsecurity=False).hexdigest()
    return found


def _role(tensor: Tensor) -> str:
    if "param" in tensor.flags:
        return "param"
    if not tensor.is_leaf:
        return "view" if tensor.op in traits.VIEW else "node"
    return "weight" if is_weight(tensor) else "input"


def state(session: Session) -> Json:
    """All that can change while the graph stays the same."""
    trace, source, recording = session.trace, session.source, session.recording
    nodes, report = trace.graph.nodes, session.report
    offered = {
        "error": session.is_compared,
        "time": any(trace.store.seconds(node) for node in nodes[:200]),
        "backend": any(node.backend for node in nodes),
        "own": session.colours.own,
    }
    colours = [name for name in (*metrics.NAMES, "own") if offered.get(name, True)]
    notes = list(trace.about.notes)
    if isinstance(session.obj, Recording):
        notes += session.obj.about.notes(said=trace.about.notes)
    return {
        "revision": session.revision,
        "title": printable(trace.about.title),
        "notes": [printable(note) for note in notes],
        "notices": [printable(notice) for notice in session.notices()],
        "single": isinstance(session.obj, Value),
        "selected": session.selected,
        "evaluation": None
        if recording is None
        else {"number": source.evaluation, "count": len(recording), "warmup": source.warmup},
        "colour": session.colour,
        "colours": list(dict.fromkeys([*colours, session.colour])),
        "position": session.position,
        "breakpoints": session.breakpoints,
        "edits": len(session.edits),
        "report": None if report is None else _report(report),
        "finding": session.finding,
        "flagged": [] if report is None else [f.index for f in findings_in(report, source)],
    }


def _report(report: Report) -> Json:
    left_out = [
        {"first node": first.node, "op": first.op, "nodes": count, "reason": first.reason}
        for first, count in by_reason(report.unchecked).items()
    ]
    tables = [*report.tables.values(), Table("Unchecked", left_out)]
    return {
        "title": printable(report.about.title),
        "verdict": report.verdict,
        "gaps": [list(map(printable, gap)) for gap in report.about.gaps],
        "checked": report.checked,
        "unchecked": len(report.unchecked),
        "count": len(report.findings),
        "findings": [_finding(finding) for finding in report.findings[:_ROWS]],
        "notes": [printable(note) for note in remarks(report)],
        "tables": [_table(table, report) for table in tables if table.rows],
        "judges": not isinstance(report, Profile),
    }


def _finding(f: Finding) -> Json:
    title, places, seen, fixes, built = caption_of(f)
    return {
        "index": f.index,
        "title": printable(title),
        "places": list(map(printable, places)),
        "seen": printable(seen),
        "built": printable(built),
        "fixes": list(map(printable, fixes)),
    }


def _table(table: Table, report: Report) -> Json:
    rows = [_with_errors(row, report) for row in table.rows[:_ROWS]]
    filled = (key for row in rows for key, content in row.items() if content is not None)
    wanted = set(filled) - {"index"}
    if len({row.get("evaluation") for row in rows}) == 1:
        wanted.discard("evaluation")
    columns = [key for key in dict.fromkeys(key for row in rows for key in row) if key in wanted]
    return {
        "title": printable(table.title),
        "count": len(table.rows),
        "columns": [printable(column) for column in columns],
        "numeric": [not any(isinstance(row.get(c), str) for row in table.rows) for c in columns],
        "rows": [[_cell(row.get(column)) for column in columns] for row in rows],
        "indices": [None if row.get("index") is None else int(row["index"]) for row in rows],
        "evaluations": [row.get("evaluation") for row in rows],
    }


def _with_errors(row: Mapping[str, Any], report: Report) -> Mapping[str, Any]:
    """An error is shown as 0 only where the two sides are known to be equal."""
    trace, error = report.about.trace, None
    if trace is not None and row.get("evaluation") == trace.evaluation:
        error = report.about.errors.get(row.get("index", -1))
    if error == 0:
        return row
    zeros = {column: "≈ 0" for column in _ERRORS if row.get(column) == 0}
    return {**row, **zeros, **({"nmse": error} if error and "nmse" in zeros else {})}


def _cell(content: Any) -> str:
    if isinstance(content, float | np.floating):
        return f"{content:.4g}"
    return "" if content is None else printable(str(content))
