import gzip
import re

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._core.tensor import Tensor
from support import needs

CAUSAL = np.triu(np.full((4, 8), -np.inf), 1)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def spiked(values, where, spike):
    values[where] = spike
    return values


def weights(type, name="w", rows=8):
    return ops.tensor(normal(rows, 64), type=type, name=name)


def only_finding(output, **options):
    (finding,) = gg.check(gg.run(output, **options)).findings
    return finding


def attention(k, v, mask, flash, **options):
    """Four queries over eight cells."""
    q = ops.tensor(normal(4, 32), name="q")
    if flash:
        return ops.flash_attn_ext(q, k, v, mask, scale=0.2, **options).named("attention")
    shares = ops.soft_max(ops.mul_mat(k, q), mask, scale=0.2, **options).named("attention")
    return ops.mul_mat(ops.cont(ops.transpose(v)), shares)


def cache(name, spoilt_row=None):
    """A view of eight cells, of which four are written, in a cache of sixteen."""
    stale = np.zeros((16, 32))
    if spoilt_row is not None:
        stale[spoilt_row, 3] = np.nan
    memory = ops.tensor(stale, type="f16", name=name)
    return ops.view(ops.set_rows(memory, ops.tensor(normal(4, 32)), ops.tensor(range(4))), (32, 8))


@pytest.mark.parametrize("spike", [np.inf, -np.inf, np.nan])
def test_an_input_is_blamed_for_all_that_inherits_from_it(spike, backend):
    x = ops.tensor(spiked(normal(3, 64), (1, 17), spike), name="x")
    normed = ops.rms_norm((x + 1).named("sum"), eps=1e-5)
    finding = only_finding(ops.mul_mat(weights("f16"), normed * 2), backend=backend)
    assert (finding.node, finding.kind) == ("x", "bad input")
    assert re.match(r"x holds (-?Inf|NaN) at \[1, 17\]", finding.message)
    assert "the output included" in finding.message


def test_inf_first_and_nan_three_nodes_later():
    x = ops.tensor(spiked(normal(3, 64), (2, 5), 100), name="x")
    grown = ops.exp(x).named("grown")
    finding = only_finding(ops.rms_norm(ops.neg(grown * 2), eps=1e-5))
    assert (finding.node, finding.kind) == ("grown", "overflow")
    assert "gives Inf at [2, 5] from finite inputs. x is 100 at [2, 5]." in finding.message
    assert "spreads to 3 nodes" in finding.message


def test_a_nan_that_a_quantised_matmul_swallows_is_still_found():
    gain = ops.tensor(spiked(np.ones(64), 9, np.nan), name="gain")
    y = ops.mul_mat(weights("q8_0"), ops.tensor(normal(3, 64)) * gain).named("y")
    assert np.isfinite(gg.run(y)[y].numpy()).all()
    finding = only_finding(y)
    assert finding.node == "gain"
    assert "y (node 1, MUL_MAT) swallows it" in finding.message


def test_independent_faults_are_listed_in_the_order_of_the_run():
    x = ops.tensor([1.0, 0.0, -4.0], name="x")
    both = (ops.tensor([2.0] * 3) / x).named("ratio") + ops.sqrt(x).named("root")
    ratio, root = gg.check(gg.run(both)).findings
    assert (ratio.node, root.node) == ("ratio", "root")
    assert "division by zero. x is 0 at [1]" in ratio.message
    assert "negative number. x is -4 at [2]" in root.message
    assert [f.node for f in gg.check(gg.run(both)["root"]).findings] == ["root"]


def test_an_activation_beyond_f16_is_found_though_this_backend_survives_it():
    x = ops.tensor(spiked(normal(3, 64), (1, 17), 70_000), name="x")
    q, k = (ops.mul_mat(weights("f16", f"w{name}"), x).named(name) for name in "qk")
    finding = only_finding(q + k)
    assert (finding.node, finding.kind) == ("q", "f16 overflow")
    assert "stayed finite here" in finding.message
    assert "x is 70000 at [1, 17]. So too in 1 other tensor." in finding.message
    assert finding.fix.startswith("Scale that input by 1/4 and the result by 4")
    assert gg.check(gg.run(ops.mul_mat(weights("f16"), x, prec="f32"))).ok
    assert gg.check(gg.run(ops.mul_mat(weights("q8_0"), x))).ok


@pytest.mark.parametrize("rounding", ["ggml", "none"])
def test_a_q8_1_block_sum_overflows(rounding, backend):
    x = ops.tensor(spiked(normal(3, 64), np.s_[2, 32:], 3000), name="x")
    y = ops.silu(ops.mul_mat(weights("q4_1"), x).named("y"))
    finding = only_finding(y, rounding=rounding, backend=backend)
    assert (finding.node, finding.kind) == ("y", "q8_1 overflow")
    assert "[2, 32:64] sum to 96000" in finding.message
    assert ("stayed finite" in finding.message) == (rounding == "none")
    assert np.isfinite(finding.about.expected()).all()


@pytest.mark.parametrize("spike", [70_000, -70_000])
def test_a_cast_overflows_and_the_weight_behind_it_is_named(spike):
    gain = ops.tensor(spiked(np.ones(32), 4, spike), name="gain")
    rows = (ops.tensor(np.ones((2, 32))) * gain).named("k")
    write = ops.set_rows(ops.tensor(np.zeros((16, 32)), type="f16"), rows, ops.tensor([11, 12]))
    finding = only_finding(write)
    assert (finding.op, finding.kind) == ("SET_ROWS", "f16 overflow")
    assert "Inf at [11, 4]" in finding.message
    assert f"because gain is {spike} at [4]" in finding.message


def test_overflow_that_leaves_only_zeros():
    x = ops.tensor(spiked(normal(2, 64), (1, 1), 1e25), name="x")
    finding = only_finding(ops.rms_norm(x, eps=1e-5))
    assert (finding.op, finding.kind) == ("RMS_NORM", "overflow")
    assert "x is 1e+25 at [1, 1]" in finding.message


def test_the_headroom_table():
    x = ops.tensor(spiked(normal(3, 64), np.s_[0, :32], 1500), name="x")
    small = ops.mul_mat(ops.tensor(normal(8, 64) / 100, type="q4_1"), x).named("small")
    halved = ops.mul_mat(ops.tensor(normal(8, 64) / 100, type="f16"), x).named("halved")
    report = gg.check(gg.run(small + halved))
    assert report.ok
    first, second, *_ = report.tables["headroom"].rows
    assert (first["node"], first["what"], first["largest"]) == ("small", "q8_1 block sums", 48000)
    assert (first["headroom"], first["safe scale"]) == (1.36, 0.5)
    assert (second["node"], second["what"], second["safe scale"]) == (
        "halved",
        "input cast to f16",
        1,
    )


@pytest.mark.parametrize("flash", [False, True])
def test_a_fully_masked_row_is_one_finding_over_all_layers(flash, backend):
    mask = ops.tensor(spiked(CAUSAL.copy(), 2, -np.inf), type="f16", name="mask")
    layers = [attention(cache("k"), cache("v"), mask, flash) for _ in range(3)]
    finding = only_finding(gg.Graph(*layers), backend=backend)
    assert (finding.node, finding.kind) == ("attention", "fully masked row")
    assert "row [2] of mask hides every cell" in finding.message
    sunk = attention(cache("k"), cache("v"), mask, flash, sinks=ops.tensor([0.5]))
    assert gg.check(gg.run(sunk, backend=backend)).ok


def test_a_row_that_two_masks_hide_between_them():
    scores = ops.tensor(normal(4, 8)) + ops.tensor(spiked(np.zeros((4, 8)), (0, 0), -np.inf))
    finding = only_finding(ops.soft_max(scores, ops.tensor(CAUSAL, name="causal")))
    assert (finding.op, finding.kind) == ("SOFT_MAX", "fully masked row")


@pytest.mark.parametrize("flash", [False, True])
@pytest.mark.parametrize("name", ["k", "v"])
def test_nan_in_a_cache(name, flash):
    def findings(row):
        k, v = (cache(n, row if n == name else None) for n in "kv")
        output = attention(k, v, ops.tensor(CAUSAL, type="f16"), flash)
        return gg.check(gg.run(output)).findings

    (finding,) = findings(row=6)
    assert (finding.node, finding.kind) == (name, "NaN under the mask")
    assert f"{name} holds NaN at [6, 3]" in finding.message
    assert findings(row=1) == []  # overwritten
    assert findings(row=12) == []  # beyond the view


@pytest.mark.parametrize("flash", [False, True])
def test_caches_that_were_never_cleared_are_one_finding(flash):
    mask = ops.tensor(CAUSAL, type="f16")
    layers = [attention(cache(f"k{n}", 7), cache(f"v{n}", 7), mask, flash) for n in range(3)]
    finding = only_finding(gg.Graph(*layers))
    assert finding.kind == "NaN under the mask"
    assert "So too in 2 more layers" in finding.message


def test_masks_and_what_is_made_of_them_raise_nothing():
    mask = ops.tensor(CAUSAL, name="mask")
    rows = ops.get_rows(ops.concat(mask, ops.fill(mask, -np.inf), dim=1), ops.tensor([3, 2, 1, 0]))
    scores = ops.tensor(normal(4, 8))
    made = [
        ops.cast(rows * 0.5 + mask, "f16"),
        ops.cast(ops.tensor(np.where(np.isinf(CAUSAL), -1e9, 0)), "f16"),
        ops.log(ops.tensor(np.isfinite(CAUSAL), type="f32")),
    ]
    outputs = [scores + mask, ops.top_k(scores + mask, 2), *(ops.soft_max(scores, m) for m in made)]
    report = gg.check(gg.run(gg.Graph(*outputs)))
    report.raise_if_failed(strict=True)
    assert max(row["largest"] for row in report.tables["headroom"].rows) < 10


def test_minus_infinity_that_is_no_mask():
    assert only_finding(ops.log(ops.tensor([1.0, 0.0])) * 2).op == "LOG"
    finding = only_finding(ops.tensor(CAUSAL, name="mask") * ops.tensor(np.zeros(8)))
    assert finding.op == "MUL"
    assert "arithmetic on the -Inf of mask" in finding.message


@pytest.mark.parametrize("make", [ops.sqrt, ops.log, lambda x: 1 / (x + 1)])
def test_an_operand_outside_the_ops_domain(make):
    finding = only_finding(make(ops.tensor([4.0, -1.0])).named("y"))
    assert (finding.kind, finding.node) == ("undefined result", "y")


def test_memory_that_is_never_read_and_empty_tensors_raise_nothing():
    table = ops.tensor(spiked(normal(4, 64), 3, np.nan))
    stale = ops.tensor(np.full((2, 64), np.nan))
    nothing = ops.get_rows(table, ops.tensor(np.zeros(0, np.int32)))
    outputs = [ops.cpy(ops.get_rows(table, ops.tensor([0, 2])), stale), ops.sum(nothing)]
    outputs.append(ops.soft_max(ops.mul_mat(weights("q4_1"), nothing)))
    gg.check(gg.run(gg.Graph(*outputs))).raise_if_failed(strict=True)


def test_a_skipped_node_is_not_looked_at():
    x = ops.tensor([1.0, -1.0])
    skipped = ops.sqrt(x)
    skipped.flags |= {"skipped"}
    report = gg.check(gg.run(gg.Graph(skipped, ops.neg(x))))
    assert (report.ok, report.checked, report.unchecked) == (True, 1, [])


@pytest.mark.parametrize("index", [8, -1])
def test_an_index_out_of_range_is_found_before_the_node_runs(index):
    ids = ops.cont(ops.tensor([0, index, 3])).named("ids")
    finding = only_finding(ops.get_rows(weights("f32"), ids), until="ids")
    assert (finding.op, finding.kind) == ("GET_ROWS", "index out of range")
    assert f"from 0 to 7, but ids (node 0, CONT) is {index} at [1]" in finding.message


def test_nodes_without_values_are_unchecked_and_hide_the_origin():
    root = ops.sqrt(ops.tensor([-1.0])).named("root")
    report = gg.check(gg.run(ops.neg(ops.abs(root).named("kept")), keep="kept"))
    assert report.unchecked == [("root", "SQRT", "it has no values: keep= left it out of the run")]
    (finding,) = report.findings
    assert finding.node == "kept"
    assert "may come from root (node 0, SQRT)" in finding.message


def test_an_opaque_node_is_checked_by_its_values():
    x = ops.tensor([1.0, 2.0], name="x")
    result = ops.tensor([1.0, np.nan]).data
    custom = Tensor("CUSTOM", x.layout, (x,), opaque="a callback", data=result)
    (finding,) = gg.check(gg.Trace(gg.Graph(custom), gg.Graph(x).store, title="t")).findings
    assert "gives NaN at [1] from finite inputs" in finding.message


@pytest.mark.slow
def test_a_long_chain():
    x = ops.tensor([np.nan], name="x")
    for _ in range(20_000):
        x = ops.neg(x)
    assert "spreads to 20,000 nodes" in only_finding(x).message


LOGS = ["smollm2-q8_0.b9222.log.gz", "smollm2-q8_0.b6191.log", "smollm2-q8_0.b7880-colour.log"]


@pytest.mark.parametrize("name", [*LOGS, "two-backends.log"])
def test_healthy_logs(name):
    assert gg.check(needs.sample(name)).ok


def test_a_graph_without_values_cannot_be_checked():
    report = gg.check(needs.sample("gradients.dot"))
    assert (report.ok, report.checked, report.findings) == (False, 0, [])


def test_the_first_nan_of_a_log_may_show_only_in_its_sum(tmp_path):
    text = gzip.decompress(needs.sample(LOGS[0]).read_bytes()).decode()
    start = text.index(" ffn_up-3 = ")
    (tmp_path / "nan.log").write_text(text[:start] + re.sub("sum = .*", "sum = nan", text[start:]))
    (finding,) = gg.check(tmp_path / "nan.log").findings
    assert (finding.node, finding.op) == ("ffn_up-3", "MUL_MAT")
    assert "blk.3.ffn_up.weight" in finding.message
