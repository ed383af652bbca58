"""Every architecture of the zoo, healthy and mutated. Without --exhaustive, a seeded sample."""

import itertools
import random

import pytest

import ggnb as gg
from support import zoo
from support.comparing import assert_healthy
from support.zoo import runs, sweep

# Each has something that the others lack.
HARD = [
    ("falcon_h1", "Q4_0", True),
    ("mamba2", "F32", True),
    ("qwen35_moe", "Q4_0", True),
    ("gemma3n", "F32", False),
    ("gpt_oss", "Q4_0", False),
    ("deepseek_v2", "Q4_0", False),
    ("llama3", "F32", True),
    ("bert", "F32", False),
]
ROUNDS = len(sweep.WAYS)


def pytest_generate_tests(metafunc):
    every, rng = metafunc.config.getoption("--exhaustive"), random.Random(0)
    if "long" in metafunc.fixturenames:
        cases = list(itertools.product(zoo.NAMES, ["F32", "Q4_0"], [False, True]))
        some = dict.fromkeys([*HARD, *rng.sample(cases, 8)])
        metafunc.parametrize(("name", "kind", "long"), cases if every else some)


def test_a_healthy_run(name, kind, long, tmp_path):
    report = runs.compared(name, tmp_path, kind=kind, long=long, flash_attention=len(name) % 2)
    assert_healthy(report)
    assert len(report.accepted) == (name in runs.KNOWN)
    assert all(row["reference"] for row in report.tables["weights"].rows)


@pytest.mark.parametrize("name", zoo.NAMES)
def test_a_healthy_file_against_its_folder(name, exhaustive):
    for kind in ["F32", "Q4_0"] if exhaustive or name == "falcon_h1" else ["F32"]:
        report = gg.compare(zoo.gguf(name, kind), zoo.checkpoint(name))
        assert report.ok, report
        assert not report.unchecked


def test_mutations_are_named_and_none_is_blamed_wrongly(exhaustive, tmp_path):
    cases = list(itertools.product(zoo.NAMES, range(ROUNDS)))
    grades = []
    for name, number in cases if exhaustive else random.Random(0).sample(cases, 3 * ROUNDS):
        if found := sweep.trial(name, number, tmp_path):
            grades.append(sweep.graded(*found))
            assert grades[-1] in ("named", "located"), (name, number, found[1])
            assert not any("The search dropped" in note for note in found[1].notes)
    assert grades.count("named") >= 0.9 * len(grades) > 0
