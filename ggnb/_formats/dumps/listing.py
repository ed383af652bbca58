"""A GGUF as llama.cpp's loader and llama-quantize list it, and gguf-dump in text or Markdown."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal

from ggnb._analysis.weights import named_like_weight
from ggnb._core import Trace
from ggnb._formats.dumps import listing_values as values
from ggnb._formats.dumps.lines import MAX_WORDS, Lines, Statement, plain, statements
from ggnb._formats.dumps.listed import ARCHITECTURE, Model, traces_of

_MAX_MODELS = 2**8
_ROUNDED = 5.01e-7  # the loader prints six decimals
_HINTS = ("|", "kv", "tensor", "Dumping", "key-value", "print_", "],")
# What llama.cpp's summary calls the keys that it prints as they are.
_SUMMARY = {
    "arch": ARCHITECTURE,
    "n_ctx_train": "context_length",
    "n_embd": "embedding_length",
    "n_layer": "block_count",
    "n_head": "attention.head_count",
    "n_head_kv": "attention.head_count_kv",
    "n_ff": "feed_forward_length",
    "n_expert": "expert_count",
    "n_expert_used": "expert_used_count",
    "f_norm_eps": "attention.layer_norm_epsilon",
    "f_norm_rms_eps": "attention.layer_norm_rms_epsilon",
    "freq_base_train": "rope.freq_base",
}
_N = r"\d{1,19}"
_NE = rf"\[\s*+(?P<ne>{_N}(?:,\s*+{_N}){{0,3}})\s*+\]"
_DUMP_TYPE = r"(?P<array>\[*+)(?P<type>U?INT\d\d?|FLOAT\d\d|BOOL|STRING|ARRAY|N/A)\]*+"
_BAR = r"\s*+\|\s*+"
_FORMS = {
    "loaded": rf"loaded\s++meta\s++data\s++with\s++(?P<keys>{_N})\s++key-value\s++pairs"
    rf"\s++and\s++(?P<tensors>{_N})\s",
    "dumping": rf"(?:Dumping|There\s++are)\s++(?P<keys>{_N})\s++key[-/]value\s++pair",
    "dumping_tensors": rf"Dumping\s++(?P<tensors>{_N})\s++tensor",
    "loader_key": rf"-\s++kv\s++{_N}:\s*+(?P<key>\S++)\s++"
    rf"(?:arr(?:\[(?P<item>\w++),(?P<count>{_N})\])?|(?P<type>[uif]\d\d?|bool|str))"
    r"(?:\s*+=\s*+(?P<value>.*)|\s*+$)",
    "dump_key": rf"(?<!\d){_N}:\s*+{_DUMP_TYPE}{_BAR}(?P<count>{_N}){_BAR}(?P<key>\S++)"
    r"(?:\s++=\s*+(?P<value>.*)|\s*+$)",
    "markdown_key": rf"\|\s*+{_N}{_BAR}{_DUMP_TYPE}{_BAR}(?P<count>{_N}){_BAR}(?P<key>[^\s|]++)"
    rf"{_BAR}(?:(?P<value>.*)\|$)?",
    "loader_tensor": rf"-\s++tensor\s++(?:{_N},?\s*+)?(?:split\s++{_N})?:"
    rf"\s*+(?P<name>\S++)\s++(?P<type>\w++)\s*+{_NE}",
    "quantize_tensor": rf"\[\s*+{_N}/\s*+{_N}\]\s*+(?P<name>\S++)\s++-\s++{_NE},"
    r"\s*+type\s*+=\s*+(?P<type>\w++),",
    "dump_tensor": rf"(?<!\d){_N}:\s*+{_N}{_BAR}(?P<ne>{_N}(?:,\s*+{_N}){{3}})"
    rf"{_BAR}(?P<type>\w++){_BAR}(?P<name>\S.*)",
    "markdown_tensor": rf"\|\s*+{_N}{_BAR}(?P<name>[^\s|]++){_BAR}[^|]*+\|[^|]*+\|\s*+"
    rf"(?P<ne>{_N}(?:\s++x\s++{_N}){{3}}){_BAR}(?P<type>\w++)\s*+\|",
    "summary": rf"(?:print_info|llm_load_print_meta):\s++(?P<name>{'|'.join(_SUMMARY)})"
    r"\s*+=\s*+(?P<value>\S++)$",
    "override": r"Using\smetadata\soverride\s\(\s*+(?P<type>\w++)\)"
    r"\s'(?P<key>[^']++)'\s=\s(?:I\s)?(?P<value>.+)",
}
_PATTERNS = {kind: re.compile(form) for kind, form in _FORMS.items()}
# How the lines of keys and tensors start, for those that are broken further on.
_START = re.compile(
    rf"-\s++(?:kv|tensor)\s++(?:split\s++)?{_N}[:,]|(?<!\S){_N}:\s*+(?:{_N}|\[*+[A-Z]\w++\]*+)\s*+\|"
)

_Handler = Callable[[re.Match[str], Statement], None]


def starts(line: str) -> bool:
    if "llama_model_loader" in line and _START.search(line[:MAX_WORDS]):
        return True
    return any(hint in line for hint in _HINTS) and _form(plain(line)) is not None


def read(lines: Lines) -> Sequence[Trace]:
    reader = _Reader(lines)
    for statement in statements(lines, _opens, _goes_on):
        if form := _form(statement.text):
            reader.handler(form[0])(form[1], statement)
        else:
            lines.note("this line of the listing is cut off or damaged", statement.line)
    return traces_of(reader.models, lines)


def _form(text: str) -> tuple[str, re.Match[str]] | None:
    text = text[:MAX_WORDS]
    found = ((kind, match) for kind, p in _PATTERNS.items() if (match := p.search(text)))
    return min(found, key=lambda form: form[1].start(), default=None)  # a value may hold anything


def _opens(text: str) -> object:
    return _START.search(text[:MAX_WORDS]) or _form(text)


def _goes_on(text: str, following: str) -> bool:
    """The rest of a wrapped text cannot be told from the next message, unless it is one word."""
    if (form := _form(text)) is None:
        return True
    kind, fields = form[0], form[1].groupdict()
    is_word = re.fullmatch(r"[\w.-]*\w", following) is not None
    if kind == "dump_tensor":
        return is_word and not named_like_weight(text)
    if kind not in ("loader_key", "dump_key"):
        return False
    if fields["value"] is None:  # as in older releases, or the line is broken before it
        return re.match(r"[\w.\[\],-]*+\s*+=", following) is not None and ":" not in following
    return is_word and (not fields["value"] or fields["key"] == ARCHITECTURE)


class _Reader:
    def __init__(self, lines: Lines) -> None:
        self._lines = lines
        self.models = [Model()]

    def handler(self, kind: str) -> _Handler:
        by_kind: dict[str, _Handler] = {
            "loaded": self._heading,
            "dumping": self._heading,
            "dumping_tensors": self._tensor_count,
            "loader_key": self._loader_key,
            "dump_key": self._dump_key,
            "markdown_key": self._dump_key,
            "summary": self._summary,
            "override": self._override,
        }
        return by_kind.get(kind, self._tensor)

    def _model(self, *, is_next: bool = False) -> Model:
        if is_next:
            if len(self.models) == _MAX_MODELS:
                raise self._lines.error(f"past the limit of {_MAX_MODELS} listings")
            self.models.append(Model())
        return self.models[-1]

    def _heading(self, found: re.Match[str], _: Statement) -> None:
        model, tensors = self._model(is_next=True), found.groupdict().get("tensors")
        # gguf-dump counts the version and the two counts as keys.
        model.key_count = int(found["keys"]) - (0 if tensors else 3)
        model.tensor_count = int(tensors) if tensors else None

    def _tensor_count(self, found: re.Match[str], _: Statement) -> None:
        self._model().tensor_count = int(found["tensors"])

    def _put(self, key: str, value: object, statement: Statement) -> Model:
        self._lines.found_tensor()
        model = self._model(is_next=key in self.models[-1].keys)
        if not statement.ended and not statement.text.endswith("|"):
            model.last = key
        if value is not None or model.last != key:  # or else the key itself may be cut
            model.put(key, value)
        return model

    def _loader_key(self, found: re.Match[str], statement: Statement) -> None:
        type, text = found["type"] or found["item"] or "", found["value"]
        count = int(found["count"]) if found["count"] else None
        value = None if text is None or not type else values.of_loader(type, count, text)
        model = self._put(found["key"], value, statement)
        if type.startswith("f"):
            model.margins[found["key"]] = _ROUNDED
            model.last = model.last if value is None else None  # it has all six decimals

    def _dump_key(self, found: re.Match[str], statement: Statement) -> None:
        count, text = int(found["count"]) if found["array"] else None, found["value"]
        is_plain = text is not None and len(found["array"]) < 2
        value = values.of_dump(found["type"], count, text.strip()) if is_plain else None
        self._put(found["key"], value, statement)

    def _tensor(self, found: re.Match[str], statement: Statement) -> None:
        self._lines.found_tensor()
        name, model = found["name"], self._model()
        model.add_tensor(
            name, found["type"], found["ne"].replace("x", " "), self._lines, statement.line
        )
        if not statement.ended and statement.text.endswith(name):
            model.last = name

    def _summary(self, found: re.Match[str], statement: Statement) -> None:
        key, text = _SUMMARY[found["name"]], found["value"]
        if not statement.ended:
            return
        model = self._model(is_next=key in self.models[-1].summary)
        if key == ARCHITECTURE:
            model.summary[key] = text, 0
        elif value := values.scalar("f32" if found["name"].startswith("f") else "i64", text):
            digits = Decimal(text.partition("(")[0]).as_tuple().exponent
            is_rounded = isinstance(value, float) and isinstance(digits, int) and digits < 0
            model.summary[key] = value, 0.501 * 10 ** float(digits) if is_rounded else 0

    def _override(self, found: re.Match[str], statement: Statement) -> None:
        type, text = found["type"], found["value"]
        value = text if type == "str" else values.scalar(type, text)
        if value is not None and statement.ended:
            self._model().overrides[found["key"]] = value
            self._model().margins[found["key"]] = _ROUNDED if type == "float" else 0
