"""A mixture of experts gates, selects, normalises or scales in another way."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ggnb._analysis import routers
from ggnb._analysis.layers import unnumbered
from ggnb._analysis.measures import nmse
from ggnb._core import Array, Tensor
from ggnb._diagnose.compare import tolerances as tol
from ggnb._diagnose.compare.config import effects
from ggnb._diagnose.compare.config.keys import own_keys
from ggnb._diagnose.compare.hypotheses import Change, Failure, Kind, Parameter, Setting, hypothesis
from ggnb._diagnose.compare.numbers import literal
from ggnb._diagnose.compare.replay import Operands, Replay, Rule

_GATINGS: dict[str, Callable[[Array], Array]] = {
    "softmax": lambda x: np.exp(x - np.logaddexp.reduce(x, axis=-1, keepdims=True)),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "sqrtsoftplus": lambda x: np.sqrt(np.logaddexp(0, x)),
}
_UNUSED_TRIED = 4


class Routing(NamedTuple):
    """How logits become experts and their weights. The fields are in the order of `_SETTINGS`."""

    gating: str
    normalised: bool
    scale: float
    used: int
    groups: int = 1
    kept: int = 1
    ranked_by: int = 2  # a group's score is the sum of its best so many
    bias: str | None = None  # the reference's weight that is added for the selection alone

    def apply(self, logits: Array, bias: Array | float) -> tuple[Array, Array]:
        """For each token, all experts from the best on, and their weights."""
        gates = _GATINGS[self.gating](logits)
        scores = (gates + bias).reshape(len(logits), self.groups, -1)
        totals = np.sort(scores)[..., -self.ranked_by :].sum(axis=-1)
        dropped = np.argsort(np.argsort(-totals, kind="stable")) >= self.kept
        kept = np.where(dropped[..., None], -np.inf, scores)
        order = np.argsort(-kept.reshape(logits.shape), kind="stable")
        weights = np.take_along_axis(gates, order, -1) * (np.arange(order.shape[1]) < self.used)
        total = weights.sum(axis=-1, keepdims=True) if self.normalised else 1
        return order, weights / total * self.scale


_SETTINGS = (
    *(effects.GATING, effects.NORMALISED, effects.ROUTER_SCALE, effects.USED),
    *(effects.GROUPS, effects.KEPT_GROUPS, effects.SELECTION, effects.SELECTION),
)


@hypothesis("other routers", cost=8, combines=True)
def other_routers(failure: Failure) -> Iterator[Change | Parameter]:
    for router in routers.routers(failure.replay.graph):
        if router.weighing in failure.segment.nodes and (now := _present(failure, router)):
            change = functools.partial(_change, failure, router, now)
            singles = list(_others(failure, router, now))
            yield from (change(now._replace(**one)) for one in singles)
            yield Parameter(functools.partial(_rescaled, change, now), now.scale, (1.0,))
            pairs = itertools.combinations(singles, 2)
            yield from (change(now._replace(**a, **b)) for a, b in pairs if a.keys().isdisjoint(b))
            for one in singles:
                other = now._replace(**one)
                yield Parameter(functools.partial(_rescaled, change, other), now.scale, (1.0,))


def _present(failure: Failure, router: routers.Router) -> Routing | None:
    """The plainest routing that gives what the graph does."""
    replay, keys = failure.replay, own_keys(failure.replay.trace.metadata)[1]
    logits = _logits(replay, router)
    weights = failure.segment.operands(router.weighing)[router.slot].reshape(len(logits), -1)
    chosen = failure.segment.operands(router.first_product)[2].reshape(weights.shape)
    pair = failure.pairs.get(router.bias) if router.bias else None
    groups = [(keys.get("expert_group_count"), keys.get("expert_group_used_count")), (1, 1)]
    for gating, normalised, (total, kept) in itertools.product(_GATINGS, (False, True), groups):
        if _divides(total, kept, logits.shape[1]):
            bias = pair.rows.names[0] if pair else None
            routing = Routing(
                gating, normalised, router.scale, weights.shape[1], total, kept, bias=bias
            )
            order, own = (x[:, : routing.used] for x in routing.apply(logits, _bias(failure, bias)))
            if np.array_equal(order, chosen) and nmse(own, weights) < tol.REWRITTEN:
                return routing
    return None


def _others(failure: Failure, router: routers.Router, now: Routing) -> Iterator[dict[str, Any]]:
    count, stated = router.logits.ne[0], {e.short: e.their_value for e in failure.entries}
    yield {"normalised": not now.normalised}
    yield from ({"gating": gating} for gating in _GATINGS if gating != now.gating)
    yield from ({"used": used} for used in range(1, now.used))
    groups = [(stated.get("expert_group_count"), stated.get("expert_group_used_count")), (1, 1)]
    for total, kept in (g for g in groups if g != (now.groups, now.kept) and _divides(*g, count)):
        yield {"groups": total, "kept": kept}
    if now.groups > 1:
        yield {"ranked_by": 1}
    if now.bias:
        yield {"bias": None}
    else:
        spare = (n for n in failure.spare_weights() if failure.reference[n].shape == (count,))
        yield from ({"bias": name} for name in itertools.islice(spare, _UNUSED_TRIED))


def _divides(groups: Any, kept: Any, count: int) -> bool:
    return type(groups) is type(kept) is int and 0 < kept <= groups and count % groups == 0


def _logits(replay: Replay, router: routers.Router) -> Array:
    return replay.value(router.logits).reshape(-1, router.logits.ne[0]).astype(float)


def _bias(failure: Failure, name: str | None) -> Array | float:
    return failure.reference[name].reshape(-1) if name else 0.0


def _rescaled(change: Callable[[Routing], Change], routing: Routing, scale: float) -> Change:
    return change(routing._replace(scale=scale))


def _change(failure: Failure, router: routers.Router, old: Routing, new: Routing) -> Change:
    bias, key = _bias(failure, new.bias), failure.replay.keys[router.logits]

    def routed(replay: Replay) -> tuple[Array, Array]:
        return new.apply(_logits(replay, router._replace(logits=replay.tensors[key])), bias)

    def select(_: Rule, replay: Replay, node: Tensor, operands: Operands) -> Array:
        return routed(replay)[0][:, : node.ne[0]]

    def weigh(rule: Rule, replay: Replay, node: Tensor, operands: Operands) -> Array:
        given = list(operands)
        given[router.slot] = routed(replay)[1][:, : old.used].reshape(given[router.slot].shape)
        return rule(node, given)

    named = (
        routing._replace(bias=routing.bias and unnumbered(routing.bias)) for routing in (old, new)
    )
    settings = [Setting(*s) for s in zip(_SETTINGS, *named, strict=True) if s[1] != s[2]]
    before, after = (" and ".join(_words(a, b)) for a, b in ((old, new), (new, old)))
    selecting = old._replace(gating=new.gating, normalised=new.normalised, scale=new.scale) != new
    gating = router.gating if old.gating != new.gating else None
    return Change(
        Kind.ROUTER,
        {router.selection: select, router.weighing: weigh},
        f"the router {before}; one that {after}",
        f"Build a router that {after}.",
        detail=tuple(settings),
        setting=settings[0] if settings else Setting(effects.ROUTER_SCALE, old.scale, old.scale),
        blamed=[gating or (router.selection if selecting else router.weights)],
    )


def _words(routing: Routing, other: Routing) -> Iterator[str]:
    """What sets one routing apart from another."""
    if routing.gating != other.gating:
        yield f"gates with {routing.gating}"
    if routing.used != other.used:
        yield f"uses {routing.used} experts for a token"
    if (routing.groups, routing.kept) != (other.groups, other.kept):
        within = f"the best {routing.kept} of {routing.groups} groups"
        yield f"selects from {within if routing.groups > 1 else 'all experts'}"
    if routing.ranked_by != other.ranked_by:
        yield f"ranks a group by its best {routing.ranked_by}"
    if routing.bias != other.bias:
        yield f"adds {routing.bias} to select" if routing.bias else "selects without a bias"
    if routing.normalised != other.normalised:
        verb = "normalises" if routing.normalised else "does not normalise"
        yield f"{verb} the top-k weights"
    if routing.scale != other.scale:
        yield f"scales the weights by {literal(routing.scale)}"
