"""`gg.to_jax` on real models, and lowered for accelerators, which needs none."""

import re

import jax
import numpy as np
import pytest

import ggnb as gg
from ggnb._analysis.measures import nmse
from ggnb._backends.jax.keys import key_of
from support import models, needs, recordings
from support.op_table import CASES, examples


def pytest_generate_tests(metafunc):
    exhaustive = metafunc.config.getoption("--exhaustive")
    if "case" in metafunc.fixturenames:
        metafunc.parametrize("case", list(CASES)[:: 1 if exhaustive else 20])
    if "tiny" in metafunc.fixturenames:
        cases = models.COVERING
        if exhaustive:
            cases = [(name, n % 2 == 0) for n, name in enumerate(models.tiny_models())]
        metafunc.parametrize("tiny", cases, ids=lambda case: f"{case[0]}-{case[1]}")


def lowered(f, inputs=None):
    """The StableHLO for CUDA and TPU. `export` itself refuses a callback to the host."""
    text = jax.export.export(jax.jit(f), platforms=["cuda", "tpu"])(inputs, f.weights).mlir_module()
    code = re.sub(r"(?m)^#loc.*", "", text)
    assert not re.findall(r"stablehlo\.(?:custom_call|send|recv|infeed|outfeed)\b.*", code)
    # Attributes, such as the numbers of axes, are i64 in any program. Values must not be.
    values = re.sub(r"\w+ = dense<[^>]*> : tensor<\w+>", "", code)
    assert not re.findall(r".*tensor<\w*(?:f64|i64)>.*", values)
    return code


def inputs_of(trace):
    leaves = (leaf for leaf in trace.graph.leaves if "input" in leaf.flags)
    known = (trace[leaf] for leaf in leaves if trace[leaf].complete)
    return {f"{value.name}#{value.index}": value.numpy() for value in known}


def test_a_tiny_model_lowers(tiny):
    trace = recordings.tiny(*tiny).first()
    lowered(gg.to_jax(trace), inputs_of(trace))


@pytest.mark.parametrize("rounding", [None, "ggml"])
def test_smollm2_lowers_to_a_few_layers(rounding):
    trace = recordings.smollm2("Q4_K_M").first()
    f = gg.to_jax(trace, rounding=rounding)
    weights = [leaf for leaf in trace.graph.leaves if "weight" in leaf.flags]
    assert sum(w.nbytes for w in f.weights.values()) == sum(leaf.capacity for leaf in weights)
    code = lowered(f, inputs_of(trace))
    assert len(code) < 2_000_000
    assert 0 < len(re.findall(r"call @SWIGLU", code)) <= 8


@pytest.mark.slow
def test_an_op_lowers_and_has_a_gradient(case):
    ((node, _),) = examples(case, 1)
    graph = gg.Graph(node)
    # Some examples hold integers that need x64.
    wide = (leaf for leaf in graph.leaves if leaf.type == "i64")
    inputs = {key_of(graph, leaf): np.zeros(leaf.shape, np.int32) for leaf in wide}
    lowered(gg.to_jax(graph, rounding="ggml"), inputs)
    f = gg.to_jax(graph)
    floats = {key: w for key, w in f.weights.items() if w.dtype != np.uint8}

    def total(weights):
        return sum(out.astype("float32").sum() for out in f(inputs, weights).values())

    slopes = jax.eval_shape(jax.grad(total), floats)
    assert jax.tree.map(np.shape, slopes) == jax.tree.map(np.shape, floats)


def test_the_gradient_of_a_recorded_logit_is_transformers():
    torch, transformers = needs.module("torch"), needs.module("transformers")
    command = recordings.completion_command(models.small_llama("F32"))
    trace = gg.record(command, out=f"{recordings.folder()}/small-f32.ggtrace").first()
    embeddings, f = trace["embd"].numpy(), gg.to_jax(trace)

    def logit(embeddings, weights):
        return f({"embd": embeddings}, weights)["result_output"][models.PARIS]

    ours, gradient = jax.jit(jax.value_and_grad(logit))(embeddings, f.weights)
    model = transformers.LlamaForCausalLM.from_pretrained(models.small_llama_folder())
    theirs = torch.tensor(embeddings[None], requires_grad=True)
    expected = model(inputs_embeds=theirs).logits[0, -1, models.PARIS]
    expected.backward()
    assert float(ours) == pytest.approx(expected.item(), abs=1e-4)
    # An f16 cache that rounded would leave 1e-7.
    assert nmse(np.asarray(gradient), theirs.grad[0].numpy()) < 1e-10
