"""Changes to what a node is told: its parameters, its op, its mask and its positions."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ggnb._core.errors import Error
from ggnb._core.tensor import Tensor
from ggnb._core.types import Array
from ggnb._diagnose.compare.changes import Change, Dial, Scene, Setting, on_operand, setting
from ggnb._diagnose.compare.points import leaf_behind
from ggnb._diagnose.compare.replay import Replay
from ggnb._diagnose.compare.wording import number
from ggnb.ops._op import OPS
from ggnb.ops._params import Bool, Enum, Float, Int

# Ops that take the same operands and parameters, and so are mistaken for one another.
ACTIVATIONS = (
    *("GELU_ERF", "GELU", "GELU_QUICK", "SILU", "RELU", "SIGMOID", "TANH", "ELU", "HARDSWISH"),
    *("HARDSIGMOID", "SOFTPLUS", "EXP", "EXPM1", "SQR", "SQRT", "NEG", "ABS", "LOG", "SIN", "COS"),
)
_FAMILIES = (
    ACTIVATIONS,
    ("SWIGLU", "GEGLU", "GEGLU_ERF", "GEGLU_QUICK", "REGLU"),
    ("RMS_NORM", "NORM", "L2_NORM"),
    ("ADD", "SUB", "MUL", "DIV"),
    ("SUM_ROWS", "MEAN"),
    ("ROPE", "ROPE_BACK"),
    ("DIAG_MASK_INF", "DIAG_MASK_ZERO"),
)
_GLOSSES = {"GELU": " (the tanh form)", "GEGLU": " (the tanh form)"}
HINTS = ("prec", "src_prec", "hint", "type", "n_kv_max")  # these change no result

Sight = Callable[[Array, Array], Array]  # whether a query's position may see a key's


def are_variants(a: str, b: str) -> bool:
    return any(a in family and b in family for family in _FAMILIES)


def choices(scene: Scene) -> Iterator[Change]:
    """Another mode, count or op."""
    for nodes in scene.groups():
        node = nodes[0]
        for param in OPS[node.op].params:
            old = node.params.get(param.name)
            for new in _alternatives(node, param.kind, old) if param.name not in HINTS else ():
                if new != old and all(_accepts(n, param.name, new) for n in nodes):
                    yield _set(nodes, param.name, old, new)
        for new in (op for family in _FAMILIES if node.op in family for op in family):
            if new != node.op:
                yield _set(nodes, "op", node.op, new)
        if node.op in ("SOFT_MAX", "SIGMOID") and len(node.src) == 1:
            new = "SIGMOID" if node.op == "SOFT_MAX" else "SOFT_MAX"
            yield Change("op", {node: _instead(new)}, f"the op is {node.op}; {new}", _use(new))


def dials(scene: Scene) -> Iterator[Dial]:
    """Another value of a real parameter."""
    scales = [node for node in scene.suspects if node.op == "SCALE"]
    for inner, outer in itertools.combinations(scales, 2):
        if math.isclose(inner.params["s"] * outer.params["s"], 1, rel_tol=1e-6):
            yield Dial(functools.partial(_recapped, inner, outer), outer.params["s"])
    for nodes in scene.groups():
        node = nodes[0]
        alike = scene.replay.by_op[node.op]
        for param in OPS[node.op].params:
            old = node.params.get(param.name)
            if isinstance(param.kind, Float) and old is not None and np.isfinite(old):
                others = (n.params.get(param.name) for n in alike)
                likely = [v for v in dict.fromkeys((param.default, *others)) if type(v) is float]
                yield Dial(functools.partial(_set, nodes, param.name, old), old, likely)


def masks(scene: Scene) -> Iterator[Change]:
    """Attention that sees other positions. Cache cells are taken to be filled in order."""
    for node in scene.suspects:
        if "mask" not in (slots := list(OPS[node.op].slots)):
            continue
        slot, operands = slots.index("mask"), scene.stretch.operands(node)
        mask = operands[slot] if slot < len(operands) else None
        queries = operands[0].shape[2]
        cells = operands[1].shape[2] if slot > 1 else operands[0].shape[3]
        total = min(scene.replay.start + queries, cells)
        now, window = _described(mask, queries, total)
        sights: dict[str, Sight] = {
            "a causal mask": np.greater_equal,
            "no mask": lambda q, k: k >= 0,
        }
        widths = _widths(scene, queries, total, window)
        for w in widths:
            sights[f"a sliding window of {w}"] = lambda q, k, w=w: (q >= k) & (q - k < w)  # type: ignore[misc]
        for w in widths:
            sights[f"a causal mask in chunks of {w}"] = lambda q, k, w=w: (
                (q >= k) & (q // w == k // w)
            )  # type: ignore[misc]
            sights[f"a window of {w - 1} to either side"] = lambda q, k, w=w: abs(q - k) < w  # type: ignore[misc]
        for name, sight in sights.items():
            width = int(name.split()[-1]) if name.startswith("a sliding") else None
            yield Change(
                "mask",
                {node: _masked(slot, sight)},
                f"it attends with {now}; {name}",
                f"Give it {name}.",
                setting=Setting("window", window, width) if width else None,
                patch=_mask_patch(scene, node, slot, width, window),
            )


def rotations(scene: Scene) -> Iterator[Change | Dial]:
    """Other positions or frequencies for RoPE, and indices that are off by one."""
    for nodes in scene.groups():
        node = nodes[0]
        slot = {"ROPE": 1, "GET_ROWS": 1}.get(node.op)
        leaf = leaf_behind(node.reads[slot]) if slot else None
        if leaf is None:
            continue
        name = scene.replay.name(leaf)
        shifts: dict[str, Any] = {f"{name} {'+-'[k < 0]} {abs(k)}": k for k in (-1, 1, -2, 2)}
        for text, k in shifts.items():
            edit = on_operand(slot, lambda ids, _, k=k: ids + k)  # type: ignore[misc]
            yield Change(
                "input", dict.fromkeys(nodes, edit), f"it is off by {abs(k)}; {text}", "", [leaf]
            )
        edit = on_operand(slot, lambda ids, r: r.start + np.arange(ids.size).reshape(ids.shape))
        yield Change(
            "input", dict.fromkeys(nodes, edit), "it does not count up; 0, 1, 2, …", "", [leaf]
        )
        if node.op == "ROPE":
            yield from _frequencies(scene, nodes)


def _frequencies(scene: Scene, nodes: list[Tensor]) -> Iterator[Change | Dial]:
    node = nodes[0]
    pairs = node.params["n_dims"] // 2
    factors = leaf_behind(node.reads[2]) if node.reads[2:] else None
    if factors:
        edits = dict.fromkeys(nodes, on_operand(2, lambda *_: np.ones((1, 1, 1, pairs))))
        text = f"it divides its frequencies by {scene.replay.name(factors)}; leaving that out"
        yield Change("rope-factors", edits, text, "Leave the factors out.")
    own = node.params["freq_scale"] * node.params["freq_base"] ** (
        -np.arange(pairs) / max(pairs, 1)
    )
    for name in scene.reference.buffers if not node.params["ext_factor"] else ():
        if (theirs := scene.reference[name]).shape == (pairs,) and (theirs > 0).all():
            ratio = (own / theirs).reshape(1, 1, 1, -1)
            yield Dial(functools.partial(_refactored, nodes, factors, name, ratio), 1.0, [1.0])


def _refactored(
    nodes: list[Tensor], factors: Tensor | None, name: str, ratio: Array, gain: float
) -> Change:
    def edit(rule: Any, replay: Replay) -> Any:
        turned = on_operand(2, lambda *_: ratio)(rule, replay)
        return on_operand(None, lambda x, _: x * gain)(turned, replay)

    low, high = (number(float(f"{x:.3g}")) for x in (ratio.min(), ratio.max()))
    text = f"its frequency factors are {'wrong' if factors else 'missing'}; "
    text += f"dividing by {low} to {high}, to get {name},"
    text += f" with attn_factor × {number(gain)}" * (gain != 1)
    remedy = "Check the conversion of the RoPE scaling: rope_freqs.weight, or the YaRN keys."
    blamed = [factors] if factors else []
    return Change("rope-factors", dict.fromkeys(nodes, edit), text, remedy, blamed)


def _set(nodes: list[Tensor], name: str, old: Any, new: Any) -> Change:
    if name == "op":
        kind, remedy = "op", _use(new)
        text = f"the op is {old}{_GLOSSES.get(old, '')}; {new}{_GLOSSES.get(new, '')}"
    else:
        kind, remedy = "parameter", f"Set {name} to {number(new)}."
        text = f"{name} is {number(old)}; {number(new)}"
    edits = dict.fromkeys(nodes, setting(name, new))
    return Change(kind, edits, text, remedy, setting=Setting(name, old, new))


def _recapped(inner: Tensor, outer: Tensor, cap: float) -> Change:
    """cap · f(x / cap), where both factors come from one number."""
    old = outer.params["s"]
    edits = {inner: setting("s", 1 / (cap or 1e-30)), outer: setting("s", cap)}
    text = f"the soft cap is {number(old)}; {number(cap)}"
    remedy = f"Set it to {number(cap)}."
    return Change("parameter", edits, text, remedy, setting=Setting("soft cap", old, cap))


def _use(op: str) -> str:
    return f"Use ggml_{op.lower()}."


def _instead(op: str) -> Any:
    params = OPS[op].checked({})
    return lambda rule, _: lambda node, x: rule(Tensor(op, node.layout, node.src, params=params), x)


def _alternatives(node: Tensor, kind: Any, old: Any) -> list[Any]:
    if isinstance(kind, Enum):
        return list(kind.numbers)
    if isinstance(kind, Bool):
        return [not old]
    if isinstance(kind, Int) and old is not None:
        shares = (node.ne[0] * eighths // 8 for eighths in (8, 4, 2, 6, 1))
        return list(dict.fromkeys((*shares, 2 * old, old // 2, old + 1, old - 1, -old, 0)))
    return []


def _accepts(node: Tensor, name: str, value: Any) -> bool:
    op = OPS[node.op]
    try:
        return op.shape(*node.src, **op.checked({**node.params, name: value})).ne == node.ne
    except Error:
        return False


def _masked(slot: int, sight: Sight) -> Any:
    def edit(rule: Any, replay: Replay) -> Any:
        def apply(node: Tensor, operands: list[Any]) -> Any:
            queries, cells = operands[0].shape[2], operands[1].shape[2] if slot > 1 else node.ne[0]
            q, k = replay.start + np.arange(queries)[:, None], np.arange(cells)
            seen = sight(q, k) & (k < (replay.start + queries if replay.count else cells))

            def mask(old: Any, _: Replay) -> Array:
                terms = np.zeros((1, 1, 1, 1)) if old is None else old[:, :, :queries]
                return np.where(seen, np.where(terms < -1e4, 0, terms), -np.inf)

            return on_operand(slot, mask)(rule, replay)(node, operands)

        return apply

    return edit


def _described(mask: Array | None, queries: int, total: int) -> tuple[str, int | None]:
    """A mask in words, and its window if one shows."""
    if mask is None or ((seen := mask[0, 0, :queries, :total] > -1e4).all() and queries > 1):
        return "no mask", None
    q, k = np.arange(total - len(seen), total)[:, None], np.arange(total)
    width = int(seen[-1].sum())
    if not np.array_equal(seen, (q >= k) & (q - k < width)):
        return "a mask that is not causal", None
    return (
        ("a plain causal mask", None) if width == total else (f"a sliding window of {width}", width)
    )


def _widths(scene: Scene, queries: int, total: int, window: int | None) -> list[int]:
    """Windows worth trying. A missing one first shows at the position that equals its width."""
    guesses = [int(n) for n in scene.reference.numbers if n.is_integer()]
    if scene.point.known is None and scene.point.expected.size % queries == 0:
        rows = np.square(scene.point.residual(scene.stretch.result())).reshape(queries, -1).sum(1)
        guesses.insert(0, scene.replay.start + int(np.argmax(rows > 1e-6 * rows.max())))
    guesses += [window + 1, window - 1, 2 * window] if window else []
    return [w for w in dict.fromkeys([*guesses, *range(1, 9)]) if 0 < w < total and w != window]


def _mask_patch(
    scene: Scene, node: Tensor, slot: int, width: int | None, window: int | None
) -> dict[int | str, str]:
    leaf = leaf_behind(node.reads[slot]) if slot < len(node.reads) else None
    if leaf is None or width is None or (window and window < width):
        return {}
    index, (cells, rows) = scene.index(leaf), leaf.ne[:2]
    too_far = f"np.tri({rows}, {cells}, {scene.replay.start - width}, bool)"
    return {index: f"np.where({too_far}, -np.inf, trace[{index}].numpy())"}
