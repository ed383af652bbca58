import re

import pytest

from support import lab, needs
from support.lab import cell, enter

expect = needs.module("playwright.sync_api").expect
pytestmark = pytest.mark.xdist_group("browser")

PIXELS_OF = """(canvas, [r, g, b]) => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const same = (i) => data[i] === r && data[i + 1] === g && data[i + 2] === b;
    return data.filter((_, i) => i % 4 === 0 && same(i)).length;
}"""


def exact(view):
    return view.get_by_label("Edit the selected elements")


def test_from_the_whole_tensor_down_to_one_number(notebook):
    view = notebook.show(
        "a = np.random.default_rng(0).normal(size=(6000, 500)).astype('f')\n"
        "a[4321, 77], a[1234, 400] = np.nan, 99.5\nvalue_of(a)"
    )
    heatmap = view.get_by_label("Heatmap")
    expect(heatmap).to_have_attribute("data-rows", "0,6000")
    expect(view.locator(".gg-heatmap .gg-legend")).to_contain_text(
        re.compile(r"100.*NaN.*extremes")
    )
    assert heatmap.evaluate(PIXELS_OF, [0x10, 0x10, 0x14]) > 0  # the NaN
    assert heatmap.evaluate(PIXELS_OF, [0x9C, 0x2F, 0x0C]) > 0  # the outlier

    view.get_by_label("Jump to the maximum").click()
    expect(exact(view)).to_have_value("99.5")
    expect(heatmap).to_have_attribute("data-bin", "1×1")
    view.get_by_label("Jump to the first NaN").click()
    expect(view.get_by_label("Slice")).to_have_value("4321, 77")
    expect(cell(view, 4321, 77)).to_have_text("NaN")

    rows = heatmap.get_attribute("data-rows")
    heatmap.hover()
    notebook.page.mouse.wheel(0, 2200)
    expect(heatmap).not_to_have_attribute("data-rows", rows)
    assert int(heatmap.get_attribute("data-rows").split(",")[0]) > 4350
    heatmap.press("f")
    expect(heatmap).to_have_attribute("data-rows", "0,6000")
    heatmap.press("+")
    expect(heatmap).not_to_have_attribute("data-rows", "0,6000")


def test_ellipses_expand(notebook):
    view = notebook.show("value_of(np.arange(600).reshape(20, 30))")
    expect(view.locator(".gg-grid td")).to_have_count(36)
    view.get_by_label("Show more rows").click()
    view.get_by_label("Show more columns").click()
    expect(cell(view, 10, 10)).to_have_text("310")


def test_axes_sliders_slices_and_copying(notebook):
    view = notebook.show(
        "t = value_of(np.arange(120).reshape(4, 5, 6)).trace\nview = gg.show(t['t']); view"
    )
    view.get_by_label("ne2", exact=True).fill("3")
    expect(cell(view, 1, 2)).to_have_text("98")
    view.get_by_label("Rows", exact=True).select_option(label="ne2 · 4")
    view.get_by_label("ne1", exact=True).fill("4")
    expect(cell(view, 2, 5)).to_have_text("89")

    enter(view.get_by_label("Slice"), "1, 2:4, -1")
    expect(view.locator(".gg-grid .gg-chosen")).to_have_text(["47", "53"])
    view.get_by_label("Copy as Python").click()
    copied = lab.eventually(lambda: notebook.page.evaluate("navigator.clipboard.readText()"))
    assert copied.endswith("['t'][1, 2:4, 5]")
    assert notebook.value(f"{copied}.tolist()") == [47, 53]
    lab.eventually(lambda: notebook.value("view.slice == (1, slice(2, 4), 5)"))

    notebook.python("view.slice = 3, 0, 1")
    expect(exact(view)).to_have_value("91")
    enter(view.get_by_label("Slice"), "9")
    expect(view.get_by_role("alert")).to_contain_text(
        'The shape is (4, 5, 6), so "9" selects nothing'
    )


def test_clicking_and_arrow_keys_on_the_heatmap(notebook):
    view = notebook.show("value_of(np.arange(12).reshape(3, 4))")
    heatmap = view.get_by_label("Heatmap")
    expect(heatmap).to_have_attribute("data-bin", "1×1")
    heatmap.click(position={"x": 140, "y": 55})
    expect(exact(view)).to_have_value("5")
    heatmap.press("ArrowDown")
    expect(exact(view)).to_have_value("9")


def test_histogram(notebook):
    view = notebook.show("value_of(np.array([0, 0, 0, 1, np.inf]))")
    view.get_by_role("tab", name="Histogram").click()
    bars = view.locator(".gg-bars > div")
    expect(bars.first).to_have_attribute("data-count", "3")
    expect(bars.last).to_have_attribute("data-count", "1")


def test_difference_from_a_reference(notebook):
    view = notebook.show(
        "b = np.ones((40, 50)); b[31, 17] = 1.25\ngg.show(value_of(np.ones((40, 50))), reference=b)"
    )
    view.get_by_label("Jump to the worst difference").click()
    expect(view.locator(".gg-readout")).to_contain_text(re.compile(r"\[31, 17\].*ref 1.25Δ -0.25"))
    for mode, text in (("difference", "-0.25"), ("reference", "1.25"), ("value", "1")):
        view.get_by_label("Show", exact=True).select_option(mode)
        expect(cell(view, 31, 17)).to_have_text(text)


def test_a_quantised_block(notebook):
    view = notebook.show("value_of(np.r_[np.zeros(32), 63.5, -2, np.zeros(30)], type='q8_0')")
    view.get_by_role("tab", name="Block").click()
    view.get_by_label("Next block").click()
    expect(view.locator(".gg-scale")).to_have_text("scale0.5")
    expect(view.locator(".gg-codes > div").nth(1).locator("*")).to_have_text(["-4", "-2"])


def test_a_file_that_was_cut_short_is_an_error_on_screen(notebook):
    notebook.python("gg.save(value_of(np.ones((300, 300))), 'cut.safetensors')")
    view = notebook.show("gg.show(gg.load('cut.safetensors'), colour='op')")
    notebook.python("open('cut.safetensors', 'w').close()")
    lab.box(view, "t").click()
    expect(view.locator(".gg-panel").get_by_role("alert")).to_contain_text("cut.safetensors")
    assert notebook.value("1 + 1") == 2
