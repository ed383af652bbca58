"""Answers for the panels that have a row for each token: predictions and experts."""

import contextlib
from collections.abc import Sequence

from ggnb._core import Error, printable
from ggnb._views import experts as routing
from ggnb._views.lens import Wanted, lens_of
from ggnb._views.predictions import Beside, Prediction, beside
from ggnb._views.tokens import TextToken, at_rows, batch_of
from ggnb._widgets.panels import opening
from ggnb._widgets.scene import Json, number
from ggnb._widgets.session import Session

_PREDICTED, _ROUTED = 8, 64  # tokens on a page
_UNPAIRED = "The reference has nothing here for a token with the same context."


def token(one: TextToken) -> Json:
    return one._asdict() | {"text": None if one.text is None else printable(one.text)}


def page(rows: Sequence[int], size: int, around: int | None) -> tuple[Sequence[int], Json]:
    """The page that holds a row, or else the last; and a row of each of its neighbours."""
    place = rows.index(around) if around in rows else len(rows) - 1
    stop = len(rows) - (len(rows) - 1 - place) // size * size
    start = max(stop - size, 0)
    before, after = (rows[at] if 0 <= at < len(rows) else None for at in (start - 1, stop))
    paging = {"start": start, "stop": stop, "count": len(rows), "before": before, "after": after}
    return rows[start:stop], paging


def predictions(session: Session, around: int | None = None) -> Json:
    lens, layer = lens_of(session.trace), opening.layer_of(session)
    rows, paging = page(lens.rows(layer), _PREDICTED, around)
    found, note = _beside(session, [(layer, row) for row in rows])
    tokens = at_rows(batch_of(session.trace, session.source), rows)
    both = zip(rows, tokens, found, strict=True)
    listed = [{"row": row, "token": token(one), **entry} for row, one, entry in both]
    return {"rows": listed, "paging": paging, "note": note}


def through_layers(session: Session, row: int) -> Json:
    """One token's predictions in each layer whose values are known."""
    lens, wanted = lens_of(session.trace), list[Wanted]()
    for layer in (*lens.layers, None):
        with contextlib.suppress(Error):
            wanted += [(layer, row)] * (row in lens.rows(layer))
    found, note = _beside(session, wanted)
    listed = [{"layer": layer, **entry} for (layer, _), entry in zip(wanted, found, strict=True)]
    if not lens.layers:
        note = f"The layers are not shown, since {lens.why_not}."
    (one,) = at_rows(batch_of(session.trace, session.source), [row])
    return {"token": token(one), "rows": listed, "note": note}


def _beside(session: Session, wanted: Sequence[Wanted]) -> tuple[list[Json], str | None]:
    """With a sentence on why the reference has nothing, if so."""
    trace, partners, note = session.trace, opening.partners_of(session), None
    lens = lens_of(trace)
    try:
        found = beside(trace, lens, wanted, opening.CANDIDATES, partners)
        if partners and found and not any(entry.theirs for entry in found):
            note = _UNPAIRED
    except Error as error:
        found, note = beside(trace, lens, wanted, opening.CANDIDATES, None), _unread(error)
    return list(map(_predicted, found)), note


def _unread(error: Error) -> str:
    return printable(f"In the reference, {error}")


def _predicted(entry: Beside) -> Json:
    def candidate(one: Prediction) -> Json:
        text = None if one.text is None else printable(one.text)
        figures = {"logit": number(one.logit), "probability": number(one.probability)}
        return {"id": one.id, "text": text, **figures}

    return {
        "best": list(map(candidate, entry.best)),
        "theirs": None if entry.theirs is None else list(map(candidate, entry.theirs)),
        "differs": entry.differs,
        "error": None if entry.error is None else number(entry.error),
    }


def experts(session: Session, around: int | None = None) -> Json:
    trace, site, partners = session.trace, opening.site_of(session), opening.partners_of(session)
    (mine, count), theirs, note = routing.choices(trace, site), {}, None
    try:
        theirs = routing.their_choices(partners, trace, site, list(mine))
        note = _UNPAIRED if partners and not theirs else None
    except Error as error:
        note = _unread(error)
    rows, paging = page(list(mine), _ROUTED, around)
    load = [0] * count
    for expert in (n for choice in mine.values() for n in choice.experts if 0 <= n < count):
        load[expert] += 1
    listed = [
        {
            "row": row,
            "token": token(one),
            "mine": _routed(mine[row]),
            "theirs": _routed(theirs[row]) if row in theirs else None,
            "differs": mine[row].differs(theirs.get(row)),
        }
        for row, one in zip(rows, at_rows(batch_of(trace, session.source), rows), strict=True)
    ]
    return {
        "rows": listed,
        "paging": paging,
        "note": note,
        "load": load,
        "paired": len(theirs),
        "differing": [row for row in mine if mine[row].differs(theirs.get(row))],
        "marked": _differing_layers(session),
    }


def _routed(choice: routing.Choice) -> list[Json]:
    return [{"expert": n, "weight": number(weight)} for n, weight in zip(*choice, strict=True)]


def _differing_layers(session: Session) -> list[int]:
    trace, partners = session.trace, opening.partners_of(session)

    def find() -> list[int]:
        found = []
        for site in routing.expert_sites(trace) if partners else ():
            with contextlib.suppress(Error):
                mine = routing.choices(trace, site)[0]
                theirs = routing.their_choices(partners, trace, site, list(mine))
                found += [site.layer] * any(mine[row].differs(theirs[row]) for row in theirs)
        return found

    return opening.kept(session, "experts", (trace, partners and partners.reference), find)
