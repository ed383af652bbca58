"""A parameter has another value than the reference's configuration gives its key."""

from collections.abc import Iterator

from ggnb._diagnose.compare.config.effects import effects_on
from ggnb._diagnose.compare.config.keys import Status, same
from ggnb._diagnose.compare.hypotheses import Change, Failure, hypothesis, parameter_change


@hypothesis("the configuration's values", cost=5, combines=True)
def as_configured(failure: Failure) -> Iterator[Change]:
    wrong = {e.short: e.their_value for e in failure.entries if e.status is not Status.AGREES}
    for nodes in failure.groups() if wrong else ():
        for effect in effects_on(failure.replay.graph, nodes[0]):
            old, stated = nodes[0].params.get(effect.setting), wrong.get(effect.key)
            if old is not None and isinstance(stated, int | float | str):
                new = type(old)(effect.parameter(stated))
                if not same(old, new):
                    yield parameter_change(nodes, effect.setting, old, new)
