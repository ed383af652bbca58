"""RoPE turns by other frequencies than those that the reference holds."""

import functools
from collections.abc import Iterator

import numpy as np

from ggnb._analysis.layers import unnumbered
from ggnb._analysis.topology import leaf_behind
from ggnb._core import Array, Tensor
from ggnb._diagnose.compare.hypotheses import (
    Change,
    Failure,
    Kind,
    Parameter,
    hypothesis,
    on_operand,
)
from ggnb._diagnose.compare.numbers import literal
from ggnb._diagnose.compare.replay import Operands, Replay, Rule
from ggnb._diagnose.wording import roundings
from ggnb.ops import _traits as traits

_FIX = "Check the conversion of the RoPE scaling: rope_freqs.weight, or the YaRN keys."


@hypothesis("other frequencies", cost=71)
def frequencies(failure: Failure) -> Iterator[Change | Parameter]:
    for nodes in (nodes for nodes in failure.groups() if nodes[0].op in traits.ROTATION):
        params, factors = nodes[0].params, leaf_behind(nodes[0], 2)
        pairs = params["n_dims"] // 2
        if factors:
            edits = dict.fromkeys(nodes, on_operand(2, np.ones_like))
            text = f"it divides its frequencies by {failure.replay.name(factors)}; leaving that out"
            yield Change(Kind.ROPE_FACTORS, edits, text, "Leave the factors out.")
        if params["ext_factor"]:
            continue
        own = params["freq_scale"] * params["freq_base"] ** (-np.arange(pairs) / max(pairs, 1))
        for name in failure.reference.buffers:
            if (theirs := failure.reference[name]).shape == (pairs,) and (theirs > 0).all():
                ratio = (own / theirs).reshape(1, 1, 1, -1)
                yield Parameter(functools.partial(_with, nodes, factors, name, ratio), 1.0, (1.0,))


def _with(nodes: list[Tensor], old: Tensor | None, name: str, ratio: Array, gain: float) -> Change:
    def edit(rule: Rule, replay: Replay, node: Tensor, operands: Operands) -> Array:
        return on_operand(2, lambda _: ratio)(rule, replay, node, operands) * gain

    low, high = (literal(roundings(x)[2]) for x in (ratio.min(), ratio.max()))
    text = f"its frequency factors are {'wrong' if old else 'missing'}; "
    text += f"dividing by {low} to {high}, to get {name},"
    if gain != 1:
        text += f" with attn_factor × {literal(gain)}"
    edits, detail = dict.fromkeys(nodes, edit), (unnumbered(name), low, high, gain)
    return Change(Kind.ROPE_FACTORS, edits, text, _FIX, detail=detail, blamed=[old] if old else [])
