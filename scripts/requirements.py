"""Prints what ggnb needs with one extra, a requirement a line: requirements.py EXTRA

pip cannot install a project's dependencies without building it. The extra "build" stands for the
build's own requirements.
"""

import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

PYPROJECT = tomllib.loads(Path(__file__).parents[1].joinpath("pyproject.toml").read_text("utf-8"))


def of_extra(extra: str) -> Iterator[str]:
    for requirement in PYPROJECT["project"]["optional-dependencies"][extra]:
        if requirement.startswith("ggnb["):
            for other in requirement.removeprefix("ggnb[").removesuffix("]").split(","):
                yield from of_extra(other.strip())
        else:
            yield requirement


if sys.argv[1] == "build":
    # An isolated build would fetch the last two by itself.
    print(*PYPROJECT["build-system"]["requires"], "cmake", "ninja", sep="\n")
else:
    print(*PYPROJECT["project"]["dependencies"], *of_extra(sys.argv[1]), sep="\n")
