"""A .ggtrace as its records, and with other payloads under good checksums."""

import io
import json
import struct
import zlib

import numpy as np

from ggnb._formats.ggtrace import records


def parsed(content):
    """Every record, by docs/ggtrace.md alone: its kind, tensor, offset, evaluation and payload."""
    assert content[:12] == b"\x89GGTRACE\1\0\0\0"
    assert struct.unpack_from("<I", content, 12) == (zlib.crc32(content[:12]),)
    offset, found = 16, []
    while offset < len(content):
        kind, tensor, own, length, evaluation, _, _, _, crc, header_crc = struct.unpack_from(
            "<4sI6Q2I", content, offset
        )
        payload = content[offset + 64 : offset + 64 + length]
        assert (own, crc) == (offset, zlib.crc32(payload))
        assert header_crc == zlib.crc32(content[offset : offset + 60])
        found.append((kind, tensor, offset, evaluation, payload))
        offset += 64 + (length + 15) // 16 * 16
    return found


def rewritten(content, change):
    """The file with `change(kind, payload)` applied, and all its offsets and checksums mended."""
    out, moved = records.Appender(file := io.BytesIO()), {0: 0}
    for kind, tensor, offset, evaluation, payload in parsed(content):
        if kind in (b"VALU", b"FVAL"):
            pieces = np.frombuffer(payload, records.PIECE, offset=8).copy()
            pieces["record"] = [moved[record] for record in pieces["record"].tolist()]
            payload = payload[:8] + pieces.tobytes()
        elif kind == b"CVAL":
            pieces = np.frombuffer(payload, records.PIECE, offset=8).copy()
            pieces["record"] = [moved[record] for record in pieces["record"].tolist()]
            payload = (
                records.VALU.pack(moved[records.VALU.unpack_from(payload)[0]]) + pieces.tobytes()
            )
        elif kind == b"EVAL":
            number, link, graph, flags = records.EVAL.unpack_from(payload)
            details = json.loads(payload[32:])
            if "metadata" in details:
                details["metadata"] = moved[details["metadata"]]
            payload = records.EVAL.pack(number, moved[link], moved[graph], flags)
            payload += json.dumps(details).encode()
        payload = change(kind, payload)
        moved[offset] = out.append(kind, payload, evaluation=moved[evaluation], tensor=tensor)
    return file.getvalue()
