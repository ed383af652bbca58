"""A plan as numbered buffers, steps and loops: all that its JAX program depends on."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ggnb._backends.jax import indices, repeats, views
from ggnb._backends.jax.indices import Check, Rule
from ggnb._backends.jax.kernel import Kernel
from ggnb._backends.jax.repeats import Loop
from ggnb._backends.jax.settings import Mode
from ggnb._backends.jax.views import Form, Held
from ggnb._backends.plan import Plan
from ggnb._core import Tensor
from ggnb.ops import _traits as traits

# XLA's CPU code copies a matrix out of a stack before it multiplies by it. From this many values
# on, the copy costs more than a branch for each turn does.
_LEAST_APART = 2**16

# Buffers that lie in one array. Several are stacked along a new first axis.
Group = tuple[int, ...]


class Step(NamedTuple):
    kernel: Kernel | Rule
    operands: tuple[int | None, ...]  # the buffers read, then the one that is written over
    form: Form


class Structure(NamedTuple):
    """Buffers are numbered: the given ones, then one for each step. Names are no part of it."""

    forms: tuple[Form, ...]  # of the given buffers
    steps: tuple[Step, ...]
    loops: tuple[Loop, ...]
    kept: frozenset[int]
    mode: Mode

    def columns(self, loop: Loop) -> Iterator[tuple[int, int, Group]]:
        """For each step of a loop's first turn and each operand, the buffer of every turn."""
        for place in range(loop.start, loop.start + loop.period):
            turns = [step.operands for step in self.steps[place : loop.stop : loop.period]]
            for slot, column in enumerate(zip(*turns, strict=True)):
                if column[0] is not None:
                    yield place, slot, column

    def are_weights(self, place: int, slot: int, column: Group) -> bool:
        """Whether an operand is the weights of a product, and is given just as it is read."""
        kernel = self.steps[place].kernel
        if slot or max(column) >= len(self.forms) or isinstance(kernel, Rule):
            return False
        layout, form = kernel.held_layouts()[1], self.forms[column[0]]
        if kernel.op not in traits.PRODUCT or layout is None or not layout.size:
            return False
        return layout.fills(layout.end) and form[:2] == views.form_of(layout, layout.end)[:2]

    def stay_apart(self, place: int, slot: int, column: Group) -> bool:
        """Whether a loop takes an operand by a branch for each turn, and not from a stack."""
        if not self.mode.branches or not self.are_weights(place, slot, column):
            return False
        kernel, (shape, dtype, _) = self.steps[place].kernel, self.forms[column[0]]
        is_dense = isinstance(kernel, Kernel) and kernel.op not in traits.ROUTING
        return is_dense and dtype == np.float32 and bool(np.prod(shape) >= _LEAST_APART)

    def groups(self, among: Collection[int] | None = None) -> list[Group]:
        """The given buffers, or some of them, stacked as the loops read them. Each comes once."""
        numbers = range(len(self.forms)) if among is None else among
        homes: dict[int, Group] = {number: (number,) for number in numbers}
        for loop in self.loops:
            for place, slot, column in self.columns(loop):
                if all(n in homes for n in column) and not self.stay_apart(place, slot, column):
                    joined = tuple(itertools.chain(*dict.fromkeys(homes[n] for n in column)))
                    homes.update(dict.fromkeys(joined, joined))
        return list({group[0]: group for group in homes.values()}.values())

    @property
    def cost(self) -> int:
        """Roughly how much code XLA makes: steps that share a kernel share most of theirs."""
        traced = len(self.steps) - sum(loop.spared for loop in self.loops)
        return len({step.kernel for step in self.steps}) + traced // 4


class Lowered(NamedTuple):
    """A Structure, and what its numbers stand for in one graph."""

    structure: Structure
    numbers: Mapping[Tensor, int]  # of the owners
    names: Sequence[str]  # of the steps
    checks: Mapping[Check, int]  # the buffer of each verdict, in the order of the nodes


def lower(
    plan: Plan,
    forms: Sequence[Form],
    mode: Mode,
    held: Held | None = None,
    edits: Sequence[Tensor] = (),
) -> Lowered:
    """`forms` are those of `plan.given`.

    edits: writes that are no nodes of the graph. Each replaces the buffer that it writes over.
    """
    held = held or {}
    numbers: dict[Tensor, int] = {owner: number for number, owner in enumerate(plan.given)}
    all_forms, steps, names = list(forms), [], []
    checks = dict.fromkeys(indices.checks(plan.steps, held), 0)
    checks_of: dict[Tensor, list[Check]] = {}
    for check in checks:
        checks_of.setdefault(check.owner, []).append(check)

    def add(kernel: Kernel | Rule, used: Sequence[Tensor | None], form: Form, named: Tensor) -> int:
        steps.append(Step(kernel, tuple(numbers[t] if t else None for t in used), form))
        names.append(plan.graph.index.name(named))
        all_forms.append(form)
        return len(all_forms) - 1

    def compute(node: Tensor, owner: Tensor) -> None:
        over = all_forms[numbers[node.over]] if node.over else None
        form = Form(over.shape, over.dtype) if over else views.owners_form(node, held)
        numbers[owner] = add(Kernel.of(node, held), (*node.reads, node.over), form, owner)

    for owner in (*plan.given, *plan.steps):
        if owner not in numbers:
            compute(owner, owner)
        for edit in edits:
            if edit.over is owner:
                compute(edit, owner)
        # Indices are checked where they arise, so that the first layer is like the others.
        for check in checks_of.get(owner, ()):
            checks[check] = add(check.rule, (owner, None), indices.verdicts_form(), owner)

    kept = frozenset([*(numbers[owner] for owner in plan.kept), *checks.values()])
    loops = _loops(steps, all_forms)
    return Lowered(Structure(tuple(forms), tuple(steps), loops, kept, mode), numbers, names, checks)


def _loops(steps: Sequence[Step], forms: Sequence[Form]) -> tuple[Loop, ...]:
    if not steps:
        return ()
    operands = np.full((len(steps), max(len(step.operands) for step in steps)), -1)
    known: dict[object, int] = {}
    kinds = []
    for place, step in enumerate(steps):
        read = tuple(None if number is None else forms[number] for number in step.operands)
        kinds.append(known.setdefault((step.kernel, read), len(known)))
        operands[place, : len(read)] = [-1 if n is None else n for n in step.operands]
    return repeats.find(np.array(kinds), operands, len(forms) - len(steps))
