import math

import numpy as np
import pytest
from formats.building import entry, layered_trace, loaded, raw_gguf, value_of

import ggnb as gg
from ggnb import ops
from ggnb._core import strided
from ggnb._core.store import Store
from ggnb._core.types import TYPES
from support import needs

NORMAL = np.random.default_rng(0).normal(size=(20, 64))


def computed(array):
    graph = gg.Graph(ops.cont(ops.tensor(np.asarray(array, np.float32))).named("y"))
    return gg.run(graph, backend="reference")["y"]


def test_a_header_statistics_and_ellipsized_values():
    assert str(computed(np.arange(90).reshape(9, 10) / 8)).splitlines() == [
        "y (node 0, CONT) f32 ne=(10, 9)",
        "min 0.00  max 11.13  mean 5.56  std 3.25  sum 500.6",
        "[[ 0.00,  0.13,  0.25, ...,  0.88,  1.00,  1.13],",
        " [ 1.25,  1.38,  1.50, ...,  2.13,  2.25,  2.38],",
        " [ 2.50,  2.63,  2.75, ...,  3.38,  3.50,  3.63],",
        " ...,",
        " [ 7.50,  7.63,  7.75, ...,  8.38,  8.50,  8.63],",
        " [ 8.75,  8.88,  9.00, ...,  9.63,  9.75,  9.88],",
        " [10.00, 10.13, 10.25, ..., 10.88, 11.00, 11.13]]",
    ]


def test_a_small_tensor_is_whole_and_its_sum_exact():
    array = NORMAL[:8, :8].astype(np.float32)
    array[0, :2] = 1e30, -1e30
    exact = f"sum {math.fsum(array.flat)!r}"
    assert exact in str(value_of(array))
    assert exact in computed(array).format(precision=3)
    assert "..." not in str(computed(array))
    assert "sum 2016\n" in str(computed(np.arange(64).reshape(8, 8)))
    assert "sum 9007199254740995\n" in str(value_of(np.array([2**53, 1, 2]), "i64"))


def test_edge_and_precision():
    text = value_of(np.arange(16.0).reshape(4, 4)).format(edge=1, precision=1)
    assert text.splitlines()[2:] == ["[[ 0.0, ...,  3.0],", " ...,", " [12.0, ..., 15.0]]"]


@pytest.mark.parametrize("type", TYPES.values(), ids=TYPES)
def test_every_type_in_every_style(tmp_path, type):
    data = np.random.default_rng(1).integers(0, 48, 256 // type.block * type.size * 9, np.uint8)
    content = raw_gguf(entries=[entry("w", [256, 9], type.id)], data=data.tobytes())
    value = loaded(tmp_path, content)["w"]
    last = value.numpy()[-1, -1]
    last = str(last) if type.integer else f"{float(last):.9f}"
    assert str(value).startswith(f"w {type.name} ne=(256, 9)\nmin ")
    assert value.format(precision=9).endswith(f"{last}]]")
    assert value.format(style="ollama", precision=9).endswith(f"{last}]]")
    assert f"{float(np.float32(value.numpy()[-1, -1])):.4f}  ]," in value.format(style="llama")


def test_only_the_shown_blocks_are_decoded(monkeypatch):
    value, sizes, decode = value_of(np.ones((512, 512)), "q8_0"), [], strided.decode
    monkeypatch.setattr(strided, "decode", lambda t, e: sizes.append(e.size) or decode(t, e))
    str(value)
    assert sizes == [6 * 2 * 34]


def test_hidden_non_finite_values_are_reported():
    array = NORMAL.copy()
    array[0, 0], array[10, 10], array[10, 11], array[-1, -1] = np.nan, np.nan, np.inf, -np.inf
    line = str(computed(array)).splitlines()[1]
    assert line.endswith("NaN 2 (1 hidden)  +Inf 1 (1 hidden)  -Inf 1")
    assert str(computed([np.nan] * 2)).splitlines()[1:] == ["NaN 2", "[nan, nan]"]


@pytest.mark.parametrize("scale", [1e-30, 1e-4, 1, 3e4, 1e30])
@pytest.mark.parametrize(
    "array",
    [np.eye(4), np.eye(40), NORMAL - NORMAL.mean(), NORMAL / NORMAL.std(), np.arange(-8, 9) / 16],
)
def test_last_bits_do_not_show(array, scale):
    noises = (np.random.default_rng(seed).normal(size=array.shape) for seed in range(4))
    rms = np.sqrt(np.mean(array**2))
    texts = {str(computed((array + 5e-8 * rms * noise) * scale)) for noise in noises}
    assert texts == {str(computed(array * scale))}


def test_the_sign_of_zero_does_not_show():
    assert str(computed([-0.0, 1.0])) == str(computed([0.0, 1.0]))


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_a_change_in_one_hidden_element_shows(scale):
    changed = NORMAL.copy()
    changed[10, 30] += 0.05
    assert str(computed(changed * scale)) != str(computed(NORMAL * scale))


def test_extremes_of_f64():
    assert "max 1.750e+308" in str(value_of(np.array([1.75e308, 1.75e308, 0]), "f64"))
    assert "e-324" in str(value_of(np.array([5e-324]), "f64"))


def test_values_that_are_empty_missing_or_only_summarised():
    assert str(value_of(np.zeros((3, 0)))) == "x f32 ne=(0, 3)\nempty"
    value = computed(NORMAL)
    bare = gg.Trace(value.trace.graph, Store(), title="")["y"]
    assert str(bare).splitlines()[1:] == ["no values: the graph has not been run"]

    class Summary(Store):
        def stats(self, tensor):
            return value.stats

    lines = str(gg.Trace(value.trace.graph, Summary(), title="")["y"]).splitlines()
    assert lines[1] == str(value).splitlines()[1]
    assert lines[2].startswith("statistics only: ")


@pytest.mark.parametrize("style", ["ggnb", "llama", "ollama", "graph"])
def test_a_name_cannot_drive_a_terminal(style):
    text = gg.to_log(value_of([1.0], name="a\x1b[2J\nb\u202e").trace, style=style)
    assert r"a\x1b[2J\nb\u202e" in text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"style": "lama"}, "no style 'lama'"),
        ({"edges": 2}, "no option 'edges'. Did you mean 'edge'"),
        ({"edge": 0}, "edge is a whole number from 1"),
        ({"precision": 1.5}, "precision is a whole number"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(gg.Error, match=cause):
        value_of([1.0]).format(**options)


def test_ollamas_sample():
    a = ops.tensor(np.arange(64.0).reshape(8, 8), name="a")
    total = (a + ops.tensor(np.arange(8) / 2, name="b")).named("sum")
    value = gg.run(gg.Graph(total), backend="reference")["sum"]
    cube = value_of(np.arange(343).reshape(7, 7, 7), name="cube")
    texts = [value.format(style="ollama", verbose=verbose) for verbose in (False, True)]
    texts.append(cube.format(style="ollama"))
    assert "\n".join(texts) + "\n" == needs.sample("ollama-debug.txt").read_text()


def test_ollamas_style_is_right_for_unequal_axes_strides_and_empty_tensors():
    graph = gg.Graph(ops.transpose(ops.tensor(np.arange(6).reshape(2, 3), name="a")).named("t"))
    assert gg.run(graph, backend="reference")["t"].format(style="ollama").splitlines() == [
        ">>> t TRANSPOSE (i32): [2 3 1 1]",
        "    [[0, 3], ",
        "     [1, 4], ",
        "     [2, 5]]",
        " ?? a NONE (i32): [3 2 1 1]",
        "    [[0, 1, 2], ",
        "     [3, 4, 5]]",
    ]
    assert value_of(np.zeros(0)).format(style="ollama") == ">>> x NONE (f32): [0 1 1 1]\n    []"


def test_llamas_sum_is_sequential_in_f32_and_repeats_for_axis_3():
    array = np.ones((2, 1, 3, 2**17), np.float32)
    array[0, 0, 0, 0] = 2**24  # from here on, adding 1 changes nothing
    assert computed(array).format(style="llama").count("    sum = 16777216.000000") == 2


def test_llamas_spelling_of_non_finite_values():
    row = computed([np.nan, -np.nan, np.inf, -np.inf, -0.0]).format(style="llama").splitlines()[3]
    assert row.split() == ["[", "nan,", "-nan,", "inf,", "-inf,", "-0.0000", "],"]


def test_a_log_is_filtered_by_name():
    trace = layered_trace()
    chosen = [trace["embd"], *trace.find("l_out-*")]
    expected = "".join(value.format(style="llama") + "\n" for value in chosen)
    assert gg.to_log(trace, names=["l_out-*", "embd"]) == expected
    with pytest.raises(gg.Error, match=r"No tensor matches 'emdb'\. Did you mean 'embd'"):
        gg.to_log(trace, names="emdb")
