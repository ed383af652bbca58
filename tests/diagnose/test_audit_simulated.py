"""Other hardware's arithmetic, imitated in NumPy: it passes there, and only there."""

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from support.tampering import tampered


def half(x):
    return x.astype(np.float16).astype(np.float64)


def tf32(x):
    """Truncated to ten bits of mantissa."""
    return (x.astype(np.float32).view(np.uint32) & 0xFFFFE000).view(np.float32).astype(np.float64)


def q8(x):
    blocks = x.astype(np.float32).reshape(-1, 32)
    step = np.abs(blocks).max(axis=1, keepdims=True) / 127
    return (np.round(blocks / step) * half(step)).reshape(x.shape)


def f16_sums(w, x):
    total = 0
    for k in range(0, x.shape[1], 4):
        total = half(total + half(x[:, k : k + 4]) @ half(w[:, k : k + 4]).T)
    return total


def raw_sums(w, x):
    """Q4_0 as codes from 0 to 15, whose offset of 8 meets the sum of the unrounded values."""
    offsets = np.abs(w).reshape(len(w), -1, 32).max(axis=2)
    return q8(x) @ w.T + (q8(x) - x).reshape(len(x), -1, 32).sum(axis=2) @ offsets.T


PRODUCTS = [
    ("q4_0", "f16 operands", lambda w, x: half(x) @ half(w).T),
    ("f32", "f16 operands", lambda w, x: half(x) @ half(w).T),
    ("f32", "TF32 operands", lambda w, x: tf32(x) @ tf32(w).T),
    ("f16", "f16 sums", f16_sums),
    ("tq2_0", "q8_1 activations", lambda w, x: q8(x) @ w.T),
    ("q4_0", "q8_1 activations, unrounded block sums", raw_sums),
]


def product(type, imitation, backend, **options):
    random = np.random.default_rng(0)
    w = ops.tensor(random.standard_normal((1024, 1024)), type=type)
    x = ops.tensor(random.standard_normal((64, 1024)))
    node = ops.mul_mat(w, x, **options)
    node.backend = backend
    trace = gg.run(node)
    trace.metadata = {"ggnb.ggml_version": "1.0.0"}
    return tampered(trace[node], imitation(trace[w].numpy(), trace[x].numpy()))


@pytest.mark.parametrize(("type", "name", "imitation"), PRODUCTS)
def test_gpu_products(type, name, imitation):
    value = product(type, imitation, "CUDA0", prec=None if name == "f16 sums" else "f32")
    report = gg.audit(value)
    assert report.ok
    assert report.notes[0] == f"Matched: {name} (simulated) (1)."
    assert "have met no such hardware" in report.notes[1]
    assert gg.audit(tampered(value, value.numpy() * 1.003)).findings
    tile = value.numpy()
    tile[16:32, :16] = tile[:16, :16]
    assert "one region, [16:32, 0:16]" in gg.audit(tampered(value, tile)).findings[0].message


@pytest.mark.parametrize("backend", ["CPU", "BLAS", None])
@pytest.mark.parametrize(("type", "name", "imitation"), PRODUCTS[:4])
def test_they_are_no_loophole_on_the_cpu(type, name, imitation, backend):
    (finding,) = gg.audit(product(type, imitation, backend)).findings
    assert finding.kind == "low precision"
    assert name in finding.message


def test_f16_sums_are_a_fault_where_f32_was_asked_for():
    assert gg.audit(product("f16", f16_sums, "CUDA0", prec="f32")).findings


@pytest.mark.parametrize(("machine", "ok"), [("aarch64", True), ("x86_64", False)])
def test_old_arm_builds_sum_in_f16(machine, ok):
    value = product("f16", f16_sums, "CPU")
    value.trace.metadata = {"ggnb.ggml_version": "0.9.5", "ggnb.machine": machine}
    assert gg.audit(value).ok == ok


@pytest.mark.parametrize(
    ("backend", "version", "ok"),
    [("MTL0", "1.0.0", True), ("CPU", "0.12.0", True), ("CPU", "1.0.0", False)],
)
def test_attention_that_sums_in_f16(backend, version, ok):
    random = np.random.default_rng(0)
    q, k, v = (half(random.standard_normal((n, 64))) for n in (32, 40, 40))
    weights = np.exp(q @ k.T / 8 - (q @ k.T / 8).max(axis=1, keepdims=True))
    total = 0
    for cell in range(40):
        total = half(total + weights[:, cell, None] * v[cell])
    cache = (ops.tensor(x, type="f16") for x in (k, v))
    node = ops.flash_attn_ext(ops.tensor(q), *cache, scale=1 / 8)
    node.backend = backend
    trace = gg.run(node)
    trace.metadata = {"ggnb.ggml_version": version}
    result = (total / weights.sum(axis=1, keepdims=True)).reshape(node.shape)
    assert gg.audit(tampered(trace[node], result)).ok == ok
    assert gg.audit(tampered(trace[node], result * (1.01 if backend == "MTL0" else 1.001))).findings
