"""Which rows go on to the logits, in real llama.cpp."""

import pytest

import ggnb as gg
from support import models, runs
from support.comparing import assert_healthy

BATCHED = ("llama-batched", "-p", models.PROMPT, "-n", "7", "-np", "2", "-kvu")


def checked(folder, command, fault=None):
    run = gg.record(command, out=folder / "run.ggtrace", env=runs.planted(fault))
    assert run.returncode == 0, run.stderr
    return gg.check(run)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("output early", "' is' at position 4 in row 4, gets none"),
        ("output twice", "twice"),
        ("outputs swapped", "row 1 before row 0"),
    ],
)
def test_a_wrong_output_row(tmp_path, fault, words):
    (finding,) = checked(tmp_path, runs.command(*BATCHED), fault).findings
    assert finding.kind == "wrong output row"
    assert words in finding.message
    assert finding.about.trace[finding.index].tensor.is_leaf


@pytest.mark.parametrize("batch", ["64", "6"])
def test_endings_that_are_scored_need_no_logits_at_their_ends(tmp_path, batch):
    task = ["Cities", "The capital of France", "0", "is a big city", "is", "was not", "lies north"]
    (path := tmp_path / "tasks.txt").write_text("\n".join(task) + "\n")
    flags = ("--hellaswag", "-f", str(path), "-c", "64", "-ub", batch, "-kvu")
    assert_healthy(checked(tmp_path, runs.command("llama-perplexity", *flags)))


def test_a_draft_and_its_verification(tmp_path):
    flags = ("-md", str(models.small_llama()), "-p", models.PROMPT, "-n", "4", "-c", "256")
    assert_healthy(checked(tmp_path, runs.command("llama-speculative", *flags, "-td", "1")))
