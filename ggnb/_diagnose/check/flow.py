"""Follows NaN and Inf through one evaluation, to tell where they are born from where they go.

A -Inf is different: it is how masks are written. It becomes a fault only when it meets an op that
has no use for it, or when it was made by overflow and no attention ever takes it as a mask.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from ggnb._analysis.masks import mask_slot
from ggnb._core.tensor import LEAF, Tensor
from ggnb._core.trace import Trace
from ggnb._diagnose.check import causes, masks
from ggnb._diagnose.check.causes import Cause
from ggnb._diagnose.check.evidence import Evidence, Seen
from ggnb._diagnose.check.headroom import F16_MAX, SCALES, hidden_halves
from ggnb._diagnose.check.ledger import Ledger
from ggnb._diagnose.isolate import on_gpu
from ggnb.ops import _traits as traits
from ggnb.ops._op import OPS, slot_of

_VIEWS = frozenset(("PERMUTE", "RESHAPE", "TRANSPOSE", "VIEW"))  # in a log, these own their values
_MASK_ARITHMETIC = traits.BINARY | {"ACC", "LOG", "SCALE"}
_MASK_MAKERS = frozenset(("DIAG_MASK_INF", "FILL", "TOP_K_MASK"))
_MASK_USERS = traits.SELECTION | {*traits.ATTENTION, "EXP", "SIGMOID", "LIGHTNING_INDEXER"}
_NO_USE_FOR_MASKS = traits.PRODUCT | traits.NORM | traits.ROTATION | traits.CONVOLUTION
# Operands of which an op reads only a part, so that the rest may be uninitialised.
_PARTLY_READ = frozenset(
    (
        *((op, 0) for op in ("FILL", "GET_ROWS", "MUL_MAT_ID", "SET", "SOLVE_TRI", "SSM_SCAN")),
        *(("TRI", 0), ("TOP_K_MASK", 0), ("DIAG_MASK_INF", 0), ("DIAG_MASK_ZERO", 0)),
        *(("ADD_ID", 1), *((op, slot_of(op, "mask")) for op in traits.ATTENTION)),
    )
)


@dataclass(eq=False)
class _Mask:
    """Where some -Inf came from."""

    blame: Callable[[], Cause]
    suspect: bool = False  # it is a fault unless it comes to serve as a mask


class Flow:
    def __init__(self, trace: Trace, ledger: Ledger) -> None:
        self.trace, self.ledger = trace, ledger
        self.evidence = Evidence(trace, ledger.weights)
        self.faults: dict[Tensor, Cause] = {}  # by the owner that holds the spoilt values
        self.masks: dict[Tensor, tuple[_Mask, ...]] = {}
        self.suspects: list[_Mask] = []
        self.roots: dict[Tensor, Tensor] = {}  # the first version of each written buffer
        self.sighted: set[tuple[object, ...]] = set()  # masks that were searched for blind rows
        self.outputs = {output.owner for output in trace.graph.outputs}

    def leaf(self, leaf: Tensor) -> None:
        """Check a leaf in full, whether or not it is read."""
        fresh = (leaf.name, leaf.layout) not in self.ledger.weights
        seen = self.evidence.result(leaf)
        if fresh:
            self._count(leaf, seen, "weight" if "weight" in leaf.flags else "value")
        if seen is None or not seen.dirty:
            return
        blame = functools.cache(
            lambda: causes.held(
                self.evidence, leaf, self.evidence.in_full(leaf) or seen, leaf.layout
            )
        )
        if seen.bad:
            known = self.ledger.spoilt.get(leaf.name)
            self.faults[leaf] = self.ledger.spoilt[leaf.name] = known or self.ledger.add(blame())
        else:
            self._mask(leaf, _Mask(blame, suspect="weight" in leaf.flags))

    def node(self, node: Tensor) -> None:
        if node.alias:
            self.ledger.trivial += self._is_known(node)
            return
        if node.over:
            self.roots[node] = self.roots.get(node.over, node.over)
            if node.over in self.faults:
                self.faults[node] = self.faults[node.over]
            self.masks[node] = self.masks.get(node.over, ())
            for mask in () if node.over.over else self.masks[node]:
                mask.suspect = False  # a background of -Inf, into which the visible cells go
        result = self.evidence.result(node)
        self._count(node, result, "result")
        if not node.layout.size:
            return
        operands = {slot: self.evidence.operand(node, slot) for slot in causes.read_slots(node)}
        inherited, carried = self._inheritance(node, result, operands)
        own = self._stray_index(node, operands)
        if node.op in traits.ATTENTION and not inherited:
            own = own or self._blind_row(node, result, operands)
        cause = inherited or own
        if cause is None and result and result.dirty:
            cause = self._birth(node, result, operands, carried)
        self._hidden_limits(node, healthy=cause is None, operands=operands)
        if cause and (result is None or result.dirty):
            self._spoil(node, cause, inherited=cause.tensor is not node and result is not None)
        elif inherited and inherited.trace is self.trace:
            inherited.swallower = inherited.swallower or node

    def finish(self) -> None:
        for mask in self.suspects:
            if mask.suspect:
                self.ledger.add(mask.blame())

    def _is_known(self, view: Tensor) -> bool:
        store = self.trace.store
        return store.has(view.owner) or self.evidence.result(view.owner) is not None

    def _count(self, tensor: Tensor, seen: Seen | None, what: str) -> None:
        if seen is None:
            reason = f"it has no values: {self.trace.store.why_missing(tensor)}"
            if tensor.layout.type.id < 0 and self.trace.store.has(tensor.owner):
                reason = f"ggnb cannot decode the element type {tensor.type}"
            self.ledger.skip(self.trace, tensor, reason)
            return
        self.ledger.checked += 1
        self.ledger.unsure |= not seen.sure
        like_a_mask = seen.neg_inf or (seen.high <= 0 and seen.low <= -1e4)
        if not (tensor.layout.type.integer or like_a_mask):
            self.ledger.headroom.add(self.trace, tensor, what, seen.peak)

    def _inheritance(
        self, node: Tensor, result: Seen | None, operands: dict[int, Seen | None]
    ) -> tuple[Cause | None, tuple[_Mask, ...]]:
        """The fault that reaches `node`, and the masks that do."""
        found: list[Cause] = []
        carried: list[_Mask] = []
        spoilt = result is not None and result.bad > 0
        for slot, seen in operands.items():
            owner = node.reads[slot]
            if seen is None or not seen.dirty or owner is None:
                continue
            unread = not spoilt and ((node.op, slot) in _PARTLY_READ or bool(node.opaque))
            cause = self.faults.get(owner)
            if cause is None and not unread and (seen.bad or self._was_spoilt(owner)):
                cause = self._origin(node, slot)
            if cause and not (unread and result is not None and not result.dirty):
                found.append(cause)
                self._read(cause, node, slot)
            elif seen.neg_inf and cause is None:
                sources = self.masks.get(owner) or self._mask_at_origin(node, slot)
                if _refuses_masks(node, slot):
                    found.append(self._unmask(sources[0], node, slot))
                carried += sources
        only_suspect = carried and not found and None not in operands.values()
        if spoilt and only_suspect and node.op not in _MASK_ARITHMETIC | {"SOFT_MAX"}:
            found.append(self._unmask(carried[0], node, None))
        if node.op in _MASK_USERS:
            for mask in carried:
                mask.suspect = False
        return next(iter(found), None), tuple(dict.fromkeys(carried))[:8]

    def _was_spoilt(self, owner: Tensor) -> bool:
        """Whether this is a cache that an earlier evaluation wrote bad values to."""
        root = self.roots.get(owner, owner)
        return root.is_leaf and root.name in self.ledger.spoilt

    def _origin(self, node: Tensor, slot: int) -> Cause:
        """The cause of bad values that no node of this evaluation has made."""
        owner = node.reads[slot]
        assert owner is not None
        root = self.roots.get(owner, owner)
        if root not in self.faults:
            earlier = self.ledger.spoilt.get(root.name) or self.ledger.escaped
            self.faults[root] = earlier or self.ledger.add(self._held(node, slot))
            if root.name:
                self.ledger.spoilt[root.name] = self.faults[root]
        return self.faults[root]

    def _held(self, node: Tensor, slot: int) -> Cause:
        owner, view = node.reads[slot], causes.source_of(node, slot).layout
        assert owner is not None
        seen = self.evidence.operand(node, slot, values=True)
        assert seen is not None
        cause = causes.held(self.evidence, self.roots.get(owner, owner), seen, view)
        cause.root = owner.over and "cache"  # one that was never cleared shows in every layer
        return cause

    def _mask_at_origin(self, node: Tensor, slot: int) -> tuple[_Mask, ...]:
        owner = node.reads[slot]
        assert owner is not None
        self._mask(owner, _Mask(functools.cache(lambda: self._held(node, slot))))
        return self.masks[owner]

    def _mask(self, owner: Tensor, mask: _Mask) -> None:
        self.masks[owner] = (mask,)
        self.suspects += [mask] * mask.suspect

    def _unmask(self, mask: _Mask, node: Tensor, slot: int | None) -> Cause:
        mask.suspect = False
        cause = self.ledger.add(mask.blame())
        self._read(cause, node, slot)
        return cause

    def _read(self, cause: Cause, node: Tensor, slot: int | None) -> None:
        self.ledger.reach(cause)
        if cause.trace is not self.trace:
            return
        cause.reader = cause.reader or node
        from_leaf = cause.kind in ("bad input", "bad block") and "weight" not in cause.tensor.flags
        if slot is None or cause.masker or not from_leaf:
            return
        if masks.under_the_mask(self.trace.store, node, slot):
            cause.masker = node

    def _stray_index(self, node: Tensor, operands: dict[int, Seen | None]) -> Cause | None:
        op = None if node.opaque else OPS.get(node.op)
        for slot, bound in op.indices(node).items() if op and op.indices else ():
            seen = operands.get(slot)
            if op and seen and (seen.low < op.lowest_index or seen.high >= bound):
                return self.ledger.add(causes.stray_index(self.evidence, node, slot, bound))
        return None

    def _blind_row(
        self, node: Tensor, result: Seen | None, operands: dict[int, Seen | None]
    ) -> Cause | None:
        slot, scores = (mask_slot(node) or 0), operands.get(0)
        spoilt = node.op == "SOFT_MAX" and result is not None and result.nan > 0
        mask = node.src[slot] if slot < len(node.src) else None
        key = (mask and (node.reads[slot], mask.layout), node.src[0] and node.src[0].ne[1])
        if masks.has_sinks(node) or (key in self.sighted and not spoilt):
            return None
        self.sighted.add(key)
        in_scores = spoilt and scores is not None and scores.neg_inf > 0
        rows = None if node.opaque else masks.blind_rows(self.trace.store, node, scores=in_scores)
        if len(rows) if rows is not None else spoilt and scores and (mask or in_scores):
            return self.ledger.add(causes.blind(self.trace, node, rows))
        return None

    def _birth(
        self,
        node: Tensor,
        result: Seen,
        operands: dict[int, Seen | None],
        carried: tuple[_Mask, ...],
    ) -> Cause | None:
        """Account for a result that is not finite, though no known fault reaches it."""
        doubtful = any(seen is None or not seen.sure for seen in operands.values())
        # A log shows two sources at most, and a PyTorch module's are not known.
        doubtful |= self.trace.store.corners(node) is not None or node.op == "MODULE"
        if not result.bad:
            makes = node.op in _MASK_MAKERS or -float("inf") in node.params.values()
            passes = node.op in traits.MOVE | _MASK_ARITHMETIC | _VIEWS
            if carried:
                self.masks[node] = carried
                return None
            if makes or passes or (doubtful and node.op in _MASK_USERS):
                blame = functools.cache(lambda: causes.born(self.evidence, node))
                self._mask(node, _Mask(blame, suspect=not (makes or doubtful)))
                return None
        if doubtful and self.ledger.latest:
            return self.ledger.latest
        return self.ledger.add(causes.born(self.evidence, node))

    def _hidden_limits(self, node: Tensor, healthy: bool, operands: dict[int, Seen | None]) -> None:
        """Overflow that leaves no mark on the result, here or on another backend."""
        wide = not {"f32", "bf16"}.isdisjoint(map(node.params.get, ("prec", "src_prec")))
        wide &= node.op not in traits.FLASH_ATTENTION
        for hidden in hidden_halves(self.evidence, node):
            self.ledger.headroom.add(self.trace, node, hidden.what, hidden.peak)
            at_risk = hidden.block or not (wide or hidden.what == SCALES)
            if healthy and hidden.peak > F16_MAX and at_risk and not on_gpu(node):
                self.ledger.add(causes.overflow(self.evidence, node, hidden))
        seen = operands.get(0) if healthy and node.op in traits.NORM else None
        if seen and seen.peak > causes.SQUARE_MAX:
            self.ledger.add(causes.squares_overflow(self.evidence, node))

    def _spoil(self, node: Tensor, cause: Cause, inherited: bool) -> None:
        self.faults[node] = self.ledger.latest = cause
        cause.reached += inherited
        if node in self.outputs and inherited:
            cause.escapes = True
        if node in self.outputs:
            self.ledger.escaping = cause
        if node.over and (root := self.roots[node]).op == LEAF and root.name:
            self.ledger.spoilt.setdefault(root.name, cause)


def _refuses_masks(node: Tensor, slot: int) -> bool:
    return node.op in _NO_USE_FOR_MASKS or (node.op in traits.FLASH_ATTENTION and slot < 3)
