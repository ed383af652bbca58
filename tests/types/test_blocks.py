"""The block codecs against ggml's own, in NumPy and under XLA."""

import ctypes
import functools
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ggnb as gg
from ggnb._core import blocks
from ggnb._core.blocks.bits import divide
from ggnb._core.types import TYPES
from support import needs

QUANTISED = [name for name, type in TYPES.items() if type.quantised]
ENCODED = [name for name in QUANTISED if blocks.can_encode(TYPES[name])]
ROUNDED = ["q8_0", "q8_1", "q8_K"]


@functools.cache
def library(name):
    folder = Path(needs.module("llama_cpp").__file__).parent / "lib"
    return ctypes.CDLL(str(next(folder.glob(f"libggml-{name}.*"))))


def call(function, source, target, count):
    pointers = (ctypes.c_void_p(array.ctypes.data) for array in (source, target))
    function(*pointers, ctypes.c_int64(count))
    return target


def ggml_decode(name, data):
    if name == "q8_1":  # ggml has no decoder for it: it is q8_0 with a sum after the scale
        return ggml_decode("q8_0", np.ascontiguousarray(np.delete(data, [2, 3], axis=-1)))
    values = np.empty(data.size // TYPES[name].size * TYPES[name].block, np.float32)
    return call(getattr(library("base"), f"dequantize_row_{name}"), data, values, values.size)


def ggml_encode(name, values, rule="reference"):
    data = np.zeros((values.size // TYPES[name].block, TYPES[name].size), np.uint8)
    where, suffix = ("base", "_ref") if rule == "reference" else ("cpu", "")
    return call(getattr(library(where), f"quantize_row_{name}{suffix}"), values, data, values.size)


def ggml_quantise(name, values):
    if name in ROUNDED:
        return ggml_encode(name, values)
    data = np.zeros((values.size // TYPES[name].block, TYPES[name].size), np.uint8)
    needs.quantiser(name)
    importance = np.ones_like(values)
    source, target, weights = (ctypes.c_void_p(a.ctypes.data) for a in (values, data, importance))
    sizes = map(ctypes.c_int64, (0, 1, values.size))
    library("base").ggml_quantize_chunk(TYPES[name].id, source, target, *sizes, weights)
    return data


def cpu_rule():
    cpu = library("cpu")
    return "x86" if cpu.ggml_cpu_has_avx() else "arm" if cpu.ggml_cpu_has_neon() else "reference"


@pytest.fixture(params=["numpy", pytest.param("jax", marks=pytest.mark.slow)])
def apply(request):
    def in_numpy(function, *arguments, **options):
        return function(np, *arguments, **options)

    def in_jax(function, *arguments, **options):
        import jax

        bound = functools.partial(function, jax.numpy, *arguments[:-1], **options)
        return np.asarray(jax.jit(bound)(arguments[-1]))

    return in_numpy if request.param == "numpy" else in_jax


def assert_same_bits(actual, expected):
    assert actual.dtype == np.float32
    bits = (np.where(np.isnan(a), -1, a.view(np.int32)).ravel() for a in (actual, expected))
    np.testing.assert_array_equal(*bits)


def samples():
    """Rows of every size, rows full of ties, zeros, and maxima just below a power of two."""
    rng = np.random.default_rng(0)
    smooth = rng.normal(size=(1500, 256)) * 10 ** rng.uniform(-9, 6, (1500, 1))
    ties = rng.integers(-254, 255, (300, 256)) / 2 * rng.choice([1, 0.1, 3, 7], (300, 1))
    coarse = rng.integers(-32, 33, (300, 256)) * rng.uniform(0.1, 4, (300, 1))
    edges = np.linspace(-1, 1, 256) * 2.0 ** np.arange(-20, 20)[:, None] * (1 - 2.0**-23)
    return np.vstack([smooth, ties, coarse, edges, np.zeros((1, 256))]).astype(np.float32)


def poisoned():
    """A NaN, and each infinity, in every place of a block."""
    values = np.random.default_rng(1).normal(size=(3, 256, 256)).astype(np.float32)
    values[:, np.arange(256), np.arange(256)] = [[np.nan], [np.inf], [-np.inf]]
    return values.reshape(-1, 256)


@pytest.mark.parametrize("name", QUANTISED)
def test_decodes_as_ggml(name, apply):
    rng = np.random.default_rng(2)
    random = rng.integers(0, 256, (3000, TYPES[name].size), np.uint8)
    special = rng.choice(np.array([0, 0x7C, 0x7F, 0x80, 0xFC, 0xFF], np.uint8), random.shape)
    real = ggml_quantise(name, rng.normal(size=1024).astype(np.float32))
    data = np.vstack([random, special, real])
    assert_same_bits(apply(blocks.decode, TYPES[name], data), ggml_decode(name, data))


def test_f8_is_ml_dtypes_e4m3():
    data = np.arange(256, dtype=np.uint8)
    ours = data.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    assert_same_bits(ours, ggml_decode("f8_e4m3", data))


@pytest.mark.parametrize("name", ENCODED)
def test_encodes_as_ggml(name, apply):
    values = samples()
    ours = apply(blocks.encode, TYPES[name], values, rule="reference")
    np.testing.assert_array_equal(ours.reshape(-1, TYPES[name].size), ggml_encode(name, values))


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q5_0", "q5_1", "q1_0", "q2_0"])
def test_encodes_non_finite_values_as_ggml(name):
    values = poisoned()
    ours = blocks.decode(np, TYPES[name], blocks.encode(np, TYPES[name], values))
    assert_same_bits(ours, ggml_decode(name, ggml_encode(name, values)))


@pytest.mark.parametrize("simd", [True, False])
@pytest.mark.parametrize("name", ROUNDED)
def test_rounds_activations_as_ggml(name, simd, apply):
    values, rule = np.vstack([samples(), poisoned()]), cpu_rule() if simd else "reference"
    expected = ggml_decode(name, ggml_encode(name, values, rule))
    assert_same_bits(apply(blocks.round_to, TYPES[name], values, rule=rule), expected)


@pytest.mark.parametrize("simd", [True, False])
def test_block_sums_are_q8_1s(simd, apply):
    values, rule = np.vstack([samples(), poisoned()]), cpu_rule() if simd else "reference"
    stored = ggml_encode("q8_1", values, rule)[:, 2:4].copy().view(np.float16).astype(np.float32)
    assert_same_bits(apply(blocks.block_sums, values, rule=rule), stored)


def test_the_rules_differ_in_ties_and_nan():
    values = np.zeros((2, 32), np.float32)
    values[:, :3] = [[127, 0.5, 2.5], [1, np.nan, 127]]
    rounded = {r: blocks.round_to(np, TYPES["q8_0"], values, rule=r)[:, :3] for r in blocks.RULES}
    assert rounded["x86"].tolist() == [[127, 0, 2], [1, -128, 127]]
    assert rounded["reference"].tolist() == [[127, 1, 3], [1, 0, 127]]
    np.testing.assert_array_equal(rounded["arm"], [[127, 0, 2], [np.nan] * 3])


def test_unpack_gives_scales_codes_and_offsets():
    values = np.arange(32, dtype=np.float32)[None] // 2 * 0.5 - 3
    scales, codes, offsets = blocks.unpack(
        np, TYPES["q4_1"], blocks.encode(np, TYPES["q4_1"], values)
    )
    assert (scales.tolist(), offsets.tolist()) == ([[[0.5]]], [[[-3]]])
    assert codes.dtype == np.int8
    assert codes.tolist() == [[[i // 2 for i in range(32)]]]


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (2, 1, 3)])
@pytest.mark.parametrize("name", QUANTISED)
def test_keeps_leading_axes_even_empty_ones(name, shape):
    type = TYPES[name]
    values = blocks.decode(np, type, np.zeros((*shape, type.size), np.uint8))
    assert values.shape == (*shape[:-1], shape[-1] * type.block)
    if name in ENCODED:
        assert blocks.encode(np, type, values).shape == (*shape, type.size)
        assert blocks.round_to(np, type, values).shape == values.shape


@pytest.mark.parametrize("name", sorted(set(QUANTISED) - set(ENCODED)))
def test_other_types_say_to_adopt_blocks(name):
    with pytest.raises(gg.Error, match=f"cannot quantise to it. Adopt .* a {name} Value"):
        blocks.encode(np, TYPES[name], np.zeros(256, np.float32))


def test_division_is_correctly_rounded_without_f64(apply):
    rng = np.random.default_rng(0)
    digits = rng.integers(2**23, 2**24, (2, 200_000))
    ends = [2**23, 2**23 + 1, 2**24 - 2, 2**24 - 1]
    digits[:, :16] = np.repeat(ends, 4), np.tile(ends, 4)
    signed = digits * rng.choice([-1, 1], digits.shape)
    pairs = np.ldexp(signed, rng.integers(-80, 40, digits.shape)).astype(np.float32)
    pairs[:, -3:] = [[0, 1, np.inf], [1, 0, 2]]
    with np.errstate(divide="ignore"):
        expected = pairs[0] / pairs[1]
        quotients = apply(lambda xp, pairs: divide(xp, *pairs), pairs)
    np.testing.assert_array_equal(quotients, expected)
