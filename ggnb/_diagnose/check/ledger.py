"""What `check` has learnt so far, over all evaluations."""

import functools
from typing import Any

from ggnb._core.errors import Error
from ggnb._core.report import Finding, Site, Unchecked
from ggnb._core.tensor import Tensor
from ggnb._core.trace import Trace
from ggnb._core.types import Array
from ggnb._core.words import counted
from ggnb._diagnose.check.causes import Cause
from ggnb._diagnose.check.evidence import Seen
from ggnb._diagnose.check.headroom import Headroom
from ggnb._diagnose.isolate import isolate


class Ledger:
    def __init__(self) -> None:
        self.checked = 0
        self.trivial = 0  # views, which are as good as what they show
        self.unchecked: list[Unchecked] = []
        self.unsure = False  # some tensors are known only by their corners
        self.headroom = Headroom()
        self.weights: dict[Any, Seen | None] = {}
        self.spoilt: dict[str, Cause] = {}  # by the name of a leaf that outlives its evaluation
        self.latest: Cause | None = None  # the last to spoil a node
        # The last to reach an output, which the program may feed to a later evaluation.
        self.escaping: Cause | None = None
        self.escaped: Cause | None = None
        self._causes: dict[tuple[Any, ...], Cause] = {}
        self._order: dict[Cause, None] = {}  # those that a node has met, as the run met them

    def add(self, cause: Cause) -> Cause:
        """Enter a cause, or give the one already entered that it repeats."""
        root = cause.tensor if cause.root is None else cause.root
        if isinstance(root, Tensor):
            graph = cause.trace.graph
            index = graph.index.of[root]
            root = (graph.index.names[index], root.op, None if root.is_leaf else index)
        trouble = cause.tensor.op if cause.kind == "undefined result" else cause.kind
        known = self._causes.setdefault((trouble, cause.latent, root), cause)
        known.echoes += known.trace is cause.trace and known.tensor is not cause.tensor
        if "weight" not in known.tensor.flags:
            self.reach(known)
        return known

    def skip(self, trace: Trace, tensor: Tensor, reason: str) -> None:
        self.unchecked.append(Unchecked(trace[tensor].name, tensor.op, reason))

    def reach(self, cause: Cause) -> None:
        self._order.setdefault(cause)

    def findings(self) -> list[Finding]:
        """What broke the run, in its order; then bad weights that it did not use; then risks."""
        every = dict.fromkeys([*self._order, *self._causes.values()])
        return [_finding(cause) for cause in sorted(every, key=lambda cause: cause.latent)]


def _finding(cause: Cause) -> Finding:
    trace, tensor = cause.trace, cause.tensor
    label, index = trace.graph.index.label, trace.graph.index.of[tensor]
    kind, fix, story = cause.kind, cause.fix, [cause.text]
    if cause.echoes:
        story.append(f"The same befalls {counted(cause.echoes, 'other tensor')}.")
    if cause.masker:
        kind, fix = "NaN under the mask", "Clear the cache before it is used."
        story.append(
            f"No token attends to those cells in {label(cause.masker)}, but a mask removes a NaN "
            "only where the kernel skips them, as the CPU's flash attention does."
        )
    elif cause.reader and tensor.is_leaf:
        story.append(f"{label(cause.reader)} is the first to read it.")
    if cause.reached:
        output = ", the output included" * cause.escapes
        story.append(f"It spreads to {counted(cause.reached, 'node')}{output}.")
    if cause.swallower and not cause.escapes and not cause.masker:
        story.append(f"{label(cause.swallower)} swallows it, so later values look sound.")
    exact = functools.partial(_exact, trace, tensor) if _has_exact_result(cause) else None
    name, message = trace.graph.index.names[index], " ".join(story)
    return Finding(
        name, index, trace.evaluation, tensor.op, kind, message, fix, about=Site(trace, exact)
    )


def _has_exact_result(cause: Cause) -> bool:
    if cause.tensor.is_leaf or cause.kind not in ("f16 overflow", "q8_1 overflow", "overflow"):
        return False
    try:
        isolate(cause.trace, cause.tensor)
    except Error:
        return False
    return True


def _exact(trace: Trace, node: Tensor) -> Array:
    return isolate(trace, node).compute(rounding="none").numpy().reshape(node.shape)
