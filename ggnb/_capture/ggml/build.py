"""A build of ggml, kept loaded in a child process."""

import contextlib
import functools
import math
import os
import platform
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from ggnb._backends.plan import Plan
from ggnb._capture.ggml.libraries import find_libraries
from ggnb._capture.ggml.process import Crash, Process
from ggnb._capture.ggml.program import Made, Program
from ggnb._core import Bytes, Error, Graph, Provenance, Tensor, Trace, as_bytes, printable
from ggnb._formats.ggtrace import sparse
from ggnb.ops._releases import needs

THREADS = 4  # several, so that races show; the same on every machine, so that results are too
# A child counts as hung after so many seconds without a finished node, and then some for the work.
PATIENCE = 20.0
_COMPILING = 120.0  # more seconds on a device, which may compile its kernels at first use
_SLOWEST = 2e8  # multiplications a second, of a debug build on a busy machine
_RERUNS = 4  # as which the recorder's search for fused groups counts, in which nothing is saved

Buffers = Callable[[Tensor], Bytes]


class Unsupported(Error):
    """The build or its device cannot compute a node."""


class Build:
    """A context manager. After a Crash, the next use starts a new child.

    library: a build's bin or lib folder, or the folder above those.
    device: a name as ggml gives it, and as a recorded node's `backend` has it; the CPU by default.
    env: variables to add to the child's environment, which is otherwise this process's.
    recorded: run the child under the recorder, as `record` needs.
    """

    def __init__(
        self,
        library: str | os.PathLike[str],
        device: str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: Any = None,
        *,
        threads: int | None = None,
        recorded: bool = False,
    ) -> None:
        if device is not None and not (isinstance(device, str) and device.isprintable()):
            raise Error(f"device is a name such as 'CPU' or 'Vulkan0', but got {device!r}.")
        self.threads, self.patience = threads or THREADS, PATIENCE
        self._start = "start", find_libraries(library, cwd), device
        self._new = functools.partial(Process, str(library), env or {}, cwd, recorded)
        self._process: Process | None = None
        self._models: set[str] = set()  # those that the child has opened
        self.device = self.version = self.commit = ""

    def __enter__(self) -> Self:
        self._child()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the child. The next use starts one that remembers nothing."""
        if self._process:
            self._process.close()
            self._process = None

    @property
    def title(self) -> str:
        return printable(f"{self.device} of ggml {self.version}".strip())

    @property
    def provenance(self) -> Provenance:
        return Provenance(
            machine=platform.machine(),
            ggml_version=self.version,
            ggml_commit=self.commit,
            device=self.device,
            threads=self.threads,
        )

    def repeat(self, graph: Graph, times: int = 1, *, fill: int = 0) -> list[list[Bytes]]:
        """For each of several undisturbed runs, the buffers of the graph's outputs.

        A run on other values comes before each, so that ggml's scratch memory is stale. The nodes'
        own memory starts as the byte `fill`. Raises Unsupported, or a Crash.
        """
        return list(self.runs(graph, [output.owner for output in graph.outputs], times, fill=fill))

    def runs(
        self, graph: Graph, wanted: Sequence[Tensor], times: int, *, fill: int = 0
    ) -> Iterator[list[Bytes]]:
        """As `repeat`, one run at a time, for any owners that nothing is meant to overwrite."""
        program = Program(Plan.of(graph, {t.owner for t in graph.outputs}, ()))
        for node, reason in self.refusals(program).items():
            raise Unsupported(f"{graph.index.label(node)} cannot run: {reason}.")
        given = {owner: graph.store.buffer(owner) for owner in program.plan.given}
        others = {owner: other_values(owner, buffer) for owner, buffer in given.items()}
        self._ask("build", program.specs(), self.threads, False)
        for _ in range(times):
            for buffers in (others, given):
                self._compute(program, program.leaves, buffers.__getitem__, fill)
            numbers = (program.number[program.memory[owner]] for owner in wanted)
            yield [self._get(n, owner.capacity) for n, owner in zip(numbers, wanted, strict=True)]

    def run(self, program: Program, buffers: Buffers, *, reuse: bool, fill: int = 0) -> None:
        """Compute a program once. With `reuse`, its weights stay in the child for the next."""
        keys = {}
        for made in program.unchanging() if reuse else ():
            if (leaf := made.tensor) and "weight" in leaf.flags:
                form = leaf.type, made.layout.ne, made in program.repacked
                keys[made] = made.name, form, zlib.crc32(buffers(leaf).data)
        waiting = self._ask("build", program.specs(keys), self.threads, reuse)
        self._compute(program, [program.tensors[number] for number in waiting], buffers, fill)

    def record(
        self, program: Program, buffers: Buffers, *, reuse: bool, fill: int = 0
    ) -> tuple[Trace, Crash | None]:
        """`run`, with what the recorder saw of it. A Crash before the first node is raised."""
        recording = self._child().recording
        assert recording is not None
        recording.refresh()  # `run` adds to it too
        before, crash = len(recording), None
        try:
            self.run(program, buffers, reuse=reuse, fill=fill)
        except Crash as error:
            crash = error
        recording.refresh()
        if stopped := recording.about.ending.stopped:
            raise Error(f"The run on {self.title} could not be recorded: {stopped}.")
        if len(recording) == before:
            raise crash or Error(f"The recorder did not see the run on {self.title}.")
        return recording[before], crash

    def open_models(self, paths: Sequence[str]) -> None:
        """Weights from these GGUF files need not be copied into the recording."""
        for path in paths:
            if path not in self._models:
                self._ask("open_model", path)
                self._models.add(path)

    def refusals(self, program: Program) -> dict[Tensor, str]:
        """Why each step that cannot run here cannot."""
        steps, found = program.plan.steps, {}
        for made, lack in zip(program.tensors, self._ask("refusals", program.specs()), strict=True):
            if lack and made.computes and made.tensor:
                found[made.tensor] = self._reason(made, lack)
        source = Provenance.of(program.plan.graph.metadata)
        if (source.ggml_version, source.ggml_commit) != (self.version, self.commit):
            asked = [(node, need) for node in steps if node not in found for need in needs(node)]
            has = self._ask("has", [need.function for _, need in asked]) if asked else []
            for (node, need), is_there in zip(asked, has, strict=True):
                if is_there != need.present:
                    found[node] = f"this ggml has no {need.what}"
        return found

    def _reason(self, made: Made, lack: str) -> str:
        types = ", ".join(dict.fromkeys(t.layout.type.name for t in (*made.src, made) if t))
        if lack == "support":
            return f"{self.device} does not support this {made.op} of {types}"
        return f"this ggml has no {made.op}" if lack == "op" else f"this ggml lacks one of {types}"

    def _compute(
        self, program: Program, leaves: Sequence[Made], buffers: Buffers, fill: int
    ) -> None:
        self._ask("clear", fill)
        for leaf in leaves:
            assert leaf.tensor is not None
            buffer = buffers(leaf.tensor)[: leaf.tensor.capacity]
            parts = [(0, len(buffer))] if len(buffer) else []
            is_weight = "weight" in leaf.tensor.flags or leaf in program.repacked
            if len(buffer) >= sparse.LARGE and not is_weight:  # a cache is mostly zeros
                parts = sparse.runs(sparse.changed_pages(buffer, None), len(buffer))
            for start, end in parts:
                self._ask("set", program.number[leaf], start, raw=buffer[start:end])
        patience = self.patience + _RERUNS * sum(map(_work, program.nodes)) / _SLOWEST
        self._child().forget_output()
        if status := self._ask("compute", patience=patience + _COMPILING * (self.device != "CPU")):
            self.close()
            raise Crash(f"failed with status {status}")

    def _get(self, number: int, size: int) -> Bytes:
        return self._ask("get", number, size) if size else np.empty(0, np.uint8)

    def _ask(self, *request: Any, **options: Any) -> Any:
        child = self._child()
        try:
            return child.ask(*request, **options)
        except BaseException:  # also after Ctrl-C, when its answer is still to come
            self.close()
            raise

    def _child(self) -> Process:
        if self._process is None:
            try:
                with contextlib.ExitStack() as failing:
                    process = self._new()
                    failing.callback(process.close)
                    self.device, self.version, self.commit = process.ask(*self._start)
                    failing.pop_all()
            except Crash as crash:
                raise Error(f"The build could not be started: {crash}.") from None
            self._process, self._models = process, set()
        return self._process


def _work(made: Made) -> float:
    """At least about as many multiplications as it takes: exactly, for a matrix product."""
    if not made.computes:
        return 0
    sizes = sorted(tensor.layout.size for tensor in (made, *made.src) if tensor)
    return max(sizes[-1], math.sqrt(math.prod(sizes[-3:]))) if len(sizes) > 2 else sizes[-1]


def other_values(owner: Tensor, buffer: Bytes) -> Bytes:
    """As harmless as the real ones: indices stay, and so do signs, zeros and infinities."""
    type = owner.layout.type
    if type.integer or type.id < 0 or len(buffer) % type.size:
        return buffer
    if type.quantised:
        return np.roll(buffer, type.size)
    with np.errstate(all="ignore"):
        return as_bytes((buffer.view(type.dtype) * 0.625).astype(type.dtype))
