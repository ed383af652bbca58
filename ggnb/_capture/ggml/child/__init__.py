"""What runs in the child process, and calls a build of ggml for the process that started it.

To start quickly, the child imports this package by itself: nothing else of ggnb's, and little else.
"""
