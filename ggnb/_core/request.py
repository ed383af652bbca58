"""What a program asked of `llama_decode`, which its graphs need not show."""

from typing import NamedTuple


class Part(NamedTuple):
    """The tokens of a request that belong to one set of sequences."""

    number: int  # counted through the process
    after: int | None  # the part that its sequence had last, or was copied from; not if restored
    sequences: list[int]
    tokens: list[int]
    positions: list[int]


class Request(NamedTuple):
    step: int  # how many evaluations it has had before this one
    parts: list[Part]
