"""Calls a build of ggml for the process that started it.

It runs as a script, with the two pipes that it listens and answers on. To start quickly it imports
nothing of ggnb's, and little else. Each message is a length, marshalled values, and raw bytes.
"""

import ctypes as c
import marshal
import os
import resource
import struct
import sys
from typing import Any

FRAME = struct.Struct("<QQ")  # the lengths of a message's values and of its raw bytes
ABORT = "ggml aborts: "  # starts the line of the child's output that has ggml's last words

_POINTER, _SIZE = c.c_void_p, c.c_size_t
_MOST_NAMES = 512  # far more than any of ggml's tables has
_WEIGHTS, _CPU = 1, 0  # GGML_BACKEND_BUFFER_USAGE_WEIGHTS, GGML_BACKEND_DEVICE_TYPE_CPU
_SET_DEATH_SIGNAL, _SIGKILL = 1, 9
# A Vulkan driver may touch buffers that earlier kernels were bound to, and Mesa's then corrupts the
# heap if they are gone. So up to this many bytes of a device's memory are freed late.
_RETIRED = 2**29


class Tensor(c.Structure):
    """The fields before the name, whose length differs between builds."""

    _fields_ = (
        ("type", c.c_int),
        ("buffer", _POINTER),
        ("ne", c.c_int64 * 4),
        ("nb", _SIZE * 4),
        ("op", c.c_int),
        ("op_params", c.c_int32 * 16),
        ("flags", c.c_int32),
        ("src", _POINTER * 10),
        ("view_src", _POINTER),
        ("view_offs", _SIZE),
        ("data", _POINTER),
    )


class ContextParams(c.Structure):
    _fields_ = (("size", _SIZE), ("memory", _POINTER), ("no_alloc", c.c_bool))


class GgufParams(c.Structure):
    _fields_ = (("no_alloc", c.c_bool), ("context", _POINTER))


class Refusal(Exception):
    """Completes "The build …"."""


# Calls go through the global scope, where a preloaded library comes first.
_SCOPE = c.CDLL(None)


def call(name: str, *arguments: Any, returns: Any = _POINTER) -> Any:
    """Whole numbers and pointers are passed alike, as 64 bits."""
    try:
        function = getattr(_SCOPE, name)
    except AttributeError:
        raise Refusal(f"has no {name}, so it is too old for ggnb") from None
    function.restype = returns
    return function(*(c.c_int64(a) if isinstance(a, int) else a for a in arguments))


def text(name: str, *arguments: Any) -> str:
    return str(call(name, *arguments, returns=c.c_char_p).decode(errors="replace"))


def library_of(address: int | None) -> str | None:
    """The loaded file that an address lies in."""
    info = (_POINTER * 4)()
    found = call("dladdr", address or 0, info, returns=c.c_int)
    return os.fsdecode(c.string_at(info[0])) if found else None


def load(path: str) -> None:
    try:
        c.CDLL(path, c.RTLD_GLOBAL)
    except OSError as error:
        raise Refusal(f"cannot be loaded: {error}") from None


def address_of(function: Any) -> int | None:
    return c.cast(function, _POINTER).value


@c.CFUNCTYPE(None, c.c_char_p)  # type: ignore[untyped-decorator]
def on_abort(message: bytes) -> None:
    """In one write, where ggml's own would mix those of several threads."""
    os.write(2, b"\n" + ABORT.encode() + message.replace(b"\n", b" ") + b"\n")


class Names:
    """The numbers that this build gives to ops and types.

    ggml does not say how long its tables are. They end where an entry is no text of the library's.
    """

    def __init__(self, library: str | None) -> None:
        self.library = library
        self.known: dict[tuple[str, str], int | None] = {}

    def number(self, table: str, name: str) -> int | None:
        if (table, name) not in self.known:
            self.known[table, name] = self._find(table, name.encode())
        return self.known[table, name]

    def _find(self, table: str, name: bytes) -> int | None:
        if table != "type" and not hasattr(_SCOPE, f"ggml_{table}_name"):
            return None
        for number in range(_MOST_NAMES):
            entry = self._type(number) if table == "type" else call(f"ggml_{table}_name", number)
            if entry and library_of(entry) == self.library:
                if c.string_at(entry) == name:
                    return number
            elif entry or table != "type":  # a type that was removed has no name
                break
        return None

    def _type(self, number: int) -> int | None:
        first, second = (call("ggml_get_type_traits", n) for n in (0, 1))
        entry = first + number * (second - first)
        return _POINTER.from_address(entry).value if library_of(entry) == self.library else 1


class Ggml:
    """One device of the build, and the graph that is on it. The public methods are the requests."""

    def __init__(self) -> None:
        self.weights: dict[Any, int] = {}  # which stay from graph to graph
        self.tensors: list[Any] = []
        self.buffers: list[int] = []  # those of the leaves and of the nodes
        self.contexts: list[int] = []
        self.memory: list[tuple[str, int, int]] = []  # how to free it, what it is, and its size
        self.built: Any = None  # what the graph was made of
        self.graph = self.backend = self.device = 0
        self.names = Names(None)

    def start(self, libraries: dict[str, Any], device: str | None) -> tuple[str, str, str]:
        """Gives the device's name, and ggml's version and commit."""
        load(libraries["base"])
        base = library_of(address_of(getattr(_SCOPE, "ggml_blck_size", None)))
        if not base:
            raise Refusal("has none of ggml's functions")
        if "ggml-base" in base and not os.path.samefile(base, libraries["base"]):
            raise Refusal(f"would not be the one that runs: LD_PRELOAD brings {base}")
        self.names = Names(library_of(call("ggml_op_name", 0)))
        if hasattr(_SCOPE, "ggml_set_abort_callback"):
            call("ggml_set_abort_callback", on_abort)
        self.device = self._find_device(libraries, device)
        self.backend = call("ggml_backend_dev_init", self.device, None)
        if not self.backend:
            raise Refusal(f"cannot start its device {device}")
        release = (text(n) if hasattr(_SCOPE, n) else "" for n in ("ggml_version", "ggml_commit"))
        return text("ggml_backend_name", self.backend), next(release), next(release)

    def _find_device(self, libraries: dict[str, Any], name: str | None) -> int:
        wants_cpu = name is None or name.upper() == "CPU"
        if libraries["cpu"]:
            load(libraries["cpu"])
            if wants_cpu:  # without the registry, which would start every GPU's driver
                return int(call("ggml_backend_reg_dev_get", call("ggml_backend_cpu_reg"), 0))
        for path in libraries["registry"]:
            load(path)
        devices: list[int] = []
        for folder in (None, *libraries["folders"]) if libraries["registry"] else ():
            if folder:
                call("ggml_backend_load_all_from_path", os.fsencode(folder))
            count = call("ggml_backend_dev_count", returns=_SIZE)
            devices = [call("ggml_backend_dev_get", number) for number in range(count)]
            for device in devices:
                is_cpu = call("ggml_backend_dev_type", device, returns=c.c_int) == _CPU
                is_named = text("ggml_backend_dev_name", device).upper() == str(name).upper()
                if is_named or (wants_cpu and is_cpu):
                    # Its interface comes first in a device. ggml loads a backend out of scope.
                    load(library_of(_POINTER.from_address(device).value) or "")
                    return device
        names = dict.fromkeys(text("ggml_backend_dev_name", device) for device in devices)
        others = ", ".join(names) or ("CPU" if libraries["cpu"] else "none")
        raise Refusal(f"has no device {name or 'CPU'}. It has {others}")

    def has(self, functions: list[str]) -> list[bool]:
        return [hasattr(_SCOPE, name) for name in functions]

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
            leaf = {"op": "NONE", "family": None, "src": [], "view": None} if lack else {}
            tensor = None if lack == "type" else self._tensor(context, spec | leaf, made)
            made.append(tensor)
            if not lack and spec["computes"]:
                does = call("ggml_backend_dev_supports_op", self.device, tensor, returns=c.c_bool)
                lack = None if does else "support"
            lacks.append(lack)
        call("ggml_free", self.contexts.pop())
        return lacks

    def build(self, specs: list[dict[str, Any]], threads: int, reuse: bool) -> list[int]:
        """Make and allocate a graph. Gives the leaves that wait for their values.

        With `reuse`, ggml's allocator lets nodes share memory, as it does in a real program.
        """
        self._set_threads(threads)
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
        return int(call("ggml_backend_graph_compute", self.backend, self.graph, returns=c.c_int))

    def _set_threads(self, threads: int) -> None:
        registry = call("ggml_backend_dev_backend_reg", self.device)
        setter = call("ggml_backend_reg_get_proc_address", registry, b"ggml_backend_set_n_threads")
        if setter:
            c.CFUNCTYPE(None, _POINTER, c.c_int)(setter)(self.backend, threads)

    def _type(self, spec: dict[str, Any]) -> int | None:
        name, block, size = spec["type"]
        if (number := self.names.number("type", name)) is None:
            return None
        sizes = (call(f"ggml_{n}_size", number, returns=_SIZE) for n in ("blck", "type"))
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
        size = (tensors + 1) * call("ggml_tensor_overhead", returns=_SIZE)
        size += call("ggml_graph_overhead_custom", tensors, 0, returns=_SIZE)
        context: int = call("ggml_init", ContextParams(size, None, True))
        self.contexts += [] if lasting else [context]
        return context

    def _allocate(self, context: int, lasting: bool = False) -> int:
        call("ggml_new_tensor_1d", context, 0, 1)  # ggml makes no buffer for empty tensors alone
        buffer: int = call("ggml_backend_alloc_ctx_tensors", context, self.backend)
        if not buffer:
            raise Refusal("has no room on its device for this graph")
        if not lasting:
            size = call("ggml_backend_buffer_get_size", buffer, returns=_SIZE)
            self.memory.append(("ggml_backend_buffer_free", buffer, size))
        return buffer

    def _allocate_shared(self) -> list[int]:
        kind = call("ggml_backend_get_default_buffer_type", self.backend)
        allocator = call("ggml_gallocr_new", kind)
        given = {Tensor.from_address(tensor).buffer for tensor in self.tensors}
        if not call("ggml_gallocr_alloc_graph", allocator, self.graph, returns=c.c_bool):
            raise Refusal("has no room on its device for this graph")
        size = call("ggml_gallocr_get_buffer_size", allocator, 0, returns=_SIZE)
        self.memory.append(("ggml_gallocr_free", allocator, size))
        return list({Tensor.from_address(tensor).buffer for tensor in self.tensors} - given)

    def _clear(self) -> None:
        is_cpu = call("ggml_backend_dev_type", self.device, returns=c.c_int) == _CPU
        while sum(size for _, _, size in self.memory) > _RETIRED * (not is_cpu):
            call(*self.memory.pop(0)[:2])
        while self.contexts:
            call("ggml_free", self.contexts.pop())
        self.tensors, self.built = [], None


def serve(requests: Any, replies: Any) -> None:
    ggml, reply = Ggml(), None
    while True:
        raw = reply if isinstance(reply, c.Array) else b""
        values = marshal.dumps(None if isinstance(reply, c.Array) else reply)
        replies.writelines([FRAME.pack(len(values), len(raw)), values, raw])
        replies.flush()
        if not (frame := requests.read(FRAME.size)):
            return
        length, size = FRAME.unpack(frame)
        method, *arguments = marshal.loads(requests.read(length))
        if size:
            arguments.append(requests.read(size))
        try:
            reply = getattr(ggml, method)(*arguments)
        except Refusal as refusal:
            reply = {"refusal": str(refusal)}


if __name__ == "__main__":
    call("prctl", _SET_DEATH_SIGNAL, _SIGKILL)  # a kernel that hangs must not outlive ggnb
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with open(sys.argv[1], "rb") as incoming, open(sys.argv[2], "wb") as outgoing:
        serve(incoming, outgoing)
    os._exit(0)  # a driver's own clean-up may crash, and nothing needs it
