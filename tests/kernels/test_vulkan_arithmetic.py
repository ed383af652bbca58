"""ggml's real Vulkan kernels, on Mesa's software driver, stay within the modelled noise."""

import numpy as np

import ggnb as gg
from ggnb import ops
from support import needs, oracle, replays

RANDOM = np.random.default_rng(0)


def products(types):
    for type in types:
        weights = RANDOM.standard_normal((64, 4096)) / 50
        w = oracle.quantised(weights, type) if type[0] in "qi" else ops.tensor(weights, type=type)
        for tokens, prec in ((1, None), (32, None), (32, "f32")):
            x = RANDOM.standard_normal((tokens, 4096)) * np.where(np.arange(4096) % 900 == 5, 30, 1)
            yield ops.mul_mat(w, ops.tensor(x), prec=prec)


def attentions(types):
    for type in types:
        k, v = (ops.tensor(RANDOM.standard_normal((1, 512, 128)) + at, type=type) for at in (0, 1))
        for tokens, prec in ((1, None), (8, "f32")):
            q = ops.tensor(RANDOM.standard_normal((2, tokens, 128)) * 2)
            yield ops.flash_attn_ext(q, k, v, scale=128**-0.5, prec=prec)


def test_healthy_kernels_pass(exhaustive, monkeypatch):
    """The driver takes many seconds to compile each attention kernel."""
    for name, value in needs.software_vulkan().items():
        monkeypatch.setenv(name, value)
    nodes = [*products(["f16", "q4_K"]), *attentions(["f16"])] if exhaustive else products(["f16"])
    graph = gg.Graph(*nodes)
    trace = gg.run(graph, backend="ggml", library=replays.library("b9222"), device="Vulkan0")
    report = gg.audit(trace, backend="native")
    assert report.ok, report
    assert "f16 sums" in report.notes[0]
