"""The small llama in llama.cpp's programs, and against transformers."""

import functools

import ggnb as gg
from support import models, needs

# Another model's chat template.
ZEPHYR = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)


def command(*flags, model=None, program="llama-completion", release="b9222"):
    words = [needs.llama_program(program, release), "-m", str(model or models.small_llama())]
    words += ["-n", "2", "-c", "256", "-t", "1", "--temp", "0", "--no-warmup"]
    return [*words, *(("-fit", "off") if release == "b9222" else ()), *map(str, flags)]


def recorded(folder, *flags, **options):
    out = folder / f"{len(list(folder.iterdir()))}.ggtrace"
    run = gg.record(command(*flags, **options), out=out)
    assert run.returncode == 0, run.stderr
    return run


@functools.cache
def tokenizer():
    return needs.module("transformers").AutoTokenizer.from_pretrained(models.small_llama_folder())


@functools.cache
def base_model():
    loader = needs.module("transformers").AutoModelForCausalLM
    return loader.from_pretrained(models.small_llama_folder())


def compared(run, model=None):
    reference = gg.from_transformers(model or base_model(), like=run, tokenizer=tokenizer())
    return gg.compare(run, reference)
