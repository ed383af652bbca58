"""The panels' requests. js/src/panels/types.ts has the shapes of the answers."""

import contextlib
import functools
from collections.abc import Callable

from ggnb._analysis.tokens import token_ids
from ggnb._core import Error
from ggnb._views import pytorch
from ggnb._views.history import Run
from ggnb._widgets.panels import maps, model, opening, strip, tables
from ggnb._widgets.scene import Json
from ggnb._widgets.session import Session


def panels(session: Session, change: Json | None = None) -> Json:
    """What is offered and what is open, after a change of the latter."""
    for key in ("name", "layer", "head", "part"):
        setattr(session.panel, key, (change or {}).get(key, getattr(session.panel, key)))
    source, index = session.source, session.trace.graph.index
    has_tokens = token_ids(source) or Run(source).history.tokens or pytorch.is_pytorch(source)
    sites = [
        {
            "name": name,
            "layer": site.layer,
            "nodes": [index.of[n] for n in (site.node, *site.members)],
        }
        for name, find in opening.SITES.items()
        for site in find(session.trace)
    ]
    return {
        "offered": opening.offered(session),
        "name": opening.name_of(session),
        "layers": opening.layers_of(session),
        "layer": opening.layer_of(session),
        "part": session.panel.part,
        "sites": sites,
        "hasText": bool(has_tokens),
    }


HANDLERS: dict[str, Callable[..., Json]] = {
    handler.__name__: handler
    for handler in (
        panels,
        strip.strip,
        tables.predictions,
        tables.through_layers,
        tables.experts,
        maps.attention,
        model.model,
        model.vocabulary,
        model.words,
    )
}


def offline(session: Session) -> Json:
    """What a page without a kernel holds, by request: nothing that depends on a choice of layer."""
    state, held = panels(session), dict[str, Json]()
    answers: dict[str, Callable[[], Json]] = {
        "predictions": functools.partial(tables.predictions, session),
        "model": functools.partial(model.model, session),
    }
    for name in (name for name in answers if name in state["offered"]):
        with contextlib.suppress(Error):
            held[name] = answers[name]()
    state |= {"offered": list(held), "layers": [], "sites": []}
    if rows := held.get("predictions", {}).get("rows"):
        with contextlib.suppress(Error):
            held["through_layers"] = tables.through_layers(session, rows[-1]["row"])
    if held.get("model", {}).get("vocabulary"):
        held["vocabulary"] = model.vocabulary(session, special=True)
    if state["hasText"]:
        text = strip.strip(session)
        while not text["done"]:
            more = strip.strip(session, text["run"], len(text["tokens"]))
            text = more | {"start": 0, "tokens": text["tokens"] + more["tokens"]}
        held["strip"] = text
    return held | {"panels": state}
