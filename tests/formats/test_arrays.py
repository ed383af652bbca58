import io
import os
import subprocess
import zipfile

import numpy as np
import pytest
from formats.building import layered_trace, loaded, saved, value_of
from safetensors.numpy import load_file

import ggnb as gg
from ggnb._formats.arrays import write_arrays
from ggnb._formats.guard import replacing
from ggnb._formats.kinds import Kind
from support import models, needs

CUBE = np.arange(24.0).reshape(2, 3, 4)


@pytest.mark.parametrize(
    "array",
    [CUBE, CUBE.T, CUBE.astype(">f4"), CUBE.astype(np.uint16), CUBE > 5, CUBE[:, :0], CUBE[0, 0]],
)
def test_numpys_files(tmp_path, array):
    assert np.array_equal(loaded(tmp_path, saved(np.save, array), "a.npy")["a"], array)
    for save in (np.savez, np.savez_compressed):
        trace = loaded(tmp_path, saved(save, **{"x/y": array, "text": np.array(["a"])}))
        assert np.array_equal(trace["x/y"], array)
        assert not trace["text"].complete


def test_pickles_are_never_opened(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    checkpoint = io.BytesIO()
    with zipfile.ZipFile(checkpoint, "w") as archive:
        archive.writestr("model/data.pkl", b"")
    objects = np.array([Trap()])
    for content in (saved(np.save, objects), saved(np.savez, objects), checkpoint.getvalue()):
        with pytest.raises(gg.Error, match="pickle"):
            loaded(tmp_path, content)
    assert not (tmp_path / "sprung").exists()


def test_lying_and_cut_off_arrays(tmp_path):
    lying = saved(np.save, CUBE).replace(b"(2, 3, 4), }        ", b"(2, 3, 400000000), }")
    with zipfile.ZipFile(archive := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as zipped:
        zipped.writestr("a.npy", lying)
    whole = (saved(np.save, CUBE), saved(np.savez, CUBE))
    for content in (lying, archive.getvalue(), *(w[:n] for w in whole for n in (20, -1))):
        with pytest.raises(gg.Error, match=r"cut.off"):
            gg.check(loaded(tmp_path, content)).raise_if_failed()


@pytest.mark.parametrize(("suffix", "read"), [(".npz", np.load), (".safetensors", load_file)])
def test_a_trace_is_saved_for_other_libraries(tmp_path, suffix, read):
    trace = layered_trace(1)
    write_arrays(trace, path := tmp_path / f"run{suffix}")
    for arrays in (read(path), gg.load(path)):
        assert len(arrays) == len(trace)
        assert np.array_equal(arrays["cur-0#1"], trace[1])
        assert np.array_equal(arrays["cur-0#2"], trace[2])
        for name in ("cube", "inp_tokens", "blk.0.w.weight"):
            assert np.array_equal(arrays[name], trace[name])


@pytest.mark.parametrize("type", ["f32", "f16", "bf16", "f8_e4m3", "f64", "i8", "i64", "q4_0"])
@pytest.mark.parametrize("suffix", [".npy", ".npz", ".safetensors"])
def test_a_value_of_any_type_comes_back(tmp_path, type, suffix):
    value = value_of(np.arange(64).reshape(2, 32), type)
    write_arrays(value, path := tmp_path / f"x{suffix}")
    assert np.array_equal(gg.load(path)["x"].numpy().astype(float), value.numpy().astype(float))


def test_a_name_cannot_lead_out_of_an_archive(tmp_path):
    write_arrays(value_of(CUBE, name="../../x"), tmp_path / "a.npz")
    assert zipfile.ZipFile(tmp_path / "a.npz").namelist() == ["..%2F..%2Fx.npy"]


def test_a_failed_save_keeps_the_old_file(tmp_path):
    (path := tmp_path / "a.npy").write_bytes(old := saved(np.save, CUBE))
    with pytest.raises(gg.Error, match="holds one value, not"):
        write_arrays(layered_trace(1), path)
    with (
        pytest.raises(gg.Error, match=r"Cannot write .*a\.npy: No space"),
        replacing(path, Kind.NPY),
    ):
        raise OSError(28, "No space left on device")
    with pytest.raises(gg.Error, match=r"Cannot write .*No such file"):
        write_arrays(value_of(CUBE), tmp_path / "absent" / "a.npy")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [old]


def test_replacing_keeps_links_and_permissions(tmp_path):
    (target := tmp_path / "target").touch(0o600)
    (link := tmp_path / "link").symlink_to(target)
    with replacing(link, Kind.NPY) as file:
        file.write(b"new")
    assert (link.is_symlink(), target.read_text()) == (True, "new")
    assert target.stat().st_mode & 0o777 == 0o600


def test_llama_debugs_logits(tmp_path):
    command = [needs.llama_program("llama-debug"), "-m", models.smollm2_gguf("Q8_0"), "-t", "1"]
    command += ["-p", models.PROMPT, "--save-logits", "--logits-output-dir", tmp_path]
    subprocess.run(command, check=True, capture_output=True)
    (tokens,) = tmp_path.glob("*-tokens.bin")
    assert gg.load(tokens)["inp_tokens"].numpy().tolist() == models.PROMPT_IDS
    renamed = tokens.with_name(tokens.name.replace("-tokens", "")).rename(tmp_path / "anything")
    logits = gg.load(renamed)["result_output"]
    assert (logits.shape, logits.numpy().argmax()) == ((49152,), models.PARIS)
