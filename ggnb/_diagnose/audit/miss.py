"""A node whose result no legitimate arithmetic gives."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

from ggnb._core import Strided, Tensor, Trace
from ggnb._diagnose.audit.arithmetic import Arithmetic
from ggnb._diagnose.audit.causes.leftovers import leftovers
from ggnb._diagnose.audit.causes.suspect import Suspect
from ggnb._diagnose.audit.judge import Fit, Worst
from ggnb._diagnose.audit.measured import measured
from ggnb._diagnose.audit.pattern import Pattern, pattern_of
from ggnb._diagnose.isolate import Isolated
from ggnb._diagnose.pieces import attended, pieces

_SMALL = 2**20  # elements of a cache, all of whose cells are kept
SEARCHED = 2**18  # elements in the largest array of the sample in which a cause is sought
RECOGNISED = 2**16  # and of the one in which a known cause is looked for


@dataclass(eq=False)
class Miss:
    trace: Trace
    tensor: Tensor
    node: Isolated
    result: Strided
    nearest: Fit
    arithmetics: Sequence[Arithmetic]
    backend: str  # who recomputes
    _suspects: dict[int, Suspect] = field(default_factory=dict)

    @property
    def worst(self) -> Worst:
        assert self.nearest.worst is not None
        return self.nearest.worst

    @property
    def is_edited(self) -> bool:
        return self.trace.store.is_edited(self.tensor)

    @functools.cached_property
    def pattern(self) -> Pattern:
        parts, arithmetic = pieces(attended(self.node), self.result), self.nearest.arithmetic
        masks = ((part, measured(part, arithmetic, self.backend).wrong) for part in parts)
        return pattern_of(self.node.op, self.result.layout, masks)

    def suspect(self, budget: int = SEARCHED) -> Suspect:
        if budget not in self._suspects:
            label = self.trace.graph.index.label
            names = [label(source) if source else "" for source in self.tensor.src]
            arithmetics = list(dict.fromkeys([self.nearest.arithmetic, *self.arithmetics]))
            is_small = all(x.layout.size <= _SMALL for x in self.node.operands if x)
            node = self.node if is_small else attended(self.node)
            given = node, self.result, names, arithmetics, self.backend, self.worst.at
            before = functools.partial(leftovers, self.trace, self.tensor, self.worst.at)
            self._suspects[budget] = Suspect(*given, budget, functools.cache(before))
        return self._suspects[budget]

    def release(self) -> None:
        self._suspects.clear()
