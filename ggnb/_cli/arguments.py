"""The grammar of `ggnb` and of `%ggnb`."""

import argparse
import re
from collections.abc import Callable
from typing import Any

from ggnb._backends import BACKENDS
from ggnb._capture.record_options import MODES
from ggnb._cli import commands
from ggnb._cli.mistakes import Parser, Refusal, refuse

_MAX_RANGE = 1_000_000
_STATUS = (
    "Exit status: 0 when ok; 1 on a finding (with --strict, also on anything unchecked); "
    "2 when the report is incomplete or the input is unusable; 3 on a fault in ggnb itself."
)


def parse(parser: Parser, argv: list[str]) -> argparse.Namespace:
    """What follows the first `--` is a program to run, untouched, in `.program`."""
    try:
        return _parsed(parser, argv)
    except Refusal as refusal:
        refuse(parser, argv, refusal)


def _parsed(parser: Parser, argv: list[str]) -> argparse.Namespace:
    cut = argv.index("--") if "--" in argv else len(argv)
    args = parser.parse_args(argv[:cut])
    # In a notebook, `record` also takes a program with no `--` before it.
    args.program = [*args.program, *argv[cut:]] if args.program else argv[cut + 1 :]
    if args.version:
        args.run = commands.version
    elif "run" not in args:
        parser.error("choose a command")
    elif args.run is commands.record and not args.program:
        args.parser.error("give the program to run after --")
    elif args.run in (commands.dot, commands.diagnose) and bool(args.file) == bool(args.program):
        args.parser.error("give either FILE, or the program to run after --")
    elif args.run is commands.diagnose:
        _check_diagnose(args)
    elif args.run is commands.compare and bool(args.reference) == bool(args.hf):
        args.parser.error("give either REFERENCE or --hf NAME")
    elif args.program and "--" not in (args.parser.usage or ""):
        args.parser.error("this command runs no program, so nothing may follow --")
    return args


def _check_diagnose(args: argparse.Namespace) -> None:
    if args.file and args.out:
        args.parser.error("-o keeps a program's recording, but FILE is one already")
    if args.program and args.weights:
        args.parser.error("--weights goes with FILE; a program's own weights are found")
    if args.reference and args.hf:
        args.parser.error("give either --against FILE or --hf NAME")


def build_parser(in_notebook: Parser | None = None) -> Parser:
    """The `ggnb` command's parser; or else `in_notebook`, with the commands added to it."""
    parser = in_notebook or Parser(prog="ggnb", description="A debugger for ggml compute graphs.")
    notebook = in_notebook is not None
    parser.add_argument("--version", action="store_true", help="print the version")
    parser.set_defaults(notebook=notebook, program=[], wait=True)
    parser.set_defaults(**dict.fromkeys(("file", "weights", "reference", "hf", "out", "reproduce")))
    subparsers = parser.add_subparsers(metavar="COMMAND", prog=parser.prog)
    parser.commands = subparsers.choices

    def command(name: str, run: Callable[..., Any], summary: str, usage: str = "") -> Parser:
        sub = subparsers.add_parser(
            name, help=summary, description=summary, usage=f"%(prog)s {usage}" if usage else None
        )
        sub.set_defaults(run=run, parser=sub, notebook=notebook)
        return sub

    if notebook:
        sub = command("load", commands.load, "open a recording, model, log or other file")
        _add_file(sub)
        sub.add_argument("--evaluation", type=int, metavar="N", help="by default, the first")

        sub = command("show", commands.show, "open the debugger")
        _add_file(sub)
        sub.add_argument("--evaluation", type=int, metavar="N", help="by default, all")
        sub.add_argument("--select", metavar="TENSOR", help="the name or index of one to open")
        sub.add_argument(
            "--colour", help="op, largest, headroom, nonfinite, error, time or backend"
        )
        sub.add_argument("--reference", metavar="FILE", help="what to show differences from")
    else:
        usage = "[--dir DIR] [-- JUPYTER_OPTION…]"
        sub = command("demo", commands.demo, "open JupyterLab on the tour", usage)
        sub.add_argument("--dir", default="ggnb-course", help="where to copy the notebooks")

    sub = command("record", commands.record, "record a ggml program", "[options] -- CMD…")
    _add_recording(sub)
    if notebook:
        sub.add_argument("--no-wait", dest="wait", action="store_false", help="return at once")
        sub.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

    sub = command("print", commands.print_, "print tensors, by default as llama-eval-callback does")
    _add_file(sub)
    sub.add_argument(
        "names", nargs="*", default=[], metavar="NAME", help="names or globs; by default, all"
    )
    sub.add_argument("--evaluation", type=_evaluation, metavar="N", help="a number, or 'all'")
    sub.add_argument("--style", default="llama", choices=("llama", "ollama", "ggnb", "graph"))
    sub.add_argument("--edge", type=int, metavar="N", help="values shown at each end of an axis")
    sub.add_argument("--precision", type=int, metavar="N", help="digits shown")
    sub.add_argument("--terse", action="store_true", help="in ollama's style, headers only")

    sub = command("dot", commands.dot, "draw the graph", "[options] (FILE | -- CMD…)")
    _add_file(sub, nargs="?")
    sub.add_argument("-o", "--out", help="a .dot, .svg or .png file; by default, DOT on stdout")
    sub.add_argument("--evaluation", type=int, metavar="N")
    _add_layers(sub, "draw only these layers")
    sub.add_argument("--fold", action="store_const", const=True, help="one box for like layers")
    sub.add_argument("--direction", default="TB", choices=("TB", "LR"))

    sub = command("html", commands.html, "write an offline page with the graph and its findings")
    _add_file(sub)
    sub.add_argument("-o", "--out", required=True)
    sub.add_argument("--evaluation", type=int, metavar="N")

    sub = command("check", commands.check, "find where an Inf or NaN was born")
    _add_diagnosis(sub)

    sub = command("audit", commands.audit, "recompute each node from its recorded inputs")
    _add_diagnosis(sub)
    sub.add_argument("--backend", choices=BACKENDS, help="who recomputes every node")

    sub = command("replay", commands.replay, "run a recording on a build of ggml, and audit that")
    _add_diagnosis(sub)
    _add_build(sub, "the CPU")
    sub.add_argument("-o", "--out", help="keep the results in this .ggtrace")

    sub = command("reduce", commands.reduce, "shrink audit's first finding on a build of ggml")
    _add_file(sub)
    sub.add_argument("--evaluation", type=int, metavar="N", help="by default, all but warm-ups")
    _add_build(sub, "the one that the node ran on")
    sub.add_argument("-o", "--out", required=not notebook, help="a .cpp program, or a .ggtrace")

    sub = command("profile", commands.profile, "sum up where a recording's time went")
    _add_file(sub)
    sub.add_argument("reference", nargs="?", metavar="OTHER", help="a run to show differences from")
    sub.add_argument("--evaluation", type=int, metavar="N", help="by default, all but warm-ups")
    sub.add_argument("-o", "--out", help="also write a .json timeline that Perfetto opens")
    sub.set_defaults(strict=False)
    if not notebook:
        sub.add_argument("--json", action="store_true", help="print the tables as JSON")

    sub = command("compare", commands.compare, "find where a run or model parts from a reference")
    _add_diagnosis(sub)
    sub.add_argument("reference", nargs="?", metavar="REFERENCE", help="another run, model or log")
    _add_reference(sub)

    usage = "[--hf NAME | --against FILE] [options] (FILE | -- CMD…)"
    sub = command("diagnose", commands.diagnose, "record, check, audit and compare", usage)
    _add_file(sub, nargs="?")
    _add_report(sub)
    _add_reference(sub)
    sub.add_argument("--against", dest="reference", metavar="FILE", help="a run to compare with")
    sub.add_argument("-o", "--out", help="keep the recording in this file")
    sub.add_argument(
        "--evaluations",
        type=_evaluations,
        metavar="N",
        help="how many, not counting warm-ups, or which, as in 3-5; by default, all",
    )
    return parser


def _add_file(sub: Parser, nargs: str | None = None) -> None:
    sub.add_argument("file", nargs=nargs, metavar="FILE", help="anything that gg.load opens")
    sub.add_argument("--weights", metavar="GGUF", help="where a recording's model now is")


def _add_layers(sub: Parser, help: str) -> None:
    sub.add_argument("--layers", nargs="+", type=_numbers, metavar="N", help=f"{help}, as in 0 3-5")


def _add_recording(sub: Parser) -> None:
    sub.add_argument("-o", "--out", default="run.ggtrace", help="default: %(default)s")
    sub.add_argument(
        "--keep", nargs="+", action="extend", metavar="GLOB", help="keep only these nodes' values"
    )
    _add_layers(sub, "keep values only for these layers")
    sub.add_argument(
        "--evaluations",
        type=_evaluations,
        metavar="N",
        help="how many to record, not counting warm-ups; or which, as in 3-5",
    )
    sub.add_argument("--max-size", metavar="SIZE", help="stop recording at this size, as in 500MB")
    sub.add_argument(
        "--mode",
        default="full",
        choices=MODES,
        help="structure: no values; flight: statistics, and values only where NaN or Inf appears",
    )
    sub.add_argument("--embed-weights", action="store_true", help="copy the weights into the file")
    sub.add_argument(
        "--fused",
        action="store_true",
        help="run each evaluation again undisturbed, so that audit can judge fused kernels",
    )


def _add_diagnosis(sub: Parser) -> None:
    _add_file(sub)
    sub.add_argument("--evaluation", type=int, metavar="N", help="by default, all but warm-ups")
    _add_report(sub)


def _add_report(sub: Parser) -> None:
    if not sub.get_default("notebook"):  # there, the Report itself is the result
        sub.epilog = _STATUS
        sub.add_argument("--json", action="store_true", help="print the report as JSON")
        sub.add_argument("--strict", action="store_true", help="fail if anything is unchecked")
    sub.add_argument(
        "--reproduce",
        metavar="OUT",
        help="save the first finding as a .ggtrace with a notebook, or as a .cpp",
    )


def _add_build(sub: Parser, device: str) -> None:
    sub.add_argument(
        "--library", required=True, metavar="DIR", help="the bin or lib folder of a build of ggml"
    )
    sub.add_argument("--device", metavar="NAME", help=f"such as Vulkan0; by default, {device}")


def _add_reference(sub: Parser) -> None:
    sub.add_argument("--hf", metavar="NAME", help="a transformers model: NAME[@revision] or folder")
    sub.add_argument("--prompt", help="with --hf: the text that the program was given")
    sub.add_argument(
        "--trust-remote-code", action="store_true", help="with --hf: run the model's own code"
    )
    sub.add_argument(
        "--accept",
        action="append",
        default=[],
        metavar="KIND[:GLOB]",
        help="set aside the findings of this kind, on nodes with such names",
    )


def _numbers(text: str) -> list[int]:
    """ "3", "0-2" or "0,4-5"."""
    numbers: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not 0 < len(span) <= _MAX_RANGE:
            raise argparse.ArgumentTypeError(f"{part!r} is not a number or a range such as 3-5")
        numbers += span
    return numbers


def _evaluations(text: str) -> int | list[int]:
    numbers = _numbers(text)
    return numbers[0] if text.isdecimal() else numbers


def _evaluation(text: str) -> int | str:
    if text != "all" and not re.fullmatch(r"-?\d{1,9}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number or 'all'")
    return text if text == "all" else int(text)
