"""Whatever ends the program or its recording, all that came before opens."""

import random
import resource
import shutil
import signal
import subprocess
import time

import pytest

import ggnb as gg
from ggnb._core.value import missing, strided_of
from ggnb._formats.ggtrace.store import interruption
from support import models, needs

# Gives each file ROOM bytes, as a disk with that much free would: a short write, then ENOSPC.
SMALL_DISK = """
    #define _GNU_SOURCE
    #include <errno.h>
    #include <stdlib.h>
    #include <sys/uio.h>
    #include <unistd.h>
    ssize_t pwritev(int fd, const struct iovec* parts, int count, off_t offset) {
      off_t room = atol(getenv("ROOM")) - offset;
      if (room <= 0) return errno = ENOSPC, -1;
      return pwrite(fd, parts->iov_base, parts->iov_len < room ? parts->iov_len : room, offset);
    }
"""


def finished(recording):
    """How many nodes of program.c's chains are in the file, each checked to be right."""
    count = 0
    for number, trace in enumerate(recording):
        steps = [value for value in trace.find("step-*") if value.complete]
        assert len(steps) == 8 or number == len(recording) - 1
        for step, value in enumerate(steps):
            assert value.stats.min == value.stats.max == number + (step + 1) // 2
        if len(steps) < 8:
            assert interruption(trace).nodes == (len(steps),)
        count += len(steps)
    return count


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSEGV, signal.SIGINT])
def test_the_node_that_was_running_is_named(record, out, number):
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    record("crash", int(number))
    recording = gg.Recording(out)
    assert (recording.returncode, finished(recording)) == (-number, 12)
    assert interruption(recording[0]) is None
    assert interruption(recording[1]).crashed == (number != signal.SIGINT)
    running = f"by {number.name} while step-4 (node 4, MAP_CUSTOM1) was running"
    assert running in repr(recording)
    assert running in str(missing(recording[1]["step-6"]))


def test_between_kept_nodes_a_stretch_is_named(record):
    trace = record("crash", 9, keep="step-[15]")[1]
    assert interruption(trace).nodes == (2, 3, 4, 5)
    assert "one of the nodes from step-2 (node 2, MAP_CUSTOM1) to step-5" in repr(trace)


def killed(recording, ready, delay):
    while not (recording.refresh() and ready(recording)):
        assert recording.running, recording.stderr
        time.sleep(0.0005)
    time.sleep(delay)
    recording.about.program.process.kill()
    return recording.wait()


def test_100_kills(record, out):
    """The program prints the name of every other node as it starts it."""
    moments = random.Random(0)
    for _ in range(100):
        live = record("announced", 10**9, wait=False, max_size="500MB")
        started = len(killed(live, len, moments.uniform(0, 0.005)).stdout.splitlines())
        assert 2 * started - 2 <= finished(gg.Recording(out)) <= 2 * started


def test_kills_of_llama_cpp(out, exhaustive):
    """llama-eval-callback logs each node when it is done."""
    program = needs.llama_program("llama-eval-callback")
    command = [program, "-m", models.smollm2_gguf("Q8_0"), "-p", "Hi", "-t", 1, "-c", 256]
    whole = gg.record(command, out=out.with_name("whole.ggtrace"))[0]
    moments = random.Random(0)
    for _ in range(100 if exhaustive else 2):
        live = killed(gg.record(command, out=out, wait=False), len, moments.uniform(0, 0.1))
        trace, logged = gg.load(out), live.stdout.count("cb_eval:")
        cut = interruption(trace)
        done = cut.nodes[0] if cut and cut.nodes else len(whole.graph.nodes)
        assert done >= logged
        for index in range(done):
            assert trace[index].numpy().tobytes() == whole[index].numpy().tobytes()


def test_100_full_disks(record, out, compile_text):
    small_disk = compile_text("disk.c", SMALL_DISK, "-shared", "-fPIC")
    whole = record("announced", 2)
    reader = whole.about.reader
    ends = [h.end for h in reader.walk(16) if h.kind == b"VALU" and h.tensor < 8]
    sizes = random.Random(0)
    for _ in range(100):
        room = sizes.choice(ends[1:-1]) + sizes.choice(
            [sizes.randint(-99, 99), sizes.randrange(2**16)]
        )
        recording = record("announced", 2, env={"LD_PRELOAD": small_disk, "ROOM": str(room)})
        assert (recording.returncode, recording.stdout) == (0, whole.stdout)
        assert finished(gg.Recording(out)) == sum(end <= room for end in ends)
        assert not interruption(recording[-1]).crashed
        assert "Cut short" in repr(recording)
    record("announced", 2, env={"LD_PRELOAD": small_disk, "ROOM": str(ends[3] + 9999)})
    assert "writing failed (No space left on device)" in repr(gg.Recording(out))


def test_a_limit_on_file_size_does_not_kill_the_program(program, out):
    recording = gg.record(["sh", "-c", 'ulimit -f 64; "$0" loop 1000', *program()], out=out)
    assert (recording.returncode, recording.stdout) == (0, "done\n")
    assert 0 < finished(recording) < 8000


def test_a_child_killed_while_writing_does_not_spoil_the_next(program, out):
    script = '"$0" loop 2; printf "half a record" >> "$1"; "$0" loop 1'
    recording = gg.record(["sh", "-c", script, *program(), out], out=out)
    assert [trace["step-7"][0] for trace in recording] == [4, 5, 4]
    assert None not in recording.about.reader.walk(16)


def test_recording_again_leaves_an_open_recording_as_it_was(record, out):
    record("announced", 5)
    old = gg.Recording(out)
    mapped = strided_of(old[4]["step-7"]).buffer
    assert len(record("loop", 1)) == 1
    assert mapped.view("f4")[-1] == 8
    assert not old.refresh()
    assert finished(old) == 40


def test_a_program_left_over_does_not_write_to_the_next_recording(program, out, tmp_path):
    script = 'env > "$1"; "$0" loop 1'
    gg.record(["sh", "-c", script, *program(), tmp_path / "env"], out=out)
    first = gg.Recording(out)
    gg.record(program("loop", 2), out=out)
    lines = (tmp_path / "env").read_text().splitlines()
    env = dict(line.split("=", 1) for line in lines if line.startswith(("GGNB_RECORD", "LD_")))
    assert subprocess.run(program("loop", 5), env=env, capture_output=True).stdout == b"done\n"
    assert (len(first), len(gg.Recording(out))) == (1, 2)


@pytest.mark.parametrize("evaluations", [1, 9])
def test_a_file_overwritten_in_place_is_an_error_and_no_crash(record, program, out, evaluations):
    trace = record("announced", 5)[4]
    other = gg.record(program("announced", evaluations), out=out.with_name("other.ggtrace"))
    shutil.copyfile(other.path, out)
    with pytest.raises(gg.Error, match="has been overwritten since it was opened"):
        trace["step-7"].numpy()
