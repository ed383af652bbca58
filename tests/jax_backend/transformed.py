"""Runs `gg.to_jax`'s function with sharded arguments on four CPU devices."""

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

import ggnb as gg
from support import deep


def main():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    graph, batch = deep.experts(6), deep.inputs(2)
    expected = np.stack([deep.reference(graph, {"x": x}) for x in batch["x"]])
    f = gg.to_jax(graph)
    batched = jax.vmap(f, (0, None))

    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((2, 2), ("batch", "model"), axis_types=(kind, kind))

        def by_rows(weight, mesh=mesh):
            rows = weight.ndim - (3 if weight.dtype == np.uint8 else 2)
            return jax.device_put(weight, NamedSharding(mesh, P(*[None] * rows, "model")))

        weights = jax.tree.map(by_rows, f.weights)
        inputs = jax.device_put(batch, NamedSharding(mesh, P("batch")))
        out = jax.jit(batched)(inputs, weights)["out"]
        deep.assert_near(out, expected)
        assert out.sharding.spec[0] == "batch"

    each = jax.shard_map(batched, mesh=mesh, in_specs=(P("batch"), P()), out_specs=P("batch"))
    deep.assert_near(jax.jit(each)(inputs, f.weights)["out"], expected)

    on_mesh = gg.run(graph, {"x": batch["x"][0]}, backend="jax", device=mesh, rounding="none")
    deep.assert_near(on_mesh["out"].numpy(), expected[0])
    print("{}")


if __name__ == "__main__":
    main()
