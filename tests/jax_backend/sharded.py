"""Runs a model on a mesh of four CPU devices, alone or as one of two processes; prints JSON."""

import functools
import json
import math
import re
import sys

import jax
import numpy as np
from jaxlib import _jax

import ggnb as gg
from ggnb import ops
from ggnb._backends.jax import programs, residents
from support import rounding


def model():
    rng = np.random.default_rng(0)

    def weight(*shape, type):
        return ops.tensor(rng.normal(size=shape) / 16, type=type)

    embeddings = weight(1001, 128, type="f16")  # no mesh divides its rows
    x = ops.get_rows(embeddings, ops.input("ids", ne=(3,), type="i32"))
    x = ops.silu(ops.mul_mat(weight(512, 128, type="q8_0"), ops.rms_norm(x, eps=1e-5)))
    x = ops.mul_mat(weight(128, 512, type="f32"), x)
    choices = ops.tensor([[0, 3], [2, 1], [3, 2]])
    x = ops.mul_mat_id(weight(4, 128, 128, type="q4_0"), ops.reshape(x, (128, 1, 3)), choices)
    return gg.Graph(ops.mul_mat(embeddings, x))


def largest_transfer():
    """The most elements that any collective of the latest program moves."""
    text = next(reversed(programs.PROGRAMS.values()))[0].as_text()
    results = re.findall(r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute)\(", text)
    shapes = re.findall(r"\[([\d,]+)\]", "".join(results))
    return max(math.prod(map(int, shape.split(","))) for shape in shapes)


def main(address=None, rank=None):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2 if address else 4)
    if address:
        # Left alone, the collectives would listen on whatever the host's name resolves to.
        connect = _jax.make_gloo_tcp_collectives
        _jax.make_gloo_tcp_collectives = functools.partial(connect, hostname="127.0.0.1")
        jax.distributed.initialize(
            address,
            2,
            int(rank),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
            initialization_timeout=120,
        )
    mesh = jax.make_mesh((2, 2), ("hosts", "devices"))
    graph, inputs = model(), {"ids": [5, 1000, 77]}
    trace = gg.run(graph, inputs, backend="jax", device=mesh, rounding="none")
    weights = [resident.array for resident in residents._latest if resident.array.nbytes > 1000]
    expected = gg.run(graph, inputs, backend="reference", rounding="none")
    limits = {n: rounding.limit(n, graph, inputs, rounding="none", sides=1) for n in graph.nodes}
    report = {
        "used": max(limits[n].used(trace[n].numpy(), expected[n].numpy()) for n in graph.nodes),
        "held": [sum(s.data.nbytes for s in w.addressable_shards) / w.nbytes for w in weights],
        "transfer": largest_transfer(),
        "count": trace[-1].stats.count,
    }
    try:
        gg.run(graph, {"ids": [5, 1001, 77]}, backend="jax", device=mesh, rounding="none")
    except gg.Error as error:
        report["refusal"] = str(error)
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
