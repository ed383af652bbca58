"""Each op runs on real ggml, and its C++ compiles and passes. Without --exhaustive, a few do."""

import re
import subprocess

import pytest

import ggnb as gg
from ggnb._backends.changes import unchanged
from ggnb._capture.ggml import Build
from ggnb._capture.ggml.replay import replayed
from ggnb._diagnose.reduce.cpp.helpers import INCLUDES
from ggnb.ops._suite import suite_case
from support import needs, programs, replays, zoo
from support.draw import Draw
from support.op_table import CASES

FEW = (
    "rope-mrope",
    "set_rows-q8_0",
    "largest-top_k",
    "flash_attn_ext-f16",
    "mul_mat-q4_K",
    "opt_step-adamw",
)


class Plain(Draw):
    """Many of ggml's kernels refuse or misread strided operands."""

    def operand(self, ne, type, fill):
        return self.leaf(fill([*ne, 1, 1, 1][:4][::-1]), type)

    def length(self, most=4):
        return super().length(min(most, 9))


def graphs(release, exhaustive):
    for name in CASES if exhaustive else FEW:
        for seed in range(2 if exhaustive else 1) if CASES[name].release == release else ():
            made = CASES[name].build(Plain([seed, *name.encode()]))
            yield f"{name}-{seed}", gg.Graph(made[0] if isinstance(made, tuple) else made)


@pytest.mark.parametrize("release", ["1.0", "b9222"])
def test_each_op_runs_and_its_program_passes(release, exhaustive, tmp_path):
    sources = {}
    with Build(replays.library(release), recorded=True) as build:
        for name, graph in graphs(release, exhaustive):
            trace = replayed(build, unchanged(graph))
            report = gg.audit(trace)
            if all(node.alias for node in graph.nodes):
                continue
            assert not report.findings, (name, report)
            if report.unchecked:  # as a product of f32 weights and bf16 activations may be
                assert all("not support" in entry.reason for entry in report.unchecked), name
                continue
            try:
                gg.save(trace, tmp_path / "bug.cpp")
                sources[name] = (tmp_path / "bug.cpp").read_text()
            except gg.Error as error:
                assert "Reduce it first" in str(error), name  # noqa: PT017
    if not sources:
        return
    mains = ", ".join(f"case{number}::main" for number in range(len(sources)))
    parts = [f"namespace case{n} {{\n{text}}}" for n, text in enumerate(sources.values())]
    parts.append(f"int (*mains[])(int, char **) = {{{mains}}};")
    parts.append("int main(int, char ** argv) { return mains[atoi(argv[1])](1, argv); }")
    (tmp_path / "all.cpp").write_text("\n".join([INCLUDES, *parts]))
    flags = ("-std=c++17", "-Wall", "-Wextra", "-Werror", "-Wno-deprecated-declarations", "-lggml")
    program = programs.compiled(tmp_path / "all.cpp", tmp_path / "all", *flags, release=release)
    assert [name for n, name in enumerate(sources) if replays.status(program, {}, str(n))] == []


def test_each_case_of_test_backend_ops_has_its_constructor(exhaustive, tmp_path):
    if not exhaustive:
        nodes = (node for _, graph in graphs("1.0", False) for node in graph.nodes)
        assert any(re.fullmatch(r"test_rope\(.*\)", suite_case(node) or "") for node in nodes)
        return
    nodes = (node for _, graph in graphs("1.0", True) for node in graph.nodes)
    cases = "".join(f"new {case};\n" for case in {*map(suite_case, nodes)} - {None})
    source = zoo.llama_source()
    text = f'#include "{source}/tests/test-backend-ops.cpp"\nvoid cases() {{\n{cases}}}\n'
    (tmp_path / "cases.cpp").write_text(text)
    includes = (f"-I{source}/ggml/{folder}" for folder in ("include", "src"))
    command = [needs.program("g++"), "-std=c++17", "-fsyntax-only", *includes, "cases.cpp"]
    subprocess.run(command, cwd=tmp_path, check=True)
