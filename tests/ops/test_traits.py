"""The rest of ggnb asks an op's declaration, so that a new op needs no entry elsewhere."""

import ast
from pathlib import Path

import ggnb
from ggnb.ops._op import OPAQUE, OPS

PACKAGE = Path(ggnb.__file__).parent


def op_names(file):
    constants = (n for n in ast.walk(ast.parse(file.read_bytes())) if isinstance(n, ast.Constant))
    return [n.value for n in constants if n.value in OPS or n.value in OPAQUE]


def test_no_op_name_is_a_literal_outside_ops():
    found = {file.relative_to(PACKAGE): op_names(file) for file in PACKAGE.rglob("*.py")}
    assert any(names for file, names in found.items() if file.parts[0] == "ops")
    outside = {str(file): names for file, names in found.items() if file.parts[0] != "ops"}
    # `_core` lies below `ops`, and llama.cpp prints a cast in a way of its own.
    assert {f: names for f, names in outside.items() if names} == {"_core/text/llama.py": ["CPY"]}
