"""Hand-made graphs against small PyTorch modules."""

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._analysis.measures import nmse
from support import needs
from support.comparing import assert_healthy, only_finding, tried

torch = needs.module("torch")
nn = torch.nn

N = 32
X = np.random.default_rng(0).normal(size=(N, N)).astype(np.float32)


def seeded(make, spread=0.1):
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        module = make()
        for weight in module.parameters():
            weight += spread * torch.randn_like(weight)
    return module


def leaf(weight, name="", type="f32"):
    return ops.tensor(weight.detach().numpy(), name=name, type=type)


def linear(layer, x, name="", type="f32"):
    return ops.mul_mat(leaf(layer.weight, name, type), x) + leaf(layer.bias)


def compared(y, module, x=X, given=None, **options):
    trace, ref = gg.run(y, {"x": x if given is None else given}), gg.from_torch(module, x)
    return gg.compare(trace, ref, **options), trace, ref


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(N), nn.Linear(N, 64), nn.Linear(64, N)
        self.gain = nn.Parameter(torch.ones(N))

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x)))) * self.gain


def block(m, type="f32", norm=ops.norm, eps=1e-5, act=ops.gelu_erf, gain=(N, 1), last=ops.add):
    x = ops.input("x", ne=(N, N))
    h = norm(x, eps=eps).named("norm") * leaf(m.norm.weight) + leaf(m.norm.bias)
    h = act(linear(m.up, h, "up", type)).named("act")
    h = ops.mul(linear(m.down, h, "down", type), ops.reshape(leaf(m.gain, "gain"), gain))
    return last(h.named("gated"), x).named("out")


@pytest.mark.parametrize("type", ["f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "q5_0"])
@pytest.mark.parametrize("spread", [0, 0.1])
def test_healthy(type, spread):
    module = seeded(Block, spread)
    assert_healthy(compared(block(module, type), module)[0], 0.99)


@pytest.mark.parametrize("type", ["f32", "q4_0"])
@pytest.mark.parametrize(
    ("fault", "node", "words"),
    [
        ({"act": ops.gelu}, "act", "the op is GELU (the tanh form); GELU_ERF fits"),
        ({"act": ops.silu}, "act", "the op is SILU; GELU_ERF fits"),
        ({"act": lambda h: h}, "act", "its result lacks a GELU_ERF"),
        ({"act": lambda h: ops.relu(ops.gelu_erf(h))}, "act", "no such RELU"),
        ({"act": lambda h: ops.scale(ops.gelu_erf(h), 1.001)}, "act", "no such SCALE"),
        ({"gain": (1, N)}, "gated", "wrong axis, as ne (1, 32); ne (32, 1) fits"),
        ({"eps": 1e-6}, "norm", "eps is 1e-6; 1e-5 fits"),
        ({"eps": 1e-12}, "norm", "eps is 1e-12; 1e-5 fits"),
        ({"norm": ops.rms_norm}, "norm", "the op is RMS_NORM; NORM fits"),
        ({"last": ops.sub}, "out", "the op is SUB; ADD fits"),
        ({"last": lambda h, x: h}, "out", "lacks a residual; adding x"),
        ({"last": lambda h, x: h + ops.cont(ops.transpose(x))}, "out", "in the wrong order"),
    ],
)
def test_a_wrong_node_is_named(fault, node, words, type):
    module = seeded(Block)
    only_finding(compared(block(module, type, **fault), module)[0], node, words)


@pytest.mark.parametrize("fault", [{"act": ops.gelu}, {"eps": 1e-3}, {"act": ops.relu}])
def test_the_patch_mends_it_and_the_expected_values_are_right(fault):
    module = seeded(Block)
    report, trace, ref = compared(block(module, **fault), module)
    (finding,) = report.findings
    mended = tried(finding, trace)
    assert nmse(mended[-1].numpy(), ref[-1].numpy()) < 1e-12
    assert nmse(finding.about.expected(), mended[finding.index].numpy()) < 1e-12
    assert nmse(report.about.reference(finding.index), mended[finding.index].numpy()) < 1e-12
    assert max(report.about.errors, key=report.about.errors.get) == finding.index


def test_two_faults_are_both_named_in_order():
    module = seeded(Block)
    report = compared(block(module, eps=1e-6, act=ops.gelu), module)[0]
    assert [finding.node for finding in report.findings] == ["norm", "act"]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (np.roll(X, 1, axis=0), "shifted by 1 along axis 1"),
        (np.pad(X, [(0, 0), (0, 1)])[:, 1:], "shifted by 1 along axis 0, to earlier"),
        (X.T, "transpose"),
        (X * 2, "× 2"),
        (np.where(np.eye(N) * np.arange(N) == 7, 9, X), "in 1 element, first at [7, 7]"),
    ],
)
def test_a_wrong_input_is_blamed_and_the_rest_is_still_checked(given, words):
    module = seeded(Block)
    report, trace, ref = compared(block(module), module, given=given)
    finding = only_finding(report, "x", words)
    assert not report.unchecked
    assert_healthy(gg.compare(tried(finding, trace, ref), ref))


class Functional(nn.Module):
    """No submodules, so nothing is known between the input and the output."""

    def __init__(self, n=4):
        super().__init__()
        self.a, self.b = (nn.Parameter(torch.randn(n, n)) for _ in "ab")
        self.decay = nn.Parameter(torch.rand(n))

    def forward(self, x):
        return torch.softmax(0.5 * torch.tanh(x @ self.a) * self.decay[:, None], -1) @ self.b.T


def functional(m, decay=(1, 4), scale=0.5, turn=True):
    h = ops.mul_mat(leaf(m.a.T if turn else m.a, "a"), ops.input("x", ne=(4, 4)))
    h = ops.mul(ops.tanh(h), leaf(m.decay.reshape(decay[::-1]), "decay")).named("decayed")
    return ops.mul_mat(leaf(m.b, "b"), ops.soft_max(h, scale=scale).named("shares"))


def test_a_module_without_submodules():
    module, x = seeded(Functional), X[:4, :4]
    assert_healthy(compared(functional(module), module, x)[0], 0.99)
    only_finding(compared(functional(module, decay=(4, 1)), module, x)[0], "decayed", "wrong axis")
    only_finding(compared(functional(module, scale=1), module, x)[0], "shares", "1; 0.5 fits")
    only_finding(compared(functional(module, turn=False), module, x)[0], "a", "transposed")


def test_an_epsilon_too_small_to_measure_is_not_made_negative():
    module = seeded(Block)
    module.norm.eps = 1e-12
    only_finding(compared(block(module), module)[0], "norm", "eps is 1e-5; 0 fits")


def test_a_head_that_the_graph_leaves_out_is_no_fault():
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(N, N), nn.Linear(N, N)

        def forward(self, x):
            return (h := self.body(x)), self.head(h[0])

    module = seeded(Pooled)
    y = ops.mean(ops.cont(ops.transpose(linear(module.body, ops.input("x", ne=(N, N))))))
    report = compared(y, module)[0]
    assert report.ok, report
    assert report.unchecked[-1].op == "MEAN"


def test_a_leaf_of_zeros_is_left_unpaired():
    y = ops.input("x", ne=(N, N)) + ops.tensor(np.zeros((N, N)))
    module = seeded(lambda: nn.Linear(N, N))
    assert_healthy(compared(linear(module, y), module)[0], 0.99)


def test_a_module_without_weights():
    report = compared(ops.gelu(ops.input("x", ne=(N, N))).named("y"), nn.GELU())[0]
    only_finding(report, "y", "GELU_ERF fits")


class Attention(nn.Module):
    def __init__(self, window):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(N, N) for _ in range(4))
        self.window = window

    def forward(self, x):
        q, k, v = (f(x).view(8, 2, 16).transpose(0, 1) for f in (self.q, self.k, self.v))
        mask = torch.ones(8, 8).tril().triu(1 - self.window).bool()
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, mask)
        return self.out(mixed.transpose(0, 1).reshape(8, N))


def attention(m, window, merge=(0, 2, 1, 3)):
    """With Q, K and V fused, as the module's are not."""
    fused = [torch.cat([getattr(f, part) for f in (m.q, m.k, m.v)]) for part in ("weight", "bias")]
    qkv = ops.mul_mat(leaf(fused[0], "qkv"), ops.input("x", ne=(N, 8))) + leaf(fused[1])
    q, k, v = (ops.view(qkv, (16, 8, 2), nb=(4, 384, 64), offset=128 * i) for i in range(3))
    seen = np.tri(8, dtype=bool) & ~np.tri(8, 8, -window, bool)
    mask = ops.tensor(np.where(seen, 0, -np.inf), type="f16") if window else None
    shares = ops.soft_max(ops.mul_mat(k, q), mask, scale=0.25).named("shares")
    mixed = ops.mul_mat(ops.cont(ops.transpose(v)), shares)
    return linear(m.out, ops.cont(ops.permute(mixed, *merge), ne=(N, 8)).named("merged"))


@pytest.mark.parametrize(
    ("window", "fault", "node", "words"),
    [
        (4, {"window": 8}, "shares", "a plain causal mask; a sliding window of 4 fits"),
        (4, {"window": 3}, "shares", "a sliding window of 3; a sliding window of 4 fits"),
        (8, {"window": 4}, "shares", "a sliding window of 4; a causal mask fits"),
        (8, {"window": 0}, "shares", "no mask; a causal mask fits"),
        (8, {"window": 8, "merge": (0, 1, 2, 3)}, "merged", "in the wrong order"),
    ],
)
def test_attention(window, fault, node, words):
    module = seeded(lambda: Attention(window))
    report = compared(attention(module, window), module, X[:8])[0]
    assert_healthy(report, 0.99)
    assert report.tables["weights"].rows[0]["arrangement"] == "fused"
    only_finding(compared(attention(module, **fault), module, X[:8])[0], node, words)


def test_a_scale_folded_into_a_weight_is_no_fault():
    module = seeded(lambda: nn.Sequential(nn.Linear(N, N, False), nn.ReLU(), nn.Linear(N, N)))
    h = ops.mul_mat(leaf(4 * module[0].weight, "first"), ops.input("x", ne=(N, N)))
    assert_healthy(compared(linear(module[2], ops.relu(h) * 0.25), module)[0], 0.99)
    only_finding(compared(linear(module[2], ops.relu(h)), module)[0], "first", "0.weight × 4")


def test_convolutions():
    def make():
        return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.GELU(), nn.Conv2d(8, 4, 3))

    module, x = seeded(make), X.reshape(-1)[:300].reshape(1, 3, 10, 10)

    def graph(act):
        h = ops.input("x", ne=(10, 10, 3))
        for layer, pad in ((module[0], 1), (module[2], 0)):
            h = ops.conv_2d_direct(leaf(layer.weight), h, p0=pad, p1=pad)
            h = h + leaf(layer.bias[:, None, None])
            h = act(h).named("act") if pad else h
        return h

    assert_healthy(compared(graph(ops.gelu_erf), module, x)[0], 0.99)
    only_finding(compared(graph(ops.gelu_quick), module, x)[0], "act", "GELU_ERF fits")


def test_what_cannot_be_explained_is_located():
    module = seeded(Block)
    report = compared(block(module, act=lambda h: ops.sin(ops.sqr(ops.abs(ops.cos(h))))), module)[0]
    only_finding(report, "act", "the reference's down:input", "Tried in vain")


def test_what_has_no_counterpart_is_unchecked():
    module = seeded(Block)
    y = block(module)
    trace = gg.run(gg.Graph(y, ops.sum(ops.sqr(y)).named("loss")), {"x": X})
    report = gg.compare(trace, gg.from_torch(module, X))
    assert report.ok
    assert [entry.op for entry in report.unchecked] == ["SQR", "SUM"]
    other = gg.compare(trace, gg.from_torch(nn.Linear(3, 5), X[:2, :3]))
    assert (other.ok, other.checked, other.findings) == (False, 0, [])


def test_the_pairing_can_be_overridden():
    module = seeded(Block)
    y = block(module)
    points = {row["node"]: row["reference"] for row in compared(y, module)[0].tables["points"].rows}
    assert points["act"] == "down:input"
    report = compared(y, module, pairs={"act": None, "up": None, "norm": "input"})[0]
    assert "act" not in [row["node"] for row in report.tables["points"].rows]
    assert {row["weight"] for row in report.tables["weights"].rows}.isdisjoint(["up"])
    report = compared(y, module, pairs={"gain": "norm.weight"})[0]
    (row,) = (row for row in report.tables["weights"].rows if row["weight"] == "gain")
    assert (row["reference"], row["paired by"]) == ("norm.weight", "user")
    for pairs, words in [
        ({"up": "input"}, "not a weight"),
        ({"upp": None}, "Did you"),
        ([], "dict"),
    ]:
        with pytest.raises(gg.Error, match=words):
            compared(y, module, pairs=pairs)


def test_a_saved_reference_gives_the_same_report(tmp_path):
    module = seeded(Block)
    report, trace, ref = compared(block(module, act=ops.gelu), module)
    gg.save(ref, tmp_path / "ref.ggtrace")
    assert gg.compare(trace, tmp_path / "ref.ggtrace").to_dict() == report.to_dict()


def test_misuse_is_explained():
    module = seeded(Block)
    _, trace, ref = compared(block(module), module)
    for a, b, words in [(ref, trace, "run first"), (trace, module, "from_torch"), (3, ref, "int")]:
        with pytest.raises(gg.Error, match=words):
            gg.compare(a, b)
    with pytest.raises(gg.Error, match="Run it first"):
        gg.compare(trace.graph, ref)
