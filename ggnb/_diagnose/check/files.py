"""What is wrong with a file itself: what ggml's loader refuses, and damaged entries."""

from dataclasses import dataclass

from ggnb._core import LEAF, Trace, counted
from ggnb._core.unchecked import Unchecked
from ggnb._diagnose.findings import Fault, Ledger
from ggnb._diagnose.kinds import CheckKind
from ggnb._formats.leaves import Leaves

_BEFORE_ALL = (False, -2)  # as `CheckLedger` ranks


@dataclass(eq=False)
class _OfKeys(Fault):
    """Keys are no tensors, so their repeats are counted here."""

    others: int = 0

    def absorb(self, repeat: Fault) -> None:
        self.others += 1

    def message(self) -> str:
        return self.text + (f" So too in {counted(self.others, 'other')}." if self.others else "")


def enter_flaws(ledger: Ledger, trace: Trace) -> None:
    if not isinstance(trace.store, Leaves):
        return
    for name, reason in trace.store.left_out.items():
        ledger.unchecked.append(Unchecked(name, LEAF, reason))
    for flaw in trace.store.flaws:
        if flaw.is_tolerated:
            ledger.notes.append(flaw.text)
            continue
        culprits = [] if flaw.tensor is None else [trace.store.leaf(flaw.tensor)]
        words = trace, CheckKind.BAD_FILE, culprits, flaw.text, flaw.fix
        kind = Fault if culprits else _OfKeys
        fault = kind(*words, title=flaw.title, key=flaw.key, rank=_BEFORE_ALL)
        ledger.add((CheckKind.BAD_FILE, flaw.title, kind), fault)
