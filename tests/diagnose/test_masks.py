"""`check` and the debugger tell masks by structure, and so agree."""

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._analysis.masks import hidden
from ggnb._widgets.metrics import unexpected
from support import models, recordings

PROBABILITIES = np.tril(np.random.default_rng(0).uniform(0.1, 0.9, (4, 8)))
with np.errstate(divide="ignore"):
    LOGS = np.log(PROBABILITIES)
SCORES = np.random.default_rng(1).standard_normal((4, 8))


def weight(values):
    leaf = ops.tensor(values)
    leaf.flags |= {"weight"}
    return leaf


MADE = {
    "log": lambda: ops.log(ops.tensor(PROBABILITIES)),
    "leaf": lambda: ops.tensor(LOGS),
    "weight": lambda: weight(LOGS),
    "cast": lambda: ops.cast(ops.tensor(np.maximum(LOGS, -1e9)), "f16"),
}
USED = {
    "as the mask": lambda mask: ops.soft_max(ops.tensor(SCORES), mask),
    "added": lambda mask: ops.soft_max(ops.tensor(SCORES) + mask),
    "viewed": lambda mask: ops.top_k(ops.tensor(SCORES) + ops.reshape(mask, (8, 4)), 2),
}


def flagged(trace):
    return [value.name for value in trace if unexpected(value)]


def blamed(trace):
    return [finding.node for finding in gg.check(trace).findings]


@pytest.mark.parametrize("name", ["mask", "prior"])
@pytest.mark.parametrize("used", USED)
@pytest.mark.parametrize("made", MADE)
def test_log_probabilities_are_a_healthy_mask_under_any_name(made, used, name):
    trace = gg.run(USED[used](MADE[made]().named(name)))
    assert np.isneginf(trace[name].numpy()).any()
    assert flagged(trace) == blamed(trace) == []


@pytest.mark.parametrize("made", MADE)
def test_a_name_excuses_no_minus_infinity_that_reaches_a_norm(made):
    summed = ops.tensor(SCORES) + MADE[made]().named("mask")
    trace = gg.run(ops.rms_norm(summed, eps=1e-5).named("normed"))
    assert blamed(trace) == ["mask"]
    assert set(flagged(trace)) == {"mask", "normed"}


@pytest.mark.parametrize("made", MADE)
def test_only_an_input_is_a_mask_without_serving_as_one(made):
    trace = gg.run(ops.tensor(SCORES) + MADE[made]().named("mask"))
    assert flagged(trace) == blamed(trace) == ([] if made == "leaf" else ["mask"])


def test_an_overflow_is_no_mask_though_it_is_named_and_used_as_one():
    sums = ops.sum_rows(ops.tensor([[-3e38, -3e38], [1.0, 1.0]])).named("mask")
    trace = gg.run(ops.exp(sums))
    assert flagged(trace) == blamed(trace) == ["mask"]


def test_a_mask_that_is_gone_before_a_product_does_no_harm():
    mask = ops.tensor(LOGS)
    row = ops.view(mask, (1, 4), nb=mask.nb)
    outputs = [ops.mul_mat(row, row), ops.mul_mat(ops.tensor(SCORES), ops.clamp(mask, -9, 0))]
    trace = gg.run(gg.Graph(*outputs))
    assert flagged(trace) == blamed(trace) == []


def test_stepping_does_not_stop_at_a_mask_whose_use_is_still_to_come():
    trace = gg.run(USED["added"](MADE["log"]().named("prior")), until="prior")
    assert flagged(trace) == []


@pytest.mark.parametrize(("name", "flash"), models.COVERING)
def test_the_masks_of_tiny_models(name, flash):
    recording = recordings.tiny(name, flash)
    assert any(value.complete and value.stats.neg_inf for value in recording.first())
    assert flagged(recording.first()) == blamed(recording) == []


def test_the_constants_that_models_mask_with_hide_and_a_bias_does_not():
    assert hidden(np.array([-np.inf, np.finfo(np.float32).min, -1e9, -65504, -1e4])).all()
    assert not hidden(np.array([0, -30, -2048, np.nan])).any()
