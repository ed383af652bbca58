"""The offline page, saved notebooks, and Notebook 7."""

import json
import shutil

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._widgets.page import write_page
from support import lab, needs, recordings
from support.lab import box, cell, enter

expect = needs.module("playwright.sync_api").expect
pytestmark = pytest.mark.xdist_group("browser")


@pytest.fixture
def offline(browser, tmp_path):
    """Writes a page and opens it with no network."""
    context, problems = browser.new_context(offline=True), []

    def open_page(obj):
        write_page(obj, tmp_path / "page.html")
        page = context.new_page()
        page.set_default_timeout(lab.PATIENCE * 1000)
        page.on("pageerror", problems.append)
        page.on("request", lambda r: r.url.startswith(("file:", "blob:")) or problems.append(r))
        page.goto((tmp_path / "page.html").as_uri())
        return lab.settled(page.locator(".ggnb.gg-ready"))

    yield open_page
    context.close()
    assert not problems


def test_smollm2_as_one_page(offline, tmp_path):
    recording = recordings.smollm2()
    view, value = offline(recording), recording.first()["l_out-11"]
    assert (tmp_path / "page.html").stat().st_size < 10_000_000
    expect(view.locator(".gg-verdict")).to_contain_text("No findings")
    enter(view.get_by_label("Search"), "l_out-11")
    expect(cell(view, 4, 575)).to_have_attribute("title", str(value[4, 575]))
    assert float(view.locator('[data-stat="sum"]').get_attribute("title")) == value.stats.sum
    expect(view.get_by_label("Heatmap")).to_have_attribute("data-columns", "0,576")
    view.get_by_label("Jump to the maximum").click()
    at = np.unravel_index(value.numpy().argmax(), value.shape)
    expect(view.get_by_label("Slice")).to_have_value(f"{at[0]}, {at[1]}")
    view.get_by_role("tab", name="Histogram").click()
    expect(view.locator(".gg-histogram")).to_contain_text("2,880 finite elements")
    view.get_by_label("Colour by").select_option("headroom")
    expect(box(view, "l_out-11").locator(".gg-badge")).to_have_text("×2.7")


def test_a_page_opens_on_its_finding_and_keeps_names_as_text(offline):
    name = "</script><img src=x onerror=window.ran=1>"
    view = offline(gg.run(ops.log(ops.tensor(np.array([1.0, -1.0]))).named(name)))
    expect(view.locator(".gg-verdict")).to_contain_text("1 finding")
    expect(view.locator(".gg-tensor-name")).to_have_text(name)
    expect(cell(view, 0, 1)).to_have_text("NaN")
    expect(view.page.locator("img")).to_have_count(0)


def test_a_saved_notebook_shows_its_picture_when_the_kernel_is_gone(browser, server, notebook):
    notebook.show("import ggnb\nsmall()")
    notebook.command("docmanager:save")
    lab.eventually(lambda: "image/png" in notebook.path.read_text())
    shutil.copy(notebook.path, server.folder / "saved.ipynb")
    reopened = lab.Notebook(browser, server, "saved.ipynb")
    try:
        assert reopened.page.evaluate("jupyterapp.shell.currentWidget.model.cells.get(0).trusted")
        expect(reopened.page.locator(".jp-OutputArea img")).to_be_visible()
        expect(reopened.page.get_by_text("model not found")).to_have_count(0)
    finally:
        reopened.close()


def test_the_tour_works_in_notebook_7(browser, server):
    source = needs.ROOT / "notebooks"
    shutil.copy(source / "course.py", server.folder)
    tour = json.loads((source / "01-tour.ipynb").read_text())
    cells = [cell for cell in tour["cells"] if cell["cell_type"] == "code"]
    displays = sum("image/png" in out.get("data", {}) for c in cells for out in c["outputs"])
    displays += sum("panel=" in "".join(code["source"]) for code in cells)  # which have no picture
    for code in cells:
        code.update(outputs=[], execution_count=None)
    (server.folder / "tour.ipynb").write_text(json.dumps(tour))
    notebook = lab.Notebook(browser, server, "tour.ipynb", app="notebooks")
    try:
        notebook.command("notebook:run-all-cells")
        page = notebook.page
        expect(page.locator('[data-mime-type="application/vnd.jupyter.error"]')).to_have_count(0)
        expect(page.locator(".ggnb.gg-ready")).to_have_count(displays)
        view = page.locator(".ggnb:not(.gg-single)", has=page.locator(".gg-chip:visible")).last
        enter(view.get_by_label("Search"), "result_norm")
        expect(view.locator(".gg-tensor-name")).to_have_text("result_norm")
        assert not notebook.errors
    finally:
        notebook.close()


@pytest.mark.parametrize(("number", "text"), [(1.2345, "1.2345"), (2**40 + 1, "1099511627777")])
def test_a_page_cuts_no_number_short(offline, number, text):
    view = offline(gg.run(ops.tensor(np.full((300, 300), number)))[0])
    heatmap = view.get_by_label("Heatmap")
    expect(heatmap).to_have_attribute("data-bin", "2×1")
    heatmap.hover()
    expect(view.locator(".gg-heatmap .gg-pointed b")).to_have_text(text)
    cell(view, 0, 1).click()
    expect(view.locator(".gg-readout")).to_have_text(f"[0, 1] = {text}")
