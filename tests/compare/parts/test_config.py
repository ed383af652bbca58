"""GGUF keys against a configuration, and the key behind a parameter."""

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._diagnose.compare.config import effects, keys
from ggnb._diagnose.compare.config.effects import Setting
from support.segments import normal


def model(own):
    """Two scales of equal value, before the first product and after the last."""
    x = ops.scale(ops.tensor(normal(3, 1, 8)), 0.125).named("embd")
    x = ops.mul_mat(ops.tensor(normal(8, 8), name="blk.0.w"), x)
    x = ops.rope(x, ops.tensor(np.arange(3), type="i32")).named("rope-0")
    x = ops.mul_mat(ops.tensor(normal(96, 8), name="output.weight"), x)
    trace = gg.run(ops.scale(x, 0.125).named("logits"))
    trace.metadata = {"general.architecture": "m"} | {f"m.{k}": v for k, v in own.items()}
    return trace


def compared(own, configuration):
    theirs = model({})
    theirs.metadata = configuration
    return keys.compared(model(own), theirs)


@pytest.mark.parametrize(
    ("node", "setting", "flag"),
    [
        ("rope-0", ("freq_base", 1e4, 5e5), "m.rope.freq_base=float:500000"),
        ("rope-0", ("freq_base", 2e4, 5e5), None),
        ("rope-0", ("freq_scale", 1.0, 0.25), "m.rope.scaling.factor=float:4"),
        ("logits", ("s", 0.125, 0.25), "m.logit_scale=float:4"),
        ("embd", ("s", 0.125, 0.25), None),
    ],
)
def test_the_key_behind_a_parameter_goes_by_place(node, setting, flag):
    trace = model({"rope.freq_base": 1e4, "rope.scaling.factor": 1.0, "logit_scale": 8.0})
    fix = effects.fix_for(trace, trace[node].tensor, Setting(*setting))
    assert fix == (flag and f"Try --override-kv {flag}")


ROPE = {"rope_parameters": {"rope_theta": 5e5, "rope_type": "default"}}


@pytest.mark.parametrize(
    ("key", "value", "configuration", "status"),
    [
        ("rope.freq_base", 1e4, ROPE, "CONTRADICTS"),
        ("rope.freq_base", 5e5, {"text_config": ROPE, "rope_theta": 1.0}, "AGREES"),
        ("rope.scaling.type", "yarn", ROPE, "CONTRADICTS"),
        ("expert_count", 8, {"num_experts": 8, "vision_config": {"num_experts": 2}}, "AGREES"),
        ("expert_gating_func", 1, {"scoring_func": "sigmoid"}, "CONTRADICTS"),
        ("attention.head_count_kv", [0, 2], {"num_key_value_heads": 2}, "AGREES"),
        ("attention.head_count_kv", [0, 4], {"num_key_value_heads": 2}, "CONTRADICTS"),
        ("attention.sliding_window", 8, {"sliding_window": None}, "CONTRADICTS"),
        ("attention.rope_pattern", [True], {"no_rope_layers": [0], "n_layer": 1}, "CONTRADICTS"),
        ("feed_forward_length", 96, {"intermediate_size": 144}, "UNSURE"),  # a weight has it
        ("feed_forward_length", 97, {"intermediate_size": 144}, "CONTRADICTS"),
        ("context_length", 2**20, {"n_ctx": 256}, "UNSURE"),
        ("context_length", 512, {"n_ctx": 256}, "CONTRADICTS"),
    ],
)
def test_a_key_against_a_configuration(key, value, configuration, status):
    (entry,) = (e for e in compared({key: value}, configuration) if e.short == key)
    assert entry.status.name == status


@pytest.mark.parametrize("odd", ["text", [], ["a"], [[1]], {"a": 1}, -1, 0, 1e400, True, [0.5]])
def test_a_configuration_may_hold_anything(odd):
    names = "hidden_size n_head rope_parameters text_config layer_types sliding_window factor "
    names += "partial_rotary_factor no_rope_layers activation_sparsity_pattern n_ctx mrope_section"
    own = {"context_length": 7, "attention.sliding_window": 3, "rope.dimension_count": 4}
    for name in names.split():
        entries = compared(own, {"hidden_size": 8, "n_head": 2, "rope_pct": 0.5, name: odd})
        assert all(str(entry).startswith("m.") for entry in entries)
