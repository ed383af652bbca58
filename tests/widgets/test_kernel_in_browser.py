"""The widget as a guest of JupyterLab: its keys, its kernel, its memory and its saved files."""

import json

import pytest

from support import lab, needs
from support.lab import box, cell

expect = needs.module("playwright.sync_api").expect
pytestmark = pytest.mark.xdist_group("browser")

VIEW = "application/vnd.jupyter.widget-view+json"


def saved_outputs(notebook, word):
    def read():
        text = notebook.path.read_text()
        return word in text and text.rstrip().endswith("}") and json.loads(text)

    return lab.eventually(read)["cells"][0]["outputs"]


def test_letters_stay_in_the_widget_and_ctrl_s_saves(notebook):
    view = notebook.show("gg.show(gg.run(small(), X), select='a')  # keys")
    keyboard = notebook.page.keyboard
    for place in (".gg-strip canvas", ".gg-title", ".gg-stats", ".gg-strip .gg-legend"):
        view.locator(place).click()
        for key in ("x", "r", "m", "d", "d", "Control+x"):
            keyboard.press(key)
        lab.settled(view)
    expect(view.locator(".gg-current")).to_have_count(1)  # R ran to the selection
    expect(notebook.page.locator(".jp-Cell")).to_have_count(1)
    view.get_by_label("Search").click()
    keyboard.press("Control+s")
    assert len(saved_outputs(notebook, "# keys")) == 1


def test_while_the_kernel_is_busy_no_values_stand_under_another_name(notebook, server):
    view = notebook.show("view = gg.show(gg.run(small(), X), select='a'); view")
    expect(cell(view, 0, 0)).to_have_text("2")
    # JupyterLab may have a thread of its own for widgets, which a mere loop would not hold up.
    notebook.python(
        "import os, threading, time\nheld = threading.Event()\n"
        "def hold():\n"
        "    with view._lock:\n"
        "        held.set()\n"
        "        while not os.path.exists('free'): time.sleep(0.05)\n"
        "threading.Thread(target=hold).start(); held.wait()"
    )
    try:
        for name in ("x", "n"):
            box(view, name).click()
            expect(view.locator(".gg-tensor-name")).to_have_text(name)
            assert not cell(view, 0, 0).is_visible()
            expect(view.locator(".gg-reason")).to_have_text("Waiting for the kernel…")
        box(view, "a").click()
        expect(cell(view, 0, 0)).to_be_visible()
        box(view, "x").click()
    finally:
        (server.folder / "free").touch()
    expect(cell(view, 0, 0)).to_have_text("1")


def test_after_a_restart_it_keeps_what_it_has_and_says_what_to_do(browser, server):
    notebook = lab.Notebook(browser, server, "restart.ipynb")
    try:
        view = notebook.show(
            "import ggnb as gg\n"
            "gg.show(gg.run(gg.ops.neg(gg.ops.tensor([3.0], name='x')).named('y')), select='y')"
        )
        expect(cell(view, 0, 0)).to_have_text("-3")
        notebook.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        expect(view.locator(".gg-gone")).to_contain_text("Run this cell again")
        box(view, "x").click()
        expect(view.locator(".gg-reason")).to_contain_text("Run the cell again")
        expect(cell(view, 0, 0)).to_be_hidden()
        box(view, "y").click()
        cell(view, 0, 0).click()
        expect(view.locator(".gg-readout")).to_have_text("[0] = -3.0")
        expect(view).not_to_contain_text("Cannot send")
        assert not notebook.errors
    finally:
        notebook.close()


MADE = "import weakref\nt = gg.run(small(), X); alive = weakref.ref(t)\n"


def test_what_is_no_longer_shown_is_freed(notebook):
    view = notebook.show(MADE + "display(t); del t")
    notebook.python("import gc; gc.collect()")
    box(view, "a").click()
    expect(cell(view, 0, 0)).to_have_text("2")
    notebook.command("notebook:clear-cell-output")
    lab.eventually(lambda: notebook.value("alive() is None"))

    notebook.show(MADE + "display(gg.show(t)); del t")
    notebook.run("pass")
    lab.eventually(lambda: notebook.value("alive() is None"))


def test_a_widget_that_the_user_keeps_outlives_its_output(notebook):
    notebook.show(MADE + "kept = gg.show(t, select='a'); del t; display(kept)")
    notebook.run("import gc; gc.collect();")
    expect(cell(notebook.show("display(kept)"), 0, 0)).to_have_text("2")
    notebook.run("del kept")
    lab.eventually(lambda: notebook.value("alive() is None"))


def test_saving_drops_only_our_widgets_and_their_boxes(notebook):
    notebook.show(
        "import ggnb  # mixed\nfrom ipywidgets import HBox, IntSlider, VBox\n"
        "display(small(), VBox([HBox([gg.show(small())])]), IntSlider(), VBox([IntSlider()]))"
    )
    notebook.command("docmanager:save")
    outputs = saved_outputs(notebook, "# mixed")
    assert [VIEW in output["data"] for output in outputs] == [False, False, True, True]
