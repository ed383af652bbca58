"""A loss of precision is named when it reproduces the result, and never for another error."""

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._diagnose.audit.arithmetic import Setting, legitimate
from ggnb._diagnose.audit.judge import fit
from ggnb._diagnose.audit.precision import lower_precisions
from ggnb._diagnose.isolate import dense, isolate
from ggnb._diagnose.pieces import pieces
from support import models, oracle, whisper
from support.gpu_kernels import bf16, half, tf32

RANDOM = np.random.default_rng(0)
W, X = (RANDOM.standard_normal((n, 512)).astype(np.float32).astype(float) for n in (48, 24))
EXACT = X @ W.T


def causes(node, result):
    alone = isolate(gg.run(node), node)
    stored = dense(np.reshape(result, node.ne[::-1]).astype(np.float32))
    with np.errstate(all="ignore"):
        return [text for text, _ in lower_precisions(alone, stored, "reference")]


def product(x=X):
    return ops.mul_mat(ops.tensor(W), ops.tensor(x))


def in_lanes(terms, lanes=1, short=half):
    total = 0
    for start in range(0, terms.shape[-1], lanes):
        total = short(total + terms[..., start : start + lanes])
    return total.sum(-1)


def q8(x):
    step = np.abs(x.reshape(-1, 32)).max(-1, keepdims=True) / 127
    return (np.round(x.reshape(-1, 32) / step) * half(step)).reshape(x.shape)


@pytest.mark.parametrize(
    ("result", "text"),
    [
        (lambda: half(EXACT), "rounds its results to f16"),
        (lambda: tf32(EXACT), "truncates its results to f16"),
        (lambda: bf16(EXACT), "rounds its results to bf16"),
        (lambda: bf16(X) @ W.T, "rounds its activations to bf16"),
        (lambda: X @ half(W).T, "rounds its weights to f16"),
        (lambda: tf32(X) @ tf32(W).T, "truncates its weights and activations to TF32"),
        (lambda: half(half(X) @ half(W).T), "activations to f16 and rounds its results to f16"),
        (lambda: q8(X) @ W.T, "rounds its activations to 8 bits in blocks of 32"),
        (lambda: in_lanes(X[:, None] * W), "sums its 512 terms one by one in f16"),
        (lambda: in_lanes(half(X[:, None] * W), 8), "sums its 512 terms in 8 lanes in f16"),
        (lambda: in_lanes(X[:, None] * W, 1, bf16), "sums its 512 terms one by one in bf16"),
    ],
)
def test_products(result, text):
    assert text in causes(product(), result())[0]


def test_an_overflow_of_f16():
    x = X.copy()
    x[3, 5] = 1e5
    with np.errstate(all="ignore"):
        (text,) = causes(product(x), half(x) @ W.T)
    assert text.startswith("rounds its activations to f16")
    assert text.endswith("overflow")


def test_other_ops():
    x = ops.tensor(X)
    norms = np.sqrt(in_lanes(X * X)[:, None] / 512 + 1e-5)
    assert "512 terms one by one in f16" in causes(ops.rms_norm(x, eps=1e-5), X / norms)[0]
    assert "512 terms in 4 lanes in bf16" in causes(ops.sum_rows(x), in_lanes(X, 4, bf16))[0]
    assert "rounds its operand to f16" in causes(ops.exp(x), np.exp(half(X)))[0]
    assert "rounds src1 to bf16" in causes(x + ops.tensor(X[::-1]), X + bf16(X[::-1]))[0]


def test_noise_that_nothing_reproduces_is_only_within_an_arithmetics():
    order = RANDOM.permutation(512)
    texts = causes(product(), in_lanes((half(X)[:, None] * half(W))[..., order]))
    assert texts[0].endswith("within the noise of f16 sums")


@pytest.mark.parametrize(
    "result",
    [
        EXACT * 1.0005,
        EXACT * (1 + 5e-4 * RANDOM.standard_normal((24, 1))),
        EXACT + 0.02,
        EXACT + 0.02 * np.outer(X[:, 7], W[:, 7]),
        EXACT + 0.02 * RANDOM.standard_normal(EXACT.shape) * (np.arange(48) < 8),
    ],
    ids=["factor", "factor for each row", "offset", "part of a term", "confined"],
)
def test_an_error_with_a_pattern_is_no_loss_of_precision(result):
    assert not causes(product(), result)


def test_ggmls_own_attention_before_1_0(tmp_path, exhaustive):
    """Nearly equal values, as in the silence that fills whisper.cpp's window."""
    q, k = RANDOM.standard_normal((2, 3, 64)) / 8, RANDOM.standard_normal((2, 1536, 64))
    v = RANDOM.standard_normal((2, 1, 64)) + k / 100
    cache = (ops.tensor(x, type="f16") for x in (k, v))
    node = ops.flash_attn_ext(ops.tensor(q), *cache, scale=1 / 8)
    theirs = oracle.computed_by_ggml(node, release="b9222")
    assert causes(node, theirs)[0].startswith("sums its 1,536 terms one by one in f16")
    alone, result = isolate(gg.run(node), node), dense(theirs)
    allowed = legitimate(alone, Setting("CPU", gpu=False, old=True, arm=False))
    with np.errstate(all="ignore"):
        assert not any(fit(pieces(alone, result), a, "native", whole=False).ok for a in allowed)
    if exhaustive:  # whisper-tiny itself, which takes minutes
        model = whisper.write(models.hub_folder("openai/whisper-tiny"), tmp_path / "model.bin")
        command = whisper.command(model, tmp_path)
        recording = gg.record(command, out=tmp_path / "run.ggtrace", evaluations=6)
        (finding,) = gg.audit(recording, backend="native").findings
        assert "sums its 1,536 terms one by one in f16" in finding.message
