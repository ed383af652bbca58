import json
import subprocess
import sys

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._analysis.measures import nmse
from support import models, needs, rounding, tiny_gguf

_LLAMA_CPP_LOGITS = """
import sys, llama_cpp, numpy
model = llama_cpp.Llama(sys.argv[1], logits_all=True, n_ctx=64, verbose=False)
model.eval(list(map(int, sys.argv[3:])))
numpy.save(sys.argv[2], model.scores[: model.n_tokens])
"""


def logits(source, ids, *, backend="native", rounding="ggml", **options):
    graph = gg.models.llama(gg.load(source), ids, all_logits=True, **options)
    return gg.run(graph, backend=backend, rounding=rounding, keep=())["result_output"].numpy()


def logits_limit(source, ids, **options):
    graph = gg.models.llama(gg.load(source), ids, all_logits=True)
    return rounding.limit(graph["result_output"], rounding="none", **options)


def transformers_logits(folder, ids):
    torch, transformers = needs.module("torch"), needs.module("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


def llama_cpp_logits(path, ids, folder):
    out = folder / "logits.npy"
    subprocess.run([sys.executable, "-c", _LLAMA_CPP_LOGITS, path, out, *map(str, ids)], check=True)
    return np.load(out)


@pytest.fixture(scope="module")
def expected():
    return transformers_logits(models.hub_folder(), models.PROMPT_IDS)


@pytest.fixture(scope="module")
def limit():
    return logits_limit(models.smollm2_gguf("F32"), models.PROMPT_IDS, samples=6)


@pytest.mark.xdist_group("transformers-llama")
def test_smollm2_matches_transformers(backend, expected, limit):
    actual = logits(f"hf://{models.SMOLLM2}", models.PROMPT_IDS, backend=backend, rounding="none")
    assert actual[-1].argmax() == models.PARIS
    limit.check(actual, expected)


@pytest.mark.xdist_group("transformers-llama")
def test_the_limit_on_the_logits_notices_a_small_factor(expected, limit):
    assert limit.used(expected * (1 + 1e-4), expected) > 1


@pytest.mark.xdist_group("transformers-llama")
@pytest.mark.parametrize("flash_attention", [True, False])
def test_ggufs_naming_gives_the_same_model(expected, limit, flash_attention):
    path = models.smollm2_gguf("F32")
    limit.check(logits(path, models.PROMPT_IDS, flash_attention=flash_attention), expected)


def test_q8_0_agrees_with_llama_cpp(tmp_path, backend):
    """Rounding activations to 8 bits magnifies last-digit differences until they are as large as
    that rounding itself, so the yardstick is how far quantisation moves llama.cpp's own logits."""
    ids, path = models.PROMPT_IDS, models.smollm2_gguf("Q8_0")
    theirs = llama_cpp_logits(path, ids, tmp_path)
    unquantised = llama_cpp_logits(models.smollm2_gguf("F16"), ids, tmp_path)
    ours = logits(path, ids, backend=backend, cache_type="f16", flash_attention=False)
    assert ours[-1].argmax() == theirs[-1].argmax() == models.PARIS
    assert nmse(ours, theirs) < nmse(theirs, unquantised)


def test_nodes_have_llama_cpps_names():
    graph = gg.models.llama(gg.load(models.smollm2_gguf("Q8_0")), models.PROMPT_IDS)
    trace = gg.run(graph)
    assert [value.op for value in trace.find("Qcur-0")] == ["MUL_MAT", "RESHAPE", "ROPE"]
    assert trace["l_out-3"].ne == (576, 5, 1, 1)
    assert trace["result_output"].shape == (49152,)
    # From llama-eval-callback's log of this model and prompt, which adds one by one in f32. Only
    # the reference backend gives the product the same 8-bit activations on every CPU.
    queries = trace.find("Qcur-0")[0].tensor
    value = gg.run(queries, backend="reference")[queries]
    rounding.assert_close(value.stats.sum, -83.878036, ops.sum(rounding.alone(value)), sides=1)


def test_a_token_sees_only_those_before_it(tmp_path):
    model, path = tiny_gguf.architectures()["llama-dense"], tmp_path / "tiny.gguf"
    weights = [tensor for tensor in model["tensors"] if tensor["name"].endswith(".weight")]
    tiny_gguf.write(model | {"tensors": weights}, path)
    ours, other = (logits(path, ids, backend="reference") for ids in ([1, 2, 3], [1, 9, 3]))
    assert [np.array_equal(a, b) for a, b in zip(ours, other, strict=True)] == [True, False, False]


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
VARIANTS = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "yarn": ("llama", {"rope_parameters": YARN}),
    "llama3": ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}}),
    "window": ("mistral", {"sliding_window": 3}),
}


def small_model(folder, kind="llama", **settings):
    torch, transformers = needs.module("torch"), needs.module("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 50}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    config = transformers.AutoConfig.for_model(kind, **sizes, **heads, **settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder)
    return folder


@pytest.mark.xdist_group("transformers-llama")
@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_match_transformers(tmp_path, variant):
    kind, settings = VARIANTS[variant]
    folder, ids = small_model(tmp_path, kind, **settings), list(range(3, 20))
    logits_limit(folder, ids).check(logits(folder, ids), transformers_logits(folder, ids))


@pytest.mark.xdist_group("transformers-llama")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "is a 'gpt2' model"),
        ({"num_hidden_layers": 3}, "has no model.layers.2.input_layernorm.weight"),
        ({"num_hidden_layers": 1}, "no use for model.layers.1"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"num_attention_heads": "many"}, "unusable setting"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "'dynamic' is not supported"),
    ],
    ids=str,
)
def test_other_models_are_refused(tmp_path, change, message):
    config = small_model(tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(gg.Error, match=message):
        gg.models.llama(gg.load(tmp_path), [1])


@pytest.mark.parametrize(
    ("ids", "message"),
    [([], "one or more"), ("Hi", "integers"), ([1.5], "integers"), ([49152], "outside the vocab")],
)
def test_bad_token_ids(ids, message):
    with pytest.raises(gg.Error, match=message):
        gg.models.llama(gg.load(models.smollm2_gguf("Q8_0")), ids)
