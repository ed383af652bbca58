"""hf://owner/name[@revision][/file]: the few files that are needed, from the Hugging Face Hub."""

import re
from pathlib import Path, PurePosixPath

import huggingface_hub as hub
from huggingface_hub import errors

from ggnb._core import Error, printable, suggestion
from ggnb._core.progress import notebook_bar
from ggnb._formats.folder import CONFIG, TOKENIZER, indexed_files, main_file
from ggnb._formats.kinds import INDEX_SUFFIX
from ggnb._formats.leaves import shard_names

_ADDRESS = re.compile(r"hf://([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*?))?/?", re.ASCII)


def download(address: str) -> Path:
    """The local file or folder to open. Nothing is fetched but data: no code and no pickles."""
    match = _ADDRESS.fullmatch(address)
    if not match:
        raise Error(f"{address!r} should look like hf://owner/name or hf://owner/name/file.gguf.")
    repo, revision, inner = match[1], match[2], match[3] or ""
    try:
        return _download(repo, revision, inner, address.rstrip("/"))
    except errors.GatedRepoError:
        cause = "the model is gated. Accept its terms on the Hub, then run `hf auth login`"
    except errors.RepositoryNotFoundError:
        cause = "the Hub has no such model. If it is private, run `hf auth login`"
    except errors.RevisionNotFoundError:
        cause = f"the model has no revision {revision!r}"
    except errors.LocalEntryNotFoundError as error:
        cause = "the request to the Hub failed, and the files are not in its local cache"
        cause += f" ({_brief(error.__cause__ or error)})"
    except Error:
        raise
    except Exception as error:  # the library lets those of its HTTP and transfer clients through
        cause = _brief(error)
    raise Error(printable(f"Cannot load {address}: {cause}."))


def _download(repo: str, revision: str | None, inner: str, address: str) -> Path:
    names, cached = _listing(repo, revision)

    def fetch(name: str) -> Path:
        if cached and name in names:
            return cached / name
        return Path(hub.hf_hub_download(repo, name, revision=revision, tqdm_class=notebook_bar()))

    chosen = inner
    if inner not in names:
        prefix = f"{inner}/" if inner else ""
        within = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
        if not within:
            raise Error(f"{repo} has no file {inner!r}.{suggestion(inner, names)}")
        chosen = prefix + main_file(within, address)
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


def _listing(repo: str, revision: str | None) -> tuple[list[str], Path | None]:
    """The model's files; without a connection, those in the cache, and the folder they are in."""
    try:
        return hub.list_repo_files(repo, revision=revision), None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise
    except Exception as failure:  # offline, however the HTTP client says so
        try:
            cached = hub.snapshot_download(
                repo, revision=revision, local_files_only=True, allow_patterns=[]
            )
        except errors.LocalEntryNotFoundError as error:
            raise error from failure
    folder = Path(cached)
    return [p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file()], folder


def _brief(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
