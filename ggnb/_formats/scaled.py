"""FP8 and MXFP4 checkpoints: each weight joined with its scales, and decoded when it is read."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ggnb._core import TYPES, Array, Trace, counted
from ggnb._formats.leaves import Leaves, StoredArray

Arrays = Mapping[str, StoredArray]

_F32 = np.dtype(np.float32)
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_NIBBLES = np.stack([np.tile(_E2M1, 16), np.repeat(_E2M1, 16)], axis=1)  # by byte, low one first
_MX_BYTES = 16  # that share a scale
_E8M0 = ("uint8", "float8_e8m0fnu")
_FP8_BLOCK = (128, 128)  # transformers' default
# How a weight's name ends, and how that of its scales then does. All of them multiply.
_SCALE_NAMES = (
    ("_blocks", "_scales"),
    ("_packed", "_scale"),
    ("", "_scale_inv"),
    ("", "_scale"),
    (".weight", ".scale"),
    (".weight", ".qscale_weight"),
)
# These scale activations and caches, which a reference leaves unquantised.
_RUNTIME_SCALES = (
    *(".input_scale", ".input_zero_point", "activation_scale", ".qscale_act"),
    *(".k_scale", ".v_scale", ".kv_scale"),
)


@dataclass
class Joined:
    """A checkpoint's tensors, without their scales."""

    arrays: dict[str, StoredArray] = field(default_factory=dict)
    scaled: list[str] = field(default_factory=list)  # the arrays that are decoded with scales
    # The shapes of the weights that have no values: their scales are missing, or not understood.
    lacking: dict[str, tuple[int, ...]] = field(default_factory=dict)
    unknown: dict[str, tuple[int, ...]] = field(default_factory=dict)


def with_scales(trace: Trace) -> Trace:
    """A checkpoint with the values that its weights stand for. Any other Trace stays as it is."""
    if not isinstance(trace.store, Leaves) or not trace.store.arrays:
        return trace
    stored, found = trace.store.arrays, joined(trace.store.arrays, quantisation(trace.metadata))
    if not (found.scaled or found.lacking or found.unknown):
        return trace
    leaves = Leaves(trace.about.title, "weight")
    leaves.damaged = trace.store.damaged
    for name, array in found.arrays.items():
        leaves.add_array(name, *array)
    for name, shape in found.lacking.items():
        leaves.add_unreadable(name, TYPES["f32"], shape, "its scales are missing")
    for name, shape in found.unknown.items():
        leaves.add_unreadable(
            name, TYPES["f32"], shape, "ggnb does not know how to apply its scales"
        )
    for leaf in (leaf for leaf in trace.graph.leaves if leaf.name not in stored):
        leaves.add_unreadable(
            leaf.name, leaf.layout.type, leaf.shape, trace.store.why_missing(leaf)
        )
    read = f"Read {counted(len(found.scaled), 'quantised weight')} with scales, as f32."
    return leaves.trace(trace.metadata, [read] if found.scaled else [])


def quantisation(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """What a config.json says of how its weights are quantised."""
    for holder in (config, config.get("text_config")):
        if isinstance(holder, Mapping) and isinstance(holder.get("quantization_config"), Mapping):
            return dict(holder["quantization_config"])
    return {}


def joined(stored: Arrays, settings: Mapping[str, Any]) -> Joined:
    found, used = Joined(), set[str]()
    scales = {name: scale for name in stored if (scale := _scales_of(name, stored, settings))}
    for name, scale in scales.items():
        used |= {scale, f"{name}_zero_point"}
    if scales:
        used |= {name for name in stored if name.endswith(_RUNTIME_SCALES)}
    for name, array in stored.items():
        plain = name.removesuffix("_blocks").removesuffix("_packed")
        if name in used:
            continue
        if name in scales:
            if decoded := _decoded(name, stored, stored[scales[name]], settings):
                found.arrays[plain] = decoded
                found.scaled.append(plain)
            else:
                found.unknown[plain] = array.shape
        elif settings and _is_fp8(array) and len(array.shape) > 1:
            found.lacking[name] = array.shape
        elif _is_mx_blocks(name, array):
            found.lacking[plain] = _blocks_shape(array.shape)
        else:
            found.arrays[name] = array
    return found


def _scales_of(name: str, stored: Arrays, settings: Mapping[str, Any]) -> str | None:
    """Beside a wide float, a "scale" is a parameter of its own, unless it is named as FP8's are."""
    wide = stored[name].dtype.itemsize > 1 and "float" in stored[name].dtype.name
    for ending, theirs in _SCALE_NAMES:
        scale = name.removesuffix(ending) + theirs
        usual = settings and scale.endswith((".weight_scale", "_scale_inv"))
        if name.endswith(ending) and scale in stored and (usual or not wide):
            return scale
    return None


def _decoded(
    name: str, stored: Arrays, scale: StoredArray, settings: Mapping[str, Any]
) -> StoredArray | None:
    weight, zero = stored[name], stored.get(f"{name}_zero_point")
    if not weight.shape or (zero and zero.read().any()):
        return None
    if weight.dtype.name in ("uint8", "int8") and scale.dtype.name in _E8M0:
        return _mxfp4(name, weight, scale)
    integers = weight.dtype.name == "int8" and settings.get("quant_method") == "compressed-tensors"
    if not (_is_fp8(weight) or integers):
        return None
    if (grid := _grid(weight.shape, scale.shape, list(_declared_blocks(settings)))) is None:
        return None
    return StoredArray(_F32, weight.shape, functools.partial(_read_scaled, weight, scale, *grid))


def _is_fp8(array: StoredArray) -> bool:
    return array.dtype.name.startswith(("float8_e4m3", "float8_e5m2"))


def _is_mx_blocks(name: str, array: StoredArray) -> bool:
    packed = array.dtype == np.uint8 and len(array.shape) > 2 and array.shape[-1] == _MX_BYTES
    return packed and name.endswith("_blocks")


def _blocks_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """Experts are packed as (expert, output, input); transformers has (expert, input, output)."""
    *outer, rows, groups, _ = shape
    width = groups * _MX_BYTES * 2
    return (*outer, width, rows) if outer else (rows, width)


def _mxfp4(name: str, weight: StoredArray, scale: StoredArray) -> StoredArray | None:
    blocks = _is_mx_blocks(name, weight)
    grouped = (*weight.shape[:-1], weight.shape[-1] / _MX_BYTES)
    if scale.shape != (weight.shape[:-1] if blocks else grouped):
        return None
    rows = (*scale.shape[:-1], scale.shape[-1] * _MX_BYTES * 2)

    def read() -> Array:
        values = _NIBBLES[weight.read().view(np.uint8)].reshape(-1, _MX_BYTES * 2)
        values *= _factors(scale).reshape(-1, 1)
        return values.reshape(rows).mT if blocks and len(rows) > 2 else values.reshape(rows)

    return StoredArray(_F32, _blocks_shape(weight.shape) if blocks else rows, read)


def _declared_blocks(settings: Mapping[str, Any]) -> Iterator[Sequence[int]]:
    sizes = [settings.get("weight_block_size")]
    groups = settings.get("config_groups")
    for group in groups.values() if isinstance(groups, Mapping) else ():
        if isinstance(group, Mapping) and isinstance(group.get("weights"), Mapping):
            sizes.append(group["weights"].get("block_structure"))
    for size in sizes:
        if isinstance(size, list | tuple) and all(type(n) is int and n > 0 for n in size):
            yield size
    if settings.get("quant_method") == "fp8" and "weight_block_size" not in settings:
        yield _FP8_BLOCK


def _grid(
    weight: tuple[int, ...], scale: tuple[int, ...], declared: Sequence[Sequence[int]]
) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """Along each of the weight's axes, how many scales there are and how much each one covers."""
    if not math.prod(scale) or not math.prod(weight):
        return None
    if math.prod(scale) == 1:
        return (1,) * len(weight), weight
    if len(scale) == 2 * len(weight) and set(scale[1::2]) == {1}:  # ModelOpt's, made to broadcast
        scale = scale[::2]
    if len(scale) != len(weight):  # one for each row, or for each expert
        rest = weight[len(scale) :]
        fits = scale == weight[: len(scale)]
        return (scale + (1,) * len(rest), (1,) * len(scale) + rest) if fits else None
    # The last block of an axis may be short, and then the shapes alone would mislead.
    for size in (size for size in declared if len(size) <= len(weight)):
        block = (1,) * (len(weight) - len(size)) + tuple(size)
        if scale == tuple(-(-n // step) for n, step in zip(weight, block, strict=True)):
            return scale, block
    if any(n % count for n, count in zip(weight, scale, strict=True)):
        return None
    return scale, tuple(n // count for n, count in zip(weight, scale, strict=True))


def _read_scaled(
    weight: StoredArray, scale: StoredArray, counts: tuple[int, ...], block: tuple[int, ...]
) -> Array:
    every = np.arange(256, dtype=np.uint8).view(weight.dtype).astype(np.float32)
    values = every[weight.read().view(np.uint8)].reshape(weight.shape)
    factors = _factors(scale).reshape(counts)
    for axis in reversed(range(len(counts))):
        if counts[axis] > 1:
            factors = factors.take(np.arange(weight.shape[axis]) // block[axis], axis)
    values *= factors
    return values


def _factors(scale: StoredArray) -> Array:
    if scale.dtype.name not in _E8M0:
        return scale.read().astype(np.float32)
    exponents = scale.read().view(np.uint8).astype(np.int32)
    return np.where(exponents == 255, np.nan, np.ldexp(1.0, exponents - 127)).astype(np.float32)
