"""`gg.record`: run any ggml program, unmodified, and keep its graphs and tensors.

The program is started first, and NumPy and the readers are imported while it loads its model.
"""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ggnb._capture.launch import GRACE
from ggnb._capture.take import Take
from ggnb._formats.guard import PathLike

if TYPE_CHECKING:
    from ggnb._capture.live import LiveRecording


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
    take = Take(
        command,
        out,
        output,
        env,
        cwd,
        keep=keep,
        layers=layers,
        evaluations=evaluations,
        max_size=max_size,
        mode=mode,
        embed_weights=embed_weights,
        fused=fused,
    )
    is_shared = wait and output != "capture"
    try:
        with take.program.receiving_signals() if is_shared else contextlib.nullcontext():
            from ggnb._capture.live import LiveRecording

            recording = LiveRecording(take)
            return recording.wait() if wait else recording
    except KeyboardInterrupt:
        take.program.stop(grace=GRACE)
        raise
