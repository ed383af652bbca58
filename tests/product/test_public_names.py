"""Programs written against a release must keep working, so the public surface is pinned.

`public_names.txt` may gain lines, and a line may gain keyword options. Nothing else may change.
`python tests/product/test_public_names.py` prints the surface as it now is.
"""

import argparse
import dataclasses
import inspect
import subprocess
import sys
from pathlib import Path

import ggnb as gg
from ggnb._base.mistakes import Absent
from ggnb._capture.live import LiveRecording
from ggnb._cli.arguments import build_parser
from ggnb._core.report import Table, Unchecked
from ggnb._core.stats import Stats
from ggnb._widgets.widget import Debugger

# What ggnb's packages reach one another by. Each leads to a class of a private module.
HANDLES = {
    gg.Graph: ("index", "metadata", "store"),
    gg.Trace: ("about", "store"),
    gg.Recording: ("about",),
    LiveRecording: ("about",),
    gg.Report: ("about",),
    gg.Finding: ("about",),
}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature([p for p in bare if not p.name.startswith("_")]))


def members(cls, instance=None):
    own = [base for base in cls.__mro__ if base.__module__.startswith("ggnb")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    for name in sorted(names | set(getattr(instance, "__dict__", ()))):
        if not name.startswith("_") and name not in HANDLES.get(cls, ()):
            if isinstance(member := inspect.getattr_static(cls, name, None), Absent):
                continue
            yield f"{cls.__name__}.{name}{signature(member) if inspect.isfunction(member) else ''}"


def surface():
    for module in (gg, gg.models, gg.ops):
        for name in sorted(module.__all__):
            member = getattr(module, name)
            made_by_users = inspect.isfunction(member) or member in (gg.Graph, gg.Recording)
            yield f"{module.__name__}.{name}{signature(member) if made_by_users else ''}"
    trace = gg.run(gg.ops.tensor([1.0]))
    yield from members(gg.Trace, trace)
    yield from members(
        gg.Recording, gg.Recording(Path(__file__).parents[1] / "data/saved-v1.ggtrace")
    )
    for cls in (gg.Graph, gg.Value, LiveRecording, gg.Report, gg.Finding):
        yield from members(cls)
    for cls in (Stats, Table, Unchecked, Debugger):
        yield from members(cls)
    internal = {field.name for field in dataclasses.fields(gg.Tensor)} - set(TENSOR_FIELDS)
    yield from (line for line in members(gg.Tensor) if line[7:] not in internal | {"owner"})
    (commands,) = (a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        for action in parser._actions[1:]:
            choices = f" {'|'.join(action.choices)}" if action.choices else ""
            yield f"$ ggnb {name} {'/'.join(action.option_strings) or action.metavar}{choices}"


TENSOR_FIELDS = ("backend", "name", "op", "opaque", "origin", "params", "src")


def test_the_public_surface_is_as_pinned():
    pinned = Path(__file__).with_name("public_names.txt").read_text().splitlines()
    assert list(surface()) == pinned


def test_importing_ggnb_loads_nothing_heavy():
    code = "import ggnb, sys; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    heavy = {"IPython", "anywidget", "gguf", "jax", "ml_dtypes", "scipy", "torch", "tqdm"}
    assert "ggnb" in loaded.split()
    assert heavy.isdisjoint(loaded.split())


def test_record_starts_its_program_before_numpy_is_imported(tmp_path):
    hook = "lambda event, _: event == 'subprocess.Popen' and print(*sys.modules)"
    for call in ("main(['record', '--', 'true'])", "ggnb.record(['true'])"):
        code = f"import sys, ggnb; from ggnb._cli import main; sys.addaudithook({hook}); {call}"
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, cwd=tmp_path)
        assert b"ggnb._capture.take" in done.stdout.split()
        assert b"numpy" not in done.stdout.split()


if __name__ == "__main__":
    print(*surface(), sep="\n")
