"""What was meant by a command line that does not parse."""

import argparse
import os
import re
import shlex
import shutil
from collections.abc import Sequence
from typing import NoReturn

from ggnb._base.errors import printable, suggestion
from ggnb._base.mistakes import keyword_hint
from ggnb._base.words import listed

_RUN_PROGRAMS = ("record", "diagnose", "dot")
_EXAMPLE = "llama-completion -m model.gguf -p Hello"
_DRAWINGS = (".dot", ".svg", ".png", ".html", ".cpp")
_OTHER_COMMANDS = {
    "html": "show view open",
    "print": "load info dump inspect ls cat",
    "compare": "diff",
    "record": "run trace capture",
    "diagnose": "debug test verify",
    "dot": "graph draw",
}
_OF_LLAMA_CPP = re.compile(
    r"-([mpnctbfs]|ngl|fa|ub|ct[kv]|dev|sys|no-cnv)"
    r"|--(model|prompt|n-predict|predict|threads|ctx-size|temp|seed|n-gpu-layers|flash-attn|lora)"
)


class Refusal(Exception):
    def __init__(self, parser: "Parser", message: str) -> None:
        self.parser, self.message = parser, message


class Parser(argparse.ArgumentParser):
    """Its errors go by way of `parse`, which has the whole command line to explain them with."""

    commands: dict[str, "Parser"]

    def error(self, message: str) -> NoReturn:
        raise Refusal(self, message)

    def refuse(self, message: str) -> NoReturn:
        super().error(message)

    def flags(self) -> dict[str, bool]:
        """Each option, and whether a value follows it."""
        return {flag: it.nargs != 0 for it in self._actions for flag in it.option_strings}


def refuse(root: Parser, argv: Sequence[str], refusal: Refusal) -> NoReturn:
    if argv and argv[0] in root.commands:
        parser, hint = root.commands[argv[0]], _of_options(root, argv[0], argv[1:])
    else:
        parser, hint = refusal.parser, _of_command(root, argv) if argv else ""
    parser.refuse(refusal.message + (f"\n{printable(hint.strip())}" if hint else ""))


def _of_command(root: Parser, argv: Sequence[str]) -> str:
    word, start = argv[0], f"{root.prog} diagnose"
    if word in ("help", "version"):
        return f"Write {root.prog} --{word}."
    meant = [own for own, others in _OTHER_COMMANDS.items() if word in others.split()]
    if meant or (_is_plain(word) and suggestion(word, root.commands)):
        return suggestion(word, root.commands, meant)
    if word == "--" or _is_program(word):
        return f"A command comes first, as in: {start} -- {shlex.join(argv[word == '--' :])}"
    if os.path.exists(word):
        return f"A command comes first, as in: {start} {shlex.quote(word)}"
    return f"A command comes first, as in: {start} -- {_EXAMPLE}" if word[:1] == "-" else ""


def _of_options(root: Parser, command: str, words: Sequence[str]) -> str:
    cut = words.index("--") if "--" in words else len(words)
    own, program = list(words[:cut]), list(words[cut + 1 :])
    flags, start = root.commands[command].flags(), f"{root.prog} {command}"
    if not program and (at := _program_among(own, flags, command)) is not None:
        own, program = own[:at], own[at:]
        if command in _RUN_PROGRAMS:
            return f"Put -- before the program: {start} {shlex.join([*own, '--', *program])}"
    if program and command not in (*_RUN_PROGRAMS, "demo"):
        line = f"{root.prog} diagnose -- {shlex.join(program)}"
        return f"{command} takes a file, such as `{root.prog} record` makes. For a program: {line}"
    for flag in (word.partition("=")[0] for word in own if re.match(r"--?[A-Za-z]", word)):
        if not any(known.startswith(flag) for known in flags):
            return _of_flag(root, command, flag, program)
    if command == "record" and own and not program:
        return f"It records a program, not a file, as in: {start} -- {_EXAMPLE}"
    if "-o" in flags and len(own) > 1 and own[-1].endswith(_DRAWINGS) and own[-2][:1] != "-":
        return f"Put -o before the file to write: {start} {shlex.join([*own[:-1], '-o', own[-1]])}"
    if len(own) == 2 and all(map(os.path.exists, own)):
        return f"It takes one file. For two: {root.prog} compare {shlex.join(own)}"
    return ""


def _of_flag(root: Parser, command: str, flag: str, program: Sequence[str]) -> str:
    flags, start = root.commands[command].flags(), f"{root.prog} {command}"
    if f"-{flag}" in flags:
        return f"Did you mean -{flag}?"
    if _OF_LLAMA_CPP.fullmatch(flag):
        if command not in _RUN_PROGRAMS:
            return f"{flag} is an option of llama.cpp's. {command} takes a file, by its name alone."
        line = f"{shlex.join(program)} {flag} …" if program else _EXAMPLE
        return f"{flag} is the program's option, so it goes after --, as in: {start} -- {line}"
    names = [known[2:] for known in flags if known.startswith("--")]
    hint = re.sub(r"(mean|or) '", r"\1 '--", keyword_hint(flag.lstrip("-"), names))
    if not hint.startswith(" Did you mean"):
        hint = ""  # the others speak of Python
    owners = [name for name, parser in root.commands.items() if flag in parser.flags()]
    return (f"{flag} is an option of {listed(owners, 9)}." if owners else "") + hint


def _program_among(words: Sequence[str], flags: dict[str, bool], command: str) -> int | None:
    """`record` takes no file, so there the first word that is no option's value is meant as one."""
    free = [
        at
        for at, word in enumerate(words)
        if not word.startswith("-")
        and not (at and flags.get(words[at - 1], words[at - 1][:1] == "-"))
    ]
    programs = [at for at in free if _is_program(words[at])]
    if not programs and command in _RUN_PROGRAMS:
        after = {at: words[at + 1] for at in free if at + 1 < len(words)}
        programs = [at for at in after if after[at] in ("-m", "--model")]
    return programs[0] if programs else None


def _is_program(word: str) -> bool:
    """Some file systems make every file executable."""
    return bool(shutil.which(word)) and not word.endswith((".gguf", ".ggtrace"))


def _is_plain(word: str) -> bool:
    return word.isalpha() and not os.path.exists(word)
