"""A small trace as the text of a C++ program that needs only ggml."""

import re
import shlex
from collections.abc import Iterable, Iterator

from ggnb._analysis.topology import working
from ggnb._backends.plan import Plan
from ggnb._capture.ggml.build import THREADS
from ggnb._capture.ggml.program import Program
from ggnb._core import Error, Finding, Graph, Provenance, Tensor, Trace, printable
from ggnb._core.report import caption_of
from ggnb._diagnose.kinds import AuditKind
from ggnb._diagnose.reduce.cpp import helpers, text
from ggnb._diagnose.reduce.cpp.building import INDENT, Building
from ggnb._diagnose.reduce.cpp.checks import Checks
from ggnb._diagnose.reduce.cpp.data import setting
from ggnb._formats.ggtrace.store import interruption
from ggnb._formats.kinds import signed_program
from ggnb.ops._suite import suite_case

LARGEST = 30_000  # bytes

_MOST_NODES = 150  # more could never fit
_ROUNDS, _ROUND_BYTES = 1000, 2**26  # with several threads; of tensors, in all the rounds
_MOST_THREADS = 512  # GGML_MAX_N_THREADS
_HUNG = 20  # seconds


class TooLarge(Error):
    """The program would be longer than `LARGEST`."""


def check_makeable(graph: Graph, tensors: Iterable[Tensor]) -> None:
    """Ops, parameters and types become code, so they must be ones that ggnb knows."""
    for tensor in (tensor for tensor in tensors if "skipped" not in tensor.flags):
        reason = None if tensor.alias or tensor.is_leaf else tensor.opaque
        if tensor.layout.type.id < 0:
            reason = f"ggnb does not know the element type {printable(tensor.type)}"
        elif tensor.over and tensor.over not in tensor.reads:
            reason = reason or "it writes into a tensor that is none of its sources"
        if reason:
            raise Error(f"save: {graph.index.label(tensor)} cannot be made: {reason}.")


def program_text(trace: Trace, finding: Finding | None, file: str, remark: str = "") -> bytes:
    """`finding` is audit's first on the trace, if there is one."""
    check_makeable(trace.graph, trace.graph)
    writer = _Writer(trace, finding)
    main = "\n".join(writer.main())
    tables = list(writer.checks.tables(writer.results))
    parts = ["\n".join(writer.header(file, remark)) + "\n", helpers.INCLUDES]
    parts += [helpers.ELEMENT, "\n".join(tables)] if tables else []
    parts += ['static char complaint[256] = "ggml failed";\n', *helpers.functions_for(main), main]
    content = signed_program("\n".join(parts).encode(errors="replace"))
    if len(content) >= LARGEST:
        raise TooLarge
    return content


class _Writer:
    def __init__(self, trace: Trace, finding: Finding | None) -> None:
        self.trace, self.finding, graph = trace, finding, trace.graph
        self.nodes, self.known = working(graph), Provenance.of(trace.metadata)
        self.device = self.known.device or self.nodes[0].backend or "CPU"
        self.program = Program(Plan.of(graph, self.nodes, ()))
        if len(self.nodes) > _MOST_NODES:
            raise TooLarge
        self.building = Building(self.program, old=str(self.known.ggml_version).startswith("0."))
        self.names = self.building.names
        self.inputs = list(self._inputs())
        self.results = {made.tensor: self.names[made] for made in self.program.nodes if made.tensor}
        self.checks = Checks.of(trace, self.device, finding)
        end = interruption(trace)
        self.has_hung = end is not None and end.cause.startswith("ggml hung")

    def _inputs(self) -> Iterator[str]:
        for leaf in self.program.leaves:
            if not leaf.tensor or not leaf.layout.size:
                continue
            if not self.trace.store.has(leaf.tensor):
                raise Error(f"{self.trace.graph.index.label(leaf.tensor)} has no values")
            buffer = self.trace.store.buffer(leaf.tensor)[: leaf.layout.end]
            if (lines := setting(self.names[leaf], leaf.layout, buffer, INDENT * 2)) is None:
                raise TooLarge
            yield from lines

    def header(self, file: str, remark: str) -> Iterator[str]:
        yield "//"
        if self.finding:
            caption, known = caption_of(self.finding), self.known
            build = f"ggml {known.ggml_version} ({known.ggml_commit}) on {known.machine}"
            where = f", on {self.device} of {build}" if known.ggml_version else ""
            yield from text.comment(f"{caption.title}: {caption.places[0]}{where}.")
            yield from text.comment(caption.seen)
            yield "//"
        status = "It exits with 1 while the fault stands, with 0 once it is fixed"
        if not self.finding:
            status = "It exits with 0 if the results are right, with 1 if they are wrong"
        yield from text.comment(f"{status}, and with 2 if the device cannot run it. {remark}")
        if self.finding and self.finding.kind == AuditKind.OVERLAP:
            yield from text.comment(
                "It asks for the overlap itself, so only a kernel that can run in place passes."
            )
        if not self.checks.is_portable:
            yield from text.comment(
                "The error is small, so a build that rounds more coarsely by design may fail too."
            )
        yield from ("//", "// With ggml's headers in $INCLUDE and its libraries in $LIB:", "//")
        source = shlex.quote(f"./{file}" if file.startswith("-") else file)
        flags = '-I"$INCLUDE" -L"$LIB" -Wl,-rpath,"$LIB" -lggml -lggml-base -lggml-cpu'
        yield "//   " + text.comment(f"c++ -std=c++17 {source} -o bug {flags}", wrap=False)[0][3:]
        yield "//   ./bug [DEVICE [THREADS]]"
        if cases := list(dict.fromkeys(filter(None, map(suite_case, self.nodes)))):
            yield from (
                "//",
                "// In llama.cpp's test-backend-ops.cpp, with its own values and strides:",
            )
            yield "//"
            yield from (f"//   test_cases.emplace_back(new {case});" for case in cases)
        if self.has_hung:
            yield "\n#include <unistd.h>"

    def main(self) -> Iterator[str]:
        threads = min(max(self.known.threads or THREADS, 1), _MOST_THREADS)
        yield "int main(int argc, char ** argv) {"
        yield f"    const char * device = argc > 1 ? argv[1] : {text.string(self.device)};"
        yield f"    const int threads = argc > 2 ? std::atoi(argv[2]) : {threads};"
        yield "    ggml_backend_t backend = start(device, threads);"
        room = 2 * len(self.program.tensors) + 8
        yield f"    const size_t room = {room} * ggml_tensor_overhead() + ggml_graph_overhead();"
        yield from ("    ggml_context * ctx = ggml_init({room, nullptr, true});", "")
        yield from self.building.lines()
        yield helpers.ALLOCATE
        factor = "float factor" if any(re.search(r"factor\);", n) for n in self.inputs) else "float"
        yield from (f"    auto set_inputs = [&]({factor}) {{", *self.inputs, "    };", "")
        yield from self._rounds(threads)
        yield ""
        yield helpers.END

    def _rounds(self, threads: int) -> Iterator[str]:
        size = sum(made.layout.end for made in self.program.tensors if not made.view_src)
        may_race = self.finding is not None and (threads > 1 or self.device != "CPU")
        rounds = max(min(_ROUNDS, _ROUND_BYTES // max(size, 1)), 2) if may_race else 2
        compute = "ggml_backend_graph_compute(backend, graph)"
        yield "    bool ok = true;"
        yield f"    for (int round = 0; ok && round < {rounds}; round++) {{"
        if self.has_hung:
            yield f"        alarm({_HUNG});  // the kernel may hang"
        yield "        // A run on other values leaves stale scratch memory, as a race needs."
        yield from ("        set_inputs(0.625f);", f"        {compute};", "")
        yield "        set_inputs(1);"
        for name in (self.names[n] for n in self.program.nodes if n.computes and not n.view_src):
            yield f"        set_raw<uint8_t>({name}, {{0xff}});  // NaN, unless it is written"
        # A repacked leaf cannot be read back.
        readable = (leaf for leaf in self.program.unchanging() if leaf not in self.program.repacked)
        watched = [self.names[leaf] for leaf in readable]
        watched = watched if self.checks.watches_inputs else []
        for name in watched:
            yield f"        const auto old_{name} = get_raw<uint8_t>({name});"
        yield f"        ok = {compute} == GGML_STATUS_SUCCESS;"
        yield from (f"        ok = ok && is_unchanged({name}, old_{name});" for name in watched)
        if parts := self.checks.condition(self.results):
            yield from _joined(parts)
        yield "    }"


def _joined(parts: list[str]) -> Iterator[str]:
    """Alternatives, each of which is a conjunction."""
    if len(parts) == 1:
        yield f"        ok = ok && {parts[0].removesuffix(' ||')};"
        return
    either = "\n".join(parts).removesuffix(" ||").split(" ||\n")
    if len(either) > 1:
        either = [f"({each})" if "\n" in each else each for each in either]
    lines = " ||\n".join(either).split("\n")
    yield "        ok = ok && ("
    yield from (f"            {line}" for line in lines)
    yield "        );"
