"""The table of op tests. A case takes a `Draw` and returns a node.

A case for a constructor that makes several nodes also returns the call by which ggml does it.
"""

from support.op_table import copies, elements, layers, products
from support.op_table.case import CASES, examples

__all__ = ["CASES", "copies", "elements", "examples", "layers", "products"]
