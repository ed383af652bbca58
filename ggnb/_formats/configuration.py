"""A transformers configuration without its weights, to compare a GGUF's keys and shapes with."""

import itertools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ggnb._core import Error, Trace, printable
from ggnb._core.provenance import without_provenance
from ggnb._formats.dumps.lines import lines_of
from ggnb._formats.dumps.listed import Listed, Model
from ggnb._formats.dumps.listing_json import json_text
from ggnb._formats.metadata import Metadata

_OPENING = 16  # lines, within which its brace comes
_SETTINGS = {"model_type": str, "hidden_size": int, "num_hidden_layers": int}  # any marks one


def read_configuration(path: Path, title: str) -> Trace | None:
    """A config.json alone, however it was saved or pasted; None if the text holds none."""
    with lines_of(path) as lines:
        opening = list(itertools.islice(lines, _OPENING))
        if not any("{" in line for line in opening):
            return None
        lines.again(*opening)
        text = json_text(lines)
    start = re.search(r'\{\s*+"', text)
    if not start or not re.search('"(model_type|hidden_size)"', text):
        return None
    try:
        settings = json.JSONDecoder().raw_decode(text, start.start())[0]
    except (ValueError, RecursionError) as error:
        raise Error(f"{lines.title} is damaged: its JSON does not parse ({error}).") from None
    return configuration_trace(printable(title), settings) if is_configuration(settings) else None


def configuration_trace(title: str, settings: Mapping[str, Any]) -> Trace:
    notes = ["A transformers configuration, without weights."]
    metadata = Metadata(lambda: without_provenance(settings))
    return Listed(Model(), is_configuration=True).trace(title, notes, metadata=metadata)


def is_configuration(settings: object) -> bool:
    return isinstance(settings, Mapping) and any(
        type(settings.get(key)) is kind for key, kind in _SETTINGS.items()
    )
