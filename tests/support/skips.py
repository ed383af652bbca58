"""Sums up what a run skipped, in one line for each reason."""

from collections import Counter, defaultdict


def summary(reports):
    counts = defaultdict(Counter)
    for report in reports:
        _, _, reason = report.longrepr
        # A file that skips as it is imported hides how many tests it has.
        unit = "whole file" if report.when == "collect" else "test"
        counts[reason.removeprefix("Skipped: ")][unit] += 1
    largest_first = sorted(counts, key=lambda reason: -counts[reason].total())
    return "\n".join(f"{reason} ({_amounts(counts[reason])})" for reason in largest_first)


def _amounts(counts):
    return " and ".join(_amount(count, unit) for unit, count in sorted(counts.items()))


def _amount(count, unit):
    return f"1 {unit}" if count == 1 else f"{count} {unit}s"
