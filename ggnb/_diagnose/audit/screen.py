"""Clears most nodes with the native kernels, and leaves the doubtful ones to the f64 reference.

It only ever passes a node. The limits are the reference's, with a margin for the kernels' own
rounding. A result that f32 may have lost on the way, by overflow or underflow, is always doubtful.
"""

import contextlib
from collections.abc import Hashable, Iterable

from ggnb import _native
from ggnb._analysis.measures import Squares
from ggnb._core import Array, Error, Strided
from ggnb._diagnose.audit.arithmetic import Arithmetic, Setting, legitimate
from ggnb._diagnose.audit.judge import Fit, add_piece
from ggnb._diagnose.audit.limits import first_bound
from ggnb._diagnose.isolate import Isolated
from ggnb._diagnose.pieces import Piece, attended, pieces
from ggnb.ops import _traits as traits

BACKEND = "native"

_MARGIN = 0.75  # of a node's full limit, which the kernels' own error stays far below the rest of
# Just past the cheap limit, the reference turns to the full one, which can be tighter.
_CHEAP_MARGIN = 0.9
_REMEMBERED = 4096  # kinds of node


class Screen:
    """Tries the arithmetic that the last such node had, and for a new kind the tight ones."""

    def __init__(self) -> None:
        self._last: dict[Hashable, Arithmetic] = {}

    def clear(
        self, node: Isolated, result: Strided, setting: Setting, patched: Array | None
    ) -> Fit | None:
        """`patched` is as `pieces` takes it."""
        if last := self._last.get(_likeness(node, setting)):
            candidates = [last]
        else:
            candidates = [one for one in legitimate(node, setting) if one.tight]
        with contextlib.suppress(Error):
            for arithmetic in candidates:
                if found := _cleared(pieces(attended(node), result, patched=patched), arithmetic):
                    if not last:
                        self.learn(node, setting, arithmetic)
                    return found
        return None

    def learn(self, node: Isolated, setting: Setting, arithmetic: Arithmetic) -> None:
        if len(self._last) >= _REMEMBERED:
            self._last.clear()
        self._last[_likeness(node, setting)] = arithmetic


def _likeness(node: Isolated, setting: Setting) -> Hashable:
    """All that `legitimate` goes by."""
    layouts = [operand and operand.layout[:3] for operand in node.operands]
    return node.op, setting, node.searched, *node.params.values(), *layouts


def _cleared(parts: Iterable[Piece], arithmetic: Arithmetic) -> Fit | None:
    total = Fit(arithmetic)
    if arithmetic.searched or not all(_add(total, piece) for piece in parts):
        return None
    return total if total.ok else None


def _add(total: Fit, piece: Piece) -> bool:
    """Says whether the piece is beyond doubt."""
    arithmetic = total.arithmetic
    node = arithmetic.prepare(piece.node)
    expected = node.compute(BACKEND, arithmetic.rounding)
    copies = node.op in traits.EXACT
    if bound := first_bound(node, arithmetic, piece.result.layout.type):
        got, due = ((x.buffer, x.layout.type.name, *x.layout[1:]) for x in (piece.result, expected))
        excess, error, energy, pull, weight, degenerate = _native.agreement(got, due, bound)
        if degenerate and not copies:
            return False
        if excess <= _CHEAP_MARGIN:
            total.squares = total.squares.plus(Squares(error, energy))
            total.pull += pull
            total.weight += weight
            return True
    elif not copies and _is_degenerate(expected):
        return False
    add_piece(total, piece, node, expected, BACKEND, _MARGIN)
    return not total.wrong and (total.worst is None or total.worst.excess <= _MARGIN)


def _is_degenerate(result: Strided) -> bool:
    stats = result.stats()
    return bool(stats.nan or stats.inf or not result.numpy().any(axis=-1).all())
