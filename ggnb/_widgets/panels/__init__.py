"""The panels beside the graph: `choice` is what is open, and `handlers` answers the browser."""
