"""In a purely recurrent model, each sequence goes on from its own state, and a new one from none.

Such a graph has neither positions nor sequences, so this is judged by what the program asked for.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

from ggnb._analysis import caches
from ggnb._analysis.contexts import Batch, State
from ggnb._analysis.memory import Token
from ggnb._core.request import Part, Request
from ggnb._diagnose.check.ledger import Cause, CheckLedger
from ggnb._diagnose.check.run.wording import called, origin
from ggnb._diagnose.kinds import CheckKind as Kind

_REMEMBERED = 2**12  # parts; far more than llama.cpp has sequences
_UNSEEN = (
    "A recurrent model's graphs do not show that. Record every evaluation of a program that is "
    "linked to llama.cpp dynamically (ctypes passes the recorder by), or run one sequence alone."
)
_ONE = "The recurrent state is taken to be that of one sequence, which could not be checked."
_TRUSTED = "A recurrent state that was restored is taken to be that of its sequence."


class End(NamedTuple):
    """How far a part has been evaluated."""

    token: Token
    position: int
    sequence: int  # the program's number for it


class States:
    def __init__(self, ledger: CheckLedger) -> None:
        self._ledger = ledger
        self._ends: OrderedDict[int, End] = OrderedDict()  # by part
        self._done: Counter[int] = Counter()  # tokens, by part of the current request
        self._due: Request | None = None  # its next step
        self._sequences: set[int] = set()  # two at most

    def judge(self, batch: Batch) -> Iterator[Cause]:
        if batch.sights or not batch.states:
            return
        some = caches.states(batch.trace.graph)
        if not all(batch.trace.store.has(cache.read) for cache in some):
            return  # which the report counts as unchecked
        parts, each = self._parts(batch.trace.about.request), len(batch.tokens) // len(batch.states)
        faults, ends = [], {}
        for state in batch.states:
            tokens = batch.tokens[state.row : state.row + each]
            ids = [token.id for token in tokens]
            fitting = [p for p in parts if p.tokens[self._done[p.number] :][:each] == ids]
            if not fitting:
                self._unseen(tokens[0])
                continue
            # Sequences that are given the same tokens can be told apart only by their states.
            part = min(fitting, key=lambda part: self._fault(batch, state, part) is not None)
            parts.remove(part)
            faults.append(self._fault(batch, state, part))
            if part.positions[self._done[part.number]] and self._before(part) is None:
                self._note(_TRUSTED)
            self._done[part.number] += each
            position = part.positions[self._done[part.number] - 1]
            ends[part.number] = End(tokens[-1], position, part.sequences[0])
        self._ends.update(ends)
        while len(self._ends) > _REMEMBERED:
            self._ends.popitem(last=False)
        if fault := next(filter(None, faults), None):
            cause = Cause(batch.trace, Kind.WRONG_STATE, [some[0].leaf], *fault, root="state")
            cause.repeats = [cache.leaf for cache in some]
            yield cause

    def _parts(self, request: Request | None) -> list[Part]:
        """None of a request of which an earlier evaluation was left out."""
        if request is None or (request.step and request != self._due):
            return []
        if not request.step:
            self._done.clear()
        self._due = request._replace(step=request.step + 1)
        return list(request.parts)

    def _before(self, part: Part) -> End | None:
        """What the part's next token follows, unless that was restored, moved or not recorded."""
        done = self._done[part.number]
        number = part.number if done else part.after
        end = None if number is None else self._ends.get(number)
        return end if end and end.position == part.positions[done] - 1 else None

    def _fault(self, batch: Batch, state: State, part: Part) -> tuple[str, str] | None:
        trace, position = batch.trace, part.positions[self._done[part.number]]
        empty = len(state.empty) == len(caches.states(trace.graph))
        token = called(trace, batch.tokens[state.row], position)
        start = f"{token} of sequence {part.sequences[0]} starts from"
        if position == 0:
            text = f"{start} {self._left(batch, state)}, though it begins the sequence."
            return None if empty else (text, "Zero the state of a sequence that begins.")
        end = self._before(part)
        if end is None or (state.token and state.token.context == end.token.context):
            return None
        found = "an empty recurrent state" if empty else self._left(batch, state)
        text = f"{start} {found}, though it continues {called(trace, end.token, end.position)}."
        return (
            text,
            "Check which cell's state each sequence is given, and what clears or copies it.",
        )

    def _left(self, batch: Batch, state: State) -> str:
        end = next((end for end in self._ends.values() if end.token is state.token), None)
        if end is None:
            return f"the recurrent state that was in cell {state.cell}"
        who = f"{called(batch.trace, end.token, end.position)} of sequence {end.sequence}"
        return f"the recurrent state that {who} left ({origin(end.token)})"

    def _unseen(self, token: Token) -> None:
        if len(self._sequences) <= 1:
            self._sequences.add(token.sequence)
        if len(self._sequences) == 1:
            self._note(_ONE)
            return
        if _ONE in self._ledger.notes:
            self._ledger.notes.remove(_ONE)
        missing = "whether each sequence starts from its own recurrent state could not be checked"
        self._ledger.incomplete(missing, _UNSEEN)

    def _note(self, note: str) -> None:
        if note not in self._ledger.notes:
            self._ledger.notes.append(note)
