"""Changes to what a node is given: other operands, or an op more or less."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ggnb._core.layout import Layout, trimmed
from ggnb._core.tensor import Tensor
from ggnb._core.types import TYPES, Array
from ggnb._diagnose.compare.changes import Change, Dial, Scene, before, on_operand
from ggnb._diagnose.compare.points import leaf_behind
from ggnb._diagnose.compare.replay import TRANSFERS, Edit, Operands, Replay, Stretch
from ggnb._diagnose.compare.settings import ACTIVATIONS
from ggnb._diagnose.compare.wording import number
from ggnb.ops import _traits as traits
from ggnb.ops._op import OPS

_BROADCASTING = ("ADD", "SUB", "MUL", "DIV")
_REACH = 64  # how many nodes back another operand is looked for
_LARGE = 2**22  # a weight of this size is not worth permuting on a guess
_NORMS = {"RMS_NORM": 1e-6, "NORM": 1e-5}


class Site(NamedTuple):
    """A place on the way to the point: an operand of `node`, or with no slot its result."""

    node: Tensor
    slot: int | None
    tensor: Tensor
    what: str

    def edits(self, change: Callable[[Any, Replay], Array]) -> dict[Tensor, Edit]:
        return {self.node: on_operand(self.slot, change)}


def operands(scene: Scene) -> Iterator[Change]:
    """Operands that are swapped, or broadcast along the wrong axis; a node too many."""
    name = scene.replay.name
    for node in scene.suspects[::-1]:
        given = [(slot, x) for slot, x in enumerate(node.src) if x and not x.layout.type.integer]
        for (i, a), (j, b) in itertools.combinations(given, 2):
            if a.ne == b.ne and node.op not in ("ADD", "MUL", *TRANSFERS):
                text = f"its operands {name(a)} and {name(b)} are swapped; the other order"
                yield Change("operands", {node: _swapped(i, j)}, text, "Swap the two operands.")
        if node.op in _BROADCASTING:
            yield from _broadcasts(node, name(given[1][1]))
    for nodes in scene.groups():
        node = nodes[0]
        for slot in (0, 1) if node.op in _BROADCASTING else (0,):
            source = node.src[slot] if node.src else None
            if source and source.ne == node.ne and node.op not in (*TRANSFERS, *traits.PRODUCT):
                left = node.src[1 - slot] if node.op in _BROADCASTING else None
                step = f"{node.op} with {name(left)}" if left else node.op
                edits = dict.fromkeys(nodes, _skipped(slot))
                patch = {scene.index(n): f"trace[{scene.index(n.src[slot] or n)}]" for n in nodes}
                text = f"the reference has no such {step}; leaving it out"
                yield Change("extra-op", edits, text, "Remove the node.", patch=dict(patch.items()))


def factors(scene: Scene) -> Iterator[Dial]:
    """A missing factor or constant term."""
    for site in _sites(scene, weights=True):
        if site.tensor.is_leaf and site.tensor in scene.pairs:
            yield Dial(functools.partial(_offset, scene, site), 0.0, [1.0, -1.0])
    for site in _sites(scene):
        yield Dial(functools.partial(_scaled, scene, site), 1.0)
    for site in _sites(scene):
        yield Dial(functools.partial(_offset, scene, site), 0.0, [1.0, -1.0])


def omissions(scene: Scene) -> Iterator[Change | Dial]:
    """A step of the reference that the graph lacks."""
    reference = scene.reference
    calls = {name: place for place, call in enumerate(reference.calls) for name in call.weights}
    here = next(
        (
            i
            for i, call in enumerate(reference.calls)
            if scene.point.name in (*call.inputs, *call.outputs)
        ),
        0,
    )
    unused = [name for name in scene.pairing.unused() if name not in reference.buffers]
    unused.sort(key=lambda name: abs(calls.get(name, 0) - here))
    for name, site in itertools.product(unused[:8], _sites(scene)):
        vector = np.squeeze(reference[name])
        if vector.ndim == 1 and site.tensor.layout.size % vector.size == 0:
            yield from _with_vector(scene, site, name, vector)
    for site, op in itertools.product(_sites(scene), (*ACTIVATIONS[:7], "SQR", "SOFT_MAX")):
        text = f"{site.what} lacks a {op}; adding one"
        edits = site.edits(functools.partial(_applied, op, {}))
        yield Change("missing-op", edits, text, f"Apply ggml_{op.lower()} to {site.what}.")
    for site in _sites(scene):
        for op, eps in _NORMS.items():
            yield Dial(functools.partial(_normed, site, op, None, ""), eps)
        yield Dial(functools.partial(_capped, site), 30.0)


def misplacements(scene: Scene) -> Iterator[Change]:
    """Axes or heads in the wrong order, another operand, or a missing residual."""
    name = scene.replay.name
    given = [t for t in scene.replay.leaves if t not in scene.pairs and "input" in t.flags]
    for site in _sites(scene, copies=True):
        long = [axis for axis, n in enumerate(site.tensor.ne[::-1]) if n > 1]
        for order in list(itertools.permutations(long))[1:6]:
            axes = list(range(4))
            for axis, moved in zip(long, order, strict=True):
                axes[axis] = moved
            shown = tuple(3 - axes.index(axis) for axis in (3, 2, 1, 0))
            for first, verb in ((True, "permuting it by"), (False, "undoing a permutation by")):
                text = f"the axes of {site.what} are in the wrong order; {verb} {shown}"
                edits = site.edits(functools.partial(_permuted, axes, first))
                yield Change("axes", edits, text, "Check the permute and reshape before it.")
    for site in _sites(scene):
        earlier = scene.replay.graph.nodes[
            max(0, scene.index(site.node) - _REACH) : scene.index(site.node)
        ]
        for other in dict.fromkeys((*earlier[::-1], *scene.stretch.edge, *given)):
            if other.ne == site.tensor.ne and other is not site.tensor and _usable(scene, other):
                key = scene.replay.keys[other]
                text = f"{site.what} is the wrong tensor; {name(other)}"
                edits = site.edits(lambda x, r, key=key: r.value(r.tensors[key]))  # type: ignore[misc]
                yield Change("operands", edits, text, f"Use {name(other)} in its place.")
                text = f"{site.what} lacks a residual; adding {name(other)}"
                edits = site.edits(lambda x, r, key=key: x + r.value(r.tensors[key]))  # type: ignore[misc]
                yield Change("missing-op", edits, text, f"Add {name(other)} to it.")


def _sites(scene: Scene, weights: bool = False, copies: bool = False) -> Iterator[Site]:
    target = scene.point.node
    if not weights:
        yield Site(target, None, target, "its result")
    for node in scene.suspects[::-1]:
        for slot, source in enumerate(node.src[:3] if copies or node.op not in TRANSFERS else ()):
            if source is None or source.layout.type.integer or slot == OPS[node.op].writes:
                continue
            leaf = leaf_behind(source.owner)
            is_mask = list(OPS[node.op].slots)[slot] == "mask"
            small = not weights or len(source.shape) == 1
            viewed = copies and source is not leaf and source.layout.size < _LARGE
            if ((leaf in scene.pairs) == weights or viewed) and small and not is_mask:
                yield Site(node, slot, source, f"its operand {scene.replay.name(source)}")


def _usable(scene: Scene, tensor: Tensor) -> bool:
    owner = tensor.owner
    if "skipped" in owner.flags or tensor.layout.type.integer or tensor.op == "SET_ROWS":
        return False
    if owner.is_leaf:
        return owner in scene.stretch.edge or owner in scene.replay.leaves
    return owner in scene.replay.fixed or not Stretch(scene.replay, owner).obstacle


def _swapped(i: int, j: int) -> Edit:
    def swap(given: Operands, _: Replay) -> Operands:
        given[i], given[j] = given[j], given[i]
        return given

    return before(swap)


def _skipped(slot: int) -> Edit:
    return lambda rule, replay: lambda node, given: np.asarray(given[slot])


def _broadcasts(node: Tensor, name: str) -> Iterator[Change]:
    b = node.src[1]
    assert b is not None
    fix = "Reshape the operand before it is broadcast."
    for axes in itertools.permutations(range(4)):
        ne = tuple(b.ne[axis] for axis in axes)
        kept = [axis for axis in axes if b.ne[axis] == 1]
        long = [axis for axis in axes if b.ne[axis] > 1]
        fits = all(whole % n == 0 for whole, n in zip(node.ne, ne, strict=True))
        if (
            fits
            and kept == sorted(kept)
            and (ne != b.ne or long != sorted(long))
            and b.ne != node.ne
        ):
            order = [3 - axis for axis in axes[::-1]]
            edit = on_operand(1, lambda x, _, order=order: x.transpose(order))  # type: ignore[misc]
            rank = max(len(trimmed(ne)), len(trimmed(b.ne)))
            text = f"{name} is broadcast along the wrong axis, as ne {b.ne[:rank]}; ne {ne[:rank]}"
            yield Change("broadcast", {node: edit}, text, fix)
    for axis, (whole, n) in enumerate(zip(node.ne, b.ne, strict=True)):
        if 1 < n < whole:
            repeat = functools.partial(np.repeat, repeats=whole // n, axis=3 - axis)
            edit = on_operand(1, lambda x, _, repeat=repeat: repeat(x))  # type: ignore[misc]
            text = f"{name} is tiled along axis {axis}; repeating each element in place"
            yield Change("broadcast", {node: edit}, text, fix)


def _permuted(axes: list[int], first: bool, x: Array, _: Replay) -> Array:
    if first:
        return x.transpose(axes).reshape(x.shape)
    return x.reshape(x.transpose(axes).shape).transpose(np.argsort(axes))


def _scaled(scene: Scene, site: Site, factor: float) -> Change:
    index = scene.index(site.tensor)
    return Change(
        "missing-scale",
        site.edits(lambda x, _: x * factor),
        f"{site.what} lacks a scale; multiplying it by {number(factor)}",
        f"Scale {site.what} by {number(factor)}.",
        patch={index: f"trace[{index}].numpy() * {number(factor)}"},
        gist=factor,
    )


def _offset(scene: Scene, site: Site, term: float) -> Change:
    edits = site.edits(lambda x, _: x.astype(float) + term)
    if (pair := scene.pairs.get(site.tensor)) is None:
        text = f"{site.what} lacks a constant term; adding {number(term)}"
        return Change("missing-bias", edits, text, f"Add {number(term)} to {site.what}.")
    right = f"{pair.partner} {'+-'[term < 0]} {number(abs(term))}"
    return Change(
        "weight-offset",
        edits,
        f"the graph needs it with an offset; {right}",
        f"Have the converter store {right}.",
        [site.tensor],
        patch={pair.weight.name: f"ref[{pair.rows.names[0]!r}].numpy() + {number(term)}"},
        right=lambda: scene.pairing.catalogue.gather(pair.rows) + term,
    )


def _with_vector(scene: Scene, site: Site, name: str, vector: Array) -> Iterator[Change | Dial]:
    remedy = f"Convert {name} and use it here."
    variants = [vector]
    for leaf in scene.stretch.edge:  # a bias is permuted with its weight
        if (
            (pair := scene.pairs.get(leaf))
            and len(pair.rows.row) == len(vector)
            and pair.rows.permuted
        ):
            variants.append(vector[pair.rows.order])
    for v in variants:
        edits = site.edits(lambda x, _, v=v: (x.reshape(-1, len(v)) + v).reshape(x.shape))  # type: ignore[misc]
        yield Change("missing-bias", edits, f"{site.what} lacks a bias; adding {name}", remedy)
    for gain, shown in ((vector, name), (vector + 1, f"{name} + 1")):
        edits = site.edits(lambda x, _, v=gain: (x.reshape(-1, len(v)) * v).reshape(x.shape))  # type: ignore[misc]
        yield Change(
            "missing-op", edits, f"{site.what} lacks a MUL; multiplying by {shown}", remedy
        )
        for op, eps in _NORMS.items():
            yield Dial(functools.partial(_normed, site, op, gain, shown), eps)


def _applied(op: str, params: dict[str, Any], x: Array, replay: Replay) -> Array:
    """One more op on `x`, which has four axes."""
    layout = Layout.dense(TYPES["f32"], x.shape[::-1])
    return replay.rule(())(Tensor(op, layout, params=OPS[op].checked(params)), [x])


def _normed(site: Site, op: str, gain: Array | None, name: str, eps: float) -> Change:
    def norm(x: Array, replay: Replay) -> Array:
        rows = x if gain is None else x.reshape(1, 1, -1, len(gain))
        return (_applied(op, {"eps": eps}, rows, replay) * (1 if gain is None else gain)).reshape(
            x.shape
        )

    text = f"{site.what} lacks a {op}; one with eps {number(eps)}" + f", times {name}," * bool(name)
    return Change("missing-op", site.edits(norm), text, f"Apply ggml_{op.lower()} to {site.what}.")


def _capped(site: Site, cap: float) -> Change:
    text = f"{site.what} lacks a soft cap; {number(cap)} × tanh(x / {number(cap)})"
    edits = site.edits(lambda x, _: cap * np.tanh(x / cap))
    return Change("missing-op", edits, text, "Add the soft cap.")
