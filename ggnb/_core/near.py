"""Why a search of a graph found nothing, where that looks like a mistake."""

import contextlib
import re
from collections.abc import Collection
from typing import Any

from ggnb._base.errors import suggestion

# ggnb.ops, a layer above, enters the name of each op that it knows, one op of each of ggml's
# families, and the op that is meant by a name from elsewhere.
OP_NAMES: set[str] = set()
FAMILIES: dict[str, str] = {}
SPELLINGS = {"LEAF": "NONE"}

_LONGEST_REGEX = 80


def of_op(op: Any, present: Collection[str]) -> str | None:
    """None for an op that exists, even if it is not `present` in the graph."""
    name = str(getattr(op, "__name__", op)).upper()
    if isinstance(op, str) and (name in present or name in OP_NAMES or name == "NONE"):
        return None
    if name in FAMILIES:
        return f"Ops go by their own names, such as {FAMILIES[name]!r}, and not by {name!r}."
    bare = re.sub(r"^(GGML_)?((UNARY_|GLU_)?OP_)?", "", name)
    letters, known = bare.replace("_", ""), sorted({*present, *OP_NAMES})
    same = [k for k in known if k.replace("_", "") == letters or k == SPELLINGS.get(letters)]
    hint = suggestion(bare, known, same) or " op= is one name, such as 'MUL_MAT'."
    return f"There is no op {getattr(op, '__name__', op)!r}.{hint}"


def of_pattern(pattern: str, names: Collection[str], ops: Collection[str]) -> str:
    """A closing sentence, if `pattern` would have matched as something other than a glob."""
    if pattern.upper() in ops:
        return f" For the nodes of that op, use find(op={pattern.upper()!r})."
    if not pattern:
        return ""
    if same := [name for name in names if name.lower() == pattern.lower()]:
        return suggestion(pattern, (), same[:1])
    # "l_out-3" is no mistake for "l_out-31".
    part = re.compile(re.escape(pattern) + (r"(?!\d)" if pattern[-1].isdigit() else ""))
    for glob, test in ((f"{pattern}*", part.match), (f"*{pattern}*", part.search)):
        if any(map(test, names)):
            return f" A pattern matches the whole name. Did you mean {glob!r}?"
    is_regex = re.search(r"\.[*+]|\\d|[$^|]", pattern) and len(pattern) <= _LONGEST_REGEX
    with contextlib.suppress(re.error):
        if is_regex and any(map(re.compile(pattern).match, names)):
            return " A pattern is a glob such as 'l_out-*', not a regular expression."
    return ""
