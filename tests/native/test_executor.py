"""Memory, errors, threads, signals and forks."""

import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ggnb as gg
from ggnb import _native, ops
from ggnb._backends.plan import Options, Plan
from ggnb._backends.run import execute
from ggnb._core.strided import as_bytes
from ggnb._core.value import strided_of
from ggnb.ops._op import OPS

# `endless` is one node of 2^46 multiplications, whose operands are one row, repeated.
PRELUDE = """
import os, signal, threading, numpy as np, ggnb as gg
from ggnb import ops
rows = ops.view(ops.tensor(np.ones(2**22)), (2**22, 2**12), nb=(4, 0))
endless = ops.mul_mat(rows, ops.view(rows, (2**22, 2, 2**11), nb=(4, 0, 0)))
x = ops.tensor(np.ones((200, 200)))
works = lambda: gg.run(ops.mul_mat(x, x), threads=3)[0].stats.min == 200
"""


def in_new_process(code):
    source = PRELUDE + textwrap.dedent(code)
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().split()


def test_every_op_that_computes_has_a_kernel():
    assert set(_native.kernels()) == {name for name, op in OPS.items() if op.formula}


def test_a_later_run_reuses_memory_only_once_it_is_let_go():
    graph = gg.Graph(ops.scale(ops.input("x", ne=(4096,)) + 1, 2.0).named("y"))

    def buffer(value):
        return strided_of(gg.run(graph, {"x": np.full(4096, value)}, keep="y")["y"]).buffer

    first, second = buffer(1.0), buffer(2.0)
    assert [b.view(np.float32)[0] for b in (first, second)] == [4, 6]
    assert not first.flags.writeable
    address = second.ctypes.data
    del second
    assert buffer(3.0).ctypes.data == address
    assert first.view(np.float32)[0] == 4


@pytest.mark.parametrize("keep", [None, "last", "v0", "v1"])
def test_a_write_changes_no_version_that_is_still_wanted(keep):
    cache = ops.tensor(np.zeros((3, 2)), name="cache")
    versions = [cache]
    for row in range(3):
        new = ops.set_rows(versions[-1], ops.tensor([[row + 1.0] * 2]), ops.tensor([row]))
        versions.append(new.named(f"v{row}"))
    trace = gg.run((versions[3] + versions[1]).named("last"), keep=keep)
    assert trace["last"].numpy()[:, 0].tolist() == [2, 2, 3]
    assert not trace["cache"].numpy().any()
    if keep == "v1":
        assert trace["v1"].numpy()[:, 0].tolist() == [1, 2, 0]


def test_a_copy_within_one_buffer_reads_the_old_contents():
    x = ops.dup(ops.tensor(np.arange(9000.0)))
    shifted = ops.cpy(ops.view(x, (8999,)), ops.view(x, (8999,), offset=4)).named("y")
    np.testing.assert_array_equal(gg.run(shifted, keep="y")["y"].numpy(), np.arange(8999))


def test_the_last_write_wins_where_a_destination_overlaps_itself():
    one_row = ops.view(ops.tensor(np.zeros(3000)), (3000, 200), nb=(4, 0))
    node = ops.cpy(ops.tensor(np.arange(200.0)[:, None] * np.ones(3000)), one_row)
    assert gg.run(node, threads=4)[node].stats.min == 199


def test_given_buffers_may_be_unaligned_but_not_short():
    x = ops.input("x", ne=(33, 3))
    node = ops.rms_norm(x, eps=0.0)
    plan = Plan.of(gg.Graph(node), {node}, ())
    buffer = np.append(np.uint8(0), as_bytes(np.full(99, -5, np.float32)))[1:]
    np.testing.assert_allclose(
        execute("native", plan, [buffer], Options()).strided(node).numpy(), -1
    )
    with pytest.raises(gg.Error, match="smaller than its tensor"):
        execute("native", plan, [buffer[:-1]], Options())


@pytest.mark.parametrize("threads", [1, 4])
def test_the_first_bad_index_is_named(threads):
    ids = np.zeros(500, np.int32)
    ids[200:] = np.arange(7, 307)
    node = ops.get_rows(ops.tensor(np.ones((7, 2000))), ops.tensor(ids, name="ids"))
    with pytest.raises(gg.Error, match=r"ids.* holds the index 7, .* below 7"):
        gg.run(node, threads=threads)


def test_a_result_larger_than_memory_is_an_error():
    with pytest.raises(gg.Error, match="out of memory"):
        gg.run(ops.repeat(ops.tensor(1.0), (2**20, 2**20)))


def test_each_node_is_timed():
    node = ops.exp(inner := ops.scale(ops.tensor(np.ones(1000)), 2.0)).named("y")
    store = gg.run(node, keep="y").store
    assert store.seconds(inner) > 0
    assert store.seconds(node) > 0


def test_python_threads_can_run_one_graph_at_once():
    x = ops.input("x", ne=(128, 128))
    graph = gg.Graph(ops.mul_mat(x + 0, x).named("y"))

    def run(n):
        inputs = {"x": np.full((128, 128), float(n))}
        stats = gg.run(graph, inputs, keep="y", threads=2 + n % 2)["y"].stats
        return stats.min, stats.max

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(60))) == [(128 * n * n,) * 2 for n in range(60)]


def test_ctrl_c_interrupts_and_the_next_run_works():
    """The timer is a Python thread, so it also shows that the GIL is released."""
    printed = in_new_process("""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        vast = gg.run(ops.view(x, (2**20, 2**20), nb=(0, 0)))[0]
        for job in (lambda: gg.run(endless, threads=2), lambda: vast.stats):
            try:
                threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
                job()
            except KeyboardInterrupt:
                print("interrupted", works())
    """)
    assert printed == ["interrupted", "True"] * 2


def test_a_forked_child_runs_and_exit_waits_for_no_daemon():
    printed = in_new_process("""
        def forever():
            while True:
                works()
        print(works())
        threading.Thread(target=forever, daemon=True).start()
        threading.Thread(target=gg.run, args=(endless,), daemon=True).start()
        for _ in range(3):
            if (child := os.fork()) == 0:
                os._exit(0 if works() else 1)
            print(os.waitpid(child, 0)[1])
    """)
    assert printed == ["True", "0", "0", "0"]
