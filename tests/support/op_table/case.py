"""How a case is entered in the table, and what the cases share."""

from collections.abc import Callable
from typing import NamedTuple

from ggnb._core.types import TYPES
from support.draw import Draw

WEIGHT_TYPES = [
    name for name, type in TYPES.items() if not type.integer and name not in ("f64", "q8_1", "q8_K")
]
CACHE_TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1")


class Case(NamedTuple):
    build: Callable
    exact: bool = False  # else the limit is worked out from each node, by support/rounding.py
    release: str = "1.0"


CASES = {}


def case(*variants, **options):
    """Enter a function in the table, once for each variant, which it gets after the Draw."""

    def enter(build):
        for variant in variants:
            CASES[f"{build.__name__}-{variant}"] = Case(lambda d, v=variant: build(d, v), **options)
        if not variants:
            CASES[build.__name__] = Case(build, **options)
        return build

    return enter


def examples(name, count, **options):
    """Nodes of one case, each with the call by which ggml makes it, if it needs one."""
    for seed in range(count):
        made = CASES[name].build(Draw([seed, *name.encode()], **options))
        yield made if isinstance(made, tuple) else (made, None)


def maybe(d, value):
    return value if d.flag() else None


def row_length(d, type, most=40):
    block = TYPES[type].block
    return d.length(most) if block == 1 else block * d.length(3)
