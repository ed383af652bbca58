"""GGUF keys: what the reference says they should be, and what they do in a graph."""
