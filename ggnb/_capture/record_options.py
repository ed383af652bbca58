"""`gg.record`'s options: checked, and put into the variables that the recorder reads."""

import contextlib
import operator
import os
import re
import shlex
from collections.abc import Iterable
from typing import Any

from ggnb._base.errors import Error
from ggnb._base.words import runs

PREFIX = "GGNB_RECORD_"
MODES = ("full", "structure", "flight")

_PLAIN_WORD = re.compile(r"""[^\s=,;&|<>()'"`]+""")
_SMALLEST = 4096
_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_SIZE = re.compile(r"\s*(\d+(?:\.\d*)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def arguments(command: Any) -> list[str]:
    """A string is split as a shell would split it, but no shell runs."""
    try:
        words = shlex.split(command) if isinstance(command, str) else command
        words = [words] if isinstance(words, os.PathLike) else words
        argv = [str(word) if isinstance(word, int | float) else os.fsdecode(word) for word in words]
    except (TypeError, ValueError):
        argv = []
    if not argv or any("\0" in word for word in argv):
        raise Error(
            "record: the command is a list such as ['llama-completion', '-m', 'model.gguf'], "
            f"but got {command!r}."
        )
    return argv


def named_files(argv: Iterable[str], cwd: Any = None) -> list[str]:
    """Whatever in a command may be a path, also after "=" and inside a shell's script."""
    words = set(argv)
    for word in tuple(words):
        with contextlib.suppress(ValueError):  # a prompt need not close its quotes
            words.update(shlex.split(word))
    for word in tuple(words):
        words.update((word.partition("=")[2], *_PLAIN_WORD.findall(word)))
    return [os.path.join(cwd or "", os.path.expanduser(word)) for word in words if word]


def choice(option: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        hint = " out= names the file." if option == "output" and "." in str(value) else ""
        shown = ", ".join(map(repr, choices))
        raise Error(f"record: {option} is one of {shown}, not {value!r}.{hint}")


def patterns(keep: Any) -> list[str] | None:
    if keep is None:
        return None
    globs = list(keep) if isinstance(keep, Iterable) and not isinstance(keep, str) else [keep]
    if not all(isinstance(glob, str) and glob.isprintable() for glob in globs):
        raise Error(f"record: keep is a glob such as 'l_out-*', or several, but got {keep!r}.")
    return globs


def variables(
    keep: list[str] | None,
    layers: Any,
    evaluations: Any,
    max_size: Any,
    mode: str,
    embed_weights: bool,
    fused: bool,
) -> dict[str, str]:
    choice("mode", mode, MODES)
    if mode == "structure" and (keep is not None or layers is not None or embed_weights or fused):
        raise Error(
            "record: mode='structure' keeps no values, so keep, layers, embed_weights and "
            "fused do not apply."
        )
    settings = {
        "MODE": mode,
        "EMBED": "1" if embed_weights else "0",
        "FUSED": "1" if fused else "0",
    }
    if keep is not None:
        settings["KEEP"] = "".join(f"{glob}\n" for glob in keep)
    if layers is not None:
        several = layers if isinstance(layers, Iterable) else [layers]
        settings["LAYERS"] = _numbers("layers", several)
    if isinstance(evaluations, Iterable):
        settings["EVALUATIONS"] = _numbers("evaluations", evaluations)
    elif evaluations is not None:
        settings["FIRST"] = str(_whole("evaluations", evaluations, 1))
    if max_size is not None:
        settings["MAX_SIZE"] = str(size_in_bytes(max_size))
    return {PREFIX + name: value for name, value in settings.items()}


def size_in_bytes(size: Any) -> int:
    if isinstance(size, str):
        if not (match := _SIZE.fullmatch(size)):
            raise Error(f"record: max_size is a number of bytes or like '500MB', not {size!r}.")
        number, unit, binary = match.groups()
        size = float(number) * (1024 if binary else 1000) ** _POWERS[(unit or "").lower()]
    finite = isinstance(size, float) and abs(size) < 2**63
    return _whole("max_size", int(size) if finite else size, _SMALLEST)


def _whole(option: str, value: Any, least: int = 0) -> int:
    with contextlib.suppress(TypeError):
        if least <= (number := operator.index(value)) < 2**63 and not isinstance(value, bool):
            return number
    raise Error(f"record: {option} takes whole numbers from {least} up, but got {value!r}.")


def _numbers(option: str, numbers: Iterable[Any]) -> str:
    """One line of "start stop step" for each run of numbers."""
    if isinstance(numbers, str | bytes):
        raise Error(f"record: {option} takes whole numbers, such as range(4), not {numbers!r}.")
    if isinstance(numbers, range) and numbers:
        first, last = sorted((_whole(option, numbers[0]), _whole(option, numbers[-1])))
        return f"{first} {last + 1} {abs(numbers.step)}\n"
    if not (found := runs(_whole(option, number) for number in numbers)):
        raise Error(f"record: {option} is empty, so there is nothing to record.")
    return "".join(f"{run.start} {run.stop} 1\n" for run in found)
