"""Decoding, quantising and multiplying every element type, on every target."""

import ctypes
from pathlib import Path

import numpy as np
import pytest

import ggnb as gg
from ggnb import _native, ops
from ggnb._core import blocks
from ggnb._core.layout import Layout
from ggnb._core.strided import as_bytes
from ggnb._core.types import TYPES
from support import needs
from support.native_cases import assert_near_reference, both

QUANTISED = [name for name, type in TYPES.items() if type.quantised]


def decoded_by_ggml(name, data):
    if name == "q8_1":  # ggml has no decoder for it: it is q8_0 with a sum after the scale
        name, data = "q8_0", np.delete(data.reshape(-1, 36), [2, 3], axis=1).copy()
    folder = Path(needs.module("llama_cpp").__file__).parent / "lib"
    library = ctypes.CDLL(str(next(folder.glob("libggml-base.*"))))
    short = {"f16": "ggml_fp16_to_fp32_row", "bf16": "ggml_bf16_to_fp32_row"}
    values = np.empty(data.size // TYPES[name].size * TYPES[name].block, np.float32)
    decode = getattr(library, short.get(name, f"dequantize_row_{name}"))
    decode(data.ctypes, values.ctypes, ctypes.c_int64(values.size))
    return values


def assert_same_bits(actual, expected):
    """Signs of zeros count, but not the payloads of NaNs."""
    actual, expected = (np.where(np.isnan(x), np.float32("nan"), x) for x in (actual, expected))
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))


def random_weights(rng, name, ne):
    """Quantised weights are any blocks whose values are of a moderate size."""
    type = TYPES[name]
    if not type.quantised:
        return ops.tensor(rng.standard_normal(ne[::-1]), type=name)
    data = rng.integers(0, 256, (1000, type.size), np.uint8)
    sizes = np.abs(blocks.decode(np, type, data[None]).reshape(len(data), -1)).max(axis=1)
    layout = Layout.dense(type, ne)
    chosen = rng.choice(data[(sizes > 1) & (sizes < 1000)], layout.end // type.size)
    return gg.Tensor("NONE", layout, data=as_bytes(chosen).view)


def awkward_values(rng):
    """Rows of 256 at many scales, with ties, zeros, and every place for a NaN or an infinity."""
    values = rng.standard_normal((160, 256)) * 10.0 ** rng.uniform(-8, 6, (160, 1))
    values[:8] = rng.integers(-254, 255, (8, 256)) / 2
    values[:8, ::32], values[8], values[9] = 127, 0, 1e-40
    for row in range(32, 128):
        values[row, row % 32] = (np.nan, np.inf, -np.inf)[row // 32 - 1]
    return values.astype(np.float32)


@pytest.mark.parametrize("name", QUANTISED)
def test_any_bytes_decode_exactly_as_in_ggml(name, target):
    """A thousand blocks reach every point of every grid."""
    data = np.random.default_rng(0).integers(0, 256, 1000 * TYPES[name].size + 1, np.uint8)[1:]
    assert_same_bits(_native.decode(name, data), decoded_by_ggml(name, data.copy()))


@pytest.mark.parametrize("name", ["f16", "bf16", "f8_e4m3"])
def test_every_short_float_decodes_as_in_ggml(name, target):
    data = as_bytes(np.arange(2**16 + 3).astype(np.uint16))
    assert_same_bits(_native.decode(name, data), decoded_by_ggml(name, data))


@pytest.mark.parametrize("name", ["f16", "bf16", "f8_e4m3"])
def test_short_floats_round_to_the_nearest_and_ties_to_even(name, target):
    ties = np.arange(2**20, dtype=np.uint32)[:: 1 if name == "f16" else 8] << 12
    values = np.concatenate([ties, ties[::16] + 1, ties[::16] - 1]).view(np.float32)
    with np.errstate(all="ignore"):
        expected = (values.clip(-448, 448) if name == "f8_e4m3" else values).astype(
            TYPES[name].dtype
        )
        actual = gg.run(node := ops.cast(ops.tensor(values), name))[node].numpy()
        assert_same_bits(actual.astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize("name", [name for name in QUANTISED if blocks.can_encode(TYPES[name])])
def test_quantising_gives_the_values_of_the_reference(name, target):
    values = awkward_values(np.random.default_rng(1))
    node = ops.cast(ops.tensor(values), name)
    assert_same_bits(*both(node))


@pytest.mark.parametrize("rounding", ["ggml", "none"])
@pytest.mark.parametrize("name", [name for name, type in TYPES.items() if not type.integer])
def test_every_type_multiplies_one_column_and_many(name, rounding, target):
    rng = np.random.default_rng(2)
    weights = random_weights(rng, name, (512, 27))
    for columns in (1, 3, 37):
        x = ops.tensor(rng.standard_normal((columns, 512)))
        assert_near_reference(ops.mul_mat(weights, x), rounding)


@pytest.mark.parametrize("columns", [2, 160])
@pytest.mark.parametrize("name", ["q8_0", "q4_0", "q4_K"])
def test_a_quantised_matmul_swallows_nan_where_ggml_does(name, columns, target):
    rng = np.random.default_rng(3)
    weights = random_weights(rng, name, (256, 50))
    x = awkward_values(rng)[62:64] if columns == 2 else awkward_values(rng)[10:64]
    node = ops.mul_mat(weights, ops.tensor(x))
    assert np.isfinite(both(node)[0][-2]).all()
    assert_near_reference(node)


@pytest.mark.parametrize("columns", [1, 2, 5, 35])
def test_the_extreme_quants_multiply_exactly(columns, target):
    """Two such products overflow 16 bits, signed or with the weights made unsigned."""
    quants = np.array([[-128, -128], [127, 127], [-128, 127], [-127, -1], [0, 0]]).repeat(16, 1)
    scale_of_one = np.tile([0, 0x3C], (len(quants), 1))
    data = as_bytes(np.hstack([scale_of_one, quants]).astype(np.uint8))
    weights = gg.Tensor("NONE", Layout.dense(TYPES["q8_0"], [32, len(quants)]), data=data.view)
    x = np.resize([[-127, -127], [127, 127], [127, -127]], (columns, 2)).repeat(16, 1)
    node = ops.mul_mat(weights, ops.tensor(x.astype(np.float32)))
    np.testing.assert_array_equal(gg.run(node)[node].numpy().ravel(), (x @ quants.T).ravel())


@pytest.mark.parametrize("name", ["f16", "q5_0", "q4_K"])
def test_any_number_of_rows_ends_within_the_result(name, target):
    """Rows are dealt into streams, steps and squares, and the last of each may be short."""
    rng = np.random.default_rng(4)
    weights = random_weights(rng, name, (256, 41))
    for columns in (1, 17):
        x = ops.tensor(rng.standard_normal((columns, 256)))
        whole = both(ops.mul_mat(weights, x))[0].reshape(columns, -1)
        for rows in (1, 2, 5, 7, 9, 13, 16, 17, 23, 25):
            node = ops.mul_mat(ops.view(weights, (256, rows)), x)
            assert gg.run(node)[node].numpy().tobytes() == whole[:, :rows].tobytes()


def test_the_two_tables_of_types_agree():
    for name, type in TYPES.items():
        assert _native.decode(name, bytes(3 * type.size)).size == 3 * type.block
