"""Loads a build, and starts one of its devices."""

import ctypes as c
import itertools
import os
from typing import Any

from .calls import POINTER, SCOPE, SIZE, Refusal, address_of, call, library_of, load, text

ABORT = "ggml aborts: "  # starts the line of the child's output that has ggml's last words

_CPU = 0  # GGML_BACKEND_DEVICE_TYPE_CPU


@c.CFUNCTYPE(None, c.c_char_p)  # type: ignore[untyped-decorator]
def on_abort(message: bytes) -> None:
    """In one write, where ggml's own would mix those of several threads."""
    os.write(2, b"\n" + ABORT.encode() + message.replace(b"\n", b" ") + b"\n")


class Device:
    def __init__(self, libraries: dict[str, Any], name: str | None) -> None:
        load(libraries["base"])
        base = library_of(address_of(getattr(SCOPE, "ggml_blck_size", None)))
        if not base:
            raise Refusal("has none of ggml's functions")
        # A wheel has a copy of a library under each of its names.
        folders = (os.path.dirname(os.path.realpath(path)) for path in (base, libraries["base"]))
        if "ggml-base" in base and len(set(folders)) > 1:
            raise Refusal(f"would not be the one that runs: LD_PRELOAD brings {base}")
        if hasattr(SCOPE, "ggml_set_abort_callback"):
            call("ggml_set_abort_callback", on_abort)
        self.handle = self._find_device(libraries, name)
        self.is_cpu = call("ggml_backend_dev_type", self.handle, returns=c.c_int) == _CPU
        self.backend: int = call("ggml_backend_dev_init", self.handle, None)
        if not self.backend:
            raise Refusal(f"cannot start its device {name}")

    def describe(self) -> list[str]:
        """Its name, and ggml's version and commit."""
        release = (text(n) if hasattr(SCOPE, n) else "" for n in ("ggml_version", "ggml_commit"))
        return [text("ggml_backend_name", self.backend), *release]

    def supports(self, node: int) -> bool:
        return bool(call("ggml_backend_dev_supports_op", self.handle, node, returns=c.c_bool))

    def set_threads(self, threads: int) -> None:
        if setter := self._function("ggml_backend_set_n_threads"):
            c.CFUNCTYPE(None, POINTER, c.c_int)(setter)(self.backend, threads)

    def extra_buffer_type(self, name: str) -> int | None:
        """One of those in which weights are repacked, for kernels of their own."""
        if not (getter := self._function("ggml_backend_dev_get_extra_bufts")):
            return None
        kinds = c.CFUNCTYPE(c.POINTER(POINTER), POINTER)(getter)(self.handle)
        listed = itertools.takewhile(bool, kinds) if kinds else ()
        return next((kind for kind in listed if text("ggml_backend_buft_name", kind) == name), None)

    def _function(self, name: str) -> int | None:
        registry = call("ggml_backend_dev_backend_reg", self.handle)
        return call("ggml_backend_reg_get_proc_address", registry, name.encode()) or None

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
            count = call("ggml_backend_dev_count", returns=SIZE)
            devices = [call("ggml_backend_dev_get", number) for number in range(count)]
            for device in devices:
                is_cpu = call("ggml_backend_dev_type", device, returns=c.c_int) == _CPU
                is_named = text("ggml_backend_dev_name", device).upper() == str(name).upper()
                if is_named or (wants_cpu and is_cpu):
                    # Its interface comes first in a device. ggml loads a backend out of scope.
                    load(library_of(POINTER.from_address(device).value) or "")
                    return device
        names = dict.fromkeys(text("ggml_backend_dev_name", device) for device in devices)
        others = ", ".join(names) or ("CPU" if libraries["cpu"] else "none")
        raise Refusal(f"has no device {name or 'CPU'}. It has {others}")
