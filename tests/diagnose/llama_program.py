"""llama_program.py MODEL TOKENS [NODE FACTOR]: one decode, in which a node may be scaled."""

import ctypes
import sys
from pathlib import Path

import llama_cpp as llama
import numpy as np

path, count, *fault = sys.argv[1:]
base = ctypes.CDLL(str(next(Path(llama.__file__).parent.glob("lib/libggml-base.*"))))


def ask(function, result, tensor):
    return ctypes.CFUNCTYPE(result, ctypes.c_void_p)((function, base))(tensor)


@llama.ggml_backend_sched_eval_callback
def tamper(tensor, asking, _):
    chosen = ask("ggml_get_name", ctypes.c_char_p, tensor).decode() == fault[0]
    if chosen and not asking:
        data = ask("ggml_get_data", ctypes.POINTER(ctypes.c_float), tensor)
        values = np.ctypeslib.as_array(data, (ask("ggml_nelements", ctypes.c_int64, tensor),))
        values *= float(fault[1])
    return chosen or not asking


llama.llama_backend_init()
model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
params = llama.llama_context_default_params()
params.n_ctx, params.n_threads, params.n_threads_batch = 256, 1, 1
if fault:
    params.cb_eval = tamper
context = llama.llama_init_from_model(model, params)
tokens = (llama.llama_token * int(count))(*range(500, 500 + int(count)))
sys.exit(llama.llama_decode(context, llama.llama_batch_get_one(tokens, len(tokens))))
