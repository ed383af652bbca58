"""Enters the GGUF keys that contradict the reference, and those that the file lacks."""

from collections.abc import Collection, Iterator, Sequence

from ggnb._core import Trace, listed
from ggnb._diagnose.compare.config import keys
from ggnb._diagnose.compare.config.effects import is_overridden
from ggnb._diagnose.compare.config.keys import WINDOW_KEY, Entry, Status
from ggnb._diagnose.compare.weights.pairing import Pairing
from ggnb._diagnose.findings import Fault, Ledger, Rank
from ggnb._diagnose.kinds import CompareKind as Kind

# Without one of these, llama.cpp leaves a step out, unless an architecture has it built in.
_STEPS = (
    *("attention.scale", "attention.clamp_kqv", "attention.max_alibi_bias", WINDOW_KEY),
    *("embedding_scale", "residual_scale", "logit_scale"),
    *("attn_logit_softcapping", "final_logit_softcapping"),
    *("expert_weights_scale", "expert_group_count"),
)


def enter_keys(
    ledger: Ledger, trace: Trace, entries: Sequence[Entry], rank: Rank, told: Collection[str] = ()
) -> None:
    """told: the keys that other findings speak of."""
    ledger.tables["hyperparameters"] = keys.table(entries)
    for entry in (entry for entry in entries if entry.key not in told):
        if entry.status is Status.CONTRADICTS and is_overridden(trace.graph, entry):
            ledger.notes.append(f"{entry}. This graph has the right value all the same.")
        elif entry.status is Status.CONTRADICTS:
            fault = Fault(trace, Kind.HYPERPARAMETER, [], f"{entry}.", entry.fix, key=entry.key)
            ledger.add(entry.key, fault).rank = rank
        elif entry.status is Status.UNSURE and entry.key == entry.their_key:
            ledger.notes.append(f"{entry}.")


def lacking(trace: Trace, entries: Sequence[Entry], pairing: Pairing) -> list[Entry]:
    """The steps that the configuration states, and that neither a key nor a weight has."""
    context = keys.own_keys(trace.metadata)[1].get("context_length")
    folded = [scale for pair in pairing.pairs.values() for scale in pair.needed.scales]

    def matters(entry: Entry) -> bool:
        value = entry.their_value
        if entry.short == WINDOW_KEY:
            return value > 0 and (not isinstance(context, int) or value < context)
        return bool(value) and not any(keys.same(value, scale) for scale in (1, *folded))

    missing = (e for e in entries if e.value is None and e.key != e.their_key)
    return [e for e in missing if e.short in _STEPS and _is_number(e.their_value) and matters(e)]


def named(entries: Sequence[Entry]) -> str:
    def each() -> Iterator[str]:
        return (f"{entry.their_key} ({entry.their_value})" for entry in entries)

    return f"the file has no key for the reference's {listed(each())}"


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)
