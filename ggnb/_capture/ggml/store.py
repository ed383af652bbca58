"""What a build computed, under the tensors of the graph that it was given."""

import functools
from collections.abc import Mapping, Sequence

from ggnb._analysis.topology import root
from ggnb._core import Bytes, Gap, Graph, Stats, Store, Strided, Tensor
from ggnb._core.memory import Change, Place
from ggnb._core.rerun import Group, Outcome, Rerun
from ggnb._formats.ggtrace.ending import Interruption
from ggnb._formats.ggtrace.memory import Changed
from ggnb._formats.ggtrace.weights import Stored


class Given(Store):
    """The buffers that a run starts from: each is that of some tensor in another store."""

    def __init__(self, sources: Mapping[Tensor, tuple[Store, Tensor]]) -> None:
        super().__init__()
        self.sources = sources

    def has(self, owner: Tensor) -> bool:
        return owner in self.sources

    def buffer(self, owner: Tensor) -> Bytes:
        store, tensor = self.sources[owner]
        return store.buffer(tensor)


class Replayed(Store):
    """The child's recording has other tensors: no idle ones, and some views and copies more."""

    def __init__(self, graph: Graph, given: Given, recorded: Store) -> None:
        super().__init__()
        self.graph, self.given, self.recorded = graph, given, recorded
        self.results: dict[Tensor, Tensor] = {}  # for each kept node, the recorded one
        self.ours: dict[Tensor, Tensor] = {}  # for each recorded tensor, that of `graph`
        self.reasons: dict[Tensor, str] = {}  # why an owner has no values
        self.left_out: set[Tensor] = set()  # those of them that lack values by the user's choice
        self.illegal: dict[Tensor, str] = {}  # the views that the graph's own recording refused
        self.gaps: list[Gap] = []
        self.interruption: Interruption | None = None
        self.stored: dict[Tensor, Stored] = {}  # the weights that are as in their GGUF

    def has(self, owner: Tensor) -> bool:
        if owner in self.results:
            return self.recorded.has(self.results[owner])
        return self.given.has(owner)

    def buffer(self, owner: Tensor) -> Bytes:
        if owner in self.results:
            return self.recorded.buffer(self.results[owner])
        return self.given.buffer(owner)

    def stats(self, tensor: Tensor) -> Stats | None:
        if tensor in self.results:
            return self.recorded.stats(self.results[tensor])
        return super().stats(tensor)

    def seconds(self, node: Tensor) -> float | None:
        return self.recorded.seconds(self.results[node]) if node in self.results else None

    def place(self, tensor: Tensor) -> Place | None:
        theirs = self._theirs.get(tensor.owner)
        place = theirs and self.recorded.place(theirs)
        if not theirs or not place:
            return None
        return place._replace(address=place.address + tensor.layout.offset - theirs.layout.offset)

    @functools.cached_property
    def _theirs(self) -> dict[Tensor, Tensor]:
        return {ours: theirs for theirs, ours in self.ours.items()}

    def illegal_views(self) -> Mapping[Tensor, str]:
        return self.illegal

    def stray_writes(self) -> Sequence[Change]:
        return self._changed.changes

    def operand(self, node: Tensor, slot: int) -> Strided | None:
        operand = super().operand(node, slot)
        real = operand and self._changed.buffer(node, slot)
        return operand if operand is None or real is None else Strided(real, operand.layout)

    @functools.cached_property
    def _changed(self) -> Changed:
        ours = self.ours
        changes = [
            change._replace(
                victim=ours[change.victim],
                suspects=[ours[node] for node in change.suspects if node in ours],
                readers=[(ours[node], slot) for node, slot in change.readers if node in ours],
            )
            for change in self.recorded.stray_writes()
            if change.victim in ours and self.has(ours[change.victim])
        ]
        return Changed(changes, self.buffer)

    def rerun(self) -> Rerun | None:
        if (rerun := self.recorded.rerun()) is None:
            return None
        ours = self.ours
        whole = [g for g in rerun.groups if all(node in ours for node in g.nodes)]
        return rerun._replace(
            outcome=rerun.outcome if len(whole) == len(rerun.groups) else Outcome.UNEXPLAINED,
            groups=[self._group(group) for group in whole],
            left={ours[node]: part for node, part in rerun.left.items() if node in ours},
            parted=rerun.parted and ours.get(rerun.parted),
            unsteady=[ours[node] for node in rerun.unsteady if node in ours],
        )

    def _group(self, group: Group) -> Group:
        ours = self.ours
        return Group(
            [ours[node] for node in group.nodes],
            [(root(ours[t]), part) for t, part in group.operands if t in ours],
            {ours[node]: part for node, part in group.results.items()},
            {root(ours[t]): parts for t, parts in group.overwritten.items() if t in ours},
        )

    def why_missing(self, tensor: Tensor) -> str:
        if reason := self.reasons.get(tensor.owner):
            return reason
        if self.interruption:
            return "ggml crashed first"
        theirs = self.results.get(tensor.owner)
        return self.recorded.why_missing(theirs) if theirs else "ggml did not compute it"

    def is_left_out(self, tensor: Tensor) -> bool:
        return tensor.owner in self.left_out

    def losses(self) -> Sequence[Gap]:
        return self.gaps
