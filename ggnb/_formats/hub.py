"""hf://[type/]owner/name[@revision][/file]: the few files that are needed, from the Hub."""

import re
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors

from ggnb._core import Error, listed, printable, suggestion
from ggnb._core.progress import notebook_bar
from ggnb._formats.folder import CONFIG, TOKENIZER, indexed_files, main_file
from ggnb._formats.kinds import INDEX_SUFFIX
from ggnb._formats.leaves import shard_names

_QUANTISATION = re.compile(r"(hf://[^@:]+):([\w.-]+)")  # as in llama.cpp's `-hf owner/name:Q8_0`


def parsed(address: str) -> Any:
    """The `HfUri` of a repository, or of a file or folder in one."""
    try:
        uri = hub.parse_hf_uri(address.rstrip("/"))
    except ValueError as error:
        example = "hf://owner/name or hf://owner/name/file.gguf"
        raise Error(
            printable(f"{address!r} should look like {example}. {_brief(error)}.")
        ) from None
    if uri.type == "bucket":
        raise Error(f"{address!r} is in a bucket. Download the file, and load that.")
    return uri


def download(address: str) -> Path:
    """The local file or folder to open. Nothing is fetched but data: no code and no pickles."""
    tagged = _QUANTISATION.fullmatch(address)
    uri = parsed(tagged[1] if tagged else address)
    try:
        return _download(uri, tagged[2] if tagged else None)
    except errors.GatedRepoError:
        cause = f"the {uri.type} is gated. Accept its terms on the Hub, then run `hf auth login`"
    except errors.RepositoryNotFoundError:
        cause = f"the Hub has no such {uri.type}. If it is private, run `hf auth login`"
    except errors.RevisionNotFoundError:
        cause = f"the {uri.type} has no revision {uri.revision!r}"
    except errors.LocalEntryNotFoundError as error:
        cause = "the request to the Hub failed, and the files are not in its local cache"
        cause += f" ({_brief(error.__cause__ or error)})"
    except Error:
        raise
    except Exception as error:  # the library lets those of its HTTP and transfer clients through
        cause = _brief(error)
    raise Error(printable(f"Cannot load {address}: {cause}."))


def _download(uri: Any, tag: str | None) -> Path:
    repo, inner = uri.id, uri.path_in_repo
    kind = {} if uri.type == "model" else {"repo_type": uri.type}
    names, cached = _listing(repo, uri.revision, **kind)
    options = {"revision": uri.revision, "tqdm_class": notebook_bar(), **kind}

    def fetch(name: str) -> Path:
        if cached and name in names:
            return cached / name
        return Path(hub.hf_hub_download(repo, name, **options))

    chosen = inner
    if inner not in names:
        prefix = f"{inner}/" if inner else ""
        within = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
        if not within:
            raise Error(f"{repo} has no file {inner!r}.{suggestion(inner, names)}")
        address = uri.to_uri().replace("hf://models/", "hf://", 1)
        chosen = prefix + main_file(_tagged(within, tag, repo) if tag else within, address)
    path, folder = fetch(chosen), PurePosixPath(chosen).parent
    # A shard of safetensors that is asked for by name can be read alone; one of a GGUF cannot.
    others = [] if chosen == inner and chosen.endswith(".safetensors") else shard_names(chosen)
    if chosen.endswith(INDEX_SUFFIX):
        others = [str(folder / name) for name in indexed_files(path)]
    if chosen.endswith((INDEX_SUFFIX, ".safetensors")):
        others += [
            name for name in (str(folder / CONFIG), str(folder / TOKENIZER)) if name in names
        ]
    for name in others:
        if name != chosen:
            fetch(name)
    return path


def _tagged(names: list[str], tag: str, repo: str) -> list[str]:
    models = [name for name in names if name.endswith(".gguf")]
    ending = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}[.-]", re.IGNORECASE)
    if not (found := list(filter(ending.search, models))):
        raise Error(printable(f"{repo} has no {tag} GGUF, but {listed(models, 20) or 'none'}."))
    return found


def _listing(repo: str, revision: str | None, **kind: str) -> tuple[list[str], Path | None]:
    """Its files; without a connection, those in the cache, and the folder they are in."""
    try:
        return hub.list_repo_files(repo, revision=revision, **kind), None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise
    except Exception as failure:  # offline, however the HTTP client says so
        try:
            cached = hub.snapshot_download(
                repo, revision=revision, local_files_only=True, allow_patterns=[], **kind
            )
        except errors.LocalEntryNotFoundError as error:
            raise error from failure
    folder = Path(cached)
    return [p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file()], folder


def _brief(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
