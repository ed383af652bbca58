"""What needs only the standard library, so that a program can be started before NumPy is loaded."""
