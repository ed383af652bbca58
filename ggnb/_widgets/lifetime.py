"""Keeps a widget alive while an output shows it, and no longer.

ipywidgets holds every widget until it is closed, in a table and through its comm. Closing one whose
output is gone would break it for a user who has kept it, so both hold ours weakly instead.
"""

import gc
import threading
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

from ipywidgets.widgets import widget as ipywidget

from ggnb._core.progress import ipython_shell

_SETTLE = 0.5  # seconds, so that one collection serves all the outputs that are cleared together


class Tether:
    """The comm's callback. `handle` is the widget's own, which is held only while it is shown."""

    _all: ClassVar[weakref.WeakSet["Tether"]] = weakref.WeakSet()
    _collection: ClassVar[threading.Timer | None] = None

    def __init__(self, widget: Any, handle: Callable[[Any], None]) -> None:
        self._handle = weakref.WeakMethod(handle)
        self._held: object = None
        self._cells: set[str | None] = set()  # that have displayed it
        self._views: set[str] = set()  # in browsers
        getattr(ipywidget, "_instances", {})[widget.model_id] = weakref.proxy(widget)
        widget.comm.on_msg(self)
        self._all.add(self)

    def __call__(self, message: Any) -> None:
        if handle := self._handle():
            handle(message)

    def displayed(self) -> None:
        self._held = self._handle()
        if (shell := ipython_shell()) is None or not hasattr(shell, "get_parent"):
            return
        self._cells.add(shell.get_parent().get("metadata", {}).get("cellId"))
        if Tether._before_cell not in shell.events.callbacks["pre_run_cell"]:
            shell.events.register("pre_run_cell", Tether._before_cell)

    def opened(self, view: str) -> None:
        self._held = self._handle()
        self._views.add(view)

    def closed(self, view: str) -> None:
        self._views.discard(view)
        if not self._views:
            self._let_go()

    @staticmethod
    def _before_cell(info: Any) -> None:
        """Running a cell clears its outputs, also those that no browser has drawn."""
        if (cell := getattr(info, "cell_id", None)) is not None:
            for tether in list(Tether._all):
                tether.cleared(cell)

    def cleared(self, cell: str) -> None:
        if cell in self._cells:
            self._cells.remove(cell)
            if not self._cells:
                self._views.clear()
                self._let_go()

    def _let_go(self) -> None:
        """A widget refers to itself, and Python would be in no hurry to free its gigabytes."""
        if self._held is None:
            return
        self._held = None
        if Tether._collection is not None:
            Tether._collection.cancel()
        Tether._collection = threading.Timer(_SETTLE, gc.collect)
        Tether._collection.daemon = True
        Tether._collection.start()
