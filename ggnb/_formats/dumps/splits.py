"""What ggml's scheduler prints with GGML_SCHED_DEBUG: its splits at 1, and their nodes too at 2."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from ggnb._core import Gap, Tensor, Trace, counted, listed
from ggnb._formats.dumps.lines import MAX_WORDS, Lines, Statement, statements
from ggnb._formats.dumps.outline import SHAPELESS, Outline, Printed, own_name
from ggnb._formats.dumps.split_nodes import Named, Node, Split, add_nodes

SPLIT_OP = "SPLIT"

_LONGEST_NAME = 128  # characters; 20, unless someone has widened the field
_SPLIT = re.compile(r"##\s*+SPLIT\s*+#(\d{1,9}):\s*+(\S.{0,63}?)\s*+#\s*+(\d{1,9})\s*+inputs")
_NODE_START = re.compile(r"node\s*+#\s*+(\d{1,9})\s*+\(\s*+([A-Z][A-Z\d_]{0,63})\):")
_SIZE = r"\(\s*+(\d{1,12}[KM]?)\)"  # five characters, so 100000M has lost its letter
_PLACED = re.compile(rf"{_SIZE}\s*+\[\s*+([^\s\]]{{1,64}})[^\]]{{0,32}}\]")
_USES = re.compile(r"\s*+(?:use=(\d{1,9})(?:,c=\d)?)?:")
_INPUT = re.compile(rf"\[(?!\[)([^\[]{{0,128}}?)\s*+{_SIZE}\]")
_LEVEL = re.compile(
    r"(?:(?<=[:\]])|(?<=inputs))D(?=\s|$)"
)  # --log-prefix puts one before each part
_GAP = Gap(
    "the scheduler prints where each node runs, but no values",
    "Run the program under `ggnb diagnose -- COMMAND`.",
)
_OF_NODES = (
    "The scheduler prints no types, shapes or views, and cuts names to 20 characters. "
    "Edges through a renamed view are inferred."
)
_OF_SPLITS = "Each node is a split, after the one before it. GGML_SCHED_DEBUG=2 prints their nodes."


@dataclass
class _Graph:
    splits: list[Split] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)


def starts(line: str) -> bool:
    return "#" in line and bool(_opens(line))


def read(lines: Lines) -> Sequence[Trace]:
    graphs = [_Graph()]
    for statement in statements(lines, _opens, _goes_on):
        lines.found_tensor()
        text, graph = _LEVEL.sub("", statement.text), graphs[-1]
        if found := _SPLIT.search(text[:MAX_WORDS]):
            split = _split(found, text[found.end() :], statement, lines)
            last = graph.splits[-1].number if graph.splits else 0 if graph.nodes else -1
            if split.number <= last:
                graphs.append(_Graph())
            elif graph.splits and split.number > last + 1:
                lines.note(
                    f"the splits between {last} and {split.number} are missing", statement.line
                )
            graphs[-1].splits.append(split)
        elif node := _node(text, statement, lines):
            if graph.nodes and node.number <= graph.nodes[-1].number:
                # The splits since the last node are this one's, if the graph's first was cut out.
                own = graph.splits[-1:] if graph.splits[-1:] != [graph.nodes[-1].split] else []
                del graph.splits[len(graph.splits) - len(own) :]
                graphs.append(graph := _Graph(own))
            graph.nodes.append(node._replace(split=graph.splits[-1] if graph.splits else None))
    graphs = [graph for graph in graphs if graph.splits or graph.nodes]
    if not graphs:
        raise lines.error("this is from ggml's scheduler, but none of its lines is whole")
    return Splits(graphs, lines)


class Splits(Printed):
    def __init__(self, graphs: list[_Graph], lines: Lines) -> None:
        super().__init__(lines.title, len(graphs), lines.notes)
        self._graphs = graphs

    def _build(self, number: int) -> tuple[Outline, list[str]]:
        graph = self._graphs[number]
        outline = Outline("the scheduler's print", "has no types, shapes or values", _GAP)
        if graph.nodes:
            add_nodes(outline, graph.splits, graph.nodes)
        else:
            _add_splits(outline, graph.splits)
        notes = [_summary(graph, outline), _OF_NODES if graph.nodes else _OF_SPLITS]
        has_start = graph.splits and not graph.splits[0].number
        return outline, notes if has_start else [*notes, "The start of this graph is cut off."]


def _opens(text: str) -> object:
    return _SPLIT.search(text[:MAX_WORDS]) or _NODE_START.search(text[:MAX_WORDS])


def _goes_on(text: str, following: str) -> object:
    is_whole = text.removesuffix("D").rstrip().endswith(("]", ":", "inputs"))
    return not is_whole or re.search(_SIZE, following)


def _split(found: re.Match[str], rest: str, statement: Statement, lines: Lines) -> Split:
    inputs = [Named(own_name(name), size) for name, size in _INPUT.findall(rest)]
    if len(inputs) != int(found[3]):
        cause = (
            f"split {found[1]} has {counted(int(found[3]), 'input')}, but {len(inputs)} are here"
        )
        lines.note(cause, statement.line)
    return Split(int(found[1]), found[2], inputs, int(found[3]))


def _node(text: str, statement: Statement, lines: Lines) -> Node | None:
    start = _NODE_START.search(text)
    places = list(_PLACED.finditer(text, start.end())) if start else []
    if not (start and places and (uses := _USES.match(text, places[0].end()))):
        lines.note("a node's line is cut off or damaged, so it is left out", statement.line)
        return None
    ends = [start.end(), uses.end(), *(place.end() for place in places[1:])]
    own, *sources = (
        Named(own_name(text[end : place.start()].rstrip()[-_LONGEST_NAME:]), place[1])
        for end, place in zip(ends, places, strict=False)
    )
    if text[ends[-1] :].strip() or not (sources or statement.ended):
        lines.note(f"the line of {own.name} is cut off, so sources may be missing", statement.line)
    count = None if uses[1] is None else int(uses[1])
    return Node(int(start[1]), start[2], own, places[0][2], count, sources, None)


def _add_splits(outline: Outline, splits: Sequence[Split]) -> None:
    leaves: dict[Named, Tensor] = {}
    for number, backend, inputs, _ in splits:
        for new in (given for given in inputs if given not in leaves):
            leaves[new] = outline.leaf(new.name, SHAPELESS)
            outline.reasons[leaves[new]] = f"the scheduler prints only its size, {new.size}"
        src = [*outline.nodes[-1:], *(leaves[given] for given in inputs)]
        outline.node(f"split {number}", SPLIT_OP, SHAPELESS, src, backend=backend)


def _summary(graph: _Graph, outline: Outline) -> str:
    shares = Counter(node.backend for node in outline.nodes)
    noun = "node" if graph.nodes else "split"
    each = listed(
        (f"{counted(n, noun)} on {backend}" for backend, n in shares.items()), len(shares)
    )
    copies = counted(sum(split.stated for split in graph.splits), "input")
    return f"{counted(len(graph.splits), 'split')}, with {copies} to copy: {each}."
