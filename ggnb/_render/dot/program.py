"""Running Graphviz's `dot`, which the graphviz package cannot do under a time limit."""

import shutil
import subprocess

from ggnb._core import Error, printable

SECONDS = 120


def render(source: str, format: str) -> bytes:
    program = shutil.which("dot")
    if program is None:
        raise Error(
            f"Drawing .{format} needs Graphviz's `dot` program, which is not on PATH. Install it "
            "with `apt install graphviz`, `brew install graphviz` or `conda install graphviz`. "
            "Saving .dot needs no program."
        )
    try:
        done = subprocess.run(
            [program, f"-T{format}"], input=source.encode(), capture_output=True, timeout=SECONDS
        )
    except subprocess.TimeoutExpired:
        raise Error(
            f"Graphviz did not lay the graph out in {SECONDS} seconds. "
            "Draw a few layers or the folded overview."
        ) from None
    except OSError as error:
        raise Error(f"Cannot run Graphviz's `dot`: {error.strerror}.") from error
    if done.returncode:
        said = printable(done.stderr.decode(errors="replace").strip()[:300])
        raise Error(f"Graphviz's `dot` failed with status {done.returncode}: {said}")
    return done.stdout
