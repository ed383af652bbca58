"""An evaluation's `request`, to and from JSON."""

from collections.abc import Mapping
from typing import Any

from ggnb._core.request import Part, Request
from ggnb._formats.ggtrace.plain import expect, natural


def read_request(saved: Mapping[str, Any] | None) -> Request | None:
    return Request(natural(saved["step"]), list(map(_part, saved["parts"]))) if saved else None


def saved_request(request: Request) -> dict[str, Any]:
    return {"step": request.step, "parts": [part._asdict() for part in request.parts]}


def _part(saved: Mapping[str, Any]) -> Part:
    sequences, tokens, positions = (
        [expect(number, int) for number in saved[key]]
        for key in ("sequences", "tokens", "positions")
    )
    if not sequences or len(tokens) != len(positions):
        raise ValueError("a request's tokens lack their sequence or their positions")
    after = None if saved.get("after") is None else natural(saved["after"])
    return Part(natural(saved["number"]), after, sequences, tokens, positions)
