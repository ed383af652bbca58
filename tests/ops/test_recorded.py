"""Nodes from files are either computable or opaque, whatever the file says."""

import dataclasses
import struct

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._core.layout import Layout
from ggnb._core.tensor import Tensor
from ggnb._core.types import TYPES, unknown_type
from ggnb.ops._op import OPAQUE, OPS
from ggnb.ops._params import encode
from ggnb.ops._recorded import interpret, interpret_named
from support import oracle
from support.draw import Draw
from support.op_table import CASES, examples

X = ops.input("x", ne=(8, 2, 3))
POSITIONS = ops.input("positions", ne=3, type="i32")


def with_slot(node, slot, value):
    raw = bytearray(encode(OPS[node.op], node.params))
    struct.pack_into("<i", raw, 4 * slot, value)
    return bytes(raw)


def reading(node, op_params=None, **changes):
    op_params = encode(OPS[node.op], node.params) if op_params is None else op_params
    fields = {"desc": node.op, "src": node.src, "layout": node.layout, **changes}
    return interpret(op_params=op_params, ggml_version="1.7.0", **fields)


def test_what_is_not_known_makes_a_node_opaque():
    norm, rope = ops.rms_norm(X, eps=1e-5), ops.rope(X, POSITIONS)
    alien = Tensor("NONE", Layout.dense(unknown_type("q9_9"), X.ne))
    reasons = {
        "ggml 1.7.0 gave it a parameter that ggnb does not know, in op_params[9]": reading(
            norm, with_slot(norm, 9, 1)
        ),
        "mode is one of": reading(rope, with_slot(rope, 2, 4)),
        "op_params[3]": reading(rope, with_slot(rope, 3, 2)),
        "a source in slot 2": reading(norm, src=(X, None, X)),
        "operand positions (slot 1) is missing": reading(rope, src=(X,)),
        "each token needs one position": reading(rope, src=(X, ops.view(POSITIONS, 2))),
        "but it is f32 with ne (48,)": reading(norm, layout=Layout.dense(TYPES["f32"], [48])),
        "does not know the element type q9_9": reading(norm, src=(alien,)),
        "does not know the op WARP\\x1b": reading(norm, desc="WARP\x1b"),
        OPAQUE["CUSTOM"]: reading(norm, desc="CUSTOM"),
        "no parameter 'gain'": interpret_named("SILU", {"gain": 2}, (X,), X.layout),
        "eps is missing": interpret_named("NORM", {}, (X,), X.layout),
    }
    for expected, (_, reason) in reasons.items():
        assert expected in reason


def test_a_unary_op_is_known_by_name_not_by_number():
    node = ops.silu(X)
    assert reading(node, with_slot(node, 0, 99)) == ({}, None)


def test_a_node_may_lie_in_place_in_a_strided_view():
    part = ops.view(X, (4, 2), nb=X.nb, offset=16)
    node = ops.set(part, part)
    assert reading(node, with_slot(node, 4, 1), layout=part.layout) == (node.params, None)


def test_a_pad_without_parameters_is_read_off_its_shape():
    node = ops.pad(X, rp0=3, rp2=1)
    assert reading(node, bytes(64)) == (node.params, None)


def test_named_parameters_survive_json():
    node = ops.rope(X, ops.input("four", ne=12, type="i32"), mode="mrope", sections=[2, 1, 1])
    named = {**node.params, "sections": [2, 1, 1, 0]}
    assert interpret_named("ROPE", named, node.src, node.layout) == (node.params, None)


def damaged(node, d):
    """The op_params, sources and layout of `node`, of which one has a fault."""
    raw, src, layout = encode(OPS[node.op], node.params), list(node.src), node.layout
    filled = [slot for slot, source in enumerate(src) if source]
    fault = d.pick("parameter", "length", "length", "type", "slot") if filled else "parameter"
    slot = d.pick(*filled) if filled else 0
    if fault == "parameter":
        slots = [p.slot for p in OPS[node.op].params if p.slot is not None] or [0]
        raw = with_slot(node, d.pick(*slots), d.pick(0, 1, 2, 3, -1, 7, 2**31 - 1, -(2**31)))
    elif fault == "slot":
        src[slot] = d.pick(None, src[d.pick(*filled)])
    else:
        ne, type = list(src[slot].ne), src[slot].type
        if fault == "type":
            type = d.pick("f16", "bf16", "f64", "f8_e4m3", "i32", "i8", "q8_0")
        else:
            axis = d.int(0, 3)
            ne[axis] = d.pick(0, 1, ne[axis] + 1, 2 * ne[axis])
        if ne[0] % TYPES[type].block == 0:
            src[slot] = d.indices(ne, 1, type=type) if TYPES[type].integer else d.normal(ne, type)
    return raw, src, layout


def close_enough(node, trace, other):
    """As far as damage allows: it can make any op ill-conditioned, but not change its meaning.

    This is no limit on rounding. Two meanings agree to one part in twenty in few elements.
    """
    a, b = (
        np.nan_to_num(t[node].numpy().astype(float), posinf=0, neginf=0) for t in (trace, other)
    )
    return np.isclose(a, b, rtol=0.05, atol=0.05).mean() > 0.8 if a.size else True


@pytest.mark.parametrize("name", [name for name in CASES if "-iq" not in name])
def test_the_shape_rule_lets_through_only_what_runs(name, exhaustive):
    d = Draw(list(name.encode()))
    for node, _ in examples(name, 20 if exhaustive else 2):
        op = OPS[node.op]
        for _ in range(0 if node.alias else 8):
            raw, src, layout = damaged(node, d)
            params, reason = interpret(node.op, raw, src, layout)
            if reason and reason.startswith("its operands give"):  # Let the file lie to match.
                layout = op.shape(*src, **params)
                params, reason = interpret(node.op, raw, src, layout)
            if reason or layout.size > 10**5:
                continue
            written = src[op.writes] if op.writes in range(len(src)) else None
            fields = {"src": tuple(src), "reads": (), "over": written and written.owner}
            layout = written.layout if written else layout
            new = dataclasses.replace(node, layout=layout, params=params, **fields)
            traces = []
            for backend in ("reference", "native"):
                try:
                    traces.append(gg.run(new, backend=backend))
                except gg.Error as error:
                    assert "holds the index" in str(error)  # noqa: PT017
            assert len(traces) == 0 or close_enough(new, *traces), (params, src)


@pytest.mark.parametrize("name", ["rope-normal", "soft_max", "mul_mat-q8_0", "pad"])
def test_nodes_that_b9222_makes_are_read_alike(name):
    newer = ("n_offs", "truncate", "prec", "src_prec")
    for node, _ in examples(name, 3):
        params = {key: value for key, value in node.params.items() if key not in newer}
        oracle.agrees(
            OPS[node.op](*node.src, **params),
            "reference",
            exact=CASES[name].exact,
            release="b9222",
        )
