"""A llama.cpp program for a model without a vocabulary. It knows nothing of ggnb."""

import argparse

import llama_cpp as llama

parser = argparse.ArgumentParser(description="Evaluate a list of token ids.")
parser.add_argument("-m", "--model", required=True)
parser.add_argument("ids", type=int, nargs="+")
args = parser.parse_args()

llama.llama_backend_init()
model = llama.llama_model_load_from_file(args.model.encode(), llama.llama_model_default_params())
params = llama.llama_context_default_params()
params.n_ctx, params.n_threads, params.n_threads_batch = 256, 1, 1
context = llama.llama_init_from_model(model, params)
tokens = (llama.llama_token * len(args.ids))(*args.ids)
raise SystemExit(llama.llama_decode(context, llama.llama_batch_get_one(tokens, len(tokens))))
