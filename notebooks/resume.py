"""A llama.cpp program that keeps its cache in a file. It knows nothing of ggnb."""

import argparse
import ctypes
from pathlib import Path

import llama_cpp
from llama_cpp import Llama

parser = argparse.ArgumentParser(description="Save a prompt's cache, or go on from a saved one.")
parser.add_argument("-m", "--model", required=True)
parser.add_argument("-p", "--prompt", required=True)
parser.add_argument("--state", type=Path, required=True)
args = parser.parse_args()

model = Llama(args.model, n_ctx=256, n_threads=1, n_threads_batch=1, flash_attn=True, verbose=False)
ids = model.tokenize(args.prompt.encode())
if args.state.exists():
    saved = args.state.read_bytes()
    state = (ctypes.c_uint8 * len(saved)).from_buffer_copy(saved)
    llama_cpp.llama_state_seq_set_data(model.ctx, state, len(state), 0)
    model.n_tokens = (
        llama_cpp.llama_memory_seq_pos_max(llama_cpp.llama_get_memory(model.ctx), 0) + 1
    )
    model.eval(ids[model.n_tokens :])
    print(model.detokenize([*ids, model.sample(temp=0)]).decode(errors="replace"))
else:
    model.eval(ids)
    state = (ctypes.c_uint8 * llama_cpp.llama_state_seq_get_size(model.ctx, 0))()
    llama_cpp.llama_state_seq_get_data(model.ctx, state, len(state), 0)
    args.state.write_bytes(state)
