"""The debugger in real JupyterLab, timed inside the browser. Each peer is a time limit."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import Pair, Seconds, job

# Each script ends on the frame after the screen shows the answer.
_UNTIL = """
const frame = () => new Promise(requestAnimationFrame);
const until = async (done) => { while (!done()) await frame(); await frame(); };
"""
_DRAW = f"""async (code) => {{ {_UNTIL}
    const cell = jupyterapp.shell.currentWidget.content.activeCell;
    cell.model.outputs.clear();
    cell.model.sharedModel.setSource(code);
    await until(() => !document.querySelector(".ggnb"));
    const start = performance.now();
    jupyterapp.commands.execute("notebook:run-cell");
    await until(() => document.querySelector(".gg-stack"));
    return (performance.now() - start) / 1000;
}}"""
_ANSWER = f"""(type) => {{ {_UNTIL}
    const view = document.querySelector(".ggnb");
    window.answered = new Promise((resolve) => {{
        const timed = async (event) => {{
            await until(() => view.ariaBusy === "false");
            resolve((performance.now() - event.timeStamp) / 1000);
        }};
        view.addEventListener(type, timed, {{ once: true }});
    }});
}}"""
_TEN_TIMES = r"""
from ggnb._core.graph import edited, graph_of
def ten_times(graph):
    "Ten copies of a graph, with their layers numbered on from one another."
    layer = re.compile(r"(?<=-)\d+|(?<=blk\.)\d+|(?<=_l)\d+")
    nodes, leaves = [], []
    for first in range(0, 300, 30):
        names = {t: {"name": layer.sub(lambda n: str(int(n[0]) + first), t.name)} for t in graph}
        copy = edited(graph, names)
        nodes += copy.nodes
        leaves += copy.leaves
    return graph_of(nodes, leaves)
"""


@contextlib.contextmanager
def _notebook() -> Iterator[Any]:
    from support import lab, recordings

    with tempfile.TemporaryDirectory() as folder, lab.chromium() as browser:
        server = lab.Server(Path(folder))
        try:
            notebook = lab.Notebook(browser, server, "benchmark.ipynb")
            path = str(recordings.smollm2().path)
            notebook.python(f"%load_ext ggnb\nimport re, ggnb as gg\npath = {path!r}{_TEN_TIMES}")
            yield notebook
        finally:
            server.close()


def _first_drawing(make: str, limit: float) -> Iterator[Pair]:
    from support import lab

    with _notebook() as notebook:

        def draw() -> Seconds:
            notebook.python(f"shown = {make}")
            seconds = notebook.page.evaluate(_DRAW, "shown")
            lab.settled(notebook.page.locator(".ggnb"))
            return Seconds(seconds)

        yield Pair(
            draw, lambda: Seconds(limit), "from running the cell, for a graph not seen before"
        )


@job("draw", "Drawing SmolLM2's graph, 1,276 boxes", peer="a limit of 1 s", target=1.0)
def draw() -> Iterator[Pair]:
    yield from _first_drawing("gg.Recording(path).first()", 1.0)


@job("draw-large", "Drawing a graph of 12,760 boxes", peer="a limit of 2 s", target=1.0)
def draw_large() -> Iterator[Pair]:
    yield from _first_drawing("ten_times(gg.Recording(path).first().graph)", 2.0)


def _interaction(event: str) -> Iterator[Pair]:
    from support import lab

    with _notebook() as notebook:
        page = notebook.page
        view = notebook.show("gg.Recording(path).first()['token_embd.weight']")
        heatmap = view.get_by_label("Heatmap")
        for _ in range(2):  # far enough in to scroll, and still as many cells as a tile can hold
            heatmap.press("+")
        area, turns = lab.settled(view).get_by_label("Heatmap").bounding_box(), iter(range(1000))

        def act() -> Seconds:
            turn = next(turns)
            page.mouse.move(area["x"] + 100 + 37 * turn % 800, area["y"] + 40 + 11 * turn % 150)
            page.evaluate(_ANSWER, event)
            notebook.received = 0
            if event == "wheel":
                page.mouse.wheel(0, 120 if turn // 6 % 2 else -120)
            else:
                page.mouse.down()
                page.mouse.up()
            seconds = page.evaluate("window.answered")
            assert 0 < notebook.received < 256_000, f"the answer took {notebook.received} bytes"
            return Seconds(seconds)

        act()
        yield Pair(act, lambda: Seconds(0.1), f"the kernel sends {notebook.received // 1000} kB")


@job("click", "A click on a 49152 × 576 Q8_0 tensor", peer="a limit of 100 ms", target=1.0)
def click() -> Iterator[Pair]:
    yield from _interaction("pointerup")


@job("scroll", "A scroll in a 49152 × 576 Q8_0 tensor", peer="a limit of 100 ms", target=1.0)
def scroll() -> Iterator[Pair]:
    yield from _interaction("wheel")
