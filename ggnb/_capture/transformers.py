"""`gg.from_transformers`: a Hugging Face model, run on the tokens of a ggml run."""

import contextlib
import copy
import functools
import operator
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ggnb._analysis.chats import Chat
from ggnb._analysis.lines import Lines, passages
from ggnb._analysis.stages import FrontInput
from ggnb._analysis.tokens import Passage, Step, history, nearest, token_ids, without_warmups
from ggnb._base.errors import Error, require
from ggnb._capture.chat import judge_chat
from ggnb._capture.chat_options import chat_options
from ggnb._capture.checkpoint import Source, load_model
from ggnb._capture.feeding import (
    Feed,
    FirstPass,
    Patched,
    Pictured,
    feeds_for,
    first_pass,
    has_front,
)
from ggnb._capture.prompt import one_of, prompt_of, readings, retokenised
from ggnb._capture.torch import capture, visit
from ggnb._core import Array, Provenance, Trace
from ggnb._core.spool import Spool
from ggnb._formats.load import load

_ON_TRUST = "The run's token ids, and the features that it was fed, are taken on trust."
_MODELS: WeakKeyDictionary[Trace, "Pretrained"] = WeakKeyDictionary()


def from_transformers(
    name_or_model: Any,
    *,
    like: Any = None,
    prompt: str | Sequence[int] | None = None,
    tokenizer: Any = None,
    trust_remote_code: bool = False,
) -> Trace:
    """Run a transformers model in f32, as a reference for `gg.compare`.

    name_or_model: a name on the Hub, with "@revision" if wanted; a folder; or a loaded model,
        which stays as it is.
    like: a Trace or Recording whose tokens to run on, generated ones included. An encoder or a
        vision tower is given the tokens, mel or pixels that the run gave its own.
    prompt: text or token ids. With `like`, it defaults to the recorded command line's prompt,
        and is tokenised again, so that `gg.compare` notices a run that was given wrong tokens.
    tokenizer: by default, the one that is stored with the model.
    trust_remote_code: allow the model's own Python code to be fetched and run.
    """
    if like is None and prompt is None:
        raise Error("from_transformers needs something to run on: like=a_trace or prompt='…'.")
    run = None if like is None else _evaluations(like)
    model = Pretrained(name_or_model, prompt, tokenizer, trust_remote_code)
    return model.run([]) if run is None else model.following(*run)


def require_torch() -> None:
    require("torch", "gg.from_transformers", "torch")


def model_behind(reference: Trace) -> "Pretrained | None":
    """The model that made a Trace, unless that has been saved and loaded since."""
    return _MODELS.get(reference)


class Pretrained:
    """A private f32 model with its tokenizer, loaded before the tokens to run it on are known."""

    def __init__(
        self,
        name_or_model: Any,
        prompt: str | Sequence[int] | None = None,
        tokenizer: Any = None,
        trust_remote_code: bool = False,
    ) -> None:
        if isinstance(tokenizer, str | os.PathLike):
            raise Error("from_transformers: tokenizer= takes AutoTokenizer.from_pretrained(name).")
        require_torch()
        transformers = require("transformers", "gg.from_transformers", "torch")
        with _quiet(transformers):
            loaded = load_model(transformers, name_or_model, trust_remote_code)
            self.tokenizer = tokenizer or _tokenizer(transformers, loaded.source)
        self.model, self.source, self.notes = loaded
        source = self.source.name
        self.prompt, self.feed = prompt, Feed()
        on_the_hub = source and not Path(source).exists()
        self.title = Path(source).name if on_the_hub else type(self.model).__name__

    def like(self, run: Any) -> Trace:
        """The reference for a run's tokens."""
        return self.following(*_evaluations(run))

    def following(self, like: Any, traces: Sequence[Trace]) -> Trace:
        """The same, given the run's evaluations."""
        notes: tuple[str, ...] = ()
        if has_front(self.model) and (found := first_pass(traces)):
            try:
                return self._staged(found)
            except Error as error:
                if self.model.config.is_encoder_decoder:
                    raise
                notes = (f"The reference was run on the text alone. With the run's image, {error}",)
        trace = self.run(_passages(like, traces))
        trace.about.notes += notes
        return trace

    def _staged(self, found: FirstPass) -> Trace:
        """The reference for a run's first image or encoder input, and the tokens that follow."""
        source, passage, ids = found
        known = Provenance(prompt_length=max(len(ids), 1))
        notes: tuple[str, ...] = (_ON_TRUST,)
        if passage:
            right, length, notes = _tokens([passage], self.prompt, self.tokenizer, [])
            source = FrontInput(np.array(right), 0)
            known = Provenance(prompt_length=length, token_texts=self._texts(right))
        refusals = []
        for feed in feeds_for(self.model, source):
            some, model = ids[: feed.readable(ids, self._size)], self._with(feed)
            if not some or (isinstance(feed, Pictured) and min(some) >= 0):
                some = feed.opening(source)
            if isinstance(feed, Patched):
                known = Provenance()  # without a prompt, positions are not held to a count
            try:
                return model.captured(some, known, notes)
            except Error as error:
                refusals.append(error)
        kind = "token ids" if passage else f"features of shape {source.values.shape}"
        raise refusals[0] if refusals else Error(f"{self.title} does not take the run's {kind}.")

    def after(self, sources: Sequence[FrontInput]) -> "Pretrained":
        """The decoder that follows these passes of its encoder or vision tower."""
        return self._with(self.feed.after(sources))

    def front(self, source: FrontInput) -> Trace:
        """The reference for another image or encoder input."""
        return self.after([source]).captured(self.feed.opening(source), Provenance(), ())

    def run(self, runs: list[Passage]) -> Trace:
        chats: list[Chat] = []
        ids, length, note = _tokens(runs, self.prompt, self.tokenizer, chats)
        size = self._size
        if not ids or self.readable(ids) < len(ids):
            wrong = next((f"id {id}" for id in ids if not 0 <= id < size), "no tokens")
            raise Error(f"from_transformers: got {wrong}, but the model's ids are 0 to {size - 1}.")
        known = Provenance(prompt_length=length, token_texts=self._texts(ids))
        known = known._replace(chats=[chat.saved() for chat in chats] or None)
        if self.model.config.is_encoder_decoder and has_front(self.model):
            source = FrontInput(np.array(ids), 0)
            for feed in feeds_for(self.model, source):
                return self._with(feed).captured(feed.opening(source), known, note)
        return self.captured(ids, known, note)

    def captured(self, ids: list[int], known: Provenance, notes: tuple[str, ...]) -> Trace:
        """One forward pass, with what its feed adds to these ids."""
        inputs, notes = self.feed.keywords(ids), (*self.notes, *notes)
        trace = capture(self.model, (), inputs, title=self.title, known=known, notes=notes)
        _MODELS[trace] = self
        return trace

    def _with(self, feed: Feed) -> "Pretrained":
        other = copy.copy(self)
        other.feed = feed
        return other

    def _texts(self, ids: Sequence[int]) -> list[str] | None:
        return None if self.tokenizer is None else [self.tokenizer.decode([id]) for id in ids]

    def chats(self, run: Passage) -> list[Chat]:
        """What `run` would find of the chat template in this sequence."""
        found: list[Chat] = []
        _tokens([run], self.prompt, self.tokenizer, found)
        return found

    def readable(self, ids: Sequence[int]) -> int:
        """How many ids come before the first that the model does not have."""
        return self.feed.readable(ids, self._size)

    def activations(self, passes: Sequence[tuple[list[int], list[int]]]) -> dict[str, Array]:
        """By name, a row for each chosen token. A pass is its ids, and the positions chosen."""
        axes, total = self._token_axes, sum(len(chosen) for _, chosen in passes)
        found: dict[str, Array] = {}
        filled: Counter[str] = Counter()
        spool = Spool()

        def see(count: int, chosen: list[int], name: str, array: Array) -> None:
            axis = axes.get(name)
            if axis is None or axis >= array.ndim or array.shape[axis] != count:
                return
            rows = np.moveaxis(array, axis, 0)[chosen]
            if name not in found:
                found[name] = spool.copy(np.broadcast_to(0, (total, *rows.shape[1:])), rows.dtype)
            if found[name].shape[1:] == rows.shape[1:]:
                found[name][filled[name] : filled[name] + len(rows)] = rows
                filled[name] += len(rows)

        for ids, chosen in passes:
            self._visit(ids, functools.partial(see, self.feed.length(ids), chosen))
        return {name: array for name, array in found.items() if filled[name] == total}

    @functools.cached_property
    def _size(self) -> int:
        return int(self.model.get_input_embeddings().weight.shape[0])

    @functools.cached_property
    def _token_axes(self) -> dict[str, int]:
        """Of each activation that has one, the axis that grows from two tokens to three."""
        two, three, found = self._shapes([0] * 2), self._shapes([0] * 3), {}
        for name, shape in two.items():
            for axis in (axis for axis, n in enumerate(shape) if n == 2):
                if three.get(name) == (*shape[:axis], 3, *shape[axis + 1 :]):
                    found[name] = axis
        return found

    def _shapes(self, ids: list[int]) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        self._visit(ids, lambda name, array: shapes.update({name: array.shape}))
        return shapes

    def _visit(self, ids: list[int], see: Callable[[str, Array], None]) -> None:
        visit(self.model, self.feed.keywords(ids), self.title, see)


def _evaluations(like: Any) -> tuple[Any, list[Trace]]:
    """`like`, loaded if it is a path, and all the evaluations of its run."""
    if isinstance(like, str | os.PathLike):
        trace = load(like)
        like = trace.about.recording or trace
    if isinstance(like, Trace):
        later = like.about.recording or ()
        rest = without_warmups(later, range((like.evaluation or 0) + 1, len(later)))
        traces = [*history(like), *rest]
    elif isinstance(like, Sequence) and all(isinstance(t, Trace) for t in like[-1:]):
        traces = without_warmups(like, range(len(like)))
    else:
        raise Error(f"from_transformers: like= is a Trace or Recording, not {type(like).__name__}.")
    return like, traces


def _passages(like: Any, traces: Sequence[Trace]) -> list[Passage]:
    found = passages(map(Lines().follow, traces))
    if found := [run for run in found if any(step.trace is like for step in run.steps)] or found:
        return found
    for trace in traces:
        if ids := token_ids(trace):  # whatever came before them is not known
            return [Passage([Step(trace, 0, ids)], ids)]
    raise Error("from_transformers: like= holds no token ids. Give prompt= in its place.")


def _tokens(
    runs: list[Passage], prompt: str | Sequence[int] | None, tokenizer: Any, chats: list[Chat]
) -> tuple[list[int], int, tuple[str, ...]]:
    """The ids to run on, how many of them are the prompt, and a note if they are taken on trust.

    chats: gets what is found of the run's chat template.
    """
    if prompt is not None and not isinstance(prompt, str):
        try:
            ids = [operator.index(id) for id in prompt]
        except TypeError:
            raise Error("from_transformers: prompt= is text, or a list of token ids.") from None
        run = nearest(runs, ids).ids if runs else []
        return run if run[: len(ids)] == ids else ids, len(ids), ()
    if prompt is not None and tokenizer is None:
        raise Error(
            "from_transformers: the model has no tokenizer to read the prompt with. "
            "Pass tokenizer=, or give the prompt as token ids."
        )
    if not runs:
        ids = tokenizer(prompt)["input_ids"]
        return ids, len(ids), ()
    command = Provenance.of(runs[0].steps[0].trace.metadata).command
    known = prompt_of(command, prompt)
    if tokenizer is not None:
        known = known and one_of(tokenizer, known, runs)
        passage = nearest(runs, readings(tokenizer, known)[0] if known else [])
        options = chat_options(passage.steps[0].trace.metadata)
        judged = judge_chat(tokenizer, passage.batches, known, options)
        chats += judged.chats
        if judged.length is not None:
            return judged.ids, judged.length, ()
        if known and (found := retokenised(tokenizer, known, passage)):
            return *found, ()
    passage = nearest(runs, [])
    lacking = "prompt" if tokenizer is not None else "tokenizer"
    note = f"The run's token ids are taken on trust, since the {lacking} is not known."
    return passage.ids, passage.prompt_length, (note,)


def _tokenizer(transformers: Any, source: Source) -> Any:
    if not source.name:
        return None
    try:
        found = source.load(transformers.AutoTokenizer)
    except Exception:  # the model is usable without one
        return None
    # Without its files, a tokenizer is made up of its special tokens alone.
    return found if len(found) > len(found.all_special_ids) + 1 else None


@contextlib.contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    """No progress bars: they would end up in a notebook's output, different on each run."""
    logging = transformers.utils.logging
    enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if enabled:
            logging.enable_progress_bar()
