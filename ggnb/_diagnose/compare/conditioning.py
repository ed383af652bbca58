"""Rounding that an op magnifies, and that one replay in f32 may happen not to show."""

import math

import numpy as np

from ggnb._analysis.measures import nmse
from ggnb._diagnose.compare.replay import Segment
from ggnb._diagnose.compare.tolerances import F32_STEP, SCORE_ROUNDING
from ggnb.ops import _traits as traits


def magnified(segment: Segment) -> float:
    """The NMSE that the reference's f32 may have at the end of a segment that has been run."""
    total, target = 0.0, segment.target
    if target.op in traits.CANCELS_OPERANDS and target.op in traits.ACTIVATION:
        # x · (1 + erf x) errs in proportion to x, however small the result.
        x, y = segment.operands(target)[0].reshape(-1), segment.result()
        total += nmse(y + F32_STEP * x, y)
    for node in (node for node in segment.nodes if node.op in traits.SOFTMAX):
        # A score's error moves its weight by p · (1 - p) times as much.
        if isinstance(p := segment.buffers[node], np.ndarray):
            scores = (
                np.where(p > 0, segment.operands(node)[0].reshape(-1), 0) * node.params["scale"]
            )
            total += nmse(p + p * (1 - p) * SCORE_ROUNDING * scores, p)
    return total if math.isfinite(total) else 0.0
