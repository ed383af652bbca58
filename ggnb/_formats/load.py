"""`gg.load`: tell a file's format by its content, and hand it to that format's reader."""

import os
from pathlib import Path

from ggnb._core.errors import Error, printable
from ggnb._core.trace import Trace
from ggnb._formats import folder, gguf
from ggnb._formats.mapped import unreadable
from ggnb._formats.safetensors import is_safetensors


def load(source, *, evaluation=None, weights=None):
    if isinstance(source, str) and source.startswith("hf://"):
        from ggnb._formats.hub import download

        source = download(source)
    path = Path(source).expanduser()
    try:
        if path.is_dir():
            return folder.read_folder(path)
        with path.open("rb") as file:
            head = file.read(64)
    except OSError as error:
        raise unreadable(path, error) from error
    if head.startswith(gguf.MAGIC):
        return gguf.read_gguf(path)
    if is_safetensors(head):
        return folder.read_shard(path)
    if head.startswith(b"{"):
        return folder.read_index(path)
    from ggnb._formats import ggtrace

    if head.startswith(ggtrace.MAGIC):
        recording = ggtrace.Recording(path, weights=weights)
        return recording.first() if evaluation is None else recording[evaluation]
    raise Error(f"{printable(path.name)} is in no format that ggnb reads.")
