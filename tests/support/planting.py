"""Plants faults in copies of GGUF files."""

import contextlib
import shutil

import numpy as np

import ggnb as gg
from ggnb._core import blocks
from ggnb._core.strided import Strided, decode


class Weights:
    """The tensors of a GGUF file, for changing in place."""

    def __init__(self, path):
        self._leaves = {leaf.name: leaf for leaf in gg.load(path).graph.leaves}
        self._file = np.memmap(path, np.uint8, "r+")

    def stored(self, name):
        """A writable view: (…, ne0) elements, or (…, blocks, bytes) for a quantised type."""
        leaf = self._leaves[name]
        elements = Strided(self._file[leaf.data.offset :], leaf.layout).elements()
        return elements[(0,) * (4 - len(leaf.shape))]

    def __getitem__(self, name):
        """A decoded f32 copy, in NumPy's shape."""
        return decode(self._leaves[name].layout.type, self.stored(name)).astype(np.float32)

    def __setitem__(self, name, values):
        """Encode `values` in the tensor's own type, which cannot be a K- or IQ-quant."""
        type = self._leaves[name].layout.type
        if type.quantised:
            values = blocks.encode(np, type, np.float32(values), rule="reference")
        self.stored(name)[...] = values

    def block_scales(self, name):
        """A writable f16 view (…, blocks, n) of the factors that a block's values all carry."""
        where = {"q4_K": (0, 4), "q5_K": (0, 4), "q6_K": (208, 210), "q4_1": (0, 4), "q5_1": (0, 4)}
        where |= dict.fromkeys(["q4_0", "q5_0", "q8_0"], (0, 2))
        return self.stored(name)[..., slice(*where[self._leaves[name].type])].view(np.float16)

    def scale(self, name, factor):
        """Multiply a tensor of any of the usual types, without quantising it again."""
        quantised = self._leaves[name].layout.type.quantised
        numbers = self.block_scales(name) if quantised else self.stored(name)
        numbers[...] = numbers.astype(np.float32) * factor

    def swap(self, a, b):
        self.stored(a)[...], self.stored(b)[...] = self.stored(b).copy(), self.stored(a).copy()


@contextlib.contextmanager
def planted(model, out):
    """Copy `model` to `out`, and give the copy's Weights. Load `out` only after the block."""
    shutil.copyfile(model, out)
    weights = Weights(out)
    yield weights
    weights._file.flush()
