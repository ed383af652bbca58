"""The widget that `gg.show` returns."""

import base64
import contextlib
import math
import operator
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import anywidget
import traitlets

from ggnb._analysis.identity import index_in
from ggnb._backends.watching import watchers
from ggnb._base.assets import asset
from ggnb._base.calls import explained
from ggnb._base.mistakes import Unsettable, is_whole, lacks
from ggnb._core import Error, Graph, Report, Trace, Value, printable
from ggnb._formats.ggtrace.recording import Recording
from ggnb._formats.in_memory import adopted, adopted_reference
from ggnb._render.outline import outline
from ggnb._render.picture import picture
from ggnb._widgets.elements import box_of
from ggnb._widgets.handlers import answer
from ggnb._widgets.lifetime import Tether
from ggnb._widgets.panels import opening
from ggnb._widgets.saving import MARK
from ggnb._widgets.session import Session
from ggnb._widgets.stepping import idle

_POLL = 0.5  # seconds between two looks at a growing recording


class Debugger(anywidget.AnyWidget):
    """A graph beside its selected tensor. It is an ipywidget: put it in a box, or observe it.

    `selection` is the selected Value or None; set it by index, name, Tensor or Value.
    """

    selection = traitlets.Any(None, allow_none=True).tag(
        sync=True, to_json=lambda value, widget: None if value is None else value.index
    )
    _box = traitlets.Any(None, allow_none=True).tag(sync=True)  # [start, stop] on four axes
    _revision = traitlets.Int(0).tag(sync=True)
    _height = traitlets.Int(None, allow_none=True).tag(sync=True)
    _picture = traitlets.Unicode("").tag(sync=True)  # shown until the kernel answers

    def __init__(self, session: Session, height: int | None) -> None:
        self._session, session.widget = session, self
        # JupyterLab can deliver the browser's requests on a thread of their own.
        self._lock = threading.RLock()
        self._watched: Recording | None = None
        self._esm, self._css = asset("widget.js"), asset("style.css")
        super().__init__(selection=session.selected, _height=height, _revision=session.revision)
        self._watcher = self._follow  # a bound method lives only while something holds it
        self._follow_runs()
        self.on_msg(self._on_request)
        self._tether = Tether(self, self._handle_msg)

    @property
    def trace(self) -> Trace:
        """The values on display, after any steps and edits. Set it to anything `gg.show` takes."""
        return self._session.trace

    @trace.setter
    def trace(self, obj: Any) -> None:
        with self._changing() as session:
            before = session.obj
            session.open(adopted("show", obj))
            if isinstance(before, Graph):
                watchers(before).discard(self._watcher)
            self._follow_runs()

    @explained
    def outline(self, layer: int | None = None) -> str:
        """The folded graph as text; or one layer, with its parts and their nodes."""
        return outline(self.trace.graph, layer)

    @property
    def evaluation(self) -> int | None:
        """Which of a recording's evaluations is shown. Each keeps its own edits."""
        return self._session.source.evaluation

    @evaluation.setter
    def evaluation(self, number: int) -> None:
        if not is_whole(number):
            raise Error(f"An evaluation is chosen by number, but got {number!r}.")
        with self._changing() as session:
            count, number = len(session.recording or ()), operator.index(number)
            session.open_evaluation(number + count if -count <= number < 0 else number)

    @property
    def slice(self) -> tuple[Any, ...] | None:
        """The selected elements as a NumPy index, so `view.selection[view.slice]` gives them."""
        if self._box is None or self.selection is None:
            return None
        spans = self._box[4 - len(self.selection.shape) :]
        return tuple(start if stop == start + 1 else slice(start, stop) for start, stop in spans)

    @slice.setter
    def slice(self, key: Any) -> None:
        self._box = None if key is None else box_of(self.selection, key)

    @property
    def colour(self) -> Any:
        """What the boxes are coloured by; see `gg.show`."""
        own, name = self._session.colours.own, self._session.colour
        return own.given if own and name == "own" else name

    @colour.setter
    def colour(self, colour: Any) -> None:
        with self._changing() as session:
            session.colour = colour

    @property
    def reference(self) -> Any:
        """What differences are taken from; see `gg.show`."""
        return self._session.given_reference

    @reference.setter
    def reference(self, reference: Any) -> None:
        with self._changing() as session:
            session.set_reference(adopted_reference("show", reference))

    @property
    def panel(self) -> str | None:
        """What is open in place of the graph: "predictions", "attention", "experts" or "model"."""
        return opening.name_of(self._session)

    @panel.setter
    def panel(self, name: str | None) -> None:
        with self._changing() as session:
            opening.open_panel(session, name)

    @property
    def layer(self) -> int | None:
        """The open panel's layer. For predictions, None is the model's output."""
        return opening.layer_of(self._session)

    @layer.setter
    def layer(self, layer: int | None) -> None:
        with self._changing() as session:
            opening.set_layer(session, layer)

    @property
    def head(self) -> int | None:
        """The head whose map the attention panel shows."""
        return opening.head_of(self._session)

    @head.setter
    def head(self, head: int) -> None:
        with self._changing() as session:
            opening.set_head(session, head)

    @property
    def breakpoints(self) -> tuple[str, ...]:
        """Where `resume` stops: names or globs, ops such as "ROPE", and "nonfinite"."""
        return tuple(self._session.breakpoints)

    @breakpoints.setter
    def breakpoints(self, points: str | Iterable[str]) -> None:
        single = isinstance(points, str) or not isinstance(points, Iterable)
        listed: list[Any] = [points] if single else list(points)
        if not all(isinstance(point, str) for point in listed):
            raise Error(f"Breakpoints are names, globs, ops or 'nonfinite', but got {points!r}.")
        with self._changing() as session:
            session.set_breakpoints(listed)
        for sentence in idle(listed, self.trace.graph):
            warnings.warn(sentence, stacklevel=2)

    @property
    def position(self) -> int | None:
        """The last node stepped to: -1 before the first, and None when not stepping."""
        return self._session.position

    @explained
    def step(self, count: int = 1) -> None:
        """Go forward by `count` nodes, and select the last of them."""
        with self._changing() as session:
            session.step(operator.index(count))

    @explained
    def back(self, count: int = 1) -> None:
        """Go back by `count` nodes."""
        self.step(-count)

    @explained
    def run_to(self, node: Any) -> None:
        """Go forward or back to a node, given by index, name, Tensor or Value."""
        with self._changing() as session:
            session.run_to(node)

    def resume(self) -> None:
        """Go forward to the next node that a breakpoint matches, or to the end."""
        with self._changing() as session:
            session.resume(math.inf)

    @explained
    def edit(self, patch: Mapping[Any, Any]) -> None:
        """Change values or parameters as `gg.run`'s `patch` does, and show what that changes."""
        with self._changing() as session:
            session.edit(patch)

    def reset(self) -> None:
        """Undo this evaluation's edits and stop stepping."""
        with self._changing() as session:
            session.reset()

    def _follow(self, trace: Trace) -> None:
        """Show a new plain run of the graph on display. `gg.run` calls this."""
        with self._changing() as session:
            session.replace(trace)

    def _follow_runs(self) -> None:
        if isinstance(self._session.obj, Graph):
            watchers(self._session.obj).add(self._watcher)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[Session]:
        with self._lock:
            try:
                yield self._session
            finally:
                self._publish()

    def _publish(self) -> None:
        with self.hold_sync():
            self._revision = self._session.revision
            self.selection = self._session.selected

    @traitlets.validate("selection")
    def _validate_selection(self, proposal: Any) -> Value | None:
        key, trace = proposal["value"], self._session.trace
        if isinstance(key, Value) and key.tensor not in trace.graph.index.of:
            index = index_in(trace.graph, key.trace.graph, key.index)
            key = key.name if index is None else index  # from before an edit, or another run
        if "selection" in self._property_lock and key is not None and key >= len(trace):
            key = None  # clicked just as the kernel replaced the graph
        value = None if key is None else trace[key]
        self._session.selected = None if value is None else value.index
        return value

    @traitlets.observe("selection")
    def _on_selection(self, change: Any) -> None:
        old, new = change["old"], change["new"]
        same = isinstance(old, Value) and new and (old.index, old.ne) == (new.index, new.ne)
        if not same and "_box" not in self._property_lock:
            self._box = None

    def _on_request(self, _: Any, request: Any, buffers: Any) -> None:
        match request:
            case {"event": "opened", "view": str(view)}:
                return self._tether.opened(view)
            case {"event": "closed", "view": str(view)}:
                return self._tether.closed(view)
        with self._lock:
            reply = answer(self._session, request)
            self._watch(self._session.recording)
            try:
                self._publish()
            finally:  # a user's observer may raise, and the browser must not be left waiting
                self.send(*reply)

    def _watch(self, recording: Any) -> None:
        if isinstance(recording, Recording) and recording is not self._watched:
            self._watched = recording
            if recording.returncode is None and (recording.command or not recording):
                tell = weakref.WeakMethod(self._tell_of_growth)
                threading.Thread(target=_poll, args=[recording, tell], daemon=True).start()

    def _tell_of_growth(self, recording: Recording, has_grown: bool) -> bool:
        """The browser then asks for a refresh. False once the recording is no longer shown."""
        is_shown = self.comm is not None and self._watched is recording
        if is_shown and has_grown:
            self.send({"event": "grown"})
        return is_shown

    def __repr__(self) -> str:
        obj, selection = self._session.obj, self.selection
        parts = [obj] if selection is None or isinstance(obj, Report) else [obj, selection]
        texts = map(repr, parts[-1:] if isinstance(obj, Value) else parts)
        with self._lock:
            panel = filter(None, [opening.text_of(self._session)])
        return "\n".join([*texts, *panel, *map(printable, self._session.notices())])

    def _repr_mimebundle_(self, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        data, metadata = super()._repr_mimebundle_(**kwargs) or ({}, {})
        with self._lock:
            session = self._session
            if self.panel is None:  # otherwise the text tells more than a picture of the graph
                png = picture(session.obj, session.trace, session.selected)
                self._picture = data["image/png"] = base64.b64encode(png).decode()
        self._tether.displayed()
        return data, metadata | MARK


_MISSPELT = {
    "color": "Use .colour.",
    "select selected": "Use .selection.",
    "breakpoint": "Use .breakpoints.",
}
lacks(Debugger, _MISSPELT, Unsettable)


def _poll(recording: Recording, tell: Callable[[], Callable[..., bool] | None]) -> None:
    """Watch a recording grow, without keeping its widget alive."""
    before = None
    while method := tell():
        now = (recording.about.reader.size, len(recording), getattr(recording, "running", False))
        if not method(recording, now != before) or recording.returncode is not None:
            return
        before, method = now, None
        time.sleep(_POLL)
