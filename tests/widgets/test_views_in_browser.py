"""Each panel, and the run as text, in real JupyterLab and in the offline page."""

import re

import gguf
import pytest

import ggnb as gg
from support import lab, models, needs, runs, viewed

expect = needs.module("playwright.sync_api").expect
pytestmark = pytest.mark.xdist_group("browser")


def tab(view, name):
    return view.get_by_role("tab", name=name, exact=True)


def opening(run):
    return f"gg.Recording({str(run.path)!r})"


def test_predictions_go_through_the_layers(notebook, smollm2):
    view = notebook.show("view = gg.show(trace); view")
    expect(view.locator(".gg-panel-bar [role=tab]")).to_have_text(
        ["Graph", "Predictions", "Attention", "Model"]
    )
    tab(view, "Predictions").click()
    best = view.locator(".gg-by-token .gg-candidate:first-child .gg-word")
    expect(best).to_have_text(["␣Paris"])
    view.locator(".gg-by-layer .gg-entry", has_text="layer 25").click()
    right = [row[0].text.replace(" ", "␣") for row in smollm2.predictions(1, layer=25)]
    expect(best).to_have_text(right)
    assert notebook.value("view.panel, view.layer") == ("predictions", 25)
    view.locator(".gg-tokens > span", has_text="France").click()
    expect(view.locator(".gg-caption", has_text="Through the layers")).to_contain_text("␣France")


def test_the_best_logit_is_labelled_with_its_own_token(notebook, smollm2):
    view = notebook.show("gg.show(trace, select='result_output')")
    view.get_by_label("Jump to the maximum").click()
    expect(view.locator(".gg-readout .gg-token")).to_have_text(["␣Paris", "␣is"])


def test_an_attention_node_leads_to_its_map(notebook, smollm2):
    node = smollm2.find(op="FLASH_ATTN_EXT")[11].index
    view = notebook.show(f"view = gg.show(trace, select={node}); view")
    view.get_by_label("Show attention of layer 11").click()
    expect(view.locator(".gg-pane")).to_contain_text("Recomputed")
    expect(view.locator(".gg-small-map")).to_have_count(9)
    view.get_by_label("Head 2").press("ArrowRight")
    expect(view.locator(".gg-pane")).to_contain_text("Layer 11, head 3 of 9")
    for axis in (".gg-query", ".gg-key"):
        labels = view.locator(f"{axis} .gg-word")
        expect(labels).to_have_text(["The", "␣capital", "␣of", "␣France", "␣is"])
    canvas = lab.settled(view).get_by_label("Attention map")
    size = canvas.bounding_box()
    canvas.hover(position={"x": 0.3 * size["width"], "y": 0.9 * size["height"]})
    status = view.locator(".gg-pane [role=status]")
    expect(status).to_contain_text(re.compile("␣is.*takes.*from.*␣capital"))
    shown = float(status.locator("b").inner_text().strip("<%"))
    assert shown == pytest.approx(100 * smollm2.attention(11).probabilities[3, 4, 1], abs=0.5)
    notebook.python("view.layer, view.head = 20, 8")
    expect(view.locator(".gg-pane")).to_contain_text("Layer 20, head 8 of 9")


def test_experts_show_where_two_runs_choose_differently(notebook):
    wrong, right = viewed.misrouted(), viewed.in_zoo("qwen3_moe")
    view = notebook.show(f"gg.show({opening(wrong)}, reference={opening(right)}, panel='experts')")
    expect(view.locator(".gg-pane")).to_contain_text("the same experts as the reference")
    view.locator(".gg-pick.gg-differs").first.click()
    expect(view.locator(".gg-pane")).to_contain_text("5 of 5 tokens routed otherwise")
    chosen = [str(n) for run in (wrong, right) for n in run[0].experts(1).experts[4]]
    expect(view.locator(".gg-entry").last.locator(".gg-expert b")).to_have_text(chosen)


def test_the_strip_opens_evaluations_and_marks_findings_and_partings(notebook):
    run, other = viewed.small(), viewed.small(prompt=runs.OTHER)
    view = notebook.show(f"view = gg.show(gg.compare({opening(run)}, {opening(other)})); view")
    tokens = view.locator(".gg-tokens > span")
    expect(view.locator(".gg-tokens")).to_contain_text(runs.LONG)
    expect(view.locator(".gg-parted")).to_have_attribute(
        "title", re.compile("␣in.*has ' on'", re.DOTALL)
    )
    expect(view.locator(".gg-flag")).to_have_attribute("title", re.compile("Finding 1"))
    tokens.nth(13).click()
    expect(view.get_by_label("Evaluation", exact=True)).to_have_value("2")
    expect(tokens.nth(13)).to_have_class("gg-open")
    view.locator(".gg-tokens").press("ArrowRight")
    expect(view.get_by_label("Evaluation", exact=True)).to_have_value("3")
    view.get_by_text("Where they part").click()
    expect(view.get_by_label("Evaluation", exact=True)).to_have_value("0")


def test_a_vocabulary_is_searched_and_stays_text(notebook, tmp_path):
    writer, markup = gguf.GGUFWriter(tmp_path / "vocab.gguf", "llama"), "<img src=x><b>bold"
    writer.add_token_list([f"word{n}" for n in range(50_000)] + [markup])
    writer.add_chat_template("{{ '<i>' }}\nsecond line")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    notebook.received = 0
    view = notebook.show(f"gg.load({str(tmp_path / 'vocab.gguf')!r})")
    view.get_by_label("Search the metadata").fill("ARCHITECT")
    expect(view.locator(".gg-pair code")).to_have_text(["llama"])
    tab(view, "Tokenizer").click()
    view.get_by_label("Search the vocabulary").fill("IMG")
    expect(view.locator(".gg-vocable code")).to_have_text([markup])
    tab(view, "Chat template").click()
    expect(view.locator(".gg-template")).to_contain_text("{{ '<i>' }}")
    assert view.locator("img, i").count() == 0
    assert notebook.received < 500_000  # the tokens alone would take more


def test_a_layers_weights_lead_to_their_tensors(notebook):
    view = notebook.show(f"gg.show(gg.load({str(models.smollm2_gguf('Q8_0'))!r}), panel='model')")
    view.locator("summary", has_text="layer 7").click()
    view.locator(".gg-pane").get_by_text("blk.7.attn_k.weight").click()
    expect(view.locator(".gg-tensor-name")).to_have_text("blk.7.attn_k.weight")


def test_the_offline_page_offers_what_it_holds(browser, tmp_path):
    run = viewed.small()
    gg.save(run, tmp_path / "page.html")
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.goto((tmp_path / "page.html").as_uri())
        expect(page.locator(".gg-panel-bar [role=tab]")).to_have_text(
            ["Graph", "Predictions", "Model"]
        )
        expect(page.locator(".gg-tokens")).to_contain_text(runs.LONG)
        tab(page, "Predictions").click()
        best = page.locator(".gg-by-token .gg-candidate").first
        expect(best).to_have_attribute("title", re.compile(f"id {run[0].predictions()[0][0].id},"))
        expect(page.locator(".gg-by-layer .gg-entry")).to_have_count(5)
        tab(page, "Model").click()
        tab(page, "Tokenizer").click()
        expect(page.locator(".gg-vocable", has_text="<|im_end|>")).to_be_visible()
