"""A folded graph drawn in rows, for a picture. It needs neither a browser nor Graphviz."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ggnb._analysis.topology import source_indices
from ggnb._core import Graph, printable, trimmed
from ggnb._render.backends import backend_colours, shares
from ggnb._render.canvas import ACCENT, GROUND, LINE, MUTED, Canvas
from ggnb._render.groups import ROOT, tree

_ROWS = 10
_PITCH, _HEIGHT, _BOX = 54, 36, 170


class _Box(NamedTuple):
    title: str
    detail: str
    leaf: bool = False
    stack: bool = False
    backends: Mapping[str, float] = {}  # their shares of its nodes, if it is coloured by them


def sketch(graph: Graph, width: int, least_height: int, selected: int | None) -> Canvas:
    """The graph with every group folded; for a long one, the rows around the selection."""
    boxes, home = _boxes(graph)
    edges = dict.fromkeys(
        (home[source], home[index])
        for index, sources in enumerate(source_indices(graph))
        for source in sources
        if home[source] < home[index] or (boxes[home[source]].leaf and home[source] != home[index])
    )
    chosen = None if selected is None else home[selected]
    rows = _rows(boxes, list(edges), (width - 16) // 130, chosen)
    middle = next((r for r, row in enumerate(rows) if chosen in row), 0)
    first = max(0, min(middle - _ROWS // 2, len(rows) - _ROWS))
    rows = rows[first : first + _ROWS]
    left_out = len(boxes) - sum(map(len, rows))
    height = len(rows) * _PITCH + (28 if left_out else 14)
    canvas = Canvas(width, max(least_height, height), GROUND)

    colours, places = backend_colours(graph), {}
    for place, (name, colour) in enumerate(list(colours.items())[: height // 20 - 1]):
        canvas.box(12, 12 + 20 * place, 14, 14, colour, LINE)
        canvas.text(32, 12 + 20 * place, printable(name), room=_BOX)
    for r, row in enumerate(rows):
        pitch = min(_BOX + 12, (width - 16) / len(row))
        for c, box in enumerate(row):
            x = width / 2 + (c - (len(row) - 1) / 2) * pitch
            places[box] = (x, 14 + r * _PITCH, pitch - 12)
    for source, target in edges:
        if source in places and target in places:
            _edge(canvas, places[source][:2], places[target][:2])
    for box, (x, y, room) in places.items():
        title, detail, leaf, stack, backends = boxes[box]
        if stack:
            canvas.box(x - room / 2 + 4, y + 4, room, _HEIGHT, "white", LINE)
        fill = "#cfdffb" if stack else "#e1e4ea" if leaf else "white"
        canvas.box(x - room / 2, y, room, _HEIGHT, fill, ACCENT if box == chosen else LINE)
        left = x - room / 2 + 2
        for name, share in backends.items():
            right = left + share * (room - 4)
            canvas.pen.rounded_rectangle((left, y + 2, right, y + _HEIGHT - 2), 4, colours[name])
            left = right
        canvas.text(x, y + 3, title, anchor="ma", room=room - 8)
        canvas.text(x, y + 19, detail, colour=MUTED, size=10, anchor="ma", room=room - 8)
    if left_out:
        canvas.text(12, canvas.image.height - 20, f"and {left_out} more", colour=MUTED, size=11)
    return canvas


def _boxes(graph: Graph) -> tuple[list[_Box], list[int]]:
    """One box for each series of groups and each tensor outside them; and each tensor's box."""
    groups, parents = tree(graph)
    keys: list[tuple[bool, int]] = []
    for index, group in enumerate(parents):
        while group != ROOT and groups[group].parent != ROOT:
            group = groups[group].parent
        keys.append((False, index) if group == ROOT else (True, groups[group].series))
    sizes = Counter(keys[: len(graph.nodes) or None])
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    boxes, members = [], defaultdict(list)
    for key, node in zip(keys, graph.nodes, strict=False):
        members[key].append(node)
    for stack, which in numbers:
        backends = shares(graph, members[stack, which])
        if stack:
            series = [g for g in groups if g.parent == ROOT and g.series == which]
            label = replace(series[0], last=series[-1].last).label
            noun = "nodes" if graph.nodes else "tensors"
            boxes.append(
                _Box(label, f"{sizes[stack, which]} {noun}", stack=True, backends=backends)
            )
        else:
            tensor = graph[which]
            op = "" if tensor.is_leaf else tensor.op
            detail = f"{op}  {tensor.type}  {'x'.join(map(str, trimmed(tensor.ne)))}".strip()
            detail = f"{op}  {tensor.backend or ''}".strip() if backend_colours(graph) else detail
            title = printable(graph.index.names[which])
            boxes.append(_Box(title, printable(detail), leaf=not op, backends=backends))
    return boxes, [numbers[key] for key in keys]


def _rows(
    boxes: list[_Box], edges: list[tuple[int, int]], most: int, chosen: int | None
) -> list[list[int]]:
    """Each box below its sources, and each leaf just above its first consumer."""
    ranks = [0] * len(boxes)
    for source, target in sorted(edges, key=lambda edge: edge[1]):
        ranks[target] = max(ranks[target], ranks[source] + 1)
    for source, target in sorted(edges, key=lambda edge: -ranks[edge[1]]):
        if boxes[source].leaf:
            ranks[source] = ranks[target] - 1
    rows: dict[int, list[int]] = {}
    for box in sorted(range(len(boxes)), key=ranks.__getitem__):
        rows.setdefault(ranks[box], []).append(box)
    fitted = list(rows.values())
    if edges and max(map(len, fitted)) > most:  # the leaves make way before a row is broken
        fitted = [[box for box in row if box == chosen or not boxes[box].leaf] for row in fitted]
    return [row[at : at + most] for row in fitted for at in range(0, len(row), most)]


def _edge(canvas: Canvas, start: tuple[float, float], end: tuple[float, float]) -> None:
    (x0, y0), (x1, y1) = (start[0], start[1] + _HEIGHT), end
    t = np.linspace(0, 1, 80)
    xs = x0 + (x1 - x0) * t * t * (3 - 2 * t)
    if y1 - y0 > _PITCH:  # it skips rows, so it bows out to the left of the boxes between
        bulge = np.abs(np.sin(np.pi * t)) ** 0.35
        xs += (max(6, min(x0, x1, canvas.image.width / 2 - _BOX) - 24) - xs) * bulge
    canvas.pen.line(np.c_[xs, y0 + (y1 - y0) * t].ravel().tolist(), "#8c96a6")
