"""The .ggtrace file, which docs/ggtrace.md describes."""
