"""Which boxes and edges a DOT picture has, and what they say."""

import itertools
import operator
import re
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

import graphviz

from ggnb._analysis.layers import layers as layers_of
from ggnb._base.mistakes import is_whole
from ggnb._core import Error, printable, trimmed
from ggnb._core.graph import Graph, in_order
from ggnb._render.backends import backend_colours, shares

_DRAWN = {"style": "filled", "shape": "record"}
_STUB = {"style": "dashed", "shape": "record", "color": "gray40", "fontcolor": "gray40"}
_FOLDED = {"style": "filled", "shape": "box3d", "fillcolor": "gray90"}


class Drawing:
    """A tensor is drawn as a box, as a field of the tensor whose gradient it is, as part of a
    folded box, or, if it is outside the chosen layers but feeds them, as a stub."""

    def __init__(self, graph: Graph, layers: Any, fold: bool) -> None:
        self.graph = graph
        self.boxes = 0
        self._colours = backend_colours(graph)
        self._layers = layers_of(graph) if fold or layers is not None else [None] * len(graph)
        chosen = set() if layers is None else _chosen(layers, set(self._layers) - {None})
        open_layers = chosen | ({None} if fold or layers is None else set())
        self._drawn = {i for i, layer in enumerate(self._layers) if layer in open_layers}
        self._runs = self._like_layers(chosen) if fold else {}
        self._parents: dict[int, int] = {}  # a gradient's index -> the box that it is a field of
        for parent, gradient in sorted(graph.index.gradients.items()):
            is_node = gradient < len(graph.nodes)
            if parent in self._drawn and is_node and gradient not in graph.index.gradients:
                self._parents.setdefault(gradient, parent)
        losses = [tensor for tensor in graph if "loss" in tensor.flags]
        self._forward = set(in_order(losses) if losses else graph)

    def source(self, direction: str) -> str:
        dot = graphviz.Digraph("G", graph_attr={"newrank": "true", "rankdir": direction})
        boxes = {f"t{i}": self._box(i) for i in sorted(self._drawn - self._parents.keys())}
        for run in dict.fromkeys(self._runs.values()):
            boxes[f"layer{run[0]}"] = self._folded_box(run)
        edges = {}
        for source, node, label in self._links():
            tail, head = self._place(source), self._place(node)
            if head is None or (tail == head and head.startswith("layer")):
                continue
            if tail is None:
                tail = f"t{source}"
                boxes[tail] = {"label": self._label(source, params=False), **_STUB}
            label = "" if head.startswith("layer") else label
            style = "dotted" if label == "reads" else "dashed" if node in self._parents else "solid"
            arrowhead = "empty" if node in self._parents else "vee"
            edges[tail, head, label] = {"arrowhead": arrowhead, "style": style}
        for name, attributes in boxes.items():
            dot.node(name, **attributes)
        for (tail, head, label), attributes in edges.items():
            dot.edge(tail, head, label or None, **attributes)
        self.boxes = len(boxes)
        return str(dot.source)

    def _links(self) -> Iterator[tuple[int, int, str]]:
        indices = self.graph.index.of
        for index, node in enumerate(self.graph.nodes):
            for slot, (source, owner) in enumerate(zip(node.src, node.reads, strict=False)):
                if source:
                    yield indices[source], index, f"src {slot}"
                    if owner and owner is not source.owner:  # a later write, seen through a view
                        yield indices[owner], index, "reads"

    def _place(self, index: int) -> str | None:
        """The id and port at which a tensor's edges end; None if it is not in the picture."""
        if index in self._parents:
            return f"t{self._parents[index]}:g"
        if index in self._drawn:
            return f"t{index}:x" if index in self.graph.index.gradients else f"t{index}"
        run = self._runs.get(self._layers[index])
        return None if run is None else f"layer{run[0]}"

    def _box(self, index: int) -> dict[str, str]:
        tensor = self.graph[index]
        if "param" in tensor.flags:
            colour = "yellow"
        elif index >= len(self.graph.nodes):
            colour = "white" if self._colours else "pink"
        elif index in self.graph.index.gradients:
            colour = "green" if tensor in self._forward else "lightblue"
        else:
            colour = self._colours.get(tensor.backend or "", "white")
        return {"label": self._label(index), "fillcolor": colour, **_DRAWN}

    def _label(self, index: int, *, params: bool = True) -> str:
        graph, tensor = self.graph, self.graph[index]
        ne = list(tensor.ne[: max(2, len(trimmed(tensor.ne)))])
        title = _escaped(f"{graph.index.names[index][:200]} ({tensor.type})")
        if self._colours:  # there is no type or shape to show
            title = _escaped(graph.index.names[index][:200])
            place = _escaped(tensor.backend or "")
            fields = [title] if tensor.is_leaf else [title, place, self._operation(index, params)]
        elif index >= len(graph.nodes):
            fields = [f"<x>{title}", f"CONST {index - len(graph.nodes)} {ne}"]
        else:
            fields = [title, f"{index} {ne}", f"<x>{self._operation(index, params)}"]
        if params and index in graph.index.gradients:
            fields.append(f"<g>{self._operation(graph.index.gradients[index], params)}")
        return str(graphviz.nohtml("|".join(fields)))

    def _operation(self, index: int, params: bool) -> str:
        tensor = self.graph[index]
        given = tensor.params.items() if params else ()
        settings = " ".join(f"{name}={_parameter(v)}" for name, v in given if v is not None)
        lines = [tensor.op, *textwrap.wrap(settings, 36, break_long_words=False, max_lines=12)]
        return "\\n".join(map(_escaped, lines))

    def _like_layers(self, opened: set[Any]) -> dict[int | None, tuple[int, ...]]:
        """For each folded layer, the run of consecutive layers that have its ops and shapes."""
        self._members: dict[int, list[int]] = {}
        for index, layer in enumerate(self._layers):
            if layer is not None:
                self._members.setdefault(layer, []).append(index)

        def likeness(layer: int) -> Any:
            nodes = (self.graph[i] for i in self._members[layer] if i < len(self.graph.nodes))
            keys = [(node.op, node.ne, self._colours and node.backend) for node in nodes]
            return None if layer in opened else keys

        groups = itertools.groupby(sorted(self._members), likeness)
        runs = [tuple(run) for like, run in groups if like is not None]
        return {layer: run for run in runs for layer in run}

    def _folded_box(self, run: tuple[int, ...]) -> dict[str, str]:
        members = self._members[run[0]]
        nodes = sum(index < len(self.graph.nodes) for index in members)
        size = f"{nodes} nodes, {len(members) - nodes} leaves"
        label = f"layers {run[0]} to {run[-1]}\\n{size} each"
        label = f"layer {run[0]}\\n{size}" if len(run) == 1 else label
        if not (parts := shares(self.graph, map(self.graph.__getitem__, members))):
            return {"label": label, **_FOLDED}
        label += f"\\n{_escaped(', '.join(parts))}"
        fill = ":".join(f"{self._colours[name]};{int(x * 100) / 100}" for name, x in parts.items())
        if len(parts) == 1:
            return {"label": label, **_FOLDED, "fillcolor": fill.partition(";")[0]}
        return {"label": label, "style": "striped", "shape": "box", "fillcolor": fill}


def _chosen(layers: Any, present: set[Any]) -> set[Any]:
    have = f"layers {min(present)} to {max(present)}" if present else "no layers"
    chosen = set()
    given = layers if isinstance(layers, Iterable) else [layers]
    for layer in given:
        if not is_whole(layer):
            raise Error(f"layers is a number or several, such as range(2, 5), but got {layers!r}.")
        if operator.index(layer) not in present:
            raise Error(f"There is no layer {layer}: the graph has {have}.")
        chosen.add(operator.index(layer))
    if not chosen:
        raise Error(f"layers is empty; the graph has {have}.")
    return chosen


def _parameter(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({','.join(map(_parameter, value))})"
    return f"{value:g}" if isinstance(value, float) else str(value)[:200]


def _escaped(text: str) -> str:
    """Text that a record label shows as it is: no field, port, escape or entity."""
    text = re.sub(r"[\\{}|<>]", r"\\\g<0>", printable(text))
    return text.replace("&", "&amp;").replace('"', "&quot;")
