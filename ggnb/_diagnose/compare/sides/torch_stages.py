"""The graphs before a decoder against PyTorch, and what they hand on to it."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from ggnb._analysis import topology
from ggnb._analysis.contexts import Batch
from ggnb._analysis.lines import Line
from ggnb._analysis.stages import DECODER, FrontInput, Output, Stage, Stages, embedding_id
from ggnb._analysis.tokens import Passage, Step
from ggnb._capture.feeding import DECODER_IDS, IDS, PIXELS, image_token
from ggnb._capture.torch import FUNCTION
from ggnb._capture.transformers import Pretrained
from ggnb._core import Array, Error, Tensor, Trace
from ggnb._diagnose.compare import inputs, tolerances as tol
from ggnb._diagnose.compare.buffers import read
from ggnb._diagnose.compare.cells import Entry, Filling
from ggnb._diagnose.compare.modules import Reference
from ggnb._diagnose.compare.replay import Replay, Segment
from ggnb._diagnose.compare.sides.torch import Verifier
from ggnb._diagnose.compare.windows import NOT_RUN, Task, Windows
from ggnb._diagnose.findings import Ledger
from ggnb._diagnose.kinds import CompareKind as Kind
from ggnb.ops import _traits as traits

_NOT_HANDED = "what it takes from an earlier graph was not replayed"
_CHANGED = "a cache that it reads no longer holds what an earlier graph wrote"
_SEVERAL = "it encodes several sequences at once"
_REMEDY = (
    "Record the whole run, on one input at a time, and give gg.from_transformers(name, like=run) "
    "as the reference."
)


def front_input(reference: Reference) -> str | None:
    """What the reference's encoder or vision tower was given, if it has one and a decoder."""
    names = reference.whole.inputs
    if DECODER_IDS in names:
        return next((n for n in (IDS, *reference.floats(names)) if n in names), None)
    pictured = IDS in names and PIXELS in names
    return PIXELS if pictured and image_token(reference.trace.metadata) is not None else None


class Front:
    """Verifies the front's graphs, and sets up the decoder's.

    name: the reference's `front_input`.
    """

    def __init__(
        self, ledger: Ledger, verifier: Verifier, model: Pretrained | None, name: str
    ) -> None:
        self.ledger, self.verifier, self.model, self.name = ledger, verifier, model, name
        self.reference = verifier.reference
        self.crossed = name != PIXELS  # whether the decoder attends to the front's result
        self._stages, self._sources = Stages(self._is_own), list[FrontInput]()
        self._current: tuple[FrontInput, Reference | str] | None = None
        self._replayed: WeakKeyDictionary[Output, Array] = WeakKeyDictionary()
        self._windows: _Decoding | None = None

    def compare(self, window: Mapping[Trace, bool]) -> Iterator[tuple[Windows, list[Task]]]:
        """Gives the decoder's tasks, each time that it has been handed something else."""
        stages = [s for s in map(self._stages.follow, window) if not s.batch.trace.warmup]
        known = [s for s in stages if s.source or s.part == DECODER]
        self.verifier.expect([s.batch.trace for s in known], [s.part for s in known])
        episodes = itertools.groupby(stages, lambda stage: stage.source if self.crossed else None)
        for source, group in episodes:
            episode = list(group)
            for stage in (stage for stage in episode if stage.part != DECODER):
                self._verify(stage, window[stage.batch.trace])
            if decoding := [stage for stage in episode if stage.part == DECODER]:
                windows = self._windows_for(source)
                yield windows, [self._task(windows, s, window[s.batch.trace]) for s in decoding]

    def hand(self, stage: Stage, replay: Replay) -> None:
        """Replace what earlier graphs made by what follows from the reference's values."""
        for leaf, (output, start, _) in stage.handed.items():
            values = self._replayed[output][start * leaf.ne[0] :]
            replay.give(leaf, values[: leaf.layout.size])
            replay.noise[leaf] = tol.OTHER_PASS

    def _is_own(self, values: Array) -> bool:
        """A reference that cannot be run again is held against the first features of its size."""
        own = self.reference[self.name]
        if own.shape != values.shape:
            return False
        if self.model is None and not self._sources and own.dtype.kind == values.dtype.kind == "f":
            return True
        return np.array_equal(own.reshape(-1), values.reshape(-1))

    def _verify(self, stage: Stage, asked: bool) -> None:
        trace, source = stage.batch.trace, stage.source
        if source and stage.fed:
            if asked and stage.lines and not self._sources:
                self._judge_prompt(trace, stage.lines[0].ids)
            self._sources = [source] if self.crossed else [*self._sources, source]
        reference = self._obstacle(stage, asked) or self._reference_for(source)
        if isinstance(reference, str):
            if asked:
                self.ledger.cover(trace, (), reference)
                self._lose(reference)
            return
        replay = Replay(trace, part=stage.part)
        self.hand(stage, replay)
        if source and stage.fed and not stage.lines:
            if self.model is None:
                self.verifier.give(replay, [self.name])
            if stage.fed not in replay.leaves:
                replay.give(stage.fed, source.values.reshape(-1))
        self.verifier.verify(replay, self._for_front(reference, trace), counts=asked)
        for output in stage.outputs:
            owner = output.tensor.owner
            layout = topology.root(owner).layout if output.digests else output.tensor.layout
            segment = Segment(replay, owner)
            if owner in replay.fixed or segment.attempt() is not None:
                buffer = replay.fixed[owner] if owner in replay.fixed else segment.run()
                self._replayed[output] = np.float32(read(trace.store, buffer, layout)).reshape(-1)

    def _judge_prompt(self, trace: Trace, ids: list[int]) -> None:
        run, right = Passage([Step(trace, 0, ids)], ids), self.reference[self.name].reshape(-1)
        texts = self.reference.provenance.token_texts
        if right.dtype.kind == "i" and (
            fault := inputs.token_fault(run, right.tolist(), len(right), texts, whole=True)
        ):
            self.ledger.add((Kind.INPUT, "tokens"), fault)

    def _obstacle(self, stage: Stage, asked: bool) -> str | None:
        """Why a graph cannot be given what it was handed. A changed result is a fault."""
        trace = stage.batch.trace
        for leaf, (output, _, intact) in stage.handed.items():
            if output not in self._replayed:
                return _NOT_HANDED
            if intact:
                continue
            if output.values is None:
                return _CHANGED
            right = output.values.reshape(leaf.shape)
            if asked and (fault := inputs.handed_fault(trace, leaf, right)):
                self.ledger.add((Kind.INPUT, "handed", stage.part), fault)
        return None

    def _reference_for(self, source: FrontInput | None) -> Reference | str:
        """Or else why there is none."""
        if source is None:
            return NOT_RUN
        if source.sequences > 1:
            return _SEVERAL
        if source.number == 0:
            return self.reference
        if self.model is None:
            return NOT_RUN
        if self._current is None or self._current[0] is not source:
            try:
                self._current = source, Reference(self.model.front(source))
            except Error as error:
                self._current = source, f"the reference refuses its input: {error}".rstrip(".")
        return self._current[1]

    def _for_front(self, reference: Reference, trace: Trace) -> Reference:
        """Only the calls that the decoder's ids have no part in."""
        fed, late = _descendants(reference, self.name), _descendants(reference, self._ids_name)
        calls = [call for call in reference.calls[:-1] if late.keys().isdisjoint(call.outputs)]
        # No weight leads to the result of a tower's pooling, or of a graph that ends in a function.
        end = trace.graph.outputs[-1]
        made = (t for name, t in fed.items() if name not in late and not t.is_leaf)
        fitting = [t for t in made if t.layout.size == end.layout.size]
        if self.crossed:
            fitting = [t for t in fitting if t.op == FUNCTION and end.op in traits.ACTIVATION]
        return reference.part(calls, [tensor.name for tensor in fitting[-1:]], None)

    def _for_decoder(self, own: bool) -> Reference:
        reference = self.reference
        fed, late = _descendants(reference, self.name), _descendants(reference, self._ids_name)
        early = fed.keys() - late.keys()
        calls = [call for call in reference.calls[:-1] if early.isdisjoint(call.outputs)]
        ids = reference[self._ids_name].reshape(-1).tolist() if own else []
        if not self.crossed:
            token, rows = image_token(reference.trace.metadata), itertools.count()
            ids = [embedding_id(0, next(rows)) if id == token else id for id in ids]
        return reference.part(calls, reference.whole.outputs, ids)

    @property
    def _ids_name(self) -> str:
        return DECODER_IDS if self.crossed else IDS

    def _windows_for(self, source: FrontInput | None) -> "_Decoding":
        """source: what the decoder attends to, if it does."""
        if self._windows is None or self._windows.source is not source:
            own = not self.crossed or (source is not None and source.number == 0)
            self._windows = _Decoding(self._for_decoder(own), self, source)
        if self.model and self._sources:
            self._windows.model = self.model.after(self._sources)
        return self._windows

    def _task(self, windows: "_Decoding", stage: Stage, asked: bool) -> Task:
        reason = self._obstacle(stage, asked)
        if self.crossed and stage.lines and not stage.handed:
            reason = _NOT_HANDED
        task = Task(stage.batch, stage.lines, reason=reason) if reason else windows.staged(stage)
        if task.reason:
            windows.unbroken = False
        if asked and task.reason:
            self._lose(task.reason)
        return task

    def _lose(self, reason: str) -> None:
        """However small a part of the nodes it is, it may be all of a part of the model."""
        self.ledger.incomplete(f"an evaluation was not compared, since {reason}", _REMEDY)


class _Decoding(Windows):
    """A cache that all layers share is carried from replay to replay as the graph writes it."""

    part = DECODER

    def __init__(self, reference: Reference, front: Front, source: FrontInput | None) -> None:
        super().__init__(reference, None)
        self.front, self.source = front, source
        self.unbroken = True  # whether every evaluation so far was replayed
        self._stages: WeakKeyDictionary[Task, Stage] = WeakKeyDictionary()

    def staged(self, stage: Stage) -> Task:
        batch = stage.batch
        if _shares_cache(batch):
            batch = dataclasses.replace(batch, sights=[])
        task = self.task(batch, stage.lines, ())
        self._stages[task] = stage
        return task

    def replay(self, task: Task) -> tuple[Replay, list[Filling]]:
        replay, fillings = super().replay(task)
        self.front.hand(self._stages[task], replay)
        return replay, fillings

    def _has_state(self, task: Task, line: Line, entries: Sequence[Entry]) -> bool:
        if task.batch.sights or task.batch.states:
            return super()._has_state(task, line, entries)
        return self.unbroken or not line.start


def _shares_cache(batch: Batch) -> bool:
    last = topology.caches(batch.trace.graph)
    return any(last[c.leaf] is not c.write for sight in batch.sights for c in sight.pool.caches)


def _descendants(reference: Reference, name: str) -> dict[str, Tensor]:
    """An input of the reference and all that is computed from it, by name and in order."""
    found = {name: reference.trace[name].tensor}
    for node in reference.trace.graph.nodes:
        if any(source and source.name in found for source in node.src):
            found[node.name] = node
    return found
