"""Which token of the reference each token of a run is, and why some have none."""

from collections import Counter
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from ggnb._analysis import caches, topology
from ggnb._analysis.contexts import Batch, Contexts, Sight
from ggnb._analysis.layers import layers
from ggnb._analysis.masks import hidden
from ggnb._analysis.memory import Token
from ggnb._analysis.token_rows import logits_of, token_rows
from ggnb._analysis.tokens import token_ids
from ggnb._core import Trace
from ggnb._core.progress import progress
from ggnb._diagnose.subject import Subject
from ggnb._diagnose.tool import in_turn


class Alone(Enum):
    """Why a token has no partner."""

    PARTED = "the two runs generated different tokens"
    SAMPLED = "the two runs sampled different tokens"
    PROMPT = "the two runs were given different tokens"
    POSITIONS = "the two runs gave their tokens different positions"
    BEYOND = "the reference did not evaluate these tokens"
    SHIFTED = "a context shift left the two runs with different contexts"
    SIGHT = "its tokens see other tokens than in the reference"


class View(NamedTuple):
    """What a token sees in one pool of caches, in brief."""

    layers: frozenset[int | None]
    tokens: int
    first: int  # position
    last: int
    positions: int  # a hash
    contexts: int  # a hash; 0 if some tokens are not known
    bias: float  # the sum of the mask's values, which are distances under ALiBi
    shifted: bool


class Place(NamedTuple):
    """A token as a run evaluated it."""

    token: Token
    number: int  # counts the traces of its run
    row: int
    predicts: bool  # whether its logits were computed
    views: Sequence[View]
    cells: Sequence[int]


def places_in(batch: Batch, number: int) -> list[Place]:
    """Ask before the next evaluation is followed."""
    trace, logits = batch.trace, logits_of(batch.trace.graph)
    outputs = set(token_rows(trace.graph)[logits].tokens(trace.store) if logits else ())
    views = [_views(trace, sight) for sight in batch.sights]
    cells = [sight.cells.tolist() for sight in batch.sights]
    return [
        Place(token, number, row, row in outputs, [v[row] for v in views], [c[row] for c in cells])
        for row, token in enumerate(batch.tokens)
    ]


def _views(trace: Trace, sight: Sight) -> list[View]:
    memory, pool, graph = sight.memory, sight.pool, trace.graph
    within = frozenset(layers(graph)[graph.index.of[cache.write]] for cache in pool.caches)
    mask = trace.store.strided(pool.mask).numpy()[:, 0, : pool.tokens // pool.mask.ne[3]]
    biases = np.where(hidden(mask), 0, mask).sum(axis=-1, dtype=float).reshape(-1)
    unknown = np.zeros(len(memory.positions), bool)
    unknown[[cell for cell, token in memory.tokens.items() if token.id is None]] = True
    found = []
    for cells, bias in zip(sight.seen, biases.tolist(), strict=True):
        positions = np.sort(memory.positions[cells])
        first, last = positions[[0, -1]].tolist() if len(cells) else (0, 0)
        contexts = 0 if unknown[cells].any() else int(memory.contexts[cells, 0].sum())
        hashes, shifted = (hash(positions.tobytes()), contexts), bool(memory.moved[cells].any())
        found.append(View(within, len(cells), first, last, *hashes, bias, shifted))
    return found


def is_generated(place: Place | None, parent: Place | None) -> bool:
    """Whether a token came after logits from which it could have been sampled, and has its own."""
    if place is None or parent is None:
        return False
    return place.predicts and parent.predicts and parent.number < place.number


class Sort(Enum):
    """What an evaluation is. Any but the first is compared whole, with the next of its sort."""

    SEQUENCES = auto()  # its tokens go into caches
    TOKENS = auto()  # they do not, as in an encoder, where each also depends on the later ones
    SHIFT = auto()
    OTHER = auto()


def sort_of(trace: Trace) -> Sort:
    if token_ids(trace):
        return Sort.SEQUENCES if topology.caches(trace.graph) else Sort.TOKENS
    return Sort.SHIFT if caches.shifts(trace.graph) else Sort.OTHER


class Lineages:
    """Tells the tokens that follow one of unknown id, as in an image or a restored cache."""

    def __init__(self) -> None:
        self._vague: dict[int, bool] = {}  # by context

    def __contains__(self, token: Token) -> bool:
        return token.context in self._vague

    def add(self, token: Token) -> list[Token]:
        """Gives the tokens up to this one that are new, in order."""
        new: list[Token] = []
        last: Token | None = token
        while last and last not in self:
            new.append(last)
            last = last.parent
        for entry in reversed(new):
            after = entry.parent is not None and self.is_vague(entry.parent)
            self._vague[entry.context] = after or entry.id is None
        return new[::-1]

    def is_vague(self, token: Token) -> bool:
        return self._vague[token.context]


class Reference:
    """The reference's tokens, by context. Its traces are read again when they are needed."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.places: dict[Token, Place] = {}
        self.batches: dict[int, list[Place]] = {}  # by number
        self.numbers: dict[Sort, list[int]] = {sort: [] for sort in Sort}
        self.lineages = Lineages()
        self._by_context: dict[int, Place] = {}
        self._by_position: dict[tuple[int | None, int], list[Place]] = {}
        self._children: dict[int | None, list[Token]] = {}  # by the parent's context
        self._read = 0  # the number of the trace that was read last
        contexts = Contexts()
        traces = map(self.trace, progress(range(len(subject)), "reference"))
        for number, trace in enumerate(in_turn(traces)):
            self.batches[number] = places_in(contexts.follow(trace), number)
            self.numbers[sort_of(trace)].append(number)
        # An encoder's tokens are not those of the decoder that follows it.
        encoders = set(self.numbers[Sort.TOKENS] if self.numbers[Sort.SEQUENCES] else ())
        for number, places in self.batches.items():
            if number not in encoders:
                for place in places:
                    self._enter(place)

    def _enter(self, place: Place) -> None:
        token = place.token
        for new in self.lineages.add(token):
            self._children.setdefault(new.parent.context if new.parent else None, []).append(new)
        self.places[token] = place
        self._by_position.setdefault((token.id, token.position), []).append(place)
        if place.predicts > self._by_context.setdefault(token.context, place).predicts:
            self._by_context[token.context] = place

    def trace(self, number: int) -> Trace:
        if number != self._read:
            self._read = number
            self.subject.forget_before(self.subject.numbers[number])
        return self.subject.source[self.subject.numbers[number]]

    def place(self, token: Token | None) -> Place | None:
        """Where a token with this context was evaluated."""
        return self._by_context.get(token.context) if token else None

    def partner(self, token: Token, is_vague: bool) -> Place | None:
        """By context; or by id and position, where either run's context is not fully known."""
        like = self._by_position.get((token.id, token.position), [])
        loose = (place for place in like if is_vague or self.lineages.is_vague(place.token))
        return self.place(token) or next(loose, None)

    def children(self, token: Token | None) -> list[Token]:
        """What follows this context. None stands for the start of a sequence."""
        return self._children.get(token.context if token else None, [])

    def prompt_end(self, token: Token) -> Token:
        """The last token that was given, and not generated, from this one on."""
        while after := self.children(token):
            if is_generated(self.place(after[0]), self.place(token)):
                break
            token = after[0]
        return token


class Departure(NamedTuple):
    """The first token of a sequence that the reference does not have."""

    token: Token
    why: Alone
    parent: Token | None  # the reference's
    rivals: Sequence[Token]  # what the reference has instead


class Partners:
    """Takes a run's tokens in order.

    why_parted: for a token and its rival, if both look generated.
    """

    def __init__(self, reference: Reference, why_parted: Callable[[Token, Token], Alone]) -> None:
        self.reference, self.why_parted = reference, why_parted
        self.paired = 0
        self.alone: Counter[Alone] = Counter()
        self.reached: set[int] = set()  # the reference's contexts
        self._lineages = Lineages()
        self._fates: dict[int, Token | Departure] = {}  # by context: the partner, or why none
        self._outputs: dict[int, Place] = {}  # by context, the tokens with logits

    def take(self, place: Place) -> Place | Departure:
        """Its partner, or where its sequence left the reference's."""
        token = place.token
        for new in self._lineages.add(token):
            self._fates[new.context] = self._fate(new, place if new is token else None)
        if place.predicts:
            self._outputs[token.context] = place._replace(views=())
        fate = self._fates[token.context]
        if isinstance(fate, Departure):
            self.alone[fate.why] += 1
            return fate
        self.reached.add(fate.context)
        if partner := self.reference.place(fate):
            self.paired += 1
            return partner
        self.alone[Alone.BEYOND] += 1
        return Departure(token, Alone.BEYOND, None, ())

    def leave(self, why: Alone) -> None:
        """Count a token for which no partner is looked for."""
        self.alone[why] += 1

    def drop(self, why: Alone) -> None:
        """Count a token that has a partner as if it had none."""
        self.paired -= 1
        self.alone[why] += 1

    def was_generated(self, place: Place) -> bool:
        parent = place.token.parent
        return is_generated(place, self._outputs.get(parent.context) if parent else None)

    def _outruns_prompt(self, token: Token, before: Token) -> bool:
        """Whether the reference asks for logits after `before`, while the run's prompt goes on."""
        end, earlier = self.reference.place(before), self.reference.place(before.parent)
        if end is None or not end.predicts or is_generated(end, earlier):
            return False
        return token.parent is not None and token.parent.context not in self._outputs

    def _fate(self, token: Token, place: Place | None) -> Token | Departure:
        reference, is_vague = self.reference, self._lineages.is_vague(token)
        before = self._fates[token.parent.context] if token.parent else None
        if isinstance(before, Departure) and before.rivals:
            return before
        if token in reference.lineages:
            self.reached.add(token.context)
            return token
        if partner := reference.partner(token, is_vague):
            return partner.token
        if isinstance(before, Departure):
            return before
        rivals = reference.children(before)
        if not rivals and before and self._outruns_prompt(token, before):
            return Departure(token, Alone.PROMPT, before, ())
        if not rivals or token.id is None or any(rival.id is None for rival in rivals):
            return Departure(token, Alone.BEYOND, before, ())
        other = reference.place(rivals[0])
        views = [view for side in (place, other) if side for view in side.views]
        if rivals[0].position != token.position and any(view.shifted for view in views):
            return Departure(token, Alone.SHIFTED, before, rivals)
        sampled = place and self.was_generated(place) and rivals[0].id != token.id
        if sampled and is_generated(other, reference.place(before)):
            return Departure(token, self.why_parted(token, rivals[0]), before, rivals)
        return Departure(token, Alone.PROMPT, before, rivals)
