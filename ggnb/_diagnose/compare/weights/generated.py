"""The tensors that a converter makes from the configuration, under their names in a GGUF."""

import math
from collections.abc import Iterator

import numpy as np

from ggnb._core import LEAF, Array, Store, Tensor, Trace, Value, graph_of
from ggnb._core.encode import stored
from ggnb._diagnose.compare.config.stated import Configuration, Metadata

_MAX_HEAD = 2**16  # values; a configuration may state any


class _Generated(Store):
    """Values that are in no file and no reference."""


def generated(metadata: Metadata) -> list[Value]:
    buffers = {}
    for name, values in _rope_factors(Configuration(metadata)):
        buffer, layout = stored(name, values.astype(np.float32))
        buffers[Tensor(LEAF, layout, name=name)] = buffer
    if not buffers:
        return []
    return list(Trace(graph_of([], list(buffers)), _Generated(buffers), title="the configuration"))


def is_generated(weight: Value) -> bool:
    return isinstance(weight.trace.store, _Generated)


def _rope_factors(c: Configuration) -> Iterator[tuple[str, Array]]:
    for length in ("long", "short"):
        if factors := c.stated(f"{length}_factor"):
            yield f"rope_factors_{length}.weight", np.array(factors[0].value, float)
    low, high, factor = map(c.number, ("low_freq_factor", "high_freq_factor", "factor"))
    size, base = int(c.head_size * (c.number("partial_rotary_factor") or 1)), c.number("rope_theta")
    if c.rope_type == "llama3" and high > low and factor and base > 0 and 0 < size < _MAX_HEAD:
        # Slow frequencies are divided by the factor and fast ones are kept, with a ramp between.
        turns = c.number("original_max_position_embeddings") / math.tau
        turns /= float(base) ** (np.arange(0, size, 2) / size)
        kept = np.clip((turns - low) / (high - low), 0, 1)
        yield "rope_freqs.weight", 1 / (kept + (1 - kept) / factor)
