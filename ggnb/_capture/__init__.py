"""Captures values from running programs and PyTorch modules."""
