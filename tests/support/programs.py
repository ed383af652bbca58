"""Small C programs, compiled against real releases of ggml."""

import subprocess
from pathlib import Path

from support import needs

RELEASES = ("1.0", "b9222", "b6191")


def ggml_folders(release):
    """Where a release's headers and libraries are."""
    if release == "1.0":
        package = Path(needs.module("llama_cpp").__file__).parent
        return package.parent / "include", package / "lib"
    root = Path(needs.llama_program("llama-eval-callback", release)).parents[1]
    return root / "include", root / "lib"


def compiled(source, out, *flags, release=None):
    """The path of what `source` compiles to, linked to a release of ggml if one is named."""
    if release:
        include, lib = ggml_folders(release)
        flags += (f"-I{include}", f"-L{lib}", f"-Wl,-rpath,{lib}", "-Wl,--allow-shlib-undefined")
        flags += ("-lggml-cpu", "-lggml-base", "-lm", "-ldl", "-pthread")
    compiler = needs.program("g++" if source.suffix == ".cpp" else "gcc")
    subprocess.run([compiler, source, "-o", out, *flags], check=True)
    return str(out)
