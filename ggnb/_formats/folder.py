"""Models as Hugging Face lays them out: safetensors beside a config.json, or a GGUF."""

from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from ggnb._core import Error, Provenance, Trace, printable
from ggnb._formats.gguf import read_gguf
from ggnb._formats.kinds import INDEX_SUFFIX
from ggnb._formats.leaves import Leaves, shard_names
from ggnb._formats.mapped import MappedFile
from ggnb._formats.metadata import Metadata
from ggnb._formats.safetensors import json_object, read_safetensors

CONFIG, TOKENIZER = "config.json", "tokenizer.json"
_MODELS_SHOWN = 40
_WEIGHTS = (INDEX_SUFFIX, ".safetensors", ".gguf")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")


def main_file(names: Collection[str], where: str) -> str:
    """Of the files in a model's folder, the one to open: an index, a first shard or the whole."""
    for usual in (f"model{INDEX_SUFFIX}", "model.safetensors"):
        if usual in names:
            return usual
    for suffix in _WEIGHTS:
        found = sorted({shard_names(n)[0] for n in names if n.endswith(suffix) and n[0] != "."})
        found = [name for name in found if "mmproj" not in name] or found
        if len(found) == 1:
            return found[0]
        if found:
            shown = found if len(found) <= _MODELS_SHOWN else [*found[:_MODELS_SHOWN], "…"]
            held = f"{where} holds {len(found)} models: {', '.join(shown)}."
            raise Error(printable(f"{held} Name one, as in {where}/{found[0]}."))
    message = f"{printable(where)} holds no safetensors or GGUF file."
    if any(name.endswith(_PICKLES) for name in names):
        message += " PyTorch's checkpoints are pickles, which can run code, so ggnb opens none."
    raise Error(message)


def indexed_files(index: Path) -> list[str]:
    """The shards that a safetensors index lists."""
    shards = _json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(n, str) for n in shards.values()):
        raise Error(f"{printable(index.name)} is JSON, but not an index of safetensors files.")
    names = sorted(set(shards.values()))
    for name in names:
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or not name.isprintable():
            raise Error(f"{printable(index.name)} lists {name!r}, which is outside its folder.")
    return names


def read_folder(folder: Path) -> Trace:
    names = [path.name for path in folder.iterdir() if not path.is_dir()]
    has_weights = any(name.endswith(_WEIGHTS) for name in names)
    if not has_weights and (trace := _without_weights(folder, names)) is not None:
        return trace
    path = folder / main_file(names, str(folder))
    if path.suffix == ".gguf":
        return read_gguf(path)
    if path.name.endswith(INDEX_SUFFIX):
        return read_index(path, _title(folder))
    return _whole_model(folder, shard_names(path.name), _title(folder))


def read_index(path: Path, title: str | None = None) -> Trace:
    return _whole_model(path.parent, indexed_files(path), title or path.name)


def read_file(path: Path, title: str | None = None) -> Trace:
    """A safetensors file stands on its own, so what lies beside it is used but not required."""
    names = shard_names(path.name)
    paths = [shard for shard in map(path.with_name, names) if shard.exists()]
    leaves = Leaves(title or paths[0].name, "weight")
    metadata = read_safetensors(paths, leaves)
    notes = []
    if len(paths) < len(names):
        notes.append(f"Only {len(paths)} of the {len(names)} shards are here.")
    try:
        metadata |= _described(path.parent)
    except Error as error:
        notes.append(str(error))
    return leaves.trace(Metadata(metadata.copy), notes)


def _without_weights(folder: Path, names: Collection[str]) -> Trace | None:
    from ggnb._formats import saved_logits
    from ggnb._formats.configuration import read_configuration

    if sets := saved_logits.sets_in(names):
        return saved_logits.read_folder(folder, sets)
    is_bare = CONFIG in names and not any(name.endswith(_PICKLES) for name in names)
    return read_configuration(folder / CONFIG, _title(folder)) if is_bare else None


def _whole_model(folder: Path, names: Sequence[str], title: str) -> Trace:
    for name in names:
        if not (folder / name).exists():
            raise Error(f"{printable(title)} has {len(names)} shards, but {name!r} is missing.")
    leaves = Leaves(title, "weight")
    metadata = read_safetensors([folder / name for name in names], leaves) | _described(folder)
    return leaves.trace(Metadata(metadata.copy))


def _described(folder: Path) -> dict[str, Any]:
    """The metadata that a folder gives its weights."""
    metadata = _json(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    if (folder / TOKENIZER).is_file():
        metadata |= Provenance(tokenizer=str((folder / TOKENIZER).absolute())).metadata()
    return metadata


def _json(path: Path) -> dict[str, Any]:
    file = MappedFile(path)
    return json_object(file.region(0, file.size, "it"))


def _title(folder: Path) -> str:
    """The folder's name or, in the Hub's cache where that is a commit's hash, the model's."""
    folder = folder.resolve()
    if folder.parent.name == "snapshots" and folder.parents[1].name.startswith("models--"):
        return folder.parents[1].name.removeprefix("models--").replace("--", "/")
    return folder.name
