"""The `ggnb` command."""

import atexit
import gc
import io
import os
import signal
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence

from ggnb._base.errors import Error
from ggnb._capture.launch import NothingRecorded
from ggnb._cli import commands
from ggnb._cli.arguments import build_parser, parse

_OK, _FINDINGS, _UNUSABLE, _OUR_FAULT = range(4)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    args = parse(build_parser(), sys.argv[1:] if argv is None else list(argv))
    if argv is None and args.run is not commands.demo:
        _tune_process()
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
    except Exception:  # Python would exit with 1, which says that the run has a fault
        sys.excepthook(*sys.exc_info())
        print("ggnb: this is a fault in ggnb itself. Please report it.", file=sys.stderr)
        return _OUR_FAULT


def _tune_process() -> None:
    """For a process that is ggnb's alone."""
    # NumPy's idle threads would spin on the cores that the program and the kernels need. Programs
    # are started from `os.environ`, which `putenv` leaves as it is.
    if "OPENBLAS_THREAD_TIMEOUT" not in os.environ:
        os.putenv("OPENBLAS_THREAD_TIMEOUT", "18")
    gc.set_threshold(50_000)  # imports and graphs make many objects, and few cycles
    warnings.formatwarning = _plain
    atexit.register(gc.freeze)  # or Python would take every module apart before it exits


def _plain(message: Warning | str, *_: object, **__: object) -> str:
    return f"ggnb: {message}\n"


def _run(args: Namespace) -> int:
    report = commands.run(args)
    if report is None:
        return _OK
    if report.about.own_fault:
        return _OUR_FAULT
    if report.findings or (args.strict and report.checked and report.unchecked):
        return _FINDINGS
    return _OK if report.ok else _UNUSABLE


def _record(args: Namespace) -> int:
    """Exits as the program did."""
    take = commands.run(args)
    if take.is_plain():
        print(f"ggnb: {take.reader.heading()}", file=sys.stderr)
        return _OK
    from ggnb._capture.live import LiveRecording

    try:
        recording = LiveRecording(take).wait()
        message, code = repr(recording), recording.returncode or 0
    except NothingRecorded as error:
        if not error.returncode:
            raise
        message, code = str(error), error.returncode
    print(f"ggnb: {message}", file=sys.stderr)
    return 128 - code if code < 0 else code
