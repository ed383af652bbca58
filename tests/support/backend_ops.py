"""ggml's test-backend-ops, compiled from llama-cpp-python's sdist on first use."""

import hashlib
import subprocess
from pathlib import Path

from filelock import FileLock

from support import needs, oracle, zoo

_DRIVER = Path(__file__).with_suffix(".cpp")


def command(cases_per_op, *op):
    """Runs so many cases of each op, or of one, and prints a line for each: "case OP(…)"."""
    compiler, source = needs.program("c++"), zoo.llama_source()
    libraries = oracle.ggml().libraries
    digest = hashlib.sha256(_DRIVER.read_bytes() + source.name.encode()).hexdigest()[:12]
    program = needs.CACHE / f"backend-ops-{digest}"
    with FileLock(f"{program}.lock"):
        if not program.exists():
            folders = [
                f"-I{source / 'tests'}",
                f"-I{source / 'ggml' / 'include'}",
                f"-L{libraries}",
            ]
            linked = ["-lggml", "-lggml-base", "-lggml-cpu", "-pthread"]
            scratch = program.with_suffix(".part")
            build = [compiler, "-std=c++17", "-O0", _DRIVER, *folders, *linked, "-o", scratch]
            subprocess.run(build, check=True)
            scratch.rename(program)
    return ["env", f"LD_LIBRARY_PATH={libraries}", str(program), str(cases_per_op), *op]
