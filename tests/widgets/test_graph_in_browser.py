import re

import numpy as np
import pytest

from support import lab, needs, recordings
from support.lab import box, cell

expect = needs.module("playwright.sync_api").expect
pytestmark = pytest.mark.xdist_group("browser")


def opened(view):
    return view.locator(".gg-tensor-name")


def test_open_a_layer_of_smollm2_click_a_node_and_read_the_number(notebook, smollm2):
    view = notebook.show("trace")
    expect(view.locator(".gg-chip")).to_have_count(30)
    expect(view.locator(".gg-box")).to_have_count(13)
    view.get_by_label("Open layer 3", exact=True).click()
    parts = view.locator(".gg-part .gg-stack-head .gg-name")
    expect(parts).to_have_text(["norm", "attention", "norm", "feed-forward"])
    view.get_by_label("Open norm").first.click()
    node = box(view, "attn_norm-3")
    expect(node).to_contain_text("MULf32 576×5")
    node.click()
    value = smollm2["attn_norm-3"]
    expect(cell(view, 4, 575)).to_have_attribute("title", str(value[4, 575]))
    assert float(cell(view, 4, 575).inner_text()) == pytest.approx(value[4, 575], rel=1e-4)
    assert float(view.locator('[data-stat="max"]').get_attribute("title")) == value.stats.max
    expect(view.locator(".gg-grid .gg-token")).to_have_text(
        ["The", "␣capital", "␣of", "␣France", "␣is"]
    )
    view.get_by_label("Fold all").click()
    expect(node).to_have_count(0)


def test_a_folded_layer_names_its_worst_node_and_the_strip_jumps(notebook, smollm2):
    view = notebook.show("view = gg.show(trace); view")
    nodes = list(smollm2)[: len(smollm2.graph.nodes)]
    peaks = {v.index: max(-v.stats.min, v.stats.max) for v in nodes if v.op == "ADD"}
    worst = smollm2[max(peaks, key=peaks.get)]
    expect(view.locator(".gg-worst .gg-link")).to_have_text(worst.name)
    view.get_by_label("Open layer 0", exact=True).hover()
    expect(view.locator(".gg-worst .gg-link")).to_have_text(re.compile("-0$"))
    strip = view.locator(".gg-strip canvas")
    strip.click(position={"x": strip.bounding_box()["width"] / 2, "y": 20})
    expect(view.locator(".gg-box.gg-selected")).to_be_in_viewport()
    assert (
        abs(lab.eventually(lambda: notebook.value("view.selection and view.selection.index")) - 468)
        < 4
    )


def test_search_by_name_op_and_type(notebook, smollm2):
    view = notebook.show("trace")
    search = view.get_by_label("Search")
    for query, count in (("rope", 60), ("q8_0", 211), ("l_out-?", 10), ("kcur-7 rope", 1)):
        search.fill(query)
        expect(view.locator(".gg-total")).to_have_text(str(count))
    expect(view.locator(".gg-chip.gg-matched")).to_have_text("7")
    search.press("Enter")
    expect(view.locator(".gg-box.gg-selected")).to_contain_text(re.compile("Kcur-7.*ROPE"))


def test_search_by_number_common_word_and_function_opens_the_nodes_part(notebook, smollm2):
    view = notebook.show("view = gg.show(trace); view")
    search = view.get_by_label("Search")
    for query, count in (("matmul", 211), ("build_ffn", 120), ("node 22", 1)):
        search.fill(query)
        expect(view.locator(".gg-total")).to_have_text(str(count))
    node = next(
        v for v in smollm2 if v.op == "MUL_MAT" and v.src[0].name.startswith("blk.7.attn_o")
    )
    search.fill(f"#{node.index}")
    search.press("Enter")
    expect(view.locator(".gg-box.gg-selected")).to_be_in_viewport()
    expect(view.get_by_label("Fold attention")).to_have_count(1)
    expect(view.get_by_label("Open feed-forward")).to_have_count(1)
    expect(box(view, "positions").or_(box(view, "inp_pos"))).to_have_count(1)
    lab.eventually(lambda: notebook.value("view.selection and view.selection.index") == node.index)


def test_a_findings_mark_and_colour_rise_to_its_part(notebook):
    path = recordings.tiny("llama-moe").path
    view = notebook.show(
        f"graph = gg.load({str(path)!r}).graph\n"
        "bad = {'ffn_moe_logits-1': np.full(graph['ffn_moe_logits-1'].shape, np.nan)}\n"
        "gg.show(gg.check(gg.run(graph, patch=bad)), colour='nonfinite')"
    )
    view.get_by_label("Fold experts").dispatch_event("click")
    flagged = view.locator(".gg-part.gg-flagged")
    expect(flagged).to_contain_text(re.compile(r"experts.*worst"))
    expect(flagged).to_have_attribute("style", re.compile("--gg-tint"))


@pytest.mark.parametrize("width", [600, 1100])
def test_an_opened_layer_or_part_comes_on_screen(notebook, width):
    path = recordings.tiny("llama-moe").path
    view = notebook.show(
        f"ipywidgets.Box([gg.show(gg.load({str(path)!r}))], layout={{'width': '{width}px'}})"
    )
    pane = view.locator(".gg-graph").bounding_box()
    for group, first in (("layer 1", "norm"), ("experts", "ffn_moe_logits-1")):
        view.get_by_label(f"Open {group}", exact=True).dispatch_event("click")
        head = view.get_by_label(f"Fold {group}", exact=True)
        for element in (head, view.locator(".gg-name").get_by_text(first, exact=True).first):
            at = element.bounding_box()
            assert pane["x"] <= at["x"] <= pane["x"] + pane["width"] - at["width"]
        assert pane["y"] <= head.bounding_box()["y"] <= pane["y"] + pane["height"] / 2


def test_an_arrow_key_enters_a_folded_layer(notebook, smollm2):
    view = notebook.show("trace")
    view.get_by_label("Open layer 5", exact=True).press("ArrowDown")
    expect(opened(view)).to_have_text("norm-5")
    notebook.page.keyboard.press("ArrowUp")
    expect(opened(view)).to_have_text("l_out-4")
    expect(view.locator(".gg-box.gg-selected")).to_be_in_viewport()


def test_an_array_and_a_dict_of_arrays_open(notebook):
    view = notebook.show("gg.show(np.arange(6.0).reshape(2, 3))")
    expect(cell(view, 1, 2)).to_have_text("5")
    view = notebook.show("gg.show({'a': {'b': np.ones(2)}, 'c': np.full((2, 2), 7)})")
    expect(view.locator(".gg-box .gg-name")).to_have_text(["a.b", "c"])
    box(view, "c").click()
    expect(cell(view, 1, 1)).to_have_text("7")


def test_the_evaluation_selector_keeps_the_selection(notebook, smollm2):
    view = notebook.show("gg.show(rec, select='embd')")
    expect(view.get_by_label("Evaluation", exact=True)).to_have_value("1")
    view.get_by_label("Previous evaluation").click()
    expect(view.locator(".gg-evaluations")).to_contain_text("warm-up")
    expect(cell(view, 0, 0)).to_have_attribute(
        "title", str(smollm2.about.recording[0]["embd"].numpy().flat[0])
    )
    view.get_by_label("Colour by").select_option("backend")
    expect(box(view, "embd").locator(".gg-badge")).to_have_text("CPU")


def test_the_schedulers_splits_are_coloured_by_backend(notebook):
    def colours(boxes):
        return boxes.evaluate_all("all => all.map(it => it.style.getPropertyValue('--gg-tint'))")

    view = notebook.show(f"gg.show(gg.load({str(needs.sample('splits-2.b9222.log'))!r}))")
    (cpu,), (vulkan,) = (colours(box(view, name)) for name in ("embd", "result_output"))
    assert cpu
    assert vulkan not in ("", cpu)
    chips = view.locator(".gg-chip")
    assert colours(chips) == [cpu, cpu, cpu, vulkan]
    bands = chips.evaluate_all("all => all.map(it => getComputedStyle(it).backgroundImage)")
    assert [len(set(re.findall(r"rgb\(.*?\)", band))) for band in bands] == [0, 0, 2, 0]
    expect(chips.nth(2)).to_have_attribute("title", re.compile("\non CPU, Vulkan"))


def test_pan_and_zoom(notebook):
    view = notebook.show("small()")
    before = box(view, "b").bounding_box()
    view.get_by_label("Zoom out", exact=True).click()
    assert box(view, "b").bounding_box()["width"] == pytest.approx(before["width"] / 1.3, abs=1)
    view.get_by_label("Fit the graph").click()
    mouse = notebook.page.mouse
    mouse.move(before["x"] - 300, before["y"])
    mouse.down()
    mouse.move(before["x"] - 250, before["y"] + 20)
    mouse.up()
    assert box(view, "b").bounding_box()["x"] == pytest.approx(before["x"] + 50, abs=1)


def test_hiding_and_walking_with_the_keyboard(notebook):
    view = notebook.show("gg.run(small(), X)")
    box(view, "b").click()
    keys = notebook.page.keyboard
    for key, name in (("Up", "viewed"), ("Right", "w"), ("Down", "b"), ("Down", "n"), ("Up", "b")):
        keys.press(f"Arrow{key}")
        expect(opened(view)).to_have_text(name)
    for toggle, name in (("Views", "viewed"), ("Weights", "w")):
        view.get_by_role("button", name=toggle, exact=True).click()
        expect(box(view, name)).to_have_count(0)
    view.get_by_label("Graph", exact=True).press("ArrowUp")
    expect(opened(view)).to_have_text("a")
    keys.press("Escape")
    expect(opened(view)).to_be_hidden()
    keys.press("/")
    expect(view.get_by_label("Search")).to_be_focused()


def test_colouring_by_each_number(notebook):
    code = "other = gg.run(small(), {'x': X['x'] * 2})\n"
    view = notebook.show(
        code + "view = gg.show(gg.run(small(), X), reference=other, colour={'b': 7}); view"
    )
    expect(box(view, "b").locator(".gg-badge")).to_have_text("7")
    for name, node, text in (
        ("largest", "b", "12"),
        ("largest", "log", "NaN/Inf"),
        ("headroom", "b", "×5459"),
        ("nonfinite", "log", "1"),
        ("error", "b", "0.25"),
        ("time", "b", re.compile(r"\d [µm]?s$")),
    ):
        view.get_by_label("Colour by").select_option(name)
        expect(box(view, node).locator(".gg-badge")).to_have_text(text)
    notebook.python("view.colour = lambda value: len(value.name)")
    expect(box(view, "total").locator(".gg-badge")).to_have_text("5")


def test_the_node_tab(notebook):
    view = notebook.show(
        "x = ops.input('x', ne=(3, 2))\nops_ = ops.transpose(x)\ngg.show(ops_, select=0)"
    )
    facts = view.locator(".gg-facts")
    for text in ("nb12, 4, 24, 24  (not contiguous)", "View ofx", "ops_ = ops.transpose(x)"):
        expect(facts).to_contain_text(text)
    facts.get_by_role("button", name="x").first.click()
    expect(view.locator(".gg-why")).to_contain_text("No values")


def test_parameters_and_gradients_are_marked(notebook):
    view = notebook.show(
        "w = ops.tensor(np.ones(3), name='w', param=True)\ngg.backward(ops.sum(ops.sqr(w)))"
    )
    expect(box(view, "w").get_by_label("parameter")).to_be_visible()
    expect(box(view, "grad for w").get_by_label("gradient")).to_be_visible()


def test_a_reports_rows_select_their_node(notebook):
    view = notebook.show(
        "x = ops.tensor(np.array([-1.0, 100.0]))\n"
        "report = gg.check(gg.run(gg.Graph(ops.sqrt(x).named('root'), ops.exp(x).named('huge'))))\n"
        "report"
    )
    rows = view.locator(".gg-report tbody tr")
    first, second = notebook.value("[f.node for f in report.findings]")
    expect(opened(view)).to_have_text(first)
    expect(rows.nth(0)).to_have_attribute("aria-selected", "true")
    expect(rows.nth(1)).to_contain_text(notebook.value("report.findings[1].message"))
    rows.nth(1).click()
    expect(opened(view)).to_have_text(second)
    expect(view.locator(".gg-box.gg-flagged")).to_have_count(2)


def test_dot_dumps_logs_and_model_files_open(notebook, smollm2):
    view = notebook.show(f"%ggnb load {needs.sample('smollm2.dot')}")
    expect(view.locator(".gg-chip")).to_have_count(30)
    view = notebook.show(f"%ggnb show {needs.sample('smollm2-q8_0.b6191.log')} --select 0")
    expect(view.locator(".gg-why")).to_contain_text("Only corners are known")
    assert float(cell(view, 4, 575).inner_text()) == np.float64(smollm2["embd"][4, 575]).round(4)
    expect(view.get_by_label("Heatmap")).to_be_hidden()
    view = notebook.show("gg.load(trace.metadata['ggnb.model_paths'][0])")
    view.get_by_label("Open layer 29", exact=True).click()
    expect(box(view, "blk.29.ffn_up.weight")).to_contain_text("q8_0 576×1536")


def test_a_recorded_node_and_its_finding_show_what_built_it(notebook, smollm2):
    view = notebook.show(
        "report = gg.check(gg.run(trace.graph, patch={'ffn_up-3': np.full((5, 1536), np.nan)},"
        " backend='native')); report"
    )
    expect(view.locator(".gg-report tbody tr")).to_contain_text("Builtllm_graph_context::build_ffn")
    view = notebook.show("gg.show(trace, select='ffn_up-3')")
    view.get_by_role("tab", name="Node").click()
    address = smollm2.store.place(smollm2.graph["ffn_up-3"]).address
    for text in ("Built inllm_graph_context::build_ffn", "build_lora_mm", f"{address:#x} in CPU"):
        expect(view.locator(".gg-facts")).to_contain_text(text)


def test_a_name_stays_text(notebook):
    name = "<img src=x onerror=window.ran=1>"
    view = notebook.show(f"gg.check(gg.run(ops.log(ops.tensor(-np.ones(2))).named({name!r})))")
    view.get_by_label("Search").fill("img")
    expect(view.get_by_role("option").filter(has_text=name)).to_have_count(1)
    expect(opened(view)).to_have_text(name)
    expect(box(view, name)).to_have_count(1)
    expect(view.locator(".gg-report")).to_contain_text(name)
    expect(view.locator("img")).to_have_count(0)
    assert notebook.page.evaluate("window.ran") is None


def test_dark_theme_and_narrow_cell(notebook):
    view = notebook.show("gg.show(gg.run(small(), X), select='b')")
    expect(view).to_have_css("background-color", "rgb(255, 255, 255)")
    try:
        notebook.command("apputils:change-theme", theme="JupyterLab Dark")
        expect(view).to_have_css("background-color", "rgb(28, 31, 38)")
    finally:
        notebook.command("apputils:change-theme", theme="JupyterLab Light")
        expect(view).to_have_attribute("data-theme", "light")
        expect(notebook.page.locator("#jupyterlab-splash")).to_have_count(0)
    view = notebook.show(
        "ipywidgets.Box([gg.show(gg.run(small(), X), select='b')], layout={'width': '380px'})"
    )
    graph, tensor = (view.locator(part).bounding_box() for part in (".gg-graph", ".gg-inspector"))
    assert tensor["y"] > graph["y"] + graph["height"]
    assert view.evaluate("view => view.scrollWidth") <= 380
