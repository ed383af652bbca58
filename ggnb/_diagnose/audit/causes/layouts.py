"""Strides and offsets that are ignored, in reading an operand or in writing the result."""

import itertools
from collections.abc import Iterator

import numpy as np

from ggnb._core import Layout, Strided, counted, four
from ggnb._diagnose.audit.causes.leftovers import UNKNOWN
from ggnb._diagnose.audit.causes.suspect import Mistake, Suspect
from ggnb._diagnose.kinds import AuditKind as Kind

_FOLLOW = "Make the kernel follow nb, or put ggml_cont before the node."
_LARGEST = 2**24  # elements of a result that is recomputed whole, or bytes of an operand to copy

_Other = tuple[str, int, Layout]  # another tensor of the node, with its name and slot


def contiguous(suspect: Suspect) -> Iterator[Mistake]:
    """Views are read, or written, as if they were contiguous."""
    views = {slot: x for slot, x in enumerate(suspect.node.operands) if x}
    flat = {slot: _flat(x.layout) for slot, x in views.items() if not x.layout.contiguous}
    target = suspect.result.layout
    for slots in dict.fromkeys([*((slot,) for slot in flat), tuple(flat)]):
        if slots:
            text = f"read {suspect.named(slots)} as if contiguous"
            ignoring = f"ignoring the strides {views[slots[0]].layout.nb}"
            changes = {slot: flat[slot] for slot in slots}
            yield from _misread(suspect, changes, f"{text}, {ignoring}", "flat")
            if not target.contiguous:
                text += f", and wrote its result so, {ignoring}"
                yield from _misread(suspect, changes, text, "flat", _flat(target))
    if not target.contiguous:
        text = f"wrote its result as if contiguous, ignoring the strides {target.nb}"
        yield from _misread(suspect, {}, text, "flat", _flat(target))


def offsets(suspect: Suspect) -> Iterator[Mistake]:
    for slot, operand in enumerate(suspect.node.operands):
        if operand and (offset := operand.layout.offset):
            text = f"read {suspect.names[slot]} without its offset of {counted(offset, 'byte')}"
            start = Strided(operand.buffer, operand.layout._replace(offset=0))
            node = suspect.node.with_operands({slot: start})
            yield Mistake(Kind.OFFSET_IGNORED, text, rules=[("offset", slot)], node=node)


def strides(suspect: Suspect) -> Iterator[Mistake]:
    """One stride is worked out from the shape, or is taken from another axis or tensor."""
    layouts = {slot: x.layout for slot, x in enumerate(suspect.node.operands) if x}
    target = suspect.result.layout
    for slot, layout in layouts.items():
        others = [(suspect.names[s], s, other) for s, other in layouts.items() if s != slot]
        for rule, how, wrong in _restrided(layout, [*others, ("the result", -1, target)]):
            text = f"read {suspect.names[slot]} {how}"
            yield from _misread(suspect, {slot: wrong}, text, rule)
            if layout == target:
                yield from _misread(suspect, {slot: wrong}, f"{text}, and wrote so", rule, wrong)
    sources = [(suspect.names[slot], slot, layout) for slot, layout in layouts.items()]
    for rule, how, wrong in _restrided(target, sources):
        yield from _misread(suspect, {}, f"wrote its result {how}", rule, wrong)


def _restrided(layout: Layout, others: list[_Other]) -> Iterator[tuple[object, str, Layout]]:
    """Each with its rule and words. Only the strides of axes longer than 1 count."""
    axes = [axis for axis in range(4) if layout.blocks[axis] > 1]
    seen = {tuple(x.nb[axis] for axis in axes) for x in (layout, _flat(layout))}
    for rule, how, steps in _other_strides(layout, axes, others):
        if (used := tuple(steps[axis] for axis in axes)) not in seen:
            seen.add(used)
            yield rule, how, layout._replace(nb=four(steps))


def _other_strides(
    layout: Layout, axes: list[int], others: list[_Other]
) -> Iterator[tuple[object, str, list[int]]]:
    nb = layout.nb
    for axis in axes:
        packed = nb[axis - 1] * layout.blocks[axis - 1] if axis else layout.type.size
        for step in (packed, _flat(layout).nb[axis]):
            how = f"as if axis {axis} were packed, with a stride of {step}, not {nb[axis]}"
            yield ("packed", axis), how, [*nb[:axis], step, *nb[axis + 1 :]]
    for a, b in itertools.combinations(axes, 2):
        order = [{a: b, b: a}.get(axis, axis) for axis in range(4)]
        how = f"with the strides of axes {a} and {b} exchanged"
        yield ("swapped", a, b), how, [nb[axis] for axis in order]
        if not layout.type.quantised or a:
            turned = Layout.dense(layout.type, [layout.ne[axis] for axis in order]).nb
            how = f"as if axes {a} and {b} were transposed in memory"
            yield ("transposed", a, b), how, [turned[axis] for axis in order]
    for a, b in itertools.product(axes, range(4)):
        if abs(a - b) == 1:
            how = f"with the stride of axis {b} for axis {a} too"
            yield ("shared", a, b), how, [*nb[:a], nb[b], *nb[a + 1 :]]
    for name, slot, other in others:
        if other.type == layout.type:
            how = f"with the strides of {name}, {other.nb}, not its own {nb}"
            yield ("those of", slot), how, list(other.nb)


def _flat(layout: Layout) -> Layout:
    return Layout.dense(layout.type, layout.ne, layout.offset)


def _misread(
    suspect: Suspect,
    layouts: dict[int, Layout],
    text: str,
    rule: object,
    written: Layout | None = None,
) -> Iterator[Mistake]:
    if written and (written.type.quantised or max(written.size, written.end // 4) > _LARGEST):
        return
    operands = {slot: through(suspect.node[slot], layout) for slot, layout in layouts.items()}
    known = {slot: operand for slot, operand in operands.items() if operand}
    if len(known) == len(operands):
        outside = any(x.end > suspect.node[slot].buffer.size for slot, x in layouts.items())
        before = suspect.before() if written else None
        yield Mistake(
            Kind.STRIDES_IGNORED,
            text,
            _FOLLOW,
            rules=[(rule, *layouts, written is None)],
            node=suspect.node.with_operands(known),
            written=written,
            reads_outside=outside or (written is not None and not (before and before.is_whole)),
        )


def through(operand: Strided, layout: Layout) -> Strided | None:
    """The operand's buffer in another layout. What lies outside it is NaN."""
    before, after = max(-layout.offset, 0), max(layout.end - operand.buffer.size, 0)
    if not before and not after:
        return Strided(operand.buffer, layout)
    if operand.buffer.size + before + after > _LARGEST:
        return None
    buffer = np.pad(operand.buffer, (before, after), constant_values=UNKNOWN)
    return Strided(buffer, layout._replace(offset=layout.offset + before))
