"""Weights that torch takes for f32 tensors, and that have values only while they are used.

Hooks alone would not do: a module may use its children's weights without calling them, and
transformers renames, stacks and splits weights as it loads them. Importing this imports torch.
"""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ggnb._core import Array
from ggnb._core.spool import Spool, is_mapped
from ggnb._core.types import dtype_named

_ATEN = torch.ops.aten
# Besides views, the ops that only move values, and so can wait until their result is used.
_MOVES = {_ATEN.cat.default, _ATEN.stack.default, _ATEN.clone.default}


class Lazy(torch.Tensor):  # type: ignore[misc]
    """`make` gives its values, from those of `parents` if it has any.

    stored: gives the same values in whatever type they are kept, if they are kept anywhere.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, like: Any, *_: Any, **__: Any) -> "Lazy":
        made: Lazy = cls._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device="cpu"
        )
        return made

    def __init__(
        self,
        like: Any,
        make: Callable[[], Any],
        parents: tuple["Lazy", ...] = (),
        is_view: bool = False,
        stored: Callable[[], Array] | None = None,
    ) -> None:
        self.make, self.parents, self.is_view, self.stored = make, parents, is_view, stored
        self._is_mapped: list[bool] = []
        self.holders = 0  # the running modules that own it
        self.kept: Any = None  # its values, while it has holders
        self.pinned: Any = None  # its values, once they have been written to

    @staticmethod
    def of(shape: tuple[int, ...], stored: Callable[[], Array]) -> "Lazy":
        like = torch.empty(shape, dtype=torch.float32, device="meta")
        is_mapped_f32: list[bool] = []  # known once it has been read

        def read() -> Array:
            array = stored()
            is_mapped_f32[:] = [array.dtype == np.float32 and is_mapped(array)]
            return array

        made = Lazy(like, lambda: as_torch(read(), np.float32).view(shape), stored=read)
        made._is_mapped = is_mapped_f32
        return made

    def dense(self) -> Any:
        """An ordinary tensor, which may lie in a read-only mapping."""
        if self.pinned is not None:
            return self.pinned
        if self.kept is not None:
            return self.kept
        values = self.make()
        if self.holders:
            self.kept = values
        return values

    def pin(self) -> Any:
        """An ordinary tensor to write to, which stays in memory."""
        if self.pinned is None:
            if self.is_view:
                self.parents[0].pin()
            self.pinned = self.make() if self.is_view else self.make().clone()
        return self.pinned

    def roots(self) -> Iterator["Lazy"]:
        """The stored tensors that it is made of."""
        if not self.parents:
            yield self
        for parent in self.parents:
            yield from parent.roots()

    def is_in_its_file(self) -> bool:
        """Whether its values may be a checkpoint's own bytes, which go if that is overwritten."""
        if self.is_view:
            return self.parents[0].is_in_its_file()
        if self.stored is None:  # see `spool_once`
            return not self.parents
        if not self._is_mapped:
            self.stored()
        return self._is_mapped[0]

    def numpy(self, *, force: bool = False) -> Any:
        return self.dense().detach().numpy()

    def tolist(self) -> Any:
        return self.dense().tolist()

    @property
    def data(self) -> Any:
        return self.detach()

    @data.setter
    def data(self, values: Any) -> None:
        if values is not self:
            self.pin().copy_(values)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        tensors = [leaf for leaf in tree_leaves(given) if isinstance(leaf, torch.Tensor)]
        if (op.is_view or op in _MOVES) and all(isinstance(tensor, Lazy) for tensor in tensors):
            return _deferred(op, given, tuple(tensors))
        for place, argument in enumerate(op._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                target = args[place] if place < len(args) else given[1].get(argument.name)
                tree_map_only(Lazy, Lazy.pin, target)
        return _applied(op, given, Lazy.dense)


class Missing(Lazy):
    """Zeros in place of a weight that a checkpoint lacks, so that a model can run to its end."""

    def __init__(self, like: Any) -> None:
        super().__init__(like, self._zeros)
        self.on_use: Callable[[], object] = lambda: None

    def _zeros(self) -> Any:
        self.on_use()
        return torch.zeros(self.shape, dtype=self.dtype)


def _deferred(op: Any, given: Any, parents: tuple[Lazy, ...]) -> Any:
    def make(place: int | None) -> Any:
        result = _applied(op, given, Lazy.dense)
        return result if place is None else result[place]

    def lazy(like: Any, place: int | None = None) -> Lazy:
        return Lazy(like, functools.partial(make, place), parents, op.is_view)

    likes = _applied(op, given, _without_values)
    if isinstance(likes, torch.Tensor):
        return lazy(likes)
    return [lazy(like, place) for place, like in enumerate(likes)]


def _applied(op: Any, given: Any, convert: Callable[[Lazy], Any]) -> Any:
    args, kwargs = tree_map_only(Lazy, convert, given)
    return op(*args, **kwargs)


def _without_values(tensor: Lazy) -> Any:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def as_torch(array: Array, dtype: Any = None) -> Any:
    """Without a copy, if the array has that type already."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(np.require(array, dtype, ["C", "ALIGNED"]))


def as_stored(tensor: Any) -> Array:
    """A tensor on the CPU as an array of the same type, which NumPy itself may lack."""
    raw = tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
    array: Array = raw.view(dtype_named(str(tensor.dtype).removeprefix("torch.")))
    return array.reshape(tuple(tensor.shape))


def stream(model: Any) -> None:
    """Have each module make its own weights once in a call, and drop them when it returns."""
    for module in model.modules():
        own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
        if weights := [weight for weight in own if isinstance(weight, Lazy)]:
            module.register_forward_pre_hook(functools.partial(_hold, weights, 1))
            module.register_forward_hook(functools.partial(_hold, weights, -1), always_call=True)


def _hold(weights: list[Lazy], change: int, *_: Any) -> None:
    for weight in weights:
        weight.holders += change
        if not weight.holders:
            weight.kept = None


def spool_once(weight: Lazy, spool: Spool) -> None:
    """Keep a weight's f32 values in a file from their first use on, if they are not in one."""
    for root in weight.roots():
        if root.stored:
            root.make, root.stored = _spooling(root.shape, root.stored, spool), None


def _spooling(shape: Any, stored: Callable[[], Array], spool: Spool) -> Callable[[], Any]:
    copy: Array | None = None

    def make() -> Any:
        nonlocal copy
        array = stored() if copy is None else copy
        if copy is None and not (array.dtype == np.float32 and is_mapped(array)):
            array = copy = spool.copy(array, np.float32)
        return as_torch(array).view(shape)

    return make
