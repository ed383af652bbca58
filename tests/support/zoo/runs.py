"""The zoo's models in real llama.cpp, and their comparison with transformers."""

import functools

import numpy as np

import ggnb as gg
from support import models, zoo
from support.zoo.editing import Model

SHORT = [1, 20, 30, 40, 50, 60]  # what decode.py feeds, without and with --long
LONG = np.random.default_rng(0).integers(3, 128, 103).tolist()
# Where llama.cpp really differs from transformers; docs/ports.md has the list.
KNOWN = dict.fromkeys(["gpt_neox", "falcon", "mpt", "bert"], "op:ffn_gelu-*")
KNOWN["gemma3n"] = "parameter:node_82"


@functools.cache
def reference(name, long=False):
    return gg.from_transformers(zoo.checkpoint(name), prompt=LONG if long else SHORT)


def edited(name, folder, *edits, kind="F32"):
    model = Model(zoo.gguf(name))
    for edit in edits:
        edit(model)
    path = model.write(folder / "model.gguf")
    path.with_suffix(f".{kind.lower()}.gguf").unlink(missing_ok=True)
    return path if kind == "F32" else models.quantised(path, kind)


def recorded(path, folder, *, long=False, flash_attention=True):
    """None if llama.cpp refuses the file."""
    command = models.decode_command(path, flash_attention=flash_attention)
    try:
        run = gg.record([*command, *["--long"] * long], out=folder / "run.ggtrace")
    except gg.Error:
        return None
    return run if run.returncode == 0 else None


def compared(name, folder, *edits, kind="F32", long=False, **options):
    path = edited(name, folder, *edits, kind=kind) if edits else zoo.gguf(name, kind)
    run = recorded(path, folder, long=long, **options)
    assert run is not None
    return gg.compare(run, reference(name, long), accept=KNOWN.get(name, ()))
