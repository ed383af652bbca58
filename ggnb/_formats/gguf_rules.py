"""What ggml's loader, `gguf_init_from_file`, asks of a file beyond a header that can be read."""

import contextlib
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ggnb._core import TYPES, ElementType
from ggnb._formats.flaws import CUT_OFF, FETCH_AGAIN, Flaw, overlaps

ALIGNMENT = "general.alignment"
DEFAULT_ALIGNMENT = 32
BY_ID = {type.id: type for type in TYPES.values()}

_MAX_NAME = 64  # GGML_MAX_NAME, which counts the closing zero
_MAX_AXES = 4
_INT64_MAX, _SIZE_MAX = 2**63 - 1, 2**64 - 1
_VALUE_TYPES = (
    *("u8", "i8", "u16", "i16", "u32", "i32", "f32", "bool"),
    *("string", "array", "u64", "i64", "f64"),
)
_REMOVED = {
    4: "q4_2",
    5: "q4_3",
    31: "q4_0_4_4",
    32: "q4_0_4_8",
    33: "q4_0_8_8",
    36: "iq4_nl_4_4",
    37: "iq4_nl_4_8",
    38: "iq4_nl_8_8",
}
_CONVERT = "Convert the model again, with a current converter."
_PACK = "Write the data in the order of the table, and pad each tensor only to the alignment."


class Entry(NamedTuple):
    """A row of the table of tensors."""

    name: str  # of its leaf, so no other has it
    name_size: int  # in bytes, as the file has it
    ne: tuple[int, ...]
    type_id: int
    offset: int
    type: ElementType | None
    size: int | None  # in bytes; None if the type and shape give none


def entry_of(name: str, name_size: int, ne: Sequence[int], type_id: int, offset: int) -> Entry:
    type, size = BY_ID.get(type_id), None
    if type and (ne[0] if ne else 1) % type.block == 0 and not _overflows(ne):
        size = math.prod(ne) // type.block * type.size
    return Entry(name, name_size, tuple(ne), type_id, offset, type, size)


def type_name(entry: Entry) -> str:
    return entry.type.name if entry.type else _REMOVED.get(entry.type_id, f"type_{entry.type_id}")


def refusal(what: str, text: str, fix: str, tensor: str | None = None, key: str = "") -> Flaw:
    return Flaw(f"ggml refuses {what}", text, fix, tensor, key)


def of_version(file: str, version: int, is_big_endian: bool) -> Iterator[Flaw]:
    if is_big_endian:
        text = f"{file} is big-endian, so ggml loads it only on a big-endian machine."
        fix = "`gguf-convert-endian FILE little` converts it."
        yield refusal("the byte order", text, fix, key=file)
    if version not in (2, 3):
        text = f"{file} is GGUF version {version}, and ggml loads only versions 2 and 3."
        yield refusal("the version", text, _CONVERT, key=file)


def of_key(key: str, is_repeated: bool, is_nested: bool) -> Iterator[Flaw]:
    if not key:
        yield refusal("an empty key", "A key has no name.", "Name it, or leave it out.", key='""')
    elif is_repeated:
        text = f"The key {key[:80]!r} appears twice. ggnb shows its first value."
        yield refusal("a repeated key", text, "Write it once.", key=key)
    if is_nested:
        text = f"{key[:80]!r} is a nested array, which GGUF defines but ggml does not load."
        fix = "Flatten it, or give each inner array a key of its own."
        yield refusal("a nested array", text, fix, key=key)


def alignment_of(value: Any, kind: int) -> tuple[int, list[Flaw]]:
    """What the writer will have meant by the key's value, and what ggml has against that."""
    meant = DEFAULT_ALIGNMENT
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        number = int(value[0] if isinstance(value, list) and value else value)
        meant = number if 0 < number < 2**32 else meant
    if (stored := _VALUE_TYPES[kind]) != "u32":
        text = f"{ALIGNMENT} is stored as {stored}, but must be a u32."
    elif value.bit_count() != 1:
        text = f"{ALIGNMENT} is {value}, which is not a power of 2."
    else:
        return meant, []
    text += f" ggnb takes the data to be aligned to {meant}."
    fix = "Write a power of 2 as a u32, or leave the key out and align to 32."
    return meant, [refusal("the alignment", text, fix, key=ALIGNMENT)]


def repeated_name(name: str, leaf: str) -> Flaw:
    text = f"Two tensors are named {name!r}. ggnb calls the later one {leaf!r}."
    return refusal("a repeated name", text, "Check how the converter maps names.", leaf)


def of_entry(entry: Entry) -> Iterator[Flaw]:
    name, ne, type = entry.name, entry.ne, entry.type
    if entry.name_size >= _MAX_NAME:
        text = f"The name is {entry.name_size} bytes long, and ggml holds at most {_MAX_NAME - 1}."
        fix = "Shorten it, or build ggml with a larger GGML_MAX_NAME."
        yield refusal("a long name", text, fix, name)
    if len(ne) > _MAX_AXES:
        text = f"It has {len(ne)} axes, ne {ne}, and ggml has only {_MAX_AXES}."
        yield refusal("more than four axes", text, "Merge or split axes in the converter.", name)
    if entry.type_id in _REMOVED:
        text = f"Its type is {type_name(entry)} ({entry.type_id}), which ggml has removed."
        yield refusal("a removed type", text, "Quantise the model again.", name)
    elif type is None:
        text = f"Its type is number {entry.type_id}, which ggml 1.0 does not have."
        fix = "Load it with the fork or the later release that wrote it, or quantise it again."
        yield refusal("an unknown type", text, fix, name)
    if _overflows(ne) or (entry.size or 0) > _SIZE_MAX:
        text = f"Its ne is {ne}, which is negative or overflows 64 bits."
        yield refusal("an impossible shape", text, FETCH_AGAIN, name)
    elif type and entry.size is None:
        text = f"{type.name} stores blocks of {type.block} values, "
        text += f"so rows cannot be {ne[0] if ne else 1} long."
        fix = "Count ne in values, not bytes; or store it in a type whose blocks divide its rows."
        yield refusal("rows that are no whole blocks", text, fix, name)


def of_offsets(table: Sequence[Entry], alignment: int) -> Iterator[Flaw]:
    """ggml wants each tensor where the one before it ends. One that only follows is not blamed."""
    packed: int | None = 0  # where it would be if all before it were in their places
    following: int | None = 0  # where the one before it ends
    misplaced = []
    for entry in table:
        if following is not None and entry.offset not in (packed, following):
            misplaced.append((entry, following if packed is None else packed))
        if entry.size is None:
            packed = following = None
        else:
            padded = entry.size + -entry.size % alignment
            packed, following = None if packed is None else packed + padded, entry.offset + padded
    if not misplaced:
        return
    shared = overlaps((e.offset, e.offset + (e.size or 0), e.name) for e in table)
    is_in_order = all(a.offset <= b.offset for a, b in itertools.pairwise(table))
    for entry, due in misplaced:
        if entry.name in shared:
            what, result = "overlapping tensors", f"It overlaps {shared[entry.name]}."
        elif entry.offset % alignment:
            what, result = "an unaligned offset", f"That is no multiple of {alignment}."
        elif is_in_order and entry.offset > due:
            what, result = "a gap between tensors", "That leaves a gap."
        else:
            what, result = "tensors out of order", "The data is in another order than the table."
        text = f"Its offset is {entry.offset}, where ggml expects {due}. {result}"
        yield refusal(what, text, _PACK, entry.name)


def of_padding(file: str, start: int, end: int, size: int, alignment: int) -> Iterator[Flaw]:
    """For a file in which no tensor is cut. The data lies between `start` and `end`."""
    if start > size:
        text = f"{file} is cut off: its data starts at byte {start}, but it has {size}."
        yield Flaw(CUT_OFF, text, FETCH_AGAIN, key=file)
    elif end + (start - end) % alignment > size:
        text = f"{file} lacks the padding after its last tensor. llama.cpp loads it, but "
        text += "gguf_init_from_file does so only with no_alloc."
        yield Flaw("No last padding", text, "", key=file, is_tolerated=True)


def _overflows(ne: Sequence[int]) -> bool:
    """ggml multiplies the axes in order, so a later zero does not help."""
    return max((*ne, *itertools.accumulate(ne, operator.mul)), default=0) > _INT64_MAX
