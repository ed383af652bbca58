"""Any Trace goes into a .ggtrace and comes back equal; weights are found, or refused."""

import dataclasses
import math
import shutil

import ml_dtypes
import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._core.store import Store
from ggnb._core.value import missing, stats_of, strided_of
from ggnb._formats.ggtrace import plain
from ggnb._formats.ggtrace.store import interruption
from support import models, needs, recordings, rounding


def fields(value):
    tensor, graph = value.tensor, value.trace.graph
    links = [*tensor.src, "reads", *tensor.reads, tensor.alias, tensor.over]
    own = ("op", "layout", "name", "flags", "opaque", "origin", "backend", "capacity")
    return (
        [graph.index.of.get(link) for link in links],
        [getattr(tensor, name) for name in own],
        repr(dict(tensor.params)),
        value.complete,
    )


def assert_same(got, want):
    assert (len(got), len(got.graph.nodes)) == (len(want), len(want.graph.nodes))
    assert (got.warmup, got.about.notes) == (want.warmup, want.about.notes)
    assert interruption(got) == interruption(want)
    assert got.graph.index.gradients == want.graph.index.gradients
    assert [got[t].index for t in got.graph.outputs] == [want[t].index for t in want.graph.outputs]
    np.testing.assert_equal(dict(got.metadata), dict(want.metadata))
    for a, b in zip(got, want, strict=True):
        assert fields(a) == fields(b)
        if b.complete:
            assert strided_of(a).elements().tobytes() == strided_of(b).elements().tobytes()
        else:
            assert str(missing(a)) == str(missing(b))
            assert repr(stats_of(a)) == repr(stats_of(b))
        assert got.store.seconds(a.tensor) == want.store.seconds(b.tensor)
        corners = [v.trace.store.corners(v.tensor) for v in (a, b)]
        np.testing.assert_equal(*(c and dataclasses.asdict(c) for c in corners))


def saved(trace, path, **options):
    gg.save(trace, path, **options)
    loaded = gg.load(path)
    assert_same(loaded, trace)
    return loaded


def training_graph():
    w = ops.tensor(np.arange(64, dtype=np.float32).reshape(2, 32) / 64, name="w", param=True)
    x = ops.input("x", ne=(32, 3))
    return gg.backward(ops.sum(ops.sqr(ops.mul_mat(w, ops.rms_norm(x, eps=1e-5)))).named("loss"))


def test_a_run_with_gradients(out, backend):
    inputs = {"x": np.ones((3, 32))}
    trace = gg.run(training_graph(), inputs, backend=backend)
    loaded = saved(trace, out)
    assert (loaded["w"].grad.numpy() == trace["w"].grad.numpy()).all()
    assert gg.run(loaded.graph, backend=backend)["loss"][0] == trace["loss"][0]
    saved(gg.run(training_graph(), inputs, backend=backend, keep="loss"), out)


def test_a_graph_that_has_not_been_run(out):
    gg.save(training_graph(), out)
    inputs = {"x": np.ones((3, 32))}
    assert gg.run(gg.load(out).graph, inputs)[-1][0].tolist() == (
        gg.run(training_graph(), inputs)[-1][0].tolist()
    )


def test_versions_of_a_large_buffer_take_the_room_of_their_changes(out):
    cache = ops.tensor(np.zeros((4096, 256), np.float16), name="cache")
    for row in range(40):
        rows = ops.tensor(np.full((1, 256), row + 1, np.float32))
        cache = ops.set_rows(cache, rows, ops.tensor(np.array([row * 100], np.int64)))
    saved(gg.run(gg.Graph(cache)), out)
    assert out.stat().st_size < 400_000


def test_a_chain_of_many_nodes(out):
    node = ops.tensor(np.ones(2, np.float32))
    for _ in range(5000):
        node = ops.neg(node)
    gg.save(gg.run(node), out)
    assert gg.load(out)[4998].numpy().tolist() == [-1, -1]


@pytest.mark.parametrize("mode", ["full", "structure", "flight"])
@pytest.mark.parametrize("scenario", [("mixed", "scheduler"), ("devices",), ("crash", 9)])
def test_a_recorded_evaluation(record, tmp_path, scenario, mode):
    saved(record(*scenario, mode=mode)[-1], tmp_path / "one.ggtrace")


def test_a_model_file(out):
    saved(gg.load(models.tiny_models("llama-dense")["llama-dense"]), out)


@pytest.mark.parametrize(
    "name", ["two-backends.log", "ollama-debug.txt", "gradients.dot", "gradients.graph-print.txt"]
)
def test_logs_and_dumps(out, name):
    saved(gg.load(needs.sample(name)), out)


def test_a_torch_reference(out):
    torch = needs.module("torch")
    module = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.LayerNorm(4))
    saved(gg.from_torch(module, torch.ones(2, 3)), out)


def test_metadata_keeps_its_types(out):
    metadata = {
        "plain": [None, True, -(2**70), 0.1, "\ud7ff é"],
        "odd": (math.inf, b"\0\xff", {1: (2,), "$": "tuple"}),
        "arrays": [np.arange(6, dtype=">u2").reshape(2, 3), np.ones(2, ml_dtypes.bfloat16)],
    }
    graph = gg.Graph(ops.input("x", ne=(1,)))
    loaded = saved(gg.Trace(graph, Store(), title="", metadata=metadata, notes=["A note."]), out)
    assert repr(loaded.metadata["odd"]) == repr(metadata["odd"])


def test_a_failed_save_leaves_the_old_file(out):
    graph = gg.Graph(ops.input("x", ne=(1,)))
    gg.save(graph, out)
    before, nested = out.read_bytes(), []
    for _ in range(plain.MAX_DEPTH + 1):
        nested = [nested]
    for value, message in ((object(), "of type object"), (nested, "nested")):
        with pytest.raises(gg.Error, match=message):
            gg.save(gg.Trace(graph, Store(), title="", metadata={"key": value}), out)
    assert (out.read_bytes(), list(out.parent.iterdir())) == (before, [out])


def test_a_recording_is_saved_byte_for_byte_even_over_itself(record, out):
    recording = record("loop", 3)
    before = out.read_bytes()
    gg.save(recording, out)
    assert out.read_bytes() == before
    assert recording[2]["step-7"][0] == 6


@pytest.fixture
def moved(tmp_path, out):
    """Records a copy of a tiny model to `out`, and then moves the copy away."""

    def moved(**options):
        (folder := tmp_path / "server").mkdir()
        model = shutil.copy(models.tiny_models("llama-dense")["llama-dense"], folder / "m.gguf")
        gg.record(models.decode_command(model), out=out, **options)
        return folder.rename(tmp_path / "laptop") / "m.gguf"

    return moved


def test_activations_open_without_the_gguf(moved, out):
    moved()
    trace = gg.load(out)
    assert np.array_equal(trace[-1].numpy(), recordings.tiny("llama-dense")[0][-1].numpy())
    assert "Weights are missing: m.gguf was not found" in repr(gg.Recording(out))
    assert "ggnb.command" in trace.metadata
    with pytest.raises(gg.Error, match="weights= can say where"):
        trace["token_embd.weight"].numpy()


def test_weights_are_found_by_file_by_folder_and_beside_the_recording(moved, out):
    model = moved()
    renamed = model.rename(model.with_name("other name.gguf"))
    rounding.assert_replays(gg.load(out, weights=renamed)[-1])
    rounding.assert_replays(gg.load(out, weights=renamed.parent)[-1])
    renamed.rename(out.with_name("m.gguf"))
    rounding.assert_replays(gg.load(out)[-1])


def test_a_changed_gguf_is_refused(moved, out):
    model = moved()
    with pytest.raises(gg.Error, match=r"does not match m\.gguf"):
        gg.Recording(out, weights=models.smollm2_gguf("Q8_0"))
    with pytest.raises(gg.Error, match="does not exist"):
        gg.Recording(out, weights=model.with_name("absent.gguf"))
    content = bytearray(model.read_bytes())
    content[gg.load(model)["blk.1.ffn_up.weight"].tensor.data.offset + 777] ^= 1
    out.with_name("m.gguf").write_bytes(content)
    with pytest.raises(gg.Error, match=r"changed since it was recorded: blk\.1\.ffn_up\.weight"):
        gg.run(gg.load(out).graph)
    out.with_name("m.gguf").write_bytes(content + b"more")
    assert "m.gguf has changed since it was recorded" in repr(gg.load(out))


def test_weights_embedded_when_recording(moved, out):
    model = moved(embed_weights=True)
    assert out.stat().st_size < 1.5 * model.stat().st_size
    for trace in gg.Recording(out):
        rounding.assert_replays(trace[-1])
        assert (trace.metadata["general.architecture"], trace.about.notes) == ("llama", ())


def test_weights_embedded_afterwards(moved, out, tmp_path):
    model, whole = moved(), tmp_path / "whole.ggtrace"
    recording = gg.Recording(out, weights=model)
    gg.save(recording, whole, embed_weights=True)
    gg.save(recording[1], light := tmp_path / "light.ggtrace")
    assert light.stat().st_size < model.stat().st_size < whole.stat().st_size
    assert whole.stat().st_size < 1.5 * model.stat().st_size
    assert_same(gg.load(light), recording[1])
    for got, want in zip(gg.Recording(whole), recording, strict=True):
        assert_same(got, want)
    model.unlink()
    copy = gg.Recording(whole)
    assert (copy.command, copy.returncode) == (recording.command, 0)
    rounding.assert_replays(copy[1][-1])
