"""ggml's real Vulkan kernels, on Mesa's software driver, stay within the modelled noise."""

import numpy as np
import pytest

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


@pytest.mark.parametrize(
    ("nodes", "few", "more"),
    [
        (
            products,
            ["f16"],
            ["f32", "bf16", "q8_0", "q4_0", "q5_1", "q2_K", "q4_K", "q6_K", "iq4_xs"],
        ),
        (attentions, ["f16"], ["q8_0", "q4_0"]),
    ],
)
def test_healthy_kernels_pass(nodes, few, more, exhaustive, monkeypatch):
    for name, value in needs.software_vulkan().items():
        monkeypatch.setenv(name, value)
    graph = gg.Graph(*nodes(few + more * exhaustive))
    trace = gg.run(graph, backend="ggml", library=replays.library("b9222"), device="Vulkan0")
    report = gg.audit(trace, backend="native")
    assert report.ok, report
    assert "f16 sums" in report.notes[0]
