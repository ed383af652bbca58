"""Which leaf is the tokens, and which axis; token sequences from evaluation to evaluation."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ggnb._analysis.masks import mask_leaves
from ggnb._analysis.topology import working
from ggnb._core import Graph, Tensor, Trace, per_graph
from ggnb._core.evaluations import is_warmup
from ggnb.ops import _traits as traits


class Step(NamedTuple):
    """One evaluation's part of a sequence."""

    trace: Trace
    start: int  # how many tokens came before
    ids: list[int]


@dataclass
class Passage:
    """Evaluations that continue one another."""

    steps: list[Step] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    restored: int = 0  # how many of the first tokens no evaluation computed
    earlier: list[int] = field(default_factory=list)  # where batches ended that are not in `steps`

    @property
    def batches(self) -> list[list[int]]:
        """The ids as they were evaluated. Restored ones count to the batch after them."""
        ends = sorted({0, *self.earlier, *(step.start + len(step.ids) for step in self.steps)})
        return [self.ids[start:end] for start, end in itertools.pairwise(ends)]

    def batch_end(self, count: int) -> int:
        """How many tokens had been evaluated once the first `count` were."""
        ends = (step.start + len(step.ids) for step in self.steps)
        return next((end for end in ends if end >= count), len(self.ids))

    @property
    def prompt_length(self) -> int:
        """A guess: generation begins with the first later evaluation of a single token."""
        return next((s.start for s in self.steps[1:] if len(s.ids) == 1), len(self.ids))


def token_leaf(graph: Graph) -> Tensor | None:
    """The ids of the first lookup in a table. Among several, llama.cpp's name is a hint."""
    lookups = (n.reads for n in working(graph) if n.op in traits.LOOKUP and len(n.reads) > 1)
    found = [ids for table, ids, *_ in lookups if table and table.is_leaf and ids and ids.is_leaf]
    return next((leaf for leaf in found if leaf.name == "inp_tokens"), found[0] if found else None)


def ids_leaf(graph: Graph) -> Tensor | None:
    """The same, or the tokens that were saved with some logits, and so are looked up nowhere."""
    if graph.nodes:
        return token_leaf(graph)
    return next((leaf for leaf in graph.leaves if leaf.name == "inp_tokens"), None)


def position_leaf(graph: Graph) -> Tensor | None:
    """The positions that most RoPEs are given, or failing that the leaf that llama.cpp names so."""
    given = Counter(n.reads[1] for n in graph.nodes if n.op in traits.ROTATION and len(n.reads) > 1)
    named = (leaf for leaf in graph.leaves if leaf.name == "inp_pos")
    return next((t for t in (*dict(given.most_common()), *named) if t and t.is_leaf), None)


def token_ids(trace: Trace) -> list[int] | None:
    return _integers(trace, ids_leaf(trace.graph))


def token_positions(trace: Trace, count: int) -> list[int] | None:
    """Of the several that a multimodal RoPE has for each token, the first."""
    told = _integers(trace, position_leaf(trace.graph)) or []
    return told[:count] if told and len(told) % count == 0 else None


@per_graph
def token_axes(graph: Graph) -> Mapping[Tensor, int]:
    """Each tensor's ggml axis of tokens. By length alone, nine heads look like nine words."""
    if (ids := token_leaf(graph)) is None:
        return {}
    count = ids.ne[0]
    axes = {leaf: 0 for leaf in graph.leaves if leaf.layout.type.integer and leaf.ne == ids.ne}
    axes |= {mask: 1 for mask in mask_leaves(graph) if mask.ne[1] == count}
    axes[ids] = 0
    for node in graph.nodes:
        sources = [source for source in node.src if source and source in axes]
        fitting = [axis for axis in range(4) if node.ne[axis] == count]
        if sources and fitting:
            axis = _inherited_axis(node, sources, axes, fitting)
            axes[node] = axis if axis in fitting else fitting[-1]
    return axes


def _inherited_axis(
    node: Tensor, sources: Sequence[Tensor], axes: Mapping[Tensor, int], fitting: Sequence[int]
) -> int:
    if node.op in traits.LOOKUP:
        return 1
    if node.op in traits.FLASH_ATTENTION or node.op in traits.ROUTING:
        return 2
    source = sources[-1] if node.op in traits.PRODUCT else sources[0]
    if node.alias:
        return next((a for a in fitting if node.nb[a] == source.nb[axes[source]]), axes[source])
    return axes[source]


def nearest(found: Sequence[Passage], ids: Sequence[int]) -> Passage:
    """The passage that begins most like `ids`; of equals, the longest."""
    return max(found, key=lambda passage: (common_prefix(passage.ids, ids), len(passage.ids)))


def history(trace: Trace) -> list[Trace]:
    """The evaluations of a trace's recording up to itself, without the warm-ups."""
    if trace.about.recording is None or trace.evaluation is None or trace.warmup:
        return [trace]
    return [*without_warmups(trace.about.recording, range(trace.evaluation)), trace]


def without_warmups(recording: Sequence[Trace], numbers: Iterable[int]) -> list[Trace]:
    return [recording[number] for number in numbers if not is_warmup(recording, number)]


def common_prefix(a: Sequence[object], b: Sequence[object]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((place for place, (x, y) in pairs if x != y), min(len(a), len(b)))


def _integers(trace: Trace, leaf: Tensor | None) -> list[int] | None:
    if leaf is None or not leaf.layout.type.integer or not trace.store.has(leaf):
        return None
    return list(trace[leaf].numpy().reshape(-1).tolist())
