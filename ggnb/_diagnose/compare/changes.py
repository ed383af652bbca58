"""A change to a graph that might explain a difference, and the pieces that changes are made of."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ggnb._core.tensor import Tensor
from ggnb._core.types import Array
from ggnb._diagnose.compare.pairing import Pair, Pairing
from ggnb._diagnose.compare.points import Point
from ggnb._diagnose.compare.reference import Reference
from ggnb._diagnose.compare.replay import Edit, Operands, Replay, Rule, Stretch
from ggnb._diagnose.compare.wording import unlayered


class Setting(NamedTuple):
    """A parameter's value, or under the name "op" the op itself."""

    name: str
    old: Any
    new: Any

    @property
    def literal(self) -> bool:
        """False for what a node has only by way of others: a mask's window, or a soft cap."""
        return self.name not in ("window", "soft cap")


@dataclass(frozen=True, eq=False)
class Change:
    kind: str
    edits: Mapping[Tensor, Edit]
    text: str  # what is wrong, as "…; … fits the reference" without those last words
    remedy: str
    blamed: Sequence[Tensor] = ()  # if not the edited nodes
    setting: Setting | None = None
    gist: Any = None  # what it shares with its repeats at other kinds of place
    patch: Mapping[int | str, str] = field(default_factory=dict)  # as Python source
    through: frozenset[Tensor] = frozenset()  # the points whose values it changes
    right: Callable[[], Array] | None = None  # what a blamed weight should hold

    @property
    def culprits(self) -> Sequence[Tensor]:
        return self.blamed or list(self.edits)

    @property
    def recipe(self) -> tuple[Any, ...]:
        """What the same change has in common in every layer."""
        places = [unlayered(tensor.name) for tensor in self.culprits if not self.setting]
        return self.kind, unlayered(self.text), *(node.op for node in self.edits), *places


class Dial(NamedTuple):
    """A change with a number to fit."""

    change: Callable[[float], Change]
    start: float
    likely: Sequence[float] = ()  # values that would be no coincidence


@dataclass(eq=False)
class Scene:
    """A stretch that fails to reach its point, and what there is to explain that with."""

    replay: Replay
    point: Point
    stretch: Stretch
    suspects: list[Tensor]
    reference: Reference
    pairing: Pairing
    pairs: Mapping[Tensor, Pair]

    def index(self, tensor: Tensor) -> int:
        return self.replay.graph.index.of[tensor]

    def groups(self) -> Iterable[list[Tensor]]:
        """The suspects, last first: those that are alike together, like Q's and K's RoPE."""
        alike: dict[str, list[Tensor]] = {}
        for node in self.suspects:
            alike.setdefault(repr((node.op, node.params)), []).append(node)
        together = [nodes for nodes in alike.values() if len(nodes) > 1]
        groups = [*together, *([node] for node in self.suspects)]
        return sorted(groups, key=lambda nodes: (-self.index(nodes[-1]), -len(nodes)))


def setting(name: str, value: Any) -> Edit:
    def changed(node: Tensor) -> Tensor:
        if name == "op":
            return replace(node, op=value)
        return replace(node, params={**node.params, name: value})

    return lambda rule, _: lambda node, operands: rule(changed(node), operands)


def before(change: Callable[[Operands, Replay], Operands]) -> Edit:
    def edit(rule: Rule, replay: Replay) -> Rule:
        return lambda node, operands: rule(node, change(list(operands), replay))

    return edit


def on_operand(slot: int | None, change: Callable[[Any, Replay], Array]) -> Edit:
    """Change one operand, or with None the result."""

    def operands(given: Operands, replay: Replay) -> Operands:
        assert slot is not None
        given += [None] * (slot + 1 - len(given))
        given[slot] = change(given[slot], replay)
        return given

    def after(rule: Rule, replay: Replay) -> Rule:
        return lambda node, given: change(rule(node, given), replay)

    return after if slot is None else before(operands)
