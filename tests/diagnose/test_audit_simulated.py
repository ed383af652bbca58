"""Other hardware's arithmetic, imitated in NumPy: it passes there, and hides no fault."""

import itertools

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._core.value import strided_of
from ggnb._diagnose.audit.arithmetic import Setting, legitimate
from ggnb._diagnose.audit.judge import fit
from ggnb._diagnose.audit.unmodelled import unmodelled
from ggnb._diagnose.isolate import dense, isolate
from ggnb._diagnose.pieces import pieces
from support import gpu_kernels as gpu, oracle
from support.gpu_kernels import bf16, but, half, matrix, tf32
from support.tampering import tampered

NEW, OLD = "1.0.0", "0.12.0"
HARD = ("outliers", "one sign", "equal tokens", "on ties", "probabilities")
RAW, ONE_BY_ONE = {"raw_sums": True}, but(gpu.f16_sums, step=1)

# Backend, weights, tokens, hint, the kernel, and the arithmetic that it should match.
PRODUCTS = [
    ("CUDA0", "q8_0", 1, None, gpu.mmvq, "q8_"),
    ("CUDA0", "q4_1", 1, None, gpu.mmvq, "q8_1 activations"),
    ("CUDA0", "q6_K", 4, None, gpu.mmvq, "q8_1 activations"),
    ("CUDA0", "q4_0", 1, None, but(gpu.mmvq, **RAW), "unrounded block sums"),
    ("CUDA0", "q8_0", 64, None, gpu.mmq, "q8_1 activations"),
    ("ROCm0", "q4_K", 64, None, gpu.mmq, "q8_1 activations"),
    ("CUDA1", "q4_K", 64, None, but(gpu.mmq, **RAW), "unrounded block sums"),
    ("CUDA0", "f16", 1, None, gpu.mmvf, "f16 sums"),
    ("CUDA0", "f16", 64, None, gpu.f16_sums, "f16 sums"),
    ("MUSA0", "q6_K", 64, None, ONE_BY_ONE, "f16 sums"),
    ("CUDA0", "f16", 64, "bf16", but(gpu.tensor_cores, short=bf16), "bf16 operands"),
    ("CUDA0", "f16", 16, "f32", but(gpu.tensor_cores, short=half), "f16 "),
    ("CUDA0", "f32", 64, None, but(gpu.tensor_cores, short=tf32), "TF32 operands"),
    ("SYCL0", "q4_0", 64, None, but(gpu.tensor_cores, short=half), "f16 operands"),
    ("MTL0", "f32", 64, None, gpu.metal, "f16 operands"),
    ("Metal", "q4_K", 64, None, gpu.metal, "f16 operands"),
    ("Vulkan0", "q4_0", 1, None, gpu.mmvq, "q8_1 activations"),
    ("Vulkan0", "f16", 64, None, ONE_BY_ONE, "f16 sums"),
    ("Vulkan0", "q4_K", 64, None, gpu.f16_sums_in_parts, "f16 sums"),
    ("OpenCL", "q4_0", 64, "f32", ONE_BY_ONE, "f16 sums"),
]
ATTENTIONS = [
    ("CUDA0", "f16", 16, "f32", gpu.cuda_mma_attention),
    ("CUDA0", "q8_0", 16, "f32", gpu.cuda_mma_attention),
    ("ROCm0", "f16", 16, "f32", gpu.cuda_tile_attention),
    ("ROCm0", "f16", 1, "f32", gpu.cuda_vector_attention),
    ("ROCm0", "q4_0", 1, "f32", gpu.cuda_vector_attention),
    ("MTL0", "f16", 16, "f32", gpu.metal_attention),
    ("MTL0", "q8_0", 1, "f32", gpu.metal_attention),
    ("Vulkan0", "f16", 16, "f32", gpu.vulkan_attention),
    ("Vulkan0", "f16", 1, None, but(gpu.vulkan_attention, f16_scores=True)),
]


def activations(kind, random, shape):
    x = random.standard_normal(shape)
    if kind == "outliers":
        x[:, 3:-1:211] = 40 + 10 * x[:, 3:-1:211]
    elif kind == "one sign":
        x = np.abs(x)
    elif kind == "equal tokens":
        x[:] = x[0]
    elif kind == "on ties":
        x = np.round(x * 4) / 400
    elif kind == "probabilities":
        x = np.exp(2 * x) / np.exp(2 * x).sum(-1, keepdims=True)
    x[:, -1] = np.copysign(np.median(np.abs(x)) * 1.5, x[:, -1])  # a last term of the usual size
    return x.astype(np.float32)


class Product:
    def __init__(self, type, tokens, length=1024, kind="normal", rows=128, seed=0, **hints):
        random = np.random.default_rng(seed)
        weights = 0.02 * (random.standard_normal((rows, length)) + (kind == "probabilities"))
        by_ggml = type.endswith("_K") or type == "nvfp4"
        w = oracle.quantised(weights, type) if by_ggml else ops.tensor(weights, type=type)
        self.x = activations(kind, random, (tokens, length))
        node = ops.mul_mat(w, ops.tensor(self.x), **hints)
        trace = gg.run(node)
        self.value, self.w = trace[node], strided_of(trace[w])

    def last_term(self):
        return np.outer(self.x[:, -1], matrix(self.w)[:, -1])


class Attention:
    def __init__(self, type, tokens, cells=512, kind="normal", prec="f32", width=128, seed=0):
        random = np.random.default_rng(seed)
        self.q = random.standard_normal((2, tokens, width)).astype(np.float32)
        k, v = random.standard_normal((2, cells, width))
        if kind == "sharp":  # keys with a large common part, and a first cell that is a sink
            k, self.q[..., 4] = 2 * k + 24 * (np.arange(width) < 4), 4
            k[0, 4], v[0] = 2 * width**0.5, v[0] / 20
        elif kind == "one sign":
            v += 2
        self.mask = np.where(np.tri(tokens, cells, cells - tokens), 0, -np.inf)
        cache, self.scale = [ops.tensor(x, type=type) for x in (k, v)], width**-0.5
        mask = ops.tensor(self.mask, type="f16")
        node = ops.flash_attn_ext(ops.tensor(self.q), *cache, mask, scale=self.scale, prec=prec)
        trace = gg.run(node)
        self.value, self.cache = trace[node], [strided_of(trace[x]) for x in cache]

    def by(self, kernel, factor=1.0):
        heads = [
            kernel(q.astype(float), *self.cache, self.mask, self.scale * factor) for q in self.q
        ]
        return np.stack(heads, axis=1)


def audited(value, result, backend, version=NEW, machine="x86_64"):
    value.tensor.backend = backend
    value.trace.metadata = {"ggnb.ggml_version": version, "ggnb.machine": machine}
    return gg.audit(tampered(value, np.reshape(result, value.shape)))


def verdict(value, result, backend, version=NEW, arm=False):
    """As audit judges, without its search for a cause: the arithmetic, "unchecked" or None."""
    node = isolate(value.trace, value.tensor)
    stored = dense(np.reshape(result, value.ne[::-1]).astype(np.float32))
    setting = Setting(backend, backend not in ("CPU", "BLAS"), version == OLD, arm)
    with np.errstate(all="ignore"):
        for arithmetic in legitimate(node, setting):
            if fit(pieces(node, stored), arithmetic, "reference", whole=False).ok:
                return arithmetic.name
        return unmodelled(node, stored, setting, "reference") and "unchecked"


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "type", "tokens", "prec", "kernel", "name"), PRODUCTS)
def test_a_product_passes_but_not_without_its_last_term(
    backend, type, tokens, prec, kernel, name, exhaustive
):
    for length in (768, 4096, 14336) if exhaustive else (4096,):
        case = Product(type, tokens, length, rows=512 if tokens == 1 else 64, prec=prec)
        healthy = kernel(case.w, case.x)
        assert name in verdict(case.value, healthy, backend)
        stored = half if np.array_equal(half(healthy), healthy) else np.asarray
        for wrong in (healthy - case.last_term(), healthy * 1.01):
            assert verdict(case.value, stored(wrong), backend) in _caught(backend)


def _caught(backend):
    return (None, "unchecked") if backend in ("SYCL0", "OpenCL") else (None,)


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "type", "tokens", "prec", "kernel", "name"), PRODUCTS)
def test_products_pass_on_hard_data(backend, type, tokens, prec, kernel, name, exhaustive):
    for kind in HARD if exhaustive else HARD[len(type + name) % 2 :: 2]:
        for seed, length in enumerate((256, 512, 2048, 4096) * 2 if exhaustive else (512,)):
            case = Product(type, min(tokens, 24), length, kind, 64, seed, prec=prec)
            found = verdict(case.value, kernel(case.w, case.x), backend)
            assert found not in (None, "unchecked"), (kind, length)


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "type", "tokens", "prec", "kernel"), ATTENTIONS)
def test_attention_passes_but_not_with_an_error_of_3_percent(
    backend, type, tokens, prec, kernel, exhaustive
):
    kinds = ("sharp", "normal", "one sign") if exhaustive else ("sharp",)
    for kind, cells in itertools.product(kinds, (32, 256, 512) if exhaustive else (512,)):
        if (kind, cells, prec) == ("sharp", 256, None):
            continue  # the next test has it
        case = Attention(type, tokens, cells, kind, prec)
        healthy = case.by(kernel)
        assert verdict(case.value, healthy, backend) not in (None, "unchecked")
        noise = np.random.default_rng(1).standard_normal(healthy.shape)
        wrong = {"more": healthy * 1.03, "less": healthy * 0.97}
        if prec == "f32":  # scores that are summed in f16 err by nearly as much
            wrong["one head"] = healthy * [[0.97], [1]]
            wrong["noise"] = healthy * (1 + 0.03 * noise)
        if kind != "one sign":  # whose result hardly depends on the scores
            wrong["scale"] = case.by(kernel, 1.03)
        passed = [name for name, x in wrong.items() if verdict(case.value, x, backend)]
        assert not passed, (kind, cells)


def test_a_factor_that_a_sinks_score_in_f16_may_explain_is_unchecked():
    case = Attention("f16", 1, 256, "sharp", prec=None)
    healthy = case.by(but(gpu.vulkan_attention, f16_scores=True))  # both heads are 0.8% too large
    report = audited(case.value, healthy, "Vulkan0")
    assert (report.verdict, len(report.findings)) == ("incomplete", 0)
    assert "scores in f16" in str(report)
    for wrong in (healthy * 1.03, healthy * 0.95):
        assert verdict(case.value, wrong, "Vulkan0") is None
    assert verdict(case.value, healthy * 0.97, "Vulkan0") in (None, "unchecked")
    hinted = Attention("f16", 1, 256, "sharp", prec="f32")
    assert verdict(hinted.value, hinted.value.numpy() * 1.008, "Vulkan0") is None


@pytest.mark.parametrize("backend", ["CUDA0", "MTL0", "Vulkan0", "RPC0[host:1]", "HTP0"])
@pytest.mark.parametrize("type", ["f16", "q8_0"])
def test_the_cpus_arithmetic_passes_on_every_backend(backend, type):
    case = Product(type, 16, 576)
    report = audited(case.value, case.value.numpy(), backend)
    assert report.ok
    assert "simulated" not in report.notes[0]
    assert audited(case.value, case.value.numpy() - case.last_term(), backend).findings


def test_a_simulated_arithmetic_says_so():
    case = Product("f16", 16)
    report = audited(case.value, gpu.f16_sums(case.w, case.x), "CUDA0")
    assert report.notes[0] == "Matched: f16 sums (simulated) (1)."
    assert "have met no such hardware" in report.notes[1]


@pytest.mark.parametrize(
    ("backend", "type", "tokens", "prec", "kernel"),
    [
        ("CUDA0", "f16", 16, "f32", gpu.f16_sums),
        ("CUDA0", "f32", 16, None, gpu.f16_sums),
        ("CUDA0", "f16", 1, None, ONE_BY_ONE),
        ("CUDA0", "q8_0", 1, None, gpu.f16_sums),
        ("CUDA0", "f16", 16, None, but(gpu.tensor_cores, short=bf16)),
        ("MTL0", "f16", 16, None, gpu.f16_sums),
        ("MTL0", "q6_K", 16, None, gpu.mmq),
        ("MTL0", "f32", 1, None, gpu.metal),
        ("Vulkan0", "f16", 1, None, gpu.f16_sums),
        ("Vulkan0", "f16", 16, "bf16", gpu.f16_sums),
        ("CPU", "f16", 16, None, gpu.f16_sums),
        ("BLAS", "f32", 16, None, but(gpu.tensor_cores, short=tf32)),
    ],
)
def test_an_arithmetic_is_a_fault_where_no_kernel_has_it(backend, type, tokens, prec, kernel):
    case = Product(type, tokens, prec=prec)
    assert verdict(case.value, kernel(case.w, case.x), backend) is None


def test_cublas_f16_sums_excuse_only_results_that_f16_can_hold():
    case = Product("f16", 16, 4096)
    wrong = case.value.numpy()
    wrong[3, 5] *= 1.01
    assert verdict(case.value, wrong, "CUDA0") is None


def lanes(w, x, count):
    terms = (half(x)[:, None] * matrix(w)).reshape(len(x), -1, x.shape[1] // count, count)
    total = 0
    for step in np.moveaxis(terms, 2, 0):
        total = half(total + step)
    while total.shape[-1] > 1:
        total = half(sum(np.split(total, 2, -1)))
    return total[..., 0]


def test_old_arm_builds_sum_in_f16():
    case = Product("f16", 16)
    result = lanes(case.w, case.x, 8)
    assert verdict(case.value, result, "CPU", OLD, arm=True) == "f16 sums"
    assert verdict(case.value, result, "CPU", OLD) is None


@pytest.mark.parametrize(
    ("backend", "version", "ok"),
    [("CPU", OLD, True), ("CUDA0", NEW, True), ("CPU", NEW, False), ("MTL0", NEW, False)],
)
def test_attention_that_sums_in_f16(backend, version, ok):
    def kernel(q, k, v, mask, scale):
        powers = np.exp(half(q) @ matrix(k).T * scale + mask)
        total = 0
        for cell, value in enumerate(matrix(v)):
            total = half(total + powers[:, cell, None] * value)
        return total / powers.sum(1, keepdims=True)

    case = Attention("f16", 8, 600, width=64)
    assert bool(verdict(case.value, case.by(kernel), backend, version)) == ok
    for factor in (0.99, 1.01):
        assert verdict(case.value, case.by(kernel) * factor, backend, version) is None


def fp4(w, x):
    blocks = x.reshape(-1, 32)
    scales = 2 ** (np.round(np.log2(np.abs(blocks).max(1, keepdims=True))) - 2)
    grid = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = grid[np.abs(np.abs(blocks / scales)[..., None] - grid).argmin(-1)]
    return (np.sign(blocks) * codes * scales).reshape(x.shape) @ matrix(w).T


def fp8(w, x):
    scale = np.abs(x).max() / 448
    rounded = gg.run(ops.cast(ops.tensor(x / scale), "f8_e4m3"))[-1].numpy()
    return rounded.astype(float) * scale @ matrix(w).T


def by_rows(w, x):
    def rounded(values):
        step = np.abs(values).max(1, keepdims=True) / 127
        return np.round(values / step) * step

    return rounded(x) @ rounded(matrix(w)).T


@pytest.mark.parametrize(
    ("backend", "type", "kernel", "where", "reason"),
    [
        ("CUDA0", "mxfp4", fp4, {}, "FP4 activations"),
        ("CUDA0", "f8_e4m3", fp8, {}, "FP8 activations"),
        ("CPU", "q8_0", by_rows, {"machine": "aarch64"}, "KleidiAI"),
        ("CPU", "f16", but(gpu.tensor_cores, short=bf16), {"machine": "arm64"}, "KleidiAI"),
        ("CPU", "f16", but(lanes, count=128), {"version": OLD}, "AVX512-FP16"),
        ("RPC0[host:1]", "f16", gpu.f16_sums, {}, "a GPU behind RPC"),
        ("HTP0", "q8_0", by_rows, {}, "HTP0's arithmetic"),
    ],
)
def test_an_arithmetic_that_is_not_modelled_is_unchecked(backend, type, kernel, where, reason):
    case = Product(type, 16)
    healthy = kernel(case.w, case.x)
    report = audited(case.value, healthy, backend, **where)
    assert (report.verdict, len(report.findings)) == ("incomplete", 0)
    assert reason in str(report)
    setting = {"version": where.get("version", NEW), "arm": "machine" in where}
    one_row, exact = healthy.copy(), case.value.numpy()
    one_row[3] = 0
    assert verdict(case.value, one_row, backend, **setting) is None
    if backend != "HTP0":  # a small error that is no noise
        assert verdict(case.value, exact * 1.01, backend, **setting) is None


def test_f16_sums_of_equal_terms_are_unchecked_on_a_gpu():
    w, x = ops.tensor(np.full((16, 1024), 0.1), type="f16"), np.full((16, 1024), 0.3)
    trace = gg.run(ops.mul_mat(w, ops.tensor(x)))
    result = ONE_BY_ONE(strided_of(trace[w]), x)
    assert verdict(trace[-1], result, "Vulkan0") == "unchecked"
    assert verdict(trace[-1], half(result * 0.8), "Vulkan0") is None


def test_a_row_that_a_gpu_writes_twice_is_unchecked():
    rows = np.arange(24.0).reshape(3, 8)
    node = ops.set_rows(ops.tensor(np.zeros((4, 8))), ops.tensor(rows), ops.tensor([2, 0, 2]))
    value = gg.run(node)[node]
    mixed = value.numpy()
    mixed[2, :4] = rows[0, :4]
    assert verdict(value, mixed, "Vulkan0") == "unchecked"
    mixed[0, 1] += 1
    assert verdict(value, mixed, "Vulkan0") is None
