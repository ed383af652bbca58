"""What a model's file says of itself: its keys, its tokenizer, and its weights by layer."""

import re
import reprlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ggnb._analysis.layers import layer_in
from ggnb._analysis.weights import is_weight
from ggnb._base.words import ranges, size_text
from ggnb._core import Tensor, Trace, counted, printable
from ggnb._core.provenance import without_provenance
from ggnb._formats.vocabulary import Vocabulary, vocabulary_of
from ggnb._views.text import table

_TEMPLATE = "tokenizer.chat_template"
_TOKEN_KEY = re.compile(r"(?:tokenizer\.ggml\.)?(\w+)_token_id")
_ITEMS_SHOWN = 6  # of a list that has no entry for each layer, and so is long
_LONG_LIST = 256
_TEXT_SHOWN = 72  # characters of a value, in the text


class Part(NamedTuple):
    """A layer's weights, or one weight outside the layers."""

    layer: int | None
    weights: list[Tensor]

    @property
    def parameters(self) -> int:
        return sum(weight.layout.size for weight in self.weights)

    @property
    def bytes_by_type(self) -> dict[str, int]:
        """The largest share first."""
        sizes: Counter[str] = Counter()
        for weight in self.weights:
            sizes[weight.type] += bytes_of(weight)
        return dict(sizes.most_common())


def bytes_of(weight: Tensor) -> int:
    return weight.layout.end - weight.layout.offset


def describes_model(trace: Trace) -> bool:
    if any(not key.startswith("ggnb.") for key in trace.metadata):
        return True
    return not trace.graph.nodes and any(map(is_weight, trace.graph.leaves))


def parts(trace: Trace) -> list[Part]:
    """What lies outside the layers comes first. A run has only the weights that it used."""
    by_layer: dict[int | None, list[Tensor]] = {}
    for leaf in filter(is_weight, trace.graph.leaves):
        by_layer.setdefault(layer_in(leaf.name), []).append(leaf)
    outside = [Part(None, [leaf]) for leaf in by_layer.pop(None, [])]
    return outside + [Part(n, by_layer[n]) for n in sorted(n for n in by_layer if n is not None)]


def entries(trace: Trace) -> dict[str, str]:
    """The keys, with each long list cut short."""
    return {key: _spelled(value) for key, value in without_provenance(trace.metadata).items()}


def templates(metadata: Mapping[str, Any]) -> dict[str, str]:
    """By name. The one without a name is "default"."""
    found = (key for key in metadata if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}."))
    return {key[len(_TEMPLATE) + 1 :] or "default": str(metadata[key]) for key in found}


def roles(metadata: Mapping[str, Any]) -> dict[str, int]:
    """The ids of the tokens that have a role, such as "bos" and "eos"."""
    keys = filter(None, map(_TOKEN_KEY.fullmatch, metadata))
    return {key[1]: metadata[key[0]] for key in keys if type(metadata[key[0]]) is int}


def summary(trace: Trace, some: Sequence[Part], vocabulary: Vocabulary | None) -> str:
    whole = Part(None, [weight for part in some for weight in part.weights])
    size, kind = sum(whole.bytes_by_type.values()), _architecture(trace.metadata)
    facts = [kind] if kind else []
    if layers := sum(part.layer is not None for part in some):
        facts.append(counted(layers, "layer"))
    if whole.parameters:
        facts.append(f"{counted(whole.parameters, 'parameter')} in {size_text(size)}")
        facts.append(f"{8 * size / whole.parameters:.2f} bits each")
    else:
        facts.append("no weights")
    if vocabulary:
        facts.append(f"a vocabulary of {counted(len(vocabulary.pieces), 'token')}")
    return printable(", ".join(facts))


def text_of(trace: Trace) -> str:
    some, vocabulary = parts(trace), vocabulary_of(trace.metadata)
    blocks = [f"Model: {summary(trace, some, vocabulary)}"]
    alike: dict[tuple[Any, ...], list[Part]] = {}
    for n, part in enumerate(some):
        key = (n if part.layer is None else None, part.parameters, *part.bytes_by_type.items())
        alike.setdefault(key, []).append(part)
    if rows := [_row(group) for group in alike.values()]:
        blocks.append(table("Weights", rows))
    if vocabulary and (named := roles(trace.metadata)):
        known = {role: id for role, id in named.items() if 0 <= id < len(vocabulary.pieces)}
        tokens = [[f"  {role}", str(id), repr(vocabulary.text(id))] for role, id in known.items()]
        blocks.append(table("Special tokens", tokens))
    if keys := entries(trace):
        blocks.append(table("Metadata", [[f"  {key}", _cut(text)] for key, text in keys.items()]))
    return "\n".join(blocks)


def _row(group: Sequence[Part]) -> list[str]:
    first, layers = group[0], [part.layer for part in group if part.layer is not None]
    name = f"layer {layers[0]}" if layers else first.weights[0].name
    if len(layers) > 1:
        name = f"each of layers {ranges(layers, '–')}"
    types = ", ".join(f"{type} {size_text(size)}" for type, size in first.bytes_by_type.items())
    return [f"  {name}", f"{first.parameters:>13,}", types]


def _architecture(metadata: Mapping[str, Any]) -> str:
    return str(metadata.get("general.architecture") or metadata.get("model_type") or "")


def _spelled(value: Any) -> str:
    if isinstance(value, list) and len(value) > _LONG_LIST:
        first = ", ".join(map(reprlib.repr, value[:_ITEMS_SHOWN]))
        return f"{counted(len(value), 'item')}: {first}, …"
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def _cut(text: str) -> str:
    return text if len(text) <= _TEXT_SHOWN else f"{text[:_TEXT_SHOWN]}…"
