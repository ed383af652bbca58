"""`%load_ext ggnb`: ggnb's objects show as widgets, and `%ggnb` is there."""

import argparse
import os
import shlex
from collections.abc import Callable
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.core.magic import no_var_expand

import ggnb as gg

_SHOWN = (gg.Graph, gg.Trace, gg.Recording, gg.Value, gg.Report)


def load_ipython_extension(shell: Any) -> None:
    if hasattr(shell, "kernel"):  # a terminal can show only the text
        for kind in _SHOWN:
            shell.display_formatter.mimebundle_formatter.for_type(kind, _bundle)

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
    shell.magics_manager.magics["line"].pop("ggnb", None)


def _bundle(obj: Any) -> Any:
    return gg.show(obj)._repr_mimebundle_()


class _Helped(Exception):
    """The help has been printed, and there is nothing more to do."""


class _Parser(argparse.ArgumentParser):
    """Does not exit, which in a notebook would be a traceback."""

    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=_fixed_width, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\n{self.format_usage().strip()}")

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        raise _Helped


def _fixed_width(prog: str) -> argparse.HelpFormatter:
    return argparse.HelpFormatter(prog, width=88)  # the same text on every machine


def _parser() -> _Parser:
    parser = _Parser(
        prog="%ggnb",
        description="Each command gives its result, so `run = %ggnb load run.ggtrace` keeps it. "
        "`%ggnb COMMAND --help` lists its options. $name and {expression} are filled in.",
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, text: str) -> Callable[..., Any]:
        return commands.add_parser(name, help=text, description=text).add_argument

    add = command("record", "run a ggml program and record it: record -o FILE -- PROGRAM ...")
    add("-o", "--out", default="run.ggtrace", metavar="FILE", help="the file to write")
    add("--keep", action="append", metavar="GLOB", help="keep only these nodes' values")
    add("--layers", type=int, nargs="+", metavar="N", help="keep only these layers' values")
    add("--evaluations", type=int, metavar="N", help="record only the first N")
    add("--max-size", metavar="SIZE", help="stop recording at this size, such as 500MB")
    add("--mode", choices=("full", "structure", "flight"), default="full", help="what to keep")
    add("--embed-weights", action="store_true", help="copy the weights into the file")
    add("--no-wait", dest="wait", action="store_false", help="return at once, and watch it grow")
    add("program", nargs=argparse.REMAINDER, help="the program and its arguments, after --")

    add = command("load", "open a recording, model, log or other file")
    add("source", metavar="FILE")
    add("--evaluation", type=int, metavar="N", help="which evaluation of a recording")
    add("--weights", metavar="GGUF", help="where a recording's model file is now")

    add = command("check", "look for NaN, Inf and overflow in a file or Python expression")
    add("subject", metavar="FILE|EXPRESSION")

    add = command("show", "open the debugger on a file or Python expression")
    add("subject", metavar="FILE|EXPRESSION")
    add("--select", metavar="TENSOR", help="the name or index of the tensor to open")
    add("--colour", metavar="NAME", help="op, largest, headroom, nonfinite, error, time or backend")
    add("--reference", metavar="FILE|EXPRESSION", help="what to show differences from")
    return parser


def _magic(shell: Any, line: str) -> Any:
    parser = _parser()
    try:
        options = vars(parser.parse_args(_words(shell, line)))
    except _Helped:
        return None
    match options.pop("command"):
        case "record":
            program = options.pop("program")
            return gg.record(program[1:] if program[:1] == ["--"] else program, **options)
        case "load":
            return gg.load(options.pop("source"), **options)
        case "check":
            return gg.check(_subject(shell, options["subject"]))
        case "show":
            select, reference = options["select"], options["reference"]
            return gg.show(
                _subject(shell, options["subject"]),
                select=int(select) if select and select.lstrip("-").isdecimal() else select,
                colour=options["colour"],
                reference=reference and _subject(shell, reference),
            )
    return parser.print_help()


def _words(shell: Any, line: str) -> list[str]:
    """Split as a shell would, then fill in variables, so that a value with spaces is one word."""
    command, _, rest = line.strip().partition(" ")
    subject, dashes, flags = rest.strip().partition(" --")
    whole = command in ("check", "show") and subject[:1] not in "-'\"${"  # it may be an expression
    try:
        words = shlex.split(dashes + flags if whole else rest)
    except ValueError as error:
        raise UsageError(f"{error}: {line}") from None
    filled = [shell.var_expand(word) for word in words]
    return [command] * bool(command and command != "help") + [subject] * whole + filled


def _subject(shell: Any, text: str) -> Any:
    """A variable, else a file, else an expression."""
    if text in shell.user_ns:
        found = shell.user_ns[text]
    elif text.startswith("hf://") or os.path.exists(os.path.expanduser(text)):
        found = text
    else:
        try:
            found = shell.ev(text)
        except (NameError, SyntaxError) as error:
            raise UsageError(f"{text!r} is no file, and as Python it fails: {error}") from None
    if not isinstance(found, str | os.PathLike):
        return found
    trace = gg.load(found)
    return trace._recording if isinstance(trace._recording, gg.Recording) else trace
