"""Graphs and tensors as pictures."""
