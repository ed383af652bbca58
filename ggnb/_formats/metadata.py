"""A file's keys, read on first use. Each of the large ones waits for its own."""

import functools
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from ggnb._base.mistakes import NoKey
from ggnb._core import printable
from ggnb._core.provenance import PREFIX, without_provenance


class Deferred(NamedTuple):
    """A list that has not been decoded."""

    length: int
    read: Callable[[], list[Any]]


class Metadata(Mapping[str, Any]):
    """`own` gives ggnb's own keys, which can then be had without reading the others."""

    def __init__(
        self,
        read: Callable[[], dict[str, Any]],
        own: Callable[[], dict[str, Any]] | None = None,
    ) -> None:
        self._read, self._own = read, own and functools.cache(own)

    @functools.cached_property
    def _entries(self) -> dict[str, Any]:
        return without_provenance(self._read()) | self._own() if self._own else self._read()

    def __getitem__(self, key: str) -> Any:
        if self._own and isinstance(key, str) and key.startswith(PREFIX):
            return self._own()[key]
        if key not in self._entries:
            raise NoKey(key).among(self._entries)
        if isinstance(entry := self._entries[key], Deferred):
            entry = self._entries[key] = entry.read()
        return entry

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        brief = reprlib.Repr()
        brief.maxstring = 70

        def shown(entry: Any) -> str:
            length = entry.length if isinstance(entry, Deferred) else 0
            length = len(entry) if isinstance(entry, list) else length
            return f"[{length} items]" if length > brief.maxlist else brief.repr(entry)

        return "\n".join(printable(f"{k}: {shown(v)}") for k, v in self._entries.items()) or "{}"
