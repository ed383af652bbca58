"""Collects faults, and words those that repeat across layers as one finding."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ggnb._analysis.layers import layers
from ggnb._core.report import Finding, Site
from ggnb._core.tensor import LEAF, Tensor
from ggnb._core.trace import Trace
from ggnb._core.types import Array
from ggnb._core.words import counted
from ggnb._diagnose.compare.wording import listed, ranges

_LONGEST_PATCH = 400


@dataclass
class Fault:
    """One fault, at one place or at the same place in many layers."""

    trace: Trace
    kind: str
    text: str  # follows the names of the culprits
    remedy: str | None
    rank: tuple[float, ...]  # the lowest is reported first
    culprits: list[Tensor]  # where it was first seen
    repeats: list[Tensor] = field(default_factory=list)
    patch: dict[int | str, str] = field(default_factory=dict)  # as Python source
    expected: Callable[[], Array] | None = None

    def finding(self) -> Finding:
        first = self.trace[self.culprits[0]]
        fix = " ".join(filter(None, (self.remedy, _what_if(self.patch)))) or None
        return Finding(
            first.name,
            first.index,
            self.trace.evaluation,
            first.op,
            self.kind,
            f"{self._subject()}: {self.text}.",
            fix,
            about=Site(self.trace, self.expected),
        )

    def _subject(self) -> str:
        graph = self.trace.graph
        names = listed(dict.fromkeys(self.trace[tensor].name for tensor in self.culprits))
        op = self.culprits[0].op
        subject = names if op == LEAF else f"{names} ({op})"
        others = [tensor for tensor in dict.fromkeys(self.repeats) if tensor not in self.culprits]
        if not others:
            return subject
        layer = layers(graph)
        own = {layer[graph.index.of[tensor]] for tensor in self.culprits}
        more = sorted({n for t in others if (n := layer[graph.index.of[t]]) is not None} - own)
        if not more or None in own:
            return f"{subject}, and {len(others)} more like it"
        which = "" if {*more, *own} >= set(layer) - {None} else f" ({ranges(more)})"
        return f"{subject}, and {counted(len(more), 'more layer')}{which}"


class Ledger:
    def __init__(self) -> None:
        self.faults: dict[Hashable, Fault] = {}

    def add(self, likeness: Hashable, fault: Fault) -> Fault:
        """Enter a fault, as a repeat of any earlier one with this `likeness`."""
        first = self.faults.setdefault(likeness, fault)
        if first is not fault and first.trace is fault.trace:
            first.repeats += fault.culprits
            # A patched value hides the changes before it, so only leaves and parameters add up.
            final = all(isinstance(k, str) or v.startswith("{") for k, v in fault.patch.items())
            same = fault.patch == first.patch
            first.patch = first.patch | fault.patch if final or same else {}
        return first

    def findings(self) -> list[Finding]:
        return [fault.finding() for fault in sorted(self.faults.values(), key=lambda f: f.rank)]


def parameter_patch(
    trace: Trace, nodes: Sequence[Tensor], change: Mapping[str, Any]
) -> dict[int | str, str]:
    """`patch=` entries that give `nodes` new parameters, by a glob where one picks just those."""
    source = repr(dict(change))
    wanted = {trace[node].index for node in nodes}

    def picked(pattern: str) -> set[int]:
        return {v.index for v in trace.find(pattern) if change.keys() <= v.params.keys()}

    patch: dict[int | str, str] = {}
    for value in (trace[node] for node in nodes):
        if value.index in wanted:
            globs = ["*", value.name.rstrip("0123456789") + "*"] if len(nodes) > 4 else []
            fitting = (
                g for g in globs if "op" not in change and value.index in picked(g) <= wanted
            )
            glob = next(fitting, None)
            patch[value.index if glob is None else glob] = source
            wanted -= {value.index} if glob is None else picked(glob)
    return patch


def _what_if(patch: Mapping[int | str, str]) -> str | None:
    if not patch:
        return None
    entries = "{" + ", ".join(f"{key!r}: {source}" for key, source in patch.items()) + "}"
    if len(sources := set(patch.values())) == 1 and len(patch) > 3:
        entries = f"dict.fromkeys({list(patch)}, {sources.pop()})"
    if len(entries) > _LONGEST_PATCH:
        return None
    return f"(What if: gg.run(trace.graph, patch={entries}))"
