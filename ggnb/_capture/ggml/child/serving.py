"""Answers the parent's requests. A message is two lengths, marshalled values, and raw bytes."""

import ctypes as c
import marshal
import os
import resource
import struct
from typing import Any

from .calls import Refusal, call
from .device import Device
from .graphs import Graphs

FRAME = struct.Struct("<QQ")

_SET_DEATH_SIGNAL, _SIGKILL = 1, 9


def main(requests: str, replies: str) -> None:
    """The arguments are the paths of two pipes."""
    call("prctl", _SET_DEATH_SIGNAL, _SIGKILL)  # a kernel that hangs must not outlive ggnb
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with open(requests, "rb") as incoming, open(replies, "wb") as outgoing:
        _serve(incoming, outgoing)
    os._exit(0)  # a driver's own clean-up may crash, and nothing needs it


def _serve(requests: Any, replies: Any) -> None:
    """The first request starts the device."""
    graphs: Graphs | None = None
    reply: Any = None
    while True:
        raw = reply if isinstance(reply, c.Array) else b""
        values = marshal.dumps(None if isinstance(reply, c.Array) else reply)
        replies.writelines([FRAME.pack(len(values), len(raw)), values, raw])
        replies.flush()
        if not (frame := requests.read(FRAME.size)):
            return
        length, size = FRAME.unpack(frame)
        method, *arguments = marshal.loads(requests.read(length))
        if size:
            arguments.append(requests.read(size))
        try:
            if graphs is None:
                graphs = Graphs(Device(*arguments))
                reply = graphs.device.describe()
            else:
                reply = getattr(graphs, method)(*arguments)
        except Refusal as refusal:
            reply = {"refusal": str(refusal)}
