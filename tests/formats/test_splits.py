import io
import os
import re
import subprocess
from collections import Counter

import pytest
from formats.building import layered_trace, loaded
from formats.pastes import MANGLED, WRAPPED, reading
from PIL import Image

import ggnb as gg
from ggnb._render.backends import backend_colours
from ggnb._render.picture import picture
from ggnb.ops import _traits as traits
from support import models, needs

SPLITS, NODES = (needs.sample(f"splits-{level}.b9222.log").read_text() for level in (1, 2))
STAMP = r"\d\.\d\d\.\d{3}\.\d{3} "


def sources(value):
    return [source.name for source in value.src]


def test_level_2_gives_the_nodes_on_their_backends(tmp_path):
    trace = loaded(tmp_path, NODES)
    assert Counter(node.backend for node in trace.graph.nodes) == {"CPU": 58, "Vulkan0": 25}
    attention = trace["__fattn__-3"]
    assert (attention.op, attention.tensor.backend) == ("FLASH_ATTN_EXT", "Vulkan0")
    assert attention.params == {"node": 115, "size": "0K", "split": 1}
    assert [source.op for source in attention.src] == ["ROPE", "SET_ROWS", "SET_ROWS", "CPY"]
    assert sources(trace["l_out-2"]) == ["ffn_out-2", "ffn_inp-2"]  # through their copies
    assert sources(trace["attn_out-3"]) == ["blk.3.attn_output.weight", "__fattn__-3"]


def test_level_1_gives_a_node_for_each_split_and_a_graph_for_each_print(tmp_path):
    trace = loaded(tmp_path, SPLITS, evaluation=1)
    assert len(trace.about.recording) == 2
    assert [node.backend for node in trace.graph.nodes] == ["CPU", "Vulkan0"]
    assert sources(trace["split 1"])[::6] == ["split 0", "attn_inp_kq_mask (copy)"]


@pytest.mark.parametrize("way", [*MANGLED, *WRAPPED, "unstamped", "levels alone"])
@pytest.mark.parametrize("text", [SPLITS, NODES], ids=[1, 2])
def test_splits_as_people_paste_them(tmp_path, text, way):
    ways = {"unstamped": lambda text: re.sub(f"{STAMP}D ", "", text)} | MANGLED | WRAPPED
    ways["levels alone"] = lambda text: re.sub(STAMP, "", text)
    assert reading(loaded(tmp_path, ways[way](text))) == reading(loaded(tmp_path, text))


def test_cut_ends_are_told(tmp_path):
    trace = loaded(tmp_path, NODES[NODES.index("node # 90") + 20 : NODES.index("node #102") + 130])
    assert "start of this graph is cut off" in repr(trace)
    assert "the line of Kcur-3 is cut off" in repr(trace)
    assert [node.backend for node in trace.graph.nodes][2:4] == ["CPU", "Vulkan0"]
    assert len(loaded(tmp_path, NODES[NODES.index("node #117") :] + NODES).about.recording) == 2


def test_no_tool_takes_it_for_ok_or_finds_a_fault_in_it(tmp_path):
    trace = loaded(tmp_path, NODES)
    reports = [tool(trace) for tool in (gg.check, gg.audit, gg.diagnose)]
    reports += [gg.compare(trace, layered_trace()), gg.compare(trace, trace)]
    reports.append(gg.compare(trace, layered_trace()["result_output"].numpy()))
    assert {report.verdict for report in reports} == {"incomplete"}


def test_an_eval_callback_log_after_the_splits_is_what_opens(tmp_path):
    log = gg.to_log(layered_trace(1))
    assert gg.to_log(loaded(tmp_path, NODES + log)) == log


@pytest.mark.parametrize("text", [SPLITS, NODES], ids=[1, 2])
def test_it_is_coloured_by_backend(tmp_path, text):
    trace = loaded(tmp_path, text)
    colours, dot = backend_colours(trace.graph), gg.to_dot(trace)
    assert list(colours) == ["CPU", "Vulkan0"]
    for index, node in enumerate(trace.graph.nodes):
        assert re.search(rf'\tt{index} \[.*\|{node.backend}\|.*"{colours[node.backend]}"', dot)
    assert all(colour in gg.to_dot(trace, fold=True) for colour in colours.values())
    assert gg.show(trace).colour == "backend"
    drawn = Image.open(io.BytesIO(picture(trace, trace, None))).convert("RGB").getcolors()
    for colour in colours.values():
        rgb = bytes.fromhex(colour[1:])
        near = (
            n for n, seen in drawn if max(abs(a - b) for a, b in zip(rgb, seen, strict=True)) < 9
        )
        assert sum(near) > 1000


def test_names_stay_text(tmp_path):
    needs.program("dot")
    text = NODES.replace("Vulkan0", '<i>"V|{').replace("Vulka ", '<i>"V ')
    trace = loaded(tmp_path, text.replace("result_norm", "</script><b>"))
    for name, options in (("a.svg", {"layers": 3}), ("b.svg", {"fold": True}), ("c.html", {})):
        gg.save(trace, tmp_path / name, **options)
        saved = (tmp_path / name).read_text(encoding="utf-8")
        assert '<i>"V' not in saved
        assert "</script><b>" not in saved
    assert "&lt;i&gt;&quot;V|{" in (tmp_path / "b.svg").read_text(encoding="utf-8")


@pytest.mark.parametrize("release", ["b9222", "b6191"])
def test_a_real_print_has_the_recorded_graph(tmp_path, release, exhaustive):
    program = needs.llama_program("llama-simple", release)
    command = ["ggnb", "record", "--mode", "structure", "-o", tmp_path / "run.ggtrace", "--"]
    command += [program, "-m", models.small_llama(), "-n", "1", "-ngl", "2", "Hi there"]
    devices = needs.software_vulkan() if exhaustive else {"GGML_VK_VISIBLE_DEVICES": ""}
    environment = os.environ | devices | {"GGML_SCHED_DEBUG": "2"}
    done = subprocess.run(command, env=environment, capture_output=True, check=True)

    def key(node):  # Vulkan reorders its nodes after they are printed, and b6191 prints GLU
        return None if node.is_leaf else (node.name[:20], node.op.replace("SWIGLU", "GLU"))

    def edges(graph):
        nodes = (node for node in graph.nodes if node.op not in traits.VIEW)
        return Counter((key(n), n.backend, *map(behind, n.src[:2])) for n in nodes)

    def behind(source):
        """What a view or a copy is of. A cache counts as a leaf, however it was written."""
        while source.op in traits.VIEW or (source.src and "#" in source.name):
            source = source.src[0]
        if "#" in source.name:  # a recording's copies are leaves, named BACKEND#ORIGINAL#0
            source = originals.get(source.name.split("#")[1], source)
        return None if source.op in traits.SCATTER else key(source)

    real = gg.load(tmp_path / "run.ggtrace", evaluation=-1).graph
    originals = {node.name: node for node in real.nodes}
    assert edges(loaded(tmp_path, done.stderr, evaluation=-1).graph) == edges(real)


def test_inputs_that_were_left_out_still_count(tmp_path):
    trace = loaded(tmp_path, "## SPLIT #0: CPU # 0 inputs\n## SPLIT #1: RPC0[a:1] # 6 inputs\n")
    assert [node.backend for node in trace.graph.nodes] == ["CPU", "RPC0[a:1]"]
    assert "with 6 inputs to copy" in repr(trace)
