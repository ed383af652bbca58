"""Calls a real ggml through ctypes, in a process of its own, because a failed assertion aborts.

Run with the folder of ggml's libraries; requests and replies are pickles on stdin and stdout.
"""

import ctypes as c
import pickle
import sys
from pathlib import Path


class Tensor(c.Structure):
    _fields_ = (
        ("type", c.c_int),
        ("buffer", c.c_void_p),
        ("ne", c.c_int64 * 4),
        ("nb", c.c_size_t * 4),
        ("op", c.c_int),
        ("op_params", c.c_uint8 * 64),
        ("flags", c.c_int32),
        ("src", c.c_void_p * 10),
        ("view_src", c.c_void_p),
        ("view_offs", c.c_size_t),
        ("data", c.c_void_p),
    )


class InitParams(c.Structure):
    _fields_ = (("mem_size", c.c_size_t), ("mem_buffer", c.c_void_p), ("no_alloc", c.c_bool))


class GgufParams(c.Structure):
    _fields_ = (("no_alloc", c.c_bool), ("ctx", c.POINTER(c.c_void_p)))


class Ggml:
    def __init__(self, folder):
        paths = (sorted(Path(folder).glob(f"libggml-{part}.*"))[0] for part in ("base", "cpu"))
        self.base, self.cpu = (c.CDLL(str(path), c.RTLD_GLOBAL) for path in paths)

    def call(self, name, *arguments, returns=c.c_void_p):
        function = getattr(self.base, f"ggml_{name}", None) or getattr(self.cpu, f"ggml_{name}")
        function.restype = returns
        result = function(*map(self.converted, arguments))
        return c.c_void_p(result) if returns is c.c_void_p else result

    @staticmethod
    def converted(argument):
        if isinstance(argument, int):
            return c.c_int64(argument)
        return c.c_float(argument) if isinstance(argument, float) else argument

    def quantise(self, type_id, values, rows, columns, size):
        out, importance = c.create_string_buffer(size), (c.c_float * columns)(*[1.0] * columns)
        self.call("quantize_chunk", type_id, values, out, 0, rows, columns, importance)
        return out.raw

    def loads(self, path, no_alloc):
        """Whether ggml's loader takes a GGUF; without `no_alloc`, its data too."""
        context, self.base.gguf_init_from_file.restype = c.c_void_p(), c.c_void_p
        loaded = self.base.gguf_init_from_file(path, GgufParams(no_alloc, c.pointer(context)))
        if loaded:
            self.base.gguf_free(c.c_void_p(loaded))
            self.call("free", context)
        return bool(loaded)

    def run(self, steps, wanted):
        """Carry out (function, arguments) steps, in which {n} stands for the result of step n.

        Describes each `wanted` step's tensor, and gives the bytes of the last step's.
        """
        context = self.call("init", InitParams(2**28, None, False))
        made = []
        for name, arguments in steps:
            given = [made[min(a)] if isinstance(a, set) else a for a in arguments]
            given = [a.encode() if isinstance(a, str) else a for a in given]
            if name == "load":
                c.memmove(self.tensor(given[0]).data, given[1], len(given[1]))
                made.append(given[0])
            elif name.startswith("."):  # a setter, which takes no context
                self.call(name[1:], *given)
                made.append(given[0])
            else:
                made.append(self.call(name, context, *given))
        graph = self.call("new_graph", context)
        self.call("build_forward_expand", graph, made[-1])
        self.call("graph_compute_with_ctx", context, graph, 1)
        size = self.call("nbytes", made[-1], returns=c.c_size_t)
        data = c.string_at(self.tensor(made[-1]).data, size)
        described = [self.described(made[step]) for step in wanted]
        self.call("free", context)
        return described, data

    @staticmethod
    def tensor(pointer):
        return Tensor.from_address(pointer.value)

    def described(self, pointer):
        tensor = self.tensor(pointer)
        return {
            "op": self.call("op_desc", pointer, returns=c.c_char_p).decode(),
            "name": self.call("get_name", pointer, returns=c.c_char_p).decode(),
            "type": tensor.type,
            "ne": tuple(tensor.ne),
            "nb": tuple(tensor.nb),
            "offset": tensor.view_offs,
            "op_params": bytes(tensor.op_params),
            "slots": [
                i for i, source in enumerate(tensor.src) if source not in (None, pointer.value)
            ],
        }


if __name__ == "__main__":
    ggml = Ggml(sys.argv[1])
    while sys.stdin.buffer.peek(1):
        method, *arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(getattr(ggml, method)(*arguments), sys.stdout.buffer)
        sys.stdout.flush()
