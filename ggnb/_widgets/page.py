"""`ggnb html`: the debugger as one offline page, with the answers that a kernel would give."""

import base64
import gzip
import hashlib
import html
import json
import math
import os
from typing import Any

import numpy as np

from ggnb._base.assets import asset
from ggnb._core import Array, Error, Graph, Report, Tensor, Value
from ggnb._core.progress import progress
from ggnb._diagnose.check import check
from ggnb._diagnose.findings import Ledger
from ggnb._formats.guard import replacing
from ggnb._formats.kinds import Kind
from ggnb._render.field import EVERY, Field, first_plane, fitting
from ggnb._widgets import details, handlers, scene
from ggnb._widgets.panels import handlers as panels
from ggnb._widgets.reference import same_evaluation
from ggnb._widgets.scene import Json
from ggnb._widgets.session import Session

_CELLS = 1_600_000  # in all the previews together; each costs under five bytes of the page
_MOST_CELLS = 2**16  # in one preview

_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>{title}</title>
<style>body {{ margin: 0 }} {style}</style>
</head>
<body>
<noscript><pre>{text}</pre></noscript>
<script id="contents" type="application/octet-stream">{contents}</script>
<script id="numbers" type="application/octet-stream">{numbers}</script>
<script type="module">{script}</script>
</body>
</html>
"""


def write_page(obj: Any, path: str | os.PathLike[str]) -> None:
    """Write anything that `gg.show` takes, with the findings of `gg.check` unless it is a Report.

    Of a Recording, the page holds the evaluation with the first finding, or else the first one.
    """
    session = Session(obj)
    if not isinstance(obj, Report | Graph | Tensor | Value):
        try:
            report = check(obj)
        except Error as error:
            ledger = Ledger("check")
            ledger.incomplete("check failed", str(error))
            report = ledger.report()
        session.report = report
        session.set_reference(None)
        if report.findings:
            session.open_finding(0)
    contents, numbers = _contents(session)
    script = asset("page.js")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = _PAGE.format(
        policy=f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'",
        title=html.escape(f"{contents['state']['title']} · ggnb"),
        text=html.escape(repr(obj if session.report is None else session.report)),
        style=asset("style.css"),
        contents=_packed(json.dumps(contents, separators=(",", ":")).encode()),
        numbers=_packed(numbers.astype("<f4").tobytes()),
        script=script,
    )
    with replacing(path, Kind.PAGE) as file:
        file.write(page.encode())


def _packed(data: bytes) -> str:
    return base64.b64encode(gzip.compress(data, 6, mtime=0)).decode()


def _contents(session: Session) -> tuple[Json, Array]:
    trace = session.trace
    findings = () if session.report is None else session.report.findings
    single = isinstance(session.obj, Value)
    tensors, previews, at = [], [np.zeros(0, np.float32)], 0
    cells = _MOST_CELLS if single else min(_MOST_CELLS, max(4, _CELLS // max(len(trace), 1)))
    for value in progress(trace, "Previews", len(trace)):
        entry = {"details": details.describe(session, value.index) | {"compared": False}}
        field = session.field(value.index)
        if single and value.index != session.selected:
            entry["details"]["missing"] = entry["details"]["missing"] or "this page leaves it out"
        elif field and value.tensor.layout.size:
            previews.append(_add_preview(entry, field, cells))
            entry["tile"] |= {"at": at, "cells": previews[-1].size}
            at += previews[-1].size
        tensors.append(entry)
    state = scene.state(session)
    measured = (name for name in state["colours"] if name not in ("op", "backend"))
    return {
        "structure": scene.structure(trace.graph),
        "state": state,
        "tokens": details.tokens(session),
        "held": panels.offline(session),
        "metrics": {
            name: list(map(scene.number, handlers.measure(session, name, 0, math.inf)[0]))
            for name in measured
        },
        "findings": [
            finding.index if same_evaluation(finding.about.trace or trace, trace) else None
            for finding in findings
        ],
        "tensors": tensors,
    }, np.concatenate(previews)


def _add_preview(entry: Json, field: Field, cells: int) -> Array:
    """Add a tensor's corners, histogram and extremes to its entry, and give its heatmap.

    That is f32, unless its numbers need f64: then each takes two places.
    """
    shape, stats = field.shape, entry["details"]["stats"]
    plane = first_plane(shape, EVERY)
    entry["details"]["corners"] = details.corners(*field.corners())
    entry["histogram"] = handlers.counted(field)
    entry["located"] = {target: field.locate(target) for target in ("max", "min")}
    if stats["nan"] or stats["pos_inf"] or stats["neg_inf"]:
        entry["located"]["nonfinite"] = field.locate("nonfinite")

    rows, columns = fitting(shape[plane.y], shape[plane.x], cells)
    entry["tile"] = {"rows": [0, rows.stop, rows.step], "columns": [0, columns.stop, columns.step]}
    preview = field.tile(plane, rows, columns).reshape(-1)
    entry["tile"]["wide"] = wide = not np.array_equal(handlers.narrowed(preview), preview, True)
    return preview.astype("<f8").view("<f4") if wide else preview.astype("<f4")
