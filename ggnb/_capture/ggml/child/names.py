"""Ops and types by name, since their numbers differ between releases."""

import ctypes as c

from .calls import POINTER, SCOPE, call, library_of

_MOST_NAMES = 512  # far more than any of ggml's tables has


class Names:
    """The numbers that this build gives to ops and types.

    ggml does not say how long its tables are. They end where an entry is no text of the library's.
    """

    def __init__(self, library: str | None) -> None:
        self.library = library
        self.known: dict[tuple[str, str], int | None] = {}

    def number(self, table: str, name: str) -> int | None:
        if (table, name) not in self.known:
            self.known[table, name] = self._find(table, name.encode())
        return self.known[table, name]

    def _find(self, table: str, name: bytes) -> int | None:
        if table != "type" and not hasattr(SCOPE, f"ggml_{table}_name"):
            return None
        for number in range(_MOST_NAMES):
            entry = self._type(number) if table == "type" else call(f"ggml_{table}_name", number)
            if entry and library_of(entry) == self.library:
                if c.string_at(entry) == name:
                    return number
            elif entry or table != "type":  # a type that was removed has no name
                break
        return None

    def _type(self, number: int) -> int | None:
        first, second = (call("ggml_get_type_traits", n) for n in (0, 1))
        entry = first + number * (second - first)
        return POINTER.from_address(entry).value if library_of(entry) == self.library else 1
