"""The function, file and line that built each tensor."""

import pickle
import shutil
from collections import Counter
from pathlib import Path

import pytest

import ggnb as gg
from ggnb import ops
from ggnb._analysis.weights import is_weight
from ggnb._capture import symbolizer
from ggnb._core.tensor import Origin
from ggnb._formats.ggtrace.origins import plain_name
from support import needs, programs, recordings

SOURCE = Path(__file__).with_name("builders.c")


def line_of(name):
    lines = SOURCE.read_text().splitlines()
    return next(n for n, text in enumerate(lines, 1) if text.endswith(f"// {name}"))


def built(tmp_path, *flags, suffix=".c", release="b9222"):
    source = Path(shutil.copy(SOURCE, tmp_path / f"model{suffix}"))
    return programs.compiled(source, tmp_path / "model", *flags, release=release)


def origins(recording):
    return {v.name: v.tensor.origin for trace in recording for v in trace}


@pytest.mark.parametrize(
    ("suffix", "flags", "release", "program"),
    [
        (".c", ["-O0", "-no-pie"], "b6191", "addr2line"),
        (".c", ["-O2"], "1.0", "addr2line"),
        (".cpp", ["-O0"], "b9222", "addr2line"),
        (".cpp", ["-O2"], "b9222", None),
    ],
)
def test_debug_information_gives_lines(tmp_path, monkeypatch, suffix, flags, release, program):
    if program:
        monkeypatch.setattr(symbolizer, "_PROGRAMS", {program: symbolizer._PROGRAMS[program]})
    command = built(tmp_path, "-g", *flags, suffix=suffix, release=release)
    live = gg.record(command, out=tmp_path / "run.ggtrace")
    gg.save(live[0], tmp_path / "saved.ggtrace")
    Path(command).unlink()
    functions = {"x": "main", "gated": "build_ffn"}
    for run in (live, gg.Recording(live.path), [gg.load(tmp_path / "saved.ggtrace")]):
        for name, origin in origins(run).items():
            assert origin == (str(tmp_path / f"model{suffix}"), line_of(name))
            assert origin.function.removeprefix("model::") == functions.get(name, "build_attn")
            assert origin.callers[-1] == "main"
    assert len(origins(live)) == 5


def test_a_crash_has_its_line(tmp_path):
    command, env = [built(tmp_path, "-g"), "crash"], {"GGML_NO_BACKTRACE": "1"}
    gg.record(command, out=tmp_path / "run.ggtrace", env=env)
    (finding,) = gg.check(tmp_path / "run.ggtrace").findings
    assert finding.source == f"build_ffn, {tmp_path / 'model.c'}:{line_of('gated')}"


def test_symbols_give_functions_and_a_stripped_program_gives_nothing(tmp_path):
    found = origins(gg.record(built(tmp_path), out=tmp_path / "run.ggtrace"))
    assert found["scores"] == Origin("", 0, "build_attn") != found["gated"]
    # `main` keeps its symbol, which is the nearest to the others.
    stripped = built(tmp_path, "-s", "-rdynamic")
    found = origins(gg.record(stripped, out=tmp_path / "run.ggtrace"))
    assert found.pop("x").function == "main"
    assert set(found.values()) == {None}


def test_smollm2_knows_its_builders():
    trace = recordings.smollm2().first()
    functions = Counter(node.origin.function for node in trace.graph.nodes if node.origin)
    assert functions.total() > 0.9 * len(trace.graph.nodes)
    for name, function in [("norm-3", "build_norm"), ("ffn_up-3", "build_ffn")]:
        assert trace.find(name)[0].tensor.origin.function == f"llm_graph_context::{function}"
    assert "build_attn" in trace.find(op="FLASH_ATTN_EXT")[0].tensor.origin.function
    assert not any(is_weight(leaf) for leaf in trace.graph.leaves if "cache" in leaf.name)
    library = Path(needs.llama_program("llama-completion")).parents[1] / "lib"
    assert Path(trace.metadata["ggnb.library"]) == library.resolve()
    assert trace.metadata["ggnb.devices"]["CPU"]["type"] == "cpu"


def test_the_program_s_own_preload_and_switches_are_kept(tmp_path):
    env = {"LD_PRELOAD": "libm.so.6", "GGML_SWITCH": "a=b", "SECRET": "1"}
    live = gg.record(built(tmp_path), out=tmp_path / "run.ggtrace", env=env, cwd=tmp_path)
    assert live[0].metadata["ggnb.preload"] == "libm.so.6"
    assert live[0].metadata["ggnb.ggml_env"]["GGML_SWITCH"] == "a=b"
    assert b"SECRET" not in live.path.read_bytes()
    assert (live.about.cwd, env.items() <= live.about.env.items()) == (str(tmp_path), True)


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("llm_graph_context::build_ffn(ggml_tensor*, int) const", "llm_graph_context::build_ffn"),
        ("llama::graph<false>::graph(llama_model const&)", "llama::graph"),
        ("ggml_tensor* (anonymous namespace)::norm<std::pair<int, int> >(int)", "norm"),
        ("build(int)::{lambda(int)#1}::operator()(int) const [clone .isra.0]", "build"),
        ("Linear::operator()(ggml_tensor*)", "Linear::operator()"),
        ("build_rope.constprop.0", "build_rope"),
        ("name[abi:cxx11](int)", "name"),
        ("operator()", ""),
    ],
)
def test_a_function_is_named_without_its_trimmings(symbol, name):
    assert plain_name(symbol) == name


def test_the_dsl_gives_python_s_function():
    (origin,) = [ops.input("x", ne=(2,)).origin for _ in range(1)]
    assert origin.function == "test_the_dsl_gives_python_s_function"
    assert pickle.loads(pickle.dumps(origin)) == origin == (__file__, origin.line)
