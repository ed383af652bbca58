import os
import signal

import hypothesis
import pytest

from support import needs, skips

# Tests run side by side. OpenMP's threads, in ggml and torch, would spin on each other's cores.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's spin whatever the policy

# A shell starts background jobs with Ctrl-C ignored, which the programs under test would inherit.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--exhaustive",
        action="store_true",
        help="run every model and many more fuzzing cases, not the quick subsets",
    )
    parser.addoption("--fast", action="store_true", help="leave out the slow tests")


def pytest_configure(config):
    needs.fast = config.getoption("--fast")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--exhaustive"):
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow"):
        needs.slow()


def pytest_terminal_summary(terminalreporter):
    if skipped := terminalreporter.stats.get("skipped"):
        terminalreporter.section("skipped")
        terminalreporter.line(skips.summary(skipped))


@pytest.fixture(scope="session")
def exhaustive(request):
    return request.config.getoption("--exhaustive")


# JAX compiles each graph, which takes far longer than running it.
@pytest.fixture(params=["reference", pytest.param("jax", marks=pytest.mark.slow), "native"])
def backend(request):
    return request.param
