"""`gg.Recording`: the evaluations in a file, as Traces."""

import contextlib
import functools
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from ggnb._base.calls import explained
from ggnb._base.words import counted
from ggnb._core import Error, Gap, Provenance, Trace, printable
from ggnb._core.evaluations import Evaluations
from ggnb._core.graph import detached
from ggnb._formats import gguf
from ggnb._formats.ggtrace.ending import Ending, Interruption, cut_short
from ggnb._formats.ggtrace.memory import read_bases
from ggnb._formats.ggtrace.origins import Lines, lines_in
from ggnb._formats.ggtrace.plain import decode, natural, text
from ggnb._formats.ggtrace.pure import PureTable
from ggnb._formats.ggtrace.reader import Reader
from ggnb._formats.ggtrace.records import EVAL, START, WARMUP, EvalFields
from ggnb._formats.ggtrace.requests import read_request
from ggnb._formats.ggtrace.store import FileStore
from ggnb._formats.ggtrace.table import Table
from ggnb._formats.ggtrace.versioning import RecordedTable
from ggnb._formats.ggtrace.weights import Model, Models
from ggnb._formats.guard import PathLike
from ggnb._formats.metadata import Metadata
from ggnb._formats.sequences import TokenSequence, sequences_of

_KEPT = 4  # how many traces and graphs are kept for their next use


class Recording(Evaluations):
    """The graphs that a program evaluated, in order: `recording[i]` is a Trace.

    weights: the model's GGUF, its folder, or several of these, if it is no longer where it was
        recorded or beside the recording.
    """

    about: "TraceFile"

    @explained
    def __init__(
        self, path: PathLike, *, weights: PathLike | Iterable[PathLike] | None = None
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise Error(f"Recording takes the path of a .ggtrace, but got {type(path).__name__}.")
        self.path = Path(path).expanduser().absolute()
        self.about = TraceFile(self, Reader(self.path, self.path.name), weights)

    @property
    def command(self) -> tuple[str, ...] | None:
        """The recorded command line; None in a file that `gg.save` made of a Trace."""
        with self.about.reader.parsing("the command line"):
            return tuple(map(text, self.about.info.get("command", ()))) or None

    @property
    def returncode(self) -> int | None:
        """The program's exit status, or minus the signal that ended it; None if not known."""
        return self.about.ending.returncode

    def sequences(self) -> list[TokenSequence]:
        """What the model saw: each sequence of tokens, with restored ones and shared prefixes."""
        return sequences_of(self)

    def refresh(self) -> bool:
        """Take in what has been appended since the file was opened, and say if there was any."""
        if grown := self.about.reader.refresh():
            self.about.read_ending()
        return grown

    def _trace(self, number: int) -> Trace:
        return self.about.trace(number)

    def _samples(self) -> Iterator[int]:
        return self.about.first_with_each_graph()

    def __len__(self) -> int:
        return self.about.count

    def __repr__(self) -> str:
        return "\n".join([self.about.reader.heading(), *map(printable, self.about.notes())])


class TraceFile:
    """A Recording's file, as the other packages see it."""

    def __init__(self, recording: Recording, reader: Reader, weights: Any = None) -> None:
        self.reader, self.title = reader, reader.name
        self.info: dict[str, Any] = {}
        with contextlib.suppress(Error):
            self.info = reader.json(reader.header(START.size, b"INFO"))
        self._recording = recording
        self._models = Models(recording.path.parent, weights)
        self.lines: Lines = {}
        self._table = functools.lru_cache(_KEPT)(functools.partial(_read_table, reader, self.lines))
        self._keys: dict[Model, dict[str, Any]] = {}
        self._traces: WeakValueDictionary[int, Trace] = WeakValueDictionary()
        self.recent: deque[Trace] = deque(maxlen=_KEPT)
        self.stores: WeakKeyDictionary[FileStore, int] = WeakKeyDictionary()  # with their numbers
        self.released: dict[str, Any] = {}  # for the last NOTE, while space is being given back
        self.read_ending()
        if self._models.given:
            self._models.check_given(self._all_models())

    def read_ending(self, *more_notes: Mapping[str, Any]) -> None:
        """An evaluation that was unfinished is built anew when it is next asked for."""
        self.count = self.reader.count()
        with self.reader.parsing("a note"):
            notes = [*more_notes, *self.reader.notes(), self.released]
            self.ending = Ending.of(notes)
            if not (lines := self.find_lines(notes)).keys() <= self.lines.keys():
                self.lines.update(lines)
                self._table.cache_clear()
        for number, trace in list(self._traces.items()):
            if isinstance(trace.store, FileStore) and trace.store.status is None:
                del self._traces[number]

    def find_lines(self, notes: Sequence[Mapping[str, Any]]) -> Lines:
        return lines_in(notes)

    def forget_before(self, number: int) -> None:
        """Give back the memory that reading the earlier evaluations has taken."""
        for store, its_number in self.stores.items():
            if its_number < number:
                store.forget()
        self.reader.forget_before(number, {*self.stores.values(), *self.ending.spared})

    def released_before(self, number: int, spared: Iterable[int]) -> None:
        self.released = {"released": number, "spared": sorted({n for n in spared if n < number})}
        self.ending = self.ending._replace(released=number, spared=tuple(self.released["spared"]))

    def holds(self, number: int) -> bool:
        return not self.ending.is_released(number)

    def trace(self, number: int) -> Trace:
        if not self.holds(number):
            raise Error(
                f"Evaluation {number} is gone from {self.title}: diagnose gave its space back once "
                "it had been judged. With -o, or out=, it keeps the whole recording."
            )
        if (trace := self._traces.get(number)) is None:
            with self.reader.parsing(f"evaluation {number}"):
                trace = self._traces[number] = self._build(number)
            self.recent.append(trace)
        return trace

    def warmup(self, number: int) -> bool:
        return self.holds(number) and bool(self._fields(number).flags & WARMUP)

    def computed_by(self) -> str | None:
        """The program of the last evaluation, which `env` or a script may have started."""
        with contextlib.suppress(Error), self.reader.parsing("the program's name"):
            if self.count:
                header = self.reader.evaluation(self.count - 1, self.count)
                return printable(text(self.reader.json(header, EVAL.size).get("program", "")))
        return None

    def notes(self, said: Sequence[str] = ()) -> list[str]:
        """Of the last evaluation's notes, those that were `said` already are left out."""
        ending, notes = self.ending, []
        if ending.stopped:
            notes.append(f"Recording stopped before the program did: {ending.stopped}.")
        if ending.returncode:
            notes.append(f"The program {ending.outcome}.")
        if ending.returncode is None and self.info.get("command"):
            notes.append("The file has no end: it is cut off, or is still being written.")
        if (caught := ending.caught) is not None:
            notes.append(f"Evaluation {caught} has an unexpected NaN or Inf, and all values.")
        try:
            last = self.trace(self.count - 1).about.notes if self.count else ()
        except Error as error:
            last = (str(error),)
        return notes + [f"Evaluation {self.count - 1}: {n}" for n in last if n not in said]

    def losses(self) -> list[Gap]:
        """What an accident took from the end of the recording."""
        ending = self.ending
        if ending.stopped and not ending.at_size_limit:
            return [cut_short(ending.stopped)]
        if ending.signal and not ending.on_request:
            return [cut_short(f"the program {ending.outcome}")]
        if ending.returncode is None and self.info.get("command") and not ending.at_size_limit:
            return [cut_short("the file ends")]
        return []

    def selection(self) -> str | None:
        """A note on the evaluations that the user chose to record, if there may have been more."""
        if self.info.get("sampled"):
            return "Only the evaluations that were chosen are recorded (--evaluations)."
        first = self.info.get("first")
        if isinstance(first, int) and first <= sum(not self.warmup(n) for n in range(self.count)):
            return f"Recording stopped after {counted(first, 'evaluation')} (--evaluations)."
        return None

    @property
    def is_limited(self) -> bool:
        """Whether the user chose not to record the whole run."""
        return self.ending.at_size_limit or self.ending.on_request or bool(self.selection())

    def _fields(self, number: int) -> EvalFields:
        return self.reader.fields(self.reader.evaluation(number, self.count))

    def first_with_each_graph(self) -> Iterator[int]:
        seen = set()
        for number in filter(self.holds, range(self.count)):
            if (offset := self._fields(number).graph) not in seen:
                seen.add(offset)
                yield number

    def _all_models(self) -> Iterator[Model]:
        for number in self.first_with_each_graph():
            content = self.reader.json(self.reader.header(self._fields(number).graph, b"GRPH"))
            with self.reader.parsing("a graph's list of files"):
                yield from map(Model.of, content.get("files", ()))

    def _build(self, number: int) -> Trace:
        header = self.reader.evaluation(number, self.count)
        details = self.reader.json(header, EVAL.size)
        table = self._table(self._fields(number).graph)
        store = FileStore(self.reader, header, table, self._models)
        self.stores[store] = number
        store.bases = read_bases(details)
        if self.info.get("mode") == "structure":
            store.not_kept = "only the structure of the graph was recorded"
        if saved := details.get("interruption"):
            nodes = tuple(natural(index, table.nodes) for index in saved["nodes"])
            crashed, intended = bool(saved["crashed"]), bool(saved.get("intended"))
            store.interruption = Interruption(nodes, text(saved["cause"]), crashed, intended)
        elif store.status != 0:
            running = store.running() if isinstance(table, RecordedTable) else ()
            store.interruption = self.ending.interruption(running, store.status)
        notes = [*map(text, details.get("notes", ())), *self._remarks(store)]
        ordinal = natural(details.get("ordinal", number))
        if ordinal != number and self.info.get("sampled"):
            notes.append(f"This is the program's evaluation {ordinal}.")
        return Trace(
            detached(store.graph),  # its leaves refer to the store, and so to that graph
            store,
            title=self._recording.path.name,
            metadata=self._metadata(details, store),
            notes=list(dict.fromkeys(notes)),
            evaluation=number,
            warmup=self.warmup(number),
            recording=self._recording,
            request=read_request(details.get("request")),
        )

    def _remarks(self, store: FileStore) -> Iterator[str]:
        if store.interruption:
            yield f"Cut short: {store.interruption.describe(store.graph)}."
        if store.gaps:
            yield "Part of the file is damaged, and the values there are missing."
        yield from store.local_notes
        for pattern in self.info.get("keep") or ():
            if not store.graph.index.matching(text(pattern)):
                yield f"keep={pattern!r} matches no tensor here."
        kept = sum(bool(entry.get("kept")) for entry in store.table.entries)
        if self.info.get("layers") and 0 < kept <= len(store.graph.outputs):
            yield "layers= matches no node here."

    def _metadata(self, details: Mapping[str, Any], store: FileStore) -> Metadata:
        """A GGUF's keys take longer to read than a whole evaluation, so they wait for a use."""
        if "metadata" in details:
            return Metadata(functools.partial(self._saved, natural(details["metadata"])))
        content, files = store.table.content, store.files
        ggml = content.get("ggml", {})
        own = Provenance(
            command=list(self._recording.command or ()),
            machine=text(self.info.get("machine", "")),
            ggml_version=text(ggml.get("version", "")),
            ggml_commit=text(ggml.get("commit", "")),
        )
        if "library" in ggml:
            own = own._replace(
                library=text(ggml["library"]),
                preload=text(ggml["preload"]),
                ggml_env=_texts(ggml["env"]),
                devices={text(name): _texts(about) for name, about in content["devices"].items()},
            )

        def known() -> dict[str, Any]:
            paths = [str((self._models.find(model) or model).path) for model in files]
            return own._replace(model_paths=paths).metadata()

        return Metadata(lambda: self._keys_of(files[0]) if files else {}, known)

    def _saved(self, offset: int) -> dict[str, Any]:
        content = self.reader.json(self.reader.header(offset, b"META"))
        with self.reader.parsing("the metadata"):
            return {text(key): value for key, value in decode(content).items()}

    def _keys_of(self, model: Model) -> dict[str, Any]:
        if model not in self._keys:
            if model.header:
                header = self.reader.data(model.header)
            elif file := self._models.find(model):
                header = file.region(0, model.header_size, "its header")()
            else:
                return {}
            self._keys[model] = gguf.read_keys(header.copy(), model.name)
        return self._keys[model]


def _texts(content: Mapping[str, Any]) -> dict[str, str]:
    return {text(key): text(value) for key, value in content.items()}


def _read_table(reader: Reader, lines: Lines, offset: int) -> Table:
    content = reader.json(reader.header(offset, b"GRPH"))
    try:
        return RecordedTable(content, lines) if "ggml" in content else PureTable(content)
    except Error as error:
        raise reader.damaged(str(error).removesuffix(".")) from None
