"""The function of `gg.to_jax`, for one choice of the tensors that are passed to it."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from ggnb._backends.jax import indices, views
from ggnb._backends.jax.arguments import is_whole
from ggnb._backends.jax.holding import converted, held_types
from ggnb._backends.jax.keys import key_of
from ggnb._backends.jax.namespace import JaxNamespace
from ggnb._backends.jax.settings import Mode, axes_of, numpys_rules, varying
from ggnb._backends.jax.stacks import Home, homes
from ggnb._backends.jax.structure import lower
from ggnb._backends.jax.tracing import Arrays, evaluate
from ggnb._backends.plan import Plan
from ggnb._backends.run import computable
from ggnb._core import LEAF, Error, Graph, Layout, Tensor, printable
from ggnb.ops._copies import cpy
from ggnb.ops._namespace import Packed

Rows = tuple[Tensor, ...]  # one tensor, or those of a stack


class Source(NamedTuple):
    """What is known of an array before tracing. Of two sources for a tensor, the later counts."""

    rows: Rows
    dtype: Any  # None for zeros
    is_passed: bool  # and not the graph's own


class Output(NamedTuple):
    tensor: Tensor
    owner: Tensor  # of the version of its buffer that is wanted


def planned(graph: Graph, outputs: Mapping[str, Output], known: Collection[Tensor]) -> Plan:
    """An output may be a given buffer, too."""
    wanted = dict.fromkeys(output.owner for output in outputs.values())
    plan = computable(Plan.of(graph, wanted, known))
    given = dict.fromkeys([*plan.given, *(owner for owner in wanted if owner not in plan.kept)])
    return dataclasses.replace(plan, given=tuple(given), kept=frozenset(wanted))


class Call:
    def __init__(
        self,
        graph: Graph,
        outputs: Mapping[str, Output],
        rounding: str | None,
        sources: Sequence[Source],
        x64: bool,  # tells calls apart: the held types depend on it
    ) -> None:
        self.outputs, self.sources = outputs, sources
        self.places: dict[Tensor, tuple[int, int]] = {}  # each owner's source, and its row there
        edits = []
        for number, (rows, _, is_passed) in sorted(
            enumerate(sources), key=lambda s: s[1].is_passed
        ):
            for row, tensor in enumerate(rows):
                owner = tensor.owner
                if is_passed and not is_whole(tensor):  # the rest of its buffer is as before
                    owner = Tensor(LEAF, Layout.dense(tensor.layout.type, tensor.ne))
                    edits.append(cpy(owner, tensor))
                self.places[owner] = number, row
        plan = planned(graph, outputs, self.places)
        used = {*plan.given, *plan.steps}
        edits = [edit for edit in edits if edit.over in used]
        values = (edit.src[0] for edit in edits if edit.src[0])
        self.plan = plan = dataclasses.replace(plan, given=(*values, *plan.given))
        for owner in plan.given:
            if owner not in self.places:
                key = key_of(graph, owner)
                raise Error(
                    f"{printable(key)} has no values. Pass an array of shape {owner.shape}: "
                    f"f({{{key!r}: array}})."
                )

        unpacked = [t for t in plan.given if self._is_unpacked(t)]
        tensors = [output.tensor for output in outputs.values()]
        self.held = held_types(plan, edits, tensors, set(unpacked), rounding)
        forms = [views.owners_form(owner, self.held) for owner in plan.given]
        self.lowered = lower(plan, forms, Mode(rounding, differentiable=True), self.held, edits)
        self.jitted = jax.jit(self._graph)

    def _is_unpacked(self, owner: Tensor) -> bool:
        source = self.sources[self.places[owner][0]]
        return source.dtype is not None and source.dtype != owner.layout.type.dtype

    def __call__(self, arrays: Sequence[Any]) -> dict[str, Any]:
        outputs, verdicts = self.jitted(arrays)
        if not any(isinstance(verdict, jax.core.Tracer) for verdict in verdicts.values()):
            indices.raise_first(self.plan, self.lowered.checks, homes(verdicts))
        return dict(outputs)

    def _graph(self, arrays: Sequence[Any]) -> Any:
        """On a mesh's explicit axes too, it is XLA that works out the communication."""
        meshes = [jax.typeof(array).sharding.mesh for array in jax.tree.leaves(arrays)]
        mesh = max([*meshes, jax.sharding.get_abstract_mesh()], key=lambda mesh: mesh.size)
        axes = frozenset().union(*map(axes_of, jax.tree.leaves(arrays)))
        mode = self.lowered.structure.mode._replace(
            sharded=bool(mesh.auto_axes or mesh.explicit_axes),
            varying=tuple(axis for axis in mesh.axis_names if axis in axes),
        )
        with numpys_rules():
            if not mesh.explicit_axes:
                return self._computed(mode, arrays)
            whole = NamedSharding(mesh, PartitionSpec())
            automatic = jax.sharding.auto_axes(axes=mesh.explicit_axes, out_sharding=whole)
            return automatic(lambda arrays: self._computed(mode, arrays))(arrays)

    def _computed(self, mode: Mode, arrays: Sequence[Any]) -> tuple[dict[str, Any], Arrays]:
        structure, numbers, names, checks = self.lowered
        xp = JaxNamespace(np.float32, mode)
        xp.rule = "reference"  # as `gg.run` quantises what it is given
        buffers = self._given(xp, arrays)
        results = evaluate(structure._replace(mode=mode), names, buffers)
        buffers |= homes(results)
        made = set(checks.values())
        verdicts = {group: array for group, array in results.items() if group[0] in made}
        # A program cannot raise, and XLA would go on with the nearest index.
        failed = jnp.array([verdict[..., 0].any() for verdict in verdicts.values()]).any()
        outputs = {}
        for key, (tensor, owner) in self.outputs.items():
            layout = views.retyped(tensor.layout, self.held.get(owner))
            values = views.read(buffers[numbers[owner]].get(), layout)
            if layout.type.quantised:
                values = xp.decode(Packed(layout.type, values))
            if verdicts and not layout.type.integer:
                values = values * jnp.where(failed, np.nan, 1).astype(values.dtype)
            outputs[key] = values.reshape(tensor.shape)
        return outputs, verdicts

    def _given(self, xp: JaxNamespace, arrays: Sequence[Any]) -> dict[int, Home]:
        fitted: dict[tuple[int, views.Form], Any] = {}
        buffers = {}
        pairs = zip(self.plan.given, self.lowered.structure.forms, strict=True)
        for number, (owner, form) in enumerate(pairs):
            source, row = self.places[owner]
            rows, _, is_passed = self.sources[source]
            if (source, form) not in fitted:
                shape = (len(rows), *form.shape) if len(rows) > 1 else form.shape
                array, own = arrays[source], owner.layout.type
                if array is None or not array.size:
                    array = jnp.zeros(shape, form.dtype)
                if not is_passed:  # or XLA would decode a constant while it compiles
                    array = lax.optimization_barrier(array)
                array = converted(xp, array, own, self.held.get(owner, own)).reshape(shape)
                fitted[source, form] = varying(array, xp.mode.varying)
            buffers[number] = Home(fitted[source, form], row if len(rows) > 1 else None)
        return buffers
