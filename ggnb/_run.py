"""`gg.run`: on one of ggnb's own backends, or on a real ggml."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from ggnb._backends import BACKENDS, run as own
from ggnb._backends.changes import apply_changes
from ggnb._backends.plan import Options
from ggnb._backends.watching import announce
from ggnb._core import Error, Graph, Tensor, Trace


def run(
    graph: Graph | Tensor,
    inputs: Mapping[Any, Any] | None = None,
    *,
    backend: str = "native",
    rounding: str = "ggml",
    keep: str | Iterable[str] | None = None,
    until: int | str | None = None,
    patch: Mapping[Any, Any] | None = None,
    threads: int | None = None,
    device: Any = None,
    library: str | os.PathLike[str] | None = None,
) -> Trace:
    """Compute a graph.

    inputs: arrays for leaves, by name. The graph of a Trace remembers that trace's inputs.
    backend: "native" (C++), "jax" (one XLA program), "reference" (NumPy in f64), or "ggml" (the
        build in `library`, in a child process; `gg.audit` judges the result, and finds a crash).
    rounding: "ggml" rounds where ggml's CPU backend does, such as activations to 8 bits before a
        quantised matmul; "none" multiplies the decoded weights.
    keep: globs for the nodes whose values are kept besides the outputs; None keeps all.
    until: the last node to compute.
    patch: maps tensors (by index, name or glob) to new values, or to a dict of new parameters
        (which may hold a new "op"). Given the graph of a Trace, only what depends on them is
        computed again, except by "ggml".
    threads: for "native", one for each core by default; for "ggml", four.
    device: for "jax", a device, a platform's name, or a mesh to shard the weights over; for
        "ggml", a name such as "Vulkan0", and by default the CPU.
    library: for "ggml"; the bin or lib folder of a build with shared libraries.
    """
    options = Options(rounding, threads, device)
    if backend == "ggml":
        trace = _on_ggml(own.graph_to_run(graph), inputs, patch, keep, until, options, library)
    elif backend not in BACKENDS:
        raise Error(
            "run: backend is 'native', 'jax' or 'reference', or 'ggml' for a build of your own, "
            f"but got {backend!r}."
        )
    elif library is not None:
        raise Error(f"run: library= is for backend='ggml', but the backend is {backend!r}.")
    else:
        chosen = {"keep": keep, "until": until, "patch": patch, **options._asdict()}
        trace = own.run(graph, inputs, backend=backend, **chosen)
    if isinstance(graph, Graph) and not patch:
        announce(graph, trace)
    return trace


def _on_ggml(
    graph: Graph, inputs: Any, patch: Any, keep: Any, until: Any, options: Options, library: Any
) -> Trace:
    from ggnb._capture.ggml import Build
    from ggnb._capture.ggml.replay import replayed

    own.check_options("ggml", options)
    if library is None:
        raise Error("run: backend='ggml' needs library=, the bin or lib folder of a build of ggml.")
    if options.rounding != "ggml":
        raise Error("run: a real ggml rounds as it does, so backend='ggml' has no rounding='none'.")

    def run_until(until: int) -> Trace:
        return _on_ggml(graph, inputs, None, None, until, options, library)

    changes = apply_changes(graph, inputs, patch, run_until)
    wanted = own.wanted(changes.graph, own.patterns(keep), own.last_node(changes.graph, until))
    with Build(library, options.device, threads=options.threads, recorded=True) as build:
        return replayed(build, changes, wanted)
