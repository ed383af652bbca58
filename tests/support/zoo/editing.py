"""A GGUF with other keys or weights, as a porter's mistake would leave it."""

import gguf
import numpy as np

_TYPES = gguf.GGUFValueType
_NEW = {bool: _TYPES.BOOL, int: _TYPES.UINT32, float: _TYPES.FLOAT32, str: _TYPES.STRING}


class Model:
    """An f32 GGUF in memory. `keys` are the architecture's own, without its name before them."""

    def __init__(self, path):
        reader = gguf.GGUFReader(path)
        fields = {k: f for k, f in reader.fields.items() if not k.startswith("GGUF.")}
        self.architecture = fields.pop("general.architecture").contents()
        prefix = f"{self.architecture}."
        self._types = {key: field.types for key, field in fields.items()}
        self._general = {k: f.contents() for k, f in fields.items() if not k.startswith(prefix)}
        own = (key for key in fields if key.startswith(prefix))
        self.keys = {key.removeprefix(prefix): fields[key].contents() for key in own}
        self.tensors = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}

    def write(self, path):
        writer = gguf.GGUFWriter(path, self.architecture)
        own = {f"{self.architecture}.{key}": value for key, value in self.keys.items()}
        for key, value in (self._general | own).items():
            writer.add_key_value(key, value, *self._types.get(key) or [_NEW[type(value)]])
        for name, values in self.tensors.items():
            writer.add_tensor(name, np.ascontiguousarray(values, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def key(name, value):
    """None drops it."""

    def edit(model):
        if value is None:
            del model.keys[name]
        else:
            model.keys[name] = value

    return edit


def tensor(pattern, change):
    """`change` gives the new values of each weight whose name ends so, or None to drop it."""

    def edit(model):
        for name in _matching(model, pattern):
            if (values := change(model.tensors[name])) is None:
                del model.tensors[name]
            else:
                model.tensors[name] = values

    return edit


def swapped(a, b):
    def edit(model):
        for one, other in zip(_matching(model, a), _matching(model, b), strict=True):
            model.tensors[one], model.tensors[other] = model.tensors[other], model.tensors[one]

    return edit


def _matching(model, pattern):
    names = [name for name in model.tensors if f".{name}".endswith(f".{pattern}")]
    assert names, f"no weight matches {pattern}"
    return names
