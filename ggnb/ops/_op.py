"""How an op is declared, and how a node of it is made and checked."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from ggnb._core.errors import Error
from ggnb._core.layout import Layout
from ggnb._core.tensor import Origin, Tensor
from ggnb.ops._params import Param

OPS: dict[str, "Op"] = {}

_PACKAGE = str(Path(__file__).parent)


@dataclass(frozen=True, eq=False)
class Op:
    """Everything that ggnb knows of one ggml op, but for its native kernel.

    Operands are always in the order of ggml's source slots, with None for an empty slot.
    """

    name: str  # as `ggml_op_desc` has it
    # `shape(*sources, **params)` gives the result's Layout, or raises an Error. It is the only
    # gate before the kernels, for recorded nodes too, so it checks all that they rely on.
    shape: Callable[..., Layout]
    # `formula(xp, node, *operands, **params)` gives the result; see `_namespace.py`. Views have
    # none. It is not called for an empty result.
    formula: Callable[..., Any] | None
    _: KW_ONLY
    params: Sequence[Param] = ()
    # `gradient(node, grad)` gives one Tensor or None for each source.
    gradient: Callable[[Tensor, Tensor], Sequence[Tensor | None]] | None = None
    packed: tuple[int, ...] = ()  # the slots whose operands the formula takes undecoded
    writes: int | None = None  # the slot whose tensor is updated and returned
    # `indices(node)` maps each slot that holds indices to the bound that they must stay below.
    indices: Callable[[Tensor], Mapping[int, int]] | None = None

    def __post_init__(self) -> None:
        OPS[self.name] = self

    def __call__(self, *sources: Tensor | None, **given: Any) -> Tensor:
        """Make a node."""
        try:
            for source in sources:
                if source is not None and not isinstance(source, Tensor):
                    raise Error(
                        f"operands are tensors, but got {type(source).__name__}. "
                        "Wrap arrays and Values in ops.tensor."
                    )
            params = self.checked(given)
            layout = self.shape(*sources, **params)
            layout.check("the result")
        except Error as error:
            raise Error(f"{self.name.lower()}: {error}") from None
        while sources and sources[-1] is None:
            sources = sources[:-1]
        viewed = sources[0] if self.formula is None else None
        written = sources[self.writes] if self.writes in range(len(sources)) else None
        return Tensor(
            self.name,
            layout,
            sources,
            params=params,
            alias=viewed and viewed.owner,
            over=written and written.owner,
            origin=caller(),
        )

    def checked(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Every parameter in its canonical form, with defaults filled in."""
        known = {param.name: param for param in self.params}
        for name in given.keys() - known.keys():
            raise Error(f"there is no parameter {name!r}; it has {', '.join(known) or 'none'}.")
        return {name: p.checked(given.get(name, p.default)) for name, p in known.items()}


def caller() -> Origin:
    """The nearest line on the stack that is outside `ggnb.ops`."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return Origin(frame.f_code.co_filename, frame.f_lineno)
