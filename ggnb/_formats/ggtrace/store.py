"""The values of one evaluation, read from the file as they are asked for."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ggnb._core import Array, Bytes, Corners, Gap, Stats, Store, Strided, Tensor, Trace
from ggnb._core.memory import Change, Place
from ggnb._core.rerun import Rerun, lay_over
from ggnb._core.store import Mapped
from ggnb._formats.ggtrace import memory, reruns, sparse
from ggnb._formats.ggtrace.buffers import Buffers
from ggnb._formats.ggtrace.ending import Interruption, cut_short
from ggnb._formats.ggtrace.plain import decode, expect, natural
from ggnb._formats.ggtrace.reader import Reader
from ggnb._formats.ggtrace.records import (
    FVAL,
    MAX_HOLES,
    PATCH,
    SECONDS,
    STATS,
    VALU,
    Header,
)
from ggnb._formats.ggtrace.table import Table
from ggnb._formats.ggtrace.weights import Model, Models, Stored
from ggnb.ops import _traits as traits

_FIND_WEIGHTS = "Put the model beside the recording, or name it with --weights."
_SPLIT = (
    "it is split across devices (-sm tensor), where reading it could abort the program; "
    "-sm layer can be checked"
)


class _Absence(NamedTuple):
    reason: str
    by_choice: bool = False


def interruption(trace: Trace) -> Interruption | None:
    """What was running when a recorded evaluation was cut short; None if it was not."""
    return getattr(trace.store, "interruption", None)


class FileStore(Store):
    def __init__(self, reader: Reader, evaluation: Header, table: Table, models: Models) -> None:
        super().__init__()
        self.reader, self.table, self.models = reader, table, models
        self.graph = table.graph()
        self._start, self._end = evaluation, reader.end
        self._extents: list[range] | None = None
        self.interruption: Interruption | None = None
        self.not_kept = "keep= or layers= left it out of the recording"
        self.status: int | None = None  # ggml's, once the evaluation has ended
        self.gaps = False  # whether some records are unreadable
        self.values: dict[Tensor, Header] = {}
        self.seen: dict[Tensor, list[Header]] = {}
        self._corners: dict[Tensor, Header] = {}
        self._fuse: Header | None = None
        self._excerpts: list[Header] = []
        self._rerun: Rerun | None = None
        self.bases: list[int] = []  # what the table's addresses count from
        self._unedited: dict[Tensor, Header] = {}
        self._change_records: list[Header] = []
        self._collect(evaluation)
        self.files = [Model.of(entry) for entry in table.content.get("files", ())]
        self.stored = dict(self._references())
        self._buffers = Buffers(reader, self.graph, models, self.values, self.stored)
        used = dict.fromkeys(stored.model for stored in self.stored.values())
        self._lost = lost = [model for model in used if models.find(model) is None]
        # These may be untrue on another machine, so they are not saved.
        self.local_notes = [f"Weights are missing: {models.why_missing(m)}." for m in lost]
        self._known = self._find_known(lost)
        for leaf in self._known:
            if leaf.is_leaf:
                leaf.data = functools.partial(self.buffer, leaf)

    def _collect(self, evaluation: Header) -> None:
        for header in self.reader.walk(evaluation.end):
            self.gaps |= header is None
            if header is None or header.evaluation != evaluation.offset:
                continue
            if header.kind == b"DONE":
                self.status = expect(self.reader.json(header)["status"], int)
                self._end = header.end
                break
            if header.kind == b"FUSE":
                self._fuse = header
            if header.kind == b"FVAL":
                self._excerpts.append(header)
            if header.kind == b"CVAL":
                self._change_records.append(header)
            if header.kind not in (b"VALU", b"SEEN", b"CORN"):
                continue
            tensor = self.graph.index.tensors[header.tensor]
            if header.kind == b"VALU" and tensor in self.values:
                self._unedited.setdefault(tensor, self.values[tensor])
            if header.kind == b"SEEN":
                self.seen.setdefault(tensor, []).append(header)
            else:
                (self.values if header.kind == b"VALU" else self._corners)[tensor] = header

    def _references(self) -> Iterator[tuple[Tensor, Stored]]:
        for tensor, entry in zip(self.graph, self.table.entries, strict=False):
            if "stored" in entry and tensor.is_leaf and tensor not in self.values:
                file, offset, crc = map(natural, entry["stored"])
                yield tensor, Stored(self.files[file], offset, crc)

    def _find_known(self, lost: list[Model]) -> set[Tensor]:
        known = {leaf for leaf, stored in self.stored.items() if stored.model not in lost}
        recorded = "ggml" in self.table.content
        for index in self.table.tensors:
            tensor = self.graph.index.tensors[index]
            if tensor.alias or index in self.table.reasons:
                known.discard(tensor)
            elif tensor in self.values:
                # The recorder saves what a node wrote even if the rest of that buffer is unknown.
                whole = not recorded or tensor.over is None or tensor.over in known
                if whole or (tensor.op not in traits.SCATTER and _fills(tensor)):
                    known.add(tensor)
        return known

    def extents(self) -> list[range]:
        """The bytes of the file that this evaluation needs."""
        if self._extents is None:
            reader, start = self.reader, self._start
            leaves = [tensor for tensor in self.values if tensor.is_leaf]  # only they share bytes
            pieces = (self._buffers.pieces(leaf, self.values[leaf])[1] for leaf in leaves)
            shared = {at for some in pieces for at in some["record"].tolist()}
            headers = [reader.header(at, b"DATA") for at in shared if at < start.offset]
            headers.append(reader.header(reader.fields(start).graph, b"GRPH"))
            self._extents = [range(header.offset, header.end) for header in headers]
            self._extents.append(range(start.offset, self._end))
        return self._extents

    def forget(self) -> None:
        """Give back the memory of the buffers that were put together."""
        self._buffers.forget()
        vars(self).pop("_changed", None)

    def has(self, owner: Tensor) -> bool:
        return owner in self._known

    def mapped(self, owners: Sequence[Tensor]) -> list[Mapped | None]:
        stored, verified = self.stored, self.models.verified
        return [verified.get((stored[o], o.capacity)) if o in stored else None for o in owners]

    def buffer(self, owner: Tensor) -> Bytes:
        return self._buffers.of(owner)

    def patched(self, write: Tensor) -> Array | None:
        if write not in self.values or self._change_records or not self.has(write):
            return None
        flags, pieces = self._buffers.pieces(write, self.values[write])
        return np.stack([pieces["start"], pieces["length"]], 1) if flags & PATCH else None

    def stats(self, tensor: Tensor) -> Stats | None:
        owner = tensor.owner
        if not self.has(owner):
            same = not owner.over and _fills(tensor) and tensor.layout.type == owner.layout.type
            return self._saved_stats(tensor) or (self._saved_stats(owner) if same else None)
        plain = tensor.layout.type.id >= 0 and not tensor.layout.type.quantised
        if owner.capacity >= sparse.LARGE and plain and _fills(tensor):
            base, patches = self._buffers.history(owner)
            touched = sparse.touched_pages(patches, owner.capacity)
            if base is None and touched.mean() < 0.5:
                return sparse.stats(self.buffer(owner), tensor.layout, touched)
        return super().stats(tensor)

    def _saved_stats(self, tensor: Tensor) -> Stats | None:
        header = self.seen[tensor][-1] if tensor in self.seen else None
        if header is None or header.length < SECONDS.size + STATS.size:
            return None
        with self._buffers.reading(tensor):
            stats = Stats(*STATS.unpack_from(self.reader.payload(header), SECONDS.size))
            if not stats.nan + stats.inf + stats.zero <= stats.count <= tensor.layout.size:
                raise self.reader.damaged("its statistics count more elements than it has")
        return stats

    def seconds(self, node: Tensor) -> float | None:
        if node not in self.seen:
            return None
        with self._buffers.reading(node), self.reader.parsing("its time"):
            seconds: float = SECONDS.unpack_from(self.reader.payload(self.seen[node][0]))[0]
        return seconds if 0 <= seconds < math.inf else None

    def corners(self, tensor: Tensor) -> Corners | None:
        if tensor not in self._corners:
            return None
        content = self.reader.json(self._corners[tensor])
        with self._buffers.reading(tensor), self.reader.parsing("its corners"):
            indices = zip(content["indices"], tensor.ne[::-1], strict=True)
            i3, i2, i1, i0 = (np.array([natural(i, n) for i in at], int) for at, n in indices)
            values = expect(decode(content["values"]), np.ndarray)
            total, whole = decode(content["sum"]), content["sum_is_whole"]
            return Corners(
                (i3, i2, i1, i0),
                values.reshape(len(i3), len(i2), len(i1), len(i0)),
                None if total is None else float(total),
                None if whole is None else bool(whole),
            )

    def place(self, tensor: Tensor) -> Place | None:
        place = self.table.places.get(self.graph.index.of.get(tensor, -1))
        if place is None or place.buffer >= len(self.bases):
            return place
        return place._replace(address=self.bases[place.buffer] + place.address)

    def illegal_views(self) -> Mapping[Tensor, str]:
        return {self.graph.index.tensors[i]: text for i, text in self.table.illegal.items()}

    def is_edited(self, node: Tensor) -> bool:
        return node in self._unedited

    def result(self, node: Tensor) -> Strided:
        if node not in self._unedited:
            return self.strided(node)
        flags, pieces = self._buffers.pieces(node, self._unedited[node])
        buffer = self.buffer(node).copy() if flags & PATCH else sparse.zeros(node.capacity)
        return Strided(lay_over(buffer, lambda: self._buffers.parts(node, pieces)), node.layout)

    def stray_writes(self) -> Sequence[Change]:
        return self._changed.changes

    def operand(self, node: Tensor, slot: int) -> Strided | None:
        operand = super().operand(node, slot)
        if operand is None or not self._change_records:
            return operand
        real = self._changed.buffer(node, slot)
        return operand if real is None else Strided(real, operand.layout)

    @functools.cached_property
    def _changed(self) -> memory.Changed:
        changes = []
        for header in self._change_records:
            with self.reader.parsing("a change to a tensor"):
                victim = self.graph.index.tensors[header.tensor]
                if not self.has(victim.owner):
                    continue
                record, pieces = self._buffers.pieces(victim, header)
                about = self.reader.json(self.reader.header(record, b"CHNG"))
                excerpt = functools.partial(self._buffers.parts, victim, pieces)
                changes.append(memory.read_change(about, victim, excerpt, self.graph))
        return memory.Changed(changes, self.buffer)

    def rerun(self) -> Rerun | None:
        if self._fuse is None or self._rerun:
            return self._rerun
        if self.gaps:
            raise self.reader.damaged("some records of this evaluation are unreadable")
        with self.reader.parsing("the undisturbed run"):
            entries = map(self._entry, self._excerpts)
            self._rerun = reruns.assemble(self.reader.json(self._fuse), entries, self.graph)
        return self._rerun

    def _entry(self, header: Header) -> reruns.Entry:
        tensor = self.graph.index.tensors[header.tensor]
        if tensor.alias or tensor.capacity > MAX_HOLES:
            raise ValueError("it has values for a view, or for too large a buffer")
        fields, pieces = self._buffers.pieces(tensor, header)
        role, group = FVAL.unpack(VALU.pack(fields))
        return reruns.Entry(
            role, group, tensor, functools.partial(self._buffers.parts, tensor, pieces)
        )

    def why_missing(self, tensor: Tensor) -> str:
        return self._absence(tensor).reason

    def is_left_out(self, tensor: Tensor) -> bool:
        return self._absence(tensor).by_choice

    def _absence(self, tensor: Tensor) -> _Absence:
        owner = tensor.owner
        while owner in self.values and owner.over:
            owner = owner.over
        index = self.graph.index.of[owner]
        for at in (self.graph.index.of[tensor], index):
            if reason := self.table.reasons.get(at):
                return _Absence(reason, by_choice=at in self.table.left_out)
        if owner in self.stored:
            return _Absence(self.models.why_missing(self.stored[owner].model))
        entry = self.table.entries[index] if index < len(self.table.entries) else {}
        return self._unsaved(owner, entry)

    def _unsaved(self, owner: Tensor, entry: Mapping[str, Any]) -> _Absence:
        if entry.get("split"):
            return _Absence(_SPLIT)
        if entry.get("left_out"):
            return _Absence("no kept node reads it, so it was left on its device", by_choice=True)
        if "skipped" in owner.flags:
            return _Absence("ggml was told to skip it", by_choice=True)
        if owner.is_leaf and self.values and self.status is not None and not self.gaps:
            return _Absence("no computed node reads it, or its backend does not give it back")
        if owner in self.seen or (self.seen and not self.values):
            reason = "the flight recorder keeps only statistics, until it meets a NaN or Inf"
            return _Absence(reason, by_choice=not self.gaps)
        if not owner.is_leaf and not entry.get("kept"):
            return _Absence(self.not_kept, by_choice=True)
        return self._unfinished()

    def _unfinished(self) -> _Absence:
        """Why values that were to be kept are not here."""
        if self.gaps:
            return _Absence("that part of the file is damaged")
        if self.interruption:
            return _Absence(self.interruption.describe(self.graph), self.interruption.intended)
        if self.values:
            return _Absence("ggml did not compute it")
        return _Absence(self.not_kept, by_choice=True)

    def losses(self) -> Sequence[Gap]:
        found = [
            Gap(f"the weights are missing: {self.models.why_missing(model)}", _FIND_WEIGHTS)
            for model in self._lost
        ]
        if self.gaps:
            found.append(Gap("part of the file is damaged", "Copy or record it again."))
        if self.interruption and not self.interruption.intended:
            found.append(cut_short(self.interruption.cause))
        return found

    def running(self) -> tuple[int, ...]:
        """The nodes after the last that is known to have finished, up to the next stop."""
        nodes = self.graph.nodes
        done = [self.graph.index.of[t] for t in (*self.seen, *self.values) if not t.is_leaf]
        running = []
        for index in range(max(done, default=-1) + 1, len(nodes)):
            node = nodes[index]
            if not node.is_leaf and not node.alias and "skipped" not in node.flags:
                running.append(index)
            if self.table.entries[index].get("kept"):
                break
        return tuple(running)


def _fills(tensor: Tensor) -> bool:
    """Whether its elements are all those of its buffer, each once."""
    type, _, nb, offset = tensor.layout
    run = type.size
    for step, count in sorted(zip(nb, tensor.layout.blocks, strict=True)):
        if count != 1 and step != run:
            return False
        run *= count
    return offset == 0 and run == tensor.capacity
