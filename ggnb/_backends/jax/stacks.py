"""Buffers that lie in stacks, and the weights of a loop's turn."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Home(NamedTuple):
    """Where a buffer lies: it is an array, or one row of it."""

    array: Any
    row: int | None = None

    def get(self) -> Any:
        if self.row is None:
            return self.array
        return lax.index_in_dim(self.array, self.row, keepdims=False)


def homes(arrays: Mapping[tuple[int, ...], Any]) -> dict[int, Home]:
    """Each buffer's home, from arrays by the buffers that they hold."""
    return {
        number: Home(array, row if len(group) > 1 else None)
        for group, array in arrays.items()
        for row, number in enumerate(group)
    }


def stacked(members: Sequence[Home]) -> tuple[Any, list[int]]:
    """An array that has these buffers as rows, and which rows. It is a copy only if it must be."""
    first = members[0].array
    rows = [home.row for home in members if home.array is first and home.row is not None]
    if len(rows) == len(members):
        return first, rows
    distinct = {(id(home.array), home.row): home for home in members}
    places = {key: place for place, key in enumerate(distinct)}
    parts = [
        run[0].array[None] if run[0].row is None else run[0].array[run[0].row :][: len(run)]
        for run in _neighbours(distinct.values())
    ]
    return jnp.concatenate(parts), [places[id(home.array), home.row] for home in members]


def _neighbours(members: Iterable[Home]) -> list[list[Home]]:
    """Cut into runs of rows that follow each other in one array."""

    def key(item: tuple[int, Home]) -> tuple[int, int]:
        return id(item[1].array), (item[1].row or 0) - item[0]

    return [[home for _, home in run] for _, run in itertools.groupby(enumerate(members), key)]


@functools.partial(jax.tree_util.register_dataclass, data_fields=["rows", "index"], meta_fields=[])
@dataclass(frozen=True)
class Picked:
    """`rows[index]`, of which a product copies no more than it reads: a panel, or one expert."""

    rows: Any  # a stack, or a tuple of arrays
    index: Any

    @property
    def is_stack(self) -> bool:
        return not isinstance(self.rows, tuple)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.rows.shape[1:] if self.is_stack else self.rows[0].shape)

    def __getitem__(self, key: tuple[Any, ...]) -> Any:
        return self.rows[self.index, *key]

    def apply(self, function: Callable[[Any], Any]) -> Any:
        if not self.is_stack:
            return lax.switch(self.index, [functools.partial(function, row) for row in self.rows])
        return function(lax.dynamic_index_in_dim(self.rows, self.index, keepdims=False))

    def panel(self, start: Any, height: int, axis: int) -> Any:
        starts, sizes = [jnp.zeros_like(self.index)] * len(self.shape), list(self.shape)
        starts[axis], sizes[axis] = start.astype(self.index.dtype), height
        return lax.dynamic_slice(self.rows, [self.index, *starts], [1, *sizes])[0]
