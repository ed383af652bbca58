"""One evaluation's edits, and the two runs that show what they change."""

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ggnb._backends.overlays import Box, Overlay, WhatIf
from ggnb._core import Error, Graph, Trace


@dataclass(frozen=True)
class Edits:
    """`patch` is as for `gg.run`. The overlays stay on top of whatever their tensor becomes."""

    patch: Mapping[Any, Any] = field(default_factory=dict)
    overlays: Mapping[tuple[int, Box], Overlay] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.patch) + len(self.overlays)

    def with_patch(self, graph: Graph, patch: Mapping[Any, Any]) -> "Edits":
        if not isinstance(patch, Mapping):
            raise Error(f"edit takes a dict like gg.run's patch, but got {type(patch).__name__}.")
        merged, replaced = dict(self.patch), set()
        for key, change in patch.items():
            if not isinstance(change, Mapping):
                key = graph.index.find(key)
                replaced.add(key)
                merged.pop(key, None)
                merged[key] = change
                continue
            key = key if isinstance(key, str) else graph.index.find(key)
            earlier = merged.pop(key, None)
            merged[key] = {**earlier, **change} if isinstance(earlier, Mapping) else change
        overlays = {key: one for key, one in self.overlays.items() if one.index not in replaced}
        return Edits(merged, overlays)

    def with_overlay(self, overlay: Overlay) -> "Edits":
        key = overlay.index, overlay.box
        others = {other: one for other, one in self.overlays.items() if other != key}
        return Edits(self.patch, others | {key: overlay})


class Edited:
    """`before` with edits, as `trace`. If that fails, it is run as far as `position`."""

    def __init__(self, before: Trace, edits: Edits, backend: str, position: int | None) -> None:
        self.before, self.edits = before, edits
        self._what_if = WhatIf(before.graph, edits.patch, list(edits.overlays.values()), backend)
        self._until = None
        try:
            self.trace = self._what_if.edited()
        except Error:
            if position is None or position < 0:
                raise
            self.trace, self._until = self._what_if.edited(position), position
        self.trace.about.title = f"{before.about.title}, edited"

    @functools.cached_property
    def replay(self) -> Trace:
        """What `trace` would be if the edits changed nothing."""
        with contextlib.suppress(Error):  # an edit may be what mends the run
            return self._what_if.unedited(self._until)
        return self.before
