"""Sets of nodes that can each be folded into one box, without making a cycle."""

from collections.abc import Mapping, Sequence

Sources = Mapping[int, Sequence[int]]  # of each node, in execution order


def connected(keys: Mapping[int, str], sources: Sources) -> list[list[int]]:
    """The sets of linked nodes that have the same key. A node without a key is alone."""
    sets = {index: [index] for index in keys}
    for index, key in keys.items():
        for source in sources[index]:
            if key and keys[source] == key and sets[source] is not sets[index]:
                smaller, larger = sorted((sets[index], sets[source]), key=len)
                larger += smaller
                sets.update(dict.fromkeys(smaller, larger))
    return [sorted(members) for members in {id(own): own for own in sets.values()}.values()]


def in_pieces(sets: Sequence[list[int]], sources: Sources) -> list[list[int]]:
    """The sets in an order in which they can run. One that must wait for its own result is cut."""
    pieces: list[list[int]] = []
    done: set[int] = set()

    def ready(members: list[int]) -> list[int]:
        found: dict[int, None] = {}
        for index in members:
            if all(source in done or source in found for source in sources[index]):
                found[index] = None
        return list(found)

    waiting = list(sets)
    while waiting:
        blocked = []
        for members in waiting:
            if ready(members) == members:
                pieces.append(members)
                done.update(members)
            else:
                blocked.append(members)
        if len(blocked) == len(waiting):
            first = min(blocked)
            pieces.append(ready(first))
            done.update(pieces[-1])
            blocked[blocked.index(first)] = [index for index in first if index not in done]
        waiting = blocked
    return pieces
