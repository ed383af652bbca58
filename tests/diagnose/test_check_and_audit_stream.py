"""Memory beyond the file mapping does not grow with the model."""

import subprocess
import sys

import gguf
import numpy as np
import pytest

PROGRAM = """
import sys, threading, time
from pathlib import Path
import numpy as np, ggnb as gg
from ggnb import ops

peak = 0
def watch():
    global peak
    while not time.sleep(0.003):
        status = Path("/proc/self/status").read_text()
        peak = max(peak, int(status.split("RssAnon:")[1].split()[0]))
threading.Thread(target=watch, daemon=True).start()

model = gg.load(sys.argv[1])
print(*(finding.node for finding in gg.check(model).findings))
x = ops.tensor(np.random.default_rng(0).standard_normal((2, 4096)))
trace = gg.run(gg.Graph(*(ops.mul_mat(ops.tensor(w), x).named("of " + w.name) for w in model)))
trace = gg.run(trace.graph, patch={"of w1": trace["of w1"].numpy() * 1.001})
print(*(finding.node for finding in gg.audit(trace).findings))
print(peak // 1024)
"""


def sparse_model(path, gigabytes):
    """One f32 tensor that fills most of the file and ends in a NaN, and one in q8_0."""
    writer = gguf.GGUFWriter(path, "llama")
    sizes = [int(gigabytes * 2**30), 16384 * 4352]
    writer.add_tensor_info("w0", (sizes[0] // 16384, 4096), np.dtype(np.float32), sizes[0])
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    writer.add_tensor_info("w1", (16384, 4352), np.dtype(np.uint8), sizes[1], raw_dtype=q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    rows = gguf.quantize(np.random.default_rng(0).standard_normal((64, 4096), np.float32), q8_0)
    start = -(-path.stat().st_size // 32) * 32
    with path.open("r+b") as file:
        file.seek(start + sizes[0] - 4)
        file.write(np.float32("nan").tobytes() + rows.tobytes() * 256)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_model_far_larger_than_the_memory_used(exhaustive, tmp_path):
    path = tmp_path / "large.gguf"
    sparse_model(path, 8 if exhaustive else 1)
    lines = subprocess.check_output([sys.executable, "-c", PROGRAM, path], text=True).splitlines()
    path.unlink()
    print(f"{lines[2]} MB beyond the mapping")
    assert lines[:2] == ["w0", "of w1"]
    assert int(lines[2]) < 400
