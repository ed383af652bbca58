"""Judges what the program really computed, where that is not what stepping gave."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from ggnb._analysis.measures import nmse
from ggnb._core import (
    Error,
    Provenance,
    Strided,
    Tensor,
    Trace,
    counted,
    listed,
    printable,
)
from ggnb._core.rerun import Group, Outcome, Rerun, elements_of
from ggnb._diagnose.audit.arithmetic import Arithmetic, Setting
from ggnb._diagnose.audit.group import Mismatch, Replay
from ggnb._diagnose.findings import Fault, Ledger, Rank
from ggnb._diagnose.kinds import AuditKind
from ggnb._diagnose.wording import number
from ggnb._formats.ggtrace.store import interruption

_NAMED = 3  # a longer group is named by its ends
# By the start of a backend's name. ROCm and MUSA are builds of the CUDA backend.
_SWITCHES = {
    "CPU": "GGML_CPU_DISABLE_FUSION=1",
    "CUDA": "GGML_CUDA_DISABLE_FUSION=1",
    "ROCm": "GGML_CUDA_DISABLE_FUSION=1",
    "MUSA": "GGML_CUDA_DISABLE_FUSION=1",
    "Vulkan": "GGML_VK_DISABLE_FUSION=1",
    "MTL": "GGML_METAL_FUSION_DISABLE=1",
    "Metal": "GGML_METAL_FUSION_DISABLE=1",
    "OpenCL": "GGML_OPENCL_DISABLE_FUSION=1",
    "SYCL": "GGML_SYCL_ENABLE_FUSION=0",
    "CANN": "GGML_CANN_OPERATOR_FUSION=0",
}
_IT_OR_EARLIER = "It, or a node before it,"
_UNJUDGED = {
    Outcome.CUSTOM_OP: "a custom op may have side effects, so the evaluation was run only once",
    Outcome.UNREADABLE: "it writes memory that cannot be read back, so it was run only once",
    Outcome.UNFINISHED: "the stepped run finished, but not the undisturbed run or its recording",
    Outcome.UNEXPLAINED: "the undisturbed run differs, and no fused group accounts for it",
    Outcome.RACE: "two undisturbed runs of the same inputs gave different results",
    Outcome.UNREPEATABLE: "two stepped runs of the same inputs gave different results",
    Outcome.CALLBACK: "the program's eval callback changed the undisturbed run",
}


class Fusion:
    """Follows an audit from evaluation to evaluation, and enters what it finds in the ledger."""

    def __init__(self, ledger: Ledger, backend: str, focus: Tensor | None) -> None:
        self.ledger, self.backend, self.focus = ledger, backend, focus
        self.outcomes: Counter[Outcome] = Counter()
        self.stepped_only = 0  # recorded evaluations that were not run again

    def visit(
        self, trace: Trace, matched: Mapping[Tensor, Arithmetic], wrong: Collection[Tensor]
    ) -> None:
        """`matched` and `wrong` are the nodes of the stepped run that passed and that failed."""
        if not trace.graph.nodes:
            return
        last, cut = trace.graph.nodes[-1], interruption(trace)
        try:
            rerun = trace.store.rerun()
        except Error as error:
            self._skip(trace, last, str(error).removesuffix("."))
            return
        if rerun is None:
            self.stepped_only += not cut and any(node.backend for node in trace.graph.nodes)
            return
        outcome = self._judge(trace, rerun, matched, wrong)
        self.outcomes[outcome] += 1
        if self.focus or outcome not in _UNJUDGED:
            return
        is_race = outcome in (Outcome.RACE, Outcome.UNREPEATABLE)
        if is_race and wrong:
            return  # the wrong node's own finding tells of it
        if is_race and rerun.parted and _on_cpu(trace):
            self._flag_race(trace, rerun, rerun.parted)
        else:
            by_choice = outcome is Outcome.UNFINISHED and cut is not None and cut.intended
            self._skip(trace, last, _UNJUDGED[outcome], by_choice=by_choice)

    def notes(self) -> Iterator[str]:
        if self.focus:
            return
        if self.stepped_only:
            yield (
                "Fused kernels were not judged, because recording runs each node alone. "
                "To judge them, record with fused=True or --fused."
            )
        counts = []
        if same := self.outcomes[Outcome.SAME]:
            counts.append(f"{counted(same, 'evaluation')} gave the same bits")
        if narrowed := self.outcomes[Outcome.NARROWED]:
            counts.append(f"{counted(narrowed, 'evaluation')} differed in fused groups")
        if counts:
            yield f"Run again undisturbed, {listed(counts)}."

    def _judge(
        self,
        trace: Trace,
        rerun: Rerun,
        matched: Mapping[Tensor, Arithmetic],
        wrong: Collection[Tensor],
    ) -> Outcome:
        """The runs must part at a group that was given what stepping gave it."""
        parted_at_group: bool | None = None
        provenance = Provenance.of(trace.metadata)
        for group in rerun.groups:
            if self.focus and self.focus not in group.nodes:
                continue
            try:
                replay = Replay(trace, group, Setting.of(provenance, group.nodes[0]), self.backend)
                is_same = replay.has_stepped_results()
                if parted_at_group is None and (group.overwritten or not is_same):
                    parted_at_group = replay.has_stepped_operands()
                if any(node in wrong for node in group.nodes):
                    continue  # it is wrong without fusion too
                self._flag_overwriting(trace, group)
                if not is_same:
                    self._flag_result(trace, replay, matched)
            except Error as error:
                self._skip(trace, group.nodes[0], str(error).removesuffix("."))
        if rerun.outcome is Outcome.NARROWED and not parted_at_group:
            return Outcome.UNEXPLAINED
        return rerun.outcome

    def _flag_result(
        self, trace: Trace, replay: Replay, matched: Mapping[Tensor, Arithmetic]
    ) -> None:
        likeness = ("result", *_pattern(replay.group))
        if miss := replay.mismatch(matched, thorough=likeness not in self.ledger.faults):
            self._flag(trace, replay.group, likeness, _wrong_result(trace, miss))

    def _flag_overwriting(self, trace: Trace, group: Group) -> None:
        if not group.overwritten:
            return
        victim, excerpts = next(iter(group.overwritten.items()))
        before, after = (elements_of(victim, excerpt).numpy() for excerpt in excerpts)
        if before.shape != after.shape:
            raise Error("the recording of what it overwrote is damaged")
        changed = (before != after) & ~(np.isnan(before) & np.isnan(after))
        label = trace.graph.index.label(victim)
        is_source = any(victim is root for root, _ in group.operands)
        whose = "their source" if is_source else "another tensor,"
        symptom = (
            f"overwrite {counted(int(changed.sum()), 'element')} of {whose} {label}, "
            f"which is still needed (NMSE {nmse(after, before):.0e})"
        )
        self._flag(trace, group, ("overwrites", *_pattern(group)), symptom)

    def _flag(self, trace: Trace, group: Group, likeness: tuple[str, ...], symptom: str) -> None:
        rank = _rank(trace, group.nodes[0])
        fault = Fault(trace, AuditKind.FUSED_KERNEL, group.nodes, "", rank=rank)
        if self.ledger.add(likeness, fault) is not fault:
            return
        backend = printable(group.nodes[0].backend or "CPU")
        fault.text = f"{_members(trace, group)}, fused on {backend}, {symptom}.{_effect(trace)}"
        switch = _switch(backend)
        fault.fix = f"Set {switch}." if switch else f"Turn off the {backend} backend's fusion."

    def _flag_race(self, trace: Trace, rerun: Rerun, parted: Tensor) -> None:
        node, who = (rerun.unsteady[0], "It") if rerun.unsteady else (parted, _IT_OR_EARLIER)
        text = (
            f"{trace.graph.index.label(node)} is not repeatable: {_UNJUDGED[rerun.outcome]}. "
            f"{who} has a race or uses memory that is not its own."
        )
        fix = (
            "Run with one thread: a race then goes away. "
            f"Set {_SWITCHES['CPU']} to see whether the node is in a fused kernel."
        )
        kind, rank = AuditKind.RACE, _rank(trace, node)
        fault = Fault(trace, kind, [node], text, fix, title="Unrepeatable result", rank=rank)
        self.ledger.add("race", fault)

    def _skip(self, trace: Trace, node: Tensor, reason: str, *, by_choice: bool = False) -> None:
        missing = f"fusion was not judged: {reason}"
        self.ledger.skip(trace, node, missing, by_choice=by_choice)
        if by_choice or self.ledger.faults:  # a fault may be why, as with the NaN that it makes
            return
        switches = {_switch(node.backend) for node in trace.graph.nodes if node.backend}
        unfused = listed(sorted(filter(None, switches))) or "its backend's fusion turned off"
        remedy = f"See whether the program, unrecorded, does the same with {unfused}."
        self.ledger.incomplete(missing, remedy)


def _rank(trace: Trace, node: Tensor) -> Rank:
    return trace.evaluation or 0, trace.graph.index.of[node]


def _switch(backend: str) -> str | None:
    return next((switch for name, switch in _SWITCHES.items() if backend.startswith(name)), None)


def _on_cpu(trace: Trace) -> bool:
    """There the order of every sum is fixed. A GPU's atomic sums round differently in each run."""
    return all(node.backend == "CPU" or node.alias or node.is_leaf for node in trace.graph.nodes)


def _pattern(group: Group) -> tuple[str, ...]:
    return (group.nodes[0].backend or "", *(node.op for node in group.nodes))


def _members(trace: Trace, group: Group) -> str:
    first, *_, last = labels = [trace.graph.index.label(node) for node in group.nodes]
    if len(labels) <= _NAMED:
        return listed(labels)
    ops = printable(" + ".join(node.op for node in group.nodes))
    return f"The nodes from {first} to {last}, which are {ops}"


def _wrong_result(trace: Trace, miss: Mismatch) -> str:
    name = printable(trace.graph.index.name(miss.node))
    example = f"one is {number(miss.actual, 6)}, not {number(miss.expected, 6)}"
    if np.isfinite(miss.nmse):
        example = f"NMSE {miss.nmse:.0e}; {example}"
    share = f"{miss.wrong:,} of {counted(miss.size, 'element')}"
    return f"give a wrong result in {share} of {name} ({example})"


def _effect(trace: Trace) -> str:
    """A sentence on how far the last output is from the stepped run's, if that is known."""
    output = trace.graph.outputs[-1].owner
    if output.over or not trace.store.has(output):
        return ""
    if (real := trace.store.left_in_memory(output)) is None:
        return ""
    error = nmse(Strided(real, output.layout).numpy(), trace.store.strided(output).numpy())
    name = printable(trace.graph.index.name(output))
    if not np.isfinite(error):
        return ""
    return f" Against a run node by node, {name} has NMSE {error:.0e}."
