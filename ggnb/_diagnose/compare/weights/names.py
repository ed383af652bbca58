"""Partners by name, which is only ever a hint."""

import functools
from collections.abc import Callable, Sequence

from ggnb._analysis.layers import in_layer, layer_in
from ggnb._analysis.matching import own_name
from ggnb._core import Value


def named_partners(weights: Sequence[Value], others: Sequence[Value]) -> dict[str, str | None]:
    """Those of the same name, or of the name that gguf's tables give."""
    names = {other.name for other in others}
    found: dict[str, str | None] = {w.name: w.name for w in weights if own_name(w.tensor) in names}
    mine = [weight.name for weight in weights if weight.name not in found]
    theirs = [other.name for other in others if other.name not in found]
    if not mine or not theirs:
        return found
    stated = (v.trace.metadata.get("general.architecture") for v in (others[0], weights[0]))
    translate = _name_map(next((name for name in stated if isinstance(name, str)), "llama"))
    meanings: dict[str, list[str]] = {}
    for name in theirs:
        meanings.setdefault(translate(name), []).append(name)
    for name in mine:
        if len(options := meanings.get(translate(name), [])) == 1:
            found[name] = options[0]
    return found


def bias_of(weight: str) -> str:
    return weight.removesuffix("weight") + ("bias" if weight.endswith("weight") else "_bias")


def family(name: str) -> str:
    """What the same weight is called in every layer."""
    return in_layer(name, 0)


@functools.cache
def _name_map(architecture: str) -> Callable[[str], str]:
    import gguf

    known = {name: arch for arch, name in gguf.MODEL_ARCH_NAMES.items()}
    table = gguf.get_tensor_name_map(known.get(architecture, gguf.MODEL_ARCH.LLAMA), 1)

    def translate(name: str) -> str:
        first = family(name)
        for spelling in (first, f"model.{first}", first.partition(".")[2]):
            if found := table.get_name(spelling, try_suffixes=(".weight", ".bias")):
                return in_layer(found, layer_in(name) or 0).removesuffix(".weight")
        return name.removesuffix(".weight")

    return translate


def moved(name: str, step: int) -> str:
    """What the same weight is called so many layers further on."""
    return in_layer(name, (layer_in(name) or 0) + step)
