import numpy as np
import pytest
from formats.building import loaded
from formats.pastes import MANGLED

import ggnb as gg
from support import models, needs

RANDOM = np.random.default_rng(0)
LOGITS, NOISE = RANDOM.normal(size=(2, 200)).astype(np.float32)
ROWS = RANDOM.normal(size=(3, 16)).astype(np.float32)
IDS = [1, 20, 30]


def saved(folder, name="llamacpp-m-f16", values=LOGITS, ids=IDS, prompt="Two\nlines"):
    """As llama.cpp's conversion scripts write them."""
    folder.mkdir(exist_ok=True)
    np.asarray(values, np.float32).tofile(folder / f"{name}.bin")
    lines = (f"{n}: {value:.6f}\n" for n, value in enumerate(np.ravel(values)))
    (folder / f"{name}.txt").write_text("".join(lines))
    np.array(ids, np.int32).tofile(folder / f"{name}-tokens.bin")
    told = f"prompt: {prompt}\nn_tokens: {len(ids)}\ntoken ids: {', '.join(map(str, ids))}\n"
    (folder / f"{name}-prompt.txt").write_text(told)
    return folder


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def kinds(report):
    return [finding.kind for finding in report.findings]


@pytest.mark.parametrize("end", [None, ".bin", ".txt", "-tokens.bin", "-prompt.txt"])
def test_the_folder_or_any_of_its_files_opens_the_set(tmp_path, end):
    trace = gg.load(saved(tmp_path) / (f"llamacpp-m-f16{end}" if end else ""))
    assert np.array_equal(trace["result_output"], LOGITS)
    assert trace["inp_tokens"].numpy().tolist() == IDS
    assert trace.metadata["prompt"] == "Two\nlines"
    predictions = trace.predictions(k=2)
    assert [p.id for p in predictions[0]] == np.argsort(-LOGITS)[:2].tolist()
    assert [(token.id, token.position) for token in predictions.tokens] == [(30, 2)]


@pytest.mark.parametrize("way", MANGLED)
def test_the_text_alone_as_people_paste_it(tmp_path, way):
    text = (saved(tmp_path / "data") / "llamacpp-m-f16.txt").read_text()
    trace = loaded(tmp_path, MANGLED[way](text))
    np.testing.assert_allclose(trace["result_output"], LOGITS, atol=6e-7)
    assert trace.predictions()[0][0].id == LOGITS.argmax()


@pytest.mark.parametrize("way", ["crlf", "bom", "powershell", "no last newline", "fenced"])
def test_the_prompt_gives_the_tokens_too(tmp_path, way):
    (saved(tmp_path) / "llamacpp-m-f16-tokens.bin").unlink()
    name = "llamacpp-m-f16-prompt.txt"
    trace = loaded(tmp_path, MANGLED[way]((tmp_path / name).read_text()), name)
    assert (trace["inp_tokens"].numpy().tolist(), trace.metadata["prompt"]) == (IDS, "Two\nlines")


def test_files_that_do_not_belong_together_or_are_cut(tmp_path):
    saved(saved(tmp_path), "llamacpp-m-q8_0")
    with pytest.raises(gg.Error, match=r"2 sets .* Name one"):
        gg.load(tmp_path)
    with pytest.raises(gg.Error, match="have different tokens"):
        loaded(tmp_path, bytes(8), "llamacpp-m-f16-tokens.bin")
    with pytest.raises(gg.Error, match="is cut off: it has 799 bytes"):
        loaded(tmp_path, LOGITS.tobytes()[:-1], "llamacpp-m-q8_0.bin")
    with pytest.raises(gg.Error, match="line 3: value 2 should come next"):
        loaded(tmp_path, "0: 1.5\n1: 2\n3: 4\n")


@pytest.mark.parametrize(
    ("name", "noise", "verdict"),
    [
        ("m-f16", 1e-3, "ok"),
        ("m-f16", 2e-2, "incomplete"),
        ("m-f16", 5e-2, "findings"),
        ("m-Q8_0", 3e-2, "ok"),
        ("m-Q4_K_M", 0.2, "incomplete"),
        ("m-Q4_K_M", 1, "findings"),
        ("m", 5e-2, "incomplete"),
        ("m", 0.2, "findings"),
        ("m-Q4_K_M", np.nan, "findings"),
    ],
)
def test_the_twin_is_the_reference_and_the_type_sets_the_limit(tmp_path, name, noise, verdict):
    saved(saved(tmp_path, "pytorch-m"), f"llamacpp-{name}", LOGITS + noise * NOISE + 3)
    report = gg.compare(tmp_path, tmp_path)
    assert report.about.title.endswith("with pytorch-m.bin")
    assert report.verdict == verdict
    assert gg.compare(tmp_path / "pytorch-m.bin", tmp_path).verdict == verdict


def test_a_set_is_no_reference_for_itself(tmp_path):
    assert gg.compare(saved(tmp_path), tmp_path).verdict == "incomplete"


def test_other_tokens_are_the_finding(tmp_path):
    report = gg.compare(saved(tmp_path / "a", ids=IDS[1:], values=NOISE), saved(tmp_path / "b"))
    assert kinds(report) == ["input"]
    assert "lacks the token at position 0: 1" in report.findings[0].message


def test_other_sizes(tmp_path):
    whole = saved(tmp_path / "a")
    assert gg.compare(saved(tmp_path / "b", values=LOGITS[:-2]), whole).ok
    assert kinds(gg.compare(saved(tmp_path / "b", values=LOGITS[:50]), whole)) == ["shape"]
    (tmp_path / "b" / "llamacpp-m-f16.bin").unlink()
    assert gg.compare(tmp_path / "b", whole).verdict == "incomplete"


def test_against_a_bare_array(tmp_path):
    assert gg.compare(saved(tmp_path), LOGITS).ok
    assert kinds(gg.compare(NOISE, tmp_path)) == ["difference"]


@pytest.mark.parametrize("mine", [unit(ROWS), ROWS, unit(ROWS.mean(0)), ROWS[-1]], ids=range(4))
def test_embeddings_however_they_are_pooled_and_normalised(tmp_path, mine):
    folder = saved(tmp_path / "a", "llamacpp-m-f16-embeddings", mine)
    assert gg.load(folder)["result_embd"].shape == ((48,) if mine is ROWS else mine.shape)
    assert gg.compare(folder, saved(tmp_path / "b", "pytorch-m-embeddings", ROWS)).ok
    wrong = saved(tmp_path / "b", "pytorch-m-embeddings", ROWS[:, ::-1])
    assert kinds(gg.compare(folder, wrong)) == ["difference"]
    with pytest.raises(gg.Error, match="one side has logits"):
        gg.compare(folder, saved(tmp_path / "c"))


def llama_debug(folder, *options, prompt=models.PROMPT):
    command = [needs.llama_program("llama-debug"), "-m", models.small_llama(), "-p", prompt]
    command += ["-c", "256", "-t", "1", "--save-logits", "--logits-output-dir", folder, *options]
    return gg.record(command, out=folder.with_suffix(".ggtrace"))


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "data"
    return folder, llama_debug(folder, "-ub", "3")


def test_real_logits_against_their_recording(tmp_path, real):
    folder, recording = real
    assert gg.load(folder)["inp_tokens"].numpy().tolist() == models.PROMPT_IDS
    assert gg.load(folder).predictions()[0][0].id == recording[-1].predictions()[-1][0].id
    assert gg.compare(folder, recording).ok
    assert gg.compare(recording, folder).ok
    assert not gg.diagnose(recording, reference=folder).findings
    logits = gg.load(folder)["result_output"].numpy()
    other = saved(tmp_path, values=logits[::-1], ids=models.PROMPT_IDS)
    assert [(f.kind, f.node) for f in gg.compare(recording, other).findings] == [
        ("difference", "result_output")
    ]
    assert kinds(gg.diagnose(recording, reference=other)) == ["difference"]
    other = saved(tmp_path, values=logits, ids=[1, *models.PROMPT_IDS])
    assert kinds(gg.compare(recording, other)) == kinds(gg.compare(other, recording)) == ["input"]


def test_real_logits_and_embeddings_against_transformers(tmp_path, real):
    needs.module("transformers")
    folder, _ = real
    reference = gg.from_transformers(models.small_llama_folder(), like=folder)
    assert gg.compare(folder, reference).ok
    assert gg.compare(reference, folder).ok
    recording = llama_debug(tmp_path / "data", "--embedding")
    assert gg.load(tmp_path / "data")["result_embd"].shape == (5, 128)
    assert gg.compare(tmp_path / "data", reference).ok
    assert gg.compare(recording, tmp_path / "data").ok
    logits = gg.load(folder)["result_output"].numpy()
    misread = saved(tmp_path / "b", values=logits, ids=models.PROMPT_IDS, prompt="The capital")
    assert kinds(gg.compare(misread, reference)) == ["input"]
    assert kinds(gg.diagnose(misread, hf=models.small_llama_folder())) == ["input"]


@pytest.mark.filterwarnings("error")
def test_logits_that_are_all_signalling_nans_give_no_warning(tmp_path):
    np.full(64, 0x7F800001, np.uint32).tofile(bad := tmp_path / "llamacpp-m.bin")
    np.arange(64, dtype=np.float32).tofile(good := tmp_path / "pytorch-m.bin")
    repr(gg.load(bad).predictions())
    assert gg.compare(bad, good).verdict == "findings"


def test_the_first_lines_of_a_text_are_no_other_vocabulary(tmp_path):
    LOGITS.tofile(whole := tmp_path / "pytorch-m.bin")
    for factor, kinds in ((1, []), (-1, ["difference"])):
        text = "".join(f"{n}: {factor * value:g}\n" for n, value in enumerate(LOGITS[:20]))
        start = loaded(tmp_path, text, "pasted.txt")
        for report in (gg.compare(start, whole), gg.compare(whole, start)):
            assert [finding.kind for finding in report.findings] == kinds
            assert "Incomplete: one side has only the first 20 of 200 logits" in str(report)
