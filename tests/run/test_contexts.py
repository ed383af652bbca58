"""What the model saw, and the checks that need no reference, on real llama.cpp."""

import sys

import pytest

import ggnb as gg
from support import models, needs, runs
from support.runs import LONG, OTHER, SHIFTING, completion


@pytest.fixture
def record(tmp_path):
    def record(command, fault=None, **options):
        release = "b6191" if "b6191" in command[0] else "b9222"
        env = runs.planted(fault, release) | options.pop("env", {})
        return gg.record(command, out=tmp_path / "run.ggtrace", env=env, **options)

    return record


def only(run):
    report = gg.check(run)
    assert len(report.findings) == 1, report
    return report.findings[0]


def assert_healthy(run):
    report = gg.check(run)
    assert report.ok, report
    assert not report.unchecked
    return report


@pytest.mark.parametrize(
    ("release", "flags", "env"),
    [
        ("b9222", (), {}),
        ("b9222", ("-fa", "off", "-ub", "2"), {}),
        ("b9222", ("-ctk", "q8_0", "-ctv", "q8_0"), {}),
        ("b6191", (), {}),
        ("b6191", (), {"LLAMA_SET_ROWS": "0"}),  # writes with CPY, as older releases do
        ("b6191", ("-fa",), {"LLAMA_SET_ROWS": "0"}),
    ],
)
def test_one_sequence(record, release, flags, env):
    run = record(completion(*flags, release=release), env=env)
    (sequence,) = run.sequences()
    assert (sequence.ids[:5], sequence.positions) == (models.PROMPT_IDS, list(range(8)))
    assert run.stdout.startswith(sequence.text)
    assert_healthy(run)


def test_a_character_that_takes_several_tokens(record):
    assert record(completion("-n", "1", prompt="猫 🐈")).sequences()[0].text == "猫 🐈"


@pytest.mark.parametrize("options", [{"keep": "l_out-*"}, {"layers": 1}])
def test_a_recording_without_the_caches_values(record, options):
    run = record(completion(), **options)
    assert [sequence.positions for sequence in run.sequences()] == [list(range(8))]
    assert not gg.check(run).findings


def test_evaluations_that_were_left_out_are_told_from_the_cache(record):
    run = record(completion(), evaluations=[3])
    assert run.sequences()[0].ids[:5] == models.PROMPT_IDS
    assert_healthy(run)


def test_shifts(record):
    run = record(completion(*SHIFTING, release="b6191"))
    (sequence,) = run.sequences()
    assert sequence.positions == [*range(31), *range(17, 31), *range(17, 26)]
    assert_healthy(run)
    assert_healthy(run[-1])


def test_a_shift_in_b9222(record):
    flags = ("-n", "12", "--ignore-eos", "--context-shift")
    run = record(completion(*flags, prompt=models.PROMPT * 50))
    assert run.sequences()[0].positions[-1] < 250
    assert_healthy(run)


def test_two_sequences_in_one_cache(record):
    command = runs.command("llama-batched", "-p", models.PROMPT, "-n", "9", "-np", "2", "-kvu")
    run = record(command)
    assert [(s.ids[:5], s.positions) for s in run.sequences()] == [
        (models.PROMPT_IDS, [*range(9)])
    ] * 2
    assert_healthy(run)
    finding = only(record(command, "leak"))
    assert (finding.kind, finding.op, finding.layer) == ("other sequence", "FLASH_ATTN_EXT", 0)
    assert "two tokens at one position" in finding.message


@pytest.mark.parametrize("flags", [(), ("-kvu",)])
def test_clients_that_share_a_system_prompt(record, flags):
    run = record(
        runs.command(
            "llama-parallel", "-np", "2", "-ns", "3", "-n", "3", "-c", "2048", "-pps", *flags
        )
    )
    sequences = run.sequences()
    assert len(sequences) == 3
    for sequence in sequences:
        assert sequence.text.startswith("Transcript of a never ending dialog")
        assert sequence.positions == list(range(len(sequence.ids)))
    assert_healthy(run)


@pytest.mark.parametrize("flags", [(), ("-kvu",)])
def test_a_server_with_two_slots_and_a_reused_prompt(tmp_path, flags):
    options = ("-np", "2", "--slot-save-path", str(tmp_path), *flags)
    with runs.server(tmp_path / "run.ggtrace", *options) as (run, post):
        for slot, prompt in [(0, LONG), (1, "One two three"), (0, OTHER), (1, LONG), (1, LONG)]:
            post("completion", prompt=prompt, n_predict=2, id_slot=slot, temperature=0)
        post("slots/0?action=save", filename="slot")
        post("slots/1?action=restore", filename="slot")
        post("completion", prompt=OTHER + " Seine", n_predict=2, id_slot=1, temperature=0)
    texts = [sequence.text for sequence in run.sequences()]
    prompts = [LONG, "One two three", OTHER, LONG, LONG, OTHER + " Seine"]
    assert [text[: len(p)] for text, p in zip(texts, prompts, strict=True)] == prompts
    assert_healthy(run)


def test_the_same_context_must_give_the_same_values(tmp_path):
    with runs.server(tmp_path / "run.ggtrace", "-np", "1", fault="by batch") as (run, post):
        for _ in range(2):  # the second evaluates the prompt's last token by itself
            post("completion", prompt=LONG, n_predict=1)
    finding = only(run)
    assert (finding.kind, finding.op, finding.layer) == ("inconsistent values", "SET_ROWS", 2)


@pytest.mark.parametrize(
    ("fault", "kind", "node", "words"),
    [
        ("future", "future token", "__fattn__-0", "1 later token"),
        ("both ways", "future token", "__fattn__-0", "4 later tokens"),
        ("hole", "missing context", "__fattn__-0", "none at position 3. The cache still holds"),
        ("lost start", "missing context", "__fattn__-0", "back to position 1"),
        ("lost all", "missing context", "__fattn__-0", "nothing but itself"),
        ("not itself", "missing context", "__fattn__-0", "its own cell"),
        ("empty", "empty cell", "__fattn__-0", "cell 40"),
        ("overwritten", "misplaced write", "cache_k_l0 (view)", "cell 2"),
        ("v elsewhere", "misplaced write", "cache_v_l0 (view)", "cell 15 of cache_v_l0"),
        ("zeroed", "changed cell", "cache_k_l2", "Cell 2 of cache_k_l2 no longer holds ' of'"),
        ("one bit", "changed cell", "cache_k_l2", "Cell 4 of cache_k_l2 no longer holds ' is'"),
    ],
)
def test_a_fault_in_a_mask_or_a_cell(record, fault, kind, node, words):
    finding = only(record(completion("-n", "13", "--ignore-eos"), fault))
    assert (finding.kind, finding.node) == (kind, node)
    assert words in finding.message


def test_a_position_that_stalls(record):
    finding = only(record(completion("-n", "13", "--ignore-eos"), "position again"))
    assert finding.kind == "wrong position"
    assert finding.index == finding.about.trace.find(op="ROPE")[0].src[1].index
    assert "should be 14" in finding.message


def test_a_shift_that_leaves_out_a_layer(record):
    finding = only(record(completion(*SHIFTING, "-n", "30", release="b6191"), "shift skips"))
    assert (finding.kind, finding.node, finding.layer) == ("wrong shift", "cache_k_l3", 3)
    assert "in evaluation 28 leaves out" in finding.message


def test_b9222_turns_the_keys_the_wrong_way_in_self_extend(record):
    """It halves positions 0 to 7, but turns the keys of 7 by +4, and not by -4."""
    command = completion("-gan", "2", "-gaw", "8", "-n", "2", prompt=LONG)
    finding = only(record(command))
    assert (finding.kind, finding.node) == ("wrong shift", "cache_k_l0")
    assert "their keys are at 11 and 4" in finding.message
    assert_healthy(record(command, "self-extend mended"))


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("shift base", "its freq_base is 1000, and they were written with 100000"),
        ("shift mode", "its mode is 'neox', and they were written with 'normal'"),
        ("shift gain", "multiplies them by 1.1"),
    ],
)
def test_a_wrong_shift(record, fault, words):
    finding = only(record(completion(*SHIFTING, release="b6191"), fault))
    assert (finding.kind, finding.op, finding.evaluation) == ("wrong shift", "ROPE", 28)
    assert words in finding.message


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("shift not run", "moved to position 2, but its keys are still at 16"),
        ("shift too far", "moved to position 2, but a shift has turned its keys to 1"),
        ("shift too near", "moved to position 2, but a shift has turned its keys to 3"),
        ("shift misses a cell", "moved to position 6, but its keys are still at 20"),
    ],
)
def test_keys_that_do_not_follow_their_positions(record, fault, words):
    """The shift keeps 2 of 31 tokens and drops the next 14."""
    finding = only(record(completion(*SHIFTING, "-n", "34", release="b6191"), fault))
    assert (finding.kind, finding.node) == ("wrong shift", "cache_k_l0")
    assert words in finding.message


@pytest.mark.parametrize("flags", [(), ("-fa",)])
def test_restored_tokens_are_told_and_recomputed(record, tmp_path, flags):
    run = record(runs.restoring(tmp_path, *flags))
    (sequence,) = run.sequences()
    assert sequence.text.startswith(OTHER)
    assert any("8 were recomputed" in note for note in assert_healthy(run).notes)


@pytest.mark.parametrize(
    ("fault", "node", "count", "words"),
    [
        ("v late", "cache_v_l0", 4, "1 cell too late"),
        ("one k late", "cache_k_l2", 1, "1 cell too late"),
        ("one k lost", "cache_k_l3", 1, "all zero"),
    ],
)
def test_a_cache_that_is_restored_wrongly(record, tmp_path, fault, node, count, words):
    finding = only(record(runs.restoring(tmp_path), fault))
    assert (finding.kind, finding.node, finding.count) == ("wrong restore", node, count)
    assert words in finding.message


def test_b9222_feeds_the_last_restored_token_again(record, tmp_path):
    finding = only(record(runs.restoring(tmp_path, release="b9222")))
    assert (finding.kind, finding.node) == ("repeated token", "inp_tokens")
    assert "' city' at position 7 was restored, and is fed again at 8" in finding.message


def test_a_word_that_the_prompt_repeats_is_no_fault(record, tmp_path):
    assert_healthy(record(runs.restoring(tmp_path, prompt=models.PROMPT + " a big city city on")))


def pytest_generate_tests(metafunc):
    if "tiny" in metafunc.fixturenames:
        some = [
            "gemma3-dense",
            "mpt-dense",
            "qwen2vl-dense",
            "deepseek2-moe",
            "mamba2-dense",
            "qwen3next-moe",
            "deepseek32-moe",
            "glm5-next-moe",
        ]
        every = metafunc.config.getoption("--exhaustive")
        metafunc.parametrize("tiny", list(models.tiny_models()) if every else some)


@pytest.mark.parametrize("flash", [True, False])
def test_other_architectures(record, tiny, flash):
    command = models.decode_command(models.tiny_models(tiny)[tiny], flash_attention=flash)
    run = record([*command, "--long"])
    # A diffusion model keeps nothing between batches, so llama.cpp numbers each from 0.
    lengths = [64, 36, 1, 1, 1] if tiny == "rnd1-moe" else [103]
    assert [one.positions for one in run.sequences()] == [list(range(n)) for n in lengths]
    assert not gg.check(run).findings


STATES = """
import ctypes, sys, llama_cpp as llama
llama.llama_backend_init()
model = llama.llama_model_load_from_file(sys.argv[1].encode(), llama.llama_model_default_params())
params = llama.llama_context_default_params()
params.n_ctx, params.n_seq_max, params.n_threads, params.n_threads_batch = 512, 2, 1, 1
context = llama.llama_init_from_model(model, params)
memory = llama.llama_get_memory(context)
PARTIAL = 1  # only the recurrent state

def decode(*entries):
    batch = llama.llama_batch_init(len(entries), 0, 1)
    batch.n_tokens = len(entries)
    for i, (sequence, position, id) in enumerate(entries):
        batch.token[i], batch.pos[i], batch.n_seq_id[i], batch.logits[i] = id, position, 1, 1
        batch.seq_id[i][0] = sequence
    assert llama.llama_decode(context, batch) == 0

decode((0, 0, 1), (0, 1, 20), (1, 0, 1), (1, 1, 30))
size = llama.llama_state_seq_get_size_ext(context, 0, PARTIAL)
saved = (ctypes.c_uint8 * size)()
llama.llama_state_seq_get_data_ext(context, saved, size, 0, PARTIAL)
if sys.argv[2] == "crossed":
    llama.llama_state_seq_set_data_ext(context, saved, size, 1, PARTIAL)
decode((0, 2, 40), (1, 2, 50))
llama.llama_memory_seq_rm(memory, 0, -1, -1)
llama.llama_memory_seq_cp(memory, 1, 0, -1, -1)
decode((0, 3, 60))
decode((1, 3, 70))
llama.llama_memory_seq_rm(memory, 0, -1, -1)
decode((0, 0, 2), (0, 1, 80))
"""


@pytest.mark.parametrize("name", ["mamba2-dense", "jamba-dense", "qwen3next-moe"])
def test_recurrent_states_are_followed_through_copies(record, name):
    needs.module("llama_cpp")
    run = record([sys.executable, "-c", STATES, models.tiny_models(name)[name], "healthy"])
    wanted = [[1, 20, 40], [1, 30, 50, 60], [1, 30, 50, 70], [2, 80]]
    assert [sequence.ids for sequence in run.sequences()] == wanted
    # Through ctypes, only attention shows which sequence a state ought to be of.
    assert gg.check(run).verdict == ("incomplete" if name == "mamba2-dense" else "ok")


def test_a_hybrid_model_with_another_sequences_state(record):
    model = models.tiny_models("qwen3next-moe")["qwen3next-moe"]
    finding = only(record([sys.executable, "-c", STATES, model, "crossed"]))
    assert (finding.kind, finding.evaluation) == ("wrong state", 1)
    assert "the recurrent state that 'tok_20' at position 1" in finding.message
