"""Makes graphs on a device, by setting their tensors' fields, and computes them."""

import ctypes as c
import os
from typing import Any

from .calls import SCOPE, SIZE, ContextParams, GgufParams, Refusal, Tensor, call, library_of
from .device import Device
from .names import Names

_WEIGHTS = 1  # GGML_BACKEND_BUFFER_USAGE_WEIGHTS
_LEAF: dict[str, Any] = {"op": "NONE", "family": None, "src": [], "view": None}
_NO_ROOM = "has no room on its device for this graph"
# A Vulkan driver may touch buffers that earlier kernels were bound to, and Mesa's then corrupts the
# heap if they are gone. So up to this many bytes of a device's memory are freed late.
_RETIRED = 2**29


class Graphs:
    """A device, and the graph that is on it. The public methods are the parent's requests."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.names = Names(library_of(call("ggml_op_name", 0)))
        self.graph = 0
        self.weights: dict[Any, int] = {}  # which stay from graph to graph
        self.tensors: list[Any] = []
        self.buffers: list[int] = []  # those of the leaves and of the nodes
        self.contexts: list[int] = []
        self.memory: list[tuple[str, int, int]] = []  # how to free it, what it is, and its size
        self.built: Any = None  # what the graph was made of

    def has(self, functions: list[str]) -> list[bool]:
        return [hasattr(SCOPE, name) for name in functions]

    def open_model(self, path: str) -> None:
        """Shows the recorder a GGUF, so that it refers to the weights and does not copy them."""
        call("gguf_free", call("gguf_init_from_file", os.fsencode(path), GgufParams(True, None)))

    def refusals(self, specs: list[dict[str, Any]]) -> list[str | None]:
        """For each tensor, what is lacking: "type", "op", "operand" or "support"."""
        context, made = self._context(len(specs)), list[Any]()
        lacks: list[str | None] = []
        for spec in specs:
            lack = None
            if self._type(spec) is None:
                lack = "type"
            elif None in self._op(spec):
                lack = "op"
            elif any(s is not None and lacks[s] == "type" for s in spec["src"][: spec["operands"]]):
                lack = "operand"
            # What is refused is a leaf to the nodes that follow.
            leaf = _LEAF if lack else {}
            tensor = None if lack == "type" else self._tensor(context, spec | leaf, made)
            made.append(tensor)
            if not lack and spec["computes"]:
                lack = None if self.device.supports(tensor or 0) else "support"
            lacks.append(lack)
        call("ggml_free", self.contexts.pop())
        return lacks

    def build(self, specs: list[dict[str, Any]], threads: int, reuse: bool) -> list[int]:
        """Make and allocate a graph. Gives the leaves that wait for their values.

        With `reuse`, ggml's allocator lets nodes share memory, as it does in a real program.
        """
        self.device.set_threads(threads)
        if self.built == (specs, reuse):
            return [n for n, spec in enumerate(specs) if spec["op"] == "NONE" and not spec["key"]]
        self._clear()
        leaves, nodes = self._context(len(specs)), self._context(len(specs))
        new = [s["key"] for s in specs if s["key"] and s["key"] not in self.weights]
        lasting = self._context(len(new), lasting=True) if new else 0
        waiting = []
        for number, spec in enumerate(specs):
            if (tensor := self.weights.get(spec["key"])) is None:
                context = lasting if spec["key"] else leaves if spec["op"] == "NONE" else nodes
                tensor = self._tensor(context, spec, self.tensors)
                waiting += [number] if spec["op"] == "NONE" else []
            self.tensors.append(tensor)
        for number in waiting:
            if repacking := specs[number]["repacking"]:
                self._repack(number, repacking[0], repacking[1], lasting=bool(specs[number]["key"]))
        if new:
            call("ggml_backend_buffer_set_usage", self._allocate(lasting, lasting=True), _WEIGHTS)
            self.weights |= {specs[n]["key"]: self.tensors[n] for n in waiting if specs[n]["key"]}
        self.buffers = [self._allocate(leaves)]
        self.graph = call("ggml_new_graph_custom", nodes, len(specs), 0)
        for tensor in self.tensors:
            call("ggml_build_forward_expand", self.graph, tensor)
        self.buffers += self._allocate_shared() if reuse else [self._allocate(nodes)]
        for tensor in self.tensors:
            if not (fields := Tensor.from_address(tensor)).buffer and fields.view_src:
                call("ggml_backend_view_init", tensor)
        self.built = specs, reuse
        return waiting

    def clear(self, fill: int) -> None:
        """Zero the leaves that are no weights, and fill the nodes' memory with a byte."""
        for number, buffer in enumerate(self.buffers):
            call("ggml_backend_buffer_clear", buffer, fill if number else 0)

    def set(self, number: int, offset: int, raw: Any) -> None:
        call("ggml_backend_tensor_set", self.tensors[number], raw, offset, len(raw))

    def get(self, number: int, size: int) -> Any:
        raw = c.create_string_buffer(size)
        call("ggml_backend_tensor_get", self.tensors[number], raw, 0, size)
        return raw

    def compute(self) -> int:
        return int(
            call("ggml_backend_graph_compute", self.device.backend, self.graph, returns=c.c_int)
        )

    def _type(self, spec: dict[str, Any]) -> int | None:
        name, block, size = spec["type"]
        if (number := self.names.number("type", name)) is None:
            return None
        sizes = (call(f"ggml_{n}_size", number, returns=SIZE) for n in ("blck", "type"))
        return number if tuple(sizes) == (block, size) else None

    def _op(self, spec: dict[str, Any]) -> list[Any]:
        """Its number, and that of its variant if it is a UNARY or a GLU."""
        if not (family := spec["family"]):
            return [self.names.number("op", spec["op"])]
        variant = self.names.number(f"{family.lower()}_op", spec["op"])
        return [self.names.number("op", family), variant]

    def _tensor(self, context: int, spec: dict[str, Any], earlier: list[Any]) -> int:
        address: int = call("ggml_new_tensor_4d", context, self._type(spec), *spec["ne"])
        call("ggml_set_name", address, spec["name"])
        tensor = Tensor.from_address(address)
        c.memmove(tensor.op_params, spec["op_params"], len(spec["op_params"]))
        tensor.op, *variant = self._op(spec)
        tensor.op_params[: len(variant)] = variant
        tensor.nb[:], tensor.flags = spec["nb"], spec["flags"]
        for slot, source in enumerate(spec["src"]):
            if source is not None:
                tensor.src[slot] = earlier[source] if slot < spec["operands"] else address
        if spec["view"] is not None:
            tensor.view_src, tensor.view_offs = earlier[spec["view"]], spec["offset"]
        return address

    def _context(self, tensors: int, lasting: bool = False) -> int:
        size = (tensors + 1) * call("ggml_tensor_overhead", returns=SIZE)
        size += call("ggml_graph_overhead_custom", tensors, 0, returns=SIZE)
        context: int = call("ggml_init", ContextParams(size, None, True))
        self.contexts += [] if lasting else [context]
        return context

    def _allocate(self, context: int, lasting: bool = False) -> int:
        call("ggml_new_tensor_1d", context, 0, 1)  # ggml makes no buffer for empty tensors alone
        buffer: int = call("ggml_backend_alloc_ctx_tensors", context, self.device.backend)
        if not buffer:
            raise Refusal(_NO_ROOM)
        if not lasting:
            size = call("ggml_backend_buffer_get_size", buffer, returns=SIZE)
            self.memory.append(("ggml_backend_buffer_free", buffer, size))
        return buffer

    def _repack(self, number: int, name: str, users: list[int], lasting: bool) -> None:
        """Give a weight memory of a special kind, if the device has that and its users can run."""
        if not (kind := self.device.extra_buffer_type(name)):
            return
        weight = Tensor.from_address(address := self.tensors[number])
        size = call("ggml_backend_buft_get_alloc_size", kind, address, returns=SIZE)
        if not (buffer := call("ggml_backend_buft_alloc_buffer", kind, size)):
            raise Refusal(_NO_ROOM)
        weight.buffer = buffer
        fits = all(self.device.supports(self.tensors[user]) for user in users)
        weight.buffer = None
        if not fits:
            call("ggml_backend_buffer_free", buffer)
            return
        call("ggml_backend_buffer_set_usage", buffer, _WEIGHTS)
        start = call("ggml_backend_buffer_get_base", buffer)
        call("ggml_backend_tensor_alloc", buffer, address, start)
        self.memory += [] if lasting else [("ggml_backend_buffer_free", buffer, size)]

    def _allocate_shared(self) -> list[int]:
        kind = call("ggml_backend_get_default_buffer_type", self.device.backend)
        allocator = call("ggml_gallocr_new", kind)
        given = {Tensor.from_address(tensor).buffer for tensor in self.tensors}
        if not call("ggml_gallocr_alloc_graph", allocator, self.graph, returns=c.c_bool):
            raise Refusal(_NO_ROOM)
        size = call("ggml_gallocr_get_buffer_size", allocator, 0, returns=SIZE)
        self.memory.append(("ggml_gallocr_free", allocator, size))
        return list({Tensor.from_address(tensor).buffer for tensor in self.tensors} - given)

    def _clear(self) -> None:
        while sum(size for _, _, size in self.memory) > _RETIRED * (not self.device.is_cpu):
            call(*self.memory.pop(0)[:2])
        while self.contexts:
            call("ggml_free", self.contexts.pop())
        self.tensors, self.built = [], None
