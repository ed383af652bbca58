"""What a llama.cpp command line and its GGUF say of chat templates."""

import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from ggnb._capture.prompt import read_text, words_of
from ggnb._core.provenance import Provenance

_CONVERSING = {"llama-cli", "llama-completion"}  # they wrap their -p in a template
_TEMPLATED = _CONVERSING | {"llama-server"}
# With these, -p and -sys are not the whole first turn.
_OWN_TURNS = {
    "--in-prefix",
    "--in-suffix",
    "-if",
    "--interactive-first",
    "-sysf",
    "--system-prompt-file",
}
_BATCH_FLAGS = ("-b", "--batch-size", "-ub", "--ubatch-size")
_BATCHES = (512, 2048)  # llama.cpp's defaults


@dataclass
class ChatOptions:
    llama: bool = False  # the program takes its template from the flags or the GGUF
    conversation: bool = False  # its -p and -sys are messages, unless they turn out to be plain
    plain: bool = False  # asked for; the newer llama-cli chats even so
    jinja: bool = False  # asked for; some programs use it by default
    flag: str | None = None
    template: str | None = None  # the flag's: Jinja, or a built-in template's name
    gguf_template: str | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    batches: tuple[int, ...] = _BATCHES

    def fills_batch(self, count: int) -> bool:
        """Whether a prompt may go on after an evaluation of this many tokens."""
        rests = (batch % micro for batch in self.batches for micro in self.batches)
        return not self.llama or count in self.batches or count in rests


def chat_options(metadata: Mapping[str, Any]) -> ChatOptions:
    words = words_of(Provenance.of(metadata).command)
    programs = {PurePath(word).name for word in words}
    options = ChatOptions(llama=bool(programs & _TEMPLATED))
    if isinstance(template := metadata.get("tokenizer.chat_template"), str):
        options.gguf_template = template
    if not options.llama:
        return options
    options.jinja = "--jinja" in words
    options.plain = not {"-no-cnv", "--no-conversation"}.isdisjoint(words)
    options.conversation = bool(programs & _CONVERSING) and _OWN_TURNS.isdisjoint(words)
    for flag, word in itertools.pairwise(words):
        if flag == "--chat-template":
            options.flag, options.template = flag, word
        elif flag == "--chat-template-file":
            options.flag, options.template = flag, read_text(Path(word)) or None
        elif flag == "--chat-template-kwargs":
            options.variables = _variables(word)
        elif flag in _BATCH_FLAGS and word.isdecimal() and int(word):
            options.batches += (int(word),)
    return options


def _variables(text: str) -> Mapping[str, Any]:
    try:
        variables = json.loads(text)
    except ValueError:
        return {}
    return variables if isinstance(variables, dict) else {}
