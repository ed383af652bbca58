"""Writes tiny GGUF models with seeded random weights, one for each llama.cpp architecture.

The hyperparameters and tensor shapes are those of llama.cpp's own architecture test. The files,
of about 5 MB each, load in llama-cpp-python.
"""

import functools
import gzip
import json
import zlib

import gguf
import numpy as np

from support import needs


@functools.cache
def architectures():
    """The metadata and tensor shapes of each model, by name."""
    return json.loads(gzip.decompress((needs.DATA / "architectures.json.gz").read_bytes()))


def write(model, path):
    metadata = {key: (types, value) for key, types, value in model["metadata"]}
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture")[1])
    for key, (types, value) in metadata.items():
        if value != []:  # the writer refuses empty arrays
            writer.add_key_value(key, value, *(gguf.GGUFValueType[type] for type in types))
    rng = np.random.default_rng(zlib.crc32(path.stem.encode()))
    for tensor in model["tensors"]:
        shape = tensor["ne"][::-1]
        if "values" in tensor:
            values = np.reshape(tensor["values"], shape)
        else:
            values = rng.normal(tensor["mean"], tensor["std"], shape)
        writer.add_tensor(tensor["name"], values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
