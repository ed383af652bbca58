"""Changed copies of a checkpoint: quantised as publishers do it, or with tensors left out."""

import json

import ml_dtypes
import numpy as np
import safetensors.numpy

BLOCK = (48, 40)  # the last block of each axis is short, though their number may divide the axis


def tensors_of(folder):
    return safetensors.numpy.load_file(folder / "model.safetensors")


def write(folder, like, tensors, **config):
    """A checkpoint with the configuration of the folder `like`, and these changes to it."""
    folder.mkdir(parents=True)
    config = json.loads((like / "config.json").read_text()) | config
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: np.array(array, order="C") for name, array in tensors.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def fp8(tensors, strategy):
    """Projections in FP8, and the configuration for it. "block_inv" is DeepSeek's format."""
    found = dict(tensors)
    for name, weight in tensors.items():
        if not name.endswith("_proj.weight"):
            continue
        rows, columns = {"tensor": weight.shape, "channel": (1, weight.shape[1])}.get(
            strategy, BLOCK
        )
        scales = np.empty((-(-len(weight) // rows), -(-weight.shape[1] // columns)), np.float32)
        found[name] = np.empty(weight.shape, ml_dtypes.float8_e4m3fn)
        for i, j in np.ndindex(scales.shape):
            part = np.s_[i * rows : (i + 1) * rows, j * columns : (j + 1) * columns]
            scales[i, j] = (
                np.abs(weight[part]).max() / 448 * 2 ** ((i + j) % 3)
            )  # unlike its neighbours
            found[name][part] = weight[part] / scales[i, j]
        suffix = "_scale_inv" if strategy == "block_inv" else "_scale"
        found[name + suffix] = scales.reshape(1) if strategy == "tensor" else scales
        if strategy == "tensor":
            found[name.replace(".weight", ".input_scale")] = np.ones(1, np.float32)
    if strategy == "block_inv":
        return found, {"quant_method": "fp8", "weight_block_size": BLOCK}
    weights = {"type": "float", "num_bits": 8, "strategy": strategy}
    weights["block_structure"] = BLOCK if strategy == "block" else None
    settings = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    return found, settings | {"config_groups": {"group_0": {"weights": weights}}}


def mxfp4(tensors):
    """gpt-oss with random MXFP4 experts, and the configuration for it."""
    found, random = dict(tensors), np.random.default_rng(0)
    for name in (name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))):
        experts, inputs, outputs = found.pop(name).shape
        shape = experts, outputs, inputs // 32
        found[f"{name}_blocks"] = random.integers(0, 256, (*shape, 16), np.uint8)
        found[f"{name}_scales"] = random.integers(120, 124, shape, np.uint8)
    return found, {"quant_method": "mxfp4"}
