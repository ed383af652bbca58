"""`gg.from_torch`: what goes into and comes out of each module, as a Trace.

Weights and inputs are leaves under their PyTorch names. What a module returns is an opaque node
under the module's name, and what it is given is named "module:input" unless a module returned it.
The metadata ties them together by name, so that a saved reference needs no torch to be used.
"""

import copy
import dataclasses
import functools
import itertools
import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ggnb._base.errors import Error, require
from ggnb._capture.feeding import DECODER_IDS
from ggnb._core import TYPES, Array, Bytes, Layout, Provenance, Store, Trace, as_bytes, graph_of
from ggnb._core.spool import Spool
from ggnb._core.tensor import LEAF, Flag, Tensor

if TYPE_CHECKING:
    from ggnb._capture.lazy import Lazy

FUNCTION = "nn.functional"  # the op of an activation that is no module

_RECENT, _RECENT_BYTES = 4, 2**26  # converted weights that are kept, beside the latest
_MAX_SOURCES = 10  # as in ggml
_ACTIVATIONS = ("gelu", "relu", "silu")


def from_torch(module: Any, /, *inputs: Any, **keywords: Any) -> Trace:
    """Run `module(*inputs, **keywords)` in f32, as a reference for `gg.compare`.

    A copy runs, on the CPU and in evaluation mode, so `module` and the inputs stay as they are.
    Inputs may be tensors, NumPy arrays or Values.
    """
    torch = require("torch", "gg.from_torch", "torch")
    if not isinstance(module, torch.nn.Module):
        raise Error(f"from_torch takes a torch.nn.Module, but got {type(module).__name__}.")
    if isinstance(module, torch.jit.ScriptModule):
        raise Error("from_torch: a TorchScript module takes no hooks. Pass the original module.")
    return capture(
        working_copy(module), inputs, keywords, title=type(module).__name__, known=Provenance()
    )


def working_copy(module: Any, copies: Mapping[int, Any] | None = None) -> Any:
    """copies: by `id`, what is to stand for some of its tensors."""
    import torch

    # Tensors derived from parameters, such as weight_norm's, refuse to be copied deeply.
    attributes = (value for part in module.modules() for value in vars(part).values())
    derived = {id(t): t.detach().clone() for t in attributes if torch.is_tensor(t) and t.grad_fn}
    try:
        with torch.inference_mode(False):
            return copy.deepcopy(module, {**derived, **(copies or {})}).to("cpu").float().eval()
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"Cannot make an f32 copy of the module on the CPU: {error}") from error


def capture(
    module: Any,
    inputs: tuple[Any, ...],
    keywords: Mapping[str, Any],
    *,
    title: str,
    known: Provenance,
    notes: tuple[str, ...] = (),
) -> Trace:
    """Run a module that nobody else holds: it lends its weights."""
    spool = Spool()
    tape = _Tape(lambda _, array: spool.copy(array))
    _run(tape, module, inputs, keywords, title)
    if not tape.calls[-1]["outputs"]:
        if not tape.missed:
            raise Error(f"{title} returned no tensor, so there is nothing to compare with.")
        known = known._replace(missing=list(tape.missed))
    weights = {tensor.name for tensor in tape.tensors if "weight" in tensor.flags}
    buffers = [name for name, _ in module.named_buffers() if name in weights]
    nodes = [tensor for tensor in tape.tensors if not tensor.is_leaf]
    leaves = [tensor for tensor in tape.tensors if tensor.is_leaf]
    described = _config(module) | known._replace(calls=tape.calls, buffers=buffers).metadata()
    graph = graph_of(nodes, leaves)
    return Trace(
        graph, _Tensors(tape.buffers, tape.makers), title=title, metadata=described, notes=notes
    )


def visit(
    module: Any, keywords: Mapping[str, Any], title: str, see: Callable[[str, Array], None]
) -> None:
    """Show `see` what `capture` would keep, but for weights. The arrays are only lent."""

    def keep(name: str, array: Array) -> Array:
        see(name, array)
        return np.zeros(0, array.dtype)

    _run(_Tape(keep), module, (), keywords, title)


def _run(
    tape: "_Tape", module: Any, inputs: tuple[Any, ...], keywords: Mapping[str, Any], title: str
) -> None:
    import torch

    from ggnb._capture.lazy import Missing

    for name, weight in (*module.named_parameters(), *module.named_buffers()):
        if isinstance(weight, Missing):
            weight.on_use = functools.partial(tape.missed.setdefault, name)
        elif weight.is_floating_point():
            tape.add(weight, name, flag="weight")
    inputs, keywords = _as_torch(inputs), _as_torch(dict(keywords))
    for name, tensor in (*_tensors(inputs, "input"), *_tensors(keywords, "")):
        tape.add(tensor, name, flag="input")
    for name, part in module.named_modules():
        if not isinstance(part, torch.jit.ScriptModule):
            tape.watch(part, name)

    # One of an encoder's graphs may end in an activation, with no weight after it to check it by.
    kept = _ACTIVATIONS if DECODER_IDS in keywords else ()

    class Flow(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = f(*args, **kwargs or {})
            tape.derive(result, (args, kwargs))
            tape.between(result, getattr(f, "__name__", ""), kept)
            return result

    try:
        with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng([]), Flow():
            module(*inputs, **keywords)
    except Exception as error:  # the user's code may raise anything
        raise Error(f"{title} failed on these inputs: {type(error).__name__}: {error}") from error
    finally:
        for hook in tape.hooks:
            hook.remove()


class _Tensors(Store):
    """makers: of the weights that are converted when they are asked for. The last few are kept."""

    def __init__(self, buffers: Mapping[Tensor, Bytes], makers: Mapping[Tensor, "Lazy"]) -> None:
        super().__init__(buffers)
        self._makers = makers
        self._recent: dict[Tensor, Bytes] = {}

    def has(self, owner: Tensor) -> bool:
        return owner in self.buffers or owner in self._makers

    def buffer(self, owner: Tensor) -> Bytes:
        if owner not in self._makers:
            return self.buffers[owner]
        if self._makers[owner].is_in_its_file():  # each reading checks that the file is unchanged
            return as_bytes(self._makers[owner].numpy())
        if (made := self._recent.get(owner)) is None:
            self._recent = dict(list(self._recent.items())[1 - _RECENT :])
            if sum(buffer.nbytes for buffer in self._recent.values()) > _RECENT_BYTES:
                self._recent.clear()
            made = self._recent[owner] = as_bytes(self._makers[owner].numpy())
        return made


class _Tape:
    """The tensors and calls of one forward pass, until it uses a weight that is missing."""

    def __init__(self, keep: Callable[[str, Array], Array]) -> None:
        from torch.utils.weak import WeakIdKeyDictionary

        self.keep = keep  # what to store of a tensor that is no weight
        self.hooks: list[Any] = []
        self.tensors: list[Tensor] = []
        self.buffers: dict[Tensor, Bytes] = {}
        self.makers: dict[Tensor, Lazy] = {}  # of lazy weights
        self.missed: dict[str, None] = {}  # the missing weights that were used
        self.calls: list[dict[str, Any]] = []  # in the order in which they returned
        self._open: list[dict[str, Any]] = []
        self._names: Counter[str] = Counter()
        self._kept = WeakIdKeyDictionary()  # a torch tensor -> its version, and its copy here
        self._sources = WeakIdKeyDictionary()  # a torch tensor -> the kept ones that it comes from

    def add(self, value: Any, name: str, op: str = LEAF, flag: Flag | None = None) -> str:
        """Keep a tensor, unless it is kept and unchanged, and give its name; "" if it is not."""
        import torch

        from ggnb._capture.lazy import Lazy

        lazy = flag == "weight" and isinstance(value, Lazy)
        with torch._C.DisableTorchFunction():
            version = 0 if value.is_inference() else value._version
            if (kept := self._kept.get(value)) and kept[0] == version:
                return str(kept[1].name)
            array = np.broadcast_to(np.float32(0), tuple(value.shape)) if lazy else _as_numpy(value)
        if self.missed:
            return ""
        self._names[name] += 1
        if self._names[name] > 1:
            name += f"#{self._names[name]}"
        if flag != "weight":
            array = self.keep(name, array)
        shape = array.shape if array.ndim <= 4 else (array[..., 0, 0, 0].size, *array.shape[-3:])
        tensor = Tensor(
            op,
            Layout.dense(TYPES["f32" if array.dtype.kind == "f" else "i64"], shape[::-1]),
            () if flag else self._sources.get(value, ()),
            name=name,
            flags=frozenset([flag] if flag else []),
            opaque=None if flag else "PyTorch computed it",
        )
        self.tensors.append(tensor)
        if lazy:
            self.makers[tensor] = value
        else:
            self.buffers[tensor] = as_bytes(array)
        self._kept[value], self._sources[value] = (version, tensor), (tensor,)
        return name

    def derive(self, results: Any, operands: Any) -> None:
        """Note the data flow through one torch function, for the graph's edges."""
        if made := [tensor for _, tensor in _tensors(results, "")]:
            used = (self._sources.get(tensor, ()) for _, tensor in _tensors(operands, ""))
            sources = tuple(dict.fromkeys(source for some in used for source in some))
            for tensor in made:
                self._sources[tensor] = sources[:_MAX_SOURCES]

    def between(self, result: Any, function: str, kept: Collection[str]) -> None:
        """Keep a function's result, if a module that has called others has called it."""
        if function in kept and self._open and not self._open[-1]["innermost"]:
            self.add(result, f"{self._open[-1]['module']}:{function}", FUNCTION)

    def watch(self, module: Any, name: str) -> None:
        kind = type(module).__name__

        def enter(_: Any, args: Any, kwargs: Any) -> None:
            given = (*_tensors(args, f"{name}:input"), *_tensors(kwargs, f"{name}:"))
            own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
            if self._open:
                self._open[-1]["innermost"] = False
            self._open.append(
                {
                    "module": name,
                    "kind": kind,
                    "inputs": [self.add(tensor, key, "torch") for key, tensor in given],
                    "weights": [self._kept[w][1].name for w in own if w in self._kept],
                    "innermost": True,
                }
            )

        def leave(_: Any, args: Any, result: Any) -> None:
            returned = _tensors(result, name or "output")
            outputs = [self.add(tensor, key, f"nn.{kind}") for key, tensor in returned]
            call = {**self._open.pop(), "outputs": list(itertools.takewhile(bool, outputs))}
            if not self.missed or not self._open:
                self.calls.append(call)

        self.hooks.append(module.register_forward_pre_hook(enter, with_kwargs=True))
        self.hooks.append(module.register_forward_hook(leave))


def _tensors(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The real, dense tensors in nested containers, each with a name that starts with `name`."""
    import torch

    if isinstance(value, torch.Tensor):
        if not value.is_complex() and value.layout == torch.strided:
            yield name, value
    elif isinstance(value, list | tuple):
        for place, item in enumerate(value):
            yield from _tensors(item, f"{name}:{place}" if place else name)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _tensors(item, f"{name.removesuffix(':')}:{key}" if name else str(key))
    elif dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        yield from _tensors({field.name: getattr(value, field.name) for field in fields}, name)


def _as_torch(value: Any) -> Any:
    """A private copy of an input, with its floats in f32."""
    import torch

    if type(value) in (list, tuple):
        return type(value)(map(_as_torch, value))
    if type(value) is dict:
        return {key: _as_torch(item) for key, item in value.items()}
    if not torch.is_tensor(value) and hasattr(value, "__array__") and not np.isscalar(value):
        array = np.array(value)
        value = torch.from_numpy(array if array.dtype.kind in "biuc" else array.astype(np.float32))
    if not torch.is_tensor(value):
        return value
    dtype = torch.float32 if value.is_floating_point() else None
    with torch.inference_mode(False):
        return value.detach().to("cpu", dtype).clone()


def _as_numpy(tensor: Any) -> Array:
    plain = tensor.detach().float() if tensor.is_floating_point() else tensor.detach().long()
    return np.asarray(plain.numpy(), order="C")


def _config(module: Any) -> dict[str, Any]:
    """A transformers configuration as config.json has it, without where it came from."""
    if not hasattr(getattr(module, "config", None), "to_json_string"):
        return {}
    config = json.loads(module.config.to_json_string(use_diff=False))
    return {key: value for key, value in config.items() if not key.startswith("_")}
