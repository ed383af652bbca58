"""A run's times as tables, alone or against another run's, and those tables as text."""

import statistics
from collections.abc import Iterator, Mapping
from typing import Any

from ggnb._core import Table, printable
from ggnb._diagnose.profile.timing import GROUPS, Timing, Total

Row = dict[str, Any]

_MILLI, _GIGA, _MEGA, _PERCENT = 1e3, 1e9, 1e6, 100
_ROWS_SHOWN = 12
_NO_KEY = {"layer": "outside", "source": "unknown"}


def tables_of(timing: Timing, other: Timing | None) -> dict[str, Table]:
    runs = {"this": timing, "other": other} if other else {"this": timing}
    tables = {}
    if other:
        title = "The difference by node, largest first"
        tables["difference"] = Table(title, _differences("node", timing, other))
    for group in GROUPS:
        rows = _differences(group, timing, other) if other else _shares(group, timing)
        if not (other and group == "node"):
            tables[group] = Table(f"Time by {group}", rows)
    copies = [row for name, run in runs.items() for row in _copies(name, run)]
    totals = [_total(name, run) for name, run in runs.items()]
    for row in () if other else (*copies, *totals):
        del row["run"]
    tables["copies"] = Table("Copies between backends", copies)
    tables["total"] = Table("In all, and what stepping adds", totals)
    return tables


def _shares(group: str, timing: Timing) -> list[Row]:
    rows = [
        {group: _named(group, key), "nodes": total.count, "ms": total.seconds * _MILLI}
        | {"%": _rate(_PERCENT * total.seconds, timing.seconds), **_rates(total)}
        | {"slowest ms": total.slowest * _MILLI}
        for key, total in timing.by[group].items()
    ]
    return sorted(rows, key=lambda row: -row["ms"])


def _differences(group: str, timing: Timing, other: Timing) -> list[Row]:
    rows = []
    for key in {**timing.by[group], **other.by[group]}:
        mine, theirs = (run.by[group].get(key, Total()) for run in (timing, other))
        times = {"ms": mine.seconds * _MILLI, "other ms": theirs.seconds * _MILLI}
        row: Row = {group: _named(group, key), "difference ms": times["ms"] - times["other ms"]}
        row |= times | {"ratio": _rate(mine.seconds, theirs.seconds)}
        rows.append(row | {"nodes": mine.count, "other nodes": theirs.count, **_rates(mine)})
    return sorted(rows, key=lambda row: -abs(row["difference ms"]))


def _copies(name: str, timing: Timing) -> Iterator[Row]:
    for (source, target), total in sorted(timing.copies.items(), key=lambda x: -x[1].seconds):
        row: Row = {"run": name, "from": source, "to": target, "copies": total.count}
        yield row | {"MB": total.bytes / _MEGA, "ms": total.seconds * _MILLI, **_bandwidth(total)}


def _total(name: str, timing: Timing) -> Row:
    row: Row = {"run": name, "evaluations": timing.evaluations, "ms": timing.seconds * _MILLI}
    if timing.both_ways:
        # The median leaves out what the first evaluation pays for compiling and paging.
        added = statistics.median(stepped / whole - 1 for stepped, whole in timing.both_ways)
        row["undisturbed ms"] = sum(whole for _, whole in timing.both_ways) * _MILLI
        row["stepping adds %"] = _PERCENT * added
    return row


def _named(group: str, key: Any) -> Any:
    return _NO_KEY.get(group, "") if key is None else key


def _rates(total: Total) -> Row:
    return {"GFLOP/s": _rate(total.flops / _GIGA, total.seconds) or None, **_bandwidth(total)}


def _bandwidth(total: Total) -> Row:
    return {"GB/s": _rate(total.bytes / _GIGA, total.seconds)}


def _rate(amount: float, per: float) -> float | None:
    return amount / per if per else None


def as_text(tables: Mapping[str, Table]) -> Iterator[str]:
    for title, rows in (table for table in tables.values() if table.rows):
        columns = list(dict.fromkeys(name for row in rows for name in row))
        cells = [columns, *([_cell(row.get(c)) for c in columns] for row in rows[:_ROWS_SHOWN])]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        sides = ["<" if any(isinstance(row.get(c), str) for row in rows) else ">" for c in columns]
        yield from ("", title)
        for line in cells:
            parts = zip(line, sides, widths, strict=True)
            yield "  " + "  ".join(f"{cell:{side}{width}}" for cell, side, width in parts).rstrip()
        if len(rows) > _ROWS_SHOWN:
            yield f"  … and {len(rows) - _ROWS_SHOWN} more"


def _cell(content: Any) -> str:
    if isinstance(content, float):
        return f"{content:,.{3 if abs(content) < 1 else 1}f}"
    return "" if content is None else printable(str(content))
