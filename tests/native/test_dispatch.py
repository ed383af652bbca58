"""Choosing a target, and keeping each target's instructions to itself."""

import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ggnb import _native
from support import native_builds, needs

_AVX2 = {"avx2", "fma", "f16c"}
_FLAGS = {
    "baseline": set(),
    "avx2": _AVX2,
    "avxvnni": _AVX2 | {"avx_vnni"},
    "avx512": _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"},
    "neon": {"asimddp"},
}
# By QEMU's names. Without XSAVE, the system cannot save AVX's registers.
_OLDER = {
    "x86_64": {"Nehalem": "baseline", "Haswell,-xsave": "baseline", "Haswell": "avx2"},
    "aarch64": {"cortex-a57": "baseline"},
}


def test_the_targets_are_those_that_linux_finds_in_the_processor():
    line = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.M)
    flags = set(line[1].split())
    assert _native.targets() == [name for name, needed in _FLAGS.items() if needed <= flags]


@pytest.mark.parametrize(("processor", "best"), _OLDER[platform.machine()].items())
def test_an_older_processor_runs_the_module(processor, best):
    """Without NumPy, which has needs of its own."""
    code = f"""if True:
        import struct, sys
        sys.path.insert(0, {str(Path(_native.__file__).parent)!r})
        import _native
        block = struct.pack("<e32b", 0.5, *range(32))
        print(_native.targets()[-1], _native.stats("q8_0", block, (32, 1, 1, 1), (34,) * 4, 0)[4])
    """
    emulator = needs.program(f"qemu-{platform.machine()}")
    command = [emulator, "-cpu", processor, sys.executable, "-Sc", code]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == [best, "248.0"], done.stderr


def test_no_target_shares_a_function_with_the_rest():
    """The linker keeps one copy of each. The sanitizers' build is the one that inlines least."""
    objects = list(native_builds.sanitized_module().glob("CMakeFiles/ggnb_*.dir/simd/*.o"))
    assert objects
    for path in objects:
        target = path.parents[1].stem.removeprefix("ggnb_")
        listing = subprocess.check_output([needs.program("nm"), "-C", path], text=True)
        functions = re.findall(r"^\w+ [TW] (.*)", listing, re.M)
        assert [name for name in functions if f"ggnb::{target}::" not in name] == [], path
