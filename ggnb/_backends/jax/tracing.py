"""A Structure as JAX operations. `gg.run` compiles this, and `gg.to_jax` hands it to the user."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ggnb._backends.jax import indices, kernel
from ggnb._backends.jax.repeats import Loop
from ggnb._backends.jax.settings import varying
from ggnb._backends.jax.stacks import Home, Picked, homes, stacked
from ggnb._backends.jax.structure import Group, Structure
from ggnb._core import printable

Arrays = dict[Group, Any]


def evaluate(structure: Structure, names: Sequence[str], given: Mapping[int, Home]) -> Arrays:
    """The arrays that hold the kept buffers that are computed."""
    steps, first = structure.steps, len(structure.forms)
    last_use = {n: place for place, step in enumerate(steps) for n in step.operands}
    last_use |= dict.fromkeys(structure.kept, len(steps))
    loops = {loop.start: loop for loop in structure.loops}
    arrays: Arrays = {}
    buffers, place = dict(given), 0
    while place < len(steps):
        if loop := loops.get(place):
            inside = range(first + loop.start, first + loop.stop)
            needed = [number for number in inside if last_use.get(number, 0) >= loop.stop]
            made = _Scan(structure, names, loop, buffers, needed).results()
            place = loop.stop
        else:
            operands = [None if n is None else buffers[n].get() for n in steps[place].operands]
            made = {(first + place,): _step(structure, names, place, operands)}
            place += 1
        arrays |= made
        buffers |= homes(made)
    return {group: a for group, a in arrays.items() if not structure.kept.isdisjoint(group)}


def _step(structure: Structure, names: Sequence[str], place: int, operands: Sequence[Any]) -> Any:
    code, _, form = structure.steps[place]
    *read, over = operands
    with jax.named_scope(printable(names[place])):
        if isinstance(code, indices.Rule):
            return indices.verdict(read[0], code)
        return kernel.traced(code, form, structure.mode)(tuple(read), over)


# Gives an operand, from the turn's slices of the scanned arrays and its buffers by offset.
_Source = Callable[[Sequence[Any], Mapping[int, Any]], Any]


class _Scan:
    """One loop. Inside it, a buffer is known by its offset from the first that the turn makes."""

    def __init__(
        self,
        structure: Structure,
        names: Sequence[str],
        loop: Loop,
        buffers: Mapping[int, Home],
        needed: Sequence[int],
    ) -> None:
        self.structure, self.names, self.loop, self.buffers = structure, names, loop, buffers
        self.first = len(structure.forms) + loop.start
        self.scanned: list[Any] = []
        self.carried: dict[int, Any] = {}  # the buffers of earlier turns, as they start out
        self.sources = {
            (place, slot): self._source(place, slot, column)
            for place, slot, column in structure.columns(loop)
        }
        self.needed: dict[int, list[int]] = {}  # after the loop, by offset
        for number in needed:
            self.needed.setdefault((number - self.first) % loop.period, []).append(number)

    def _scanning(self, array: Any) -> int:
        self.scanned.append(array)
        return len(self.scanned) - 1

    def _source(self, place: int, slot: int, column: Group) -> _Source:
        structure, offset = self.structure, column[0] - self.first
        if column[-1] >= self.first:
            for earlier in range(offset, 0, self.loop.period):
                self.carried[earlier] = self.buffers[self.first + earlier].get()
            return lambda xs, near: near[offset]
        if len(set(column)) == 1:
            array = self.buffers[column[0]].get()
            return lambda xs, near: array
        if structure.stay_apart(place, slot, column):
            apart = tuple(self.buffers[number].get() for number in column)
            turn = self._scanning(np.arange(len(column), dtype=np.int32))
            return lambda xs, near: Picked(apart, xs[turn])
        stack, rows = stacked([self.buffers[number] for number in column])
        # Were a turn to index the stack, its gradient would be as large as the stack.
        has_gradient = structure.mode.differentiable and stack.dtype != np.uint8
        is_picked = structure.are_weights(place, slot, column) and not has_gradient
        if not is_picked and rows == list(range(len(stack))):
            whole = self._scanning(stack)
            return lambda xs, near: xs[whole]
        row = self._scanning(np.array(rows, np.int32))
        if is_picked:
            return lambda xs, near: Picked(stack, xs[row])
        return lambda xs, near: lax.dynamic_index_in_dim(stack, xs[row], keepdims=False)

    def results(self) -> Arrays:
        """A result that every turn hands on is scan's output. The others are written to rows."""
        start, period, turns = self.loop
        mode, stores, rows = self.structure.mode, {}, {}
        for offset, numbers in self.needed.items():
            if len(numbers) < turns:
                # A turn writes the row of the next that counts; after the last, a spare one.
                row = np.searchsorted(numbers, self.first + offset + period * np.arange(turns))
                shape, dtype, _ = self.structure.steps[start + offset].form
                stores[offset] = jnp.zeros((row[-1] + 1, *shape), dtype)
                rows[offset] = self._scanning(row.astype(np.int32))

        def turn(state: Any, xs: Sequence[Any]) -> tuple[Any, Any]:
            near = self._buffers_of_turn(state[0], xs)
            carried = {offset: near[offset + period] for offset in self.carried}
            stored = {
                offset: lax.dynamic_update_index_in_dim(store, near[offset], xs[rows[offset]], 0)
                for offset, store in state[1].items()
            }
            outputs = {offset: near[offset] for offset in self.needed if offset not in stores}
            return varying((carried, stored), mode.varying), outputs

        # A gradient then keeps each turn's input, and none of its decoded weights.
        body = jax.checkpoint(turn, prevent_cse=False) if mode.differentiable else turn
        state = varying((self.carried, stores), mode.varying)
        (_, stores), outputs = lax.scan(body, state, self.scanned, length=turns)
        for offset, store in stores.items():
            count = len(self.needed[offset])
            outputs[offset] = store[0] if count == 1 else store[:count]
        return {tuple(self.needed[offset]): array for offset, array in outputs.items()}

    def _buffers_of_turn(self, carried: Mapping[int, Any], xs: Sequence[Any]) -> dict[int, Any]:
        near = dict(carried)
        for offset in range(self.loop.period):
            place = self.loop.start + offset
            slots = range(len(self.structure.steps[place].operands))
            sources = (self.sources.get((place, slot)) for slot in slots)
            operands = [source(xs, near) if source else None for source in sources]
            near[offset] = _step(self.structure, self.names, place, operands)
        return near
