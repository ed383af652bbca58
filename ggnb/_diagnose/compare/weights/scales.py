"""Judges a LoRA's scale, from what fits in each of its weights."""

import math
import shlex
from collections.abc import Iterator, Sequence
from pathlib import PurePath

import numpy as np

from ggnb._analysis import topology
from ggnb._base.errors import printable
from ggnb._base.words import counted
from ggnb._core import Error, Trace
from ggnb._core.provenance import Provenance
from ggnb._diagnose.compare import tolerances as tol
from ggnb._diagnose.compare.buffers import values_of
from ggnb._diagnose.compare.mismatch import Mismatch, parameter_patch
from ggnb._diagnose.compare.numbers import literal, simplest
from ggnb._diagnose.compare.weights.merging import Scale
from ggnb._diagnose.compare.weights.pairing import Pairing
from ggnb._diagnose.findings import Ledger
from ggnb._diagnose.kinds import CompareKind as Kind
from ggnb._formats.load import load
from ggnb.ops._arithmetic import SCALE

_ALPHA = "adapter.lora.alpha"


def enter_scales(ledger: Ledger, pairing: Pairing) -> None:
    sound = (pair for pair in pairing.pairs.values() if not pair.deviation)
    scales = [scale for pair in sound for scale in pair.scales if math.isfinite(scale.chance)]
    if not scales:
        return
    files = _adapter_files(scales[0].weight.trace)
    adapters: dict[str | float, list[Scale]] = {}
    for scale in scales:
        path = _path_of(scale, files)
        adapters.setdefault(path or scale.adapter.scale, []).append(scale)
    for key, own in adapters.items():
        path = key if isinstance(key, str) else None
        for group in _agreeing(own):
            ratio, slack = _pooled(group)
            if abs(ratio - 1) > slack:
                fault = _fault(group, own, path, files.get(path or ""))
                ledger.add((Kind.LORA_SCALE, key, ratio), fault)
            else:
                _enter_fitting(ledger, group, path, slack)


def _agreeing(scales: Sequence[Scale]) -> Iterator[list[Scale]]:
    """Splits the scales into as few groups as fit one ratio each."""
    rest = list(scales)
    while rest:
        ratios, slacks = np.array([(scale.ratio, scale.slack) for scale in rest]).T
        near = abs(ratios - ratios[:, None]) <= slacks + np.minimum(slacks, slacks[:, None])
        best = near[np.argmax(near.sum(axis=1))]
        yield [scale for scale, inside in zip(rest, best, strict=True) if inside]
        rest = [scale for scale, inside in zip(rest, best, strict=True) if not inside]


def _pooled(scales: Sequence[Scale]) -> tuple[float, float]:
    """The ratio that fits them all, and how far from the truth it may be."""
    ratios, chances, biases = np.array([(t.ratio, t.chance, t.bias) for t in scales]).T
    precisions = chances**-2.0
    slack = tol.SIGMAS / math.sqrt(precisions.sum()) + np.average(biases, weights=precisions)
    return float(np.average(ratios, weights=precisions)), float(slack)


def _enter_fitting(ledger: Ledger, scales: Sequence[Scale], path: str | None, slack: float) -> None:
    name = f"the LoRA {printable(PurePath(path).name)}" if path else "a LoRA"
    weights = counted(len(scales), "weight")
    if slack > tol.SCALE_UNSEEN:
        ledger.incomplete(
            f"{name} changes {weights} too little, beside their rounding, to check its scale",
            "Use a finer type for the model, and merge the reference in f32.",
        )
        return
    within = f", to within {slack:.0%}" if slack > tol.SCALE_ROUGH else ""
    used = literal(scales[0].adapter.scale)
    ledger.notes.append(f"The reference has {name} merged into {weights} at scale {used}{within}.")


def _fault(
    scales: Sequence[Scale], everywhere: Sequence[Scale], path: str | None, file: Trace | None
) -> Mismatch:
    first, (ratio, slack) = scales[0], _pooled(scales)
    trace, adapter = first.weight.trace, first.adapter
    right = 0.0
    if abs(ratio) > slack:
        # The round number is alpha, which is the scale times the rank.
        rank = adapter.b.ne[0]
        right = simplest(ratio * adapter.scale * rank, slack * abs(adapter.scale) * rank) / rank
    about = "about " if right and slack > tol.SCALE_ROUGH * abs(ratio) else ""
    used = f"has scale {literal(adapter.scale)}"
    if adapter.times > 1:
        used = f"is applied {adapter.times} times, for a scale of {literal(adapter.scale)}"
    text = f"the LoRA on {first.weight.name} {used}; {about}{literal(right)} fits the reference"
    if len(scales) < len(everywhere):
        fix = (
            f"That holds for {len(scales)} of the adapter's {len(everywhere)} weights, so no one "
            "scale fits. Check how they were converted, and what was merged."
        )
    elif not right:
        fix = (
            "If the model has this adapter merged in, it is applied twice: run without it. "
            "If not, the reference lacks it: compare with the merged model."
        )
    elif adapter.times == 1:
        fix = _rescaled(right / adapter.scale, first, path, file)
    elif abs(ratio * adapter.times - 1) <= slack * adapter.times:
        fix = "Give the adapter once."
    else:
        fix = "Give the adapter once, with that scale."
    nodes = [scale.adapter.node for scale in scales if scale.weight.trace is trace]
    fault = Mismatch(trace, Kind.LORA_SCALE, nodes[:1], text, fix, repeats=nodes[1:])
    fault.rank = (topology.places(trace.graph)[adapter.node],)
    if all(node.op == SCALE.name and node.params["s"] == adapter.scale for node in nodes):
        fault.patch = parameter_patch(trace, nodes, {"s": right})
    return fault


def _rescaled(ratio: float, scale: Scale, path: str | None, file: Trace | None) -> str:
    """llama.cpp's scale is the user's times alpha / rank, or the user's alone without an alpha."""
    alpha = file.metadata.get(_ALPHA, 0.0) if file else None
    if path is None or not isinstance(alpha, int | float):
        how = f"with --lora-scaled or {_ALPHA}"
        return f"Multiply the adapter's scale by {literal(ratio)}, {how}."
    rank = scale.adapter.b.ne[0]
    alpha = alpha or rank
    flag = printable(shlex.quote(f"{path}:{literal(ratio * scale.adapter.scale * rank / alpha)}"))
    return (
        f"Load it with --lora-scaled {flag} (in older releases, a space for the colon), "
        f"or set its {_ALPHA} to {literal(ratio * alpha)}."
    )


def _adapter_files(trace: Trace) -> dict[str, Trace]:
    """The adapters among the files that the program opened, where they can still be read."""
    found = {}
    for path in (Provenance.of(trace.metadata).model_paths or [])[1:]:
        try:
            file = load(path)
        except Error:
            continue
        if file.metadata.get("adapter.type") == "lora":
            found[path] = file
    return found


def _path_of(scale: Scale, files: dict[str, Trace]) -> str | None:
    """Adapters share their tensors' names, so the values tell which file it is from."""
    b = scale.weight.trace[scale.adapter.b]
    for path, file in files.items():
        named = b.name in file.graph.index.by_name
        if named and np.array_equal(values_of(file[b.name]), values_of(b)):
            return path
    return None
