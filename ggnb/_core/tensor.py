"""The one node type.

A graph is pure, but keeps ggml's memory layouts. Every tensor is a `Layout` over the buffer of its
*owner*, and a buffer never changes:

- A leaf owns its data, and an ordinary node owns a new buffer.
- A view (`alias` is set) owns nothing: it is another layout over its alias's buffer.
- A write (`over` is set: CPY, SET_ROWS, or any op that ggml ran in place) owns the next version
  of a buffer: a copy of `over`'s, in which its own layout holds its result.

Operand `i` is the layout of `src[i]` over the buffer of `reads[i]`. That is `src[i].owner`, unless
a recorded program wrote to that memory between making the source and using it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple

from ggnb._base.errors import Error, printable
from ggnb._base.mistakes import lacks, refusing
from ggnb._core import absent
from ggnb._core.layout import Four, Layout, trimmed
from ggnb._core.types import Bytes

# "weight": read from a model file. "skipped": in the graph, but ggml was told not to compute it.
Flag = Literal["input", "output", "param", "loss", "weight", "skipped"]

LEAF = "NONE"  # ggml's op for a tensor that is given, not computed

# ggnb.ops, a layer above, enters the functions behind `+ - * /` here.
OPERATORS: dict[str, Callable[[Any, Any], "Tensor"]] = {}


class _Line(NamedTuple):
    file: str
    line: int


class Origin(_Line):
    """The code that made a tensor. It unpacks as (file, line), which are "" and 0 if not known."""

    function: str = ""
    # Of a recorded tensor: the functions that were running, innermost first; "" for a nameless one.
    # `function` is the first that is no mere wrapper.
    callers: tuple[str, ...] = ()

    def __new__(
        cls, file: str, line: int, function: str = "", callers: tuple[str, ...] = ()
    ) -> "Origin":
        origin = super().__new__(cls, file, line)
        origin.function, origin.callers = function, callers
        return origin

    def __eq__(self, other: object) -> bool:
        """A plain (file, line) equals it whatever its function."""
        if isinstance(other, Origin) and self.function != other.function:
            return False
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = _Line.__hash__

    def __repr__(self) -> str:
        return f"Origin(file={self.file!r}, line={self.line}, function={self.function!r})"

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.file else ""
        return ", ".join(filter(None, (self.function, place)))


def _operator(symbol: str, reflected: bool = False) -> Callable[["Tensor", Any], "Tensor"]:
    def apply(self: "Tensor", other: Any) -> "Tensor":
        return OPERATORS[symbol](other, self) if reflected else OPERATORS[symbol](self, other)

    return apply


@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class Tensor:
    """A leaf or node of a graph: what to compute, not its values. `ggnb.ops` makes them."""

    op: str  # as `ggml_op_desc` has it ("MUL_MAT", "SILU", "SWIGLU"), or LEAF
    layout: Layout = field(default_factory=refusing(absent.NO_CONSTRUCTOR))
    src: tuple["Tensor | None", ...] = ()  # by ggml's slot numbers
    _: KW_ONLY
    params: Mapping[str, Any] = field(default_factory=dict)
    name: str = ""
    flags: frozenset[Flag] = frozenset()
    reads: tuple["Tensor | None", ...] = ()
    alias: "Tensor | None" = None
    over: "Tensor | None" = None
    data: Callable[[], Bytes] | None = None  # gives a leaf's buffer
    opaque: str | None = None  # why ggnb cannot compute this node
    origin: Origin | None = None
    backend: str | None = None  # the ggml backend that ran a recorded node
    capacity: int = field(init=False)  # the size of the owner's buffer in bytes
    is_leaf: bool = field(init=False)

    def __post_init__(self) -> None:
        self.is_leaf = self.op == LEAF
        if not self.reads:
            self.reads = tuple(source.owner if source else None for source in self.src)
        shared = self.alias or self.over
        self.capacity = shared.capacity if shared else self.layout.end

    @property
    def type(self) -> str:
        return self.layout.type.name

    @property
    def ne(self) -> Four:
        """The length of each axis, fastest first."""
        return self.layout.ne

    @property
    def nb(self) -> Four:
        """The stride of each axis in bytes."""
        return self.layout.nb

    @property
    def shape(self) -> tuple[int, ...]:
        """NumPy's shape: `ne` reversed, without leading ones."""
        return self.layout.shape

    @property
    def owner(self) -> "Tensor":
        return self.alias or self

    def named(self, name: str) -> "Tensor":
        """Set the name, as `ggml_set_name` does, and return this tensor."""
        if not isinstance(name, str):
            raise Error(f"named: a name is a string, but got {name!r}.")
        self.name = name
        return self

    def __repr__(self) -> str:
        name = f"{printable(self.name)} = " if self.name else ""
        return f"<Tensor {name}{printable(self.op)} {printable(self.type)} ne={trimmed(self.ne)}>"

    __array_ufunc__ = None  # makes `array + tensor` come here, not loop over the array
    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)

    def __neg__(self) -> "Tensor":
        return OPERATORS["*"](self, -1.0)

    __matmul__ = __rmatmul__ = refusing(f"Tensors have no @. {absent.MUL_MAT}")
    __pow__ = refusing("Tensors have no **. ops.sqr squares, and ops.sqrt takes the root.")
    __getitem__ = refusing(absent.NO_INDEXING)


lacks(Tensor, absent.OF_TENSOR)


Sources = Sequence[Tensor | None]  # by slot


def dependencies(tensor: Tensor) -> Iterator[Tensor]:
    """Everything that must exist before `tensor`: its sources, then the buffers it uses."""
    return filter(None, (*tensor.src, *tensor.reads, tensor.alias, tensor.over))


def buffers_used(node: Tensor) -> Iterator[Tensor]:
    """The owners of the buffers that computing `node` reads."""
    return filter(None, (*node.reads, node.over))
