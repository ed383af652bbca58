"""The GGUF keys behind a graph's parameters, and what transformers calls them."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ggnb._core.report import Table
from ggnb._diagnose.compare.changes import Setting
from ggnb._diagnose.compare.reference import flattened
from ggnb._diagnose.compare.wording import number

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
    ("ROPE", "freq_base"): ("rope.freq_base", "rope.freq_base_swa"),
    ("ROPE", "freq_scale"): ("rope.scaling.factor", "rope.scale_linear"),
    ("ROPE", "n_dims"): ("rope.dimension_count", "rope.dimension_count_swa"),
    ("ROPE", "n_ctx_orig"): ("rope.scaling.original_context_length",),
    ("RMS_NORM", "eps"): ("attention.layer_norm_rms_epsilon",),
    ("NORM", "eps"): ("attention.layer_norm_epsilon",),
    ("GROUP_NORM", "eps"): ("attention.group_norm_epsilon",),
}


class Difference(NamedTuple):
    key: str
    value: Any
    their_key: str
    their_value: Any

    def __str__(self) -> str:
        theirs = "the reference's" + f" {self.their_key}" * (self.their_key != self.key)
        return f"{self.key} is {_shown(self.value)}, but {theirs} is {_shown(self.their_value)}"

    @property
    def flag(self) -> str | None:
        kind = type(self.their_value if self.value is None else self.value)
        known = kind in (int, float, bool) and type(self.their_value) in (int, float, bool)
        return override(self.key, kind(self.their_value)) if known else None


def override(key: str, value: Any) -> str | None:
    """llama.cpp's flag for another value of a key, unless the key is unfit for a command line."""
    text = str(value).lower() if isinstance(value, bool) else number(value)
    safe = re.fullmatch(r"[\w.-]+", key, re.ASCII)
    return f"--override-kv {key}={type(value).__name__}:{text}" if safe else None


def flag_for(metadata: Mapping[str, Any], op: str, setting: Setting, uniform: bool) -> str | None:
    """The flag that changes a parameter, if a GGUF key is behind it.

    uniform: all the nodes of this op have the wrong value, so it may be a default or a flag's.
    """
    name, old, new = setting
    own = _own(metadata)
    prefix = f"{metadata.get('general.architecture')}."
    if not own or type(new) not in (int, float):
        return None
    if name == "window":
        key = "attention.sliding_window"
        return override(prefix + key, new) if own.get(key, new) != new else None
    keys = _PARAMETERS.get((op, name))
    inverse = name == "freq_scale"
    for key in keys or [
        key for key, value in own.items() if type(value) is float and name != "bias"
    ]:
        for power in (-1,) if inverse else (1,) if keys else (1, -1):
            related = keys or (
                old not in (0, 1) and not key.startswith("rope.") and "epsilon" not in key
            )
            if (
                related
                and old
                and new
                and type(own.get(key)) in (int, float)
                and _same(own[key], old**power)
            ):
                return override(prefix + key, new if power == 1 else 1 / new)
    if keys and new and uniform:
        return override(prefix + keys[0], 1 / new if inverse else new)
    return None


def differences(metadata: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[Difference]:
    """Where a GGUF's hyperparameters contradict another GGUF's, or a config.json."""
    return [entry for entry in _matched(metadata, theirs) if not _agrees(entry)]


def table(metadata: Mapping[str, Any], theirs: Mapping[str, Any]) -> Table:
    rows = [
        {
            "key": entry.key,
            "value": _shown(entry.value),
            "reference key": entry.their_key,
            "reference value": _shown(entry.their_value),
            "agrees": _agrees(entry),
        }
        for entry in _matched(metadata, theirs)
    ]
    return Table("Hyperparameters", rows)


def _matched(metadata: Mapping[str, Any], theirs: Mapping[str, Any]) -> Iterator[Difference]:
    own, other = _own(metadata), _own(theirs)
    prefix = f"{metadata.get('general.architecture')}."
    if own and other:
        for key in own | other:
            yield Difference(prefix + key, own.get(key), prefix + key, other.get(key))
    elif own:
        config: dict[str, list[Any]] = {}
        for key, value in flattened({k: theirs[k] for k in theirs if not k.startswith("ggnb.")}):
            config.setdefault(key, []).append(value)
        for key, names in _CONFIG.items():
            name = next((n for n in names if any(v is not None for v in config.get(n, ()))), None)
            if name and type(own.get(key)) in (int, float):
                values = [value for value in config[name] if value is not None]
                best = next((value for value in values if _same(own[key], value)), values[0])
                yield Difference(prefix + key, own[key], name, best)
    elif other:
        yield from (Difference(*entry[2:], *entry[:2]) for entry in _matched(theirs, metadata))


def _own(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The architecture's own keys, without its name."""
    prefix = f"{metadata.get('general.architecture')}."
    return {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}


def _agrees(entry: Difference) -> bool:
    return _same(entry.value, entry.their_value)


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, int | float) and isinstance(b, int | float):
        return math.isclose(a, b, rel_tol=1e-6)
    return bool(_plain(a) == _plain(b))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _shown(value: Any) -> str:
    return "not set" if value is None else number(_plain(value))[:60]
