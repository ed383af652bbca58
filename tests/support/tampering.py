"""Traces in which one node's result is not what was computed."""

import numpy as np

import ggnb as gg
from ggnb._core.encode import fitted
from ggnb._core.store import Store
from ggnb._core.strided import Strided


class _Tampered(Store):
    def __init__(self, store, node, buffer):
        super().__init__({node: buffer})
        self.store = store

    def has(self, owner):
        return owner in self.buffers or self.store.has(owner)

    def buffer(self, owner):
        return self.buffers[owner] if owner in self.buffers else self.store.buffer(owner)


def tampered(value, array):
    """`value` holding `array` instead. Nothing is recomputed, so audit only the Value."""
    return with_elements(value, fitted("tampered", array, value.tensor.layout))


def with_elements(value, elements):
    """`tampered` for elements as they are stored, such as the bytes of blocks."""
    trace, node = value.trace, value.tensor
    buffer = np.array(trace.store.buffer(node))
    Strided(buffer, node.layout).elements()[...] = elements
    store = _Tampered(trace.store, node, buffer)
    return gg.Trace(trace.graph, store, title="tampered", metadata=trace.metadata)[value.index]


def computed(trace):
    """The Values of the nodes that compute something."""
    nodes = [trace[node] for node in trace.graph.nodes if not node.alias and node.layout.size]
    return [value for value in nodes if "skipped" not in value.tensor.flags]
