"""`gg.Recording`: the evaluations in a file, as Traces."""

import contextlib
import functools
import operator
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, overload
from weakref import WeakValueDictionary

from ggnb._core.errors import Error, printable
from ggnb._core.graph import detached
from ggnb._core.provenance import Provenance
from ggnb._core.trace import Trace
from ggnb._formats import gguf
from ggnb._formats.ggtrace.ending import Ending, Interruption
from ggnb._formats.ggtrace.plain import decode, natural, text
from ggnb._formats.ggtrace.pure import PureTable
from ggnb._formats.ggtrace.reader import Reader
from ggnb._formats.ggtrace.records import EVAL, START, WARMUP
from ggnb._formats.ggtrace.store import FileStore
from ggnb._formats.ggtrace.table import Table
from ggnb._formats.ggtrace.versioning import RecordedTable
from ggnb._formats.ggtrace.weights import LazyMetadata, Model, Models
from ggnb._formats.guard import PathLike
from ggnb._formats.metadata import Metadata

_KEPT = 4  # how many traces and graphs are kept for their next use


class _NoSuchEvaluation(Error, IndexError):
    pass


class Recording(Sequence[Trace]):
    """The graphs that a program evaluated, in order: `recording[i]` is a Trace.

    weights: the model's GGUF, its folder, or several of these, if it is no longer where it was
        recorded or beside the recording.
    """

    def __init__(
        self, path: PathLike, *, weights: PathLike | Iterable[PathLike] | None = None
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise Error(f"Recording takes the path of a .ggtrace, but got {type(path).__name__}.")
        path = Path(path).expanduser().absolute()
        self._open(path, Reader(path, path.name), weights)

    def _open(self, path: Path, reader: Reader, weights: Any = None) -> None:
        self.path = path
        self._reader = reader
        self._models = Models(path.parent, weights)
        self._table = functools.lru_cache(_KEPT)(functools.partial(_read_table, reader))
        self._keys: dict[Model, Mapping[str, Any]] = {}
        self._traces: WeakValueDictionary[int, Trace] = WeakValueDictionary()
        self._recent: deque[Trace] = deque(maxlen=_KEPT)
        self._info: dict[str, Any] = {}
        with contextlib.suppress(Error):
            self._info = reader.json(reader.header(START.size, b"INFO"))
        self._read_ending()
        if self._models.given:
            self._models.check_given(self._all_models())

    def _read_ending(self, *more: Mapping[str, Any]) -> None:
        self._count = self._reader.count()
        with self._reader.parsing("a note"):
            self._ending = Ending.of([*more, *self._reader.notes()])

    @property
    def command(self) -> tuple[str, ...] | None:
        """The recorded command line; None in a file that `gg.save` made of a Trace."""
        with self._reader.parsing("the command line"):
            return tuple(map(text, self._info.get("command", ()))) or None

    @property
    def returncode(self) -> int | None:
        """The program's exit status, or minus the signal that ended it; None if not known."""
        return self._ending.returncode

    def first(self) -> Trace:
        """The first evaluation that is not a warm-up, or the last if the program got no further."""
        return self[next((i for i in range(len(self)) if not self._warmup(i)), -1)]

    def refresh(self) -> bool:
        """Take in what has been appended since the file was opened, and say if there was any."""
        if not self._reader.refresh():
            return False
        self._read_ending()
        self._forget_unfinished()
        return True

    def _forget_unfinished(self) -> None:
        for number, trace in list(self._traces.items()):
            if isinstance(trace.store, FileStore) and trace.store.status is None:
                del self._traces[number]

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Trace]:
        return (self[number] for number in range(len(self)))

    @overload
    def __getitem__(self, key: int) -> Trace: ...
    @overload
    def __getitem__(self, key: slice) -> list[Trace]: ...
    def __getitem__(self, key: int | slice) -> Trace | list[Trace]:
        if isinstance(key, slice):
            return [self[number] for number in range(len(self))[key]]
        try:
            number = range(len(self))[operator.index(key)]
        except TypeError:
            hint = f" For a tensor, use recording.first()[{key!r}]." * isinstance(key, str)
            raise Error(f"An evaluation is chosen by number, but got {key!r}.{hint}") from None
        except IndexError:
            held = f"evaluations 0 to {len(self) - 1}, not {key}" if self else "no evaluation"
            raise _NoSuchEvaluation(f"{self._reader.name} holds {held}.") from None
        if (trace := self._traces.get(number)) is None:
            with self._reader.parsing(f"evaluation {number}"):
                trace = self._traces[number] = self._trace(number)
            self._recent.append(trace)
        return trace

    def _fields(self, number: int) -> tuple[int, int, int, int]:
        return self._reader.fields(self._reader.evaluation(number, len(self)))

    def _warmup(self, number: int) -> bool:
        return bool(self._fields(number)[3] & WARMUP)

    def _all_models(self) -> Iterator[Model]:
        seen = set()
        for number in range(len(self)):
            if (offset := self._fields(number)[2]) in seen:
                continue
            seen.add(offset)
            content = self._reader.json(self._reader.header(offset, b"GRPH"))
            with self._reader.parsing("a graph's list of files"):
                yield from map(Model.of, content.get("files", ()))

    def _trace(self, number: int) -> Trace:
        header = self._reader.evaluation(number, len(self))
        details = self._reader.json(header, EVAL.size)
        table = self._table(self._fields(number)[2])
        store = FileStore(self._reader, header, table, self._models)
        if self._info.get("mode") == "structure":
            store.not_kept = "only the structure of the graph was recorded"
        if saved := details.get("interruption"):
            nodes = tuple(natural(index, table.nodes) for index in saved["nodes"])
            store.interruption = Interruption(nodes, text(saved["cause"]), bool(saved["crashed"]))
        elif store.status != 0:
            running = store.running() if isinstance(table, RecordedTable) else ()
            store.interruption = self._ending.interruption(running, store.status)
        notes = [*map(text, details.get("notes", ())), *self._remarks(store)]
        if natural(ordinal := details.get("ordinal", number)) != number and self._info.get(
            "sampled"
        ):
            notes.append(f"This is the program's evaluation {ordinal}.")
        return Trace(
            detached(store.graph),  # its leaves refer to the store, and so to that graph
            store,
            title=self.path.name,
            metadata=self._metadata(details, store),
            notes=list(dict.fromkeys(notes)),
            evaluation=number,
            warmup=self._warmup(number),
            recording=self,
        )

    def _remarks(self, store: FileStore) -> Iterator[str]:
        if store.interruption:
            yield f"Cut short: {store.interruption.describe(store.graph)}."
        if store.gaps:
            yield "Part of the file is damaged, and the values there are missing."
        for model in dict.fromkeys(stored.model for stored in store.stored.values()):
            if self._models.find(model) is None:
                yield f"Weights are missing: {self._models.why_missing(model)}."
        for pattern in self._info.get("keep") or ():
            if not store.graph.index.matching(text(pattern)):
                yield f"keep={pattern!r} matches no tensor here."
        kept = sum(bool(entry.get("kept")) for entry in store.table.entries)
        if self._info.get("layers") and 0 < kept <= len(store.graph.outputs):
            yield "layers= matches no node here."

    def _metadata(self, details: Mapping[str, Any], store: FileStore) -> Mapping[str, Any]:
        if "metadata" in details:
            return LazyMetadata(functools.partial(self._saved, natural(details["metadata"])))
        ggml, files = store.table.content.get("ggml", {}), store.files
        own = Provenance(
            command=list(self.command or ()),
            machine=text(self._info.get("machine", "")),
            ggml_version=text(ggml.get("version", "")),
            ggml_commit=text(ggml.get("commit", "")),
        )

        def read() -> Metadata:
            paths = [str((self._models.find(model) or model).path) for model in files]
            keys = self._keys_of(files[0]) if files else {}
            return Metadata(keys) | own._replace(model_paths=paths).metadata()

        return LazyMetadata(read)

    def _saved(self, offset: int) -> Metadata:
        content = self._reader.json(self._reader.header(offset, b"META"))
        with self._reader.parsing("the metadata"):
            return Metadata({text(key): value for key, value in decode(content).items()})

    def _keys_of(self, model: Model) -> Mapping[str, Any]:
        if model not in self._keys:
            if model.header:
                header = self._reader.data(model.header).copy()
            elif file := self._models.find(model):
                header = file.region(0, model.header_size, "its header")().copy()
            else:
                return {}
            self._keys[model] = gguf.read_metadata(header, model.name)
        return self._keys[model]

    @property
    def _notes(self) -> list[str]:
        """What a reader must know of the recording as a whole."""
        ending, notes = self._ending, []
        if ending.stopped:
            notes.append(f"Recording stopped before the program did: {ending.stopped}.")
        if ending.returncode:
            notes.append(f"The program {ending.outcome}.")
        if ending.returncode is None and self._info.get("command"):
            notes.append("The file has no end: it is cut off, or is still being written.")
        if ending.caught is not None:
            notes.append(
                f"Evaluation {ending.caught} has an unexpected NaN or Inf, and all values."
            )
        try:
            last = self[-1].about.notes if self else ()
        except Error as error:
            last = (str(error),)
        return notes + [f"Evaluation {len(self) - 1}: {note}" for note in last]

    def __repr__(self) -> str:
        size = f"{len(self)} evaluation{'s' * (len(self) != 1)}"
        return "\n".join(map(printable, (f"<Recording {self.path.name}: {size}>", *self._notes)))


def _read_table(reader: Reader, offset: int) -> Table:
    content = reader.json(reader.header(offset, b"GRPH"))
    try:
        return RecordedTable(content) if "ggml" in content else PureTable(content)
    except Error as error:
        raise reader.damaged(str(error).removesuffix(".")) from None
