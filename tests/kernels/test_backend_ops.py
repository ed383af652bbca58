"""Recordings of the nodes in ggml's test-backend-ops that no model has."""

import pickle
import sys
from pathlib import Path

import numpy as np

import ggnb as gg
from ggnb._core import TYPES
from ggnb._core.value import strided_of
from ggnb._diagnose.audit.quantisers import SEARCHED
from support import backend_ops, ggml_process, needs, oracle
from support.tampering import tampered, with_elements

_PROGRAM = """
import pickle, runpy, sys
ggml = runpy.run_path(sys.argv[1])["Ggml"](sys.argv[2])
for steps in pickle.load(open(sys.argv[3], "rb")):
    ggml.run(steps, [])
"""
RANDOM = np.random.default_rng(0)


class Steps(list):
    """Calls of ggml's constructors; the last one's tensor is computed."""

    def __call__(self, function, *arguments):
        self.append((function, arguments))
        return {len(self) - 1}

    def leaf(self, values, type="f32"):
        values = np.asarray(values)
        made = self("new_tensor_4d", TYPES[type].id, *(*values.shape[::-1], 1, 1, 1)[:4])
        if TYPES[type].quantised:
            return self("load", made, oracle.quantised(values, type).data().tobytes())
        return self("load", made, values.astype(TYPES[type].dtype).tobytes())

    def normal(self, *shape):
        return self.leaf(RANDOM.standard_normal(shape))


def recorded(folder, graphs):
    """The last node of each graph, as ggml computed it."""
    needs.slow()
    (folder / "steps").write_bytes(pickle.dumps([list(steps) for steps in graphs]))
    files = Path(ggml_process.__file__), oracle.ggml().libraries, folder / "steps"
    command = [sys.executable, "-c", _PROGRAM, *map(str, files)]
    recording = gg.record(command, out=folder / "run.ggtrace")
    assert recording.returncode == 0, recording.stderr
    return [trace[-1] for trace in recording]


def rare_nodes():
    s = Steps()
    s("geglu", s.normal(7, 129))
    yield s
    s = Steps()
    s("get_rows_back", s.normal(4, 64), s.leaf([2, 0], "i32"), s.normal(5, 64))
    yield s
    s = Steps()
    last = [s("permute", s.normal(*x), *order) for x, order in _CHANNELS_LAST]
    s("conv_2d_dw_direct", *last, 1, 1, 0, 0, 1, 1)
    yield s
    s = Steps()
    s("opt_step_sgd", s(".set_param", s.normal(5, 10)), s.normal(5, 10), s.leaf([0.5, 0.1]))
    yield s
    s = Steps()
    moments = s.normal(5, 10), s.leaf(RANDOM.random((5, 10)))
    rates = s.leaf([0.5, 0.9, 0.99, 1e-8, 0.1, 2, 3])
    s("opt_step_adamw", s(".set_param", s.normal(5, 10)), s.normal(5, 10), *moments, rates)
    yield s


_CHANNELS_LAST = ((3, 3, 1, 9), (3, 2, 0, 1)), ((2, 8, 7, 9), (2, 0, 1, 3))


def test_ggmls_own_suite(tmp_path, backend, exhaustive):
    """Its rare nodes; with --exhaustive, also a sample of the suite itself."""
    for value in recorded(tmp_path, rare_nodes()):
        report = gg.audit(value, backend=backend)
        assert report.ok, report
        assert gg.audit(tampered(value, value.numpy() * 1.01), backend=backend).findings
    if exhaustive and backend != "jax":  # which would compile two thousand nodes
        recording = gg.record(backend_ops.command(13), out=tmp_path / "suite.ggtrace")
        assert recording.stdout.count("case ") > 1200
        report = gg.audit(recording, backend=backend)
        waits = sum(node.op == "SLEEP" for trace in recording for node in trace.graph.nodes)
        assert (len(report.findings), len(report.unchecked)) == (0, waits)


def distributions(shape):
    normal = RANDOM.standard_normal(shape)
    yield from (normal, normal / 1000, normal / 20 + 1, normal / 5 - 1, np.sign(normal))
    yield from (RANDOM.uniform(-1, 1, shape), RANDOM.random(shape), RANDOM.standard_t(3, shape))
    yield RANDOM.standard_cauchy(shape).clip(-1000, 1000)
    yield normal * (RANDOM.random(shape) < 0.1)
    yield normal * np.logspace(-2, 0, shape[1] // 32).repeat(32)
    yield normal[:, :1].repeat(shape[1], 1)


def writes(type, rows):
    s = Steps()
    s("cast", s.leaf(np.concatenate(list(distributions((rows, 512))))), TYPES[type].id)
    yield s
    s = Steps()
    cache = s.leaf(RANDOM.standard_normal((9, 512)), type)
    s("set_rows", cache, s.normal(3, 512), s.leaf([7, 2, 4], "i64"))
    yield s
    s = Steps()
    s("add", s.leaf(RANDOM.standard_normal((9, 512)), type), s.normal(9, 512))
    yield s


def test_writes_into_types_whose_quantiser_searches(tmp_path, exhaustive):
    types = SEARCHED if exhaustive else ("q4_K", "iq4_nl")
    graphs = [steps for type in types for steps in writes(type, 600 if exhaustive else 8)]
    for value in recorded(tmp_path, graphs):
        for backend in ("reference", "native"):
            assert gg.audit(value, backend=backend).notes[0] == "Matched: nearest codes (1)."
        scale = {"q2_K": 80, "q3_K": 108, "q6_K": 208}.get(value.type, 0)
        codes, scales, rows = (strided_of(value).elements().copy() for _ in range(3))
        codes[0, 0, 2, 1, 17 if value.type == "iq4_nl" else 50] ^= 0x22
        scales[0, 0, 2, :, scale : scale + 2].view(np.float16)[...] *= 1.1
        rows[0, 0, 2] = rows[0, 0, 4]
        for wrong in (codes, scales, rows):
            assert gg.audit(with_elements(value, wrong), backend="native").findings, value
