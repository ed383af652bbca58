"""The statements that make a graph's tensors."""

from collections.abc import Iterator

from ggnb._capture.ggml.program import Made, Program
from ggnb._core import LEAF, Layout, trimmed
from ggnb._diagnose.reduce.cpp import text
from ggnb.ops._constructors import statements, type_constant
from ggnb.ops._views import VIEW

INDENT = "    "


class Building:
    """`old`: for a release before ggml 1.0, where two constructors take other arguments."""

    def __init__(self, program: Program, old: bool) -> None:
        self.program, self.old = program, old
        variables = text.Variables()
        self.names = {made: variables.new(_role(made)) for made in program.tensors}

    def lines(self) -> Iterator[str]:
        for made in self.program.tensors:
            for code in self._statements(made):
                yield from text.statement(code, INDENT)
            if made.op == LEAF or made.computes:
                yield f"{INDENT}ggml_set_name({self.names[made]}, {text.string(made.name)});"
        for leaf, (kind, users) in self.program.repacked.items():
            arguments = [self.names[leaf], self.names[users[0]], text.string(kind)]
            yield f"{INDENT}repack(backend, {', '.join(arguments)});"
        yield ""
        yield f"{INDENT}ggml_cgraph * graph = ggml_new_graph(ctx);"
        for made in self.program.nodes:
            if made.computes:
                yield f"{INDENT}ggml_build_forward_expand(graph, {self.names[made]});"

    def _statements(self, made: Made) -> list[str]:
        name, src = self.names[made], [self.names[s] if s else None for s in made.src]
        start = f"ggml_tensor * {name} = ggml_"
        if made.op == LEAF:
            ne, type = trimmed(made.layout.ne), type_constant(made.layout.type.name)
            return [f"{start}new_tensor_{len(ne)}d(ctx, {type}, {', '.join(map(str, ne))});"]
        if made.op == VIEW.name:
            return _view(name, self.names[made.root], made.layout)
        if made.tensor is None:
            return [f"{start}{made.op.lower()}(ctx, {src[0]});"]
        return statements(made.tensor, name, src, self.old)


def _role(made: Made) -> str:
    return made.name if made.op == LEAF or made.computes else f"{made.name[:16]} {made.op}"


def _view(name: str, root: str, layout: Layout) -> list[str]:
    type, ne, nb, offset = layout
    rank = len(trimmed(ne))
    numbers = ", ".join(map(str, [*ne[:rank], *nb[1:rank], offset]))
    found = [f"ggml_tensor * {name} = ggml_view_{rank}d(ctx, {root}, {numbers});"]
    if nb[0] != type.size:
        found.append(f"{name}->nb[0] = {nb[0]};")
        found += [f"{name}->nb[1] = {nb[1]};"] * (rank == 1)
    return found
