"""`gg.record`: run any ggml program, unmodified, and keep its graphs and tensors.

The program is started first, and NumPy and the readers are imported while it loads its model.
"""

import contextlib
import gc
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ggnb._base.errors import Error
from ggnb._capture import record_options
from ggnb._capture.launch import GRACE, OUTPUTS, Program, library
from ggnb._formats import guard
from ggnb._formats.ggtrace.records import Appender, as_json
from ggnb._formats.guard import PathLike

if TYPE_CHECKING:
    from ggnb._capture.live import LiveRecording

_LARGE = 2**28


def record(
    command: str | Sequence[Any],
    *,
    out: PathLike = "run.ggtrace",
    keep: str | Iterable[str] | None = None,
    layers: int | Iterable[int] | None = None,
    evaluations: int | Iterable[int] | None = None,
    max_size: int | str | None = None,
    mode: str = "full",
    embed_weights: bool = False,
    fused: bool = False,
    output: str = "capture",
    wait: bool = True,
    env: Mapping[str, str] | None = None,
    cwd: PathLike | None = None,
) -> "LiveRecording":
    """Run `command`, and record every graph that ggml evaluates in it or in its children.

    out: the file to write. An older recording is replaced once there is an evaluation to put in it.
    keep: globs for the nodes whose values are kept besides the outputs; None keeps all.
    layers: keep values only for these layers.
    evaluations: record only the first so many, not counting warm-ups; or those with these numbers.
    max_size: recording stops at this size, in bytes or like "500MB". The program runs on.
    mode: "full"; "structure" for the graphs alone; or "flight" for statistics of every
        evaluation, and values of the first in which an unexpected NaN or Inf appears.
    embed_weights: copy the weights into the file, so that it needs no GGUF.
    fused: run each evaluation again undisturbed, so that `audit` can judge fused kernels. The
        program goes on with those results, as it does unrecorded.
    output: "capture" keeps the program's text in the result's `stdout` and `stderr`; "inherit"
        gives it this process's streams and signals; "stderr" also, but sends its stdout to stderr.
    wait: if False, return at once. The result's `refresh`, `wait` and `stop` follow the program.
    env: variables to add to the program's environment.
    cwd: the folder to run it in.

    A program that fails is no error if something was recorded: see the result's `returncode`.
    """
    argv, globs = record_options.arguments(command), record_options.patterns(keep)
    record_options.choice("output", output, OUTPUTS)
    settings = record_options.variables(
        globs, layers, evaluations, max_size, mode, embed_weights, fused
    )
    if not isinstance(env, Mapping | None):
        raise Error(f"record: env is a dict of variables, but got {type(env).__name__}.")
    if not isinstance(out, str | os.PathLike) or not isinstance(cwd, str | os.PathLike | None):
        raise Error(f"record: out and cwd are paths, but got {out!r} and {cwd!r}.")
    library()
    info = {
        "command": argv,
        "machine": os.uname().machine,
        "mode": mode,
        "keep": globs,
        "layers": layers is not None,
        "sampled": isinstance(evaluations, Iterable),
        "first": int(settings.get(record_options.PREFIX + "FIRST", 0)) or None,
    }
    with contextlib.ExitStack() as claim:
        # A script may watch the recording grow. Under another name, it would mean its own file.
        is_new = str(out).endswith(".ggtrace") and not os.path.exists(os.path.expanduser(out))
        inputs = [] if is_new else record_options.named_files(argv, cwd)
        draft = claim.enter_context(guard.recording(out, inputs))
        Appender(draft.file).append(b"INFO", as_json(info))
        draft.file.flush()
        if draft.target.exists() and draft.target.stat().st_size > _LARGE:
            gc.collect()  # a Recording that nobody uses may still hold a replaced file's space
        prefix = record_options.PREFIX
        places = {"PATH": draft.target, "DRAFT": draft.path, "INODE": draft.path.stat().st_ino}
        settings |= {prefix + name: str(value) for name, value in places.items()}
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(prefix)}
        program = Program(argv, {**inherited, **(env or {}), **settings}, cwd, output)
        limit = float(settings.get(prefix + "MAX_SIZE", "inf"))
        is_shared = wait and output != "capture"
        with program.receiving_signals() if is_shared else contextlib.nullcontext():
            return _followed(program, draft, claim, limit, wait)


def _followed(
    program: Program, draft: guard.Draft, claim: contextlib.ExitStack, limit: float, wait: bool
) -> "LiveRecording":
    try:
        from ggnb._capture.live import LiveRecording

        recording = LiveRecording(program, draft, claim, limit)
    except BaseException:
        program.abandon()
        raise
    try:
        return recording.wait() if wait else recording
    except KeyboardInterrupt:
        program.stop(grace=GRACE)
        raise
