"""`ggml_graph_print`'s table. It has ops and shapes, but no edges, types or names of nodes."""

import re
from collections.abc import Sequence

from ggnb._core import Trace
from ggnb._formats.dumps.lines import Lines, undecorated
from ggnb._formats.dumps.outline import UNSTATED, Outline, layout_of, own_name

_COUNT = re.compile(r"n_(?:nodes|leafs)\s=\s(\d{1,19})")
_ROW = re.compile(r"-\s++\d++:\s\[((?:\s*+\d{1,19},){1,2}\s*+\d{1,19})\]\s++(\w{1,64})(.*)")
_NOTE = "ggml_graph_print gives no edges, types or last axes."


def starts(line: str) -> bool:
    return "GRAPH" in line and re.search(r"===\sGRAPH\s===", line) is not None


def read(lines: Lines) -> Sequence[Trace]:
    outlines: list[Outline] = []
    promised = 0
    for line in lines:
        text = undecorated(line)
        if starts(line):
            lines.found_tensor()
            outlines.append(Outline("ggml_graph_print", "prints none"))
        elif count := _COUNT.search(text):
            promised += int(count[1])
        elif row := _ROW.search(text):
            lines.found_tensor()
            layout = layout_of(lines, UNSTATED, row[1])
            if row[1].count(",") == 1:
                outlines[-1].leaf(own_name(row[3]), layout)
            else:
                outlines[-1].node("", row[2], layout, param=row[3].split()[:1] == ["x"])
    outlines = [outline for outline in outlines if outline.nodes or outline.leaves]
    found = sum(len(outline.nodes) + len(outline.leaves) for outline in outlines)
    if not found:
        raise lines.error("the table has no rows")
    if found != promised:
        lines.note(f"the table is cut off or damaged: it has {found} rows, not {promised}")
    notes = [_NOTE, *lines.notes]
    if len(outlines) == 1:
        return [outlines[0].trace(lines.title, notes)]
    traces: list[Trace] = []
    for number, outline in enumerate(outlines):
        traces.append(outline.trace(lines.title, notes, evaluation=number, recording=traces))
    return traces
