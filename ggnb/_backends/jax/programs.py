"""A Structure compiled into one XLA program, and the cache of such programs."""

import threading
from collections.abc import Sequence
from typing import Any

import jax

from ggnb._backends.jax.placement import Placement, stacked_form
from ggnb._backends.jax.settings import compiler_options
from ggnb._backends.jax.stacks import homes
from ggnb._backends.jax.structure import Structure
from ggnb._backends.jax.tracing import Arrays, evaluate

# A unit of `cost` takes about ten memory mappings, and Linux allows a process 65,530.
_COST_KEPT = 2048

# With their costs; the least recently used first.
PROGRAMS: dict[tuple[Structure, Placement], tuple[Any, int]] = {}
_lock = threading.Lock()


def program(structure: Structure, placement: Placement, names: Sequence[str]) -> Any:
    """`evaluate`, of an array for each of the groups. `names` label the steps of a new program."""
    with _lock:
        if (entry := PROGRAMS.pop((structure, placement), None)) is None:
            entry = _compile(structure, placement, names), structure.cost
            total = entry[1] + sum(old for _, old in PROGRAMS.values())
            while PROGRAMS and total > _COST_KEPT:
                total -= PROGRAMS.pop(next(iter(PROGRAMS)))[1]
        PROGRAMS[structure, placement] = entry
        return entry[0]


def _compile(structure: Structure, placement: Placement, names: Sequence[str]) -> Any:
    groups = structure.groups()

    def graph(*given: Any) -> Arrays:
        return evaluate(structure, names, homes(dict(zip(groups, given, strict=True))))

    options = compiler_options(placement.platform)
    jitted = jax.jit(graph, out_shardings=placement.whole, compiler_options=options)
    forms = (placement.placed(stacked_form(structure.forms[g[0]], len(g))) for g in groups)
    shapes = (jax.ShapeDtypeStruct(f.shape, f.dtype, sharding=f.sharding) for f in forms)
    return jitted.lower(*shapes).compile()
