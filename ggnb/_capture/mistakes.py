"""What was meant by a command that cannot be recorded as it is."""

import contextlib
import os
import shlex
import shutil
from collections.abc import Sequence
from typing import Any

from ggnb._base.errors import Error, suggestion
from ggnb._base.mistakes import warn
from ggnb._base.words import listed
from ggnb._formats.kinds import GGTRACE_MAGIC, GGUF_MAGIC

_PROMPT_FLAGS = {"-p", "--prompt", "-f", "--file", "-bf", "--binary-file"}
_OUR_FLAGS = {"--hf", "--against", "--keep", "--layers", "--evaluations", "--max-size", "--fused"}
_OF_A_SHELL = {"|", ">", ">>", "<", "2>", "2>&1", "&&", ";"}


def why_no_program(word: str, cwd: Any) -> str:
    """A closing sentence on a command's first word, which could not be started."""
    path, start = os.path.join(cwd or "", word), b""
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            start = file.read(len(GGTRACE_MAGIC))
    if not start and (" -" in word or (" " in word and shutil.which(word.split(" ")[0]))):
        return " Give each of its words apart, without quotes around them all."
    if start.startswith(GGUF_MAGIC) or word.endswith((".gguf", ".safetensors")):
        return (
            " That is a model, not a program. Record a program that runs it, such as "
            f"`llama-completion -m {shlex.quote(word)} -p Hello -n 1`; or open it with gg.load."
        )
    if start == GGTRACE_MAGIC:
        return " That is a recording already. gg.Recording opens it, and diagnose takes it alone."
    if start and word.endswith(".py"):
        return f" Name its interpreter, as in `python {shlex.quote(word)}`."
    if start:
        return "" if os.sep in word else f" For the one in this folder, write ./{word}."
    if word.startswith("-"):
        return " The program's name comes before its options."
    if "=" in word.partition(os.sep)[0].partition(" ")[0]:
        return " No shell runs it, so set variables by starting the command with `env`."
    if word.startswith("~"):
        return " No shell runs it, so ~ is not expanded."
    return suggestion(os.path.basename(word), _programs_like(word, path))


def _programs_like(word: str, path: str) -> list[str]:
    found = []
    for folder in [os.path.dirname(path)] if os.sep in word else os.get_exec_path():
        with contextlib.suppress(OSError, ValueError):
            found += [n for n in os.listdir(folder) if n[:3] == os.path.basename(word)[:3]]
    return found


def misplaced(argv: Sequence[str]) -> str:
    """A closing sentence on the words of a failed command that were not meant for its program."""
    if ours := [word for word in argv if word.partition("=")[0] in _OUR_FLAGS]:
        return f" It was given {listed(ours)}. ggnb's own options go before the --."
    if shell := [word for word in argv if word in _OF_A_SHELL]:
        return f" It was given {shell[0]!r} as an argument. For a shell, record `sh -c '…'`."
    return ""


def check_prompt(prompt: Any, has_model: bool, argv: Sequence[str] = ()) -> None:
    """ggnb's own prompt only tells a transformers model what the program was given."""
    if prompt is None:
        return
    has_its_own = any(word in _PROMPT_FLAGS or str(prompt) in word for word in argv[1:])
    purpose = "--prompt (prompt=) only tells the model of --hf what the program was given"
    if argv and not has_its_own:
        example = shlex.join([*argv, "-p", str(prompt)])
        text = f"{purpose}. To prompt the program, put it in the command, after --: {example}"
        if not has_model:
            raise Error(text)
        if os.path.basename(argv[0]) in ("llama-cli", "llama-completion", "llama-eval-callback"):
            warn(text)  # it may read its prompt from stdin
    elif not has_model:
        warn(f"{purpose}. There is no --hf, so it has no effect.")
