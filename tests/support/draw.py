"""Seeded random shapes and operands, as often as not strided."""

import numpy as np

from ggnb import ops
from ggnb._core.layout import four
from ggnb._core.types import TYPES
from support import oracle


class Draw:
    """`empty` is the chance that a length is 0. With `param`, floats are f32 and trainable."""

    def __init__(self, seed, *, empty=0.0, param=False):
        self.rng, self.empty, self.param = np.random.default_rng(seed), empty, param

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def flag(self):
        return self.pick(False, True)

    def int(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def real(self, low=0.25, high=2.0):
        return float(self.rng.uniform(low, high))

    def length(self, most=4):
        return 0 if self.rng.random() < self.empty else self.int(1, most)

    def lengths(self, count, most=4):
        return [self.length(most) for _ in range(count)]

    def ne(self):
        """Rows of any length, also around those of the vector registers."""
        return [self.length(self.pick(5, 40, 70)), *self.lengths(3, 3)]

    def part(self, ne):
        """An `ne` whose copies fill `ne`."""
        return [self.pick(*(k for k in range(1, max(n, 1) + 1) if n % k == 0)) for n in ne]

    def float_type(self):
        return self.pick("f32", "f32", "f16", "bf16")

    def normal(self, ne, type="f32", scale=1.0):
        return self.operand(ne, type, lambda shape: scale * self.rng.standard_normal(shape))

    def uniform(self, ne, low, high, type="f32"):
        return self.operand(ne, type, lambda shape: self.rng.uniform(low, high, shape))

    def indices(self, ne, bound, low=0, type="i32"):
        return self.operand(ne, type, lambda shape: self.rng.integers(low, max(bound, 1), shape))

    def mask(self, ne, type="f16"):
        """Some cells hidden, though never the first of a row."""
        values = self.rng.uniform(-1, 0, four(ne)[::-1])
        values[..., 1:][self.rng.random(values[..., 1:].shape) < 0.3] = -np.inf
        return ops.tensor(values, type=type)

    def leaf(self, values, type="f32"):
        if TYPES[type].quantised:
            return oracle.quantised(values, type)
        if self.param and not TYPES[type].integer:
            return ops.tensor(values, type="f32", param=True)
        return ops.tensor(values, type=type)

    def operand(self, ne, type, fill):
        """A leaf, a window on a larger one, or a permutation of either."""
        ne, block = four(ne), TYPES[type].block
        axes = list(range(4))
        if self.pick(False, False, True):
            first = int(block > 1)  # Blocks stay along axis 0.
            axes[first:] = self.rng.permutation(axes[first:]).tolist()
        stored = [ne[axis] for axis in axes]
        if self.pick(False, False, True):
            larger = [stored[0] + block, stored[1] + 1, *stored[2:]]
            whole = self.leaf(fill(larger[::-1]), type)
            x = ops.view(whole, stored, nb=whole.nb, offset=whole.nb[0] + whole.nb[1])
        else:
            x = self.leaf(fill(stored[::-1]), type)
        return x if axes == [0, 1, 2, 3] else ops.permute(x, *axes)
