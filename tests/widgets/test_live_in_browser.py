import re
import sys

import pytest

from support import lab, models, needs
from support.lab import box, cell, enter

expect = needs.module("playwright.sync_api").expect
pytestmark = pytest.mark.xdist_group("browser")


def test_step_back_run_to_and_break(notebook):
    view = notebook.show("view = gg.show(small(), inputs=X); view")
    current, waiting = view.locator(".gg-current .gg-name"), view.locator(".gg-box.gg-later")
    expect(waiting).to_have_count(6)
    view.get_by_label("Step", exact=True).click()
    expect(cell(view, 1, 2)).to_have_text("-12")
    expect(waiting).to_have_count(5)
    box(view, "n").click()
    expect(view.locator(".gg-why")).to_contain_text("stepping has not reached it yet")
    view.get_by_label("Run to the selection").click()
    expect(current).to_have_text("n")
    for name in ("b", "viewed", "a"):
        notebook.page.keyboard.press("b")
        expect(current).to_have_text(name)

    view.get_by_label("Breakpoints").click()
    for count, point in enumerate(("view*", "MUL_MAT"), 1):
        enter(view.get_by_label("Break on a name or op"), point)
        expect(view.locator(".gg-points button")).to_have_count(count)
    view.get_by_label("Break on NaN or Inf").check()
    for name in ("viewed", "b", "log"):
        view.get_by_label("Continue").click()
        expect(current).to_have_text(name)
    assert notebook.value("view.position, view.breakpoints") == (
        4,
        ("view*", "MUL_MAT", "nonfinite"),
    )


def test_editing_a_value_or_parameter_shows_what_changes(notebook):
    view = notebook.show("gg.show(gg.run(small(), X), select='n')")
    view.get_by_role("tab", name="Node").click()
    enter(view.get_by_label("eps", exact=True), "lots")
    expect(view.get_by_role("alert")).to_contain_text("eps")
    enter(view.get_by_label("eps", exact=True), "100")
    expect(box(view, "b").locator(".gg-badge")).to_have_text("0")
    expect(box(view, "n").locator(".gg-badge")).to_have_text(re.compile(r"0\.\d+"))
    view.get_by_label("Reset steps and edits").click()
    expect(view.get_by_label("eps", exact=True)).not_to_have_value("100.0")

    view.get_by_role("tab", name="Values").click()
    box(view, "x").click()
    expect(cell(view, 1, 2)).to_have_text("-6")
    cell(view, 1, 2).click()
    enter(view.get_by_label("Edit the selected elements"), "10")
    expect(view.locator(".gg-position")).to_have_text("1 edit")
    box(view, "b").click()
    expect(cell(view, 1, 2)).to_have_text("20")


def test_a_graph_follows_runs_and_the_selection_goes_both_ways(notebook):
    view = notebook.show("graph = small(); view = gg.show(graph); view")
    notebook.python("view.selection = 'a'; gg.run(graph, X)")
    expect(cell(view, 0, 0)).to_have_text("2")
    notebook.python("gg.run(graph, {'x': X['x'] * 50})")
    expect(cell(view, 0, 0)).to_have_text("100")
    box(view, "n").click()
    lab.eventually(lambda: notebook.value("view.selection.name") == "n")


def test_a_slider_drives_a_rope_base(notebook):
    view = notebook.show(
        "q = ops.tensor(np.tile([1.0, 0.0], (1, 1, 2)))\n"
        "q = ops.rope(q, ops.tensor(np.array([1])), n_dims=4, freq_base=1.0)\n"
        "base = gg.run(q.named('q'))\n"
        "view, slider = gg.show(base, select='q'), ipywidgets.IntSlider(1, 1, 100)\n"
        "def turn(change):\n"
        "    view.trace = gg.run(base.graph, patch={'q': {'freq_base': change.new}})\n"
        "slider.observe(turn, 'value')\n"
        "ipywidgets.VBox([slider, view])"
    )
    expect(cell(view, 0, 3)).to_have_text("0.84147")  # sin(1)
    enter(notebook.page.locator(".widget-readout"), "100")
    expect(cell(view, 0, 3)).to_have_text("0.099833")  # sin(1 / sqrt(100))


PROGRAM = """
import pathlib, sys, time, llama_cpp
model = llama_cpp.Llama(sys.argv[1], n_ctx=64, n_threads=1, verbose=False)
for token in range(2):
    while not pathlib.Path(f"go{token}").exists():
        time.sleep(0.05)
    model.eval([token + 100])
"""


def test_a_recording_in_progress_grows_on_screen(notebook, server):
    command = [sys.executable, "-c", PROGRAM, str(models.smollm2_gguf("Q8_0"))]
    view = notebook.show(f"live = gg.record({command!r}, out='live.ggtrace', wait=False); live")
    try:
        expect(view).to_contain_text("no evaluation yet")
        for number, among in enumerate(("only", "of 0–1")):
            (server.folder / f"go{number}").touch()
            expect(view.locator(".gg-evaluations")).to_contain_text(among)
        expect(view.locator(".gg-notes")).to_be_empty()
        box(view, "inp_tokens").click()
        view.get_by_label("Next evaluation").click()
        expect(cell(view, 0, 0)).to_have_text("101")
    finally:
        notebook.python("live.stop()")
