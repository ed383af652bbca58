"""What the views read from the Trace of a transformers model."""

import copy
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ggnb._analysis.layers import layer_in
from ggnb._analysis.measures import nmse
from ggnb._analysis.memory import Token
from ggnb._capture.transformers import model_behind
from ggnb._core import Array, Error, Provenance, Trace, Value
from ggnb._core.value import strided_of
from ggnb._diagnose.compare.modules import Call, Reference
from ggnb._formats.vocabulary import texts_of

_SAME_LOGITS = 1e-8  # NMSE; two f32 products that sum in another order differ by about 1e-12
_READ: WeakKeyDictionary[Trace, tuple[list[Call], list[int]]] = WeakKeyDictionary()


def _calls_and_ids(trace: Trace) -> tuple[list[Call], list[int]]:
    if trace not in _READ:
        reference = Reference(trace)
        _READ[trace] = reference.calls, reference.tokens or []
    return _READ[trace]


def is_pytorch(trace: Trace) -> bool:
    return bool(trace.graph.nodes and trace.graph.nodes[0].opaque) and (
        Provenance.of(trace.metadata).calls is not None
    )


def tokens_of(trace: Trace) -> list[Token]:
    found: list[Token] = []
    for position, id in enumerate(_calls_and_ids(trace)[1]):
        found.append(Token(id, position, found[-1] if found else None, row=position))
    return found


def texts(trace: Trace, ids: Sequence[int]) -> Sequence[str | None]:
    """By the model's tokenizer. A saved trace knows the texts of its own tokens alone."""
    model = model_behind(trace)
    if tokenizer := getattr(model and model.tokenizer, "backend_tokenizer", None):
        return texts_of({}, ids, tokenizer) or ()
    own = _calls_and_ids(trace)[1], Provenance.of(trace.metadata).token_texts or ()
    return list(map(dict(zip(*own, strict=False)).get, ids))


class Modules:
    """The calls of a model that was given one sequence of tokens."""

    def __init__(self, trace: Trace) -> None:
        self.calls, ids = _calls_and_ids(trace)
        self.trace, self.count = trace, len(ids)
        inner = [call for call in self.calls if layer_in(call.module) is not None]
        # A layer returns after its parts, and a tower's layers before the decoder's.
        self._list = inner[-1].module.rpartition(".")[0] if inner else ""
        self.layers = {
            int(number): call
            for call in inner
            for parent, _, number in [call.module.rpartition(".")]
            if parent == self._list and number.isdigit() and call.outputs
        }

    @property
    def logits(self) -> Value | None:
        whole = self.calls[-1]
        lookups = (c for c in self.calls if c.weights and set(c.inputs) & set(whole.inputs))
        sizes = {self.trace[call.weights[0]].shape[0] for call in lookups}
        outputs = map(self.trace.__getitem__, whole.outputs)
        fitting = (v for v in outputs if v.ne[0] in sizes and v.ne[1:] == (self.count, 1, 1))
        return next(fitting, None)

    def residual(self, layer: int) -> Value:
        return self.trace[self.layers[layer].outputs[0]]

    def attention(self) -> dict[int, Value]:
        """By layer, the probabilities that its attention returns after its result."""
        found = {}
        for layer, call in self._parts():
            for value in map(self.trace.__getitem__, call.outputs[1:]):
                if value.ne[:2] == (self.count, self.count) and "tten" in call.kind:
                    found[layer] = value
        return found

    def routing(self) -> dict[int, tuple[Value, Value, int]]:
        """By layer: the choices and the weights that its experts are given, and their number."""
        found = {}
        for layer, call in self._parts():
            given = [self.trace[name] for name in call.inputs if name]
            if len(given) != 3 or not call.weights:
                continue
            _, ids, weights = given
            if ids.tensor.layout.type.integer and ids.ne == weights.ne and ids.ne[1] == self.count:
                found[layer] = ids, weights, self.trace[call.weights[0]].shape[0]
        return found

    def _parts(self) -> list[tuple[int, Call]]:
        inside = (call for call in self.calls if call.module.startswith(f"{self._list}."))
        return [(n, call) for call in inside if (n := layer_in(call.module)) is not None]

    def why_no_head(self) -> str | None:
        if model_behind(self.trace) is None:
            return "only a trace fresh from gg.from_transformers has its model's head at hand"
        if not self.layers or self.residual(max(self.layers)).ne[1:] != (self.count, 1, 1):
            return "its layers do not hand on one row for each token"
        return None

    def through_head(self, residuals: Array) -> Array:
        """Runs the model without its layers, and gives these rows to the module after them."""
        import torch

        pretrained, logits = model_behind(self.trace), self.logits
        assert pretrained is not None
        assert logits is not None
        last = max(self.layers)
        rows = np.concatenate([residuals, rows_of(self.residual(last))[-1:]], dtype=np.float32)
        name = self.calls[self.calls.index(self.layers[last]) + 1].module
        norm = pretrained.model.get_submodule(name)

        class Fed(torch.nn.Module):  # type: ignore[misc]
            def forward(self, *_: Any, **__: Any) -> Any:
                return norm(torch.from_numpy(rows)[None])

        model = _with(_with(pretrained.model, self._list, torch.nn.ModuleList()), name, Fed())
        try:
            with torch.no_grad():
                found: Array = model(torch.zeros(1, len(rows), dtype=int), use_cache=False)[0][
                    0
                ].numpy()
        except Exception as error:  # the model's code may raise anything
            raise Error(f"The model's head does not run without its layers: {error!r}.") from error
        if nmse(found[-1], rows_of(logits)[-1]) > _SAME_LOGITS:
            raise Error("The model's logits do not follow from its last layer's result alone.")
        return found[:-1]


def rows_of(value: Value) -> Array:
    return strided_of(value).numpy().reshape(value.ne[1::-1])


def _with(module: Any, path: str, part: Any) -> Any:
    """A module that shares all but one of its parts with this one, which stays as it is."""
    first, _, rest = path.partition(".")
    twin = copy.copy(module)
    parts = vars(twin)["_modules"] = dict(vars(module)["_modules"])
    parts[first] = _with(parts[first], rest, part) if rest else part
    return twin
