from math import inf, nan

import numpy as np
import pytest

from ggnb._analysis.measures import nmse, squares


@pytest.mark.parametrize(
    ("actual", "reference", "expected"),
    [
        ([3, 5], [3, 4], 1 / 25),
        ([0, 0], [0, 0], 0),
        ([], [], 0),
        ([0, 1e-30], [0, 0], inf),
        ([3, 5, -inf, nan], [3, 4, -inf, nan], 1 / 25),
        ([1, nan], [1, 2], inf),
        ([1, 2], [1, inf], inf),
        ([1, inf], [1, -inf], inf),
        ([1e200], [-1e200], inf),
        (np.float16([60000]), np.float16([-60000]), 4),
    ],
)
def test_nmse(actual, reference, expected):
    assert nmse(actual, reference) == expected


def test_pieces_add_up_to_the_whole():
    assert squares([3], [1]).plus(squares([2, 2], [2, 3])) == squares([3, 2, 2], [1, 2, 3])
    assert squares([3, 2, 2], [1, 2, 3]) == (5, 14)
    assert squares([1], [1]).plus(squares([nan], [1])).nmse == inf
