"""A GGUF's keys beside the reference's, be that a configuration or another GGUF."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from ggnb._core import Provenance, Table, Trace
from ggnb._diagnose.compare.config.stated import Configuration, Metadata, Stated, products
from ggnb._diagnose.compare.numbers import literal
from ggnb._diagnose.compare.tolerances import SAME_NUMBER

WINDOW_KEY = "attention.sliding_window"

_LONGEST_VALUE = 60  # characters
_CONTEXT = "context_length"
_USUAL_CONTEXTS = (2**11, 2**12, 2**17, 2**18, 2**20)  # that converters write, whatever the model's
_RESERVED_POSITIONS = 2  # that RoBERTa's table has before the first token's
# What llama.cpp takes for a missing key, whatever the architecture.
_DEFAULTS = {"rope.freq_base": 1e4, "rope.scaling.factor": 1.0, "rope.scaling.type": "linear"}
# Converters work these out in many ways. The weights' shapes vouch for them too.
_SIZES = re.compile(r"(feed_forward|embedding)_length|(vocab|inner)_size")
_PARSERS: dict[str, Callable[[str], Any]] = {
    "int": int,
    "float": float,
    "str": str,
    "bool": {"true": True, "false": False}.get,
}


class Status(Enum):
    AGREES = auto()
    CONTRADICTS = auto()
    UNSURE = auto()  # they differ, as they also do in healthy files: one is missing, say


class Entry(NamedTuple):
    """A hyperparameter on both sides. None stands for a missing one."""

    key: str
    value: Any
    their_key: str
    their_value: Any
    status: Status

    def __str__(self) -> str:
        theirs = "" if self.their_key == self.key else f" {self.their_key}"
        mine = f"{self.key} is {_shown(self.value)}"
        return f"{mine}, but the reference's{theirs} is {_shown(self.their_value)}"

    @property
    def short(self) -> str:
        """The key without the architecture before it."""
        return self.key.partition(".")[2]

    @property
    def fix(self) -> str | None:
        kind = type(self.their_value if self.value is None else self.value)
        numbers = (int, float, bool)
        is_number = type(self.their_value) in numbers and math.isfinite(self.their_value)
        if kind is str or (kind in numbers and is_number):
            return override(self.key, kind(self.their_value))
        return None


def override(key: str, value: Any) -> str | None:
    """The advice to give a key another value, unless they are unfit for a command line."""
    text = value if isinstance(value, str) else literal(value).lower()
    safe = re.fullmatch(r"[\w.-]+ [\w.+-]+", f"{key} {text}", re.ASCII)
    return f"Try --override-kv {key}={type(value).__name__}:{text}" if safe else None


def compared(mine: Trace, theirs: Trace) -> list[Entry]:
    """Every key that the other side has too, or determines."""
    (prefix, own), (_, other) = own_keys(mine.metadata), own_keys(theirs.metadata)
    if own and other:
        return [_beside(prefix + key, own.get(key), other.get(key)) for key in own | other]
    if other:
        return [Entry(*e[2:4], *e[:2], e.status) for e in compared(theirs, mine)]
    return list(_against_configuration(mine, theirs)) if own else []


def table(found: Sequence[Entry]) -> Table:
    rows = [
        {"key": e.key, "value": _shown(e.value), "reference key": e.their_key}
        | {"reference value": _shown(e.their_value), "agrees": e.status is Status.AGREES}
        for e in found
        if e.value is not None or e.status is Status.CONTRADICTS or e.key == e.their_key
    ]
    return Table("Hyperparameters", rows)


def own_keys(metadata: Metadata) -> tuple[str, dict[str, Any]]:
    """The prefix of the architecture's own keys, and those keys without it, as a run had them."""
    prefix = f"{metadata.get('general.architecture')}."
    keys = {k: _plain(metadata[k]) for k in metadata if k.startswith(prefix)}
    if keys:
        keys |= _overrides(Provenance.of(metadata).command or ())
    return prefix, {k.removeprefix(prefix): v for k, v in keys.items() if k.startswith(prefix)}


def folded_scales(mine: Metadata, theirs: Metadata) -> set[float]:
    """The factors that the converter may have put into weights, since no key has them."""
    kept = [value for value in own_keys(mine)[1].values() if type(value) is float]
    stated = Configuration(theirs).multipliers()
    return products({m for m in stated if not any(same(m, value) for value in kept)})


def same(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, int | float) and isinstance(b, int | float):
        return math.isclose(a, b, rel_tol=SAME_NUMBER)
    return bool(a == b)


def _beside(key: str, value: Any, theirs: Any) -> Entry:
    status = Status.UNSURE if value is None or theirs is None else Status.CONTRADICTS
    return Entry(key, value, key, theirs, Status.AGREES if same(value, theirs) else status)


def _against_configuration(mine: Trace, theirs: Trace) -> Iterator[Entry]:
    prefix, own = own_keys(mine.metadata)
    axes = {n for leaf in mine.graph.leaves if "input" not in leaf.flags for n in leaf.ne}
    for key, options in Configuration(theirs.metadata).determined().items():
        value = own.get(key)
        effective = _DEFAULTS.get(key) if value is None else value
        if agreeing := next((s for s in options if _agrees(key, effective, s.value)), None):
            yield Entry(prefix + key, value, *agreeing, Status.AGREES)
            continue
        unsure = effective is None or _is_custom(key, value, options[0], own, axes)
        stated = next((s for s in options if type(s.value) is type(value)), options[0])
        yield Entry(prefix + key, value, *stated, Status.UNSURE if unsure else Status.CONTRADICTS)


def _agrees(key: str, value: Any, stated: Any) -> bool:
    """A key may have a value for each layer, with 0 for the layers that lack the thing."""
    if isinstance(value, list) and not isinstance(stated, list):
        return any(value) and all(same(x, stated) for x in value if x)
    if isinstance(stated, list) and not isinstance(value, list):
        return all(same(value, x) for x in stated)
    return same(value, stated) or (key == "rope.scaling.factor" and same(value or 1, stated))


def _is_custom(key: str, value: Any, stated: Stated, own: Metadata, axes: set[int]) -> bool:
    """Whether converters are known to write such a value in the place of the configuration's."""
    if value is None:  # a model without RoPE needs no base
        return not any(name.startswith(("rope.", "attention.head_count_kv")) for name in own)
    if key == _CONTEXT and isinstance(stated.value, int):
        factor = own.get("rope.scaling.factor")
        stretched = stated.value * factor if isinstance(factor, float) else None
        reserved = stated.value - _RESERVED_POSITIONS
        return value in (*_USUAL_CONTEXTS, own.get("embedding_length"), stretched, reserved)
    if _SIZES.search(key):
        return all(size in (0, *axes) for size in (value if isinstance(value, list) else [value]))
    if key == WINDOW_KEY and not stated.value:  # none of the model's contexts is longer
        context = own.get(_CONTEXT)
        return isinstance(value, int) and isinstance(context, int) and value >= context
    # Several counts are 0 in a model without attention.
    return value == 0 and key.startswith("attention.") and not own.get("feed_forward_length")


def _overrides(command: Sequence[str]) -> dict[str, Any]:
    """What llama.cpp's --override-kv KEY=TYPE:VALUE[,…] puts in the place of the file's."""
    found = {}
    given = (b for a, b in itertools.pairwise(command) if a == "--override-kv")
    for key, kind, text in re.findall(r"([^=,]+)=(int|float|bool|str):([^,]*)", ",".join(given)):
        try:
            found[key] = _PARSERS[kind](text)
        except ValueError:  # llama.cpp reads what it can of it, which is not known here
            found[key] = None
    return found


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _shown(value: Any) -> str:
    return "not set" if value is None else literal(value)[:_LONGEST_VALUE]
