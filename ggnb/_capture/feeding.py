"""What a transformers model is called with, so that it computes what a run's decoder did."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ggnb._analysis.lines import passages
from ggnb._analysis.stages import DECODER, FrontInput, Stages, embedding_id, embedding_of
from ggnb._analysis.tokens import Passage, Step
from ggnb._core import Array, Error, Trace

IDS, DECODER_IDS, PIXELS = "input_ids", "decoder_input_ids", "pixel_values"

_MARKS = ("token_type_ids", "mm_token_type_ids")  # say which tokens are an image's
_GRID = "image_grid_thw"
_PATCHING = ("patch_size", "spatial_merge_size", "temporal_patch_size")
_IMAGE_AXES = 3


class Feed:
    """For a model that takes token ids alone."""

    def keywords(self, ids: Sequence[int]) -> dict[str, Any]:
        return {IDS: np.array([ids], np.int64)}

    def readable(self, ids: Sequence[int], size: int) -> int:
        """How many ids come before the first that a vocabulary of this size does not have."""
        return next((n for n, id in enumerate(ids) if not 0 <= id < size), len(ids))

    def length(self, ids: Sequence[int]) -> int:
        """How many tokens the model is given for these."""
        return len(ids)

    def opening(self, source: FrontInput) -> list[int]:
        """The fewest ids with which the model makes use of a source."""
        return source.ids

    def after(self, sources: Sequence[FrontInput]) -> "Feed":
        """The same, for a decoder that follows these passes of the front."""
        return self


class Encoded(Feed):
    """For an encoder-decoder: the ids are the decoder's."""

    def __init__(self, model: Any, source: FrontInput) -> None:
        self.model, self.source = model, source

    def keywords(self, ids: Sequence[int]) -> dict[str, Any]:
        values = self.source.values
        fed = values.astype(np.int64) if values.dtype.kind == "i" else values
        return {self.model.main_input_name: fed[None], DECODER_IDS: np.array([ids], np.int64)}

    def opening(self, source: FrontInput) -> list[int]:
        return [getattr(self.model.config, "decoder_start_token_id", None) or 0]

    def after(self, sources: Sequence[FrontInput]) -> Feed:
        return Encoded(self.model, sources[-1])


class Pictured(Feed):
    """For a model with a vision tower: negative ids are the rows of an image's embedding.

    by_prompt: whether the pixels have an axis of prompts before that of images.
    """

    def __init__(self, model: Any, sources: Sequence[FrontInput], by_prompt: bool) -> None:
        self.model, self.by_prompt = model, by_prompt
        self.token = image_token(model.config.to_dict()) or 0
        self.sources = {source.number: source for source in sources}

    def keywords(self, ids: Sequence[int]) -> dict[str, Any]:
        shown, rest = self._shown(ids)
        whole = np.array([[*ids, *rest]], np.int64)  # the model takes no part of an image
        found = {IDS: np.where(whole < 0, self.token, whole)}
        if shown:
            batches = (s.values.reshape(-1, *s.values.shape[-_IMAGE_AXES:]) for s in shown)
            found |= self._pixels([image for batch in batches for image in batch])
        marks = (name for name in _MARKS if name in _parameters(self.model))
        return found | dict.fromkeys(marks, (whole < 0).astype(np.int64))

    def readable(self, ids: Sequence[int], size: int) -> int:
        due: list[int] = []
        for place, id in enumerate(ids):
            if id < 0 and not due and (source := self.sources.get(embedding_of(id)[0])):
                due = source.ids[::-1]
            if id >= size or id == self.token or (id < 0 and (not due or due.pop() != id)):
                return place
        return len(ids)

    def after(self, sources: Sequence[FrontInput]) -> Feed:
        return type(self)(self.model, sources, self.by_prompt)

    def length(self, ids: Sequence[int]) -> int:
        return len(ids) + len(self._shown(ids)[1])

    def _pixels(self, images: Sequence[Array]) -> dict[str, Array]:
        return {PIXELS: np.array([images] if self.by_prompt else images)}

    def _shown(self, ids: Sequence[int]) -> tuple[list[FrontInput], list[int]]:
        """The images in order, and the ids that the last one lacks."""
        rows = [embedding_of(id) for id in ids if id < 0]
        shown = [self.sources[number] for number, row in rows if not row]
        return shown, shown[-1].ids[rows[-1][1] + 1 :] if shown else []


class Patched(Pictured):
    """For a tower that takes rows of patches and their grid. Its positions are not a count."""

    def _pixels(self, images: Sequence[Array]) -> dict[str, Array]:
        """The patches that are merged later lie together, and each is repeated as a still video."""
        config = self.model.config.vision_config
        size, merged = config.patch_size, config.spatial_merge_size
        patches, grids = [], []
        for _, height, width in (image.shape for image in images):
            if height % (size * merged) or width % (size * merged):
                raise Error(f"{width} × {height} pixels are no whole number of merged patches.")
            grids.append([1, height // size, width // size])
        for image, (_, rows, _) in zip(images, grids, strict=True):
            blocks = image.reshape(len(image), rows // merged, merged, size, -1, merged, size)
            still = blocks.transpose(1, 4, 2, 5, 0, 3, 6).reshape(-1, len(image), 1, size * size)
            patches.append(still.repeat(config.temporal_patch_size, 2).reshape(len(still), -1))
        return {PIXELS: np.concatenate(patches), _GRID: np.array(grids, np.int64)}


def has_front(model: Any) -> bool:
    """Whether an encoder or a vision tower comes before the model's decoder."""
    pictured = PIXELS in _parameters(model) and image_token(model.config.to_dict()) is not None
    return pictured or DECODER_IDS in _parameters(model)


def feeds_for(model: Any, source: FrontInput) -> list[Feed]:
    """The ways in which a model that `has_front` may want this source."""
    if DECODER_IDS in _parameters(model):
        fits = (source.values.dtype.kind == "i") == (model.main_input_name == IDS)
        return [Encoded(model, source)] if fits else []
    if source.values.ndim < _IMAGE_AXES:
        return []
    if _GRID in _parameters(model):
        known = all(hasattr(getattr(model.config, "vision_config", None), k) for k in _PATCHING)
        return [Patched(model, [source], False)] if known else []
    return [Pictured(model, [source], by_prompt) for by_prompt in (False, True)]


def image_token(config: Mapping[str, Any]) -> int | None:
    found = (config.get(key) for key in ("image_token_id", "image_token_index"))
    return next((id for id in found if isinstance(id, int)), None)


class FirstPass(NamedTuple):
    source: FrontInput
    passage: Passage | None  # if the source is tokens
    ids: list[int]  # the decoder's, until the next source


def first_pass(traces: Iterable[Trace]) -> FirstPass | None:
    stages, source, passage, followed = Stages(), None, None, []
    for stage in map(stages.follow, traces):
        if stage.part == DECODER:
            followed.append((stage.batch, stage.lines))
        elif source and stage.source is not source:
            break
        elif source is None and (source := stage.source) and stage.lines:
            ids = stage.lines[0].ids
            passage = Passage([Step(stage.batch.trace, 0, ids)], ids)
    if source is None:
        return None
    texts = [passage.ids for passage in passages(followed)]
    longest = max(texts, key=lambda ids: (embedding_id(0, 0) in ids, len(ids)), default=[])
    return FirstPass(source, passage, longest)


def _parameters(model: Any) -> Mapping[str, Any]:
    return inspect.signature(model.forward).parameters
