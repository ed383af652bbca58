"""The GGUF keys behind a graph's parameters, and what transformers calls them."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ggnb._core import Table
from ggnb._core.provenance import without_provenance
from ggnb._diagnose.compare.numbers import literal
from ggnb._diagnose.compare.tolerances import SAME_NUMBER
from ggnb.ops._norms import GROUP_NORM, NORM, RMS_NORM
from ggnb.ops._rope import ROPE

Metadata = Mapping[str, Any]

WINDOW, SOFT_CAP = "window", "soft cap"  # settings that no one node has as a parameter

_LONGEST_VALUE = 60  # characters
_EPSILONS = ("rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps", "norm_eps", "norm_epsilon")
# A key, without the architecture before it, and its names in config.json.
_CONFIG = {
    "attention.layer_norm_rms_epsilon": _EPSILONS,
    "attention.layer_norm_epsilon": _EPSILONS,
    "attention.sliding_window": ("sliding_window",),
    "attention.scale": ("attention_multiplier",),
    "rope.freq_base": ("rope_theta",),
    "rope.scaling.factor": ("factor",),
    "expert_count": ("num_local_experts", "num_experts", "n_routed_experts"),
    "expert_used_count": ("num_experts_per_tok",),
    "expert_weights_scale": ("routed_scaling_factor",),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "final_logit_softcapping": ("final_logit_softcapping",),
    "embedding_scale": ("embedding_multiplier",),
    "residual_scale": ("residual_multiplier",),
}
# The keys that llama.cpp reads a parameter from. The first also takes effect if the file lacks it.
_PARAMETERS = {
    (ROPE.name, "freq_base"): ("rope.freq_base", "rope.freq_base_swa"),
    (ROPE.name, "freq_scale"): ("rope.scaling.factor", "rope.scale_linear"),
    (ROPE.name, "n_dims"): ("rope.dimension_count", "rope.dimension_count_swa"),
    (ROPE.name, "n_ctx_orig"): ("rope.scaling.original_context_length",),
    (RMS_NORM.name, "eps"): ("attention.layer_norm_rms_epsilon",),
    (NORM.name, "eps"): ("attention.layer_norm_epsilon",),
    (GROUP_NORM.name, "eps"): ("attention.group_norm_epsilon",),
}
_CALLED = {  # in a finding's title, where a setting's own name would not do
    (ROPE.name, "freq_base"): "RoPE base",
    (ROPE.name, "freq_scale"): "RoPE scale",
    (ROPE.name, "n_dims"): "RoPE width",
    (ROPE.name, "mode"): "RoPE mode",
}


class Setting(NamedTuple):
    """A parameter's value, or under the name "op" the op itself."""

    name: str
    old: Any
    new: Any

    @property
    def patchable(self) -> bool:
        return self.name not in (WINDOW, SOFT_CAP)

    def title(self, op: str) -> str:
        """Of the finding that a node of this op has it wrong."""
        return f"Wrong {_CALLED.get((op, self.name), self.name)}"


class Entry(NamedTuple):
    """A hyperparameter on both sides."""

    key: str
    value: Any
    their_key: str
    their_value: Any

    def __str__(self) -> str:
        theirs = "" if self.their_key == self.key else f" {self.their_key}"
        mine = f"{self.key} is {_shown(self.value)}"
        return f"{mine}, but the reference's{theirs} is {_shown(self.their_value)}"

    @property
    def agrees(self) -> bool:
        return _same(self.value, self.their_value)

    @property
    def fix(self) -> str | None:
        kind = type(self.their_value if self.value is None else self.value)
        known = kind in (int, float, bool) and type(self.their_value) in (int, float, bool)
        return override(self.key, kind(self.their_value)) if known else None


def override(key: str, value: Any) -> str | None:
    """The advice to give a key another value, unless the key is unfit for a command line."""
    text = str(value).lower() if isinstance(value, bool) else literal(value)
    safe = re.fullmatch(r"[\w.-]+", key, re.ASCII)
    return f"Try --override-kv {key}={type(value).__name__}:{text}" if safe else None


def fix_for(metadata: Metadata, op: str, setting: Setting, uniform: bool) -> str | None:
    """The override that changes a parameter, if a GGUF key is behind it.

    uniform: all the nodes of this op have the wrong value, so it may be a default or a flag's.
    """
    name, old, new = setting
    prefix, own = _own(metadata)
    if not own or type(new) not in (int, float) or not new:
        return None
    if name == WINDOW:
        key = "attention.sliding_window"
        return override(prefix + key, new) if own.get(key, new) != new else None
    keys, inverse = _PARAMETERS.get((op, name), ()), name == "freq_scale"
    ways = [(key, inverse) for key in keys]
    if not keys and name != "bias" and old != 1:  # any factor that has this value, or its inverse
        factors = (k for k, value in own.items() if type(value) is float and "epsilon" not in k)
        ways = [(k, inv) for k in factors if not k.startswith("rope.") for inv in (False, True)]
    for key, inv in ways:
        if old and type(own.get(key)) in (int, float) and _same(own[key], 1 / old if inv else old):
            return override(prefix + key, 1 / new if inv else new)
    return override(prefix + keys[0], 1 / new if inverse else new) if keys and uniform else None


def differences(metadata: Metadata, theirs: Metadata) -> list[Entry]:
    """Where a GGUF's hyperparameters contradict another GGUF's, or a config.json."""
    return [entry for entry in _matched(metadata, theirs) if not entry.agrees]


def table(metadata: Metadata, theirs: Metadata) -> Table:
    rows = [
        {"key": e.key, "value": _shown(e.value), "reference key": e.their_key}
        | {"reference value": _shown(e.their_value), "agrees": e.agrees}
        for e in _matched(metadata, theirs)
    ]
    return Table("Hyperparameters", rows)


def entries(configuration: Metadata) -> Iterator[tuple[str, Any]]:
    """The entries of a nested configuration, each under its own key."""
    stack: list[Metadata] = [without_provenance(configuration)]
    while stack:
        for key, value in stack.pop().items():
            if isinstance(value, Mapping):
                stack.append(value)
            else:
                yield str(key), value


def _matched(metadata: Metadata, theirs: Metadata) -> Iterator[Entry]:
    (prefix, own), (_, other) = _own(metadata), _own(theirs)
    if own and other:
        for key in own | other:
            yield Entry(prefix + key, own.get(key), prefix + key, other.get(key))
    elif own:
        stated = [(key, value) for key, value in entries(theirs) if value is not None]
        for key, names in _CONFIG.items():
            found = [(name, value) for name in names for k, value in stated if k == name]
            if found and type(own.get(key)) in (int, float):
                same = (e for e in found if e[0] == found[0][0] and _same(own[key], e[1]))
                yield Entry(prefix + key, own[key], *next(same, found[0]))
    elif other:
        yield from (Entry(*entry[2:], *entry[:2]) for entry in _matched(theirs, metadata))


def _own(metadata: Metadata) -> tuple[str, dict[str, Any]]:
    """The prefix of the architecture's own keys, and those keys without it."""
    prefix = f"{metadata.get('general.architecture')}."
    return prefix, {k.removeprefix(prefix): metadata[k] for k in metadata if k.startswith(prefix)}


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, int | float) and isinstance(b, int | float):
        return math.isclose(a, b, rel_tol=SAME_NUMBER)
    return bool(_plain(a) == _plain(b))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _shown(value: Any) -> str:
    return "not set" if value is None else literal(_plain(value))[:_LONGEST_VALUE]
