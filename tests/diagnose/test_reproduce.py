import ast
import json
import subprocess
import sys

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._analysis.measures import nmse
from ggnb._core.report import Site
from ggnb._diagnose import reproduce
from ggnb._diagnose.notebook import Criterion
from support import models, needs, rounding
from support.planting import planted


def normal(*shape, **options):
    return ops.tensor(np.random.default_rng(shape).standard_normal(shape), **options)


def passes(folder):
    """Run the notebook's cells in this process, which is much quicker than a kernel."""
    cells = json.loads((folder / "bug.ipynb").read_text())["cells"]
    code = "\n".join(cell["source"] for cell in cells if cell["cell_type"] == "code")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        try:
            exec(code, {})
        except (gg.Error, AssertionError) as error:
            assert "finding" in str(error) or isinstance(error, AssertionError)  # noqa: PT017
            return False
    return True


def assert_tests_for(finding, faulty, fixed, folder):
    """The notebook fails alone and on the faulty run, and passes on the fixed one."""
    gg.save(finding, folder / "bug.ggtrace")
    assert (folder / "bug.ggtrace").stat().st_size < 2**21
    assert not passes(folder)
    for trace, good in ((faulty, False), (fixed, True)):
        gg.save(trace, folder / "bug.again.ggtrace")
        assert passes(folder) == good
    return gg.load(folder / "bug.ggtrace")


def slightly_off(name="y"):
    fixed = gg.run(ops.neg(ops.mul_mat(normal(8, 64, type="q8_0"), normal(3, 64)).named(name)))
    return gg.run(fixed.graph, patch={0: fixed[0].numpy() * 1.001}), fixed


def test_nbval_fails_while_the_fault_stands_and_passes_once_it_is_gone(tmp_path):
    needs.module("nbval")
    faulty, fixed = slightly_off()
    gg.save(gg.audit(faulty).findings[0], tmp_path / "bug.ggtrace")
    command = [sys.executable, "-m", "pytest", "--nbval", "--nbval-current-env", "bug.ipynb"]
    before = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "1 failed, 1 passed" in before.stdout
    assert "is 1.001 times" in before.stdout
    gg.save(fixed, tmp_path / "bug.again.ggtrace")
    subprocess.run(command, cwd=tmp_path, check=True)


def test_a_large_node_is_cut_down_to_the_part_at_fault(tmp_path):
    fixed = gg.run(ops.mul_mat(normal(20_000, 256, name="w"), normal(2, 256, name="x")).named("y"))
    values = fixed["y"].numpy()
    values[1, 15_000] += 1
    faulty = gg.run(fixed.graph, patch={"y": values})
    saved = assert_tests_for(gg.audit(faulty).findings[0], faulty, fixed, tmp_path)
    assert [value.name for value in saved] == ["y", "w", "x", "expected"]
    healed = saved["y"].numpy().astype(np.float64)
    healed.flat[np.argmax(healed - saved["expected"].numpy())] -= 1
    rounding.assert_close(healed, saved["expected"].numpy(), rounding.alone(saved["y"]))


def test_strides_are_kept(tmp_path):
    x = normal(6, 96)
    fixed = gg.run(ops.silu(ops.view(x, (32, 6), nb=x.nb)).named("y"))
    faulty = gg.run(fixed.graph, patch={"y": gg.run(ops.silu(ops.view(x, (32, 6))))[-1].numpy()})
    saved = assert_tests_for(gg.audit(faulty).findings[0], faulty, fixed, tmp_path)
    assert gg.audit(saved).findings[0].kind == "strides ignored"


def test_a_fault_in_one_of_our_backends_is_computed_afresh(tmp_path, monkeypatch):
    from ggnb._backends import jax

    def execute(plan, buffers, options):
        store = gg.run(ops.tensor([1.0, 2.0]) * 5, backend="reference")
        return type(store.store.computed)({plan.steps[0]: store.store.buffer(store.graph[0])}, {})

    with monkeypatch.context() as patch:
        patch.setattr(jax, "execute", execute)
        trace = gg.run(ops.neg(ops.tensor([1.0, 2.0])), backend="jax")
        gg.save(gg.audit(trace).findings[0], tmp_path / "bug.ggtrace")
        assert not passes(tmp_path)
    assert passes(tmp_path)


def attention(cache_spike=0.0, mask_spike=0.0):
    stale, mask = np.zeros((8, 32)), np.triu(np.full((4, 8), -np.inf), 1)
    stale[6, 3], mask[0, 0] = cache_spike, mask_spike
    cache = ops.tensor(stale, type="f16", name="cache")
    k = ops.set_rows(cache, normal(4, 32), ops.tensor(range(4)))
    return ops.flash_attn_ext(normal(4, 32), k, k, ops.tensor(mask, type="f16"), scale=1.0)


def product(level):
    return ops.mul_mat(normal(8, 64, type="q4_1"), ops.tensor(np.full((2, 64), level)))


@pytest.mark.parametrize(
    ("build", "fault", "healthy"),
    [
        (attention, np.nan, 0.0),
        (lambda spike: attention(mask_spike=spike), -np.inf, 0.0),
        (product, 3000.0, 3.0),
        (lambda spike: ops.rms_norm(ops.tensor([1, spike], name="x"), eps=1e-5), -np.inf, 2.0),
    ],
)
def test_findings_of_check(build, fault, healthy, tmp_path):
    faulty = gg.run(build(fault))
    (finding,) = gg.check(faulty).findings
    saved = assert_tests_for(finding, faulty, gg.run(build(healthy)), tmp_path)
    assert gg.check(saved).findings[0].kind == finding.kind


def test_a_bad_block_of_a_model(tmp_path):
    with planted(models.smollm2_gguf("Q8_0"), tmp_path / "bad.gguf") as weights:
        weights.block_scales("token_embd.weight")[40_000, 2] = np.nan
    gg.save(gg.check(tmp_path / "bad.gguf").findings[0], tmp_path / "bug.ggtrace")
    (tmp_path / "bad.gguf").unlink()
    assert (tmp_path / "bug.ggtrace").stat().st_size < 2**19
    assert not passes(tmp_path)
    (tmp_path / "bug.again.ggtrace").symlink_to(models.smollm2_gguf("Q8_0"))
    assert passes(tmp_path)


def test_a_finding_of_compare(tmp_path):
    def run(eps):
        return gg.run(ops.neg(ops.rms_norm(normal(2000, 512, name="x") * 0.01, eps=eps).named("y")))

    faulty, fixed = run(1e-6), run(1e-5)
    assert_tests_for(gg.compare(faulty, fixed).findings[0], faulty, fixed, tmp_path)


@pytest.mark.parametrize("knows_expected", [True, False])
def test_a_factor_on_quantised_weights_is_tested_by_its_slope(knows_expected, tmp_path):
    right = np.random.default_rng(0).standard_normal((256, 256))
    faulty, fixed = (
        gg.run(ops.cont(ops.tensor(right * f, type="q4_0", name="w"))) for f in (1.02, 1)
    )
    expected = (lambda: right) if knows_expected else None
    finding = gg.Finding("w", 1, None, "NONE", "scaled", "…", about=Site(faulty, expected))
    assert_tests_for(finding, faulty, fixed, tmp_path)


def test_names_stay_text(tmp_path):
    name = "')\nraise SystemExit #{x}<script>```"
    faulty, fixed = slightly_off(name)
    assert_tests_for(gg.audit(faulty).findings[0], faulty, fixed, tmp_path)
    text, load, _ = json.loads((tmp_path / "bug.ipynb").read_text())["cells"]
    assert name in [n.value for n in ast.walk(ast.parse(load["source"])) if hasattr(n, "value")]
    assert all(line.startswith("    ") for line in text["source"].split("\n") if "<" in line)


def test_a_finding_without_values_is_refused_and_writes_nothing(tmp_path):
    trace = gg.run(ops.abs(ops.sqrt(ops.tensor([-1.0]))), keep=[])
    with pytest.raises(gg.Error, match="cannot be saved: an input has no values"):
        reproduce.save_finding(gg.check(trace).findings[0], tmp_path / "bug.ggtrace")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("special", [0.5, -np.inf])
def test_the_notebooks_own_nmse_is_ggnbs(special):
    actual, expected = np.random.default_rng(0).standard_normal((2, 50))
    actual[3] = expected[3] = special
    value, pinned = (gg.run(ops.tensor(values))[0] for values in (actual, expected))
    names = {"np": np, "value": value, "saved": [pinned]}
    exec(Criterion.NMSE.value.format(region="", limit=100), names)
    assert names["error"] / names["energy"] == pytest.approx(nmse(value, pinned), rel=1e-12)
