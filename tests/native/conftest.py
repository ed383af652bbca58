import functools
import platform

import pytest

from ggnb import _native
from support import native_builds

_IS_X86 = platform.machine() == "x86_64"


def _through_simde(config):
    """The x86 targets that this processor lacks, and with --exhaustive the others too."""
    present = () if config.getoption("--exhaustive") else _native.targets()
    return [name for name in ("avx2", "avxvnni", "avx512") if _IS_X86 and name not in present]


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        simde = [f"simde-{name}" for name in _through_simde(metafunc.config)]
        arm = ["arm-baseline", "arm-neon"] if _IS_X86 else []
        metafunc.parametrize("target", [*_native.targets(), *simde, *arm], indirect=True)


@pytest.fixture(scope="session")
def drivers(pytestconfig):
    """Gives the driver for an emulated target, which is started once."""
    commands = {
        "arm": functools.cache(native_builds.arm_driver),
        "simde": functools.cache(lambda: native_builds.simde_driver(_through_simde(pytestconfig))),
    }
    started = {}

    def driver(target):
        if target not in started or started[target].process.poll() is not None:
            build, name = target.split("-")
            started[target] = native_builds.Driver(commands[build](), name)
        return started[target]

    yield driver
    for one in started.values():
        one.close()


@pytest.fixture
def target(request, drivers, monkeypatch):
    """Sends all native work to one instruction set, which is emulated if need be."""
    if request.param in _native.targets():
        _native.use_target(request.param)
    else:
        drivers(request.param).patch(monkeypatch, _native)
    yield request.param
    _native.use_target(_native.targets()[-1])
