"""Seeded mutations of the zoo's files, and what compare makes of each.

`python -m support.zoo.sweep [COUNT [NAME…]]`, in tests/, prints the table of docs/ports.md.
"""

import functools
import random
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ggnb as gg
from support import zoo
from support.zoo import editing, runs

WAYS = ("scale", "negate", "transpose", "swap", "zero", "change a key", "drop a key")
GRADES = ("named", "located", "wrong", "missed")


class Mutation(NamedTuple):
    way: str
    edit: object
    targets: tuple[str, ...]  # the ends of the weights' names, or the key
    words: str  # a pattern for the change, as the first finding must give it


def drawn(model, way, rng):
    if way.endswith("key"):
        return _of_key(model, way, rng)
    names = [name for name, values in model.tensors.items() if way != "transpose" or _sides(values)]
    name = rng.choice(names)
    target = rng.choice([name, re.sub(r"^blk\.\d+\.", "", name)])  # in one layer, or in all
    if way == "swap":
        return _swap(model, name, target, rng)
    factor = rng.choice([0.5, 1.1, 2, 8])
    change, words = {
        "scale": (lambda w: w * factor, rf"scaled by {factor}\b"),
        "negate": (np.negative, "negated"),
        "transpose": (lambda w: np.squeeze(w).mT.reshape(w.shape), "transposed"),
        "zero": (np.zeros_like, "all zero"),
    }[way]
    return Mutation(way, editing.tensor(target, change), (target,), words)


def _sides(values):
    return sum(n > 1 for n in values.shape) > 1


def _swap(model, name, target, rng):
    """With a weight of the same shape: any other, or in each layer another of that layer."""
    layer, tensors = name.removesuffix(target), model.tensors
    others = [n for n in tensors if n.startswith(layer) and tensors[n].shape == tensors[name].shape]
    others = [n for n in others if not np.array_equal(tensors[n], tensors[name])]
    if not others:
        return None
    other = rng.choice(others).removeprefix(layer)
    ends = [
        {n.removesuffix(t) for n in tensors if f".{n}".endswith(f".{t}")} for t in (target, other)
    ]
    if ends[0] != ends[1]:
        return None
    return Mutation("swap", editing.swapped(target, other), (target, other), "swapped")


def _of_key(model, way, rng):
    key = rng.choice(sorted(model.keys.keys() - {"tensor_data_layout"}))  # that is a remark
    value = None if way == "drop a key" else _changed(model.keys[key], rng)
    return Mutation(way, editing.key(key, value), (f"{model.architecture}.{key}",), "reference's")


def _changed(value, rng):
    if isinstance(value, list):
        return [_changed(value[0], rng), *value[1:]]
    if isinstance(value, bool):
        return not value
    if isinstance(value, str):
        return "linear" if value == "yarn" else "yarn"
    if isinstance(value, float):
        return value * rng.choice([0.5, 2, 10])
    return rng.choice([n for n in (value // 2, value + 1, 2 * value) if n not in (0, value)])


def graded(mutation, report):
    if not report.findings:
        return "missed" if report.ok else "located"
    first = report.findings[0]
    text = f"{first.message} {first.fix}"
    if mutation.way.endswith("key"):
        keys = set(re.findall(r"--override-kv ([\w.-]+)", text))
        if mutation.targets[0] in {*keys, first.node} and re.search(mutation.words, text):
            return "named"
        return "wrong" if keys or first.kind.startswith(("weight", "hyper")) else "located"
    if any(f".{first.node}".endswith(f".{target}") for target in mutation.targets):
        return "named" if re.search(mutation.words, text) else "located"
    return "located" if first.kind == "unexplained" else "wrong"


def trial(name, number, folder, reference=runs.reference):
    """Draws until llama.cpp runs the file. Dropping a key counts only if it changes the results."""
    way, rng = WAYS[number % len(WAYS)], random.Random(f"{name} {number}")
    model, tried = editing.Model(zoo.gguf(name)), set()
    kind = "Q4_0" if not way.endswith("key") and rng.random() < 1 / 4 else "F32"
    for mutation in (drawn(model, way, rng) for _ in range(6)):
        if mutation is None or mutation.targets in tried:
            continue
        tried.add(mutation.targets)
        run = runs.recorded(runs.edited(name, folder, mutation.edit, kind=kind), folder)
        if run and (way != "drop a key" or _results(run) != _healthy(name)):
            report = gg.compare(run, reference(name), accept=runs.KNOWN.get(name, ()))
            return mutation, report
    return None


def _results(run):
    return [trace[-1].numpy().tobytes() for trace in run]


@functools.cache
def _healthy(name):
    with tempfile.TemporaryDirectory() as folder:
        return _results(runs.recorded(zoo.gguf(name), Path(folder)))


def main(count="7", *names, reference=runs.reference):
    counts = Counter()
    for name in names or zoo.NAMES:
        for number in range(int(count)):
            with tempfile.TemporaryDirectory() as folder:
                if found := trial(name, number, Path(folder), reference):
                    mutation, report = found
                    counts[mutation.way, (grade := graded(mutation, report))] += 1
                    if grade != "named":
                        first = next(iter(report.findings), report.verdict)
                        print(
                            grade,
                            name,
                            number,
                            mutation.way,
                            *mutation.targets,
                            f"\n{first}",
                            flush=True,
                        )
    print("| Mutation |", " | ".join(grade.capitalize() for grade in GRADES), "|")
    for way in WAYS:
        print(f"| {way} |", " | ".join(str(counts[way, grade]) for grade in GRADES), "|")


if __name__ == "__main__":
    main(*sys.argv[1:])
