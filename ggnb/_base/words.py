"""Counts, sizes and lists as messages give them."""

from collections.abc import Iterable


def plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def counted(count: int, noun: str) -> str:
    """As in "1 node" and "1,024 nodes"."""
    return f"{count:,} {plural(noun, count)}"


def size_text(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{size} B"


def listed(items: Iterable[object], most: int = 3) -> str:
    """As in "a, b and c" or "a, b, c and 4 more"."""
    words = [str(item) for item in items]
    if len(words) > most + 1:
        words[most:] = [f"{len(words) - most} more"]
    if len(words) < 2:
        return "".join(words)
    return f"{', '.join(words[:-1])} and {words[-1]}"


def runs(numbers: Iterable[int]) -> list[range]:
    """The numbers in order, as runs of consecutive ones."""
    found: list[range] = []
    for n in sorted(set(numbers)):
        start = found.pop().start if found and found[-1].stop == n else n
        found.append(range(start, n + 1))
    return found


def ranges(numbers: Iterable[int], to: str = " to ") -> str:
    """As in "0 to 3, 7 and 9"."""
    parts = ([f"{run[0]}{to}{run[-1]}"] if len(run) > 2 else run for run in runs(numbers))
    return listed((part for some in parts for part in some), 6)
