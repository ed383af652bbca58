import platform

import pytest

from ggnb import _native
from support import native_builds

_EMULATED = ["arm-baseline", "arm-neon"] if platform.machine() == "x86_64" else []


@pytest.fixture(scope="session")
def drivers():
    """Gives the emulated driver for a target, which is started once."""
    started, command = {}, []

    def driver(target):
        command[:] = command or native_builds.arm_driver()
        if target not in started or started[target].process.poll() is not None:
            started[target] = native_builds.Driver(command, target)
        return started[target]

    yield driver
    for one in started.values():
        one.close()


@pytest.fixture(params=[*_native.targets(), *_EMULATED])
def target(request, drivers, monkeypatch):
    """Sends all native work to one instruction set; the Arm ones run under emulation."""
    if request.param in _EMULATED:
        drivers(request.param.removeprefix("arm-")).patch(monkeypatch, _native)
    else:
        _native.use_target(request.param)
    yield request.param
    _native.use_target(_native.targets()[-1])
