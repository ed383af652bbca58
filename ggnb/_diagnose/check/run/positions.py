"""A token that goes on with a sequence is given the position after that sequence's last."""

from ggnb._analysis.contexts import Batch, Sight, misnumbered
from ggnb._analysis.tokens import position_leaf
from ggnb._diagnose.check.ledger import Cause
from ggnb._diagnose.check.run.wording import called
from ggnb._diagnose.kinds import CheckKind as Kind


def wrong_position(batch: Batch, sight: Sight, row: int) -> Cause | None:
    trace, token = batch.trace, batch.tokens[row]
    leaf = position_leaf(trace.graph)
    if not batch.told or leaf is None:
        return None
    if (cell := misnumbered(trace, sight, row, token.id, token.position)) is None:
        return None
    last, at = sight.memory.tokens[cell], int(sight.memory.positions[cell])
    text = f"In the positions that RoPE is given, row {row} is {called(trace, token)}. It sees one "
    text += f"unbroken sequence that ends in {called(trace, last, at)}, "
    text += f"so its position should be {at + 1}."
    fix = "Check how the positions are filled in, from one batch and micro-batch to the next."
    return Cause(trace, Kind.WRONG_POSITION, [leaf], text, fix, root="position")
