"""Positions or indices are off by one or two, or do not count up."""

from collections.abc import Iterator

import numpy as np

from ggnb._analysis.topology import leaf_behind
from ggnb._diagnose.compare.hypotheses import (
    Change,
    Failure,
    Kind,
    hypothesis,
    on_operand,
    per_evaluation,
)
from ggnb._diagnose.compare.numbers import term
from ggnb._diagnose.compare.replay import Edit, Replay
from ggnb.ops import _traits as traits


@hypothesis("other indices", cost=70)
def shifted(failure: Failure) -> Iterator[Change]:
    for nodes in failure.groups():
        if nodes[0].op in traits.ROTATION | traits.LOOKUP and (leaf := leaf_behind(nodes[0], 1)):
            for by in (-1, 1, -2, 2):
                edits = dict.fromkeys(nodes, on_operand(1, np.add, by))
                text = f"it is off by {abs(by)}; {failure.replay.name(leaf)} {term(by)}"
                yield Change(Kind.INPUT, edits, text, detail=by, blamed=[leaf])
            if nodes[0].op in traits.ROTATION and leaf.layout.size != nodes[0].ne[2]:
                continue  # it has several positions for each token
            edits = dict.fromkeys(nodes, per_evaluation(_counting))
            yield Change(Kind.INPUT, edits, "it does not count up; 0, 1, 2, …", blamed=[leaf])


def _counting(replay: Replay) -> Edit:
    return on_operand(1, lambda ids: replay.positions(ids.size).reshape(ids.shape))
