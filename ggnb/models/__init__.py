"""Whole models written in the DSL."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from ggnb._base.mistakes import no_attribute as _no_attribute
from ggnb.models._llama import llama

__all__ = ["llama"]
_OTHERS = " There is only llama. gg.record gives the graph of any model that a program runs."

if not _TYPE_CHECKING:  # which would let any name pass

    def __getattr__(name: str) -> None:
        raise _no_attribute(__name__, name, lambda _: _OTHERS)
