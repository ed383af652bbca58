"""What a file is, by its content. That chooses its reader, and says what may replace it."""

import re
from enum import Enum
from pathlib import Path

import numpy as np

from ggnb._core.errors import Error

HEAD = 2**14  # bytes; an archive's first name and a page's title lie well within
GGUF_MAGIC, GGTRACE_MAGIC = b"GGUF", b"\x89GGTRACE"
INDEX_SUFFIX = ".safetensors.index.json"


class Kind(Enum):
    """Each value completes "The file is …"."""

    EMPTY = "empty"
    GGUF = "a GGUF model"
    GGTRACE = "a .ggtrace"
    SAFETENSORS = "a safetensors file from another program"
    SAVED_SAFETENSORS = "a safetensors file that ggnb saved"
    INDEX = "an index of safetensors files"
    NPY = "a .npy array"
    NPZ = "an .npz archive"
    SNAPSHOT = "a snapshot"
    ZIP = "a zip archive"
    RAW = "raw numbers"
    PAGE = "a page that ggnb wrote"
    DOT = "a DOT drawing that ggnb wrote"
    SVG = "an SVG drawing that ggnb wrote"
    PNG = "a PNG picture"
    NOTEBOOK = "a notebook as ggnb wrote it"
    OTHER = "of another kind"


# The first that matches counts. What earlier releases wrote must go on matching.
_STARTS = {
    Kind.EMPTY: rb"\Z",
    Kind.GGUF: GGUF_MAGIC,
    Kind.GGTRACE: GGTRACE_MAGIC,
    # A length of eight bytes, then JSON. The safetensors library puts no spaces in that.
    Kind.SAVED_SAFETENSORS: rb'.{4}\0{4}\{"(?:[^"\\]|\\.)*+": \{"dtype": "\w+", "shape": ',
    Kind.SAFETENSORS: rb".{4}\0{4}\{",
    Kind.NPY: rb"\x93NUMPY",
    # The first member's name is at byte 30. NumPy and ggnb follow it with a zip64 field.
    Kind.SNAPSHOT: rb"PK\x03\x04.{26}0:[^\0]*#0\.npy\x01\0",
    Kind.NPZ: rb"PK\x03\x04.{26}[^\0]*\.npy(?:\x01\0|\x93NUMPY)",
    Kind.ZIP: rb"PK\x03\x04|PK\x05\x06",
    Kind.PAGE: r"<!doctype html>\n.*\n<title>[^<]* · ggnb</title>\n<style>".encode(),
    Kind.DOT: rb"digraph G \{\n\tgraph \[newrank=true rankdir=",
    Kind.SVG: rb"<\?xml(?>.*?<title>)G</title>(?>.*?<title>)(?:t|layer)\d+</title>",
    Kind.PNG: rb"\x89PNG\r\n",
    Kind.NOTEBOOK: rb'\{\s*"cells":(?>.*?"source":)[\s\[]*"# A fault found by ggnb\\n',
}
_SAVED_AS = {
    ".ggtrace": Kind.GGTRACE,
    ".npy": Kind.NPY,
    ".npz": Kind.NPZ,
    ".safetensors": Kind.SAVED_SAFETENSORS,
    ".dot": Kind.DOT,
    ".svg": Kind.SVG,
    ".png": Kind.PNG,
    ".html": Kind.PAGE,
}
_RAW_NAME = re.compile(r"(llamacpp|pytorch)-.*\.bin", re.DOTALL)


def kind_of(path: Path) -> Kind:
    """`path` is a regular file. Logs and ggml's dumps are OTHER: only their readers can tell."""
    with path.open("rb") as file:
        head = file.read(HEAD)
    for kind, start in _STARTS.items():
        if re.match(start, head, re.DOTALL):
            return Kind.OTHER if kind is Kind.NOTEBOOK and _has_added_cells(path) else kind
    is_json = re.match(rb'\s*\{\s*"', head)
    if is_json and (b'"weight_map"' in head or path.name.endswith(INDEX_SUFFIX)):
        return Kind.INDEX
    return Kind.RAW if _is_raw(path, head) else Kind.OTHER


def kind_to_save(path: Path) -> Kind:
    """What `gg.save` writes under this name."""
    if path.suffix.lower() not in _SAVED_AS:
        raise Error(f"save: the name must end in one of {', '.join(_SAVED_AS)}, not {path.name!r}.")
    return _SAVED_AS[path.suffix.lower()]


def _has_added_cells(notebook: Path) -> bool:
    """ggnb numbers its cells, and Jupyter gives a new one a random id."""
    content = notebook.read_bytes()
    return content.count(b'"cell_type"') > len(re.findall(rb'"id":\s*"cell-\d+"', content))


def _is_raw(path: Path, head: bytes) -> bool:
    """Raw f32 has no header, so its name or the sizes of its numbers must give it away."""
    if path.stat().st_size % 4:
        return False
    if _RAW_NAME.fullmatch(path.name):
        return True
    with np.errstate(invalid="ignore"):
        sizes = np.abs(np.frombuffer(head, "<f4", len(head) // 4))
        ordinary = (sizes > 1e-6) & (sizes < 1e5)
        likely = ordinary | (sizes == 0) | ~np.isfinite(sizes)
    is_text = not re.search(rb"[\x00-\x08\x80-\xff]", head)
    return not is_text and len(sizes) >= 16 and ordinary.mean() > 0.25 and likely.mean() > 0.99
