"""The `ggnb` command."""

import io
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence

from ggnb._cli import commands
from ggnb._cli.arguments import build_parser, parse
from ggnb._core import Error

_UNUSABLE = 2


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    args = parse(build_parser(), sys.argv[1:] if argv is None else list(argv))
    try:
        status = _record(args) if args.run is commands.record else _run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as after `| head`; Python would complain again while exiting
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (Error, OSError, MemoryError) as error:
        print(f"ggnb: {str(error) or 'out of memory'}", file=sys.stderr)
        return _UNUSABLE


def _run(args: Namespace) -> int:
    report = commands.run(args)
    if report is None:
        return 0
    if not report.findings and not report.checked:
        return _UNUSABLE
    return 1 if report.findings or (args.strict and report.unchecked) else 0


def _record(args: Namespace) -> int:
    """Exits as the program did."""
    from ggnb._capture.record import NothingRecorded

    try:
        recording = commands.run(args)
        message, code = repr(recording), recording.returncode or 0
    except NothingRecorded as error:
        if not error.returncode:
            raise
        message, code = str(error), error.returncode
    print(f"ggnb: {message}", file=sys.stderr)
    return 128 - code if code < 0 else code
