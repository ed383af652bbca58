"""The JAX backend on SmolLM2 in f32, on JAX's default device."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import ggnb as gg
from benchmarks.harness import THREADS, Pair, Seconds, job
from ggnb._analysis.measures import nmse
from support import models, needs

_IDS = (models.PROMPT_IDS * 13)[:64]
_CONFIG = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000,
    "tie_word_embeddings": True,
}
_NARROW = {"hidden_size": 72, "intermediate_size": 128}


def _random_weights(config: dict[str, Any]) -> dict[str, np.ndarray]:
    width, inner = config["hidden_size"], config["intermediate_size"]
    shared = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (shared, width),
        "self_attn.v_proj": (shared, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    shapes = {"embed_tokens": (config["vocab_size"], width), "norm": (width,)}
    for n in range(config["num_hidden_layers"]):
        shapes |= {f"layers.{n}.{name}": shape for name, shape in layer.items()}
    rng = np.random.default_rng(0)
    return {
        f"model.{name}.weight": rng.standard_normal(shape, np.float32) / 32 + (len(shape) == 1)
        for name, shape in shapes.items()
    }


@contextlib.contextmanager
def _checkpoint(config: dict[str, Any], weights: dict[str, np.ndarray]) -> Iterator[Path]:
    from safetensors.numpy import save_file

    with tempfile.TemporaryDirectory() as folder:
        wide = {name: weight.astype(np.float32) for name, weight in weights.items()}
        save_file(wide, Path(folder, "model.safetensors"), {"format": "pt"})
        Path(folder, "config.json").write_text(json.dumps(config))
        yield Path(folder)


@contextlib.contextmanager
def _model() -> Iterator[tuple[Path, str]]:
    """A folder with f32 weights, and a note on the set-up. Offline, the weights are random."""
    import jax
    from safetensors.numpy import load_file

    note = f"on {jax.local_devices()[0].device_kind}"
    try:
        weights = load_file(models.hub_folder() / "model.safetensors")
    except (pytest.skip.Exception, pytest.fail.Exception):
        weights, note = _random_weights(_CONFIG), f"{note}, random weights"
    with _checkpoint(_CONFIG, weights) as folder:
        yield folder, note


def _logits(
    graph: gg.Graph, backend: str = "jax", keep: str | None = "result_output"
) -> np.ndarray:
    return gg.run(graph, backend=backend, keep=keep)["result_output"].numpy()


def _against_transformers(keep: str | None) -> Iterator[Pair]:
    """Both sides give the last token's logits, on the host."""
    import jax

    torch, transformers = needs.module("torch"), needs.module("transformers")
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(THREADS)
    device = "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"
    with _model() as (folder, note):
        graph = gg.models.llama(gg.load(folder), _IDS)
        model = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
        model, ids = model.to(device), torch.tensor([_IDS], device=device)

        @torch.inference_mode()
        def peer() -> np.ndarray:
            return model(ids, logits_to_keep=1, use_cache=False).logits.cpu().numpy()

        assert nmse(_logits(graph, keep=keep), peer()) < 1e-9, "the two sides' logits differ"
        yield Pair(lambda: _logits(graph, keep=keep), peer, f"{note}, the peer on {device}")


@job("jax-64", "JAX, 64 tokens, f32, keeping the logits", peer="transformers", target=0.7)
def logits_only() -> Iterator[Pair]:
    yield from _against_transformers("result_output")


@job("jax-keep-all", "JAX, 64 tokens, f32, keeping every node", peer="transformers", target=None)
def keep_all() -> Iterator[Pair]:
    yield from _against_transformers(None)


def _forget_programs() -> None:
    import jax

    from ggnb._backends.jax import kernel, programs

    programs.PROGRAMS.clear()
    kernel.traced.cache_clear()
    jax.clear_caches()


@job("jax-compile", "JAX, the first such run, with compiling", peer="10 s", target=1.0, rounds=2)
def first_run() -> Iterator[Pair]:
    with _model() as (folder, note):

        def cold() -> None:
            _forget_programs()
            _logits(gg.models.llama(gg.load(folder), _IDS), keep=None)

        yield Pair(cold, lambda: Seconds(10), note)


@job("jax-depth", "`gg.to_jax` and compiling, 300 layers", peer="30 layers", target=None, rounds=3)
def depth() -> Iterator[Pair]:
    """Of a narrow llama, from the graph to the executable."""
    import jax

    def cold(graph: gg.Graph) -> None:
        _forget_programs()
        f = gg.to_jax(graph)
        jax.jit(f).lower({}, f.weights).compile()

    with contextlib.ExitStack() as stack:
        graphs = []
        for layers in (300, 30):
            config = _CONFIG | _NARROW | {"num_hidden_layers": layers}
            folder = stack.enter_context(_checkpoint(config, _random_weights(config)))
            graphs.append(gg.models.llama(gg.load(folder), _IDS))
        deep, shallow = graphs
        note = f"{len(deep.nodes):,} and {len(shallow.nodes):,} nodes"
        yield Pair(lambda: cold(deep), lambda: cold(shallow), note)


@job("jax-native", "JAX, 64 tokens, f32, keeping the logits", peer="ggnb's native", target=None)
def against_native() -> Iterator[Pair]:
    """Needs no other package, for a machine that has only JAX."""
    with _model() as (folder, note):
        graph = gg.models.llama(gg.load(folder), _IDS)
        assert nmse(_logits(graph), _logits(graph, "native")) < 1e-9, "the logits differ"
        yield Pair(lambda: _logits(graph), lambda: _logits(graph, "native"), note)
