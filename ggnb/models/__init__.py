"""Whole models written in the DSL."""

from ggnb.models._llama import llama

__all__ = ["llama"]
