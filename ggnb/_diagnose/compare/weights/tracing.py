"""Finds the origin of each row of a weight, by its values."""

from collections.abc import Sequence

import numpy as np

from ggnb._core import Array
from ggnb._diagnose.compare import tolerances as tol
from ggnb._diagnose.compare.weights import orders
from ggnb._diagnose.compare.weights.rows import (
    SKETCH,
    Catalogue,
    Rows,
    Source,
    distances,
    picked,
    row_sums,
)

_PROBES = 4  # rows, spread over the weight, that may lead nowhere before the search ends
_FRUITLESS_SEARCHES = 24  # after which the reference is taken to be another model
_SAMPLE = 24  # rows by which an order is scored
_RUN = 256  # rows assigned at once while they follow an order
_SHORT_RUN = 8  # an order that places fewer rows is no order
_BLOCK, _BLOCK_COLUMNS = 2048, 1024  # matched at once when they follow none
_FREE_COLUMNS = 64  # a row counts as at most this many independent values


def trace_rows(
    matrix: Array, noise: float, catalogue: Catalogue, hints: Sequence[str], only: bool = False
) -> tuple[Rows, Array] | None:
    """The origin of each row and its `row_sums`, looking in `hints` first, or `only` there."""
    search = _Search(matrix, noise, catalogue)
    near = [s for name in hints for s in catalogue.orientations(name, matrix.size, search.width)]
    if not only:
        near += catalogue.likeliest(matrix)
    failures = 0
    while failures < _PROBES and (open := np.flatnonzero(search.open)).size:
        probe = int(open[len(open) * failures // _PROBES])
        gained = 0
        if hit := search.find(probe, [*search.sources[-1:], *near], only):
            gained = search.follow(probe, *hit)
            if gained < min(len(open), _SHORT_RUN):
                gained += search.scatter(*hit)
        search.open[probe] = False
        failures += not gained
    return search.result()


class _Search:
    """Grows an assignment of rows. Rows are near by 1 - cos², so a wrong scale hides nothing."""

    def __init__(self, matrix: Array, noise: float, catalogue: Catalogue) -> None:
        self.matrix, self.catalogue = matrix, catalogue
        count, self.width = matrix.shape
        self.tolerance = min(tol.UNRELATED, max(tol.ROW_MATCH * noise, tol.EXACT_FIT))
        # Unrelated rows of n values come within d with a chance of d^((n - 1) / 2).
        free = max(min(self.width, _FREE_COLUMNS) - 1, 1)
        self.chance = max(self.tolerance, tol.COINCIDENCE ** (2 / free))
        self.sources: list[Source] = []
        self.origin, self.row = np.full(count, -1), np.zeros(count, int)
        self.sums, self.distance = np.zeros((3, count)), np.full(count, np.inf)
        self.open = np.asarray(matrix[:, :SKETCH].any(axis=1))

    def find(self, probe: int, near: list[Source], only: bool) -> tuple[Source, int] | None:
        """The reference row that is nearest to row `probe`."""
        row = self.matrix[probe : probe + 1, :SKETCH]

        def nearest(source: Source, most: int | None = None) -> tuple[float, Source, int]:
            apart = distances(row, self.catalogue.matrix(source, self.width)[:most, :SKETCH])
            place = int(apart.argmin())
            return float(apart[0, place]), source, place

        best = (np.inf, Source(""), 0)
        for most in (1, None):
            best = min((best, *(nearest(s, most) for s in dict.fromkeys(near))), key=lambda h: h[0])
            if best[0] <= self.tolerance / tol.WEIGHT_MARGIN:
                return best[1:]
        if not only and self.catalogue.fruitless < _FRUITLESS_SEARCHES:
            shapes = self.matrix.size, self.width
            ways = (
                s for n in self.catalogue.values for s in self.catalogue.orientations(n, *shapes)
            )
            far = min((best, *map(nearest, ways)), key=lambda hit: hit[0])
            self.catalogue.fruitless += far is best or far[0] > self.chance
            best = far
        return best[1:] if best[0] <= self.chance else None

    def follow(self, probe: int, source: Source, first: int) -> int:
        """Assign the rows from `probe` on in the regular order that fits best. Counts the gain."""
        reference = self.catalogue.matrix(source, self.width)
        same = len(reference) == len(self.matrix) and not self.sources
        best = (np.inf, np.arange(0), np.arange(0), np.inf)
        starts = [(0, 0), (probe, first)] if same else [(probe, first)]
        for start, offset in dict.fromkeys(starts):
            for order in orders.regular(min(len(self.matrix) - start, len(reference) - offset)):
                mine = np.flatnonzero(order + offset < len(reference))
                sample = mine[np.unique(np.geomspace(1, len(mine), _SAMPLE).astype(int)) - 1]
                theirs = reference[offset + order[sample]]
                found = _apart(row_sums(self.matrix[start + sample], theirs))
                if (score := np.log(found + self.tolerance / tol.WEIGHT_MARGIN).mean()) < best[0]:
                    typical = np.quantile(found, tol.TYPICAL_ROW)
                    best = (score, start + mine, offset + order[mine], typical)
                if found.max() <= self.tolerance / tol.BETTER:
                    break
        _, mine, theirs, typical = best
        if typical < self.chance / tol.BETTER:  # a weight may be noisier than its type, all over
            self.tolerance = max(self.tolerance, min(tol.MUCH_BETTER * typical, self.chance))
        before = self.open.sum()
        step = len(mine) if same else _RUN
        for start in range(0, len(mine), step):
            part = slice(start, start + step)
            if self._assign(mine[part], source, theirs[part], force=same) < tol.SOME_ROWS:
                break
        return int(before - self.open.sum())

    def scatter(self, source: Source, around: int) -> int:
        """Give each of the next open rows its nearest row in `source`. Counts the gain."""
        reference = self.catalogue.matrix(source, self.width)
        everything = len(self.matrix) <= _BLOCK
        mine = np.flatnonzero(self.open | everything)[:_BLOCK]
        low = max(0, around - 4 * _BLOCK)
        columns = slice(_BLOCK_COLUMNS)
        window = reference[low : around + 4 * _BLOCK, columns]
        before = self.open.sum()
        self._assign(mine, source, low + distances(self.matrix[mine, columns], window).argmin(1))
        return int(before - self.open.sum())

    def _assign(self, mine: Array, source: Source, theirs: Array, force: bool = False) -> float:
        """Take those of these partners that are clearly better. Gives the share that fit."""
        reference = self.catalogue.matrix(source, self.width)
        sums = row_sums(picked(self.matrix, mine), picked(reference, theirs))
        distance = _apart(sums)
        fits = distance <= self.tolerance
        better = force | (fits & (distance + tol.SLOPE_FLOOR < self.distance[mine] / tol.BETTER))
        if better.any():
            if source not in self.sources:
                self.sources.append(source)
            chosen = mine[better]
            self.origin[chosen], self.row[chosen] = self.sources.index(source), theirs[better]
            self.sums[:, chosen], self.distance[chosen] = sums[:, better], distance[better]
        self.open[mine[fits]] = False
        return float(fits.mean())

    def result(self) -> tuple[Rows, Array] | None:
        found = self.distance[self.matrix[:, :SKETCH].any(axis=1)] <= self.chance
        if not found.any() or found.mean() < tol.SOME_ROWS:
            return None
        # Rows that fit nothing are damaged or zero, if their neighbours leave a place for them.
        for origin, source in enumerate(list(self.sources)):
            known, lost = np.flatnonzero(self.origin == origin), np.flatnonzero(self.origin < 0)
            if known.size and lost.size:
                beside = known[np.maximum(np.searchsorted(known, lost) - 1, 0)]
                theirs = self.row[beside] + lost - beside
                count = len(self.catalogue.matrix(source, self.width))
                free = (theirs >= 0) & (theirs < count) & ~np.isin(theirs, self.row[known])
                if free.any():
                    self._assign(lost[free], source, theirs[free], force=True)
        extra = self.origin < 0
        self.sums[0, extra] = np.vecdot(self.matrix[extra], self.matrix[extra])
        used = [origin for origin in range(len(self.sources)) if (self.origin == origin).any()]
        origins = np.where(extra, -1, np.searchsorted(used, self.origin))
        return Rows(tuple(self.sources[o] for o in used), origins, self.row, self.width), self.sums


def _apart(sums: Array) -> Array:
    """1 - cos² between each row and its reference."""
    dd, dr, rr = sums
    distance = (dd * rr - dr**2) / (rr * (dd + 2 * dr + rr))
    return np.where(dd == 0, 0, np.nan_to_num(distance, nan=1, posinf=1, neginf=1).clip(0, 1))
