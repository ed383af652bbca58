"""Follows NaN and Inf through one evaluation, to tell where they are born from where they go.

A -Inf is different: it is how masks are written, and `_analysis/masks.py` says when it is a fault.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from ggnb._analysis import masks
from ggnb._analysis.masks import Role
from ggnb._analysis.topology import read_slots, root
from ggnb._core import Tensor, Trace
from ggnb._diagnose.check import attention
from ggnb._diagnose.check.causes import SQUARE_MAX, Causes
from ggnb._diagnose.check.evidence import Evidence, Seen, source_of
from ggnb._diagnose.check.headroom import F16_MAX, Inner, inner_halves
from ggnb._diagnose.check.ledger import Cause, CheckLedger
from ggnb._diagnose.isolate import on_gpu
from ggnb._diagnose.kinds import CheckKind
from ggnb._formats.dumps.log_header import TORCH_OP
from ggnb.ops import _traits as traits
from ggnb.ops._op import OPS

_MOST_MASKS = 8  # that are followed through one node, which keeps a long chain linear

Operands = dict[int, Seen | None]


@dataclass(eq=False)
class _Mask:
    """Where some -Inf came from."""

    blame: Callable[[], Cause]
    suspect: bool  # it is a fault unless it comes to serve as a mask


class Flow:
    def __init__(self, trace: Trace, ledger: CheckLedger) -> None:
        self.trace, self.ledger = trace, ledger
        self.evidence = Evidence(trace, ledger.weights)
        self.causes = functools.partial(Causes, self.evidence)
        self.faults: dict[Tensor, Cause] = {}  # by the owner that holds the bad values
        self.spoilt: dict[Tensor, Cause] = {}  # by a node that reads through it or after it
        self.masks: dict[Tensor, list[_Mask]] = {}
        self.every_mask: list[_Mask] = []
        self.searched: set[tuple[object, ...]] = set()  # masks, for fully masked rows
        self.outputs = {output.owner for output in trace.graph.outputs}

    def leaf(self, leaf: Tensor) -> None:
        """Check a leaf in full, whether or not it is read."""
        fresh = (leaf.name, leaf.layout) not in self.ledger.weights
        seen = self.evidence.result(leaf)
        if fresh:
            self._count(leaf, seen, "weight" if "weight" in leaf.flags else "value")
        if seen is None or not seen.dirty:
            return

        def blame() -> Cause:
            return self.causes(leaf).held(self.evidence.in_full(leaf) or seen, leaf.layout)

        if seen.bad:
            cause = self.ledger.bad_leaves.get(leaf.name) or self.ledger.enter(blame())
            self.faults[leaf] = self.ledger.bad_leaves[leaf.name] = cause
        else:
            self._mask(leaf, masks.role_of_leaf(self.trace, leaf), blame)

    def node(self, node: Tensor) -> None:
        if node.alias:
            if self.trace.store.has(node.alias) or self.evidence.result(node.alias):
                self.ledger.trivial += 1
            return
        if node.over:
            self._write(node, node.over)
        result = self.evidence.result(node)
        self._count(node, result, "result")
        if not node.layout.size:
            return
        operands = {slot: self.evidence.operand(node, slot) for slot in read_slots(node)}
        if node in self.spoilt and self._is_harmed(node, result, operands):
            self._spread(node, self.ledger.enter(self.spoilt[node]), inherited=result is not None)
        else:
            self._judge(node, result, operands)

    def _judge(self, node: Tensor, result: Seen | None, operands: Operands) -> None:
        inherited, carried = self._inheritance(node, result, operands)
        own = self._stray_index(node, operands)
        if node.op in traits.ATTENTION and not inherited:
            own = own or self._fully_masked(node, result, operands.get(0))
        cause = inherited or own
        if cause is None and result and result.dirty:
            cause = self._birth(node, result, operands, carried)
        self._inner_limits(node, operands, healthy=cause is None)
        if cause and (result is None or result.dirty):
            self._spread(node, cause, inherited=cause.tensor is not node and result is not None)
        elif inherited and inherited.trace is self.trace:
            inherited.finite_at = inherited.finite_at or node

    def finish(self) -> None:
        for mask in self.every_mask:
            if mask.suspect:
                self.ledger.enter(mask.blame())

    def _is_harmed(self, node: Tensor, result: Seen | None, operands: Operands) -> bool:
        """Whether something is amiss at the node that no earlier fault accounts for."""
        if any(owner in self.faults for owner in node.reads):
            return False
        seen = [x for x in (result, *operands.values()) if x]
        return any(x.bad for x in seen) or _stray_slot(node, operands) is not None

    def _write(self, node: Tensor, over: Tensor) -> None:
        """A write keeps what its buffer held."""
        if over in self.faults:
            self.faults[node] = self.faults[over]
        self.masks[node] = self.masks.get(over, [])
        if masks.is_background(over, node):
            _clear(self.masks[node])

    def _count(self, tensor: Tensor, seen: Seen | None, what: str) -> None:
        if seen is None:
            store = self.trace.store
            reason = f"it has no values: {store.why_missing(tensor)}"
            if tensor.layout.type.id < 0 and store.has(tensor.owner):
                reason = f"ggnb cannot decode the element type {tensor.type}"
            by_choice = not store.has(tensor.owner) and store.is_left_out(tensor)
            self.ledger.skip(self.trace, tensor, reason, by_choice=by_choice)
            return
        self.ledger.count(self.trace, tensor)
        if not seen.sure:
            self.ledger.notes.append(
                "Some tensors are known only by the corners that were printed."
            )
        only_hides = seen.high <= 0 and seen.low <= masks.HIDING
        if not (tensor.layout.type.integer or seen.neg_inf or only_hides):
            self.ledger.headroom.add(self.trace, tensor, what, seen.peak)

    def _inheritance(
        self, node: Tensor, result: Seen | None, operands: Operands
    ) -> tuple[Cause | None, list[_Mask]]:
        """The fault that reaches `node`, and the masks that do."""
        found: list[Cause] = []
        carried: list[_Mask] = []
        bad = result is not None and result.bad > 0
        for slot, seen in operands.items():
            owner = node.reads[slot]
            if seen is None or not seen.dirty or owner is None:
                continue
            partly = node.op in OPS and slot in OPS[node.op].partly_read
            unread = not bad and (partly or bool(node.opaque))
            held = functools.partial(self._held, node, slot, owner)
            cause = self.faults.get(owner)
            if cause is None and not unread:
                cause = self._origin(root(owner), seen, held)
            if cause and not (unread and result is not None and not result.dirty):
                found.append(self._read(cause, node, slot))
            elif seen.neg_inf and cause is None:
                sources = self.masks.get(owner) or self._mask(owner, Role.MASK, held)
                if masks.refuses(node, slot):
                    found.append(self._read(self._blame(sources[0]), node, slot))
                carried += sources
        only_suspect = carried and not found and None not in operands.values()
        if bad and only_suspect and not _misuses_masks(node):
            found.append(self._read(self._blame(carried[0]), node, None))
        if node.op in traits.USES_MASK:
            _clear(carried)
        return next(iter(found), None), list(dict.fromkeys(carried))[:_MOST_MASKS]

    def _origin(self, buffer: Tensor, seen: Seen, held: Callable[[], Cause]) -> Cause | None:
        """The cause of bad values that no node of this evaluation has made."""
        earlier = self.ledger.bad_leaves.get(buffer.name)
        if not seen.bad and not (buffer.is_leaf and earlier):
            return None
        if buffer not in self.faults:
            self.faults[buffer] = earlier or self.ledger.escaped or self.ledger.enter(held())
            if buffer.name:
                self.ledger.bad_leaves[buffer.name] = self.faults[buffer]
        return self.faults[buffer]

    def _held(self, node: Tensor, slot: int, owner: Tensor) -> Cause:
        seen = self.evidence.operand(node, slot, values=True)
        assert seen is not None
        cause = self.causes(root(owner)).held(seen, source_of(node, slot).layout)
        if owner.over:
            cause.root = "cache"  # one that was never cleared shows in every layer
        return cause

    def _mask(self, owner: Tensor, role: Role, blame: Callable[[], Cause]) -> list[_Mask]:
        self.masks[owner] = [_Mask(functools.cache(blame), suspect=role is Role.CANDIDATE)]
        self.every_mask += self.masks[owner]
        return self.masks[owner]

    def _blame(self, mask: _Mask) -> Cause:
        mask.suspect = False
        return self.ledger.enter(mask.blame())

    def _read(self, cause: Cause, node: Tensor, slot: int | None) -> Cause:
        self.ledger.reach(cause)
        if cause.trace is not self.trace:
            return cause
        cause.reader = cause.reader or node
        from_leaf = cause.kind in (CheckKind.BAD_INPUT, CheckKind.BAD_BLOCK)
        if slot is None or not from_leaf or "weight" in cause.tensor.flags:
            return cause
        if attention.under_the_mask(self.trace.store, node, slot):
            cause.kind, cause.masked_in = CheckKind.NAN_UNDER_THE_MASK, node
            cause.fix = "Clear the cache before it is used."
        return cause

    def _stray_index(self, node: Tensor, operands: Operands) -> Cause | None:
        stray = _stray_slot(node, operands)
        return self.ledger.enter(self.causes(node).stray_index(*stray)) if stray else None

    def _fully_masked(self, node: Tensor, result: Seen | None, scores: Seen | None) -> Cause | None:
        gave_nan = node.op in traits.SOFTMAX and result is not None and result.nan > 0
        mask, queries = attention.mask_of(node), next(iter(node.src), None)
        read = (node.reads[masks.mask_slot(node) or 0], mask.layout) if mask else None
        key = read, queries.ne[1] if queries else None
        if attention.has_sinks(node) or (key in self.searched and not gave_nan):
            return None
        self.searched.add(key)
        in_scores = gave_nan and scores is not None and scores.neg_inf > 0
        rows = attention.fully_masked_rows(self.trace.store, node, scores=in_scores)
        likely = gave_nan and scores is not None and (mask is not None or in_scores)
        found = likely if rows is None else len(rows) > 0
        return self.ledger.enter(self.causes(node).fully_masked(rows)) if found else None

    def _birth(
        self, node: Tensor, result: Seen, operands: Operands, carried: list[_Mask]
    ) -> Cause | None:
        """Account for a result that is not finite, though no known fault reaches it."""
        known = all(seen is not None and seen.sure for seen in operands.values())
        # A log shows two sources at most, and a PyTorch module's are not known.
        known &= self.trace.store.corners(node) is None and node.op != TORCH_OP
        if not result.bad:
            if carried:
                self.masks[node] = carried
                return None
            if (role := masks.role(node, operands_known=known)) is not Role.FAULT:
                self._mask(node, role, self.causes(node).born)
                return None
        if self.ledger.latest and not known:
            return self.ledger.latest
        return self.ledger.enter(self.causes(node).born())

    def _inner_limits(self, node: Tensor, operands: Operands, healthy: bool) -> None:
        """Overflow that leaves no mark on the result, here or on another backend."""
        wide = not {"f32", "bf16"}.isdisjoint(map(node.params.get, ("prec", "src_prec")))
        wide &= node.op not in traits.FLASH_ATTENTION
        for half in inner_halves(self.evidence, node):
            self.ledger.headroom.add(self.trace, node, half.what.value, half.peak)
            at_risk = half.what is Inner.SUMS or (half.what is Inner.CAST and not wide)
            if healthy and half.peak > F16_MAX and at_risk and not on_gpu(node):
                self.ledger.enter(self.causes(node).overflow(half))
        seen = operands.get(0)
        if healthy and node.op in traits.NORM and seen and seen.peak > SQUARE_MAX:
            self.ledger.enter(self.causes(node).squares_overflow())

    def _spread(self, node: Tensor, cause: Cause, inherited: bool) -> None:
        self.faults[node] = self.ledger.latest = cause
        if inherited:
            cause.spread(self.trace, node in self.outputs)
        if node in self.outputs:
            self.ledger.escaping = cause
        if (buffer := root(node)).is_leaf and buffer.name:
            self.ledger.bad_leaves.setdefault(buffer.name, cause)


def _stray_slot(node: Tensor, operands: Operands) -> tuple[int, int] | None:
    """The slot that holds an index out of range, and the bound."""
    op = None if node.opaque else OPS.get(node.op)
    if op is None or op.indices is None:
        return None
    for slot, bound in op.indices(node).items():
        seen = operands.get(slot)
        if seen and (seen.low < op.lowest_index or seen.high >= bound):
            return slot, bound
    return None


def _clear(served: list[_Mask]) -> None:
    for mask in served:
        mask.suspect = False


def _misuses_masks(node: Tensor) -> bool:
    """Whether a NaN that it makes of a mask is its own fault, as in 0 · -Inf, not the mask's."""
    computes = node.op in traits.CARRIES_MASK and node.op not in traits.MOVE | traits.VIEW
    return computes or node.op in traits.ATTENTION
