"""Each mistake is made by plain NumPy or by another graph, and audit must name it."""

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from support.tampering import tampered

MISTAKES = []


def mistake(kind, *told):
    """The function gives a node, and what a faulty kernel made of it: an array or another node."""

    def enter(make):
        MISTAKES.append(pytest.param(make, kind, told, id=make.__name__))
        return make

    return enter


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def leaf(values, type="f32", name=""):
    return ops.tensor(values, type=type, name=name)


def values(node):
    return gg.run(node, backend="reference")[node].numpy() if isinstance(node, gg.Tensor) else node


def finding_of(node, wrong):
    (finding,) = gg.audit(tampered(gg.run(node)[node], values(wrong))).findings
    return finding


def product(counts=1, type="q8_0", k=576):
    """A product, and the one that takes each term so often."""
    w, x, counts = leaf(random(96, k), type, "w"), random(7, k), np.float32(counts)
    if type == "f32" or np.ptp(np.broadcast_to(counts, k).reshape(-1, 32), axis=1).max() == 0:
        return ops.mul_mat(w, leaf(x, name="x")), ops.mul_mat(w, leaf(x * counts))
    return ops.mul_mat(w, leaf(x, name="x")), x @ (decoded(w) * counts).T


def decoded(weights):
    return values(ops.cast(weights, "f32")).astype(np.float64)


def attention(change=lambda **operands: operands, **options):
    def node(q, k, v, mask, **more):
        k, v, mask = (leaf(x, "f16", name) for name, x in (("k", k), ("v", v), ("mask", mask)))
        return ops.flash_attn_ext(leaf(q, name="q"), k, v, mask, **{"scale": 0.2} | options | more)

    mask = np.triu(np.full((12, 40), -np.inf), 26)
    given = {"q": random(6, 12, 32), "k": random(2, 40, 32), "v": random(2, 40, 32, seed=1)}
    return node(**given, mask=mask), node(**change(**given, mask=mask))


def rope(positions=range(250, 262), **wrong):
    def node(positions, **options):
        return ops.rope(leaf(random(12, 4, 32)), ops.tensor(positions, name="pos"), **options)

    return node(np.arange(250, 262)), node(np.array(positions), **wrong)


K = np.arange(576)


@mistake("terms dropped", "the last 64 of the 576 terms (2 of 18 blocks)", "steps of 128")
def tail_of_blocks():
    return product(K < 512)


@mistake("terms dropped", "the last 7 of the 576 terms")
def tail_of_any_length():
    return product(K < 569, "f32")


@mistake("terms dropped", "the last 1 of the 576 terms")
def last_term_of_a_quantised_row():
    return product(K < 575, "q4_0")


@mistake("terms dropped", "the last 96 of the 576 terms")
def tail_of_a_type_with_block_sums():
    return product(K < 480, "q4_1")


@mistake("terms dropped", "the first 32 of the 576 terms")
def first_block():
    return product(K >= 32)


@mistake("terms dropped", "terms 160 to 191 of 576")
def block_in_the_middle():
    return product(K // 32 != 5)


@mistake("terms dropped", "lane 13 of every 32 terms")
def one_lane():
    return product(K % 32 != 13, "f32")


@mistake("terms dropped", "lanes 32 to 63 of every 64 terms")
def every_other_block():
    return product(K % 64 < 32)


@mistake("terms added", "adds twice", "the last 32")
def tail_twice():
    return product(1 + (K >= 544))


@mistake("terms dropped", "the last 2 rows", "There it drops the tail")
def tail_in_the_last_rows_only():
    node, wrong = product(K < 512)
    return node, np.concatenate([values(node)[:5], values(wrong)[5:]])


@mistake("terms dropped", "the last 64 of the 576 terms")
def tail_of_a_product_that_is_sampled():
    w, x = leaf(random(1000, 576), "q8_0"), random(31, 576)
    return ops.mul_mat(w, leaf(x)), ops.mul_mat(w, leaf(x * (K < 512)))


@mistake("terms dropped", "the last 64 of the 320 terms")
def tail_of_a_routed_product():
    ids = ops.tensor(np.array([[0, 2], [3, 1], [2, 3]]))
    w, x = leaf(random(4, 16, 320), "q8_0"), random(3, 1, 320)
    return ops.mul_mat_id(w, leaf(x), ids), ops.mul_mat_id(w, leaf(x * (K[:320] < 256)), ids)


@mistake("terms added", "reads 4 terms past the end of the 100")
def rounded_up():
    w, x = random(24, 100), random(9, 100)
    w_on, x_on = (np.resize(np.roll(a, -1, 0)[:, :4], (len(a), 4)) for a in (w, x))
    w_on[-1] = x_on[-1] = 0.37
    return ops.mul_mat(leaf(w), leaf(x)), x @ w.T + x_on @ w_on.T


@mistake("terms dropped", "the last 5 of the 101 terms", "each row's mean")
def tail_of_a_norm():
    x = random(6, 101)
    wrong = x / np.sqrt(np.square(x[:, :96]).sum(-1, keepdims=True) / 101 + 1e-5)
    return ops.rms_norm(leaf(x), eps=1e-5), wrong


@mistake("terms dropped", "the last 3 of the 35 cells")
def tail_of_a_softmax():
    powers = np.exp(random(6, 35))
    return ops.soft_max(leaf(random(6, 35))), powers / powers[:, :32].sum(-1, keepdims=True)


@mistake("terms dropped", "lanes 4 to 7 of every 8 terms")
def half_of_a_vector_in_a_sum():
    x = random(10, 64)
    return ops.sum_rows(leaf(x)), x[:, K[:64] % 8 < 4].sum(-1, keepdims=True)


@mistake("terms dropped", "the last 8 of the 40 cells")
def tail_of_attention():
    return attention(lambda mask, **x: x | {"mask": np.where(K[:40] < 32, mask, -np.inf)})


@mistake("terms dropped", "the last cell that mask lets each row see")
def a_token_does_not_see_itself():
    return attention(lambda mask, **x: x | {"mask": np.triu(np.full((12, 40), -np.inf), 25)})


@mistake("wrong index", "by modulo", "head i % 2 of k and v, not i / 3")
def heads_by_modulo():
    return attention(lambda k, v, **x: x | {"k": k[K[:6] % 2], "v": v[K[:6] % 2]})


@mistake("wrong index", "by modulo")
def heads_by_modulo_in_a_product():
    k, q = random(2, 9, 32), leaf(random(8, 5, 32))
    return ops.mul_mat(leaf(k, "f16"), q), ops.mul_mat(leaf(k[K[:8] % 2], "f16"), q)


@mistake("wrong index", "by modulo")
def groups_by_modulo_in_a_scan():
    b, c = random(1, 5, 2, 8), random(1, 5, 2, 8, seed=1)
    s, x, dt = (leaf(random(*shape)) for shape in ((1, 4, 3, 8), (1, 5, 4, 3), (1, 5, 4)))
    a, ids, groups = leaf(-np.abs(random(4, 1))), ops.tensor(np.array([0])), K[:4] % 2
    wrong = ops.ssm_scan(s, x, dt, a, leaf(b[:, :, groups]), leaf(c[:, :, groups]), ids)
    return ops.ssm_scan(s, x, dt, a, leaf(b), leaf(c), ids), wrong


@mistake("wrong index", "by division")
def broadcast_by_division():
    a, b = random(6, 16), random(2, 16)
    return ops.add(leaf(a), leaf(b)), a + b[K[:6] // 3]


@mistake("wrong index", "row i % 8 of mask")
def mask_row_wraps():
    return attention(lambda mask, **x: x | {"mask": mask[K[:12] % 8]})


@mistake("wrong index", "head 0 of v in place of the other heads")
def first_head_of_v():
    return attention(lambda v, **x: x | {"v": v[[0, 0]]})


@mistake("wrong index", "other rows of a", "5 for 2 and 0 for 6")
def two_rows_from_elsewhere():
    a = random(9, 32)
    return ops.silu(leaf(a, name="a")), ops.silu(leaf(a[[0, 1, 5, 3, 4, 5, 0, 7, 8]]))


@mistake("wrong index", "adds 1 to pos")
def position_off_by_one():
    return rope(range(251, 263))


@mistake("wrong index", "keeps only 8 bits of pos")
def position_in_a_byte():
    return rope(np.arange(250, 262) % 256)


@mistake("wrong index", "adds 1 to ids")
def lookup_off_by_one():
    table, ids = leaf(random(50, 32), "q8_0"), np.array([3, 17, 8])
    return ops.get_rows(table, ops.tensor(ids, name="ids")), ops.get_rows(
        table, ops.tensor(ids + 1)
    )


@mistake("wrong index", "adds 1 to cells")
def write_off_by_one():
    cache, rows, cells = leaf(random(20, 32), "f16"), leaf(random(3, 32)), np.array([3, 4, 9])
    right = ops.set_rows(cache, rows, ops.tensor(cells, name="cells"))
    return right, ops.set_rows(cache, rows, ops.tensor(cells + 1))


@mistake("wrong index", "exchanges its operands gate (src0) and up (src1)")
def gate_and_up():
    gate, up = leaf(random(4, 32), name="gate"), leaf(random(4, 32, seed=1), name="up")
    return ops.swiglu(gate, up), ops.swiglu(up, gate)


@mistake("wrong index", "low and high nibbles")
def nibbles():
    w, x = leaf(random(16, 64), "q4_0"), random(3, 64)
    return ops.mul_mat(w, leaf(x)), x @ decoded(w)[:, K[:64] ^ 16].T


@mistake("operand ignored", "the minimum of each q4_1 block")
def minimum_of_a_block():
    w = leaf(random(16, 64), "q4_1")
    blocks = decoded(w).reshape(-1, 32)
    return ops.cast(w, "f32"), (blocks - blocks.min(-1, keepdims=True)).reshape(16, 64)


@mistake("operand ignored", "its operand sinks")
def sinks():
    return attention(lambda **x: x | {"sinks": None}, sinks=leaf(random(6)))


@mistake("operand ignored", "its operand mask")
def mask():
    scores = leaf(random(2, 5, 8))
    return ops.soft_max(scores, leaf(np.triu(np.full((5, 8), -np.inf), 1))), ops.soft_max(scores)


@mistake("strides ignored", "as if contiguous, ignoring the strides")
def permuted():
    x = random(3, 5, 16)
    view = ops.permute(leaf(x), 0, 2, 1, 3)
    return ops.rms_norm(view, eps=1e-5), ops.rms_norm(leaf(x.reshape(5, 3, 16)), eps=1e-5)


@mistake("strides ignored", "axes 0 and 1")
def transposed():
    x = random(6, 10)
    return ops.cont(leaf(x)), x.T.reshape(6, 10)


@mistake("wrong parameter", "mode = neox, not normal")
def rope_mode():
    return rope(mode="neox")


@mistake("wrong parameter", "freq_base = 12500 would, not 10000")
def rope_base():
    return rope(freq_base=12500.0)


@mistake("wrong parameter", "ignores its logit_softcap of 2")
def soft_cap():
    return attention(lambda **x: x | {"logit_softcap": 0.0}, logit_softcap=2.0)


@mistake("wrong parameter", "applies its scale of 0.2 twice")
def scale_twice():
    return attention(lambda **x: x | {"scale": 0.04})


@mistake("wrong parameter", "eps = 0.001 would, not 1e-05")
def epsilon():
    x = leaf(random(6, 64) * np.arange(1, 7)[:, None] / 10)
    return ops.rms_norm(x, eps=1e-5), ops.rms_norm(x, eps=1e-3)


@mistake("wrong op", "computes NORM, not RMS_NORM")
def another_norm():
    x = leaf(random(3, 64))
    return ops.rms_norm(x, eps=1e-5), ops.norm(x, eps=1e-5)


@mistake("low precision", "without subtracting each row's maximum")
def no_maximum():
    scores = random(6, 16) * np.float32([[1], [100], [1], [1], [200], [1]])
    with np.errstate(all="ignore"):
        return ops.soft_max(leaf(scores)), np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)


@mistake("not written", "[:, 32:37]", "past the last multiple of 8", "is x unchanged")
def tail_left_in_place():
    x = random(4, 37)
    node = ops.silu(leaf(x, name="x"))
    return node, np.where(K[:37] < 32, values(node), x)


@mistake("not written", "lane 3 of every 4 rows")
def one_thread_does_nothing():
    node = ops.sqr(leaf(random(24, 8)))
    return node, values(node) * (K[:24, None] % 4 != 3)


@mistake("unexplained NaN", "row 2 in head 1", "inputs are finite, but for the -Inf of its mask")
def garbage_times_zero():
    node = ops.soft_max(leaf(random(2, 5, 8)), leaf(np.triu(np.full((5, 8), -np.inf), 1)))
    wrong = values(node)
    wrong[1, 2] = np.nan
    return node, wrong


@mistake("operand ignored", "the minimum of each q4_1 block")
def minimum_in_a_product():
    w, x = leaf(random(16, 64), "q4_1"), random(3, 64)
    blocks = decoded(w).reshape(-1, 32)
    codes = decoded(leaf(x, "q8_0"))
    return ops.mul_mat(w, leaf(x)), codes @ (blocks - blocks.min(-1)[:, None]).reshape(16, 64).T


@mistake("low precision", "truncates its activations")
def truncating_quantiser():
    w, x = leaf(random(16, 64), "q8_0"), random(3, 2, 32)
    scale = np.abs(x).max(-1, keepdims=True) / np.float32(127)
    codes = np.trunc(x * (1 / scale)) * scale.astype(np.float16).astype(float)
    return ops.mul_mat(w, leaf(x.reshape(3, 64))), codes.reshape(3, 64) @ decoded(w).T


@mistake("low precision", "rounds its angles to f16")
def angles_in_f16():
    angles = np.float16(np.arange(250, 262)[:, None, None] * 1e4 ** (-np.arange(16) / 16))
    turned = random(12, 4, 32).view(np.complex64) * np.exp(1j * angles.astype(float))
    return rope()[0], turned.view(float)


@mistake("wrong parameter", "by 63, which is n - 1")
def sample_variance():
    x = random(5, 64)
    wrong = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True, ddof=1) + 1e-5)
    return ops.norm(leaf(x), eps=1e-5), wrong


@mistake("wrong parameter", "adds eps to the square root")
def epsilon_outside():
    x = random(6, 64) / 50
    return ops.rms_norm(leaf(x), eps=1e-5), x / (np.sqrt((x * x).mean(-1, keepdims=True)) + 1e-5)


@mistake("wrong result", "does not rescale its sum of values")
def no_rescaling():
    q, k, v = random(1, 6, 16), random(1, 20, 16), random(1, 20, 16, seed=1)
    scores = q @ k.mT
    stale = np.exp(scores - np.maximum.accumulate(scores, -1))
    wrong = stale @ v / np.exp(scores - scores.max(-1, keepdims=True)).sum(-1, keepdims=True)
    return ops.flash_attn_ext(leaf(q), leaf(k), leaf(v), scale=1), wrong.swapaxes(0, 1)


@mistake("wrong index", "the slope of the head before")
def alibi_off_by_one():
    scores, mask = leaf(random(4, 5, 8)), -np.abs(random(5, 8))
    return (ops.soft_max(scores, leaf(mask * by), max_bias=8) for by in (1, 4))


@mistake("wrong index", "other rows of table", "41 for 17")
def lookup_of_any_row():
    table = leaf(random(50, 64), "q8_0", "table")
    return (ops.get_rows(table, ops.tensor(np.array([3, row, 8]))) for row in (17, 41))


@mistake("operand ignored", "ignores pos", "or is not applied at all")
def position_zero():
    return rope([0] * 12)


@mistake("wrong index", "keeps only 7 bits of cells")
def write_that_wraps():
    cache, rows = leaf(random(200, 32), "f16"), leaf(random(1, 32))
    return (ops.set_rows(cache, rows, ops.tensor(np.array([n]), name="cells")) for n in (133, 5))


@mistake("wrong index", "Those rows go to expert 2, with 2 rows")
def second_row_of_an_expert():
    ids, w, x = (
        ops.tensor(np.array([[2], [0], [2], [1]])),
        leaf(random(4, 16, 32)),
        random(4, 1, 32),
    )
    return ops.mul_mat_id(w, leaf(x), ids), ops.mul_mat_id(w, leaf(x[[0, 1, 0, 3]]), ids)


@mistake("scaled result", "head 4", "There it is -1 times")
def one_head_negated():
    node, _ = attention()
    return node, values(node) * np.where(K[:6, None] == 4, -1, 1)


@pytest.mark.parametrize(("make", "kind", "told"), MISTAKES)
def test_the_mistake_is_named(make, kind, told):
    finding = finding_of(*make())
    assert finding.kind == kind, finding.message
    for words in told:
        assert words in f"{finding.message} {finding.fix}"


@pytest.mark.parametrize("make", [lambda: product()[0], lambda: attention()[0], lambda: rope()[0]])
@pytest.mark.parametrize("where", [np.s_[...], np.s_[2], np.s_[..., 1, 5]])
def test_an_error_that_no_mistake_gives_has_no_cause(make, where):
    node = make()
    wrong = values(node)
    wrong[where] += 0.3 * wrong.std() * random(*wrong.shape, seed=9)[where]
    finding = finding_of(node, wrong)
    assert finding.kind in ("wrong result", "wrong elements")
    assert finding.message.endswith("No mistake that ggnb knows reproduces it.")


@pytest.mark.parametrize(
    ("where", "told"),
    [
        (np.s_[:, :, 6::8], "lane 6 of every 8 channels"),
        (np.s_[8:], "the last 4 tokens"),
        (np.s_[:, 1::2, 16:], "the last 16 channels (from 16 on) in heads 1 and 3"),
        (np.s_[3, 2], "one row, [3, 2, :]"),
        (np.s_[:, :, 8:16], "channels 8 to 15 (block 1, in blocks of 8)"),
    ],
)
def test_where_the_error_lies(where, told):
    node, _ = rope()
    wrong = values(node)
    wrong[where] += random(*wrong.shape, seed=9)[where]
    assert told in finding_of(node, wrong).message
