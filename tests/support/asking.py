"""A widget's session, asked as its browser would ask."""

import json

import numpy as np

import ggnb as gg
from ggnb._widgets.handlers import answer


def ask(session, method, **args):
    reply, buffers = answer(session, {"id": "a", "method": method, "args": args})
    reply = json.loads(json.dumps(reply, allow_nan=False))
    if "error" in reply:
        raise gg.Error(reply["error"])
    if buffers:
        assert len(buffers[0]) < 256_000
        reply["result"]["data"] = np.frombuffer(buffers[0], f"f{reply['width']}")
    return reply["result"]


def numbers(session, name):
    found, start = [], 0
    while start is not None:
        reply = ask(session, "metric", name=name, start=start)
        found, start = [*found, *reply["data"]], reply["next"]
    return found
