"""Weights sharded over a mesh. JAX fixes its devices at start-up, so these run in new processes."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("sharded.py")


def reports(*argument_lists, script=SCRIPT):
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)  # for `support`
    processes = [
        subprocess.Popen([sys.executable, script, *given], stdout=subprocess.PIPE, env=environment)
        for given in argument_lists
    ]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes)
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def check(report, share):
    assert report["used"] <= 1  # of what rounding explains
    assert report["held"] == [share] * 4  # of each weight's bytes, on this process's devices
    assert report["transfer"] <= report["count"] == 1001 * 2 * 3  # only activations travel
    assert "ids holds the index 1001" in report["refusal"]


@pytest.mark.slow
def test_four_devices():
    check(*reports([]), share=1)


@pytest.mark.slow
def test_loops_and_the_function_of_to_jax_on_a_mesh():
    reports([], script=SCRIPT.with_name("transformed.py"))


@pytest.mark.slow
def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    for report in reports([address, "0"], [address, "1"]):
        check(report, share=0.5)
