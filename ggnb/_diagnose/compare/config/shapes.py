"""The shapes that a transformers configuration gives a GGUF's commonest tensors."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ggnb._diagnose.compare.config.stated import Configuration, Metadata, Stated

_WIDTH, _HEADS, _KV_HEADS = "embedding_length", "attention.head_count", "attention.head_count_kv"
_KEY, _VALUE = "attention.key_length", "attention.value_length"
_DENSE, _EXPERT, _VOCABULARY = "feed_forward_length", "expert_feed_forward_length", "vocab_size"
# For each axis, fastest first, the keys whose product it is. A bias has a weight's second axis.
_AXES: dict[str, Sequence[Sequence[str]]] = {
    "token_embd": ([_WIDTH], [_VOCABULARY]),
    "output": ([_WIDTH], [_VOCABULARY]),
    **{norm: ([_WIDTH],) for norm in ("output_norm", "attn_norm", "ffn_norm")},
    "attn_q": ([_WIDTH], [_HEADS, _KEY]),
    "attn_k": ([_WIDTH], [_KV_HEADS, _KEY]),
    "attn_v": ([_WIDTH], [_KV_HEADS, _VALUE]),
    "attn_output": ([_HEADS, _VALUE], [_WIDTH]),
    "ffn_gate": ([_WIDTH], [_DENSE]),
    "ffn_up": ([_WIDTH], [_DENSE]),
    "ffn_down": ([_DENSE], [_WIDTH]),
    "ffn_gate_inp": ([_WIDTH], ["expert_count"]),
    "ffn_gate_exps": ([_WIDTH], [_EXPERT], ["expert_count"]),
    "ffn_up_exps": ([_WIDTH], [_EXPERT], ["expert_count"]),
    "ffn_down_exps": ([_EXPERT], [_WIDTH], ["expert_count"]),
}
_NAME = re.compile(r"(?:blk\.\d++\.)?(\w++)\.(weight|bias)")
_MAX_OPTIONS = 64  # of a key with a value for each layer


class Axis(NamedTuple):
    keys: Sequence[str]
    lengths: Sequence[Stated]  # any of which is right; none if the configuration does not tell


class Shapes:
    def __init__(self, configuration: Metadata) -> None:
        self._stated = Configuration(configuration).determined()
        self._stated.setdefault(_EXPERT, self._stated.get(_DENSE, []))

    def of(self, name: str, names: Iterable[str]) -> list[Axis] | None:
        """All four axes of a tensor that is among `names`; None if it is not in the table."""
        if not (found := _NAME.fullmatch(name)) or found[1] not in _AXES:
            return None
        role, axes = found[1], _AXES[found[1]]
        axes = axes[1:] or axes if found[2] == "bias" else axes
        result = [Axis(keys, self._products(keys)) for keys in axes]
        # A gate may share a tensor with the queries, or with the product that it gates.
        is_fused = role.startswith("ffn_up") and name.replace("ffn_up", "ffn_gate") not in names
        if is_fused or role == "attn_q":
            keys, lengths = result[place := int(found[2] == "weight")]
            doubled = (Stated(f"2 × {length.name}", 2 * length.value) for length in lengths)
            result[place] = Axis(keys, [*lengths, *doubled])
        return [*result, *[Axis((), [Stated("", 1)])] * (4 - len(result))]

    def _products(self, keys: Sequence[str]) -> list[Stated]:
        found = [Stated("", 1)]
        for key in keys:
            options = dict.fromkeys(
                Stated(name, int(n))
                for name, value in self._stated.get(key, ())
                for n in (value if isinstance(value, list) else [value])
                if type(n) in (int, float) and n > 0 and n % 1 == 0
            )
            found = [
                Stated(" × ".join(filter(None, (a.name, _factor(b.name, keys)))), a.value * b.value)
                for a in found
                for b in list(options)[:_MAX_OPTIONS]
            ]
        return found


def _factor(name: str, keys: Sequence[str]) -> str:
    return f"({name})" if " " in name and len(keys) > 1 else name
