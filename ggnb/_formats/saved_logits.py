"""What `llama-debug --save-logits` writes, and llama.cpp's conversion scripts for PyTorch.

A set is BASE.bin, BASE.txt, BASE-tokens.bin and BASE-prompt.txt, of which any may be missing.
"""

import itertools
import re
from array import array
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from ggnb._core import Array, Error, Trace, printable
from ggnb._formats.dumps.lines import MAX_WORDS, Lines, lines_of, plain
from ggnb._formats.dumps.outline import NOT_FINITE, number
from ggnb._formats.leaves import Leaves
from ggnb._formats.mapped import MappedFile

LOGITS, EMBEDDINGS, TOKENS = "result_output", "result_embd", "inp_tokens"

_OWN, _TWIN = "llamacpp-", "pytorch-"
_RAW, _TEXT, _IDS, _PROMPT = ".bin", ".txt", "-tokens.bin", "-prompt.txt"
_VALUE = re.compile(
    rf"(?<!\S)(\d{{1,9}}):\s++(-?(?:\d++(?:\.\d++)?+(?:e[-+]\d++)?+|{NOT_FINITE}))$"
)
_PROMPT_FILE = re.compile(
    r"prompt:\s?(.*)\nn_tokens:\s*+(\d{1,9})\s++token\sids:((?:[\s,]++\d{1,9})*+)", re.DOTALL
)
_OPENING = 8  # lines, within which a text's first value comes
_MAX_VALUES = 2**26  # of a text
_SETS_SHOWN = 8
_UNIT = 1e-3  # six printed digits leave a norm of 1 within this
_INT16_PEAK = 32760  # what --embd-normalize 0 scales to


class Saved(Leaves):
    """`ids` and `prompt` are None if their files are missing."""

    def __init__(self, base: Path, title: str) -> None:
        super().__init__(title)
        self.base, self.name = base, EMBEDDINGS if base.name.endswith("-embeddings") else LOGITS
        self.ids: list[int] | None = None
        self.prompt: str | None = None
        self.is_text = False  # so that its end may be missing
        self.twin: Path | None = None  # PyTorch's file, where it was passed over

    @property
    def is_pytorch(self) -> bool:
        return self.base.name.startswith(_TWIN)


def is_normalised(rows: Array) -> bool:
    """In one of --embd-normalize's ways: by length, by sum or by peak."""
    with np.errstate(all="ignore"):
        sizes = np.abs(rows.astype(float))
        norms = np.linalg.norm(sizes, axis=-1), sizes.sum(-1), sizes.max(-1) / _INT16_PEAK
        return any(np.allclose(norm, 1, rtol=0, atol=_UNIT) for norm in norms)


def sets_in(names: Collection[str]) -> list[str]:
    """A file of values for each set among these files. llama.cpp's come first."""
    values = (n for n in names if n.startswith((_OWN, _TWIN)) and n.endswith((_RAW, _TEXT)))
    found = {
        _base(Path(n)): n for n in sorted(values, reverse=True) if not n.endswith((_IDS, _PROMPT))
    }
    return sorted(found.values())


def read_folder(folder: Path, sets: list[str]) -> Trace:
    own = [name for name in sets if name.startswith(_OWN)] or sets
    if len(own) > 1:
        shown = ", ".join(sets[:_SETS_SHOWN]) + (", …" if len(sets) > _SETS_SHOWN else "")
        held = f"{folder} holds {len(sets)} sets of logits or embeddings: {shown}."
        raise Error(printable(f"{held} Name one, as in {folder / own[0]}."))
    trace = read(folder / own[0])
    assert isinstance(trace.store, Saved)
    kind = trace.store.name
    twins = [n for n in sets if n not in own and Saved(_base(Path(n)), n).name == kind]
    if len(twins) == 1:
        trace.store.twin = folder / twins[0]
        trace.about.notes += (f"The folder also has PyTorch's {twins[0]}.",)
    return trace


def is_part(path: Path) -> bool:
    """Whether a file without a format of its own is of a set."""
    if _end(path) == _IDS:
        return _beside(_base(path), _RAW).is_file()
    if path.suffix == _RAW and (path.name.startswith(_OWN) or _beside(_base(path), _IDS).is_file()):
        return True  # though it is cut off in a value
    with lines_of(path) as lines:
        opening = list(itertools.islice(filter(None, map(plain, lines)), _OPENING))
    if _end(path) == _PROMPT:
        return any("prompt:" in line for line in opening)
    values = [found for line in opening if (found := _VALUE.search(line[-MAX_WORDS:]))]
    is_vulkans = all(re.search(r"\.\d\d$", found[2]) for found in values)  # a table's rows
    return [found[1] for found in values[:2]] == ["0", "1"] and not is_vulkans


def read(path: Path, *, is_raw: bool = False) -> Trace:
    """The whole set of which `path` is one file."""
    base, is_raw = _base(path), is_raw or path.suffix == _RAW
    has_values = _end(path) not in (_IDS, _PROMPT)
    raw = path if has_values and is_raw else _beside(base, _RAW)
    text = path if has_values and not is_raw else _beside(base, _TEXT)
    is_apart = path == text and not base.name.startswith((_OWN, _TWIN))  # whatever lies beside it
    source = text if is_apart else next((file for file in (raw, text) if file.is_file()), None)
    saved, notes = Saved(base, (source or path).name), list[str]()
    _read_input(saved, notes)
    if source is raw:
        _add_raw(saved, MappedFile(raw), notes)
    elif source is text:
        _add_text(saved, text, notes)
    if (ids := saved.ids) is not None:
        saved.add_array(TOKENS, np.dtype("int32"), [len(ids)], lambda: np.array(ids))
    if not len(saved):
        raise Error(printable(f"{path.name} has no token ids, and {raw.name} is not beside it."))
    return saved.trace({} if saved.prompt is None else {"prompt": saved.prompt}, notes)


def _base(path: Path) -> Path:
    return path.parent / (path.name[: len(path.name) - len(_end(path))] or path.name)


def _end(path: Path) -> str:
    return next(
        (end for end in (_IDS, _PROMPT, _RAW, _TEXT) if path.name.lower().endswith(end)), ""
    )


def _beside(base: Path, end: str) -> Path:
    """Its extension may have come back from Windows in capitals."""
    path = base.parent / (base.name + end)
    other = path.with_suffix(path.suffix.upper())
    return other if other.is_file() and not path.is_file() else path


def _elements(file: MappedFile, dtype: str) -> Array:
    if not file.size or file.size % 4:
        raise Error(f"{file.name} is cut off: it has {file.size} bytes, but holds {dtype} values.")
    return np.frombuffer(file.view(), dtype)


def _add_raw(saved: Saved, file: MappedFile, notes: list[str]) -> None:
    shape = _shape(saved, _elements(file, "float32"), notes)
    saved.add_array(saved.name, np.dtype("float32"), shape, lambda: _elements(file, "float32"))
    if saved.ids is None:
        notes.append("The file has no header. It is read as raw float32 values.")


def _add_text(saved: Saved, path: Path, notes: list[str]) -> None:
    with lines_of(path) as lines, np.errstate(over="ignore"):
        values = np.array(array("d", _numbered(lines)), np.float32)
    if not values.size:
        raise lines.error("it has no lines such as '0: 1.25', as --save-logits writes them")
    saved.is_text = True
    saved.add_array(saved.name, values.dtype, _shape(saved, values, notes), lambda: values)
    notes += ["The values are read from text, which has six digits of each.", *lines.notes]


def _numbered(lines: Lines) -> Iterator[float]:
    count = 0
    for line in lines:
        if not (found := _VALUE.search(plain(line)[-MAX_WORDS:])):
            continue
        if int(found[1]) != count:
            raise lines.error(f"value {count} should come next, but this is value {found[1]}")
        if (count := count + 1) > _MAX_VALUES:
            raise lines.error(f"past the limit of {_MAX_VALUES} values")
        lines.keep_going()
        yield number(found[2])


def _shape(saved: Saved, values: Array, notes: list[str]) -> list[int]:
    """Embeddings are pooled, or one for each token. Only their norms tell which."""
    count = len(saved.ids or ())
    if saved.name == LOGITS or count < 2 or values.size % count:
        return [values.size]
    if is_normalised(values.reshape(count, -1)):
        return [count, values.size // count]
    if not is_normalised(values):
        notes.append(f"This is one pooled embedding, or {count} in a row: the files do not say.")
    return [values.size]


def _read_input(saved: Saved, notes: list[str]) -> None:
    told = None
    if (path := _beside(saved.base, _PROMPT)).is_file():
        with lines_of(path) as lines:
            text = "".join(lines)
        found = _PROMPT_FILE.match(text, max(text.find("prompt:"), 0))
        told = found and [int(id) for id in found[3].replace(",", " ").split()]
        padding = re.search(r"n_tokens: \d++([ \t]*+)", text)  # that an editor has given each line
        saved.prompt = found[1].removesuffix(padding[1] if padding else "") if found else None
        if not found or len(told or ()) != int(found[2]):
            told = None
            notes.append(f"{path.name} is cut off or damaged.")
    if (path := _beside(saved.base, _IDS)).is_file():
        saved.ids = _elements(MappedFile(path), "int32").tolist()
        if told and told != saved.ids:
            both = printable(f"{path.name} and {saved.base.name}{_PROMPT}")
            raise Error(f"{both} have different tokens. One is cut off, or of another run.")
    saved.ids = saved.ids or told or None
