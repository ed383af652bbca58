"""Follows token sequences through a run's micro-batches and decode steps."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ggnb._core.tensor import Tensor
from ggnb._core.trace import Trace


class Step(NamedTuple):
    """One evaluation's part of a sequence."""

    trace: Trace
    start: int  # how many tokens came before
    ids: list[int]
    positions: list[int] | None  # as the graph was told them


@dataclass
class Passage:
    """Evaluations that continue one another."""

    steps: list[Step] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)

    def batch_end(self, count: int) -> int:
        """How many tokens had been evaluated once the first `count` were."""
        ends = (step.start + len(step.ids) for step in self.steps)
        return next((end for end in ends if end >= count), len(self.ids))

    @property
    def prompt_length(self) -> int:
        """A guess: generation begins with the first later evaluation of a single token."""
        return next((s.start for s in self.steps[1:] if len(s.ids) == 1), len(self.ids))


def token_leaf(trace: Trace) -> Tensor | None:
    """The ids of the first lookup in a table, or the leaf that llama.cpp calls `inp_tokens`."""
    found = _lookups(trace)
    return next((leaf for leaf in found if leaf.name == "inp_tokens"), found[0] if found else None)


def position_leaf(trace: Trace) -> Tensor | None:
    """The positions that RoPE is given, or failing that the leaf named `inp_pos`."""
    given = (node.reads[1] for node in trace.graph.nodes if node.op == "ROPE" and node.src[1:])
    named = (leaf for leaf in trace.graph.leaves if leaf.name == "inp_pos")
    return next((leaf for leaf in (*given, *named) if _is_index(trace, leaf)), None)


def passages(traces: Iterable[Trace]) -> list[Passage]:
    """Split evaluations wherever the positions go back. Those without tokens are left out."""
    found: list[Passage] = []
    for trace in traces:
        if (leaf := token_leaf(trace)) is None:
            continue
        ids, positions = trace[leaf].numpy().reshape(-1).tolist(), None
        if (told := position_leaf(trace)) is not None and told.layout.size >= len(ids):
            positions = trace[told].numpy().reshape(-1)[: len(ids)].tolist()
        if not found or _restarts(found[-1].steps[-1], positions):
            found.append(Passage())
        found[-1].steps.append(Step(trace, len(found[-1].ids), ids, positions))
        found[-1].ids += ids
    return found


def nearest(found: Sequence[Passage], ids: Sequence[int]) -> Passage:
    """The passage that begins most like `ids`; of equals, the longest."""
    return max(found, key=lambda passage: (common_prefix(passage.ids, ids), len(passage.ids)))


def history(trace: Trace) -> list[Trace]:
    """The evaluations of a trace's recording up to itself, without the warm-ups."""
    if trace._recording is None or trace.evaluation is None or trace.warmup:
        return [trace]
    return [*without_warmups(trace._recording, range(trace.evaluation)), trace]


def without_warmups(recording: Sequence[Trace], numbers: Iterable[int]) -> list[Trace]:
    warmup = getattr(recording, "_warmup", lambda number: recording[number].warmup)
    return [recording[number] for number in numbers if not warmup(number)]


def common_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((place for place, (x, y) in pairs if x != y), min(len(a), len(b)))


def _restarts(last: Step, positions: list[int] | None) -> bool:
    return bool(positions and last.positions and positions[0] <= last.positions[-1])


def _lookups(trace: Trace) -> list[Tensor]:
    found = []
    for node in trace.graph.nodes:
        if node.op == "GET_ROWS" and "skipped" not in node.flags and len(node.reads) > 1:
            table, ids = node.reads[:2]
            if table and table.op == "NONE" and ids and _is_index(trace, ids):
                found.append(ids)
    return found


def _is_index(trace: Trace, leaf: Tensor | None) -> bool:
    known = leaf is not None and leaf.op == "NONE" and trace._store.has(leaf)
    return bool(known and leaf and leaf.layout.type.integer and leaf.layout.size)
