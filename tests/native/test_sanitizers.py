"""The entry points under AddressSanitizer and UBSan, and the threads under ThreadSanitizer."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import ggnb as gg
from ggnb import _native
from ggnb._backends import native
from ggnb._backends.plan import Plan
from ggnb._core.types import TYPES
from support import native_builds, needs
from support.native_cases import large_nodes, table_nodes

HERE = Path(__file__).parent


def program_of(node):
    graph = gg.Graph(node)
    plan = Plan.of(graph, {node.owner}, ())
    return [owner.data() for owner in plan.given], native.describe(plan)


def under_sanitizers(script, *arguments):
    module = native_builds.sanitized_module()
    runtimes = (
        subprocess.check_output([native_builds.compiler(), f"-print-file-name={name}"], text=True)
        for name in ("libasan.so", "libstdc++.so")
    )
    environment = os.environ | {
        "LD_PRELOAD": " ".join(path.strip() for path in runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:max_allocation_size_mb=64",
    }
    command = [sys.executable, HERE / script, module, *map(str, arguments)]
    return subprocess.run(command, cwd=HERE.parent, env=environment, capture_output=True, text=True)


def write_seeds(path):
    nodes = [*table_nodes(4), *table_nodes(2, empty=0.2), *large_nodes().values()]
    programs = [program for program in map(program_of, nodes) if program[1]]
    assert {step[0] for _, steps in programs for step in steps} == set(_native.kernels())
    types = {name: (type.block, type.size) for name, type in TYPES.items()}
    path.write_bytes(pickle.dumps((programs, types)))
    return path


def test_damaged_arguments_are_refused_or_computed_in_bounds(tmp_path, exhaustive):
    count = 100_000 if exhaustive else 4000
    done = under_sanitizers("fuzzer.py", write_seeds(tmp_path / "seeds.pickle"), 0, count)
    last = done.stdout.splitlines()[-1:]
    assert done.returncode == 0, f"case {last}: {done.stderr[-6000:]}"
    outcomes = json.loads(*last)
    print(outcomes)
    assert sum(outcomes.values()) == count
    assert min(outcomes["computed"], outcomes["refused"]) > count / 5


@pytest.mark.parametrize("kind", ["gguf", "safetensors", "log", "dot"])
def test_damaged_files_are_read_in_bounds(kind, tmp_path):
    count = 100
    done = under_sanitizers("sanitized.py", "formats.fuzzing", kind, count, tmp_path)
    assert done.returncode == 0, done.stderr[-6000:]
    assert sum(map(int, done.stdout.split())) == count


def test_damaged_recordings_are_read_and_run_in_bounds(tmp_path):
    chosen = ["recording/test_format.py", "-k", "damaged_bytes or lies_under"]
    chosen.append(f"--basetemp={tmp_path}")  # or pytest would clear out older runs' folders
    done = under_sanitizers("sanitized.py", "pytest", "-sq", "-p", "no:cacheprovider", *chosen)
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    assert "8 passed" in done.stdout  # two tests, each on four files


def test_the_pool_has_no_race(tmp_path, exhaustive):
    sources = [HERE / "pool_stress.cpp", needs.ROOT / "native" / "core" / "pool.cpp"]
    options = ["-std=c++17", "-O1", "-g1", "-fsanitize=thread", f"-I{needs.ROOT / 'native'}"]
    program = tmp_path / "stress"
    subprocess.run([native_builds.compiler(), *options, *sources, "-o", program], check=True)
    teams = 2000 if exhaustive else 40
    command = [*native_builds.without_randomised_addresses(program), str(teams)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert (done.returncode, done.stderr, done.stdout) == (0, "", f"{60 * teams} loops\n")


def test_results_do_not_depend_on_the_thread_count(monkeypatch, exhaustive):
    """With --exhaustive the kernels also run under ThreadSanitizer, which needs another build."""
    if exhaustive:
        command = native_builds.thread_sanitized_driver()
        driver = native_builds.Driver(command, _native.targets()[-1])
        driver.patch(monkeypatch, _native)
    for node in [*large_nodes().values(), *table_nodes(3 if exhaustive else 1)]:
        runs = (gg.run(node, threads=threads)[node].numpy().tobytes() for threads in (1, 2, 5))
        assert len(set(runs)) == 1, node
    if exhaustive:
        driver.close()
