"""Answers for the run as text. It is read a little at a time, so that clicks get in between."""

from ggnb._core import printable
from ggnb._core.report import caption_of
from ggnb._views.history import Run
from ggnb._views.partners import partings
from ggnb._views.tokens import spelled, texts
from ggnb._widgets.panels import opening
from ggnb._widgets.scene import Json
from ggnb._widgets.session import Session

_AHEAD = 24  # evaluations after the open one that are read unasked
_SLICE = 0.05  # seconds
_AT_ONCE = 2000  # tokens in one answer


def strip(session: Session, known: int | None = None, start: int = 0, whole: bool = False) -> Json:
    """The tokens from `start` on, if the browser has those before from the run `known`."""
    run = Run(session.source)
    history, wanted = run.history, len(run) if whole else min(len(run), run.number + 1 + _AHEAD)
    start = start if known == history.number else 0
    done = run.follow(wanted, _SLICE)
    tokens = history.tokens[start : start + _AT_ONCE]
    done &= start + len(tokens) == len(history.tokens)
    parted = _parted(session, run, wanted) if done else None
    words = texts(session.source, [token.id for token in tokens])
    return {
        "run": history.number,
        "start": start,
        "tokens": [
            {
                "id": token.id,
                "position": token.position,
                "text": text and printable(text),
                "sequence": token.sequence,
                "evaluation": token.evaluation,
                "row": token.row,
            }
            for token, text in zip(tokens, words, strict=True)
        ],
        "done": parted is not None,
        "unread": len(run) - len(history.batches),
        "parted": parted or [],
        "findings": _findings(session),
    }


def _parted(session: Session, run: Run, wanted: int) -> list[Json] | None:
    """None until enough of the reference is read. A token that it lacks may yet come later."""
    if (reference := opening.reference_of(session)) is None:
        return []
    other = Run(reference)
    if not other.follow(wanted, _SLICE):
        return None
    if partings(run.history, other.history) and not other.follow(len(other), _SLICE):
        return None
    found = partings(run.history, other.history)
    words = texts(session.source, [rival.id for rival in found.values()])
    return [
        {"place": place, "rival": printable(spelled(rival.id, text))}
        for (place, rival), text in zip(found.items(), words, strict=True)
    ]


def _findings(session: Session) -> list[Json]:
    """Those in this run's evaluations, and not in the reference's."""
    if session.report is None:
        return []
    found, source = [], session.source
    for number, finding in enumerate(session.report.findings, 1):
        if (trace := finding.about.trace or session.report.about.trace) is None:
            continue
        run = trace.about.recording
        if trace is source or (run is not None and run is source.about.recording):
            title = printable(f"{number}. {caption_of(finding).title}")
            found.append({"evaluation": trace.evaluation, "title": title})
    return found
