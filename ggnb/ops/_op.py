"""How an op is declared, and how a node of it is made and checked."""

import functools
import inspect
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ggnb._base.calls import explained
from ggnb._base.mistakes import keyword_hint
from ggnb._core import Error, Layout, printable
from ggnb._core.near import OP_NAMES
from ggnb._core.tensor import Origin, Tensor
from ggnb.ops._params import Param
from ggnb.ops._traits import VIEW, WRITE, Trait

OPS: dict[str, "Op"] = {}

# The ops of ggml that ggnb shows and inspects, but never computes.
OPAQUE: dict[str, str] = {
    **dict.fromkeys(
        ("MAP_CUSTOM1", "MAP_CUSTOM2", "MAP_CUSTOM3", "CUSTOM"),
        "it calls a function of the recorded program",
    ),
    "SLEEP": "it only waits",
    "FLASH_ATTN_BACK": "ggml itself cannot make this op",
}
OP_NAMES.update(OPAQUE)

_OWN_FILES = (str(Path(__file__).parent), inspect.getfile(Tensor), inspect.getfile(explained))
_LONGEST_NAME = 63  # as in ggml


class Domain(NamedTuple):
    """The values of one operand for which an op has no finite result."""

    slot: int
    outside: Callable[[Any], Any]
    trouble: str


@dataclass(frozen=True, eq=False)
class Op:
    """Everything that ggnb knows of one ggml op, but for its native kernel.

    Operands are always in the order of ggml's source slots, with None for an empty slot.
    """

    name: str  # as `ggml_op_desc` has it
    # `shape(*sources, **params)` gives the result's Layout, or raises an Error. It is the only
    # gate before the kernels, for recorded nodes too, so it checks all that they rely on. Its
    # positional parameters name the slots; those with a default may be empty.
    shape: Callable[..., Layout]
    # `formula(xp, node, *operands, **params)` gives the result; see `_namespace.py`. Views have
    # none. It is not called for an empty result.
    formula: Callable[..., Any] | None = None
    _: KW_ONLY
    params: Sequence[Param] = ()
    traits: Sequence[Trait] = ()  # VIEW and WRITE follow from `formula` and `writes`
    # `gradient(node, grad)` gives an f32 Tensor, or None for zero, for each of the first few
    # sources. The sources after those cannot be differentiated.
    gradient: Callable[..., Sequence[Tensor | None]] | None = None
    packed: tuple[int, ...] = ()  # the slots whose operands the formula takes undecoded
    partly_read: tuple[int, ...] = ()  # the slots whose operands may hold anything where unused
    domain: Domain | None = None
    writes: int | None = None  # the slot whose tensor is updated and returned
    # `indices(node)` maps each slot that holds indices to the bound that they must stay below.
    indices: Callable[..., Mapping[int, int]] | None = None
    lowest_index: int = 0  # below 0 where a negative index means "skip"
    # `unwritten(node)` gives the flat range of the result that ggml does not write; ggnb zeroes it.
    unwritten: Callable[..., slice] | None = None
    variant: tuple[str, int] | None = None  # ("UNARY" or "GLU", ggml 1.0's number in slot 0)
    ignored: tuple[int, ...] = ()  # slots of `op_params` that do not change the result
    # `upgrade(params, layout, sources)` gives the parameters that an older ggml left implicit.
    upgrade: Callable[..., Mapping[str, Any]] | None = None
    like: "Op | None" = None  # an op whose shape rule is this one's, but for the type
    suffix: str = ""  # a node is named after its first source: "x (suffix)"

    def __post_init__(self) -> None:
        OPS[self.name] = self
        OP_NAMES.add(self.name)
        for trait in self.traits:
            trait.add(self.name)
        if self.formula is None:
            VIEW.add(self.name)
        if self.writes is not None:
            WRITE.add(self.name)

    @functools.cached_property
    def slots(self) -> dict[str, bool]:
        """The name of each source slot, and whether it must be filled."""
        parameters = inspect.signature(self.shape).parameters.values()
        positional = (p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)
        return {p.name: p.default is p.empty for p in positional}

    def __call__(self, *sources: Tensor | None, **given: Any) -> Tensor:
        """Make a node."""
        while sources and sources[-1] is None:
            sources = sources[:-1]
        try:
            self.check_sources(sources)
            params = self.checked(given)
            layout = self.shape(*sources, **params)
            layout.check("the result")
        except Error as error:
            hint = " It would take its operands in the other order." * self._swaps(sources, given)
            raise Error(f"{self.name.lower()}: {error}{hint}") from None
        first = sources[0] if sources else None
        written = next((s for slot, s in enumerate(sources) if slot == self.writes), None)
        name = f"{first.name} ({self.suffix})" if first and first.name and self.suffix else ""
        return Tensor(
            self.name,
            layout,
            sources,
            params=params,
            name=name[:_LONGEST_NAME],
            alias=first.owner if first and self.formula is None else None,
            over=written.owner if written else None,
            origin=caller(),
        )

    def _swaps(self, sources: Sequence[Any], given: Mapping[str, Any]) -> bool:
        try:
            self.check_sources(swapped := [*sources[1::-1], *sources[2:]])
            self.shape(*swapped, **self.checked(given)).check("")
        except Error:
            return False
        return True

    def check_sources(self, sources: Sequence[Any]) -> None:
        """Refuse sources that the shape rule could not be called with."""
        if len(sources) > len(self.slots):
            raise Error(f"it has a source in slot {len(sources) - 1}, which ggnb does not know.")
        for slot, (name, required) in enumerate(self.slots.items()):
            source = sources[slot] if slot < len(sources) else None
            if source is None:
                if required:
                    raise Error(f"its operand {name} (slot {slot}) is missing.")
                continue
            _check_tensor(source)
            if source.layout.type.id < 0 and self.formula:
                raise Error(f"ggnb does not know the element type {printable(source.type)}.")

    def checked(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Every parameter in its canonical form, with defaults filled in."""
        known = {param.name: param for param in self.params}
        for name in given:
            if name not in known:
                hint = keyword_hint(str(name), known) or f" It has {', '.join(known) or 'none'}."
                raise Error(f"there is no parameter {name!r}.{hint}")
        values = ((name, p.checked(given.get(name, p.default))) for name, p in known.items())
        return {name: value for name, value in values if value is not None}


def declare(shape: Callable[..., Layout], **fields: Any) -> Callable[[Callable[..., Any]], Op]:
    """Decorates a formula, which becomes the Op of its name."""
    return lambda formula: Op(formula.__name__, shape, formula, **fields)


def slot_of(op: str, operand: str) -> int | None:
    """The slot in which an op takes the operand of this name, if it has one."""
    slots = list(OPS[op].slots) if op in OPS else []
    return slots.index(operand) if operand in slots else None


@functools.cache
def variants(op: str) -> list[str]:
    """The other ops that take the same operands and parameters, and so can be mistaken for `op`."""
    if op not in OPS:
        return []
    computed = (o for o in OPS.values() if o.formula)
    takes = {o.name: ((o.like or o).shape, [p.name for p in o.params]) for o in computed}
    return [name for name in takes if name != op and takes[name] == takes.get(op)]


def _check_tensor(source: Any) -> None:
    if not isinstance(source, Tensor):
        hint = "Wrap arrays and Values in ops.tensor."
        if isinstance(source, numbers.Number):
            hint = "A parameter follows them, mostly by name; and x * 2 and x + 1 take numbers."
        raise Error(f"operands are tensors, but got {type(source).__name__}. {hint}")


@contextmanager
def building(name: str, *operands: Any) -> Iterator[None]:
    """For a constructor that looks at its operands, or makes several nodes: errors get its name."""
    try:
        for operand in operands:
            _check_tensor(operand)
        yield
    except Error as error:
        raise Error(f"{name}: {str(error).removeprefix(name + ': ')}") from None


def caller() -> Origin:
    """The nearest line on the stack that is outside `ggnb.ops`."""
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back and frame.f_code.co_filename.startswith(_OWN_FILES):
        frame = frame.f_back
    code = frame.f_code
    scopes = [scope for scope in code.co_qualname.split(".") if not scope.startswith("<")]
    return Origin(code.co_filename, frame.f_lineno, scopes[-1] if scopes else "")
