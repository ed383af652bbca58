"""What the recurrent ops share. Each returns its outputs and then its states, in one tensor."""

from collections.abc import Callable, Sequence
from typing import Any

from ggnb.ops._namespace import Namespace
from ggnb.ops._params import POSITIVE, Param

SNAPSHOTS = Param("K", 0, POSITIVE, 1)  # how many of the last states the result holds


def recur(
    xp: Namespace,
    step: Callable[..., tuple[Any, Any]],
    state: Any,
    inputs: Sequence[Any],
    snapshots: int = 1,
    oldest_first: bool = False,
) -> Any:
    """Run `state, output = step(state, *token)` along axis 1 of the inputs; axis 0 is sequences.

    Gives the outputs, then the state after each of the last `snapshots` tokens, newest first.
    """
    tokens = inputs[0].shape[1]
    kept = max(min(snapshots, tokens), 1)

    def advance(history: Any, token: Any) -> tuple[Any, Any]:
        new, output = step(history[0], *token)
        return xp.concatenate([new[None], history[:-1]]), output

    history = xp.broadcast_to(state, (kept, *state.shape))
    parts = []
    if tokens:
        history, outputs = xp.scan(advance, history, tuple(x.swapaxes(0, 1) for x in inputs))
        parts.append(outputs.swapaxes(0, 1))
    history = xp.pad(history, [(0, snapshots - kept)] + [(0, 0)] * state.ndim)
    parts.append(history[::-1] if oldest_first else history)
    return xp.concatenate([part.reshape(part.size) for part in parts])


def missing_snapshots(
    outputs: int, size: int, tokens: int, snapshots: int, oldest_first: bool = False
) -> slice:
    """Where, in a result of `size` elements, lie the snapshots that predate the first token."""
    missing = (size - outputs) // snapshots * max(snapshots - tokens, 0)
    return slice(outputs, outputs + missing) if oldest_first else slice(size - missing, size)
