"""Answers to the names that a user brings from NumPy, torch or ggml's C API, or misspells.

Each error is also the one that Python would have raised, so `hasattr` and `except TypeError` work.
None of this costs anything until the mistake is made.
"""

import operator
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NoReturn

from ggnb._base.errors import Error, suggestion

AXIS_ORDER = "ne lists the fastest axis first, the reverse of NumPy's shape."

# For a keyword of ggnb's, what it is called elsewhere.
_ELSEWHERE = {
    "a": "x input tensor",
    "against": "ref reference",
    "b": "y other",
    "colour": "color cmap",
    "d0": "dilation",
    "dim": "axis",
    "eps": "epsilon",
    "evaluation": "index step eval",
    "evaluations": "steps evals n",
    "freq_base": "theta rope_theta base",
    "hf": "model",
    "inputs": "feed feed_dict",
    "k": "top_k n",
    "k0": "kernel_size",
    "keep": "filter names tensors",
    "layer": "il",
    "like": "run trace",
    "mask": "attn_mask attention_mask is_causal causal",
    "n_groups": "num_groups groups",
    "ne": "shape size dims sizes",
    "order": "descending",
    "out": "o file path output_file",
    "p0": "padding pad",
    "param": "requires_grad trainable",
    "pattern": "name glob regex",
    "precision": "digits decimals",
    "prompt": "text input_ids tokens",
    "ref": "reference against expected",
    "reference": "ref against expected",
    "s0": "stride",
    "threads": "n_threads num_threads t",
    "tolerance": "atol rtol tol",
    "type": "dtype",
    "weights": "model gguf",
}
_BEWARE = {"ne": f" {AXIS_ORDER}", "dim": " It counts as ne does, so 0 is NumPy's last axis."}
_ALONG_ROWS = "Ops work along ne[0], NumPy's last axis; ops.permute brings another axis there."
_DERIVED = "Each tolerance is derived from the types and the op. accept= sets findings aside."
_OF_THE_PROGRAM = "The program's own options go in its command, as in [..., '-p', 'Hello']."
# What to say where the function has no such keyword under any name.
_LACKING = {
    **dict.fromkeys(("axis", "dim", "axes", "keepdim", "keepdims"), _ALONG_ROWS),
    **dict.fromkeys(("atol", "rtol", "tol", "tolerance"), _DERIVED),
    **dict.fromkeys(("n_predict", "n_gpu_layers", "ngl", "n_ctx", "args"), _OF_THE_PROGRAM),
    "dtype": "ops.cast converts a tensor.",
    "hf": "Pass gg.from_transformers(name, like=run) as the reference.",
    "ctx": "ggnb needs no ggml_context.",
}


class WrongCall(Error, TypeError):
    """Arguments that a function cannot take, or an operator that an object does not have."""


class WrongValue(Error, ValueError):
    pass


class NoAttribute(Error, AttributeError):
    pass


class NoKey(Error, KeyError):
    """Its `args` are a KeyError's. Most are caught, so the message waits until it is shown."""

    known: Iterable[str] = ()

    def among(self, known: Iterable[str]) -> "NoKey":
        self.known = known
        return self

    def __str__(self) -> str:
        key = self.args[0]
        longer = [name for name in self.known if name.endswith(f".{key}")]
        return f"There is no key {key!r}.{suggestion(str(key), self.known, longer[:3])}"


def is_whole(number: object) -> bool:
    """Every NumPy array has `__index__`, but only that of one integer works."""
    try:
        operator.index(number)  # type: ignore[arg-type]
    except TypeError:
        return False
    return True


def keyword_hint(name: str, known: Collection[str]) -> str:
    """A closing sentence on a keyword that is not among the `known` ones; it may be empty."""
    if meant := [own for own in known if name in _ELSEWHERE.get(own, "").split()]:
        return f" Did you mean {meant[0]!r}?{_BEWARE.get(meant[0], '')}"
    if name in ("prompt", "model") and "evaluations" in known:
        return f" {_OF_THE_PROGRAM}"
    if name in _LACKING:
        return f" {_LACKING[name]}"
    inputs = f" An input goes in a dict, as in {{{name!r}: array}}." if "inputs" in known else ""
    return suggestion(name, known) or inputs


def no_attribute(module: str, name: str, hint: Callable[[str], str]) -> AttributeError:
    """Python and its tools ask for names with an underscore, and need no hint."""
    message = f"module {module!r} has no attribute {name!r}"
    return (
        AttributeError(message) if name.startswith("_") else NoAttribute(f"{message}.{hint(name)}")
    )


def instead_of(name: str, hints: Mapping[str, str]) -> str:
    """A closing sentence. hints: by names with spaces between them, what to do instead."""
    return next((f" {hint}" for names, hint in hints.items() if name in names.split()), "")


def warn(message: str) -> None:
    """At the line of the user's that led here."""
    import inspect  # which is slow to import

    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "ggnb":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


class Absent:
    """Stands in a class for an attribute that it does not have. `__getattr__` would slow down
    every attribute that it has."""

    def __init__(self, name: str, hint: str) -> None:
        self.name, self.hint = name, hint

    def message(self, owner: type) -> str:
        return f"A {owner.__name__} has no {self.name!r}. {self.hint.replace('{}', self.name)}"

    def __get__(self, instance: object, owner: type | None = None) -> NoReturn:
        raise NoAttribute(self.message(owner or type(instance)))


class Unsettable(Absent):
    """For a name that would be assigned to without effect."""

    def __set__(self, instance: object, value: object) -> NoReturn:
        raise NoAttribute(self.message(type(instance)))


def lacks(cls: type[Any], hints: Mapping[str, str], kind: type[Absent] = Absent) -> None:
    """hints: by names with spaces between them, what to do instead. {} stands for the name."""
    for names, hint in hints.items():
        for name in names.split():
            setattr(cls, name, kind(name, hint))
    cls.__dir__ = _present  # type: ignore[assignment]


def _present(self: object) -> list[str]:
    members = (member for cls in type(self).__mro__ for member in vars(cls).values())
    absent = {member.name for member in members if isinstance(member, Absent)}
    return [name for name in object.__dir__(self) if name not in absent]


def refusing(message: str) -> Any:
    """A special method, such as `__matmul__`, that says what to do instead."""

    def refuse(*_: Any) -> NoReturn:
        raise WrongCall(message)

    return refuse
