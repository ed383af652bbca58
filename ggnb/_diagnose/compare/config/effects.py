"""Which key stands behind a node's parameter. That goes by the node's place, never by its value."""

from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from ggnb._analysis import topology
from ggnb._analysis.layers import layers
from ggnb._core import Graph, Tensor, Trace
from ggnb._diagnose.compare.config.keys import WINDOW_KEY, Entry, Status, override, own_keys, same
from ggnb._diagnose.compare.config.stated import GATINGS
from ggnb.ops import _traits as traits
from ggnb.ops._arithmetic import ADD, SCALE
from ggnb.ops._norms import GROUP_NORM, L2_NORM, NORM, RMS_NORM
from ggnb.ops._rope import ROPE

# Settings that no one node has as a parameter.
WINDOW, SOFT_CAP, BOUND, FACTOR = "window", "soft cap", "bound", "missing factor"
GATING, NORMALISED, ROUTER_SCALE = "gating function", "normalisation", "scale of experts"
GROUPS, KEPT_GROUPS, USED = "number of groups", "number of groups kept", "number of experts used"
SELECTION = "selection of experts"

_CALLED = {  # in a finding's title, where a setting's own name would not do
    (ROPE.name, "freq_base"): "RoPE base",
    (ROPE.name, "freq_scale"): "RoPE scale",
    (ROPE.name, "n_dims"): "RoPE width",
    (ROPE.name, "mode"): "RoPE mode",
    (ROPE.name, "n_ctx_orig"): "YaRN context",
    (SCALE.name, "s"): "scale",
}


class Setting(NamedTuple):
    """A parameter's value, or under the name "op" the op itself."""

    name: str
    old: Any
    new: Any

    @property
    def patchable(self) -> bool:
        return self.name.isidentifier() and self.name not in (WINDOW, BOUND, NORMALISED)

    def title(self, op: str) -> str:
        """Of the finding that a node of this op has it wrong."""
        return f"Wrong {_CALLED.get((op, self.name), self.name)}"


class Place(Enum):
    EMBEDDING = auto()
    ATTENTION = auto()
    RESIDUAL = auto()
    LOGITS = auto()


def _as_it_is(value: Any) -> Any:
    return value


def _inverse(value: Any) -> Any:
    return 1 / value if value else 1.0


class Effect(NamedTuple):
    key: str
    setting: str
    where: str | Place | None  # an op, a place, or anywhere
    parameter: Callable[[Any], Any] = _as_it_is  # from the key's value; its own inverse if a number


def _factors(key: str, place: Place, *ways: Callable[[Any], Any]) -> Iterator[Effect]:
    for way in ways or [_as_it_is]:
        yield from (Effect(key, name, place, way) for name in ("s", "scale", FACTOR))


EFFECTS = (
    Effect("rope.freq_base", "freq_base", ROPE.name),
    Effect("rope.freq_base_swa", "freq_base", ROPE.name),
    Effect("rope.scaling.factor", "freq_scale", ROPE.name, _inverse),
    Effect("rope.scale_linear", "freq_scale", ROPE.name, _inverse),
    Effect("rope.scaling.type", "ext_factor", ROPE.name, lambda name: float(name == "yarn")),
    Effect("rope.scaling.original_context_length", "n_ctx_orig", ROPE.name),
    Effect("rope.scaling.yarn_beta_fast", "beta_fast", ROPE.name),
    Effect("rope.scaling.yarn_beta_slow", "beta_slow", ROPE.name),
    Effect("rope.dimension_count", "n_dims", ROPE.name),
    Effect("rope.dimension_count_swa", "n_dims", ROPE.name),
    Effect("attention.layer_norm_rms_epsilon", "eps", RMS_NORM.name),
    Effect("attention.layer_norm_rms_epsilon", "eps", L2_NORM.name),
    Effect("attention.layer_norm_epsilon", "eps", NORM.name),
    Effect("attention.group_norm_epsilon", "eps", GROUP_NORM.name),
    Effect("attention.max_alibi_bias", "max_bias", Place.ATTENTION),
    Effect("attention.clamp_kqv", BOUND, None),
    Effect(WINDOW_KEY, WINDOW, None),
    Effect("attn_logit_softcapping", "logit_softcap", Place.ATTENTION),
    Effect("attn_logit_softcapping", SOFT_CAP, Place.ATTENTION),
    Effect("final_logit_softcapping", SOFT_CAP, Place.LOGITS),
    *_factors("attention.scale", Place.ATTENTION),
    *_factors("embedding_scale", Place.EMBEDDING),
    *_factors("residual_scale", Place.RESIDUAL),
    *_factors("logit_scale", Place.LOGITS, _as_it_is, _inverse),
    Effect("expert_gating_func", GATING, None, {n: name for name, n in GATINGS.items()}.get),
    Effect("expert_weights_norm", NORMALISED, None),
    Effect("expert_weights_scale", ROUTER_SCALE, None),
    Effect("expert_group_count", GROUPS, None),
    Effect("expert_group_used_count", KEPT_GROUPS, None),
    Effect("expert_used_count", USED, None),
)


def effects_on(graph: Graph, node: Tensor) -> list[Effect]:
    here = (None, node.op, _place(graph, node))
    return [effect for effect in EFFECTS if effect.where in here]


def confirming(
    trace: Trace, node: Tensor, setting: Setting, found: Sequence[Entry]
) -> Entry | None:
    """The key that is wrong or missing, if the reference's value for it gives the new setting."""
    wrong = {entry.short: entry for entry in found if entry.status is not Status.AGREES}
    for effect in effects_on(trace.graph, node):
        entry = wrong.get(effect.key) if effect.setting == setting.name else None
        if entry and _gives(effect, entry.their_value, setting.new):
            return entry
    return None


def is_overridden(graph: Graph, entry: Entry) -> bool:
    """Whether nodes have the right parameter in spite of a wrong key, as by a flag or a patch."""
    found = []
    for effect in (effect for effect in EFFECTS if effect.key == entry.short):
        nodes = (node for node in topology.working(graph) if effect.setting in node.params)
        chosen = (node for node in nodes if effect in effects_on(graph, node))
        found += [(effect, node.params[effect.setting]) for node in chosen]
    wrong, right = (
        any(_gives(e, v, p) for e, p in found) for v in (entry.value, entry.their_value)
    )
    return right and not wrong


def fix_for(
    trace: Trace, node: Tensor, setting: Setting, found: Sequence[Entry] = ()
) -> str | None:
    """The override that changes a parameter, if its key gives it its value and may be wrong."""
    prefix, own = own_keys(trace.metadata)
    for entry in (entry for entry in found if entry.status is Status.AGREES):
        own.pop(entry.short, None)
    if type(setting.new) not in (int, float) or not setting.new:
        return None
    for effect in (e for e in effects_on(trace.graph, node) if e.setting == setting.name):
        value = own.get(effect.key)
        if type(value) in (int, float) and _gives(effect, value, setting.old):
            return override(prefix + effect.key, effect.parameter(setting.new))
    return None


def _gives(effect: Effect, value: Any, parameter: Any) -> bool:
    return isinstance(value, int | float | str) and same(effect.parameter(value), parameter)


def _place(graph: Graph, node: Tensor) -> Place | None:
    layer, index = layers(graph), graph.index.of[node]
    if node.op in traits.ATTENTION:
        return Place.ATTENTION
    before = (n for n in graph.nodes[: index + 1] if n.op in traits.PRODUCT)
    if next(before, None) is None:
        return Place.EMBEDDING
    if layer[index] is None:
        return Place.LOGITS
    # A scale is told by what it leads to, through other steps on single elements.
    while node.op != ADD.name and (node.op in traits.ELEMENTWISE or node.op in traits.MOVE):
        if not (after := topology.consumers(graph).get(node)):
            return None
        node = after[0]
    if node.op in traits.PRODUCT and (after := topology.consumers(graph).get(node)):
        node = after[0]
    if node.op in traits.ATTENTION:
        return Place.ATTENTION
    return Place.RESIDUAL if node.op == ADD.name else None
