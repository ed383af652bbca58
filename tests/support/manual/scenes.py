"""What the manual's examples find around them: files, programs and planted faults."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ggnb as gg
from support import loras, models, needs, programs, recordings, replays, runs, whisper
from support.planting import planted
from support.small_runs import ZEPHYR


class Scene(NamedTuple):
    files: Mapping[str, Callable[[Path], object]]  # how to make each, if an example names it
    env: Callable[[], dict] = dict
    statuses: tuple[int, ...] = ()  # of a block's commands; 0 for those not given
    exhaustive: bool = False

    def set(self, folder, code):
        """Makes the files that `code` names, and gives the environment to run it in."""
        needs.slow()
        if any(word in code for word in ("transformers", "torch", "--hf")):
            needs.module("transformers")
        path = [Path(sys.executable).parent]
        if "llama-" in code:
            path.append(Path(needs.llama_program("llama-completion")).parent)
        if "whisper-cli" in code:
            path.append(Path(needs.whisper_program()).parent)
        for name, make in self.files.items():
            if name in code:
                make(folder / name)
        env = {"PATH": os.pathsep.join(map(str, [*path, os.environ["PATH"]]))}
        env["LLAMA_ARG_THREADS"] = "1"  # some planted kernels are not safe with more
        return os.environ | env | self.env()


def linked(source, *arguments):
    return lambda path: path.symlink_to(source(*arguments))


def recorded(recording, *arguments):
    """A copy, since an example may write over it."""
    return lambda path: shutil.copyfile(recording(*arguments).path, path)


def written(text):
    return lambda path: path.write_text(text)


def _gate_for_up(path):
    with planted(models.small_llama(), path) as weights:
        for layer in range(4):
            weights.swap(f"blk.{layer}.ffn_gate.weight", f"blk.{layer}.ffn_up.weight")


def _outlier(path):
    with planted(models.small_llama(), path) as weights:
        weights.stored("blk.2.ffn_norm.weight")[17] = 9000


def _adapter(path):
    loras.written(path, loras.adapter(), alpha=4.0)


def _merged(path):
    loras.merged(loras.adapter()).save_pretrained(path)
    for file in models.small_llama_folder().glob("tokenizer*.json"):
        shutil.copy(file, path)


def _program(path):
    gg.save(gg.run(gg.ops.mul_mat(replays.normal(64, 4), replays.normal(64, 2))), path)


def _build(path):
    path.parent.mkdir()
    path.symlink_to(replays.library())


def _faulty_run(path):
    gg.record(runs.completion("-n", "1", kind="Q8_0"), out=path, env=replays.fault("tail"))


def _nan(path):
    gg.save(gg.run(gg.ops.sqrt(gg.ops.tensor(np.array([4.0, -1.0]), name="x")).named("root")), path)


def _notebook(path):
    needs.module("nbval")
    shutil.copyfile(needs.ROOT / "notebooks" / "07-a-notebook-as-a-test.ipynb", path)
    shutil.copy(needs.ROOT / "notebooks" / "07-snapshot.npz", path.parent)


def _clone(path):
    """A repository for `pre-commit` to put its hook in."""
    needs.module("pre_commit")
    subprocess.run([needs.program("git"), "init", "-q", path.parent], check=True)


def _ggml():
    needs.program("c++")
    return dict(zip(("INCLUDE", "LIB"), map(str, programs.ggml_folders("1.0")), strict=True))


def _fault(source, name, **settings):
    return lambda: runs.planted(name, source=needs.ROOT / "tests" / source) | settings


SMOLLM2 = {
    "model.gguf": linked(models.smollm2_gguf, "Q8_0"),
    "model-f16.gguf": linked(models.smollm2_gguf, "F16"),
    "run.ggtrace": recorded(recordings.smollm2),
    "moe.ggtrace": recorded(recordings.tiny, "clover_moe-moe"),
}
# The random llama of four layers, on which a command takes seconds.
SMALL = {
    "model.gguf": linked(models.small_llama, "Q8_0"),
    "port.gguf": linked(models.small_llama),
    "checkpoint": linked(models.small_llama_folder),
    "run.ggtrace": recorded(replays.small_llama),
    "good.ggtrace": recorded(replays.small_llama),
    "story.txt": written(models.PROMPT * 50),
}
_F16 = SMALL | {"model.gguf": linked(models.small_llama)}
_WHISPER = {
    "ggml-tiny.bin": lambda path: whisper.write(models.hub_folder("openai/whisper-tiny"), path),
    "speech.wav": whisper.tone,
}

FOR_PYTHON = Scene(SMOLLM2)
HEALTHY = Scene(SMALL)
# For shell blocks, by page and heading. Any other gets HEALTHY.
FOR_SHELL = {
    ("symptoms.md", "My port prints garbage"): Scene(
        SMALL | {"port.gguf": _gate_for_up}, statuses=(1,)
    ),
    ("symptoms.md", "My kernel is wrong on one backend"): Scene(
        SMALL, _fault("kernels/replayed.c", "heads"), (1,)
    ),
    ("symptoms.md", "It goes wrong after many tokens"): Scene(
        _F16, _fault("run/faults/caches.c", "shift base"), (1,)
    ),
    ("symptoms.md", "I have a NaN"): Scene({"model.gguf": _outlier}, statuses=(1,)),
    ("audit.md", "Causes"): Scene(
        SMALL, _fault("run/faults/kernels.c", "tail dropped"), (1,), exhaustive=True
    ),
    ("audit.md", "Fused kernels"): Scene(
        SMALL, _fault("run/faults/fused.c", "source", WEIGHT="blk.2.attn_norm"), (1,)
    ),
    ("memory.md", "Overwritten tensors"): Scene(
        SMALL, _fault("kernels/strays.c", "residual", LAYER="1", FROM="0"), (1,)
    ),
    ("beyond-decoders.md", "Encoders, speech and vision"): Scene(
        _WHISPER, statuses=(1,), exhaustive=True
    ),
    ("chats-and-loras.md", "Chat templates"): Scene(
        _F16 | {"zephyr.jinja": written(ZEPHYR)}, statuses=(1,), exhaustive=True
    ),
    ("chats-and-loras.md", "LoRAs"): Scene(
        _F16 | {"lora.gguf": _adapter, "merged-model": _merged}, statuses=(1,), exhaustive=True
    ),
    ("command-line.md", "Exit status and JSON"): Scene({"bad.ggtrace": _nan}, statuses=(1,)),
    ("compare.md", "Where the texts part"): Scene(SMOLLM2, statuses=(0, 1), exhaustive=True),
    ("diagnose.md", "diagnose"): Scene(SMOLLM2, exhaustive=True),
    ("notebooks-as-tests.md", "Notebooks as tests"): Scene(
        {"my-notebook.ipynb": _notebook}, exhaustive=True
    ),
    ("replay.md", "Replaying and reducing"): Scene(
        {"run.ggtrace": _faulty_run, "build/bin": _build},
        _fault("kernels/replayed.c", "tail"),
        (1, 0),
        exhaustive=True,
    ),
    # The page says how the two logs differ. tests/formats/test_logs.py compares them.
    ("printing.md", "llama.cpp's eval-callback log"): Scene(SMALL, statuses=(0, 0, 1)),
    ("replay.md", "The program"): Scene({"bug.cpp": _program}, _ggml),
    ("CONTRIBUTING.md", "Contributing"): Scene({"pre-commit": _clone}),
}
