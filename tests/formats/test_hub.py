"""Addresses on the Hub, against a mock of it on localhost."""

import json
import subprocess
import sys

import numpy as np
from formats.building import write_gguf
from safetensors.numpy import save_file

from support import mock_hub

CLIENT = """
import json, sys
import ggnb as gg
from ggnb._capture.checkpoint import Source

def opened(address):
    try:
        return int(gg.load(address)["w"].numpy()[0])
    except gg.Error as error:
        return str(error)

assert Source.of("hf://models/owner/name@refs/pr/3", False)[:2] == ("owner/name", "refs/pr/3")
print(json.dumps([opened(address) for address in sys.argv[1:]]))
"""
# What the tensor holds, or words of the error.
ADDRESSES = {
    "hf://owner/name": 1,
    "hf://owner/name/": 1,
    "hf://models/owner/name": 1,
    "hf://models/owner/name/m-Q8_0.gguf": 2,
    "hf://owner/name:q8_0": 2,
    "hf://owner/name@refs/pr/3": 11,
    "hf://owner/name@refs%2Fpr%2F3": 11,
    "hf://models/owner/name@refs/pr/3/m-Q8_0.gguf": 12,
    "hf://datasets/owner/data": 21,
    "hf://datasets/owner/data@refs/pr/3/logits.npy": 33,
    "hf://owner/data": "no such model",
    "hf://datasets/owner/name": "no such dataset",
    "hf://owner/name@refs/pr/4": "no revision 'refs/pr/4'",
    "hf://owner/name:Q4_K_M": "has no Q4_K_M GGUF, but m-Q8_0.gguf",
    "hf://datasets/owner": "should look like hf://owner/name",
    "hf://buckets/owner/name/m.gguf": "in a bucket",
}


def test_every_form_of_address(tmp_path):
    folders = []
    for number in range(4):
        folders.append(folder := tmp_path / str(number))
        folder.mkdir()
        w = np.full(8, 10 * number, np.float32)
        save_file({"w": w + 1}, folder / "model.safetensors")
        write_gguf(folder / "m-Q8_0.gguf", {"w": w + 2})
        with (folder / "logits.npy").open("wb") as file:
            np.savez(file, w=w + 3)
    model, data = ({"main": folders[n], "refs/pr/3": folders[n + 1]} for n in (0, 2))
    with mock_hub.serving(model, tmp_path / "cache", dataset=data) as env:
        output = subprocess.check_output([sys.executable, "-c", CLIENT, *ADDRESSES], env=env)
    for (address, due), found in zip(ADDRESSES.items(), json.loads(output), strict=True):
        assert found == due if isinstance(due, int) else due in found, (address, found)
