"""What the program expects of its results."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ggnb._core import Array, Error, Finding, Provenance, Tensor, Trace
from ggnb._diagnose.kinds import AuditKind, CheckKind
from ggnb._diagnose.reduce.cpp import text
from ggnb._diagnose.reduce.expected import Band, Expected, Reading, is_unordered, numbers_in

_MOST_ELEMENTS = 256  # of all results in all readings; of more, a sample is checked
_C_TYPES = {"f32": "float", "f64": "double", **{f"i{n}": f"int{n}_t" for n in (8, 16, 32, 64)}}
_OVERWRITING = (AuditKind.OVERWRITTEN, AuditKind.FUSED_KERNEL)


class Checks(NamedTuple):
    """The results must fit one of the `readings`."""

    readings: Sequence[Reading] = ()
    actual: Mapping[Tensor, Array] = {}  # the results that the trace has
    is_portable: bool = True  # whether every healthy build passes, or only those like the trace's
    slope: float | None = None  # how far from 1 a factor on the results may be
    watches_inputs: bool = False

    @staticmethod
    def of(trace: Trace, device: str, finding: Finding | None) -> "Checks":
        """The loosest that the trace's own results fail, if it has a fault."""
        try:
            expected = Expected(trace.graph, Provenance.of(trace.metadata), device)
        except Error:
            if finding and finding.kind == CheckKind.CRASH:  # as with an index out of range
                return Checks()
            raise
        store, anywhere = trace.store, expected.anywhere()
        if finding is None or not all(map(store.has, expected.results)):
            return Checks(anywhere)
        actual = {
            node: numbers_in(node, store.buffer(node) if real is None else real)
            for node in expected.results
            for real in [store.left_in_memory(node)]
        }
        watches = finding.kind in _OVERWRITING or bool(store.stray_writes())
        checks = Checks(anywhere, actual, watches_inputs=watches)
        if finding.kind == CheckKind.CRASH or anywhere[0].excess(actual) > 2:
            return checks
        if all(reading.excess(actual) > 1 for reading in expected.here()):
            return checks._replace(readings=expected.here(), is_portable=False)
        if watches or finding.kind == AuditKind.RACE:
            return checks
        slopes = [_slope(band, actual[node]) for node, band in anywhere[0].bands.items()]
        if len(slopes) > 1 or not slopes[0] or finding.kind != AuditKind.SCALED_RESULT:
            raise Error("its wrong results are too near the right ones for a program to tell")
        return checks._replace(is_portable=False, slope=abs(slopes[0]) / 2)

    def tables(self, names: Mapping[Tensor, str]) -> Iterator[str]:
        for number, reading in enumerate(self.readings):
            for node, band in reading.bands.items():
                chosen = self._sample(node, band)
                which = "" if len(chosen) == band.values.size else f"{len(chosen)} elements of "
                how = f", with {reading.name}" if len(self.readings) > 1 else ""
                yield from text.comment(f"The right values of {which}{names[node]}{how}.")
                yield f"static const std::vector<Element> {self._table(names[node], number)} = {{"
                yield from _rows([_element(index, band) for index in chosen])
                yield from ("};", "")

    def condition(self, names: Mapping[Tensor, str]) -> list[str]:
        """The parts of an expression, each of which ends in its operator."""
        parts = []
        for number, reading in enumerate(self.readings):
            for node in reading.bands:
                name, table = names[node], self._table(names[node], number)
                arguments = f"{name}->name, {_getter(node, name)}, {table}"
                parts.append(f"is_right({arguments}) &&")
                if self.slope:
                    parts.append(f"is_unscaled({arguments}, {self.slope:.2g}) &&")
            parts[-1] = parts[-1].removesuffix("&&") + "||"
        return parts

    def _table(self, name: str, number: int) -> str:
        return f"right{number + 1 if len(self.readings) > 1 else ''}_{name.removeprefix('t_')}"

    def _sample(self, node: Tensor, band: Band) -> Array:
        """The worst elements, and others from all over."""
        checked = np.flatnonzero(np.isfinite(band.tolerance))
        room = max(_MOST_ELEMENTS // (len(self.readings) * len(self.readings[0].bands)), 4)
        if len(checked) <= room:
            return checked
        random = np.random.default_rng(0)
        chosen = random.choice(checked, room // 2, replace=False)
        if node in self.actual:
            excess = band.excess(self.actual[node])
            worst = np.argsort(-excess, kind="stable")[: room // 2]
            chosen = np.union1d(chosen, worst[excess[worst] > 1])
        return np.sort(chosen)


def _slope(band: Band, actual: Array) -> float:
    """By how much the factor that best turns the right values into the actual ones exceeds 1."""
    weights = np.where(np.isfinite(band.tolerance), band.values / band.tolerance**2, 0)
    return float(np.nan_to_num(weights @ (actual - band.values) / (weights @ band.values)))


def _getter(node: Tensor, name: str) -> str:
    root = f"{name}->view_src" if node.over else name
    if node.type not in _C_TYPES:
        return f"get_numbers({root})"
    raw = f"get_raw<{_C_TYPES[node.type]}>({root})"
    return f"sorted_rows({raw}, {node.ne[0]})" if is_unordered(node) else raw


def _element(index: int, band: Band) -> str:
    """The value has digits down to a hundredth of the tolerance, which is rounded up."""
    value, tolerance = float(band.values[index]), float(band.tolerance[index])
    if math.isinf(value):
        return f"{{{index}, {'-' * (value < 0)}INFINITY, 0}}"
    short = (float(f"{value:.{digits}g}") for digits in range(1, 18))
    shown = next(near for near in short if abs(near - value) <= tolerance / 100)
    return f"{{{index}, {str(shown).removesuffix('.0')}, {tolerance * 1.02:.3g}}}"


def _rows(items: Sequence[str]) -> Iterator[str]:
    width = max(map(len, items), default=0) + 2
    count = max((text.WIDTH - 4) // width, 1)
    for start in range(0, len(items), count):
        row = "".join(f"{item},".ljust(width) for item in items[start : start + count])
        yield f"    {row}".rstrip()
