"""The form of a GRPH record that `gg.save` writes: ggnb's own graph, field by field."""

from collections.abc import Mapping
from typing import Any

from ggnb._core import Graph
from ggnb._core.tensor import LEAF, Tensor
from ggnb._formats.ggtrace.origins import read_origin, saved_origin
from ggnb._formats.ggtrace.plain import decode, encode, expect, text
from ggnb._formats.ggtrace.table import Table, checked
from ggnb.ops._recorded import interpret_named


def describe(graph: Graph) -> dict[str, Any]:
    indices: dict[Any, Any] = {None: None, **graph.index.of}
    types = {tensor.layout.type for tensor in graph}
    return {
        "nodes": len(graph.nodes),
        "types": dict(sorted((type.name, [type.block, type.size]) for type in types)),
        "outputs": [indices[output] for output in graph.outputs],
        "gradients": list(graph.index.gradients.items()),
        "tensors": [_entry(tensor, indices) for tensor in graph],
    }


def _entry(tensor: Tensor, indices: Mapping[Any, Any]) -> dict[str, Any]:
    usual = tuple(source and source.owner for source in tensor.src)
    entry = {
        "name": tensor.name,
        "op": tensor.op,
        "type": tensor.type,
        "ne": encode(list(tensor.ne)),
        "nb": encode(list(tensor.nb)),
        "offset": int(tensor.layout.offset) or None,
        "src": [indices[source] for source in tensor.src] or None,
        "reads": None if tensor.reads == usual else [indices[owner] for owner in tensor.reads],
        "alias": indices[tensor.alias],
        "over": indices[tensor.over],
        "params": encode(tensor.params) or None,
        "flags": sorted(tensor.flags) or None,
        "opaque": tensor.opaque,
        **saved_origin(tensor.origin),
        "backend": tensor.backend,
    }
    return {key: value for key, value in entry.items() if value is not None}


class PureTable(Table):
    def find_outputs(self) -> list[int]:
        return expect(self.content["outputs"], list)

    def make(self, index: int) -> Tensor:
        entry = self.entries[index]
        op, layout = text(entry["op"]), self.layout(entry)
        src = tuple(None if slot is None else self.get(slot) for slot in entry.get("src", ()))
        params = {text(name): decode(value) for name, value in entry.get("params", {}).items()}
        if "opaque" in entry:
            opaque: str | None = text(entry["opaque"])
        else:
            known, opaque = interpret_named(op, params, src, layout)
            params = params if opaque else known
        if "illegal" in entry:
            self.illegal[index] = text(entry["illegal"])
        if "missing" in entry:
            self.reasons[index] = text(entry["missing"])
            if entry.get("left_out"):
                self.left_out.add(index)
        tensor = Tensor(
            op,
            layout,
            src,
            params=params,
            reads=tuple(map(self._owner, entry.get("reads", ()))),
            alias=self._owner(entry.get("alias")),
            over=self._owner(entry.get("over")),
            opaque=opaque,
            origin=read_origin(entry),
            **self.common(entry),
        )
        if (tensor.over and (tensor.alias or op == LEAF)) or (index >= self.nodes and op != LEAF):
            raise ValueError(f"tensor {index} is at once a node and a leaf, or a view and a write")
        return checked(tensor)

    def _owner(self, index: Any) -> Tensor | None:
        owner = None if index is None else self.get(index)
        if owner and owner.alias:
            raise ValueError(f"tensor {index} is a view, and owns no buffer")
        return owner
