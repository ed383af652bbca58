"""What ggnb itself knows of where a Trace came from.

It travels in the metadata, under "ggnb." and a field's name, and so is saved with the trace.
"""

from collections.abc import Mapping
from types import GenericAlias
from typing import Any, NamedTuple, get_args, get_type_hints

PREFIX = "ggnb."


class Provenance(NamedTuple):
    """A field is None for the sources that do not have it."""

    # Of a recorded program.
    command: list[str] | None = None
    machine: str | None = None
    ggml_version: str | None = None
    ggml_commit: str | None = None
    model_paths: list[str] | None = None
    # A file may name anything here: load none of it unless this process started the program.
    library: str | None = None  # the folder of its libggml-base
    preload: str | None = None  # its LD_PRELOAD, without the recorder
    ggml_env: dict[str, str] | None = None  # its GGML_* variables, and VK_ICD_FILENAMES
    # By backend, its device's "description" and "type": cpu, gpu, igpu, accel or meta.
    devices: dict[str, dict[str, str]] | None = None
    # Of a run on a given build of ggml, which also has the machine, version and commit.
    device: str | None = None
    threads: int | None = None
    # Of a model's folder.
    tokenizer: str | None = None  # the path of its tokenizer.json
    # Of a text: each node at which a backend's own check failed, as its index and the words.
    failures: list[list[Any]] | None = None
    # Of a PyTorch module.
    calls: list[dict[str, Any]] | None = None  # module, kind, inputs, outputs, weights, innermost
    buffers: list[str] | None = None  # the weights that are not parameters
    missing: list[str] | None = None  # weights that its checkpoint lacks and its result needs
    prompt_length: int | None = None  # how many of the input ids were not generated
    token_texts: list[str] | None = None
    chats: list[dict[str, Any]] | None = None  # how the run's tokens fit the tokenizer's template

    @staticmethod
    def of(metadata: Mapping[str, Any]) -> "Provenance":
        """A file may have anything under these keys. What is of another type counts as absent."""
        found = ((metadata.get(key), kind) for key, kind in _KINDS.items())
        return Provenance(*(value if is_a(value, kind) else None for value, kind in found))

    def metadata(self) -> dict[str, Any]:
        return {PREFIX + k: value for k, value in self._asdict().items() if value is not None}


_KINDS = {PREFIX + name: get_args(kind)[0] for name, kind in get_type_hints(Provenance).items()}


def is_a(value: Any, kind: Any) -> bool:
    """`isinstance`, for a type such as `list[str]` too."""
    if value is None or kind is Any:
        return kind is Any
    if not isinstance(kind, GenericAlias):
        return isinstance(value, kind) and (kind is bool or not isinstance(value, bool))
    inner = kind.__args__[-1]
    if kind.__origin__ is dict:
        is_dict = isinstance(value, dict)
        return is_dict and (inner is Any or all(is_a(item, inner) for item in value.values()))
    return isinstance(value, list | tuple) and all(is_a(item, inner) for item in value)


def without_provenance(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """What the source said of itself."""
    return {key: metadata[key] for key in metadata if not key.startswith(PREFIX)}
