"""Steps compiled into one XLA program, and the cache of programs by structure."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ggnb._backends.jax.indices import Check, Rule, verdict
from ggnb._backends.jax.kernel import Kernel, traced
from ggnb._backends.jax.placement import Form, Placement
from ggnb._backends.jax.settings import compiler_options
from ggnb._core.errors import printable
from ggnb._core.tensor import Tensor

# A unit of `cost` takes about ten memory mappings, and Linux allows a process 65,530.
_COST_KEPT = 2048


class _Step(NamedTuple):
    """Buffers are numbered: the given ones, then one for each step."""

    kernel: Kernel
    reads: tuple[int | None, ...]
    over: int | None


class Structure(NamedTuple):
    """All that a program depends on. Names and values are no part of it."""

    forms: tuple[Form, ...]
    steps: tuple[_Step, ...]
    kept: tuple[int, ...]
    rules: tuple[tuple[int, Rule], ...]  # for the indices in these buffers
    rounding: str
    placement: Placement

    @staticmethod
    def of(
        given: dict[Tensor, Form],
        nodes: Sequence[Tensor],
        kept: Sequence[Tensor],
        checks: Sequence[Check],
        rounding: str,
        placement: Placement,
    ) -> "Structure":
        numbers: dict[Tensor | None, int] = {owner: n for n, owner in enumerate((*given, *nodes))}
        steps = tuple(
            _Step(Kernel.of(node), tuple(map(numbers.get, node.reads)), numbers.get(node.over))
            for node in nodes
        )
        results = tuple(numbers[node] for node in kept)
        rules = tuple((numbers[check.owner], check.rule) for check in checks)
        return Structure(tuple(given.values()), steps, results, rules, rounding, placement)


_programs: dict[Structure, tuple[Any, int]] = {}  # with their costs; the least recently used first
_lock = threading.Lock()


def cost(kernels: Sequence[Kernel]) -> int:
    """Roughly how much code XLA makes: nodes that share a kernel share most of theirs."""
    return len(set(kernels)) + len(kernels) // 4


def program(structure: Structure, names: Sequence[str]) -> Any:
    """`f(*given) -> (kept buffers, index verdicts)`. `names` label the steps of a new program."""
    with _lock:
        if (entry := _programs.pop(structure, None)) is None:
            entry = _compile(structure, names), cost([step.kernel for step in structure.steps])
            total = entry[1] + sum(old for _, old in _programs.values())
            while _programs and total > _COST_KEPT:
                total -= _programs.pop(next(iter(_programs)))[1]
        _programs[structure] = entry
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
