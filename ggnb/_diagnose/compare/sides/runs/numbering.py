"""Tells wrong positions from wrong tokens, which both leave a token without a partner."""

import itertools
from collections.abc import Sequence

from ggnb._analysis.tokens import position_leaf
from ggnb._core import Trace
from ggnb._diagnose.compare import inputs
from ggnb._diagnose.compare.mismatch import Mismatch
from ggnb._diagnose.compare.sides.runs.partners import Place, Reference

_FIX = "The tokens are the reference's, in order. Check how their positions are filled."


class Numbering:
    """Follows the two runs for as long as they are fed the same ids in the same order."""

    def __init__(self, reference: Reference) -> None:
        self.reference = reference
        self.fault: Mismatch | None = None
        self._due = itertools.chain.from_iterable(reference.batches.values())
        self._in_step = True

    def see(self, trace: Trace, places: Sequence[Place]) -> None:
        if not self._in_step:
            return
        both = list(zip(places, self._due, strict=False))
        self._in_step = all(a.token.id == b.token.id is not None for a, b in both)
        odd = [(a, b) for a, b in both if a.token.position != b.token.position]
        if not self._in_step or not odd:
            return
        self._in_step = False
        if position_leaf(trace.graph) and not self._is_explained(*odd[0]):
            told, right = ([pair[side].token.position for pair in both] for side in (0, 1))
            self.fault = inputs.position_fault(trace, told, right, _FIX)

    def _is_explained(self, mine: Place, theirs: Place) -> bool:
        """By another order of the sequences, a shift, or a restored cache."""
        if mine.token in self.reference.lineages:
            return True
        parents = (place.token.parent for place in (mine, theirs))
        restored = any(parent and parent.row is None for parent in parents)
        return restored or any(view.shifted for view in (*mine.views, *theirs.views))
