"""Saved logits or embeddings, against others, a ggml run or a PyTorch model."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from ggnb._analysis.measures import nmse
from ggnb._analysis.tokens import Passage, Step, ids_leaf, token_ids
from ggnb._capture.transformers import model_behind
from ggnb._core import TYPES, Array, ElementType, Error, Provenance, Table, Trace, counted
from ggnb._diagnose.compare import inputs, tolerances as tol
from ggnb._diagnose.compare.mismatch import Mismatch
from ggnb._diagnose.compare.numbers import error_text, rounded
from ggnb._diagnose.compare.sides import Shown, outputs, row
from ggnb._diagnose.compare.sides.outputs import Output
from ggnb._diagnose.compare.sides.runs.logits import logit_error
from ggnb._diagnose.findings import Ledger
from ggnb._diagnose.kinds import CompareKind as Kind
from ggnb._diagnose.subject import Subject, subject_of
from ggnb._formats.dumps.outline import Outline
from ggnb._formats.in_memory import trace_of_arrays
from ggnb._formats.saved_logits import LOGITS, Saved, is_normalised
from ggnb._formats.vocabulary import texts_of

_RECORD = "To find the cause, run the program under `ggnb diagnose --hf NAME -- COMMAND`."
_SAME_INPUT = "Give both sides the same prompt, and check that they tokenise it alike."
_POOLINGS = {"their mean": slice(None), "the first": slice(1), "the last": slice(-1, None)}


def _saved(trace: Trace) -> Saved | None:
    store = trace.store
    return store if isinstance(store, Saved) and store.name in trace else None


def is_asked(a: Trace, b: Trace) -> bool:
    """Whether one side is saved with its tokens, and the other can have outputs for them."""
    sides = [(trace, _saved(trace)) for trace in (a, b)]
    fit = all(own or (t.graph.nodes and not isinstance(t.store, Outline)) for t, own in sides)
    return fit and (any(own and own.ids for _, own in sides) or _is_start(a, b) or _is_start(b, a))


def _is_start(part: Trace, whole: Trace) -> bool:
    """Whether a text may be the first lines of such logits as the other side has."""
    own = _saved(part)
    if not (own and own.is_text and _saved(whole) and LOGITS in part and LOGITS in whole):
        return False
    return part[LOGITS].ne < whole[LOGITS].ne


def without_tokens(trace: Trace) -> Trace:
    """For a partner that has none."""
    if not (own := _saved(trace)) or not own.ids:
        return trace
    return trace_of_arrays("compare", {own.name: trace[own.name]})


def twin_of(mine: Subject, theirs: Subject) -> Subject | None:
    """A folder that is compared with itself may hold both sides, as the scripts leave it."""
    own, other = _saved(mine.first), _saved(theirs.first)
    is_twice = own and other and _is_same(own, other) and not theirs.focus
    return subject_of("compare", other.twin) if is_twice and other and other.twin else None


def awaits(held: Sequence[Trace], theirs: Trace) -> bool:
    """Whether a run's first evaluations have fewer tokens than were saved."""
    if not (own := _saved(theirs)) or not own.ids:
        return False
    return sum(len(token_ids(trace) or [0]) for trace in held) < len(own.ids)


def _is_same(a: Saved, b: Saved) -> bool:
    return a.base.resolve() == b.base.resolve()


def against_saved(ledger: Ledger, mine: Subject, theirs: Subject) -> Shown:
    sets = [own for subject in (mine, theirs) if (own := _saved(subject.first))]
    if len({own.name for own in sets}) > 1:
        raise Error(
            "compare: one side has logits, and the other embeddings. Save the same of both."
        )
    if len(sets) == 2 and _is_same(*sets):
        ledger.incomplete("both sides are the same files", "Save the other side's beside them.")
    ids, logits = next((own.ids for own in sets if own.ids), []), sets[0].name == LOGITS
    a, b = (_output(subject, ids, logits=logits) for subject in (mine, theirs))
    what = "logits" if logits else "embeddings"
    if fault := _other_tokens(a, b, whole=len(sets) == 2):
        ledger.add(fault.kind, fault)
        return Shown(fault.trace)
    if fault := _other_tokenising(mine.first, theirs.first):
        ledger.add(fault.kind, fault)
    if a.value is None or b.value is None or a.rows is None or b.rows is None:
        side = "run" if a.rows is None else "reference"
        missing = f"the {side} has no {what} for these {counted(len(ids), 'token')}"
        ledger.incomplete(missing, f"Run it on the same prompt, and have it output {what}.")
        return Shown(mine.first)
    if not (a.passage and b.passage):
        ledger.notes.append("One side has no tokens, so the same input is taken on trust.")
    pair = (
        _logits(ledger, a.rows, b.rows, sets)
        if logits
        else _embeddings(ledger, a.rows, b.rows, ids)
    )
    if pair is None:
        text = f"it has {counted(a.rows.size, 'value')}, but the reference has {b.rows.size:,}"
        fix = "Check that both are of the same model, and that neither file is cut off."
        ledger.add(Kind.SHAPE, Mismatch(a.value.trace, Kind.SHAPE, [a.value.tensor], text, fix))
        return Shown(a.value.trace)
    error = logit_error(*pair) if logits else nmse(*pair)
    best = _best(*pair, a.value.trace, b.value.trace) if logits else ""
    _judge(ledger, a, b, error, f"the {what} differ by NMSE {error_text(error)}", best)
    rows = [row(a.value, b.value.name, rounded(error))]
    ledger.tables["nodes"] = Table("The values that both sides have", rows)
    index, other = a.value.index, b.rows.reshape(a.value.shape) if _is_whole(a, b) else None
    return Shown(a.value.trace, {index: error}, lambda at: other if at == index else None)


def _is_whole(a: Output, b: Output) -> bool:
    return a.value is not None and b.rows is not None and a.value.tensor.layout.size == b.rows.size


def _output(subject: Subject, ids: list[int], *, logits: bool) -> Output:
    trace = subject.first
    if own := _saved(trace):
        passage = Passage([Step(trace, 0, own.ids)], own.ids) if own.ids else None
        value = trace[own.name]
        return Output(passage, value, value.numpy().reshape(-1, value.ne[0]))
    if Provenance.of(trace.metadata).calls is not None:
        return outputs.of_modules(trace, len(ids), logits=logits)
    return outputs.of_run(subject, ids, logits=logits)


def _other_tokens(a: Output, b: Output, *, whole: bool) -> Mismatch | None:
    """whole: whether neither side can have gone on with tokens that are not here."""
    if a.passage is None or b.passage is None:
        return None
    mine, theirs = a.passage.ids, b.passage.ids
    common = min(len(mine), len(theirs))
    if mine == theirs or (not whole and mine[:common] == theirs[:common]):
        return None
    return _token_fault(a.passage, theirs[: b.passage.prompt_length], _SAME_INPUT)


def _token_fault(given: Passage, right: list[int], fix: str) -> Mismatch | None:
    if ids_leaf(given.steps[0].trace.graph) is None:
        raise Error("compare takes the saved logits first, and the PyTorch reference second.")
    if fault := inputs.token_fault(given, right, len(right), None, whole=True):
        fault.fix, fault.patch = fix, {}
    return fault


def _other_tokenising(mine: Trace, theirs: Trace) -> Mismatch | None:
    """The reference ran on the saved tokens, but may make others of the prompt."""
    own, model = _saved(mine), model_behind(theirs)
    if not (own and own.ids and own.prompt and model and model.tokenizer):
        return None
    # llama-debug takes a special token in the prompt for text, and the scripts do not.
    ways = [model.tokenizer(own.prompt, split_special_tokens=x)["input_ids"] for x in (False, True)]
    if own.ids in ways:
        return None
    fix = "Check the GGUF's vocabulary and tokenizer keys: transformers reads the prompt otherwise."
    return _token_fault(Passage([Step(mine, 0, own.ids)], own.ids), ways[0], fix)


def _logits(ledger: Ledger, a: Array, b: Array, sets: list[Saved]) -> tuple[Array, Array] | None:
    size, longer = sorted((a.size, b.size))
    if size < longer:
        first = f"the first {size:,} of {counted(longer, 'logit')}"
        if size >= longer * (1 - tol.PADDED):
            ledger.notes.append(f"One side pads its vocabulary, so {first} are compared.")
        elif any(own.is_text for own in sets):
            ledger.incomplete(f"one side has only {first}", "Give the .bin file, or all the text.")
        else:
            return None
    return a[0, :size], b[0, :size]


def _embeddings(ledger: Ledger, a: Array, b: Array, ids: list[int]) -> tuple[Array, Array] | None:
    """Row by row, as one side pools them, and at one length if one side normalises them."""
    if a.size == b.size:
        width = min(a.shape[1], b.shape[1])
        options = {"": (a.reshape(-1, width), b.reshape(-1, width))}
    elif max(a.size, b.size) == min(a.size, b.size) * len(ids):
        sides = [x.reshape(-1, min(a.size, b.size)) for x in (a, b)]
        options = {
            how: (sides[0][rows].mean(0)[None], sides[1][rows].mean(0)[None])
            for how, rows in _POOLINGS.items()
        }
    else:
        return None
    if any(map(is_normalised, (a, b))):
        ledger.notes.append("The embeddings are normalised, so only their directions are compared.")
        options = {how: (_unit(x), _unit(y)) for how, (x, y) in options.items()}
    if how := min(options, key=lambda how: nmse(*options[how])):
        nearest = f"One side is pooled, and of the other's rows {how} is nearest to it"
        ledger.notes.append(f"{nearest}. Whether the model should pool so is not known here.")
    return options[how]


def _unit(rows: Array) -> Array:
    unit: Array = rows / np.linalg.norm(rows.astype(float), axis=1, keepdims=True)
    return unit


def _best(mine: Array, theirs: Array, *traces: Trace) -> str:
    if not (np.isfinite(mine).any() and np.isfinite(theirs).any()):
        return ""
    ids = [int(np.nanargmax(logits)) for logits in (mine, theirs)]
    texts = next(filter(None, (texts_of(trace.metadata, ids) for trace in traces)), None)
    own, other = (f"{id} {texts[n]!r}" if texts else id for n, id in enumerate(ids))
    where = "on both sides" if own == other else f"here, and {other} in the reference"
    return f"The likeliest token is {own} {where}"


def _judge(ledger: Ledger, a: Output, b: Output, error: float, differ: str, best: str) -> None:
    """Between what rounding leaves at most and what it could, nothing can be said."""
    assert a.value is not None
    stated = [list(_types(side)) for side in (a, b)]
    coarsest = max((t for types in stated for t in types), key=tol.type_noise, default=TYPES["f32"])
    limit = min(max(tol.BUILD_UP * tol.type_noise(coarsest), tol.ROUNDED_LOGITS), tol.UNRELATED)
    sure = tol.COARSE_LOGITS if coarsest.quantised else tol.ARRAY_FLOOR
    rounding = f"{coarsest.name} would explain {error_text(limit)}"
    if not all(stated) and limit < tol.UNSTATED_TYPE:
        limit, rounding = tol.UNSTATED_TYPE, "only a coarse quantisation would explain that"
    ledger.checked += 1
    if not error <= limit:
        is_bad = a.rows is not None and not np.isfinite(a.rows).all() and not np.isfinite(error)
        text = (
            "it holds NaN or Inf, unlike the reference" if is_bad else f"{differ}, where {rounding}"
        )
        text = ". ".join(filter(None, (text, best)))
        fault = Mismatch(a.value.trace, Kind.DIFFERENCE, [a.value.tensor], text, _RECORD)
        ledger.add(fault.kind, fault)
        return
    if error > sure:
        ledger.incomplete(f"{differ}, which may be rounding or a small fault", _RECORD)
    else:
        ledger.notes.append(f"{differ[0].upper()}{differ[1:]}, as rounding may make them.")
    ledger.notes += [f"{best}."] if best else []
    ledger.notes.append(
        "Only the results of one prompt are compared, in which a small fault may not show."
    )


def _types(side: Output) -> Iterator[ElementType]:
    """What the model computed with, as far as that is known."""
    assert side.value is not None
    trace = side.value.trace
    if not (own := _saved(trace)):
        types = {tensor.layout.type for tensor in trace.graph}
        yield from (type for type in types if type.id >= 0 and not type.integer)
    elif own.is_pytorch:  # it is saved as f32, but keeps the zeros of a shorter type
        values = side.value.numpy()
        floats = (TYPES[name] for name in ("bf16", "f16", "f32"))
        exact = (
            t for t in floats if np.array_equal(values.astype(t.dtype), values, equal_nan=True)
        )
        yield TYPES["bf16"] if own.is_text else next(exact)
    else:  # the file is named after the GGUF, and that commonly after its type
        for name, type in TYPES.items():
            if not type.integer and re.search(
                rf"(?<![a-z\d]){name}(?![a-z\d])", own.base.name, re.I
            ):
                yield type
