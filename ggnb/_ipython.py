"""`%load_ext ggnb`: ggnb's objects show as widgets, and `%ggnb` is there."""

import argparse
import functools
import os
import re
import shlex
import shutil
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.core.magic import no_var_expand

import ggnb as gg
from ggnb._cli import commands
from ggnb._cli.arguments import build_parser, parse
from ggnb._cli.mistakes import Parser
from ggnb._widgets.saving import MARK

_SHOWN = (gg.Graph, gg.Trace, gg.Recording, gg.Value, gg.Report)
_BOX = ("ipywidgets.widgets.widget_box", "Box")
_TAKE_EXPRESSIONS = ("show", "check", "audit", "replay", "reduce")


def load_ipython_extension(shell: Any) -> None:
    if hasattr(shell, "kernel"):  # a terminal can show only the text
        formatter = shell.display_formatter.mimebundle_formatter
        for kind in _SHOWN:
            formatter.for_type(kind, _bundle)
        formatter.for_type_by_name(*_BOX, _box_bundle)

    @no_var_expand  # type: ignore[untyped-decorator]
    def ggnb(line: str) -> Any:
        return _magic(shell, line)

    ggnb.__doc__ = _parser().format_help()
    shell.register_magic_function(ggnb, "line")


def unload_ipython_extension(shell: Any) -> None:
    formatter = shell.display_formatter.mimebundle_formatter
    for kind in _SHOWN:
        if formatter.type_printers.get(kind) is _bundle:
            formatter.pop(kind)
    for printers in (formatter.type_printers, formatter.deferred_printers):
        for kind in [kind for kind, printer in printers.items() if printer is _box_bundle]:
            del printers[kind]
    shell.magics_manager.magics["line"].pop("ggnb", None)


def _bundle(obj: Any) -> Any:
    return gg.show(obj)._repr_mimebundle_()


def _box_bundle(box: Any) -> Any:
    """A box's own output, marked for the save hook if a debugger is in it."""
    bundle = box._repr_mimebundle_()
    return (bundle, dict(MARK)) if isinstance(bundle, dict) and _holds_debugger(box) else bundle


def _holds_debugger(widget: Any) -> bool:
    from ggnb._widgets.widget import Debugger

    children = getattr(widget, "children", ())
    return isinstance(widget, Debugger) or any(map(_holds_debugger, children))


class _Parser(Parser):
    """Its errors are IPython's, which show no traceback."""

    def __init__(self, **options: Any) -> None:
        fixed = functools.partial(argparse.HelpFormatter, width=88)  # the same text everywhere
        super().__init__(formatter_class=fixed, allow_abbrev=False, **options)

    def refuse(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\n{self.format_usage().strip()}")


def _parser() -> Parser:
    description = (
        "Each command gives its result, so `run = %ggnb load run.ggtrace` keeps it. "
        "`%ggnb COMMAND --help` lists its options. $name and {expression} are filled in. "
        f"For {', '.join(_TAKE_EXPRESSIONS)}, FILE may be a Python expression, "
        "and for diagnose a variable."
    )
    return build_parser(_Parser(prog="%ggnb", description=description))


def _magic(shell: Any, line: str) -> Any:
    words = _words(shell, line)
    try:
        args = parse(_parser(), words)
    except SystemExit:  # the help has been printed
        return None
    if words[0] in _TAKE_EXPRESSIONS:
        args.file = _subject(shell, args.file)
        args.reference = _subject(shell, args.reference) if args.reference else None
    if words[0] == "diagnose":  # its FILE or --against may be a variable
        args.file = shell.user_ns.get(args.file, args.file)
        args.reference = shell.user_ns.get(args.reference, args.reference)
    return commands.run(args)


def _words(shell: Any, line: str) -> list[str]:
    """Split as a shell would, then fill in variables, so that a value with spaces is one word."""
    command, _, rest = line.strip().partition(" ")
    words = [] if command in ("", "help") else [command]
    subject, *flags = re.split(r" (?=--|-o )", rest.strip(), maxsplit=1)
    if command in _TAKE_EXPRESSIONS and subject[:1] not in "-'\"${":
        words, rest = [command, subject], "".join(flags)
    try:
        words += [shell.var_expand(word) for word in shlex.split(rest)]
    except ValueError as error:
        raise UsageError(f"{error}: {line}") from None
    if command == "record":
        return _with_program_apart(words)
    if command in ("load", *_TAKE_EXPRESSIONS) and words[-2:-1] == ["--"]:
        del words[-2]  # it stands before the file, not before a program
    return words or ["--help"]


def _with_program_apart(words: list[str]) -> list[str]:
    """In `--keep GLOB PROGRAM`, the program is no second glob."""
    for at, word in enumerate(words[:-2]):
        if word == "--keep" and "--" not in words[:at] and shutil.which(words[at + 2]):
            return [*words[:at], f"--keep={words[at + 1]}", *words[at + 2 :]]
    return words


def _subject(shell: Any, text: str) -> Any:
    """A variable's value, else a file's name, else an expression's value."""
    if text in shell.user_ns:
        return shell.user_ns[text]
    if text.startswith("hf://") or os.path.exists(os.path.expanduser(text)):
        return text
    try:
        return shell.ev(text)
    except (NameError, SyntaxError) as error:
        raise UsageError(f"{text!r} is no file, and as Python it fails: {error}") from None
