"""What may be wrong with a segment. Each file here is one family, and is found by being here:

@hypothesis("another sign", cost=35)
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
from ggnb._core import Array, Error, Tensor
from ggnb._diagnose.compare.checkpoints import Checkpoint, Pairs
from ggnb._diagnose.compare.config.effects import Setting
from ggnb._diagnose.compare.config.keys import Entry
from ggnb._diagnose.compare.mismatch import Patch
from ggnb._diagnose.compare.modules import Reference
from ggnb._diagnose.compare.numbers import literal
from ggnb._diagnose.compare.replay import Edit, Operands, Replay, Rule, Segment
from ggnb._diagnose.compare.tolerances import SAME_DIGITS
from ggnb._diagnose.compare.weights.pairing import Pairing
from ggnb._diagnose.kinds import CompareKind as Kind
from ggnb.ops import _traits as traits
from ggnb.ops._op import OPS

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
    entries: Sequence[Entry] = ()  # the GGUF's keys beside the configuration
    wary: bool = False  # if so, a fitted number explains nothing unless it is a likely one

    def spare_weights(self) -> list[str]:
        """The reference's weights that the graph lacks, those used nearest to here first."""
        calls, point = self.reference.calls, self.point.name
        used_in = {name: place for place, call in enumerate(calls) for name in call.weights}
        here = next((i for i, c in enumerate(calls) if point in (*c.inputs, *c.outputs)), 0)
        taken = {name for pair in self.pairing.pairs.values() for name in pair.rows.names}
        spare = (name for name in self.reference.users if name not in taken)
        held = (name for name in spare if name in self.reference.catalogue.values)
        return sorted(held, key=lambda name: abs(used_in[name] - here))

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
        shared = _rounded(self.factor)
        if self.setting:
            shared = self.setting._replace(new=_rounded(self.setting.new))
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
    about: str = ""  # as in "tried: other masks"


_DECLARED: list[Hypothesis] = []


def hypothesis(
    about: str, *, cost: int, far: bool = False, combines: bool = False
) -> Callable[[Proposer], Proposer]:
    def declare(propose: Proposer) -> Proposer:
        _DECLARED.append(Hypothesis(cost, propose, far, combines, about))
        return propose

    return declare


@functools.cache
def hypotheses() -> list[Hypothesis]:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return sorted(_DECLARED, key=lambda h: (h.cost, h.propose.__module__))


def _rounded(value: Any) -> Any:
    """Fits of one number in different places agree only so far."""
    return float(f"{value:.{SAME_DIGITS}g}") if isinstance(value, float) else value


def parameter_change(nodes: list[Tensor], name: str, old: Any, new: Any) -> Change:
    otherwise = None
    if nodes[0].op in traits.ROTATION and {old, new} == {"normal", "neox"}:
        step = "interleave" if old == "normal" else "stop interleaving"
        otherwise = f"Or have the converter {step} each head's Q and K rows."
    edits, setting = dict.fromkeys(nodes, setting_edit(name, new)), Setting(name, old, new)
    text, fix = f"{name} is {literal(old)}; {literal(new)}", f"Set {name} to {literal(new)}."
    return Change(Kind.PARAMETER, edits, text, fix, setting=setting, otherwise=otherwise)


def setting_edit(name: str, value: Any) -> Edit:
    def edit(rule: Rule, _: Replay, node: Tensor, operands: Operands) -> Array:
        op, params = (
            (value, node.params) if name == "op" else (node.op, {**node.params, name: value})
        )
        if not params.keys() <= {param.name for param in OPS[op].params}:
            raise Error(f"another change has made it a {node.op}.")
        return rule(replace(node, op=op, params=params), operands)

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
