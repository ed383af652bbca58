import json
import os
import re
import subprocess

import numpy as np
import pytest
from formats.building import everything, loaded
from formats.pastes import CONFIG, MANGLED, STYLES, dumped, model, reading
from safetensors.numpy import save_file

import ggnb as gg
from support import models, needs, zoo

LOADER = needs.sample("loader.b9222.log").read_text(encoding="utf-8")
SMALL_LLAMA = CONFIG | {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4}
SMALL_LLAMA |= {"max_position_embeddings": 8192, "vocab_size": 49152, "rope_theta": 1e5}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return model(tmp_path_factory.mktemp("listings") / "m.gguf")


def tensors(trace):
    return {value.name: (value.type, value.ne) for value in trace}


def found(report):
    return [(finding.kind, finding.node) for finding in report.findings]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("no_tensors", [False, True])
def test_a_dump_says_what_the_file_does(tmp_path, path, style, no_tensors):
    trace, real = loaded(tmp_path, dumped(path, style, no_tensors=no_tensors)), gg.load(path)
    assert tensors(trace) == ({} if no_tensors else tensors(real))
    assert not any(value.complete for value in trace)
    cut = {"tokenizer.ggml.tokens", "tokenizer.chat_template"}
    if style == "json":
        cut = {"tokenizer.ggml.tokens", "general.tags", "llama.attention.head_count_kv"}
    assert dict(trace.metadata) == {k: v for k, v in real.metadata.items() if k not in cut}
    for report in (
        gg.check(trace),
        gg.diagnose(trace),
        *(gg.compare(trace, x) for x in (CONFIG, real)),
    ):
        assert report.verdict == "incomplete"
    assert gg.compare(trace, CONFIG).checked == len(trace) + 9 - (style == "json")


def test_json_with_its_arrays_and_indented(tmp_path, path):
    text = json.dumps(json.loads(dumped(path, "json", json_array=True)), indent=2, sort_keys=True)
    assert dict(loaded(tmp_path, MANGLED["quoted"](text)).metadata) == dict(gg.load(path).metadata)


@pytest.mark.parametrize("way", MANGLED)
@pytest.mark.parametrize("style", [*STYLES, "loader"])
def test_a_listing_as_people_paste_it(tmp_path, path, style, way):
    text = LOADER if style == "loader" else dumped(path, style) + "\n"
    assert reading(loaded(tmp_path, MANGLED[way](text))) == reading(loaded(tmp_path, text))


@pytest.mark.parametrize("style", [*STYLES, "loader"])
def test_what_is_cut_off_is_no_mismatch(tmp_path, path, style):
    text, config = (LOADER, SMALL_LLAMA) if style == "loader" else (dumped(path, style), CONFIG)
    start, end = text.index("block_count") + 40, text.rindex("block_count") - 60
    parts = [text[:size] for size in range(start, min(len(text), 3000), 11)]
    parts += [text[size:] for size in range(0, end + 600, 97)] + [text[:-1], text[:-5]]
    for part in parts:
        assert not gg.compare(loaded(tmp_path, part), config).findings, part


@pytest.mark.parametrize(
    ("setting", "value", "key"),
    [
        ("rope_theta", 1e4, "rope.freq_base"),
        ("rms_norm_eps", 1e-6, "attention.layer_norm_rms_epsilon"),
        ("num_key_value_heads", 4, "attention.head_count_kv"),
        ("num_hidden_layers", 3, "block_count"),
        ("intermediate_size", 64, "feed_forward_length"),
        ("vocab_size", 12, "vocab_size"),
    ],
)
@pytest.mark.parametrize("style", ["text", "markdown", "loader"])
def test_a_wrong_key_comes_first(tmp_path, path, style, setting, value, key):
    text, config = (LOADER, SMALL_LLAMA) if style == "loader" else (dumped(path, style), CONFIG)
    trace = loaded(tmp_path, text)
    for sides in ((trace, config | {setting: value}), (config | {setting: value}, trace)):
        first, *rest = found(gg.compare(*sides))
        assert first == ("hyperparameter", f"llama.{key}")
        assert {kind for kind, _ in rest} <= {"shape"}


def test_a_wrong_shape_and_a_missing_tensor(tmp_path, path):
    changed = {"blk.1.attn_k.weight": (32, 32), "blk.0.ffn_gate.weight": None}
    trace = loaded(tmp_path, dumped(model(tmp_path / "m.gguf", changed)))
    assert found(gg.compare(trace, CONFIG)) == [("shape", "blk.1.attn_k.weight")]
    assert found(gg.compare(trace, path))[1] == ("weight-missing", "blk.0.ffn_gate.weight")
    assert found(gg.compare(tmp_path / "m.gguf", CONFIG)) == [("shape", "blk.1.attn_k.weight")]


def test_shapes_are_checked_without_the_keys(tmp_path, path):
    text = dumped(path)
    trace = loaded(tmp_path, text[text.rindex("* Dumping") :])
    report = gg.compare(trace, CONFIG | {"intermediate_size": 64})
    assert [(f.kind, f.count) for f in report.findings] == [("shape", 6)]


def test_six_decimals_hide_a_small_epsilon(tmp_path):
    keys = LOADER[: LOADER.index("print_info")].replace("0.000010", "0.000000")
    report = gg.compare(loaded(tmp_path, keys), SMALL_LLAMA | {"rms_norm_eps": 1e-12})
    assert not report.findings
    assert "llama.attention.layer_norm_rms_epsilon" in [entry.node for entry in report.unchecked]
    assert gg.compare(loaded(tmp_path, keys), SMALL_LLAMA).findings


def test_the_summary_stands_in_for_missing_keys(tmp_path):
    trace = loaded(tmp_path, LOADER[LOADER.index("print_info") :])
    assert not gg.compare(trace, SMALL_LLAMA).findings
    wrong = SMALL_LLAMA | {"rope_theta": 1e4}
    assert found(gg.compare(trace, wrong)) == [("hyperparameter", "llama.rope.freq_base")]


def test_an_override_counts(tmp_path):
    line = "validate_override: Using metadata override (float) 'llama.rope.freq_base' = 7.000000\n"
    assert loaded(tmp_path, LOADER + line).metadata["llama.rope.freq_base"] == 7


def test_a_model_that_is_listed_twice_is_one_and_two_models_are_two(tmp_path):
    assert loaded(tmp_path, LOADER * 2 + LOADER[:1500]).about.recording is None
    draft = LOADER.replace("= 256", "= 512")
    trace = loaded(tmp_path, LOADER + draft, evaluation=1)
    assert trace.metadata["llama.feed_forward_length"] == 512


@pytest.mark.parametrize(
    "line",
    [
        "llama_model_loader: - tensor    7:   blk.0.attn_k.weight q4_K [  4096,  1024,   1,   1 ]",
        "[   8/ 291] blk.0.attn_k.weight - [ 4096,  1024,     1,     1], type =   q4_K, size = 2",
    ],
)
def test_tensors_as_older_loaders_and_llama_quantize_list_them(tmp_path, line):
    assert tensors(loaded(tmp_path, line)) == {"blk.0.attn_k.weight": ("q4_K", (4096, 1024, 1, 1))}


@pytest.mark.parametrize("way", ["bom", "powershell", "fenced", "quoted", "no-break spaces"])
def test_a_configuration_alone_opens(tmp_path, way):
    text = MANGLED[way](json.dumps(CONFIG, indent=2))
    assert dict(loaded(tmp_path, text, "config.json").metadata) == CONFIG
    assert dict(gg.load(tmp_path).metadata) == CONFIG


@pytest.mark.parametrize("release", ["b9222", "b6191", "1.0"])
def test_the_real_loader(tmp_path, release):
    path = models.small_llama()
    if release == "1.0":
        command = models.decode_command(path)
    else:
        command = [needs.llama_program("llama-simple", release), "-m", path, "-n", "1", "Hi"]
    done = subprocess.run(command, env=os.environ | {"LLAMA_TRACE": "1"}, capture_output=True)
    trace, real = loaded(tmp_path, done.stderr), gg.load(path)
    assert tensors(trace) == tensors(real)
    assert len(trace.metadata) == len(real.metadata) - 4  # the vocabulary and the template
    assert all(real.metadata[key] == value for key, value in trace.metadata.items())
    report = gg.compare(trace, models.small_llama_folder())
    assert (report.verdict, report.checked) == ("incomplete", len(real) + 9)


def test_no_converted_model_contradicts_its_configuration(tmp_path, exhaustive):
    names = ["phi3", "gpt_oss", "deepseek_v3"]
    for name in zoo.NAMES if exhaustive else names:
        text, folder = dumped(zoo.gguf(name)), zoo.checkpoint(name)
        middle = text.rindex("* Dumping")
        for part in (text, text[:middle], text[middle:]):
            for reference in (folder, folder / "config.json"):
                assert not gg.compare(loaded(tmp_path, part), reference).findings, name


@pytest.mark.parametrize("style", ["text", "loader"])
def test_a_wrapped_listing_is_not_misread(tmp_path, path, style):
    text = LOADER[: LOADER.index("print_info")] if style == "loader" else dumped(path, style)
    clean = loaded(tmp_path, text)
    for width in range(50, 125, 3):
        trace = loaded(tmp_path, re.sub(f"(.{{{width}}})(?=.)", "\\1\n", text))
        numbers = {k: v for k, v in trace.metadata.items() if k.startswith("llama.")}
        assert numbers.items() <= clean.metadata.items(), width
        assert tensors(trace).items() <= tensors(clean).items(), width
        assert trace.metadata["general.architecture"] == "llama", width


def test_json_that_another_tool_has_rewritten(tmp_path, path):
    text = dumped(path, "json")
    changed = re.sub(r"(?<=[\[ ])(\d+)(?=[,\]}])", r"\1.0", text.replace("500000.0", '"500000"'))
    changed = json.dumps(json.loads(changed), sort_keys=True)
    assert repr(reading(loaded(tmp_path, changed))) == repr(reading(loaded(tmp_path, text)))


@pytest.mark.parametrize("name", ["two-backends.log", "splits-1.b9222.log", "vulkan-invalid.log"])
def test_a_listing_before_something_else_still_meets_a_configuration(tmp_path, name):
    text = needs.sample(name).read_text(encoding="utf-8")
    trace = loaded(tmp_path, LOADER + text)
    assert everything(trace) == everything(loaded(tmp_path, text))
    report = gg.compare(trace, SMALL_LLAMA | {"rope_theta": 1e4})
    assert found(report) == [("hyperparameter", "llama.rope.freq_base")]


def test_against_transformers_own_objects(tmp_path):
    config = needs.module("transformers").LlamaConfig(**SMALL_LLAMA | {"rope_theta": 1e4})
    trace, folder = loaded(tmp_path, LOADER), models.small_llama_folder()
    assert found(gg.compare(trace, config)) == [("hyperparameter", "llama.rope.freq_base")]
    log = loaded(
        tmp_path, LOADER.replace("= 8192", "= 100") + needs.sample("two-backends.log").read_text()
    )
    assert ("hyperparameter", "llama.context_length") in found(gg.diagnose(log, hf=folder))


@pytest.mark.parametrize("spelling", [str, float])
def test_a_number_counts_however_the_configuration_spells_it(tmp_path, path, spelling):
    wrong = CONFIG | {"rope_theta": 1e4, "intermediate_size": 64}
    spelt = {key: n if isinstance(n, str) else spelling(n) for key, n in wrong.items()}
    listing, folder = loaded(tmp_path, dumped(path)), tmp_path / "model"
    due = gg.compare(listing, wrong)
    assert ("hyperparameter", "llama.rope.freq_base") in found(due)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(spelt))
    for reference in (spelt, folder):
        report = gg.compare(listing, reference)
        assert (found(report), report.checked) == (found(due), due.checked)
    save_file({"model.norm.weight": np.ones(32, np.float32)}, folder / "model.safetensors")
    assert ("hyperparameter", "llama.rope.freq_base") in found(gg.compare(path, folder))


@pytest.mark.parametrize("count", [10**400, np.inf, np.nan], ids=["vast", "inf", "nan"])
def test_an_absurd_number_in_a_configuration_is_a_mismatch(tmp_path, path, count):
    report = gg.compare(loaded(tmp_path, dumped(path)), CONFIG | {"num_hidden_layers": count})
    assert found(report) == [("hyperparameter", "llama.block_count")]


def test_keys_alone_are_not_told_to_be_recorded(tmp_path):
    (gap,) = gg.check(loaded(tmp_path, LOADER)).about.gaps
    assert "give the GGUF itself" in gap.remedy
