"""Real llama.cpp: its programs in two releases, and llama-cpp-python."""

import json
import re
import shutil
import socket
import subprocess
import time
import urllib.request

import numpy as np
import pytest

import ggnb as gg
from ggnb._backends import BACKENDS
from support import models, needs, recordings, rounding

LONG_PROMPT = " ".join(["one two three four"] * 16)


def next_token(trace):
    return int(trace["result_output"].numpy().argmax())


def assert_replays_to_its_token(trace, backend="native"):
    """Or to one that ties with it. Two orders of summation round a deep model's activations
    independently, so the gap between two logits differs by four such errors."""
    again, unrounded = (
        gg.run(trace.graph, backend=backend, rounding=how, keep=[])["result_output"].numpy()
        for how in ("ggml", "none")
    )
    tie = rounding.DEVIATIONS * np.sqrt(4 * np.var(again - unrounded))
    assert again.max() - again[next_token(trace)] <= tie < again.std()


def llama(name, *arguments, release="b9222", kind="Q8_0"):
    program = needs.llama_program(name, release)
    return [program, "-m", models.smollm2_gguf(kind), "-t", 1, "-c", 256, *arguments]


def plainly(command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_K_M"])
def test_a_recording_replays_to_the_token_that_the_program_printed(kind, exhaustive):
    recording = recordings.smollm2(kind)
    assert recording.stdout.startswith(f"{models.PROMPT} Paris")
    assert [trace.warmup for trace in recording] == [True, False]
    trace = recording.first()
    assert next_token(trace) == models.PARIS
    assert not any(node.opaque for node in trace.graph.nodes)
    for backend in BACKENDS if exhaustive or kind == "Q8_0" else ("native",):
        assert next_token(gg.run(trace.graph, backend=backend, keep=[])) == models.PARIS


def test_repacked_weights_are_read_from_the_gguf(out, exhaustive):
    model = models.smollm2_gguf("Q4_0")
    recording = gg.record(models.decode_command(model), out=out)
    assert "CPU_REPACK" in recording.stderr
    assert recording.stdout == plainly(models.decode_command(model)).stdout
    assert out.stat().st_size < 15e6
    for backend in BACKENDS if exhaustive else ("native",):
        for trace in recording:
            gg.audit(trace, backend=backend).raise_if_failed(strict=True)
            assert_replays_to_its_token(trace, backend)


@pytest.mark.parametrize(
    ("kind", "flags"), [("Q8_0", ()), ("F16", ("-fa", "off")), ("Q4_K_M", ()), ("Q4_0", ())]
)
def test_every_sum_agrees_with_llama_eval_callback(out, kind, flags):
    command = llama("llama-eval-callback", "-p", "Hi there", *flags, kind=kind)
    for _ in range(10):  # the program does not wait for its logger, so the log may lack its end
        recording = gg.record(command, out=out)
        if re.search(r"result_output = .*sum = \S+\n", recording.stdout, re.DOTALL):
            break
    (trace,) = recording
    logged = re.findall(r"cb_eval: +(.*?) = \(.*?sum = (\S+)", recording.stdout, re.DOTALL)
    assert len(logged) == len(trace.graph.nodes) > 900
    for (name, total), value in zip(logged, trace, strict=False):
        in_order = np.cumsum(value.numpy().ravel(), dtype=np.float32)
        assert (name, float(total)) == (value.name.lstrip(), float(f"{in_order[-1]:f}"))


@pytest.mark.parametrize("flags", [(), ("-fa",)])
def test_the_2025_release(flags):
    recording = recordings.smollm2(release="b6191", flags=flags)
    assert [trace.warmup for trace in recording] == [True, False]
    trace = recording.first()
    assert not any(node.opaque for node in trace.graph.nodes)
    assert next_token(gg.run(trace.graph, keep=[])) == next_token(trace) == models.PARIS


def test_metadata():
    trace = recordings.smollm2().first()
    assert trace.metadata["llama.block_count"] == 30
    assert trace.metadata["ggnb.ggml_version"] == "0.12.0"
    assert trace.metadata["ggnb.model_paths"] == [str(models.smollm2_gguf("Q8_0").resolve())]
    assert models.PROMPT in trace.metadata["ggnb.command"]
    assert trace["inp_tokens"].numpy().tolist() == models.PROMPT_IDS
    assert "evaluation 1 of 2" in repr(trace)


@pytest.mark.parametrize("flags", [("-c", "512"), ("-c", "16384", "-fa", "off")])
def test_64_tokens_take_under_120_mb_at_any_context_size(out, flags):
    command = recordings.completion_command(models.smollm2_gguf("Q8_0"), LONG_PROMPT, flags=flags)
    trace = gg.record(command, out=out).first()
    assert trace["inp_tokens"].shape == (64,)
    assert out.stat().st_size < 120e6
    assert {node.backend for node in trace.graph.nodes if node.op == "MUL_MAT"} == {"BLAS", "CPU"}
    cache = trace.find("cache_v_l29*", op="SET_ROWS")[0].stats
    assert 0.99 * 64 * 192 < cache.count - cache.zero <= 64 * 192


def test_layers_and_evaluations(out):
    command = recordings.completion_command(models.smollm2_gguf("F16"), flags=("-n", "4"))
    recording = gg.record(command, out=out, layers=[3], evaluations=2)
    assert [trace.warmup for trace in recording] == [True, False, False]
    trace = recording[2]
    whole = [value.name for value in trace.find("l_out-*") if value.complete]
    assert whole == ["l_out-2", "l_out-3"]
    assert all(trace[i].complete for i in range(trace["l_out-2"].index, trace["l_out-3"].index))
    assert_replays_to_its_token(trace)


def test_llama_imatrix_writes_the_same_matrix(out, tmp_path):
    (text := tmp_path / "text").write_text(LONG_PROMPT)
    command = llama("llama-imatrix", "-f", text, "-c", 16, "--chunks", 2, "-o")
    plainly([*command, tmp_path / "plain.gguf"])
    recording = gg.record([*command, tmp_path / "recorded.gguf"], out=out, keep="l_out-*")
    assert (tmp_path / "recorded.gguf").read_bytes() == (tmp_path / "plain.gguf").read_bytes()
    assert (tmp_path / "plain.gguf").stat().st_size > 100_000
    assert not recording[-1].warmup, "clearing the cache after an evaluation makes it no warm-up"


def test_a_server_that_its_user_stops(out):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = llama("llama-server", "--host", "127.0.0.1", "--port", port, "-np", 1)
    recording = gg.record(command, out=out, wait=False)
    body = json.dumps({"prompt": models.PROMPT, "n_predict": 2, "temperature": 0}).encode()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        while "server is listening" not in recording.stderr + recording.stdout:
            assert recording.running, recording.stderr
            time.sleep(0.05)
        with direct.open(f"http://127.0.0.1:{port}/completion", body, timeout=300) as answer:
            assert json.load(answer)["content"] == " Paris."
    finally:
        recording.stop()
    assert recording.returncode == 0
    assert [trace.warmup for trace in recording] == [True, True, False, False]
    assert next_token(gg.Recording(out).first()) == models.PARIS


def test_a_backend_with_its_own_memory(out):
    """ggml's Vulkan backend on Mesa's software driver, with the last layers offloaded to it."""
    env = needs.software_vulkan()
    flags = ("-ngl", "3", "--no-warmup")
    command = recordings.completion_command(models.smollm2_gguf("Q8_0"), flags=flags)
    trace = gg.record(command, out=out, env=env).first()
    assert trace["result_output"].tensor.backend == "Vulkan0"
    copies = trace.find("Vulkan0#*")
    assert copies
    assert all(copy.tensor.alias and copy.complete for copy in copies)
    assert next_token(gg.run(trace.graph, keep=[])) == next_token(trace) == models.PARIS


def test_shards_are_found_from_the_first(out, tmp_path):
    (old := tmp_path / "old").mkdir()
    split = [needs.llama_program("llama-gguf-split"), "--no-tensor-first-split"]
    model = models.tiny_models("llama-dense")["llama-dense"]
    plainly([*split, "--split-max-tensors", 8, model, old / "m"])
    first = min(old.iterdir()).name
    gg.record(models.decode_command(old / first), out=out)
    shutil.move(old, tmp_path / "new")
    trace = gg.Recording(out, weights=tmp_path / "new" / first).first()
    assert len(trace.metadata["ggnb.model_paths"]) > 2
    assert trace.metadata["general.architecture"] == "llama"
    rounding.assert_replays(trace["result_output"])


def test_skipped_nodes_have_no_values():
    trace = recordings.tiny("llama-dense").first()
    skipped = [
        value for value in trace if "skipped" in value.tensor.flags and not value.tensor.alias
    ]
    assert skipped
    for value in skipped:
        with pytest.raises(gg.Error, match="ggml was told to skip it"):
            value.numpy()


@pytest.fixture
def all_tiny_models():
    """One program that runs the 110 models in turn."""
    paths = list(models.tiny_models().values())
    assert len(paths) == 110
    python, decode, _ = models.decode_command(paths[0])
    script = "import runpy, sys\n_, tool, *paths = sys.argv\n"
    script += "for sys.argv[1:] in zip(paths): runpy.run_path(tool)"
    return [python, "-c", script, decode, *paths]


def test_every_tiny_model_records_with_unchanged_logits(all_tiny_models, out):
    recording = gg.record(all_tiny_models, out=out)
    assert (recording.returncode, recording.about.notes()) == (0, [])
    assert recording.stdout == plainly(all_tiny_models).stdout
    paths = set()
    for trace in recording:
        (path,) = trace.metadata["ggnb.model_paths"]
        paths.add(path)
        nodes = [node for node in trace.graph.nodes if "skipped" not in node.flags]
        assert all(trace[node].complete and not node.opaque for node in nodes), path
    assert len(paths) == 110


def test_no_healthy_model_sets_off_the_flight_recorder(all_tiny_models, out):
    recording = gg.record(all_tiny_models, out=out, mode="flight")
    assert (recording.returncode, recording.about.notes()) == (0, [])
    assert len(recording) >= 220
    assert recording[-1][-1].stats.count > 0
