"""Edits, references and reports, as a user meets them."""

import re

import pytest

from support import lab, needs, recordings
from support.lab import box, cell, enter

expect = needs.module("playwright.sync_api").expect
pytestmark = pytest.mark.xdist_group("browser")


@pytest.fixture
def runs(notebook):
    """A tiny model with and without flash attention, as `run` and `other`."""
    paths = [str(recordings.tiny("llama-dense", flash).path) for flash in (True, False)]
    notebook.python(f"run, other = map(gg.Recording, {paths})")


def put(view, row, column, text=None):
    """Type a number into an element; by default, the one that it holds."""
    cell(view, row, column).click()
    field = view.get_by_label("Edit the selected elements")
    expect(view.locator(".gg-readout")).to_contain_text(re.compile(rf"\[({row}, )?{column}\]"))
    enter(field, field.input_value() if text is None else text)


def open_tensor(view, name):
    enter(view.get_by_label("Search"), name)
    expect(view.locator(".gg-tensor-name")).to_have_text(name)
    lab.settled(view)


def test_an_edited_element_stays_on_top_and_the_difference_has_its_own_statistics(notebook):
    view = notebook.show("view = gg.show(gg.run(small(), X), select='a'); view")
    put(view, 0, 0, "7")
    expect(cell(view, 0, 0)).to_have_text("7")
    open_tensor(view, "x")
    put(view, 1, 1, "50")
    expect(cell(view, 1, 1)).to_have_text("50")
    box(view, "a").click()
    expect(cell(view, 1, 1)).to_have_text("100")
    expect(cell(view, 0, 0)).to_have_text("7")
    for mode, total in (("difference", "95"), ("reference", "18"), ("value", "113")):
        view.get_by_label("Show", exact=True).select_option(mode)
        expect(view.locator('[data-stat="sum"] b')).to_have_text(total)
    notebook.python("view.slice = ..., 1")
    expect(view.get_by_label("Slice")).to_have_value(":, 1")


def test_an_idle_edit_shows_0_and_stays_with_its_evaluation(notebook, runs):
    view = notebook.show("gg.show(run, select='l_out-0')")
    put(view, 0, 1)
    expect(view.locator(".gg-position")).to_have_text("1 edit")
    open_tensor(view, "result_output")
    expect(view.locator(".gg-error")).to_have_text("NMSE 0")
    view.get_by_label("Next evaluation").click()
    expect(view.locator(".gg-notices")).to_have_text("Evaluation 0 keeps its 1 edit.")
    expect(view.locator(".gg-evaluations")).to_contain_text("of 0–1")
    view.get_by_label("Previous evaluation").click()
    expect(view.locator(".gg-position")).to_have_text("1 edit")


def test_a_quantised_edit_names_its_neighbours_or_is_refused(notebook):
    view = notebook.show("value_of(np.linspace(-1, 1, 64).reshape(2, 32), type='q8_0')")
    put(view, 1, 1, "500")
    expect(view.locator(".gg-notices")).to_contain_text("31 neighbours changed")
    put(view, 0, 0, "9" * 50)
    expect(view.get_by_role("alert")).to_contain_text("out of q8_0's range")


def test_reset_then_step_and_an_idle_breakpoint(notebook):
    view = notebook.show("gg.show(small(), inputs=X)")
    for control, name in (("Continue", "total"), ("Reset steps and edits", None), ("Step", "a")):
        view.get_by_label(control, exact=True).click()
        expect(view.locator(".gg-current .gg-name")).to_have_text([name] if name else [])
    view.get_by_label("Breakpoints").click()
    enter(view.get_by_label("Break on a name or op"), "totl")
    expect(view.locator(".gg-notices")).to_contain_text("matches no node. Did you mean 'total'?")


def test_a_comparison_follows_the_evaluation_and_labels_no_difference_0(notebook, runs):
    view = notebook.show("gg.show(gg.compare(run, other), select='result_output')")
    for number in (1, 0):
        enter(view.get_by_label("Evaluation", exact=True), str(number))
        logits = f"other[{number}]['result_output'].numpy().ravel()"
        view.get_by_label("Show", exact=True).select_option("reference")
        expect(cell(view, 0, 0)).to_have_attribute("title", notebook.value(f"str({logits}[0])"))
        expect(view.locator(".gg-error").first).to_have_text(re.compile(r"NMSE [\d.]*[1-9]"))
        expect(view.get_by_label("Colour by")).to_have_value("error")


def test_a_row_opens_its_evaluation(notebook):
    path = str(recordings.tiny("qwen2-dense").path)  # both evaluations have large values
    view = notebook.show(f"view = gg.show(gg.check({path!r})); view")
    view.get_by_role("tab", name="Nearest to f16").click()
    for number in ("1", "0"):
        row = view.locator(f'.gg-report tr[data-evaluation="{number}"]').first
        row.click()
        expect(view.get_by_label("Evaluation", exact=True)).to_have_value(number)
        expect(row).to_have_attribute("aria-selected", "true")
        assert notebook.value("view.selection.index") == int(row.get_attribute("data-index"))


def test_the_selected_finding_brings_its_node_back(notebook):
    view = notebook.show(
        "x = ops.tensor(np.array([-1.0]))\n"
        "for n in range(4):\n"
        "    x = ops.scale(x, 1.0).named(f'in-{n}')\n"
        "    x = (ops.log if n == 2 else ops.neg)(x).named(f'out-{n}')\n"
        "gg.check([gg.run(x) for _ in range(3)])"
    )
    finding = view.locator(".gg-report tbody tr")
    expect(finding).to_contain_text("spreads to 2 nodes")
    expect(box(view, "out-2")).to_be_in_viewport()
    view.get_by_label("Graph", exact=True).click(position={"x": 10, "y": 100})
    notebook.page.mouse.wheel(0, 3000)
    expect(box(view, "out-2")).not_to_be_in_viewport()
    finding.click()
    expect(box(view, "out-2")).to_be_in_viewport()


def test_a_displayed_graph_ignores_a_patched_run(notebook):
    view = notebook.show("graph = small(); view = gg.show(graph, select='a'); view")
    notebook.python("t = gg.run(graph, X); gg.run(t.graph, patch={'x': X['x'] * np.nan})")
    notebook.python("view.slice = 0, 0")
    expect(view.get_by_label("Edit the selected elements")).to_have_value("2.0")
