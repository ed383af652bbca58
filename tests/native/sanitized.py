"""`python -m`, with the sanitizers' build as ggnb._native: sanitized.py FOLDER MODULE ARGUMENT…"""

import importlib
import os
import resource
import runpy
import sys

_, folder, *sys.argv = sys.argv
sys.path[:1] = [folder, os.getcwd()]
sys.modules["ggnb._native"] = importlib.import_module("_native")
del os.environ["LD_PRELOAD"]
resource.setrlimit = lambda *_: None  # AddressSanitizer's shadow memory is past any cap
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
