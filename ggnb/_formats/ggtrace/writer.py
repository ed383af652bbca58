"""Saves any Trace or Recording."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np

from ggnb._core import Bytes, Error, Store, Tensor, Trace
from ggnb._core.progress import progress
from ggnb._formats.ggtrace import memory, pure, records, reruns, sparse
from ggnb._formats.ggtrace.plain import encode
from ggnb._formats.ggtrace.reader import Reader
from ggnb._formats.ggtrace.recording import Recording
from ggnb._formats.ggtrace.records import Appender, as_json
from ggnb._formats.ggtrace.requests import saved_request
from ggnb._formats.ggtrace.store import FileStore, interruption
from ggnb._formats.ggtrace.weights import Model, Stored
from ggnb._formats.guard import PathLike, replacing
from ggnb._formats.kinds import Kind

_CHUNK = 2**22
_SMALL = 2**16  # a buffer up to this size is saved whole


def write_trace(obj: Trace | Recording, path: PathLike, *, embed_weights: bool = False) -> None:
    """Save `obj`, replacing `path` only once all of it is written.

    Weights that a recording refers to stay references, unless `embed_weights` is set.
    """
    with replacing(path, Kind.GGTRACE) as file:
        if isinstance(obj, Trace):
            _Writer(file, {}, embed_weights).add(obj)
        elif not embed_weights:
            _copy(obj.about.reader, file)
        else:
            writer = _Writer(file, obj.about.info, embed_weights)
            for trace in progress(obj, "Saving", len(obj)):
                writer.add(trace)
            writer.out.append(b"NOTE", as_json(obj.about.ending._asdict()))


def write_traces(traces: Iterable[Trace], path: PathLike) -> None:
    """Save traces as the evaluations of one file, each as it comes."""
    with replacing(path, Kind.GGTRACE) as file:
        writer = _Writer(file, {}, embed_weights=False)
        for trace in traces:
            writer.add(trace)


def _copy(reader: Reader, file: BinaryIO) -> None:
    """Byte for byte, so that records of kinds that this ggnb does not know are kept."""
    end = reader.end
    for start in progress(range(0, end, _CHUNK), "Saving"):
        file.write(reader.read(start, min(_CHUNK, end - start)))
    reader.check_unchanged()


class _Writer:
    def __init__(self, file: BinaryIO, info: dict[str, Any], embed_weights: bool) -> None:
        self.out = Appender(file)
        self.out.append(b"INFO", as_json(info))
        self._embed = embed_weights
        self._evaluations: list[int] = []
        self._written: dict[Any, int] = {}  # records that later evaluations may share

    def add(self, trace: Trace) -> None:
        store, number = trace.store, len(self._evaluations)
        stored: dict[Tensor, Stored] = getattr(store, "stored", {})
        # A weight whose file is not here can only stay a reference.
        referred = {t: s for t, s in stored.items() if not (self._embed and store.has(t))}
        link = self._evaluations[number & (number - 1)] if number else 0
        flags = records.WARMUP if trace.warmup else 0
        fields = records.EVAL.pack(number, link, self._graph(trace, referred), flags)
        self._evaluations.append(self.out.append(b"EVAL", fields, _limited(self._details(trace))))
        for index, tensor in enumerate(progress(trace.graph, "Saving", len(trace))):
            if tensor.owner is tensor and store.has(tensor) and tensor not in referred:
                if store.is_edited(tensor):
                    pieces = self._pieces([(0, store.result(tensor).buffer)])
                    self._add(b"VALU", index, records.VALU.pack(0) + pieces)
                self._add(b"VALU", index, self._value(store, tensor, stored.get(tensor)))
            self._add(b"SEEN", index, _seen(store, tensor, tensor.owner in referred))
            self._add(b"CORN", index, _corners(store, tensor))
        for change in store.stray_writes():
            index = trace.graph.index.of[change.victim]
            about = self._add(b"CHNG", index, as_json(memory.describe_change(change, trace.graph)))
            pieces = self._pieces(list(change.excerpt()))
            self._add(b"CVAL", index, records.VALU.pack(about) + pieces)
        if rerun := store.rerun():
            for role, group, tensor, excerpt in reruns.entries_of(rerun):
                payload = records.FVAL.pack(role, group) + self._pieces(list(excerpt()))
                self._add(b"FVAL", trace.graph.index.of[tensor], payload)
            self._add(b"FUSE", 0, as_json(reruns.describe(rerun, trace.graph)))
        self._add(b"DONE", 0, as_json({"status": 0}))

    def _add(self, kind: bytes, index: int, payload: bytes) -> int:
        if not payload:
            return 0
        return self.out.append(kind, payload, evaluation=self._evaluations[-1], tensor=index)

    def _shared(self, key: Any, kind: bytes, payload: Any) -> int:
        if key not in self._written:
            self._written[key] = self.out.append(kind, payload)
        return self._written[key]

    def _details(self, trace: Trace) -> dict[str, Any]:
        metadata = as_json(encode({str(key): value for key, value in trace.metadata.items()}))
        key = hashlib.sha256(metadata).digest()
        local = trace.store.local_notes if isinstance(trace.store, FileStore) else []
        details: dict[str, Any] = {
            "metadata": self._shared(key, b"META", _limited(metadata)),
            "notes": [note for note in trace.about.notes if note not in local],
        }
        if cut := interruption(trace):
            details["interruption"] = cut._asdict()
        if trace.about.request:
            details["request"] = saved_request(trace.about.request)
        return details

    def _graph(self, trace: Trace, referred: dict[Tensor, Stored]) -> int:
        store, content = trace.store, pure.describe(trace.graph)
        models = list(dict.fromkeys(stored.model for stored in referred.values()))
        content["files"] = [_file(store, model) for model in models]
        memory.add_places(content, trace.graph, store)
        for view, fault in store.illegal_views().items():
            content["tensors"][trace.graph.index.of[view]]["illegal"] = fault
        for tensor, entry in zip(trace.graph, content["tensors"], strict=True):
            if stored := referred.get(tensor):
                entry["stored"] = [models.index(stored.model), stored.offset, stored.crc]
            elif tensor.owner not in referred and not store.has(tensor.owner):
                entry["missing"] = store.why_missing(tensor)
                if store.is_left_out(tensor):
                    entry["left_out"] = True
        payload = _limited(content)
        if (key := hashlib.sha256(payload).digest()) not in self._written:
            try:  # better to refuse now than to replace a file with one that will not open
                pure.PureTable(json.loads(payload))
            except ValueError as error:
                raise Error(f"A .ggtrace cannot hold this graph: {error}.") from None
        return self._shared(key, b"GRPH", payload)

    def _value(self, store: Store, owner: Tensor, stored: Stored | None) -> bytes:
        """The payload of a VALU record, once its DATA is written."""
        size = owner.capacity
        buffer = np.ascontiguousarray(store.buffer(owner)[:size])
        if stored:
            record = self._shared((stored, size), b"DATA", buffer)
            return records.VALU.pack(0) + np.array([(0, size, record, 0)], records.PIECE).tobytes()
        old = None
        if size > _SMALL and owner.over and store.has(owner.over):
            old = store.buffer(owner.over)
        parts = [(start, buffer[start:end]) for start, end in _runs(buffer, old)]
        return records.VALU.pack(0 if old is None else records.PATCH) + self._pieces(parts)

    def _pieces(self, parts: list[tuple[int, Bytes]]) -> bytes:
        """Write parts of a buffer as a DATA record, and give the pieces that point into it."""
        record = self.out.append(b"DATA", *(part for _, part in parts))
        pieces, skip = [], 0
        for start, part in parts:
            pieces.append((start, len(part), record, skip))
            skip += len(part)
        return np.array(pieces, records.PIECE).tobytes()


def _runs(buffer: Bytes, old: Bytes | None) -> list[tuple[int, int]]:
    """The parts worth saving: what a write changed, or what is not zero if most is."""
    size = len(buffer)
    if size > _SMALL:
        pages = sparse.changed_pages(buffer, None if old is None else old[:size])
        if old is not None or (pages.mean() < 0.5 and size <= records.MAX_HOLES):
            return sparse.runs(pages, size)
    return [(0, size)] if size else []


def _file(store: Store, model: Model) -> dict[str, Any]:
    found = store.models.find(model) if isinstance(store, FileStore) else None
    return model._replace(path=str((found or model).path), header=0)._asdict()


def _seen(store: Store, tensor: Tensor, referred: bool) -> bytes:
    seconds = store.seconds(tensor)
    stats = None if referred or store.has(tensor.owner) else store.stats(tensor)
    if seconds is None and stats is None:
        return b""
    time = records.SECONDS.pack(math.nan if seconds is None else seconds)
    return time + (records.STATS.pack(*dataclasses.astuple(stats)) if stats else b"")


def _corners(store: Store, tensor: Tensor) -> bytes:
    if (corners := store.corners(tensor)) is None:
        return b""
    indices = [np.asarray(along).tolist() for along in corners.indices]
    return as_json(encode({**vars(corners), "indices": indices}))


def _limited(content: Any) -> bytes:
    payload = content if isinstance(content, bytes) else as_json(content)
    if len(payload) > records.MAX_JSON - records.EVAL.size:
        raise Error(f"A graph or its metadata may take {records.MAX_JSON:,} bytes in a .ggtrace.")
    return payload
