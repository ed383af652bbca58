"""Ops as `ggml_op_symbol` writes them, in ggml's DOT dumps."""

from collections.abc import Sequence

from ggnb._core import Layout, Tensor

# The ops whose symbol is not their name in lower case, followed by operands.
_SYMBOLS = {
    "x": "DUP",
    "x+y": "ADD",
    "x[i]+y": "ADD_ID",
    "view(x,nb,offset)+=y->x": "ACC",
    "x-y": "SUB",
    "x*y": "MUL",
    "x/y": "DIV",
    "x^2": "SQR",
    "√x": "SQRT",
    "Σx": "SUM",
    "Σx_k": "SUM_ROWS",
    "Σx/n": "MEAN",
    "X*Y": "MUL_MAT",
    "X[i]*Y": "MUL_MAT_ID",
    "x*v": "SCALE",
    "y-\\>view(x)": "SET",
    "x-\\>y": "CPY",
    "A X = B, A triangular, solve X": "SOLVE_TRI",
    "map_custom(x)": "MAP_CUSTOM1",
    "map_custom(x,y)": "MAP_CUSTOM2",
    "map_custom(x,y,z)": "MAP_CUSTOM3",
    "adamw(x)": "OPT_STEP_ADAMW",
    "sgd(x)": "OPT_STEP_SGD",
}


def op_of_symbol(symbol: str, result: Layout, src: Sequence[Tensor | None]) -> str:
    """MUL_MAT and OUT_PROD have one symbol, so only the shapes tell them apart."""
    op = _SYMBOLS.get(symbol.strip()) or symbol.partition("(")[0].strip().upper() or "?"
    if op == "MUL_MAT" and len(src) == 2 and (a := src[0]) and (b := src[1]):
        inner = a.ne[0] == b.ne[0] and result.ne[:2] == (a.ne[1], b.ne[1])
        if not inner and result.ne[:2] == (a.ne[0], b.ne[0]):
            return "OUT_PROD"
    return op
