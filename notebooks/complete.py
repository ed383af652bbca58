"""A small llama.cpp program for the course to record. It knows nothing of ggnb."""

import argparse

from llama_cpp import Llama

parser = argparse.ArgumentParser(description="Continue a prompt with its likeliest tokens.")
parser.add_argument("-m", "--model", required=True)
parser.add_argument("-p", "--prompt", required=True)
parser.add_argument("-n", "--tokens", type=int, default=1)
args = parser.parse_args()

model = Llama(args.model, n_ctx=256, n_threads=1, n_threads_batch=1, flash_attn=True, verbose=False)
ids = model.tokenize(args.prompt.encode())
for _, token in zip(range(args.tokens), model.generate(ids, temp=0), strict=False):
    ids.append(token)
print(model.detokenize(ids).decode(errors="replace"))
