"""A private f32 transformers model, whose matrices stay in mapped files until they are used."""

import contextlib
import functools
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ggnb._base.errors import Error, printable
from ggnb._capture.torch import working_copy
from ggnb._core import Array, counted, listed
from ggnb._core.spool import Spool
from ggnb._formats.folder import indexed_files
from ggnb._formats.leaves import Leaves, StoredArray
from ggnb._formats.mapped import MappedFile
from ggnb._formats.safetensors import read_safetensors
from ggnb._formats.scaled import joined, quantisation

_MAIN_FILES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
_EXPERT = re.compile(r"(.*experts\.)(\d+)(\..*)")


class Source(NamedTuple):
    """What `from_pretrained` is given for a model, and for its tokenizer or processor."""

    name: str  # on the Hub, or a folder; empty for a model that was made in memory
    revision: str | None = None
    trust_remote_code: bool = False

    @staticmethod
    def of(given: str | os.PathLike[str], trust_remote_code: bool) -> "Source":
        text = os.fspath(given)
        if text.startswith(("hf://", "https://")) and "/" in text.partition("//")[2]:
            return Source._on_hub(text, trust_remote_code)
        text = text.removeprefix("hf://")
        if text.endswith((".gguf", ".ggtrace", ".safetensors", ".npz")) and os.path.isfile(text):
            raise Error(
                printable(f"from_transformers (--hf) takes a name or a folder, not {text}. ")
                + "To compare with a file, give it as the reference (--against)."
            )
        name, at, revision = text.partition("@")
        if not at or os.path.exists(text):
            return Source(text, None, trust_remote_code)
        if os.path.exists(name) or not revision:
            raise Error(
                printable(f"from_transformers: {text} is no folder, and no NAME@revision. ")
                + "Only a model on the Hub has revisions: a branch, a tag or a commit."
            )
        return Source(name, revision, trust_remote_code)

    @staticmethod
    def _on_hub(address: str, trust_remote_code: bool) -> "Source":
        from ggnb._formats.hub import parsed

        uri = parsed(address)
        if uri.type != "model" or uri.path_in_repo:
            raise Error(
                printable(f"from_transformers takes a whole model, not {address}. ")
                + "gg.load opens a file on the Hub."
            )
        return Source(uri.id, uri.revision, trust_remote_code)

    def load(self, kind: Any, **options: Any) -> Any:
        return kind.from_pretrained(
            self.name, revision=self.revision, trust_remote_code=self.trust_remote_code, **options
        )


class Loaded(NamedTuple):
    model: Any
    source: Source
    notes: tuple[str, ...] = ()


def load_model(transformers: Any, given: Any, trust_remote_code: bool) -> Loaded:
    """With eager attention, the only kind that honours every option."""
    import torch

    from ggnb._capture import lazy

    with torch.inference_mode(False), torch.random.fork_rng([]):
        if isinstance(given, transformers.PreTrainedModel):
            loaded = Loaded(
                _copy_of(given), Source(str(given.name_or_path), None, trust_remote_code)
            )
        elif isinstance(given, str | os.PathLike):
            try:
                loaded = _from_files(transformers, Source.of(given, trust_remote_code))
            except Error:
                raise
            except Exception as error:  # the Hub, the files and the model's code have their own
                raise Error(printable(f"from_transformers cannot load {given}: {error}")) from error
        else:
            raise Error(
                "from_transformers takes a name, a folder or a transformers model, "
                f"but got {type(given).__name__}. For any other module, use gg.from_torch."
            )
    model, spool = loaded.model, Spool()
    model.config.use_cache = False
    lazy.stream(model)
    # The vocabulary's matrices can be many times as large as a layer.
    vocabulary = getattr(model.config.get_text_config(), "vocab_size", None)
    for weight in model.parameters():
        if isinstance(weight, lazy.Lazy) and weight.ndim == 2 and len(weight) == vocabulary:
            lazy.spool_once(weight, spool)
    return loaded


def _copy_of(given: Any) -> Any:
    """Its matrices are copied to a file, since their owner may change them afterwards."""
    import torch

    from ggnb._capture import lazy

    spool, copies = Spool(), {}
    for weight in given.parameters():
        plain = type(weight) is torch.nn.Parameter and not weight.is_meta
        if plain and weight.is_floating_point() and weight.ndim > 1:
            array = spool.copy(lazy.as_stored(weight.cpu()))
            copy = lazy.Lazy.of(array.shape, functools.partial(np.asarray, array))
            copies[id(weight)] = torch.nn.Parameter(copy, weight.requires_grad)
    model = working_copy(given, copies)
    model.set_attn_implementation("eager")
    for name, part in given.named_modules():
        # `.half()` also rounds RoPE's frequencies, which no checkpoint holds.
        if getattr(getattr(part, "inv_freq", None), "itemsize", 4) < 4:
            model.set_submodule(name, type(part)(part.config))
    return model


def _from_files(transformers: Any, source: Source) -> Loaded:
    import torch

    config = source.load(transformers.AutoConfig)
    kind, notes = _model_class(transformers, source, config)
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    options["ignore_mismatched_sizes"] = True  # so that they can be named
    settings = quantisation(config.to_dict())
    found = joined(_stored(transformers, source, config, kind), settings)
    absent = found.lacking | _missing_experts(found.arrays, found.lacking)
    foreign = found.unknown or (settings and not found.scaled and not found.lacking)
    state = {} if foreign else _state(found.arrays, absent)
    if state:
        if kind.config_class is type(config.get_text_config()):
            config = config.get_text_config()
        for part in (config, config.get_text_config()):
            vars(part).pop("quantization_config", None)
        with _without_load_report(transformers):
            model, info = kind.from_pretrained(None, config=config, state_dict=state, **options)
    else:
        model, info = _load_whole(source, kind, options, found.unknown)
        notes.append("transformers loaded this checkpoint itself, so all of it is held in memory.")
    for name, has, needs in sorted(info["mismatched_keys"]):
        raise ValueError(f"{name} has shape {tuple(has)}, but config.json implies {tuple(needs)}.")
    missing = _settle(model, info["missing_keys"], [state[name] for name in absent if state])
    if state and found.scaled:
        scaled = counted(len(found.scaled), "quantised weight")
        notes.append(f"Read {scaled} with scales, as f32. Activations are not quantised.")
    if missing:
        notes.append(f"The checkpoint lacks {listed(missing)}. Nothing is judged against that.")
    if state and (unused := sorted(info["unexpected_keys"])):
        notes.append(f"{type(model).__name__} does not use the checkpoint's {listed(unused)}.")
    if state and absent:
        notes.append(f"Its files lack the values or scales of {listed(absent)}.")
    return Loaded(model.eval(), source, tuple(notes))


def _load_whole(
    source: Source, kind: Any, options: dict[str, Any], unknown: Collection[str]
) -> Any:
    """unknown: weights with scales that ggnb cannot apply, and transformers must not ignore."""
    problem = f"the scales of {listed(unknown)} are in an unknown format."
    try:
        model, info = source.load(kind, **options)
    except Exception as error:
        if not unknown:
            raise
        raise ValueError(f"{problem} transformers fails too: {error}") from error
    if unknown and getattr(model, "hf_quantizer", None) is None:
        raise ValueError(problem)
    return model, info


def _model_class(transformers: Any, source: Source, config: Any) -> tuple[Any, list[str]]:
    """The model's own class if that is trusted, or else the built-in one that it names."""
    named = (config.architectures or [""])[0]
    own = {
        auto: reference
        for auto, reference in (getattr(config, "auto_map", None) or {}).items()
        if auto.startswith("AutoModel") and isinstance(reference, str)
    }
    if own and source.trust_remote_code:
        auto = min(own, key=lambda a: (not own[a].endswith(f".{named}"), "CausalLM" not in a))
        kind = transformers.dynamic_module_utils.get_class_from_dynamic_module(
            own[auto], source.name, revision=source.revision
        )
        kind.register_for_auto_class(auto)
        return kind, []
    kind = getattr(transformers, named, None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if kind is None and own:
        raise ValueError("it needs its own code. To run that, set trust_remote_code=True.")
    if kind is None:
        raise ValueError('config.json\'s "architectures" names no class that transformers has.')
    note = "The model has code of its own, but transformers' ran: trust_remote_code is not set."
    return kind, [note] if own else []


def _stored(transformers: Any, source: Source, config: Any, kind: Any) -> dict[str, StoredArray]:
    """The checkpoint's tensors, mapped; none if the model has its own way of finding them."""
    import torch

    from ggnb._capture.lazy import as_stored

    def fetch(name: str, required: bool = False) -> Path | None:
        path = transformers.utils.cached_file(
            source.name,
            name,
            revision=source.revision,
            _raise_exceptions_for_missing_entries=required,
        )
        return None if path is None else Path(path)

    own_loader = not kind.from_pretrained.__module__.startswith("transformers.")
    own_files = getattr(config, "transformers_weights", None) or getattr(config, "extra_files", ())
    if own_loader or own_files or fetch("adapter_config.json"):
        return {}
    if (main := next(filter(None, map(fetch, _MAIN_FILES)), None)) is None:
        return {}
    names = indexed_files(main) if main.suffix == ".json" else [main.name]
    paths = [path for name in names if (path := fetch(name, required=True))]
    leaves = Leaves(source.name)
    read_safetensors([path for path in paths if path.suffix == ".safetensors"], leaves, widen=True)
    if leaves.damaged:
        raise Error(leaves.flaws[0].text)
    for path in (path for path in paths if path.suffix != ".safetensors"):
        try:
            tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except RuntimeError:  # the format from before torch 1.6 cannot be mapped
            return {}
        file = MappedFile(path)
        for name, tensor in tensors.items():
            array = as_stored(tensor)
            leaves.add_array(name, array.dtype, array.shape, functools.partial(_from, file, array))
    return leaves.arrays if len(leaves.arrays) == len(leaves) else {}


def _from(file: MappedFile, array: Array) -> Array:
    """An array in torch's own mapping of a file, which must not be read if that has changed."""
    file.bytes()
    return array


def _missing_experts(
    arrays: Mapping[str, StoredArray], lacking: Mapping[str, tuple[int, ...]]
) -> dict[str, tuple[int, ...]]:
    """The shapes of what some experts lack. transformers would fail to stack the others."""
    shapes = {name: array.shape for name, array in arrays.items()} | dict(lacking)
    numbers: dict[str, set[str]] = {}
    parts: dict[tuple[str, str], tuple[int, ...]] = {}
    for name, shape in shapes.items():
        if match := _EXPERT.fullmatch(name):
            numbers.setdefault(match[1], set()).add(match[2])
            parts[match[1], match[3]] = shape
    due = {
        start + number + end: shape
        for (start, end), shape in parts.items()
        for number in sorted(numbers[start])
    }
    return {name: shape for name, shape in due.items() if name not in shapes}


def _state(
    arrays: Mapping[str, StoredArray], absent: Mapping[str, tuple[int, ...]]
) -> dict[str, Any]:
    from ggnb._capture.lazy import Lazy, as_torch

    def refuse(name: str) -> Array:
        raise ValueError(f"it lacks the values or scales of {name}.")

    state = {
        name: Lazy.of(shape, functools.partial(refuse, name)) for name, shape in absent.items()
    }
    for name, (dtype, shape, read) in arrays.items():
        floating = "float" in dtype.name
        state[name] = Lazy.of(shape, read) if floating else as_torch(read().copy()).view(shape)
    return state


def _settle(model: Any, missing_keys: set[str], absent: list[Any]) -> tuple[str, ...]:
    """Put vectors in memory, and zeros in place of what is missing. Gives the latter's names."""
    import torch

    from ggnb._capture.lazy import Lazy, Missing

    missing, holes = [], set(map(id, absent))
    replaced: dict[int, Any] = {}  # so that tied weights stay tied
    weights = model.state_dict(keep_vars=True)
    for name, weight in weights.items():
        if not torch.is_tensor(weight) or not weight.is_floating_point():
            continue
        lazy, is_parameter = isinstance(weight, Lazy), isinstance(weight, torch.nn.Parameter)
        if name in missing_keys or (lazy and holes.intersection(map(id, weight.roots()))):
            missing.append(name)
            new = Missing(weight)
        elif lazy and weight.ndim < 2:
            new = weight.dense().detach().clone()
            new = torch.nn.Parameter(new) if is_parameter else new
        else:
            continue
        owner, _, attribute = name.rpartition(".")
        module = model.get_submodule(owner)
        if isinstance(new, Missing):  # as a Parameter, it would be a plain view of this
            delattr(module, attribute)
            module.register_buffer(attribute, replaced.setdefault(id(weight), new))
        else:
            setattr(module, attribute, replaced.setdefault(id(weight), new))
    return tuple(missing)


@contextlib.contextmanager
def _without_load_report(transformers: Any) -> Iterator[None]:
    """transformers would say that missing weights were initialised, and that it loaded "None"."""

    def is_kept(record: Any) -> bool:
        return record.funcName != "log_state_dict_report" or "CONVERSION" in record.getMessage()

    logger = transformers.utils.logging.get_logger("transformers.modeling_utils")
    logger.addFilter(is_kept)
    try:
        yield
    finally:
        logger.removeFilter(is_kept)
