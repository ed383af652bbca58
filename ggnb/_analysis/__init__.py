"""Facts about a graph, each worked out in one place. Nothing here reads a file."""
