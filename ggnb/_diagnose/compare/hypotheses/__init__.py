"""What may be wrong with a segment. Each file here is one family, and is found by being here:

@hypothesis(cost=35)
def negated(failure: Failure) -> Iterator[Change]:
    for node in failure.suspects:
        edits = {node: on_operand(None, np.negative)}
        yield Change(Kind.OP, edits, "its sign is wrong; the other sign", "Negate it.")
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple

from ggnb._analysis.layers import unnumbered
from ggnb._core import Array, Tensor
from ggnb._diagnose.compare.checkpoints import Checkpoint, Pairs
from ggnb._diagnose.compare.config import Setting
from ggnb._diagnose.compare.mismatch import Patch
from ggnb._diagnose.compare.modules import Reference
from ggnb._diagnose.compare.replay import Edit, Operands, Replay, Rule, Segment
from ggnb._diagnose.compare.weights.pairing import Pairing
from ggnb._diagnose.kinds import CompareKind as Kind

__all__ = ["Kind", "Setting"]

PLAIN = 60  # hypotheses of a lower cost are also tried as the second of two changes


@dataclass(eq=False)
class Failure:
    """A segment that misses its checkpoint, and what there is to explain that with."""

    replay: Replay
    point: Checkpoint
    segment: Segment
    suspects: list[Tensor]
    reference: Reference
    pairing: Pairing
    pairs: Pairs

    def groups(self) -> list[list[Tensor]]:
        """The suspects, last first: those that are alike together, like Q's and K's RoPE."""
        alike: dict[str, list[Tensor]] = {}
        for node in self.suspects:
            alike.setdefault(repr((node.op, node.params)), []).append(node)
        together = [nodes for nodes in alike.values() if len(nodes) > 1]
        groups = [*together, *([node] for node in self.suspects)]
        return sorted(groups, key=lambda nodes: (-self.replay.index[nodes[-1]], -len(nodes)))


@dataclass(frozen=True, eq=False)
class Change:
    kind: Kind
    edits: Mapping[Tensor, Edit]
    text: str  # what is wrong, as "…; … fits the reference" without those last words
    fix: str | None = None
    _: KW_ONLY
    detail: Hashable = None  # tells it from its kind's other changes to the same nodes
    setting: Setting | None = None
    factor: float | None = None  # like a setting, one finding wherever it is missing
    blamed: Sequence[Tensor] = ()  # if not the edited nodes
    patch: Patch = field(default_factory=dict)
    otherwise: str | None = None  # another fix, if the change is right for every such node
    through: frozenset[Tensor] = frozenset()  # the checkpoints whose values it changes
    right: Callable[[], Array] | None = None  # what a blamed weight should hold

    @property
    def culprits(self) -> Sequence[Tensor]:
        return self.blamed or list(self.edits)

    @property
    def recipe(self) -> Hashable:
        """What the same change has in common in every layer."""
        places = [unnumbered(tensor.name) for tensor in self.culprits if not self.setting]
        return self.kind, self.detail, self.setting, *(node.op for node in self.edits), *places

    @property
    def likeness(self) -> Hashable:
        """What the changes in one finding have in common."""
        shared = self.setting or self.factor
        return (self.kind, self.culprits[0].op, shared) if shared else self.recipe

    def at(self, value: float) -> "Change":
        return self


class Parameter(NamedTuple):
    """A change with a number to fit."""

    at: Callable[[float], Change]
    start: float
    likely: tuple[float, ...] = ()  # values that would be no coincidence

    @property
    def recipe(self) -> Hashable:
        return self.at(self.start).recipe


Proposer = Callable[[Failure], Iterable[Change | Parameter]]


class Hypothesis(NamedTuple):
    # One fault can often be undone in several ways. The likeliest and plainest cost least.
    cost: int
    propose: Proposer
    far: bool = False  # its parameters are fitted from the best of many starts
    combines: bool = False  # its best changes are tried together with a second one
    lucky: bool = False  # it has so many changes that one often comes nearer by chance


_DECLARED: list[Hypothesis] = []


def hypothesis(*, cost: int, **properties: bool) -> Callable[[Proposer], Proposer]:
    def declare(propose: Proposer) -> Proposer:
        _DECLARED.append(Hypothesis(cost, propose, **properties))
        return propose

    return declare


@functools.cache
def hypotheses() -> list[Hypothesis]:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return sorted(_DECLARED, key=lambda h: (h.cost, h.propose.__module__))


def setting_edit(name: str, value: Any) -> Edit:
    def edit(rule: Rule, _: Replay, node: Tensor, operands: Operands) -> Array:
        if name == "op":
            return rule(replace(node, op=value), operands)
        return rule(replace(node, params={**node.params, name: value}), operands)

    return edit


def on_operand(slot: int | None, change: Callable[..., Array], *arguments: Any) -> Edit:
    """Put `change(x, *arguments)` in the place of one operand, or with None of the result."""

    def edit(rule: Rule, _: Replay, node: Tensor, operands: Operands) -> Array:
        if slot is None:
            return change(rule(node, operands), *arguments)
        given = operands + [None] * (slot + 1 - len(operands))
        given[slot] = change(given[slot], *arguments)
        return rule(node, given)

    return edit


def per_evaluation(make: Callable[..., Edit], *arguments: Any) -> Edit:
    """`make(replay, *arguments)`, made anew in each evaluation that the edit is carried on to."""
    return lambda rule, replay, node, x: make(replay, *arguments)(rule, replay, node, x)
