"""compare's faults, and the `patch=` with which each can be tried."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ggnb._analysis.layers import unnumbered
from ggnb._core import Tensor, Trace
from ggnb._diagnose.findings import Fault

# By name, glob or index: new parameters, or Python source for new values.
Patch = dict[int | str, str | Mapping[str, Any]]

_LONGEST_PATCH = 400  # characters


@dataclass(eq=False)
class Mismatch(Fault):
    """Its `text` follows the names of the culprits."""

    patch: Patch = field(default_factory=dict, kw_only=True)

    def absorb(self, repeat: "Mismatch") -> None:
        super().absorb(repeat)
        if repeat.trace is self.trace and repeat.patch != self.patch:
            # A node's patched value hides the changes before it. Weights and parameters add up.
            hides = any(isinstance(k, int) and isinstance(v, str) for k, v in repeat.patch.items())
            self.patch = {} if hides else self.patch | repeat.patch

    def message(self) -> str:
        subject = self.subject()
        if elsewhere := self.elsewhere():
            subject += f", and {elsewhere}"
        return f"{subject}: {self.text}."

    def seen(self) -> str:
        return self.text

    def advice(self) -> str | None:
        return " ".join(self.fixes()) or None

    def fixes(self) -> list[str]:
        return list(filter(None, (self.fix, _what_if(self.patch))))


def parameter_patch(trace: Trace, nodes: Sequence[Tensor], change: Mapping[str, Any]) -> Patch:
    """Gives `nodes` new parameters, by a glob where one picks just those."""
    wanted = {trace[node].index for node in nodes}
    many = len(nodes) > 4 and "op" not in change

    def picked(glob: str) -> set[int]:
        found = trace.graph.index.matching(glob)
        return {index for index in found if change.keys() <= trace[index].params.keys()}

    patch: Patch = {}
    for value in (trace[node] for node in nodes):
        if value.index in wanted:
            globs = ["*", unnumbered(value.name, "*")] if many else []
            glob = next((g for g in globs if value.index in picked(g) <= wanted), None)
            patch[value.index if glob is None else glob] = change
            wanted -= {value.index} if glob is None else picked(glob)
    return patch


def _what_if(patch: Patch) -> str | None:
    entries = "{" + ", ".join(f"{key!r}: {change}" for key, change in patch.items()) + "}"
    if len(changes := set(map(str, patch.values()))) == 1 and len(patch) > 3:
        entries = f"dict.fromkeys({list(patch)}, {changes.pop()})"
    if not patch or len(entries) > _LONGEST_PATCH:
        return None
    return f"(What if: gg.run(trace.graph, patch={entries}))"
