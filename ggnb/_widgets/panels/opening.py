"""Which panels a session offers, and what the open one is about."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ggnb._base.mistakes import is_whole
from ggnb._core import Error, Report, Trace, counted, printable
from ggnb._core.evaluations import Evaluations
from ggnb._views import attention, experts, model, predictions
from ggnb._views.lens import has_logits, lens_of
from ggnb._views.partners import Partners
from ggnb._views.sites import Site
from ggnb._views.text import layer_among
from ggnb._widgets.session import Session
from ggnb.ops import _traits as traits

T = TypeVar("T")

NAMES = ("predictions", "attention", "experts", "model")
CANDIDATES = 5  # for each token
SITES: dict[str, Callable[[Trace], Sequence[Site]]] = {
    "attention": attention.attention_sites,
    "experts": experts.expert_sites,
}


def offered(session: Session) -> list[str]:
    """Those that have something to show, or will once the steps have come that far."""
    traces = (session.trace, session.edited)
    found = {name: any(_has_values(t, SITES[name](t)) for t in traces) for name in SITES}
    found["predictions"] = any(map(has_logits, traces))
    found["model"] = model.describes_model(session.source)
    return [name for name in NAMES if found[name]]


def _has_values(trace: Trace, sites: Sequence[Site]) -> bool:
    return any(
        trace.store.has(node.reads[0] or node if node.op in traits.FLASH_ATTENTION else node)
        for node in (site.node for site in sites)
    )


def name_of(session: Session) -> str | None:
    """A file without tensors has nothing else to show."""
    is_bare = not len(session.source) and model.describes_model(session.source)
    return "model" if is_bare else session.panel.name


def open_panel(session: Session, name: Any) -> None:
    if name is not None and not (isinstance(name, str) and name in NAMES):
        raise Error(f"A panel is {', '.join(map(repr, NAMES))} or None, but got {name!r}.")
    if name is not None and name not in (have := offered(session)):
        others = f"It has {', '.join(map(repr, have))}." if have else "Nor has it any other."
        title = printable(session.source.about.title)
        raise Error(f"{title} has nothing for the panel {name!r}. {others}")
    session.panel.name = name
    session.revision += 1


def layers_of(session: Session) -> list[int]:
    name, trace = name_of(session), session.trace
    if name in SITES:
        return sorted({site.layer for site in SITES[name](trace)})
    is_ready = name == "predictions" and (has_logits(trace) or has_logits(session.edited))
    return list(lens_of(trace).layers) if is_ready else []


def layer_of(session: Session) -> int | None:
    """The chosen layer, or the nearest that the open panel has."""
    known, chosen = layers_of(session), session.panel.layer
    if not known or (chosen is None and name_of(session) == "predictions"):
        return None
    return min(known, key=lambda layer: abs(layer - (chosen or 0)))


def set_layer(session: Session, layer: Any) -> None:
    if layer is not None:
        if not (known := layers_of(session)):
            raise Error("The open panel has no layers. Set `panel` to one that has, first.")
        layer = layer_among("layer", layer, known, str(name_of(session)))
    session.panel.layer, session.panel.part = layer, 0
    session.revision += 1


def site_of(session: Session) -> Site:
    name, layer = str(name_of(session)), layer_of(session)
    if not (own := [site for site in SITES[name](session.trace) if site.layer == layer]):
        raise Error(f"This evaluation has no {name}.")
    return own[min(session.panel.part, len(own) - 1)]


def head_of(session: Session) -> int | None:
    if name_of(session) != "attention" or not layers_of(session):
        return None
    return min(session.panel.head, attention.heads_of(site_of(session)) - 1)


def set_head(session: Session, head: Any) -> None:
    if head_of(session) is None:
        raise Error("Only the panel 'attention' has heads. Set `panel` to that, first.")
    heads = attention.heads_of(site_of(session))
    if not is_whole(head) or not -heads <= int(head) < heads:
        has = f"Layer {layer_of(session)} has {counted(heads, 'head')}"
        raise Error(f"{has}, numbered from 0, but got {head!r}.")
    session.panel.head = int(head) % heads
    session.revision += 1


def kept(session: Session, name: str, key: Any, make: Callable[[], T]) -> T:
    """What `make` gave the last time, if that was for the same key."""
    if session.panel.kept.get(name, (None,))[0] != key:
        session.panel.kept[name] = key, make()
    found: T = session.panel.kept[name][1]
    return found


def attention_of(session: Session) -> attention.Attention:
    trace, node = session.trace, site_of(session).node
    make = functools.partial(attention.attention, trace, node, session.source)
    return kept(session, "attention", (trace, node), make)


def reference_of(session: Session) -> Trace | None:
    """An evaluation of the run, or the model's Trace, that the user or the report compares with."""
    given = session.report if session.given_reference is None else session.given_reference
    if isinstance(given, Report):
        given = given.about.against
    if isinstance(given, Evaluations):
        given = given.first() if given else None
    elif isinstance(given, Sequence):
        given = next(iter(given), None)
    return given if isinstance(given, Trace) and given.graph.nodes else None


def partners_of(session: Session) -> Partners | None:
    reference, source = reference_of(session), session.source
    if (replay := session.unedited) and (session.given_reference is None or reference is source):
        return Partners(source, replay, by_row=True)
    return None if reference is None else Partners(source, reference)


def text_of(session: Session) -> str | None:
    """The open panel as text."""
    name = name_of(session)
    try:
        return None if name is None else _text(session, name)
    except Error as error:
        return printable(str(error))


def _text(session: Session, name: str) -> str:
    trace = session.trace
    if name == "model":
        return model.text_of(session.source)
    if name == "attention":
        return attention.text_of(attention_of(session), head_of(session))
    if name == "predictions":
        partners = partners_of(session)
        return repr(predictions.predictions(trace, CANDIDATES, layer_of(session), partners))
    site = site_of(session)
    rows = list(experts.choices(trace, site)[0])
    theirs = experts.their_choices(partners_of(session), trace, site, rows)
    return experts.text_of(experts.experts(trace, site.node), [theirs.get(row) for row in rows])
