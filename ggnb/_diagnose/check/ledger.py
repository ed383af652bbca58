"""What `check` has learnt so far, over all evaluations."""

import contextlib
import functools
import itertools
import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from ggnb._analysis.identity import keys
from ggnb._analysis.topology import working
from ggnb._core import Array, Error, Finding, Gap, Tensor, Trace, Value, counted
from ggnb._diagnose.check.evidence import Seen
from ggnb._diagnose.check.headroom import Headroom
from ggnb._diagnose.findings import Fault, Ledger, Rank, under_half
from ggnb._diagnose.isolate import isolate
from ggnb._diagnose.kinds import CheckKind

_OVERFLOWS = (CheckKind.F16_OVERFLOW, CheckKind.Q8_1_OVERFLOW, CheckKind.OVERFLOW)


@dataclass(eq=False, kw_only=True)
class Cause(Fault):
    """A fault, and where its values went."""

    root: Hashable = None  # causes of one kind with the same root are one finding
    latent: bool = False  # this run got away with it
    rank: Rank = ()  # `CheckLedger` gives it
    reached: int = 0  # nodes that inherited it, in the first evaluation in which any did
    reached_in: Trace | None = None  # that evaluation
    reader: Tensor | None = None  # the first node to read it
    finite_at: Tensor | None = None  # the first to turn it into finite numbers
    masked_in: Tensor | None = None  # the attention whose mask covers it all
    escapes_in: Trace | None = None  # the first evaluation in which it got to an output

    @property
    def tensor(self) -> Tensor:
        return self.culprits[0]

    @functools.cached_property  # the kind may yet become more exact
    def likeness(self) -> Hashable:
        root = self.root or self.tensor
        if isinstance(root, Tensor):
            key = keys(self.trace.graph)[root]
            root = key._replace(occurrence=0) if root.is_leaf else key  # a leaf may have copies
        trouble = self.tensor.op if self.kind is CheckKind.UNDEFINED_RESULT else self.kind
        return trouble, self.latent, root

    def spread(self, trace: Trace, is_output: bool) -> None:
        """Count a node that inherits it."""
        if self.reached_in is None:
            self.reached_in = trace
        self.reached += trace is self.reached_in
        if is_output and self.escapes_in is None:
            self.escapes_in = trace

    def message(self) -> str:
        label, story = self.trace.graph.index.label, [super().message()]
        if self.masked_in:
            story.append(
                f"No token attends to those cells in {label(self.masked_in)}, but a mask removes a "
                "NaN only where the kernel skips them, as the CPU's flash attention does."
            )
        elif self.reader and self.tensor.is_leaf:
            story.append(f"{label(self.reader)} is the first to read it.")
        if self.reached:
            output = "" if self.escapes_in is None else ", and later to the output"
            if self.escapes_in is self.reached_in:
                output = ", the output included"
            story.append(f"It spreads to {counted(self.reached, 'node')}{output}.")
        if self.finite_at and self.escapes_in is None and not self.masked_in:
            story.append(f"{label(self.finite_at)} swallows it, so later values look sound.")
        return " ".join(story)

    def finding(self) -> Finding:
        if self.kind in _OVERFLOWS:
            with contextlib.suppress(Error):  # its inputs may not be known
                isolate(self.trace, self.tensor)
                self.expected = self._exact
        return super().finding()

    def _exact(self) -> Array:
        result = isolate(self.trace, self.tensor).compute(rounding="none")
        return result.numpy().reshape(self.tensor.shape)


class CheckLedger(Ledger):
    """Ranks what broke the run, in its order; then bad weights that it did not use; then risks."""

    def __init__(self, title: str, focus: Value | None = None) -> None:
        super().__init__(title)
        self.headroom = Headroom()
        self.weights: dict[Any, Seen | None] = {}
        self.bad_leaves: dict[str, Cause] = {}  # by name, for those that outlive their evaluation
        self.latest: Cause | None = None  # the last to reach a node
        # The last to reach an output, which the program may feed to a later evaluation.
        self.escaping: Cause | None = None
        self.escaped: Cause | None = None
        self.focus = focus.tensor.owner if focus else None  # the one tensor that was asked about
        self._clock = itertools.count()
        # A run's weights are counted apart, so that they cannot make up for its nodes.
        self._weights_checked = 0
        self._weights_missed: Counter[str] = Counter()

    def _is_apart(self, trace: Trace, tensor: Tensor) -> bool:
        return tensor.is_leaf and tensor is not self.focus and bool(working(trace.graph))

    def count(self, trace: Trace, tensor: Tensor) -> None:
        """Enter a tensor as checked."""
        if self._is_apart(trace, tensor):
            self._weights_checked += 1
        else:
            self.checked += 1

    def miss(self, trace: Trace, tensor: Tensor, reason: str) -> None:
        if self._is_apart(trace, tensor):
            self._weights_missed[reason] += 1
        else:
            super().miss(trace, tensor, reason)

    def total(self) -> int:
        return super().total() + self._weights_checked

    def shortfall(self) -> Gap | None:
        if self._weights_checked and not self.checked:
            return Gap("a run was asked about, but only its weights could be checked", self.remedy)
        remedy = "Name the model that was recorded with --weights, or check that file by itself."
        weights = under_half(self._weights_checked, self._weights_missed, "weight", remedy)
        return super().shortfall() or weights

    def enter(self, cause: Cause) -> Cause:
        """Gives the cause itself, or the earlier one that it repeats."""
        known = self.add(cause.likeness, cause)
        known.rank = known.rank or (known.latent, math.inf)
        if "weight" not in known.tensor.flags:
            self.reach(known)
        return known

    def reach(self, cause: Cause) -> None:
        """A node has met it."""
        cause.rank = min(cause.rank, (cause.latent, next(self._clock)))
