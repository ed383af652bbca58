"""Runs graphs. Each backend is a module with an `execute(plan, buffers, options) -> Store`."""

BACKENDS = ("native", "jax", "reference")
