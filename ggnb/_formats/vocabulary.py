"""Token ids as text, and text as token ids."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ggnb._analysis.tokens import token_ids
from ggnb._core import Error, Provenance, Trace, printable

_TOKENS = "tokenizer.ggml.tokens"
_KINDS = {2: "unknown", 3: "control", 4: "user-defined", 5: "unused", 6: "byte"}  # 1 is "normal"

# GPT-2's vocabulary spells each byte as a visible character: itself, or the next from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}


def token_texts(trace: Trace) -> list[str] | None:
    """The text of each input token, if the tokens and a vocabulary are known."""
    ids = token_ids(trace)
    return None if ids is None else texts_of(trace.metadata, ids)


def texts_of(
    metadata: Mapping[str, Any], ids: Sequence[int], tokenizer: Any = None
) -> list[str] | None:
    """The text of each id by itself."""
    pieces = pieces_of(metadata, ids, tokenizer)
    return None if pieces is None else [piece.decode(errors="backslashreplace") for piece in pieces]


def text_of(metadata: Mapping[str, Any], ids: Sequence[int | None]) -> str | None:
    """The text of all of them, in which a character may take several tokens."""
    pieces = pieces_of(metadata, ids)
    return None if pieces is None else b"".join(pieces).decode(errors="backslashreplace")


def pieces_of(
    metadata: Mapping[str, Any], given: Sequence[int | None], tokenizer: Any = None
) -> list[bytes] | None:
    """The bytes of each id in a GGUF's or a model folder's vocabulary; "<id>" if it has none.

    tokenizer: one of the `tokenizers` library, for metadata that leads to none.
    """
    ids = [-1 if id is None else id for id in given]
    tokens = metadata.get(_TOKENS)
    if isinstance(tokens, list):
        pieces = [tokens[id] if 0 <= id < len(tokens) else None for id in ids]
    elif tokenizer := tokenizer or _tokenizer(metadata):
        pieces = [tokenizer.id_to_token(id) if 0 <= id < 2**32 else None for id in ids]
    else:
        return None
    byte_level = _is_byte_level(metadata, tokenizer)
    return [
        _bytes(piece, byte_level) if isinstance(piece, str) else f"<{id}>".encode()
        for id, piece in zip(given, pieces, strict=True)
    ]


class Vocabulary:
    """All of a model's tokens. `pieces` are as its file spells them, and `kinds` are GGUF's."""

    def __init__(self, pieces: Sequence[str], kinds: Mapping[int, str], byte_level: bool) -> None:
        self.pieces, self._byte_level = pieces, byte_level
        self.kinds = kinds  # of the tokens that are not "normal"

    def text(self, id: int) -> str:
        return _bytes(self.pieces[id], self._byte_level).decode(errors="backslashreplace")

    def search(self, query: str) -> list[int]:
        """The token with that number or text, and then all that hold the text, in either case."""
        folded = query.casefold()
        found = [id for id, texts in enumerate(self._searched) if folded in texts]
        number = [int(query)] if re.fullmatch("[0-9]{1,9}", query) else []
        exact = (id for id in found if query in (self.pieces[id], self.text(id)))
        shortest = sorted(found, key=lambda id: len(self.pieces[id]))
        return [id for id in dict.fromkeys([*number, *exact, *shortest]) if id < len(self.pieces)]

    @functools.cached_property
    def _searched(self) -> list[str]:
        return [f"{piece}\0{self.text(id)}".casefold() for id, piece in enumerate(self.pieces)]


def vocabulary_of(metadata: Mapping[str, Any]) -> Vocabulary | None:
    tokens, tokenizer = metadata.get(_TOKENS), None
    if isinstance(tokens, list):
        types = metadata.get("tokenizer.ggml.token_type")
        numbered = zip(range(len(tokens)), types if isinstance(types, list) else (), strict=False)
        kinds = {id: _KINDS.get(n, "undefined") for id, n in numbered if type(n) is int and n != 1}
    elif tokenizer := _tokenizer(metadata):
        tokens = [tokenizer.id_to_token(id) or "" for id in range(tokenizer.get_vocab_size())]
        added = tokenizer.get_added_tokens_decoder().items()
        kinds = {id: _KINDS[3 if t.special else 4] for id, t in added if id < len(tokens)}
    else:
        return None
    return Vocabulary(list(map(str, tokens)), kinds, _is_byte_level(metadata, tokenizer))


def tokenize(weights: Trace, text: str) -> list[int]:
    """The ids of `text`, by the tokenizer.json beside a model's safetensors."""
    tokenizer = _tokenizer(weights.metadata)
    if tokenizer is None:
        raise Error(
            f"{printable(weights.about.title)} has no tokenizer.json to turn text into tokens. "
            "Give token ids, or load the model's folder."
        )
    return list(tokenizer.encode(text).ids)


def _is_byte_level(metadata: Mapping[str, Any], tokenizer: Any) -> bool:
    if tokenizer:
        return "ByteLevel" in repr(tokenizer.decoder)
    return metadata.get("tokenizer.ggml.model") == "gpt2"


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
