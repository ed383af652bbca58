"""`gg.diagnose`: all the tools on one run, an evaluation at a time."""

import contextlib
import dataclasses
import os
import shutil
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ggnb._capture import record_options
from ggnb._capture.follow import Follower, Leader
from ggnb._capture.launch import NothingRecorded
from ggnb._capture.live import LiveRecording
from ggnb._capture.mistakes import check_prompt
from ggnb._capture.transformers import Pretrained, require_torch
from ggnb._core import Error, Finding, Gap, Report, Trace, Value, counted
from ggnb._core.progress import progress
from ggnb._diagnose.accepting import accepting, rules_of
from ggnb._diagnose.audit import Audit
from ggnb._diagnose.check import Check
from ggnb._diagnose.compare import Comparison
from ggnb._diagnose.echoes import without_echoes, without_symptoms
from ggnb._diagnose.findings import amended, combined
from ggnb._diagnose.subject import Subject, subject_of
from ggnb._diagnose.tool import Tool, in_turn
from ggnb._formats.ggtrace.recording import Recording
from ggnb._formats.guard import PathLike, check_output
from ggnb._formats.kinds import Kind, kind_of

_FORESEEN = (Error, OSError, MemoryError)  # any other exception is a fault in ggnb
_TO_THE_END = "Let the diagnosis come to its end, or keep the recording (-o) and diagnose that."
_A_SERVER = "Interrupt a server once it has answered its requests."


def diagnose(
    command_or_run: Any,
    hf: Any = None,
    reference: Any = None,
    accept: Any = (),
    *,
    out: PathLike | None = None,
    evaluations: int | Iterable[int] | None = None,
    prompt: str | Sequence[int] | None = None,
    trust_remote_code: bool = False,
) -> Report:
    """Check, audit and compare a whole run, and give the findings with the root cause first.

    command_or_run: a command, which is recorded and judged while it runs; or a Recording, a Trace
        or the path of one.
    hf: a transformers model to compare with, as `gg.from_transformers` takes it, with `prompt` and
        `trust_remote_code`.
    reference: or else another run to compare with, as `gg.compare` takes it.
    accept: findings to set aside, as in `gg.compare`; those of any tool.
    out: keep the command's recording in this file. Otherwise only the evaluations with findings
        and the last few stay readable.
    evaluations: only the first so many, not counting warm-ups; or those with these numbers.

    Ctrl-C stops the command and gives the report so far, which is "ok" only if the program was
    idle. It never is when a tool fails; the others then go on, and the recording is kept.
    """
    diagnosis = Diagnosis(hf, reference, prompt, trust_remote_code, accept)
    if _is_command(command_or_run):
        return diagnosis.of_command(command_or_run, out, evaluations)
    if out is not None:
        raise Error("diagnose: out= keeps a command's recording, but this is a run already.")
    return diagnosis.of_run(command_or_run, evaluations)


class Diagnosis:
    """Feeds the tools. Whatever goes wrong with one is entered in `gaps`, and the rest go on.

    announce: is given the first finding as soon as there is one, unless the report is next anyway.
    """

    def __init__(
        self,
        hf: Any,
        reference: Any,
        prompt: Any,
        trust_remote_code: bool,
        accept: Any = (),
        announce: Callable[[Finding], None] | None = None,
    ) -> None:
        if hf is not None and reference is not None:
            raise Error("diagnose compares with either hf= or reference=, but got both.")
        self.hf, self.reference, self.rules = hf, reference, rules_of(accept)
        self.prompt, self.trust_remote_code = prompt, trust_remote_code
        self.tools: dict[str, Tool] = {}
        self.failed: set[str] = set()
        self.gaps: list[Gap] = []
        self.own_fault = False
        self.interrupted = False
        self.done = 0  # evaluations that every tool has had, or that could not be read
        self.unreadable = 0
        self.leader: Leader | None = None
        self.announce = announce
        self._faults: dict[str, int] = {}  # how many each tool had when it was last asked
        self._loading: list[Callable[[], object]] = []  # the steps that compare still needs
        self._has_more: Callable[[], bool] = lambda: True  # evaluations to judge

    def of_command(
        self, command: Any, out: PathLike | None, evaluations: Any, output: str = "capture"
    ) -> Report:
        argv = record_options.arguments(command)
        check_prompt(self.prompt, self.hf is not None, argv)
        other = self.reference.path if isinstance(self.reference, Recording) else self.reference
        if isinstance(out, str | os.PathLike) and isinstance(other, str | os.PathLike):
            check_output(out, Kind.GGTRACE, [other])
        title = Path(argv[0]).name
        with Leader(argv, out, evaluations=evaluations, output=output, fused=True) as leader:
            self.leader, recording = leader, leader.recording
            self._follow(title, leader)
            leader.end()
            if leader.interrupted:
                has_worked = not all(map(recording.about.warmup, range(len(recording))))
                self.interrupted |= not (has_worked and leader.was_idle())
            title = recording.about.computed_by() or title
            return self._report(title, len(recording), _whole(recording))

    def of_run(self, run: Any, evaluations: Any) -> Report:
        check_prompt(self.prompt, self.hf is not None)
        if isinstance(run, LiveRecording) and run.running and evaluations is None:
            self._follow(run.about.title, Follower(run))
            return self._report(run.about.title, len(run), _whole(run))
        subject = subject_of("diagnose", run)
        if evaluations is not None:
            subject = subject.only(evaluations)
        title, count = subject.title, len(subject) + len(subject.warmups)
        self._has_more = lambda: self.done < count
        self._judge(title, subject.source, subject.visit(), count, subject.focus)
        return self._report(title, count, subject)

    def _follow(self, title: str, follower: Follower) -> None:
        recording, follower.meanwhile = follower.recording, self._load_more
        self._has_more = lambda: recording.running or self.done < len(recording)
        self._judge(title, recording, follower)

    def _judge(
        self,
        title: str,
        source: Sequence[Trace],
        numbers: Iterable[int],
        total: int | None = None,
        focus: Value | None = None,
    ) -> None:
        try:
            self.tools = {"check": Check(title, focus), "audit": Audit(title, focus)}
            if self.hf is not None:
                self._loading = [require_torch, self._load_reference]
            elif self.reference is not None:
                self._attempt("compare", self._load_reference)
            traces = self._traces(source, progress(numbers, "evaluations", total))
            self._attempt("reading", self._feed, traces)
        except KeyboardInterrupt:
            self.interrupted = True

    def _load_more(self) -> bool:
        """One step towards the model that `hf` names, if any is left. Each takes seconds."""
        if not self._loading:
            return False
        self._attempt("compare", self._loading.pop(0))
        if "compare" in self.failed:
            self._loading.clear()
        return True

    def _load_reference(self) -> None:
        self.failed.add("compare")  # unless it gets to the end
        reference = self.reference
        if self.hf is not None:
            reference = Pretrained(self.hf, self.prompt, trust_remote_code=self.trust_remote_code)
        self.tools["compare"] = Comparison(reference)
        self.failed.remove("compare")

    def _traces(self, source: Sequence[Trace], numbers: Iterable[int]) -> Iterator[Trace]:
        for number in numbers:
            try:
                yield source[number]
            except Error as error:
                if not self.unreadable:
                    missing = f"evaluation {number} is the first that cannot be read"
                    self.gaps.append(Gap(missing, str(error)))
                self.unreadable += 1
                self.done += 1

    def _feed(self, traces: Iterable[Trace]) -> None:
        """check and audit need not wait for the reference, but run only one evaluation ahead."""
        waiting: list[Trace] = []
        for trace in in_turn(traces):
            waiting.append(trace)
            self._give(trace, "check", "audit")
            if self._loading and trace.warmup:
                continue
            if self._loading:
                self._tell_first()
            while self._load_more():
                pass
            while waiting:
                self._give(waiting.pop(0), "compare")
                self.done += 1
            if self._has_more() or self.hf is not None:
                self._tell_first()

    def _give(self, trace: Trace, *names: str) -> None:
        for name in names:
            if name in self.tools and name not in self.failed:
                self._attempt(name, self.tools[name].feed, trace)

    def _tell_first(self) -> None:
        if not self.announce:
            return
        faults = {name: n for name, tool in self.tools.items() if (n := tool.fault_count())}
        if faults == self._faults:
            return
        self._faults = faults
        reports = {name: self._attempt(name, self.tools[name].report) for name in faults}
        so_far = _merged("", {name: found for name, found in reports.items() if found is not None})
        if findings := accepting(so_far, self.rules).findings:
            self.announce(findings[0])
            self.announce = None

    def _attempt(self, name: str, step: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return step(*arguments)
        except NothingRecorded:
            raise
        except Exception as error:
            self._enter(name, error)
            return None

    def _enter(self, name: str, error: Exception) -> None:
        cause = str(error) or "Out of memory."
        if not isinstance(error, _FORESEEN):
            self.own_fault = True
            traceback.print_exception(error)
            cause = f"This is a fault in ggnb itself, so please report it: {error!r}."
        if not any(gap.missing == f"{name} failed" for gap in self.gaps):
            self.gaps.append(Gap(f"{name} failed", cause))
        self.failed.add(name)
        if self.leader:
            self.leader.keep()

    def _reports(self) -> dict[str, Report]:
        """A tool that has failed may still have findings from before."""
        reports = {}
        for name, tool in self.tools.items():
            try:
                report = self._attempt(name, tool.report)
            except KeyboardInterrupt:
                self.gaps.append(Gap(f"{name} was interrupted", _TO_THE_END))
                continue
            if report is None:
                continue
            if report.checked or report.findings or name not in self.failed:
                reports[name] = report
        return reports

    def _report(self, title: str, count: int, subject: Subject | None) -> Report:
        losses: list[Gap] = []
        notes: list[str] = []
        if subject is not None:
            with contextlib.suppress(Error):  # it is unreadable, which `gaps` has already
                losses, notes = subject.losses, subject.notes
        reports = {name: amended(report, losses) for name, report in self._reports().items()}
        gaps = list(self.gaps)
        if self.done < count:
            missing = f"of {counted(count, 'recorded evaluation')}, the last {count - self.done:,}"
            gaps.append(Gap(f"{missing} had not been judged yet", _TO_THE_END))
        elif self.interrupted:
            missing = f"the run was interrupted after {counted(count, 'evaluation')}"
            gaps.append(Gap(missing, f"{_TO_THE_END} {_A_SERVER}"))
        elif self.leader and self.leader.interrupted:
            after = counted(count, "evaluation")
            notes = [f"You ended the run after {after}, while the program was idle.", *notes]
        report = _merged(title, reports)
        if self.leader:  # first, since a long list of notes is cut when it is printed
            report = dataclasses.replace(report, notes=[*self.leader.notes(), *report.notes])
        report = accepting(amended(report, gaps, notes), self.rules)
        return dataclasses.replace(report, about=report.about._replace(own_fault=self.own_fault))


def _merged(title: str, reports: dict[str, Report]) -> Report:
    if "check" in reports and "audit" in reports:
        reports["check"] = without_symptoms(reports["check"], reports["audit"])
    if "check" in reports and "compare" in reports:
        reports["compare"] = without_echoes(reports["compare"], reports["check"])
    return combined(f"diagnosis of {title}", reports)


def _whole(recording: Recording) -> Subject | None:
    """For its notes and losses. What was released is none, having been judged."""
    if not recording:
        return None
    return dataclasses.replace(subject_of("diagnose", recording), released=0)


def _is_command(given: Any) -> bool:
    """Words are. A path is if it names a program, and a string also if it has arguments."""
    if isinstance(given, list | tuple):
        return not any(isinstance(item, Trace) for item in given)
    if not isinstance(given, str | os.PathLike):
        return False
    path = Path(os.path.expanduser(given))
    if os.path.exists(path):  # some file systems make every file executable
        return bool(shutil.which(path.absolute())) and kind_of(path) is Kind.OTHER
    if isinstance(given, str) and "\n" in given.strip():
        with contextlib.suppress(Error):  # a program's output need not close its quotes
            if shutil.which(record_options.arguments(given)[0]):
                return True
        raise Error(
            f"diagnose: the text that starts with {given.split()[0][:80]!r} is no command that can "
            "be run. If it is a program's output, save it in a file, and give that file's path."
        )
    words = record_options.arguments(given)
    return len(words) > 1 or shutil.which(words[0]) is not None
