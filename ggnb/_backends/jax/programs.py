"""Steps compiled into one XLA program, and the cache of programs by structure."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ggnb._backends.jax.indices import Rule, verdict
from ggnb._backends.jax.kernel import Kernel, traced
from ggnb._backends.jax.placement import Form, Placement
from ggnb._backends.jax.settings import compiler_options
from ggnb._core import printable

# A unit of `cost` takes about ten memory mappings, and Linux allows a process 65,530.
_COST_KEPT = 2048


class Step(NamedTuple):
    """Buffers are numbered: the given ones, then one for each step."""

    kernel: Kernel
    reads: tuple[int | None, ...]
    over: int | None


class Structure(NamedTuple):
    """All that a program depends on. Names and values are no part of it."""

    forms: tuple[Form, ...]
    steps: tuple[Step, ...]
    kept: tuple[int, ...]
    rules: tuple[tuple[int, Rule], ...]  # for the indices in these buffers
    rounding: str
    placement: Placement


PROGRAMS: dict[Structure, tuple[Any, int]] = {}  # with their costs; the least recently used first
_lock = threading.Lock()


def cost(kernels: Sequence[Kernel]) -> int:
    """Roughly how much code XLA makes: nodes that share a kernel share most of theirs."""
    return len(set(kernels)) + len(kernels) // 4


def program(structure: Structure, names: Sequence[str]) -> Any:
    """`f(*given) -> (kept buffers, index verdicts)`. `names` label the steps of a new program."""
    with _lock:
        if (entry := PROGRAMS.pop(structure, None)) is None:
            entry = _compile(structure, names), cost([step.kernel for step in structure.steps])
            total = entry[1] + sum(old for _, old in PROGRAMS.values())
            while PROGRAMS and total > _COST_KEPT:
                total -= PROGRAMS.pop(next(iter(PROGRAMS)))[1]
        PROGRAMS[structure] = entry
        return entry[0]


def _compile(structure: Structure, names: Sequence[str]) -> Any:
    forms, steps, kept, rules, rounding, placement = structure

    def graph(*given: Any) -> tuple[list[Any], Any]:
        buffers: dict[int | None, Any] = dict(enumerate(given))
        for (kernel, reads, over), name in zip(steps, names, strict=True):
            with jax.named_scope(printable(name)):
                step = traced(kernel, rounding, placement)
                buffers[len(buffers)] = step(tuple(map(buffers.get, reads)), buffers.get(over))
        verdicts = [verdict(buffers[number], rule) for number, rule in rules]
        return [buffers[number] for number in kept], jnp.stack(verdicts) if rules else None

    options = compiler_options(placement.platform)
    jitted = jax.jit(graph, out_shardings=placement.whole, compiler_options=options)
    shapes = (jax.ShapeDtypeStruct(f.shape, f.dtype, sharding=f.sharding) for f in forms)
    return jitted.lower(*shapes).compile()
