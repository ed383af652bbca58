"""Token ids as text, and text as token ids."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ggnb._analysis.tokens import token_ids
from ggnb._core import Error, Provenance, Trace, printable

# GPT-2's vocabulary spells each byte as a visible character: itself, or the next from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}


def token_texts(trace: Trace) -> list[str] | None:
    """The text of each input token, if the tokens and a vocabulary are known."""
    ids = token_ids(trace)
    return None if ids is None else texts_of(trace.metadata, ids)


def texts_of(metadata: Mapping[str, Any], ids: Sequence[int]) -> list[str] | None:
    """The text of each id by itself."""
    pieces = pieces_of(metadata, ids)
    return None if pieces is None else [piece.decode(errors="backslashreplace") for piece in pieces]


def text_of(metadata: Mapping[str, Any], ids: Sequence[int | None]) -> str | None:
    """The text of all of them, in which a character may take several tokens."""
    pieces = pieces_of(metadata, ids)
    return None if pieces is None else b"".join(pieces).decode(errors="backslashreplace")


def pieces_of(metadata: Mapping[str, Any], given: Sequence[int | None]) -> list[bytes] | None:
    """The bytes of each id in a GGUF's or a model folder's vocabulary; "<id>" if it has none."""
    ids = [-1 if id is None else id for id in given]
    tokens = metadata.get("tokenizer.ggml.tokens")
    if isinstance(tokens, list):
        pieces = [tokens[id] if 0 <= id < len(tokens) else None for id in ids]
        byte_level = metadata.get("tokenizer.ggml.model") == "gpt2"
    elif tokenizer := _tokenizer(metadata):
        pieces = [tokenizer.id_to_token(id) if 0 <= id < 2**32 else None for id in ids]
        byte_level = "ByteLevel" in repr(tokenizer.decoder)
    else:
        return None
    return [
        _bytes(piece, byte_level) if isinstance(piece, str) else f"<{id}>".encode()
        for id, piece in zip(given, pieces, strict=True)
    ]


def tokenize(weights: Trace, text: str) -> list[int]:
    """The ids of `text`, by the tokenizer.json beside a model's safetensors."""
    tokenizer = _tokenizer(weights.metadata)
    if tokenizer is None:
        raise Error(
            f"{printable(weights.about.title)} has no tokenizer.json to turn text into tokens. "
            "Give token ids, or load the model's folder."
        )
    return list(tokenizer.encode(text).ids)


def _bytes(piece: str, byte_level: bool) -> bytes:
    if byte_level:
        if not all(character in _BYTE_OF for character in piece):
            return piece.encode(errors="replace")  # an added token, which is stored as it reads
        return bytes(map(_BYTE_OF.__getitem__, piece))
    if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
        return bytes.fromhex(byte[1])
    return piece.replace("▁", " ").encode(errors="replace")


def _tokenizer(metadata: Mapping[str, Any]) -> Any:
    path = Provenance.of(metadata).tokenizer
    if not isinstance(path, str) or not Path(path).is_file():
        return None
    return _read_tokenizer(path, Path(path).stat().st_mtime_ns)


@functools.lru_cache(maxsize=2)
def _read_tokenizer(path: str, written: int) -> Any:
    from tokenizers import Tokenizer

    try:
        return Tokenizer.from_file(path)
    except Exception as error:  # the library raises nothing more specific
        raise Error(printable(f"Cannot read the tokenizer {path}: {error}.")) from None
