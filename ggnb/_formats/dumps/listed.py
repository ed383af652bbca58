"""A model as a listing or a configuration describes it: keys and shapes, but no values."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ggnb._core import Gap, Layout, Trace, listed
from ggnb._core.types import TYPES
from ggnb._formats.dumps.lines import Lines
from ggnb._formats.dumps.outline import Outline, layout_of
from ggnb._formats.metadata import Metadata

ARCHITECTURE = "general.architecture"

_GAP = Gap(
    "a listing has only keys and shapes, so no weight's values are checked",
    "For those, give the GGUF itself.",
)
_NO_WEIGHTS = Gap(
    "a configuration has no weights, so none is checked", "For those, give the model's folder."
)
_TYPE_NAMES = {name.lower(): name for name in TYPES}
_OWN_KEY = re.compile(r"([\w-]++)\.(?:block_count|\w++_length|attention\.|rope\.|vocab_size)")
_COUNTS = {"GGUF.kv_count": "key_count", "GGUF.tensor_count": "tensor_count"}  # gguf-dump's own


@dataclass
class Model:
    """What has been read of one model."""

    keys: dict[str, Any] = field(default_factory=dict)
    cut: list[str] = field(default_factory=list)  # the keys whose values are not printed in full
    margins: dict[str, float] = field(default_factory=dict)  # how far printing may have rounded
    last: str | None = None  # the key or tensor in whose line the text stops, perhaps too early
    tensors: dict[str, Layout] = field(default_factory=dict)
    key_count: int | None = None  # as the listing states them
    tensor_count: int | None = None
    summary: dict[str, tuple[Any, float]] = field(default_factory=dict)  # print_info's, and margins
    overrides: dict[str, Any] = field(default_factory=dict)
    keys_seen: int = 0

    def put(self, key: str, value: Any) -> None:
        """value: None if it is not known."""
        if key in _COUNTS and type(value) is int:
            setattr(self, _COUNTS[key], value)
        if key.startswith("GGUF."):
            return
        self.keys_seen += 1
        if value is None:
            self.cut.append(key)
        else:
            self.keys[key] = value

    def add_tensor(self, name: str, type: str, ne: str, lines: Lines, line: int) -> None:
        self.tensors[name] = layout_of(lines, _TYPE_NAMES.get(type.lower(), type), ne, line)

    @property
    def has_all_keys(self) -> bool:
        return self.keys_seen == self.key_count

    @property
    def has_all_tensors(self) -> bool:
        is_shard = self.keys.get("split.count", 0) not in (0, 1)
        is_cut = self.last in self.tensors and not str(self.last).endswith((".weight", ".bias"))
        return len(self.tensors) == self.tensor_count and not is_shard and not is_cut

    def lacks(self, key: str) -> bool:
        """Whether the file may have a key that the listing does not give."""
        return key not in self.keys and (key in self.cut or not self.has_all_keys)

    def may_be(self, key: str, value: Any) -> bool:
        """Whether the file may have this value, for all that the listing shows."""
        own = self.keys.get(key)
        if own is None:
            return self.lacks(key)
        if key == self.last and (type(own) is float or str(value).startswith(str(own))):
            return True  # a float may have lost its exponent
        pairs = np.array([own, value], object).reshape(2, -1).T if _alike(own, value) else ()
        return len(pairs) > 0 and all(abs(a - b) <= self.margins.get(key, 0) for a, b in pairs)

    def is_within(self, other: "Model") -> bool:
        mine, theirs = (repr(list(model.keys.items()))[1:-1] for model in (self, other))
        return mine in theirs and self.tensors.items() <= other.tensors.items()


class Listed(Outline):
    """A configuration's model is empty: its settings are the Trace's metadata alone."""

    def __init__(self, model: Model, *, is_configuration: bool = False) -> None:
        super().__init__("a listing", "has only shapes", _NO_WEIGHTS if is_configuration else _GAP)
        self.model, self.is_configuration = model, is_configuration
        for name, layout in model.tensors.items():
            self.leaf(name, layout, weight=True)


def f32(number: float) -> float:
    """What the file holds, if it was printed with the fewest digits that tell."""
    with np.errstate(over="ignore"):
        return float(np.float32(number))


def traces_of(found: Sequence[Model], lines: Lines) -> Sequence[Trace]:
    """One for each model. A program often lists the same one several times."""
    models: list[Model] = []
    for model in map(_completed, found):
        if (model.keys or model.cut or model.tensors) and not any(map(model.is_within, models)):
            models = [*(other for other in models if not other.is_within(model)), model]
    if not models:
        raise lines.error("this is from a model's listing, but it has no key and no tensor")
    traces: list[Trace] = []
    for number, model in enumerate(models):
        notes, place = [*_notes(model), *lines.notes], {}
        if len(models) > 1:
            notes.append(f"It lists {len(models)} models. evaluation= (--evaluation) chooses one.")
            place = {"evaluation": number, "recording": traces}
        metadata = Metadata(model.keys.copy)
        traces.append(Listed(model).trace(lines.title, notes, metadata=metadata, **place))
    return traces


def _completed(model: Model) -> Model:
    """With what the rest of the text says of the keys that it lacks."""
    prefixes = (found[1] for key in (*model.keys, *model.cut) if (found := _OWN_KEY.match(key)))
    stated = model.summary.pop(ARCHITECTURE, (None,))[0]
    if ARCHITECTURE not in model.keys and (name := stated or next(prefixes, None)):
        model.keys = {ARCHITECTURE: name} | model.keys
    for short, (value, margin) in model.summary.items() if ARCHITECTURE in model.keys else ():
        key = f"{model.keys[ARCHITECTURE]}.{short}"
        if model.lacks(key) or model.keys.get(key) == 0 < model.margins.get(key, 0):
            model.keys[key], model.margins[key] = value, margin
    model.keys |= model.overrides
    model.cut = [key for key in model.cut if key not in model.keys]
    return model


def _notes(model: Model) -> Iterator[str]:
    if not model.tensors:
        yield "A listing of keys, without the tensors."
    elif model.tensor_count not in (None, len(model.tensors)):
        yield f"A listing without values, of {len(model.tensors)} of {model.tensor_count} tensors."
    else:
        yield "A listing without values."
    if model.key_count is None:
        yield "Its start is cut off, so keys may be missing."
    elif not model.has_all_keys:
        yield f"It is cut off or damaged: it has {model.keys_seen} of {model.key_count} keys."
    if model.cut:
        yield f"Not printed in full, and so left out: {listed(model.cut)}."
    if model.overrides:
        yield f"As --override-kv set them: {listed(model.overrides)}."


def _alike(a: Any, b: Any) -> bool:
    """Whether both are numbers, or equally many."""
    lists = [x if isinstance(x, list) else [x] for x in (a, b)]
    numbers = all(type(x) in (int, float) and math.isfinite(x) for some in lists for x in some)
    return numbers and isinstance(a, list) == isinstance(b, list) and len(lists[0]) == len(lists[1])
