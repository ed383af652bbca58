"""What a file is, by its content. That chooses its reader, and says what may replace it."""

import re
import zlib
from enum import Enum
from pathlib import Path

from ggnb._base.errors import Error

HEAD = 2**14  # bytes; an archive's first name and a page's title lie well within
GGUF_MAGIC, GGTRACE_MAGIC = b"GGUF", b"\x89GGTRACE"
INDEX_SUFFIX = ".safetensors.index.json"

_RAW_NAME = re.compile(r"(llamacpp|pytorch)-.*\.bin", re.DOTALL)
# A length of eight bytes, then JSON. Unlike ggnb, the safetensors library puts no spaces in that.
_SAFETENSORS, _SPACED = rb".{4}\0{4}\{", rb'"(?:[^"\\]|\\.)*+": \{"dtype": "\w+", "shape": '
_MEMBER = rb"PK\x03\x04.{26}"  # its name follows, and from NumPy and ggnb a zip64 field
_PAGE = r"<!doctype html>\n.*\n<title>[^<]* · ggnb</title>\n<style>".encode()
_SVG = rb"<\?xml(?>.*?<title>)G</title>(?>.*?<title>)(?:t|layer)\d+</title>"
_NOTEBOOK = rb'\{\s*"cells":(?>.*?"source":)[\s\[]*"# A fault found by ggnb\\n'
_PROGRAM = b"// A test for a fault of ggml. Written by ggnb, with the checksum "
TIMELINE_START = b'{"otherData": {"writer": "ggnb"}, "traceEvents": [\n'


class Kind(Enum):
    """The first whose `start` matches counts. What earlier releases wrote must go on matching."""

    EMPTY = "empty", rb"\Z"
    GGUF = "a GGUF model", GGUF_MAGIC
    GGTRACE = "a .ggtrace", GGTRACE_MAGIC, ".ggtrace"
    NPY = "a .npy array", rb"\x93NUMPY", ".npy"
    SNAPSHOT = "a snapshot", _MEMBER + rb"0:[^\0]*#0\.npy\x01\0"
    NPZ = "an .npz archive", _MEMBER + rb"[^\0]*\.npy(?:\x01\0|\x93NUMPY)", ".npz"
    ZIP = "a zip archive", rb"PK\x03\x04|PK\x05\x06"
    SAVED_SAFETENSORS = "a safetensors file that ggnb saved", _SAFETENSORS + _SPACED, ".safetensors"
    SAFETENSORS = "a safetensors file from another program", _SAFETENSORS
    DOT = "a DOT drawing that ggnb wrote", rb"digraph G \{\n\tgraph \[newrank=true ", ".dot"
    SVG = "an SVG drawing that ggnb wrote", _SVG, ".svg"
    PNG = "a PNG picture", rb"\x89PNG\r\n", ".png"
    PAGE = "a page that ggnb wrote", _PAGE, ".html"
    NOTEBOOK = "a notebook as ggnb wrote it", _NOTEBOOK
    PROGRAM = "a C++ program as ggnb wrote it", re.escape(_PROGRAM), ".cpp"
    TIMELINE = "a timeline that ggnb wrote", re.escape(TIMELINE_START), ".json"
    INDEX = "an index of safetensors files"
    RAW = "raw numbers"
    OTHER = "of another kind"

    def __init__(self, words: str, start: bytes | None = None, suffix: str | None = None) -> None:
        self.words = words  # completes "The file is …"
        self.start, self.suffix = start, suffix


def kind_of(path: Path) -> Kind:
    """`path` is a regular file. Logs and ggml's dumps are OTHER: only their readers can tell."""
    with path.open("rb") as file:
        head = file.read(HEAD)
    for kind in Kind:
        if kind.start and re.match(kind.start, head, re.DOTALL):
            return Kind.OTHER if _is_edited(path, kind) else kind
    is_index = re.match(rb'\s*\{\s*"', head) and b'"weight_map"' in head
    if is_index or path.name.endswith(INDEX_SUFFIX):
        return Kind.INDEX
    return Kind.RAW if _is_raw(path, head) else Kind.OTHER


def kind_to_save(path: Path) -> Kind:
    """What `gg.save` writes under this name."""
    kinds = {kind.suffix: kind for kind in Kind if kind.suffix}
    if path.suffix.lower() not in kinds:
        message = f"save: the name must end in one of {', '.join(kinds)}, not {path.name!r}."
        if path.suffix.lower() == ".ipynb":
            message += " A finding that is saved as a .ggtrace gets a notebook beside it."
        raise Error(message)
    return kinds[path.suffix.lower()]


def signed_program(body: bytes) -> bytes:
    """With a first line by which it is known, for as long as nobody changes it."""
    return _PROGRAM + b"%08x.\n" % zlib.crc32(body) + body


def _is_edited(path: Path, kind: Kind) -> bool:
    """Whether a file of ggnb's now holds someone's own work."""
    if kind is Kind.PROGRAM:
        content = path.read_bytes()
        return content != signed_program(content.partition(b"\n")[2])
    return kind is Kind.NOTEBOOK and _has_added_cells(path)


def _has_added_cells(notebook: Path) -> bool:
    """ggnb numbers its cells, and Jupyter gives a new one a random id."""
    content = notebook.read_bytes()
    return content.count(b'"cell_type"') > len(re.findall(rb'"id":\s*"cell-\d+"', content))


def _is_raw(path: Path, head: bytes) -> bool:
    """Raw f32 has no header, so its name or the sizes of its numbers must give it away."""
    import numpy as np  # here, so that a recording can start without it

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
