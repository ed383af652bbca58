"""The graph has a step that the reference lacks."""

from collections.abc import Iterator

import numpy as np

from ggnb._diagnose.compare.hypotheses import Change, Failure, Kind, hypothesis
from ggnb._diagnose.compare.mismatch import Patch
from ggnb._diagnose.compare.replay import Edit
from ggnb.ops import _traits as traits


@hypothesis("a step less", cost=32)
def skipped(failure: Failure) -> Iterator[Change]:
    index = failure.replay.index
    for nodes in failure.groups():
        node, binary = nodes[0], nodes[0].op in traits.BINARY
        for slot, source in enumerate(node.src[: 2 if binary else 1]):
            if source and source.ne == node.ne and node.op not in traits.TRANSFER | traits.PRODUCT:
                other = node.src[1 - slot] if binary else None
                step = f"{node.op} with {failure.replay.name(other)}" if other else node.op
                text = f"the reference has no such {step}; leaving it out"
                edits = dict.fromkeys(nodes, _passing(slot))
                patch: Patch = {index[n]: f"trace[{index[n.src[slot] or n]}]" for n in nodes}
                yield Change(
                    Kind.EXTRA_OP, edits, text, "Remove the node.", detail=slot, patch=patch
                )


def _passing(slot: int) -> Edit:
    return lambda rule, replay, node, operands: np.asarray(operands[slot])
