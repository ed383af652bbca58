"""Other builds of native/: for Arm, on SIMDe and under sanitizers, kept in the test cache."""

import hashlib
import platform
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
from filelock import FileLock

from support import needs

_NATIVE = needs.ROOT / "native"
_TESTS = needs.ROOT / "tests" / "native"


def compiler():
    return needs.program("g++")


def build(name, *settings, target="all"):
    """Bring a build up to date, and give its folder."""
    checkout = hashlib.sha256(f"{_NATIVE}{sys.executable}{settings}".encode()).hexdigest()[:8]
    folder = needs.CACHE / "native-builds" / f"{name}-{checkout}"
    folder.mkdir(parents=True, exist_ok=True)
    cmake = needs.program("cmake")
    options = ["-DCMAKE_BUILD_TYPE=None", *(f"-D{setting}" for setting in settings)]
    with FileLock(folder / ".lock"):
        for command in (
            ["-S", _NATIVE, "-B", folder, *options],
            ["--build", folder, "--parallel", "2", "--target", target],
        ):
            done = subprocess.run([cmake, *command], capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
    return folder


def sanitized_module():
    """The folder of a `_native` under AddressSanitizer and UBSan."""
    flags = "-Og -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
    return build(
        "asan",
        f"CMAKE_CXX_COMPILER={compiler()}",
        f"CMAKE_CXX_FLAGS={flags} -D_GLIBCXX_ASSERTIONS",
        f"Python_EXECUTABLE={sys.executable}",
        f"pybind11_DIR={needs.module('pybind11').get_cmake_dir()}",
    )


def without_randomised_addresses(program):
    """ThreadSanitizer cannot start under the address randomisation of recent kernels."""
    prefix = [needs.program("setarch"), platform.machine(), "-R"]
    allowed = subprocess.run([*prefix, "true"], capture_output=True).returncode == 0
    return [*prefix, program] if allowed else [program]


def thread_sanitized_driver():
    settings = [f"CMAKE_CXX_COMPILER={compiler()}", "CMAKE_CXX_FLAGS=-Og -g1 -fsanitize=thread"]
    folder = build("tsan", f"GGNB_DRIVER={_TESTS / 'driver.cpp'}", *settings)
    return without_randomised_addresses(folder / "driver")


def arm_driver():
    """The command that runs the driver on an emulated Arm processor with the dot product."""
    emulator = needs.program("qemu-aarch64", "qemu-aarch64-static")
    folder = build(
        "arm",
        f"GGNB_DRIVER={_TESTS / 'driver.cpp'}",
        f"CMAKE_CXX_COMPILER={needs.program('aarch64-linux-gnu-g++')}",
        "CMAKE_SYSTEM_NAME=Linux",
        "CMAKE_SYSTEM_PROCESSOR=aarch64",
        "CMAKE_CXX_FLAGS=-O1",
        "CMAKE_EXE_LINKER_FLAGS=-static",
    )
    return [emulator, "-cpu", "neoverse-n1", folder / "driver"]


def simde_driver(targets):
    """The command that runs the driver with these x86 targets, on any x86 processor."""
    needs.simde()
    folder = build(
        "simde",
        f"GGNB_DRIVER={_TESTS / 'driver.cpp'}",
        f"GGNB_INTRINSICS={_TESTS / 'simde.h'}",
        f"GGNB_TARGETS={';'.join(targets)}",
        f"CMAKE_CXX_COMPILER={compiler()}",
        "CMAKE_CXX_FLAGS=-Og",
    )
    return [folder / "driver"]


def _encoded(item):
    """What driver.cpp reads: numbers, and bytes and lists after their lengths."""
    if item is None:
        return _encoded(-2)
    if isinstance(item, int):
        return struct.pack("<q", item)
    if isinstance(item, list | tuple):
        return _encoded(len(item)) * isinstance(item, list) + b"".join(map(_encoded, item))
    data = item.encode() if isinstance(item, str) else bytes(item)
    return _encoded(len(data)) + data


class Driver:
    """The entry points of `ggnb._native`, carried out by tests/native/driver.cpp."""

    def __init__(self, command: list[str | Path], target: str):
        pipe = subprocess.PIPE
        self.process = subprocess.Popen([*command, target], stdin=pipe, stdout=pipe)

    def close(self):
        self.process.communicate(timeout=60)
        assert self.process.returncode == 0

    def _ask(self, *request):
        self.process.stdin.write(_encoded(request))
        self.process.stdin.flush()
        return self._answer()

    def _answer(self):
        (size,) = struct.unpack("<q", self.process.stdout.read(8))
        return np.frombuffer(self.process.stdout.read(size), np.uint8)

    def decode(self, type, blocks):
        return self._ask("decode", type, blocks).view(np.float32)

    def stats(self, type, buffer, *layout):
        return struct.unpack("<5d4q", self._ask("stats", buffer, type, *layout))

    def patch(self, monkeypatch, module):
        driver = self

        class Program:
            def __init__(self, sizes, steps):
                self.steps = steps

            def run(self, given, rounding, threads):
                first = driver._ask("run", list(given), self.steps, rounding, threads)
                self.buffer = [first, *(driver._answer() for _ in self.steps[1:])].__getitem__
                return self

        monkeypatch.setattr(module, "Program", Program)
        monkeypatch.setattr(module, "decode", self.decode)
        monkeypatch.setattr(module, "stats", self.stats)
