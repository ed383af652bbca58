"""What porters get wrong, in files from llama.cpp's own converter, run by real llama.cpp."""

import json
from typing import NamedTuple

import numpy as np
import pytest

import ggnb as gg
from ggnb._cli import main
from support import models, zoo
from support.runs import completion
from support.zoo import runs
from support.zoo.editing import key, swapped, tensor

AS_TEXT = sorted(range(32), key=str)


class Case(NamedTuple):
    model: str
    edits: list
    kind: str
    place: str  # the first finding's node, or its op
    words: str
    long: bool = False


def experts(order, layer=""):
    return [
        tensor(f"{layer}ffn_{part}_exps.weight", lambda w: w[order])
        for part in ("gate", "up", "down")
    ]


def exchanged(a, b, count):
    return [{a: b, b: a}.get(n, n) for n in range(count)]


def mla_exchanged(model):
    for name in [name for name in model.tensors if "attn_k_b" in name]:
        k, v = name, name.replace("k_b", "v_b")
        model.tensors[k], model.tensors[v] = model.tensors[v].mT, model.tensors[k].mT


def by_head(w):
    """Q, K and V of each of four heads side by side, as GPT-NeoX's checkpoint has them."""
    return w.reshape(3, 4, 16, *w.shape[1:]).swapaxes(0, 1).reshape(w.shape)


def regrouped(w):
    """The middle two of the last four heads of 16 rows exchanged."""
    return np.concatenate([w[:-48], w[-32:-16], w[-48:-32], w[-16:]])


def split_by_turns(model):
    for gate in [name for name in model.tensors if "gate_exps" in name]:
        up = gate.replace("gate", "up")
        both = np.concatenate([model.tensors[gate], model.tensors[up]], axis=1)
        model.tensors[gate], model.tensors[up] = both[:, ::2], both[:, 1::2]


def copied(source, target):
    return lambda model: model.tensors.update({target: model.tensors[source]})


def in_rows(rows, factor):
    return lambda w: np.where(np.isin(np.arange(len(w)), rows), w.T * factor, w.T).T


CASES = {
    "experts sorted as text": Case(
        "qwen3_moe_32", experts(AS_TEXT), "weight-order", "blk.0.ffn_gate_exps.weight",
        "in the order 0, 1, 10, 11, 12, 13, 14, 15, …, sorted as text",
    ),
    "two experts exchanged": Case(
        "mixtral", experts([0, 2, 1, 3]), "weight-order", "blk.0.ffn_gate_exps.weight",
        "experts 1 and 2 are exchanged",
    ),
    "an expert twice": Case(
        "olmoe", experts([0, 1, 1, 3], "1."), "weight-order", "blk.1.ffn_gate_exps.weight",
        "expert 2 is a copy of expert 1",
    ),
    "experts' biases exchanged": Case(
        "gpt_oss", [tensor("ffn_up_exps.bias", lambda b: b[[1, 0, 2, 3]])], "weight-order",
        "blk.0.ffn_up_exps.bias", "experts 0 and 1 are exchanged",
    ),
    "the router's rows exchanged": Case(
        "qwen3_moe", [tensor("1.ffn_gate_inp.weight", lambda w: w[[3, 1, 2, 0]])], "weight-order",
        "blk.1.ffn_gate_inp.weight", "experts 0 and 3 are exchanged",
    ),
    "one expert scaled": Case(
        "mixtral", [tensor("0.ffn_up_exps.weight", in_rows([2], 1.01))],
        "weight", "blk.0.ffn_up_exps.weight", "in expert 2, where it is scaled by 1.01",
    ),
    "one expert lost": Case(
        "qwen2_moe", [tensor("2.ffn_down_exps.weight", in_rows([0], 0))],
        "weight", "blk.2.ffn_down_exps.weight", "in expert 0, where it is zero",
    ),
    "experts' gate for up": Case(
        "mixtral", [swapped("ffn_gate_exps.weight", "ffn_up_exps.weight")], "weight-swap",
        "blk.0.ffn_gate_exps.weight", "swapped",
    ),
    "top-k not normalised": Case(
        "deepseek_v3", [key("expert_weights_norm", False)], "router", "SCALE",
        "deepseek2.expert_weights_norm=bool:true",
    ),
    "needlessly normalised": Case(
        "deepseek_v2", [key("expert_weights_norm", True)], "router", "SCALE", "does not normalise"
    ),
    "gating function": Case(
        "deepseek_v3", [key("expert_gating_func", 1)], "router", "SOFT_MAX",
        "deepseek2.expert_gating_func=int:2",
    ),
    "experts' scale missing": Case(
        "deepseek_v3", [key("expert_weights_scale", None)], "router", "DIV",
        "deepseek2.expert_weights_scale=float:2.5",
    ),
    "no groups": Case(
        "deepseek_v3", [key("expert_group_count", None), key("expert_group_used_count", None)],
        "router", "ARGSORT", "selects from the best 1 of 2 groups",
    ),
    "no selection bias": Case(
        "deepseek_v3", [tensor("exp_probs_b.bias", lambda b: None)], "router", "ARGSORT",
        "e_score_correction_bias to select",
    ),
    "too many experts": Case(
        "mixtral", [key("expert_used_count", 3)], "router", "ARGSORT", "expert_used_count=int:2"
    ),
    "too few experts": Case(
        "mixtral", [key("expert_used_count", 1)], "hyperparameter", "llama.expert_used_count",
        "expert_used_count=int:2",
    ),
    "a scale's key is missing": Case(
        "granite", [key("attention.scale", None)], "parameter", "FLASH_ATTN_EXT",
        "granite.attention.scale=float:0.1",
    ),
    "YaRN context": Case(
        "qwen3_yarn", [key("rope.scaling.original_context_length", 256)], "parameter", "ROPE",
        "qwen3.rope.scaling.original_context_length=int:64",
    ),
    "A negated": Case(
        "mamba", [tensor("ssm_a", np.negative)], "weight-scale", "blk.0.ssm_a", "negated"
    ),
    "A negated, long": Case(
        "mamba", [tensor("ssm_a", np.negative)], "weight-scale", "blk.0.ssm_a", "negated", long=True
    ),
    "A left as its logarithm": Case(
        "mamba2", [tensor("ssm_a", lambda a: np.log(-a))], "weight", "blk.0.ssm_a",
        "store -exp(backbone.layers.0.mixer.A_log)",
    ),
    "a decay's bias, long": Case(
        "qwen3_next", [tensor("2.ssm_dt.bias", lambda b: b + 0.01)], "weight-offset",
        "blk.2.ssm_dt.bias", "+ 0.01", long=True,
    ),
    "sinks lost": Case(
        "gpt_oss", [tensor("attn_sinks.weight", np.zeros_like)], "weight",
        "blk.0.attn_sinks.weight", "all zero",
    ),
    "MLA's parts exchanged": Case(
        "deepseek_v2", [mla_exchanged], "weight-swap", "blk.0.attn_k_b.weight", "other's part"
    ),
    "QKV in head order": Case(
        "gpt_neox", [tensor("attn_qkv.weight", by_head), tensor("attn_qkv.bias", by_head)],
        "weight-order", "blk.0.attn_qkv.weight", "mis-ordered",
    ),
    "columns in another order": Case(
        "qwen2", [tensor("ffn_down.weight", lambda w: np.roll(w, 32, axis=1))], "weight-order",
        "blk.0.ffn_down.weight", "columns are in blocks of 32, ordered [2, 0, 1]",
    ),
    "heads not reordered in the columns": Case(
        "qwen35_moe", [tensor("ssm_out.weight", lambda w: regrouped(w.T).T)], "weight-order",
        "blk.0.ssm_out.weight", "columns are not reordered",
    ),
    "heads not reordered in a convolution": Case(
        "qwen35_moe", [tensor("ssm_conv1d.weight", regrouped)], "weight-order",
        "blk.0.ssm_conv1d.weight", "ordered [0, 1, 2, 3, 4, 6, 5, 7]",
    ),
    "a fault beside reordered heads": Case(
        "qwen35_moe", [tensor("ssm_norm.weight", lambda w: w + 1)], "weight-offset",
        "blk.0.ssm_norm.weight", "subtract 1",
    ),
    "gate and up split by turns": Case(
        "olmoe", [split_by_turns], "weight-order", "blk.0.ffn_gate_exps.weight", "in halves"
    ),
    "two layers' experts": Case(
        "olmoe", [swapped("0.ffn_gate_exps.weight", "2.ffn_gate_exps.weight")], "weight-swap",
        "blk.0.ffn_gate_exps.weight", "swapped",
    ),
    "needlessly tied": Case(
        "qwen2", [copied("token_embd.weight", "output.weight")], "weight-swap", "output.weight",
        "where lm_head.weight belongs",
    ),
    "another layer's bias": Case(
        "deepseek_v3", [copied("blk.1.exp_probs_b.bias", "blk.2.exp_probs_b.bias")], "weight-swap",
        "blk.2.exp_probs_b.bias", "holds model.layers.1.",
    ),
    "RoPE factors inverted": Case(
        "llama3", [tensor("rope_freqs.weight", np.reciprocal)], "weight", "rope_freqs.weight",
        "reciprocal",
    ),
    "no norm has its 1": Case(
        "gemma2", [tensor("ffn_norm.weight", lambda w: w - 1)], "weight-offset",
        "blk.0.ffn_norm.weight", "store model.layers.0.pre_feedforward_layernorm.weight + 1",
    ),
    "a needless 1": Case(
        "llama", [tensor("ffn_norm.weight", lambda w: w + 1)], "weight-offset",
        "blk.0.ffn_norm.weight", "subtract 1",
    ),
    "a scale not folded in one layer": Case(
        "falcon_h1", [tensor("1.attn_k.weight", lambda w: w / 0.6)], "weight-scale",
        "blk.1.attn_k.weight", "store model.layers.1.self_attn.k_proj.weight × 0.6",
    ),
    "a scale not folded": Case(
        "falcon_h1", [tensor("ffn_gate.weight", lambda w: w / 0.9)], "weight-scale",
        "blk.0.ffn_gate.weight", "gate_proj.weight × 0.9",
    ),
    "a part's scale folded wrongly": Case(
        "falcon_h1", [tensor("2.ssm_in.weight", in_rows(range(256, 272), 2))], "weight",
        "blk.2.ssm_in.weight", "0.252 from row 256",
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_one_cause_is_named(case, tmp_path):
    report = runs.compared(case.model, tmp_path, *case.edits, long=case.long)
    first, *others = report.findings
    assert first.kind == case.kind, report
    assert case.place in (first.node, first.op), report
    assert case.words in str(first), report
    # What follows from a wrong key may be left unexplained, but it gets no other cause.
    assert {finding.kind for finding in others} <= {"unexplained"}, report
    assert not others or first.kind == "hyperparameter", report


def test_exchanged_experts_that_no_token_uses(tmp_path):
    run = runs.recorded(zoo.gguf("qwen3_moe_32"), tmp_path)
    used = {id for trace in run for id in trace["ffn_moe_topk-1"].numpy().flat}
    a, b, *_ = sorted(set(range(32)) - used)
    report = runs.compared("qwen3_moe_32", tmp_path, *experts(exchanged(a, b, 32), "1."))
    (finding,) = report.findings
    assert (finding.kind, finding.layer) == ("weight-order", 1)
    assert f"experts {a} and {b} are exchanged" in finding.message


@pytest.mark.parametrize("reference", [zoo.gguf, zoo.checkpoint])
def test_the_order_of_experts_in_a_file(reference, tmp_path):
    path = runs.edited("qwen3_moe_32", tmp_path, *experts(AS_TEXT))
    (finding,) = gg.compare(path, reference("qwen3_moe_32")).findings
    assert (finding.kind, finding.count) == ("weight-order", 9)
    assert "sorted as text" in finding.message


def test_experts_that_are_renumbered_with_their_router_are_no_fault(tmp_path):
    order = [2, 0, 3, 1]
    edits = [*experts(order), tensor("ffn_gate_inp.weight", lambda w: w[order])]
    assert runs.compared("mixtral", tmp_path, *edits).ok


def test_a_window_that_is_longer_than_the_prompt(tmp_path):
    reference = gg.from_transformers(zoo.model("gemma3", sliding_window=512), prompt=runs.SHORT)
    reports = []
    for window in (512, 4096):
        path = runs.edited("gemma3", tmp_path, key("attention.sliding_window", window))
        reports.append(gg.compare(runs.recorded(path, tmp_path), reference))
    assert reports[0].ok
    (finding,) = reports[1].findings
    assert (finding.kind, finding.node) == ("hyperparameter", "gemma3.attention.sliding_window")
    assert finding.fix == "Try --override-kv gemma3.attention.sliding_window=int:512"


def test_a_key_that_the_command_overrides_counts_as_the_run_had_it(tmp_path):
    wrong = ("--override-kv", "llama.context_length=int:300,llama.rope.freq_base=float:1e4")
    for flags, kinds in [(wrong, ["hyperparameter", "parameter"]), ((), [])]:
        run = gg.record(completion("-n", "1", *flags), out=tmp_path / "run.ggtrace")
        report = gg.compare(run, gg.from_transformers(models.small_llama_folder(), like=run))
        assert [finding.kind for finding in report.findings] == kinds, report


@pytest.mark.parametrize(
    ("name", "edit", "verdict", "words"),
    [
        ("granite", key("logit_scale", 2.0), "findings", "logits_scaling is 4"),
        ("gemma3", key("rope.freq_base", None), "findings", "rope_theta is 1000000"),
        ("granite", key("attention.scale", None), "incomplete", "attention_multiplier (0.1)"),
        ("gemma2", tensor("ffn_norm.weight", lambda w: 2 * w), "findings", "scaled by 2"),
        ("mamba", tensor("ssm_a", np.negative), "findings", "negated"),
        ("gpt_oss", tensor("attn_sinks.weight", np.zeros_like), "findings", "all zero"),
        ("llama", tensor("attn_output.weight", np.transpose), "findings", "transposed"),
        ("llama", tensor("ffn_up.weight", lambda w: w * 3**0.5), "incomplete", "scaled by 1.73205"),
        ("llama3", tensor("rope_freqs.weight", lambda w: None), "findings", "rope_freqs.weight"),
    ],
)
def test_a_file_against_its_folder(name, edit, verdict, words, tmp_path):
    report = gg.compare(runs.edited(name, tmp_path, edit), zoo.checkpoint(name))
    assert report.verdict == verdict, report
    assert words in repr(report)


def test_a_weight_without_a_partner_leaves_the_report_incomplete(tmp_path):
    def add_ones(model):
        model.tensors["rope_freqs.weight"] = np.ones(8)

    run = runs.recorded(runs.edited("llama", tmp_path, add_ones), tmp_path)
    report = gg.compare(run, runs.reference("llama"))
    assert report.verdict == "incomplete"
    assert "paired with rope_freqs.weight" in report.notes[0]
    assert gg.compare(run, runs.reference("llama"), pairs={"rope_freqs.weight": None}).ok


def test_a_known_difference_is_accepted(tmp_path, capsys):
    run, reference = runs.recorded(zoo.gguf("falcon"), tmp_path), runs.reference("falcon")
    (finding,) = gg.compare(run, reference, accept=["op:attn*", "mask"]).findings
    report = gg.compare(run, reference, accept="op:ffn_gelu-*")
    assert (report.verdict, report.findings, report.accepted) == ("ok", [], [finding])
    assert "Accepted: Wrong op · ffn_gelu-0" in repr(report)
    with pytest.raises(gg.Error, match=r"no finding is of the kind 'opp'.*op"):
        gg.compare(run, reference, accept="opp")
    for command in ("compare", "diagnose"):
        arguments = [command, str(run.path), "--hf", str(zoo.checkpoint("falcon")), "--json"]
        assert main([*arguments, "--accept", "op", "--accept", "router:*"]) == 0
        assert [f["kind"] for f in json.loads(capsys.readouterr().out)["accepted"]] == ["op"]


def test_a_patched_graph_is_not_blamed_for_its_files_key(tmp_path):
    run = runs.recorded(runs.edited("llama", tmp_path, key("rope.freq_base", 500.0)), tmp_path)
    mended = gg.run(run[0].graph, patch={"*": {"freq_base": 1e4}})
    report = gg.compare(mended, runs.reference("llama"))
    assert report.ok, report
    assert any("rope.freq_base is 500" in note for note in report.notes)
