"""Chat templates, judged against the tokenizer's own."""

import copy
import json
import re
import shlex
import socket
import time
import urllib.request

import pytest

import ggnb as gg
from ggnb._analysis.chats import Cause, Difference
from ggnb._capture.chat import judge_chat
from ggnb._capture.chat_options import chat_options
from ggnb._capture.prompt import prompt_of
from support import models, needs
from support.comparing import assert_healthy, only_finding
from support.small_runs import ZEPHYR, base_model, command, compared, recorded, tokenizer

needs.module("transformers")

ASKED = "What is the capital of France?"
DEFAULT = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def assert_right(report):
    assert_healthy(report)
    assert not [note for note in report.notes if "template" in note]


# In real llama.cpp


def test_another_models_template_file(tmp_path):
    wrong = tmp_path / "zephyr.jinja"
    wrong.write_text(ZEPHYR)
    run = recorded(tmp_path, "-p", ASKED, "-st", "--jinja", "--chat-template-file", str(wrong))
    ref = gg.from_transformers(base_model(), like=run, tokenizer=tokenizer())
    report = gg.compare(run, ref)
    texts = f"<|user|>\n{ASKED}</s>\n<|assistant|>\n", chatml(system=DEFAULT)
    finding = only_finding(report, "inp_tokens", *map(repr, texts), "without --chat-template-file")
    assert finding.kind == "chat-template"
    assert report.checked > 9 * len(report.unchecked)
    gg.save(ref, tmp_path / "ref.ggtrace")
    wrong.unlink()
    assert str(gg.compare(run, tmp_path / "ref.ggtrace").findings[0]) == str(finding)


def test_diagnose_tells_a_wrong_template_file_from_the_right_one(tmp_path):
    def diagnosed(template):
        path = tmp_path / "template.jinja"
        path.write_text(template)
        words = command("-p", ASKED, "-st", "--jinja", "--chat-template-file", path)
        return gg.diagnose(words, hf=models.small_llama_folder())

    assert only_finding(diagnosed(ZEPHYR), "inp_tokens").kind == "chat-template"
    assert_right(diagnosed(tokenizer().chat_template))


def test_the_built_in_template_gets_a_note(tmp_path):
    report = compared(recorded(tmp_path, "-p", ASKED, "-st"))
    assert_healthy(report)
    (note,) = [note for note in report.notes if "template" in note]
    assert "lacks the default system prompt" in note
    assert "--jinja" in note


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (["-st", "-sys", "Be brief."], {}),
        (["-st", "-sys", "Be brief.", "--jinja"], {}),
        (["-st"], {"program": "llama-cli"}),
        (["-st", "--jinja"], {"program": "llama-cli", "release": "b6191"}),
        (["-no-cnv", "--chat-template", "zephyr"], {}),
    ],
    ids=["system", "system-jinja", "cli", "b6191", "raw"],
)
def test_a_healthy_run_has_nothing_said_of_its_template(tmp_path, flags, options):
    assert_right(compared(recorded(tmp_path, "-p", ASKED, *flags, **options)))


def test_several_turns(tmp_path):
    typed = ["sh", "-c", 'printf "And of Spain?\\n" | "$@"', "sh"]
    terse = command("-p", ASKED, "--jinja", "-n", 40, "--logit-bias", "2+100")  # ends each turn
    run = gg.record([*typed, *terse], out=tmp_path / "run.ggtrace")
    ref = gg.from_transformers(base_model(), like=run, tokenizer=tokenizer())
    assert "And of Spain?" in tokenizer().decode(ref["input_ids"].numpy().reshape(-1))
    assert_healthy(gg.compare(run, ref))


def test_a_built_in_template_of_another_family(tmp_path):
    report = compared(recorded(tmp_path, "-p", ASKED, "-st", "--chat-template", "llama3"))
    finding = only_finding(report, "inp_tokens", "<|start_header_id|>", "without --chat-template:")
    assert finding.kind == "chat-template"


def edited(folder, pattern, replacement):
    data, count = re.subn(pattern, replacement, models.small_llama().read_bytes(), flags=re.DOTALL)
    assert count == 1
    (folder / "edited.gguf").write_bytes(data)
    return folder / "edited.gguf"


def test_the_ggufs_template_lacks_the_generation_prompt(tmp_path):
    model = edited(tmp_path, b"if add_generation_prompt", b"if false".ljust(24))
    report = compared(recorded(tmp_path, "-p", ASKED, "-st", "--jinja", model=model))
    words = "lacks the generation prompt", "tokenizer.chat_template differs"
    assert only_finding(report, "inp_tokens", *words).kind == "chat-template"


def test_a_special_token_that_the_gguf_calls_normal(tmp_path):
    # After the key come the array's header and token 0's type. Control is 3, and normal is 1.
    model = edited(tmp_path, b"(ggml.token_type.{20})\x03", b"\\1\x01")
    report = compared(recorded(tmp_path, "-p", ASKED, "-st", "--jinja", model=model))
    words = "1 '<|im_start|>' spelled out", "tokenizer.ggml.token_type"
    assert only_finding(report, "inp_tokens", *words).kind == "input"


def test_a_doubled_bos_is_not_the_templates_fault(tmp_path):
    key = "tokenizer.ggml.add_bos_token"
    run = recorded(tmp_path, "-p", ASKED, "-st", "--override-kv", f"{key}=bool:true")
    assert only_finding(compared(run), "inp_tokens", f"{key}=bool:false").kind == "input"


def test_a_lost_bos_is_not_taken_for_a_shift(tmp_path):
    key, own = "tokenizer.ggml.add_bos_token", copy.copy(tokenizer())
    own.chat_template = "{{ bos_token }}" + CHATML

    def judge(*flags):
        run = recorded(tmp_path, "-p", ASKED, "-st", "--chat-template", own.chat_template, *flags)
        return gg.compare(run, gg.from_transformers(base_model(), like=run, tokenizer=own))

    only_finding(judge(), "inp_tokens", "lacks the BOS token", f"{key}=bool:true")
    assert_healthy(judge("--override-kv", f"{key}=bool:true"))


def served(folder, *flags):
    """llama-server, asked for the next turn of a chat."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = command("--host", "127.0.0.1", "--port", port, "-np", 1, *flags, program="llama-server")
    run = gg.record(words, out=folder / "server.ggtrace", wait=False)
    turns = [("user", "Hi."), ("assistant", "Hello!"), ("user", ASKED)]
    body = {"messages": [{"role": role, "content": said} for role, said in turns], "max_tokens": 2}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        while "server is listening" not in run.stderr + run.stdout:
            assert run.running, run.stderr
            time.sleep(0.05)
        address = f"http://127.0.0.1:{port}/v1/chat/completions"
        direct.open(address, json.dumps(body).encode(), timeout=300).close()
    finally:
        run.stop()
    return run


def test_a_healthy_server(tmp_path):
    assert_right(compared(served(tmp_path)))


def test_a_server_with_another_models_template(tmp_path):
    report = compared(served(tmp_path, "--chat-template", ZEPHYR))
    assert only_finding(report, "inp_tokens", "<|user|>\\nHi.").kind == "chat-template"


def test_a_servers_built_in_template_of_another_family_is_not_passed(tmp_path):
    report = compared(served(tmp_path, "--no-jinja", "--chat-template", "llama3"))
    assert report.verdict == "incomplete"
    assert "--chat-template could not be checked" in report.notes[0]


# On token lists


def chatml(*turns, system=None):
    turns = zip(["user", "assistant"] * 9, turns or [ASKED], strict=False)
    opening = [("system", system)] if system else []
    text = "".join(f"<|im_start|>{role}\n{said}<|im_end|>\n" for role, said in [*opening, *turns])
    return f"{text}<|im_start|>assistant\n"


def ids_of(text, **options):
    return tokenizer()(text, **options)["input_ids"]


def judged(line, *batches, in_gguf=None, reference=None):
    """The batches are texts or ids. By default both templates are SmolLM2's."""
    own = copy.copy(tokenizer())
    own.chat_template = reference or own.chat_template
    line = line if isinstance(line, list) else shlex.split(line)
    metadata = {"ggnb.command": line, "tokenizer.chat_template": in_gguf or own.chat_template}
    batches = [ids_of(batch) if isinstance(batch, str) else batch for batch in batches]
    return judge_chat(own, batches, prompt_of(line), chat_options(metadata))


def verdicts(*arguments, **options):
    return [(chat.difference, chat.fault) for chat in judged(*arguments, **options).chats]


CLI, SERVER = f"llama-completion -p '{ASKED}'", "llama-server"
RIGHT, FINE = chatml(system=DEFAULT), [(Difference.NONE, False)]
UNCHECKED = [(Difference.UNCHECKED, False)]


def changed(old, new):
    assert old in tokenizer().chat_template
    return tokenizer().chat_template.replace(old, new)


def rendered(template, *turns):
    roles = zip(["user", "assistant"] * 9, turns or [ASKED], strict=False)
    messages = [{"role": role, "content": said} for role, said in roles]
    options = {"chat_template": template, "tokenize": False, "add_generation_prompt": True}
    return tokenizer().apply_chat_template(messages, **options)


@pytest.mark.parametrize(
    ("old", "new", "difference"),
    [
        ("if add_generation_prompt", "if false", Difference.GENERATION_PROMPT),
        ("<|im_start|>assistant", "<|im_start|>model", Difference.OTHER),
        ("message['role'] + '\n'", "message['role'] + ' '", Difference.WHITESPACE),
        ("<|im_start|>assistant\n", "<|im_start|>assistant", Difference.WHITESPACE),
        ("if loop.first", "if false", Difference.DEFAULT_SYSTEM),
        ("named SmolLM", "named Qwen", Difference.ADDED_SYSTEM),
        ("+ '<|im_end|>'", "", Difference.LEFT_OUT),
        ("{% for", "{{ bos_token }}{% for", Difference.BOS),
    ],
)
@pytest.mark.parametrize("line", [CLI, SERVER])
@pytest.mark.parametrize("cause", [Cause.FLAG, Cause.GGUF])
def test_a_wrong_template_is_blamed(old, new, difference, line, cause):
    template, line = changed(old, new), [*shlex.split(line), "--jinja"]
    ids = ids_of(rendered(template))
    if cause is Cause.FLAG:
        found = judged([*line, "--chat-template", template], ids, [198], [7])
    else:
        found = judged(line, ids, [198], [7], in_gguf=template)
    (chat,) = found.chats
    assert (chat.difference, chat.fault, chat.cause) == (difference, True, cause)
    assert (chat.text, chat.wanted) == (rendered(template), RIGHT)
    assert found.ids == [*ids, 198, 7]


def test_a_template_that_differs_only_in_its_source_is_not_blamed():
    same = "{# another spelling #}" + tokenizer().chat_template
    (chat,) = judged(CLI, chatml(), in_gguf=same).chats
    assert (chat.difference, chat.fault) == (Difference.DEFAULT_SYSTEM, False)
    (chat,) = judged(CLI, rendered(ZEPHYR), in_gguf=same).chats
    assert (chat.fault, chat.cause) == (True, Cause.BUILT_IN)
    (chat,) = judged(f"{CLI} --jinja", rendered(ZEPHYR), in_gguf=same).chats
    assert (chat.fault, chat.cause) == (True, Cause.UNKNOWN)


def test_built_in_templates_by_name():
    assert verdicts(f"{CLI} --chat-template chatml", chatml()) == [
        (Difference.DEFAULT_SYSTEM, False)
    ]
    # With Jinja on, llama.cpp takes the name itself for the template.
    for text in (rendered(ZEPHYR), "zephyr"):
        (chat,) = judged(f"{CLI} --chat-template zephyr", text).chats
        assert (chat.fault, chat.cause, chat.text) == (True, Cause.FLAG, text)


def test_system_prompts():
    line = f"{CLI} -sys 'Be brief.'"
    assert verdicts(line, chatml(system="Be brief.")) == FINE
    assert verdicts(f"{line} --jinja", chatml()) == [(Difference.LEFT_OUT, True)]
    assert verdicts(line, chatml()) == [(Difference.LEFT_OUT, True)]
    added = verdicts(CLI, chatml(system="You are Qwen."), reference=CHATML)
    assert added == [(Difference.ADDED_SYSTEM, True)]


def test_a_plain_completion_is_no_chat():
    singly = [[id] for id in ids_of(f"{ASKED} It is Paris.")]
    for line in (CLI, f"{CLI} -no-cnv --chat-template zephyr", f"python run.py -p '{ASKED}'"):
        assert verdicts(line, ASKED, [7]) == verdicts(line, *singly) == []
    assert verdicts(["llama-completion", "-p", chatml()], chatml(), in_gguf=CHATML) == []
    bare = "{{ messages[0].content }}"
    assert verdicts(f"{CLI} -no-cnv", ASKED, in_gguf=bare) == []
    assert verdicts(f"{CLI} --jinja", ASKED, in_gguf=bare) == [(Difference.LEFT_OUT, True)]


@pytest.mark.parametrize("line", [CLI, SERVER])
def test_special_tokens_as_plain_text(line):
    (chat,) = judged(line, ids_of(RIGHT, split_special_tokens=True)).chats
    assert (chat.difference, chat.fault) == (Difference.SPELLED_OUT, True)
    assert chat.token == (1, "<|im_start|>")


@pytest.mark.parametrize("line", [CLI, SERVER])
def test_wrong_tokens_in_a_right_template_are_put_right(line):
    ids = ids_of(RIGHT)
    before, after = RIGHT.split("capital")
    pieces = [*ids_of(before), *ids_of("cap"), *ids_of("ital"), *ids_of(after)]
    for wrong in ([1, *ids], pieces):
        found = judged(line, wrong, [7])
        assert (found.ids, found.length) == ([*ids, 7], len(ids))
        assert not found.chats[0].fault


def test_batches_do_not_matter():
    ids = ids_of(RIGHT)
    for size in (1, 4, len(ids) - 1):
        batches = [ids[start : start + size] for start in range(0, len(ids), size)]
        assert verdicts(f"{CLI} -ub {size}", *batches, [7], [8]) == FINE
    assert verdicts(f"{CLI} -ub 4", ids[:4], ids[4:8]) == FINE
    assert verdicts(f"{CLI} -ub 4", ids_of(chatml())[:4]) == UNCHECKED


def test_messages_are_recovered_or_else_unchecked():
    assert verdicts(SERVER, chatml("Hi.", "Hello!", ASKED, system="Be brief."), [7]) == FINE
    assert verdicts(SERVER, chatml("Hi.", "Hello!", ASKED)) == [(Difference.DEFAULT_SYSTEM, False)]
    for text in (ASKED, rendered(ZEPHYR), RIGHT.replace("user", "human")):
        assert verdicts(SERVER, text) == UNCHECKED
    # llama.cpp's interactive mode repeats the newline after a system prompt.
    system, user = chatml(system="Be brief.").split("<|im_start|>user")
    found = verdicts("llama-cli -sys 'Be brief.'", system, f"\n<|im_start|>user{user}")
    assert found == [(Difference.WHITESPACE, False)]


def test_later_turns():
    later = f"\n<|im_start|>user\n{ASKED}<|im_end|>\n<|im_start|>assistant\n"
    assert verdicts(CLI, RIGHT, [models.PARIS], [2], later, [7]) == FINE * 2
    assert verdicts(CLI, RIGHT, [models.PARIS], later) == FINE + UNCHECKED
    unclosed = changed("'<|im_end|>'", "('<|im_end|>' if message.role != 'assistant' else '')")
    found = verdicts(f"{CLI} --jinja", RIGHT, [models.PARIS], later, in_gguf=unclosed)
    assert found == [*FINE, (Difference.LEFT_OUT, True)]


@pytest.mark.parametrize("line", [CLI, SERVER])
def test_the_date_may_be_another(line):
    dated = changed("Hugging Face", "Hugging Face. Today is ' + strftime_now('%A, %d %b %Y') + '")
    text = chatml(system=f"{DEFAULT}. Today is Monday, 01 Feb 1999")
    assert verdicts(f"{line} --jinja", text, reference=dated) == FINE
    assert verdicts(f"{CLI} --jinja", text.replace("Today", "It"), reference=dated)[0][1]


def test_thinking_may_be_off():
    template = CHATML + "{% if enable_thinking is false %}<think></think>{% endif %}"
    for text in (chatml(), f"{chatml()}<think></think>"):
        assert verdicts(f"{CLI} --jinja", text, reference=template) == FINE
