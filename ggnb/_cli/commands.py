"""What each command does. Results go to stdout, and everything else to stderr."""

import contextlib
import json
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ggnb as gg
from ggnb._capture.record_options import named_files
from ggnb._core.report import Report
from ggnb._formats.guard import check_output
from ggnb._formats.kinds import Kind, kind_to_save


def version(args: Namespace) -> int:
    print(f"ggnb {gg.__version__}")
    return 0


def record(args: Namespace) -> int:
    """Exits as the program did."""
    from ggnb._capture.record import NothingRecorded

    try:
        recording = gg.record(
            args.program,
            out=args.out,
            keep=args.keep,
            layers=_layers(args),
            evaluations=args.evaluations,
            max_size=args.max_size,
            mode=args.mode,
            embed_weights=args.embed_weights,
            output="inherit",
        )
    except NothingRecorded as error:
        if not error.returncode:
            raise
        _say(f"ggnb: {error}")
        return _shell_status(error.returncode)
    _say(f"ggnb: {recording!r}")
    return _shell_status(recording.returncode or 0)


def print_(args: Namespace) -> int:
    from ggnb._formats.load import evaluations
    from ggnb._formats.log_writer import log_lines

    options = {"edge": args.edge, "precision": args.precision}
    options |= {"verbose": False} if args.terse else {}
    if args.evaluation == "all":
        traces: Any = (t for t in evaluations(args.file, weights=args.weights) if not t.warmup)
    else:
        traces = [_one_trace(args)]
    for trace in traces:
        sys.stdout.writelines(log_lines(trace, *args.names, style=args.style, **options))
    return 0


def dot(args: Namespace) -> int:
    if args.out:
        check_output(args.out, kind_to_save(Path(args.out)), _inputs(args))
    options = {"layers": _layers(args), "direction": args.direction}
    options |= {"fold": True} if args.fold else {}
    with _scratch_file() as scratch:
        if args.program:
            first = 1 if args.evaluation is None else None
            gg.record(
                args.program, out=scratch, mode="structure", evaluations=first, output="stderr"
            )
            args.file = scratch
        if args.out:
            gg.save(_one_trace(args), args.out, **options)
        else:
            sys.stdout.write(gg.to_dot(_one_trace(args), **options))
    return 0


def html(args: Namespace) -> int:
    from ggnb._widgets.page import write_page

    check_output(args.out, Kind.PAGE, _inputs(args))
    write_page(_whole(args), args.out)
    return 0


def check(args: Namespace) -> int:
    _check_reproduction(args)
    return _conclude(gg.check(_whole(args)), args)


def audit(args: Namespace) -> int:
    _check_reproduction(args)
    return _conclude(gg.audit(_whole(args), backend=args.backend), args)


def compare(args: Namespace) -> int:
    _check_reproduction(args)
    subject = _whole(args)
    reference = _transformers(subject, args) if args.hf else _opened(args.reference)
    return _conclude(gg.compare(subject, reference), args)


def diagnose(args: Namespace) -> int:
    from ggnb._diagnose.combine import combined

    _check_reproduction(args, args.out)
    with _scratch_file() as scratch:
        out = args.out or scratch
        run = gg.record(args.program, out=out, evaluations=args.evaluations, output="stderr")
        reports = {"check": gg.check(run), "audit": gg.audit(run)}
        if args.hf:
            reports["compare"] = gg.compare(run, _transformers(run, args))
        return _conclude(combined(f"diagnosis of {Path(args.program[0]).name}", reports), args)


def _inputs(args: Namespace, *more: str | None) -> list[str]:
    given = [vars(args).get(name) for name in ("file", "weights", "reference", "hf")]
    return [*filter(None, (*given, *more)), *named_files(args.program)]


def _check_reproduction(args: Namespace, recording: str | None = None) -> None:
    """Refuse its paths before the work starts, not after."""
    if args.reproduce:
        path, inputs = Path(args.reproduce), _inputs(args, recording)
        check_output(path, kind := kind_to_save(path), inputs)
        if kind is Kind.GGTRACE:
            check_output(path.with_suffix(".ipynb"), Kind.NOTEBOOK, inputs)


def _conclude(report: Report, args: Namespace) -> int:
    print(json.dumps(report.to_dict()) if args.json else repr(report))
    if args.reproduce and report.findings:
        gg.save(report.findings[0], args.reproduce)
    if not report.findings and not report.checked:
        return 2
    return int(bool(report.findings or (args.strict and report.unchecked)))


def _transformers(subject: Any, args: Namespace) -> Any:
    with contextlib.redirect_stdout(sys.stderr):
        return gg.from_transformers(
            args.hf, like=subject, prompt=args.prompt, trust_remote_code=args.trust_remote_code
        )


def _one_trace(args: Namespace) -> gg.Trace:
    """Says which evaluation it chose, and anything amiss with the file."""
    trace = gg.load(args.file, evaluation=args.evaluation, weights=args.weights)
    if trace._notes or (args.evaluation is None and len(trace._recording or ()) > 1):
        _say(f"ggnb: {trace!r}")
    return trace


def _whole(args: Namespace) -> Any:
    if args.evaluation is None:
        return _opened(args.file, args.weights)
    return gg.load(args.file, evaluation=args.evaluation, weights=args.weights)


def _opened(file: str, weights: str | None = None) -> Any:
    """A Recording, or for any other kind of file its Trace."""
    from ggnb._formats.load import evaluations

    traces = evaluations(file, weights=weights)
    return traces if isinstance(traces, gg.Recording) else traces[0]


@contextlib.contextmanager
def _scratch_file() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="ggnb-") as folder:
        yield Path(folder, "run.ggtrace")


def _layers(args: Namespace) -> list[int] | None:
    return [n for span in args.layers for n in span] if args.layers else None


def _shell_status(returncode: int) -> int:
    return 128 - returncode if returncode < 0 else returncode


def _say(text: str) -> None:
    print(text, file=sys.stderr)
