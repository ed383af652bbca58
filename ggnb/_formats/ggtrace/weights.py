"""The GGUF files that a recording refers to: finding them, and refusing changed ones."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ggnb import _native
from ggnb._core import Bytes, Error, printable
from ggnb._formats.ggtrace.plain import expect, natural
from ggnb._formats.guard import PathLike
from ggnb._formats.kinds import GGUF_MAGIC
from ggnb._formats.mapped import MappedFile, Region


class Model(NamedTuple):
    """A GGUF as it was when the program opened it."""

    path: str
    size: int
    header_size: int
    header_crc: int
    header: int = 0  # the DATA record that holds its header, if one does

    @staticmethod
    def of(entry: Mapping[str, Any]) -> "Model":
        size, header_size, crc = (natural(entry[key]) for key in Model._fields[1:4])
        path = expect(entry["path"], str)
        return Model(path, size, header_size, crc, natural(entry.get("header", 0)))

    @property
    def name(self) -> str:
        return printable(os.path.basename(self.path))


class Stored(NamedTuple):
    """Where in a GGUF a weight is."""

    model: Model
    offset: int
    crc: int


class Models:
    """Looks for each file where `weights=` says, or else where it was and beside the recording."""

    def __init__(self, folder: Path, weights: PathLike | Iterable[PathLike] | None) -> None:
        given: Any = [weights] if isinstance(weights, str | os.PathLike) else weights
        try:
            self.given = [Path(path).expanduser().absolute() for path in given or ()]
        except (TypeError, ValueError):  # an array has no truth value
            raise Error(f"weights= is a path or several, but got {weights!r}.") from None
        for path in self.given:
            if not os.path.exists(path):
                raise Error(f"weights={printable(str(path))} does not exist.")
        self._folder = folder
        self._found: dict[Model, MappedFile] = {}
        self.verified: dict[tuple[Stored, int], Region] = {}  # by place and size

    def find(self, model: Model) -> MappedFile | None:
        if model in self._found:
            return self._found[model]
        for path in self._candidates(model):
            with contextlib.suppress(Error, ValueError):
                file = MappedFile(path)
                header = file.view()[: model.header_size]
                alike = file.size == model.size and header[:4] == GGUF_MAGIC
                if alike and _native.crc32(header) == model.header_crc:
                    self._found[model] = file
                    return file
        return None

    def _candidates(self, model: Model) -> Iterator[Path]:
        name = os.path.basename(model.path)
        yield from (path for path in self.given if not path.is_dir())
        for path in self.given:
            folder = path if path.is_dir() else path.parent
            if path.is_dir() or "-of-" in name:  # one shard leads to the others
                yield folder / name
                yield from sorted(folder.glob("*.gguf"))
        yield from (Path(model.path), self._folder / name)

    def check_given(self, models: Iterable[Model]) -> None:
        """Refuse a file or folder that `weights=` names, if none of `models` is there."""
        unmatched, first = self.given, None
        for model in models:
            first = first or model
            if file := self.find(model):
                unmatched = [p for p in unmatched if p not in (file.path, file.path.parent)]
            if not unmatched:
                return
        if first:
            raise Error(
                f"weights={printable(unmatched[0].name)} does not match {first.name}, the model "
                "that was recorded: the size or the header differs."
            )

    def why_missing(self, model: Model) -> str:
        beside = self._folder / os.path.basename(model.path)
        if os.path.isfile(model.path) or os.path.isfile(beside):
            return f"{model.name} has changed since it was recorded; weights= can name the original"
        return f"{model.name} was not found; weights= can say where it is"

    def read(self, stored: Stored, size: int, label: str) -> Bytes:
        if (file := self.find(stored.model)) is None:
            raise Error(f"{label} has no values: {self.why_missing(stored.model)}.")
        region = file.region(stored.offset, size, label)
        data = region()
        if (stored, size) not in self.verified:
            if _native.crc32(data) != stored.crc:
                raise Error(
                    f"{file.name} has changed since it was recorded: {label} holds other bytes. "
                    "weights= can name the original."
                )
            self.verified[stored, size] = region
        return data
