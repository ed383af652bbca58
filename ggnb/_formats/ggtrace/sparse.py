"""Buffers of which a file holds only some pieces: caches, which are mostly zero."""

import math
import mmap
from collections.abc import Sequence

import numpy as np

from ggnb._core import Array, Bytes, Error, Layout, Stats, Strided

PAGE = 4096
LARGE = 2**20


def zeros(size: int) -> Bytes:
    """Only the pages that are written to take memory. NumPy would ask for huge ones."""
    if size < LARGE:
        return np.zeros(size, np.uint8)
    try:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise Error(f"There is no room for a buffer of {size:,} bytes.") from error
    return np.frombuffer(pages, np.uint8)


def touched_pages(pieces: Sequence[Array], size: int) -> Array:
    """For each page of a buffer, whether some piece lies in it."""
    edges = np.zeros(-(-size // PAGE) + 1, np.int32)
    for some in pieces:
        np.add.at(edges, some["start"] // PAGE, 1)
        np.add.at(edges, (some["start"] + some["length"] + (PAGE - 1)) // PAGE, -1)
    return np.cumsum(edges[:-1], dtype=np.int32) > 0


def stats(buffer: Bytes, layout: Layout, touched: Array) -> Stats:
    """The statistics of a whole buffer of plain numbers, reading only its `touched` pages."""
    whole = len(buffer) // PAGE
    pages = buffer[: whole * PAGE].reshape(whole, PAGE)[touched[:whole]]
    used = np.concatenate([pages.reshape(-1), buffer[whole * PAGE :]])
    part = Strided(used, Layout.dense(layout.type, [len(used) // layout.type.size])).stats()
    finite, added = part.count - part.nan - part.inf, layout.size - part.count
    if not added:
        return part
    low, high, centre, spread = (part.min, part.max, part.mean, part.std) if finite else (0,) * 4
    mean = part.sum / (finite + added)
    squares = finite * (spread * spread + (centre - mean) * (centre - mean)) + added * mean * mean
    std = math.sqrt(squares / (finite + added))
    counts = (part.nan, part.pos_inf, part.neg_inf, part.zero + added)
    return Stats(layout.size, min(0.0, low), max(0.0, high), mean, std, part.sum, *counts)


def runs(pages: Array, size: int) -> list[tuple[int, int]]:
    """The start and end in bytes of each run of chosen pages."""
    edges = np.flatnonzero(np.diff(pages, prepend=False, append=False)) * PAGE
    return [(start, min(end, size)) for start, end in edges.reshape(-1, 2).tolist()]


def changed_pages(new: Bytes, old: Bytes | None) -> Array:
    """For each page of `new`, whether it differs from `old`, or from zero."""
    found = [np.zeros(0, bool)]
    for start in range(0, len(new), LARGE):
        differs = new[start : start + LARGE] != (0 if old is None else old[start : start + LARGE])
        found.append(np.logical_or.reduceat(differs, np.arange(0, len(differs), PAGE)))
    return np.concatenate(found)
