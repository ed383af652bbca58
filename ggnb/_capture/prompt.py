"""The tokens that a run should have had, from its prompt and the reference's tokenizer."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from ggnb._analysis.tokens import Passage, common_prefix

# The programs whose -p is the text that they evaluate. In llama-bench, say, it is a count.
_PROMPTED = {
    f"llama-{name}" for name in ("cli", "completion", "debug", "embedding", "eval-callback")
}
_ESCAPES = {b"n": b"\n", b"r": b"\r", b"t": b"\t", b"'": b"'", b'"': b'"', b"\\": b"\\"}


class Prompt(NamedTuple):
    text: str
    system: str | None = None
    certain: bool = True  # if not, it counts only when the run's tokens spell it
    separator: str | None = None  # between texts that are each evaluated by themselves


def words_of(command: Any) -> list[str]:
    return [str(word) for word in command] if isinstance(command, list | tuple) else []


def prompt_of(command: Any, given: str | None = None) -> Prompt | None:
    """What a llama.cpp command line asks to evaluate. A `given` text stands in for its prompt."""
    words = words_of(command)
    texts: dict[str, str] = {}
    certain = any(PurePath(word).name in _PROMPTED for word in words)
    separator = "\n" if any(PurePath(word).name == "llama-embedding" for word in words) else None
    for flag, word in itertools.pairwise(words):
        if flag == "--embd-separator":
            separator = word
        elif flag in ("-p", "--prompt"):
            texts["user"] = word
        elif flag in ("-sys", "--system-prompt"):
            texts["system"] = word
        elif flag in ("-f", "--file") and certain:
            texts["user"] = read_text(Path(word)).removesuffix("\n")
            certain = False  # the file may have changed since
    if "--no-escape" not in words:
        texts = {role: _unescaped(text) for role, text in texts.items()}
    if given is not None:
        return Prompt(given, texts.get("system"), separator=separator)
    if not texts.get("user"):
        return None
    return Prompt(texts["user"], texts.get("system"), certain, separator)


def one_of(tokenizer: Any, prompt: Prompt, runs: Sequence[Passage]) -> Prompt:
    """Of several texts, the first that no sequence spells rightly, or else the very first."""
    texts = (
        [text for text in prompt.text.split(prompt.separator) if text] if prompt.separator else []
    )
    prompts = [prompt._replace(text=text) for text in texts[: len(runs)]] or [prompt]
    given = [run.ids for run in runs]
    wrong = (p for p in prompts if not any(way in given for way in readings(tokenizer, p)))
    return next(wrong, prompts[0])


def readings(tokenizer: Any, prompt: Prompt) -> list[list[int]]:
    """The ways to tokenise a prompt rightly: plain first, and last as a chat if there is one."""
    found = [tokenizer(prompt.text, split_special_tokens=s)["input_ids"] for s in (False, True)]
    if tokenizer.chat_template:
        roles = {"system": prompt.system, "user": prompt.text}
        chat = [{"role": role, "content": text} for role, text in roles.items() if text]
        try:
            text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        except Exception:  # a template is a program, and may refuse a role or a plain string
            return found
        found.append(tokenizer(text, add_special_tokens=False)["input_ids"])
    return found


def retokenised(tokenizer: Any, prompt: Prompt, run: Passage) -> tuple[list[int], int] | None:
    """The run's tokens with the prompt tokenised again, and how many of them are the prompt."""
    ways = readings(tokenizer, prompt)
    for way in ways:
        if way and run.ids[: len(way)] == way:
            end = run.batch_end(len(way))
            extra = run.ids[len(way) : end]
            # With all of the prompt restored, there are no logits yet to draw a token from.
            again = run.restored == len(way) and extra == way[-1:]
            if again or set(extra) <= set(tokenizer.all_special_ids):
                return way + run.ids[end:], len(way)
            return run.ids, end
    given, generated = run.ids[: run.prompt_length], run.ids[run.prompt_length :]
    body = given[leading(given, tokenizer.bos_token_id) :]
    text = tokenizer.decode([id for id in body if 0 <= id < len(tokenizer)])
    before, found, _ = text.partition(prompt.text.strip())
    if found and without_special(tokenizer, before).strip():
        # Something wraps the prompt that is not known to be a chat, so only the words are judged.
        words = tokenizer(prompt.text.strip(), add_special_tokens=False)["input_ids"][1:-1]
        if not any(body[i : i + len(words)] == words for i in range(len(body))):
            body = tokenizer(text, add_special_tokens=False)["input_ids"]
        ids = [tokenizer.bos_token_id] * leading(ways[-1], tokenizer.bos_token_id) + body
    elif found or prompt.certain:
        ids = min(ways, key=lambda way: len(set(way) ^ set(given)))
        if common_prefix(ids, run.ids) == len(run.ids):
            generated = []  # the run stopped within the prompt
    else:
        return None
    return ids + generated, len(ids)


def leading(ids: Sequence[int], token: int | None) -> int:
    return next((place for place, id in enumerate(ids) if id != token), len(ids))


def without_special(tokenizer: Any, text: str) -> str:
    for token in filter(None, (tokenizer.bos_token, tokenizer.eos_token)):
        text = text.replace(token, "")
    return text


def read_text(path: Path) -> str:
    """With its own line ends, as llama.cpp tokenises it."""
    try:
        return path.read_bytes().decode() if path.is_file() else ""
    except (OSError, UnicodeError):
        return ""


def _unescaped(text: str) -> str:
    def replace(match: re.Match[bytes]) -> bytes:
        return bytes.fromhex(match[1].decode()) if match[1] else _ESCAPES.get(match[2], match[0])

    raw = text.encode(errors="surrogateescape")
    return re.sub(rb"(?s)\\(?:x([0-9a-fA-F]{2})|(.))", replace, raw).decode(errors="replace")
