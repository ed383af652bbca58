"""The arithmetics that ggnb knows of but does not follow. What they may explain is unchecked."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ggnb._core import Strided
from ggnb._diagnose.audit import imitation
from ggnb._diagnose.audit.aggregates import GGML_NMSE
from ggnb._diagnose.audit.arithmetic import (
    BF16,
    Arithmetic,
    Family,
    Noise,
    Setting,
    coarser,
    legitimate,
)
from ggnb._diagnose.audit.arithmetic.cpu import in_f16_lanes
from ggnb._diagnose.audit.arithmetic.gpu import batch
from ggnb._diagnose.audit.imitation import Online, Order
from ggnb._diagnose.audit.judge import fit
from ggnb._diagnose.audit.limits import DEVIATIONS
from ggnb._diagnose.audit.measured import measured
from ggnb._diagnose.audit.precision import reproduced
from ggnb._diagnose.audit.texture import Errors
from ggnb._diagnose.isolate import Isolated, dense
from ggnb._diagnose.pieces import pieces
from ggnb.ops import _traits as traits

_CLOSED = (Family.UNKNOWN, Family.SYCL, Family.OPENCL, Family.CANN)
_OUTLIER = 0.15  # of an element and its row's RMS: about 7 deviations at ggml's limit
_AVX512_LANES = 32  # of f16, in one register
_FEWER_LANES = (2, 4, 8, 16)
_FP4, _FP8 = 2.0**-2, 2.0**-4  # unit roundoffs; FP4's scales also clip the largest values


def unmodelled(node: Isolated, result: Strided, setting: Setting, backend: str) -> str | None:
    """Why a result that no legitimate arithmetic gives may still be healthy; else None."""
    type = result.layout.type
    if node.op in traits.SCATTER and setting.gpu and _only_raced_rows_differ(node, result, backend):
        return "it writes some rows twice, and a GPU may keep any part of either"
    if type.integer or type.quantised:
        return None
    errors = Errors(node, result, backend)
    if setting.family in _CLOSED and _are_small(errors):
        return f"it differs slightly, and ggnb does not know all of {setting.backend}'s arithmetic"
    for what, bound in _suspects(node, setting):
        if (
            errors.are_within(bound)
            and errors.are_noise
            and not _has_plainer_cause(errors, setting)
        ):
            return f"it differs by no more than {what} would, which ggnb does not model"
    if (setting.gpu or setting.arm) and _sums_are_biased(errors, setting):
        return "its f16 sums lose much of these terms, and how much depends on the hardware"
    if any(_scores_may_scale(errors, arithmetic) for arithmetic in legitimate(node, setting)):
        return "it is slightly scaled, but it has so few rows that scores in f16 could do that"
    return None


def _scores_may_scale(errors: Errors, arithmetic: Arithmetic) -> bool:
    """A few rows may all err the same way, and then they show no spread to judge the slope by."""
    if not (arithmetic.noise and arithmetic.noise.f16_scores):
        return False
    found = fit(pieces(errors.node, errors.result), arithmetic, errors.backend, whole=False)
    # `swing` is a bound, of which a deviation is about twice the true one.
    return not found.wrong and abs(found.pull) <= DEVIATIONS / 2 * math.sqrt(found.swing)


def _suspects(node: Isolated, setting: Setting) -> Iterator[tuple[str, Arithmetic]]:
    """Each with an arithmetic whose limits are wide enough for it."""
    family = setting.family
    if family is Family.RPC:  # the server says neither what it is nor how it was built
        yield from (("a GPU behind RPC", arithmetic) for arithmetic in coarser(node))
    if family is Family.CPU and setting.old and not setting.arm and not _is_blas(setting):
        yield from (("AVX512-FP16 sums", a) for a in in_f16_lanes(node, _AVX512_LANES))
    if node.op in traits.RECURRENCE and setting.gpu:
        yield "a recurrence on matrix units", Arithmetic("bf16", "none", unit=BF16 / 2)
    if node.op in traits.PRODUCT:
        yield from _products(node, setting)


def _products(node: Isolated, setting: Setting) -> Iterator[tuple[str, Arithmetic]]:
    family, is_remote = setting.family, setting.family is Family.RPC
    weights = node[0].layout.type.name
    if family is Family.CUDA or is_remote:
        takes_fp4 = node.params.get("src_prec") in (None, "q4") and batch(node) > 1
        if weights in ("mxfp4", "nvfp4") and takes_fp4:
            yield "FP4 activations", _bound(Noise(_FP4 * 0.75), shrink=_FP4 / 2)
        if weights == "f8_e4m3":
            yield "FP8 activations", _bound(Noise(_FP8))
    if (family is Family.CPU and setting.arm) or is_remote:
        if weights in ("q4_0", "q8_0", "q4_K", "q6_K"):  # small values may round to 0
            yield "KleidiAI's kernels", _bound(Noise(BF16, rows=True), shrink=1.0)
        elif weights == "f16":
            yield "KleidiAI's kernels", _bound(Noise(BF16))


def _bound(noise: Noise, shrink: float = 0.0) -> Arithmetic:
    return Arithmetic("unmodelled", "none", noise=noise, shrink=shrink, simulated=True)


def _is_blas(setting: Setting) -> bool:
    return setting.backend.upper().startswith("BLAS")


def _has_plainer_cause(errors: Errors, setting: Setting) -> bool:
    """Whether a rounding that no x86 CPU has reproduces the result."""
    is_x86 = setting.family is Family.CPU and not setting.arm
    return is_x86 and reproduced(errors, _FEWER_LANES) is not None


def _only_raced_rows_differ(node: Isolated, result: Strided, backend: str) -> bool:
    if np.diff(np.sort(node[1].numpy())).all():
        return False
    (piece,) = pieces(node, result)
    indices, (_, rows, *matrices) = piece.node[1].numpy()[0], piece.result.layout.ne
    raced = (indices[..., None] == np.arange(rows)).sum(axis=-2) > 1
    raced = np.tile(raced, (matrices[1] // len(raced), matrices[0] // raced.shape[1], 1))
    exact = legitimate(node, Setting("CPU", gpu=False, old=False, arm=False))[0]
    return not measured(piece, exact, backend).wrong[~raced].any()


def _are_small(errors: Errors) -> bool:
    if errors.fit.nmse > GGML_NMSE or not (worst := errors.fit.worst):
        return False
    actual, expected = worst.case.actual, worst.case.expected
    scale = np.abs(expected) + np.sqrt(np.square(expected).mean(axis=-1, keepdims=True))
    return bool((np.abs(actual - expected) <= _OUTLIER * scale + worst.limit).all())


def _sums_are_biased(errors: Errors, setting: Setting) -> bool:
    """Where terms are nearly equal, so are their roundings, and those add up beyond any noise.
    That shows in an imitation, which then fails as well, and by about as much."""
    loosest = legitimate(errors.node, setting)[-1]
    if not (loosest.noise and loosest.noise.f16_sums and errors.are_spread):
        return False
    sample = errors.samples()[0]
    node = loosest.prepare(sample.node)
    if node.op in traits.FLASH_ATTENTION:
        values, _ = imitation.attention(node, loosest.rounding, Online("f16"))
    else:
        lanes = Order("f16", loosest.noise.f16_sums, short_end=True)
        values, _ = imitation.with_short_sums(node, loosest.rounding, lanes)
    bound = replace(loosest, stored=None)
    imitated = sample._replace(result=dense(values.astype(np.float32)))
    ours, theirs = (fit([p], bound, errors.backend, whole=True) for p in (imitated, sample))
    return not ours.ok and np.isfinite(theirs.nmse) and theirs.nmse <= 4 * ours.nmse
