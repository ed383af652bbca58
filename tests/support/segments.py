"""A reference for compare without PyTorch: one module whose result is that of a right graph."""

import numpy as np

import ggnb as gg
from ggnb import ops
from ggnb._core import LEAF, Store, Tensor, Trace
from ggnb._core.encode import stored
from ggnb._core.graph import graph_of
from ggnb._core.provenance import Provenance
from ggnb._diagnose.compare.modules import Reference
from ggnb._diagnose.compare.replay import Replay
from ggnb._diagnose.compare.verify import Run, Verification
from ggnb._diagnose.compare.weights.pairing import Pairing
from ggnb._diagnose.compare.weights.rows import Catalogue


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def weights(type="f32", **arrays):
    """Values, as of a model file. "_" in a name stands for "."."""
    leaves = [ops.tensor(x, name=name.replace("_", "."), type=type) for name, x in arrays.items()]
    return list(gg.run(gg.Graph(*leaves)))


def paired(mine, theirs, given=None):
    return Pairing(mine, Catalogue(theirs), given or {}, {})


def reference(right, held=(), buffers=(), **configuration):
    """`held` are the module's weights, by name."""
    result = gg.run(right, backend="reference", rounding="none")[-1].numpy()
    values = {}
    for name, array in {**dict(held), "output": result}.items():
        buffer, layout = stored(name, array)
        made = {"op": "nn.Module", "opaque": "a module"} if name == "output" else {"op": LEAF}
        flags = frozenset() if name == "output" else frozenset(["weight"])
        values[Tensor(layout=layout, name=name, flags=flags, **made)] = buffer
    *leaves, output = values
    call = {"module": "", "kind": "Module", "inputs": [], "outputs": ["output"]}
    call |= {"weights": list(dict(held)), "innermost": True}
    metadata = configuration | Provenance(calls=[call], buffers=list(buffers)).metadata()
    return Trace(graph_of([output], leaves), Store(values), title="right", metadata=metadata)


def verified(wrong, ref):
    trace, module = gg.run(wrong), Reference(ref)
    replay = Replay(trace)
    named = [trace[leaf] for leaf in trace.graph.leaves if leaf.name in module.catalogue.values]
    pairing = Pairing(named, module.catalogue, {}, {}, module.buffers)
    pairs = {replay.keys[weight.tensor]: pair for weight, pair in pairing.pairs.items()}
    return Verification(Run(module, pairing, pairs, {}, set()), replay)


def changes(wrong, right, *arguments, **options):
    """The changes that turn one graph into the other."""
    (miss,) = verified(wrong, reference(right, *arguments, **options)).misses
    assert miss.solved
    return list(miss.changes)
