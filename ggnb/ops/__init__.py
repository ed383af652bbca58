"""The DSL: ggml's ops under their own names, with its operand order and its `ne` order."""
