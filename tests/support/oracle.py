"""Real ggml as the oracle: `agrees(node, backend)` is the one helper that tests any op."""

import atexit
import functools
import os
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import ggnb as gg
from ggnb._core.graph import in_order
from ggnb._core.layout import Layout
from ggnb._core.strided import Strided
from ggnb._core.tensor import Tensor
from ggnb._core.types import TYPES
from ggnb.ops._op import OPS
from ggnb.ops._params import encode
from ggnb.ops._recorded import interpret
from support import needs, rounding
from support.ggml_calls import construct


class Aborted(Exception):
    """ggml refused."""


class Ggml:
    """One release of ggml: "1.0" is llama-cpp-python's, and the others are conda-forge's."""

    def __init__(self, release):
        if release == "1.0":
            package = Path(needs.module("llama_cpp").__file__).parent
            self.libraries, header = package / "lib", package.parent / "include" / "ggml.h"
        else:
            root = Path(needs.llama_program("llama-quantize", release)).parents[1]
            self.libraries, header = root / "lib", root / "include" / "ggml.h"
        self.header = re.sub("//.*", "", header.read_text())
        self.process = None
        atexit.register(self.stop)

    @functools.cached_property
    def constants(self):
        """The header's enumerators and whole-number macros, without their prefix."""
        found = {k: int(v) for k, v in re.findall(r"#define GGML_(\w+) +(\d+)\s", self.header)}
        for body in re.findall(r"enum \w+ \{(.*?)\}", self.header, re.S):
            number = -1
            for name, value, shift in re.findall(
                r"GGML_(\w+)(?: *= *\(?(\d+)(?: << (\d+))?)?", body
            ):
                found[name] = number = int(value) << int(shift or 0) if value else number + 1
        return found

    @property
    def ops(self):
        """Every name that `ggml_op_desc` can give."""
        names = (re.fullmatch(r"(?:UNARY_|GLU_)?OP_(\w+)", name) for name in self.constants)
        other = {"NONE", "COUNT", "UNARY", "GLU", "POOL_MAX", "POOL_AVG", "POOL_COUNT"}
        return {name[1] for name in names if name} - other

    def ask(self, *request):
        if self.process is None:
            self.log = tempfile.TemporaryFile()  # noqa: SIM115
            command = [sys.executable, Path(__file__).with_name("ggml_process.py"), self.libraries]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.log}
            environment = os.environ | {"GGML_NO_BACKTRACE": "1"}
            self.process = subprocess.Popen(command, env=environment, **pipes)
        try:
            pickle.dump(request, self.process.stdin)
            self.process.stdin.flush()
            return pickle.load(self.process.stdout)
        except EOFError:
            self.log.seek(0)
            message = self.log.read().decode()
            self.stop()
            raise Aborted(message) from None

    def stop(self):
        if self.process:
            self.process.communicate()
            self.log.close()
            self.process = None


@functools.cache
def ggml(release="1.0"):
    return Ggml(release)


def quantised(values, type):
    """A leaf of the blocks that ggml makes of `values`, for any type."""
    needs.quantiser(type)
    layout = Layout.dense(TYPES[type], values.shape[::-1])
    if not values.size:
        return Tensor("NONE", layout, data=np.zeros(0, np.uint8).view)
    data = values.astype(np.float32).tobytes()
    sizes = (values.size // values.shape[-1], values.shape[-1], layout.end)
    blocks = np.frombuffer(ggml().ask("quantise", layout.type.id, data, *sizes), np.uint8)
    return Tensor("NONE", layout, data=blocks.view)


def computed_by_ggml(output, *, release="1.0", call=None):
    """The values of `output`, (ne3, ne2, ne1, ne0), after checking each node against ggml's.

    `call` is (function, *arguments) where ggml is to make `output` with one constructor.
    """
    library, steps, made = ggml(release), [], {None: None}

    def step(function, *arguments):
        steps.append((function, arguments))
        return {len(steps) - 1}

    def dense(source):  # Many of ggml's kernels refuse or misread strided operands.
        strided = source and source.nb != Layout.dense(source.layout.type, source.ne).nb
        return step("cont", made[source]) if strided else made[source]

    order = in_order([a for a in call if isinstance(a, Tensor)] if call else [output])
    for t in order:
        if t.op == "NONE":
            leaf = step("load", step("new_tensor_4d", t.layout.type.id, *t.ne), t.data().tobytes())
            made[t] = step(".set_name", leaf, t.name)
            continue
        as_is = t.alias or t.op in ("CPY", "CONT", "DUP", "CONV_2D_DW")
        src = [made[s] if as_is or i == OPS[t.op].writes else dense(s) for i, s in enumerate(t.src)]
        made[t] = construct(lambda f, *a: _older(step, release, f, a), library.constants, t, src)
    nodes = [t for t in order if t.op != "NONE"]
    if call:
        made[output] = step(*(dense(a) if isinstance(a, Tensor) else a for a in call))
    wanted = [min(made[t]) for t in (*nodes, output)]
    step("cont", made[output])
    described, data = library.ask("run", steps, wanted)
    for node, theirs in zip(nodes, described, strict=False):
        _check_node(node, theirs, release)
    assert (described[-1]["type"], described[-1]["ne"]) == (output.layout.type.id, output.ne)
    layout = Layout.dense(output.layout.type, output.ne)
    return Strided(np.frombuffer(data, np.uint8), layout).numpy()


def _older(step, release, function, arguments):
    if release != "1.0" and function in ("ssm_scan", "gated_delta_net"):
        arguments = arguments[:-1]  # They had no K.
    return step(function, *arguments)


def _check_node(node, theirs, release):
    assert (theirs["op"], theirs["type"], theirs["ne"]) == (node.op, node.layout.type.id, node.ne)
    assert theirs["slots"] == [slot for slot, source in enumerate(node.src) if source]
    if node.layout.size:
        steps = zip(node.layout.blocks, node.nb, theirs["nb"], strict=True)
        assert all(ours == other for n, ours, other in steps if n > 1), (node.nb, theirs["nb"])
        assert theirs["offset"] == node.layout.offset
    params, opaque = interpret(node.op, theirs["op_params"], node.src, node.layout, release)
    assert opaque is None
    if node.op == "XIELU":  # Its constructor computes two parameters, as β + log(1 + exp(α)).
        ours, steps = list(node.params.values()), 2 * rounding.FUNCTION_STEPS + 2
        np.testing.assert_allclose(list(params.values()), ours, rounding.steps_limit(steps))
    elif release == "1.0":
        assert encode(OPS[node.op], node.params) == theirs["op_params"]
    assert node.op == "XIELU" or params == node.params or node.params.get("ne") == node.src[0].ne


def agrees(output, backend, *, exact=False, release="1.0", call=None):
    """Assert that ggml makes the same nodes, and that `backend` computes what ggml does."""
    expected = computed_by_ggml(output, release=release, call=call).ravel().copy()
    if not call and (unwritten := OPS[output.op].unwritten):
        expected[unwritten(output)] = 0
    actual = gg.run(gg.Graph(output), backend=backend)[output].numpy()
    sides = 1 if backend == "reference" else 2
    rounding.assert_close(actual, expected, output, exact=exact, sides=sides)
