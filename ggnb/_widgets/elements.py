"""Choosing and editing elements: from what was typed, to what the tensor's type makes of it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ggnb._backends.overlays import Overlay
from ggnb._base.words import ranges
from ggnb._core import Array, Error, Strided, blocks, counted
from ggnb._core.encode import stored
from ggnb._core.strided import decode
from ggnb._core.value import Value, label_of, strided_of

_NOT_FINITE = ("inf", "infinity", "nan")


def spells_no_number(text: str) -> bool:
    """Whether an infinity or NaN was asked for by name, and is no overflow."""
    return text.strip().lstrip("+-").lower() in _NOT_FINITE


def box_of(value: Value | None, key: Any) -> list[list[int]]:
    """The elements that a NumPy index chooses, as a start and a stop on each of four axes."""
    if value is None:
        raise Error("Select a tensor before choosing a slice of it.")
    parts = key if isinstance(key, tuple) else (key,)
    box = [[0, 1]] * (4 - len(value.shape))
    dots = next((at for at, part in enumerate(parts) if part is Ellipsis), len(parts))
    head, tail = parts[:dots], parts[dots + 1 :]
    try:
        padded = (*head, *(slice(None),) * (len(value.shape) - len(head) - len(tail)), *tail)
        for length, part in zip(value.shape, padded, strict=True):
            chosen = range(length)[part]
            span = range(chosen, chosen + 1) if isinstance(chosen, int) else chosen
            if span.step != 1 or not span:
                raise ValueError
            box.append([span.start, span.stop])
    except (IndexError, TypeError, ValueError):
        raise Error(
            f"{label_of(value)} has shape {value.shape}, and {key!r} is no slice of it. "
            "Use integers, ranges without a step, and one ellipsis."
        ) from None
    return box


def overlay_of(value: Value, box: Sequence[Sequence[int]], text: str) -> Overlay:
    """Raises unless the tensor can hold the number there."""
    target, type = strided_of(value), value.tensor.layout.type
    spans = tuple((int(start), int(stop)) for start, stop in box)
    lengths = value.ne[::-1]
    inside = (0 <= start < stop <= n for (start, stop), n in zip(spans, lengths, strict=False))
    if len(spans) != len(lengths) or not all(inside):
        raise Error(f"{label_of(value)} has shape {value.shape}, and no such elements.")
    try:
        number = int(text) if type.integer else float(text)
    except ValueError:
        raise Error(f"{text!r} is not a {'whole ' if type.integer else ''}number.") from None
    overlay = Overlay(value.index, spans, number)
    if type.integer:
        limits = np.iinfo(type.dtype)
        if not limits.min <= number <= limits.max:
            raise Error(f"{type.name} holds whole numbers from {limits.min} to {limits.max}.")
    elif spells_no_number(text):
        if type.quantised and blocks.can_encode(type):
            raise Error(f"A block of {type.name} cannot hold {text.strip()} in one element.")
    elif not _fits(overlay, target):
        hint = "" if type.quantised else " For an infinity, type inf."
        raise Error(f"{text.strip()[:30]} is out of {type.name}'s range.{hint}")
    return overlay


def _fits(overlay: Overlay, target: Strided) -> bool:
    type = target.layout.type
    with np.errstate(all="ignore"):
        if not type.quantised:  # a plain cast, since `stored` makes f8 saturate
            return bool(np.isfinite(np.array(overlay.number).astype(type.dtype)))
        if not np.isfinite(np.float32(overlay.number)):
            return False
        if not blocks.can_encode(type):
            return True
        alone = stored("edit", np.full(type.block, overlay.number), type).numpy()
    return bool(np.isfinite(alone).all())


def side_effects(value: Value, overlay: Overlay) -> str:
    """What the edit does besides what was asked for; "" if nothing."""
    target, type = strided_of(value), value.tensor.layout.type
    if type.integer or not overlay.differing(target).any():
        return ""
    if not blocks.can_encode(type):
        if value.tensor.is_leaf and not value.tensor.alias:
            return f"ggnb cannot quantise to {type.name}, so {value.name} is now held as f32."
        raise Error(f"ggnb cannot quantise to {type.name}. Edit the tensor that this one views.")
    part, columns = overlay.within(target)
    after = part.copy()
    overlay.lay(after, target)
    old, new = (decode(type, x).astype(np.float64) for x in (part, after))
    said = []
    got = new[..., columns].flat[0]
    if math.isfinite(got) and np.float32(got) != np.float32(overlay.number):
        said.append(f"{type.name} stores {overlay.number:g} as {got:.7g}.")
    moved = np.nan_to_num(np.abs(new - old)) if type.quantised else np.zeros(old.shape)
    moved[..., columns] = 0
    if moved.any():
        said.append(_neighbours(moved, overlay.box[3][0] - columns.start))
    return " ".join(said)


def _neighbours(moved: Array, start: int) -> str:
    count = int(np.count_nonzero(moved))
    columns = ranges((start + np.flatnonzero(moved.any(axis=(0, 1, 2)))).tolist())
    return (
        f"A block shares one scale, so {counted(count, 'neighbour')} changed too, "
        f"by up to {moved.max():.3g}: at {columns} along ne0."
    )
