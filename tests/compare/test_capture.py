"""`gg.from_torch` and `gg.from_transformers`."""

import copy
import functools
import json
import subprocess
import sys

import numpy as np
import pytest

import ggnb as gg
from ggnb._analysis.tokens import Passage, Step
from ggnb._capture.prompt import Prompt, prompt_of, retokenised
from ggnb._core import TYPES
from support import conversion, models, needs, recordings, zoo
from support.comparing import assert_healthy, only_finding
from support.zoo.editing import tensor
from support.zoo.runs import edited

torch = needs.module("torch")
nn = torch.nn


def test_the_module_and_its_inputs_stay_as_they_are():
    module = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4), nn.Dropout(), nn.BatchNorm1d(4))
    module, x = module.bfloat16().train(), torch.linspace(-1, 1, 12).view(3, 4).bfloat16()
    before, state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    ref = gg.from_torch(module, x)
    assert module.training
    assert not any(part._forward_hooks for part in module.modules())
    assert all(torch.equal(before[name], value) for name, value in module.state_dict().items())
    assert torch.equal(state, torch.get_rng_state())
    assert x.min() == ref["input"].numpy().min() == -1
    assert (ref["0"].numpy().min(), ref["1"].type) == (0, "f32")
    assert np.array_equal(ref[-1].numpy(), module.float().eval()(x.float()).detach().numpy())
    assert [source.name for source in ref["1"].src] == ["0", "1.weight", "1.bias"]


def test_repeated_calls_nested_results_and_five_axes():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 2)

        def forward(self, x, *, scale):
            return {"y": self.layer(self.layer(x) * scale), "rest": (None, [x > 0])}

    with torch.inference_mode():
        ref = gg.from_torch(Twice(), np.ones((2, 3, 1, 1, 2)), scale=2)
    names = [value.name for value in ref if value.op != "NONE"]
    assert names == ["layer", "layer:input", "layer#2", "output:rest:1"]
    assert ref["layer"].shape == (6, 1, 1, 2)
    json.dumps(dict(ref.metadata))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: gg.from_torch(len), "takes a torch.nn.Module"),
        (lambda: gg.from_torch(nn.Linear(2, 2), np.ones(3)), "Linear failed on these inputs"),
        (lambda: gg.from_transformers("x"), "like=a_trace or prompt="),
        (lambda: gg.from_transformers(nn.ReLU(), prompt=[1]), "use gg.from_torch"),
        (lambda: gg.from_transformers("x", like=3), "not int"),
        (lambda: gg.from_transformers(conversion.random_model("Llama"), prompt="a"), "tokenizer="),
        (lambda: gg.from_transformers(conversion.random_model("Llama"), prompt=[999]), "id 999"),
    ],
)
def test_misuse_is_explained(call, words):
    with pytest.raises(gg.Error, match=words):
        call()


def test_a_model_s_own_code_is_not_run_unasked(tmp_path):
    code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": code}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(gg.Error, match="trust_remote_code"):
        gg.from_transformers(tmp_path, prompt=[1])
    assert not (tmp_path / "ran").exists()


def test_a_model_cast_to_bf16_is_still_a_reference(tmp_path):
    model = zoo.model("llama").bfloat16()
    path = edited("llama", tmp_path, tensor("weight", lambda w: w.astype(TYPES["bf16"].dtype)))
    run = conversion.recorded(path, tmp_path / "run.ggtrace")
    ref = gg.from_transformers(model, like=run)
    assert (model.dtype, model.config.use_cache) == (torch.bfloat16, True)
    assert ref["input_ids"].numpy().tolist() == conversion.IDS
    assert_healthy(gg.compare(run, ref))

    gg.save(ref, tmp_path / "ref.ggtrace")
    script = """if True:
        import sys
        sys.modules["torch"] = sys.modules["transformers"] = None
        import ggnb as gg
        print(gg.compare(*sys.argv[1:]).to_dict())
        try:
            gg.from_torch(None)
        except gg.Error as error:
            print(error)
    """
    command = [sys.executable, "-c", script, run.path, tmp_path / "ref.ggtrace"]
    same, message = subprocess.check_output(command, text=True).splitlines()
    assert same == str(gg.compare(run, ref).to_dict())
    assert "gg.from_torch needs torch" in message


def test_the_recorded_prompt_is_tokenised_again():
    flags = ("--override-kv", "tokenizer.ggml.add_bos_token=bool:true")
    run = recordings.smollm2("Q8_0", flags=flags)
    ref = gg.from_transformers(models.hub_folder(), like=run)
    assert ref["input_ids"].numpy().tolist() == models.PROMPT_IDS
    only_finding(gg.compare(run, ref), "inp_tokens", "extra BOS token", "'<|im_start|>'")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["llama-cli", "-p", r"a\n\x41\q"], Prompt("a\nA\\q")),
        (["/bin/llama-cli", "--no-escape", "--prompt", r"a\n"], Prompt(r"a\n")),
        (["llama-completion", "-sys", "s", "-p", "a", "-p", "b"], Prompt("b", "s")),
        (["llama-bench", "-p", "512"], Prompt("512", certain=False)),
        (["llama-cli", "-f", "no such file"], None),
        (["llama-cli", "-p"], None),
        (None, None),
    ],
)
def test_the_prompt_on_a_command_line(words, expected):
    assert prompt_of(words) == expected


def test_a_prompts_file_keeps_its_line_ends(tmp_path):
    (tmp_path / "prompt.txt").write_bytes(b"a\r\nb\r\n")
    assert prompt_of(["llama-cli", "-f", tmp_path / "prompt.txt"]).text == "a\r\nb\r"


@functools.cache
def tokenizer():
    return needs.module("transformers").AutoTokenizer.from_pretrained(models.hub_folder())


def again(prompt, *batches):
    run = Passage()
    for ids in batches:
        run.steps.append(Step(None, len(run.ids), ids))
        run.ids += ids
    return retokenised(tokenizer(), prompt, run)


def test_templates_and_generated_tokens_raise_no_alarm():
    prompt, ids = Prompt(models.PROMPT), models.PROMPT_IDS
    assert again(prompt, ids[:4], ids[4:], [7], [8]) == ([*ids, 7, 8], 5)
    chat = [{"role": "user", "content": models.PROMPT}]
    texts = [
        tokenizer().apply_chat_template(chat, tokenize=False, add_generation_prompt=True),
        f"<|im_start|>user\n{models.PROMPT}<|im_end|>\n<|im_start|>assistant\n",
    ]
    for wrapped in (tokenizer()(text)["input_ids"] for text in texts):
        assert again(prompt, wrapped, [7]) == ([*wrapped, 7], len(wrapped))
        assert again(prompt, [1, *wrapped], [7]) == ([*wrapped, 7], len(wrapped))
    assert again(Prompt("512", certain=False), [9, 8, 7]) is None


def test_wrong_tokens_are_not_taken_over():
    prompt, ids = Prompt(models.PROMPT), models.PROMPT_IDS
    letters = [tokenizer()(letter)["input_ids"][0] for letter in models.PROMPT]
    for wrong in ([1, *ids], [*ids, 2], ids[1:], [id + 1 for id in ids], letters):
        assert again(prompt, wrong, [7]) == ([*ids, 7], 5)
