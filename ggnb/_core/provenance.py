"""What ggnb itself knows of where a Trace came from.

It travels in the metadata, under "ggnb." and a field's name, and so is saved with the trace.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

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
        return Provenance(*(metadata.get(PREFIX + name) for name in Provenance._fields))

    def metadata(self) -> dict[str, Any]:
        return {PREFIX + k: value for k, value in self._asdict().items() if value is not None}


def without_provenance(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """What the source said of itself."""
    return {key: metadata[key] for key in metadata if not key.startswith(PREFIX)}
