"""What each command does. Results go to stdout, and everything else to stderr."""

from __future__ import annotations  # naming a class of ggnb's would import it

import contextlib
import json
import os
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ggnb as gg
from ggnb._base.assets import built
from ggnb._base.errors import printable, require
from ggnb._capture.mistakes import check_prompt
from ggnb._capture.record_options import named_files
from ggnb._capture.take import Take
from ggnb._formats.guard import check_output, replacing
from ggnb._formats.kinds import Kind, kind_of, kind_to_save

_TOUR = "01-tour.ipynb"


def run(args: Namespace) -> Any:
    """The command's result, if it has one. A bad output path is refused before the work starts."""
    given = (args.file, args.weights, args.reference, args.hf)
    inputs = [path for path in given if isinstance(path, str | os.PathLike)]
    inputs += named_files(args.program)
    if args.out and args.run in (dot, html, profile, reduce):
        kind = Kind.PAGE if args.run is html else kind_to_save(Path(args.out))
        check_output(args.out, kind, inputs)
    if args.out and args.run is replay:
        check_output(args.out, Kind.GGTRACE, inputs)
    if args.reproduce:
        path, inputs = Path(args.reproduce), [*inputs, args.out] if args.out else inputs
        check_output(path, kind := kind_to_save(path), inputs)
        if kind is Kind.GGTRACE:
            check_output(path.with_suffix(".ipynb"), Kind.NOTEBOOK, inputs)

    result = args.run(args)
    if args.run is record or not isinstance(result, gg.Report):
        return result
    if not args.notebook:
        print(json.dumps(result.to_dict()) if args.json else result)
    if args.reproduce and result.findings:
        found: Any = result.findings[0]
        if args.run is replay and kind_to_save(Path(args.reproduce)) is Kind.PROGRAM:
            found = gg.reduce(found, library=args.library, device=args.device)
        gg.save(found, args.reproduce)
    return result


def version(args: Namespace) -> None:
    print(f"ggnb {gg.__version__}")


def demo(args: Namespace) -> None:
    require("jupyterlab", "ggnb demo", "lab")
    folder = Path(args.dir).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    for source in built("_course", "Install it again with `pip install .`.").iterdir():
        # A copy from an earlier visit may hold the user's work.
        if source.is_file() and not (folder / source.name).exists():
            with replacing(folder / source.name, kind_of(source)) as file:
                file.write(source.read_bytes())
    os.chdir(folder)
    as_root = ["--allow-root"] if os.geteuid() == 0 else []
    landing = f"--LabApp.default_url=/lab/tree/{_TOUR}"
    os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", landing, *as_root, *args.program])


def load(args: Namespace) -> gg.Trace:
    return gg.load(args.file, evaluation=args.evaluation, weights=args.weights)


def show(args: Namespace) -> Any:
    select = args.select
    if select and select.lstrip("-").isdecimal():
        select = int(select)
    reference = _shown(_opened(args.reference))
    return gg.show(_shown(_subject(args)), select=select, colour=args.colour, reference=reference)


def record(args: Namespace) -> gg.Recording | Take:
    """On the command line, the Take whose program has ended."""
    same = ("keep", "evaluations", "max_size", "mode", "embed_weights", "fused")
    options = {name: vars(args)[name] for name in same}
    options["layers"] = _layers(args)
    if args.notebook:
        return gg.record(args.program, out=args.out, wait=args.wait, output="capture", **options)
    take = Take(args.program, args.out, "inherit", **options)
    with take.program.receiving_signals():
        take.program.ended.wait()
    return take


def print_(args: Namespace) -> None:
    from ggnb._formats.load import evaluations
    from ggnb._formats.log_writer import log_lines

    options = {"edge": args.edge, "precision": args.precision}
    if args.terse:
        options["verbose"] = False
    if args.evaluation == "all":
        traces: Any = (t for t in evaluations(args.file, weights=args.weights) if not t.warmup)
    else:
        traces = [_one_trace(args)]
    for trace in traces:
        sys.stdout.writelines(log_lines(trace, *args.names, style=args.style, **options))


def dot(args: Namespace) -> None:
    options = {"layers": _layers(args), "direction": args.direction}
    if args.fold:
        options["fold"] = True
    with _scratch_file() as scratch:
        if args.program:
            first = 1 if args.evaluation is None else None
            args.file = _recorded(args, out=scratch, mode="structure", evaluations=first).path
        if args.out:
            gg.save(_one_trace(args), args.out, **options)
        else:
            sys.stdout.write(gg.to_dot(_one_trace(args), **options))


def html(args: Namespace) -> None:
    from ggnb._widgets.page import write_page

    write_page(_subject(args), args.out)


def check(args: Namespace) -> gg.Report:
    return gg.check(_subject(args))


def audit(args: Namespace) -> gg.Report:
    return gg.audit(_subject(args), backend=args.backend)


def replay(args: Namespace) -> gg.Report:
    from ggnb._diagnose.replay import replay

    return replay(_subject(args), args.library, args.device, args.out)


def reduce(args: Namespace) -> gg.Trace | None:
    from ggnb._diagnose.reduce import reduce_run

    small = reduce_run(_subject(args), args.library, args.device)
    if args.out:
        gg.save(small, args.out)
    if args.notebook:
        return small
    print(repr(gg.audit(small)))
    return None


def profile(args: Namespace) -> gg.Report:
    if args.out and kind_to_save(Path(args.out)) is not Kind.TIMELINE:
        raise gg.Error(f"profile: a timeline's name ends in .json, but -o is {args.out!r}.")
    other = _opened(args.reference)
    if args.evaluation is not None and isinstance(args.reference, str):
        other = gg.load(args.reference, evaluation=args.evaluation)
    report = gg.profile(_subject(args), other)
    if args.out:
        gg.save(report, args.out)
    return report


def compare(args: Namespace) -> gg.Report:
    from ggnb._diagnose.accepting import rules_of

    rules_of(args.accept)  # a mistyped one should not cost the reference's loading
    check_prompt(args.prompt, bool(args.hf))
    subject = _subject(args)
    reference = _transformers(subject, args) if args.hf else _opened(args.reference)
    return gg.compare(subject, reference, accept=args.accept)


def diagnose(args: Namespace) -> gg.Report:
    from ggnb._diagnose.diagnose import Diagnosis

    options = args.hf, args.reference, args.prompt, args.trust_remote_code, args.accept
    diagnosis = Diagnosis(*options, announce=None if args.notebook else _announce)
    with contextlib.redirect_stdout(sys.stderr):  # a model's own code may print
        if not args.program:
            return diagnosis.of_run(_opened(args.file, args.weights), args.evaluations)
        output = "capture" if args.notebook else "stderr"
        return diagnosis.of_command(args.program, args.out, args.evaluations, output)


def _announce(finding: gg.Finding) -> None:
    lines = f"\nggnb: the first finding so far, while the rest is judged:\n{finding}".split("\n")
    print(*map(printable, lines), sep="\n", file=sys.stderr, flush=True)


def _recorded(args: Namespace, **options: Any) -> gg.Recording:
    """The program's text stays apart from the command's result."""
    return gg.record(args.program, output="capture" if args.notebook else "stderr", **options)


def _transformers(subject: Any, args: Namespace) -> gg.Trace:
    with contextlib.redirect_stdout(sys.stderr):
        return gg.from_transformers(
            args.hf, like=subject, prompt=args.prompt, trust_remote_code=args.trust_remote_code
        )


def _one_trace(args: Namespace) -> gg.Trace:
    """Says which evaluation it chose, and anything amiss with the file."""
    trace = load(args)
    if trace.about.notes or (args.evaluation is None and len(trace.about.recording or ()) > 1):
        print(f"ggnb: {trace!r}", file=sys.stderr)
    return trace


def _subject(args: Namespace) -> Any:
    return _opened(args.file, args.weights) if args.evaluation is None else load(args)


def _opened(source: Any, weights: str | None = None) -> Any:
    """All of a recording or a log, or another file's one Trace. A notebook may give an object."""
    from ggnb._formats.load import evaluations

    if not isinstance(source, str | os.PathLike):
        return source
    traces = evaluations(source, weights=weights)
    return traces if isinstance(traces, gg.Recording) or len(traces) > 1 else traces[0]


def _shown(source: Any) -> Any:
    """Of a log, a widget starts from one evaluation."""
    from ggnb._core.evaluations import Evaluations

    if isinstance(source, Evaluations) and not isinstance(source, gg.Recording):
        return source.first()
    return source


@contextlib.contextmanager
def _scratch_file() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="ggnb-") as folder:
        yield Path(folder, "run.ggtrace")


def _layers(args: Namespace) -> list[int] | None:
    return [n for span in args.layers for n in span] if args.layers else None
