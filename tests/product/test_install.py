"""Each way of installing, into a new environment outside the checkout.

Every test builds ggnb and installs its dependencies, so only the sdist's wheel is tried without
`--exhaustive`, and that borrows the dependencies of the environment that runs the tests.
"""

import os
import site
import subprocess
import sys
import sysconfig
import tarfile
import zipfile

import pytest

from support import needs
from support.installing import do_the_main_job, new_python, run, without_tools


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    needs.module("build")
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--sdist", "-o", folder, needs.ROOT, cwd=folder)
    return next(folder.glob("*.tar.gz"))


@pytest.fixture
def unpacked(sdist, tmp_path):
    with tarfile.open(sdist) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / sdist.name.removesuffix(".tar.gz")


def repaired(wheel):
    """As PyPI takes it. It must need no library that auditwheel would have to copy into it."""
    needs.module("auditwheel")
    tools = os.environ | {
        "PATH": f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}"
    }
    run(sys.executable, "-m", "auditwheel", "repair", wheel, cwd=wheel.parent, env=tools)
    (result,) = wheel.parent.glob("wheelhouse/*manylinux*.whl")
    with zipfile.ZipFile(result) as archive:
        assert not [name for name in archive.namelist() if name.startswith("ggnb.libs/")]
    return result


def pytest_generate_tests(metafunc):
    if "way" in metafunc.fixturenames:
        full = metafunc.config.getoption("--exhaustive")
        ways = ["wheel", "sdist", "git", "binder", "editable"]
        metafunc.parametrize("way", ways if full else ["wheel"])


@pytest.mark.xdist_group("install")
def test_the_main_job_runs_after_installing(way, sdist, unpacked, tmp_path, exhaustive):
    needs.program("npm")
    python = new_python(tmp_path)
    install = [python, "-m", "pip", "install"]
    if way == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", sdist, cwd=tmp_path)
        wheel = repaired(next(tmp_path.glob("ggnb-*.whl")))
        options = ["--only-binary=:all:"] if exhaustive else ["--no-deps"]
        run(*install, *options, wheel, cwd=tmp_path, env=without_tools(python))
        if not exhaustive:
            packages = next(python.parents[1].glob("lib/*/site-packages"))
            (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    elif way == "binder":
        path = f"{python.parent}{os.pathsep}{os.environ['PATH']}"
        run("bash", "binder/postBuild", cwd=unpacked, env=os.environ | {"PATH": path})
    elif way == "editable":
        run(*install, "--editable", unpacked, cwd=tmp_path)
    else:
        run(*install, sdist if way == "sdist" else f"git+{needs.ROOT.as_uri()}", cwd=tmp_path)
    do_the_main_job(python, tmp_path)


@pytest.mark.xdist_group("install")
@pytest.mark.parametrize(
    ("programs", "message"),
    [((), "apt install g++"), (("c++", "as", "ld"), "Node.js 20 or newer")],
    ids=["compiler", "node"],
)
def test_a_missing_build_tool_is_named(unpacked, tmp_path, programs, message):
    (tools := tmp_path / "bin").mkdir()
    for name in ("make", "sh", "uname", *programs):
        (tools / name).symlink_to(needs.program(name))
    hidden = {"PATH": str(tools)} | ({} if programs else {"CXX": "no-such-compiler"})
    command = [needs.program("cmake"), "-S", unpacked, "-B", tmp_path / "build"]
    done = subprocess.run(command, env=hidden, capture_output=True, text=True)
    assert done.returncode != 0
    assert message in " ".join(done.stderr.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "call", "extra"),
    [
        ("torch", "gg.from_torch(None)", "[torch]"),
        ("transformers", "gg.from_transformers('a/b', prompt='c')", "[torch]"),
        ("jupyterlab", "sys.exit(main(['demo']))", "[lab]"),
    ],
)
def test_a_missing_extra_is_named(tmp_path, module, call, extra):
    code = f"import sys, ggnb as gg; from ggnb._cli import main; sys.modules[{module!r}] = None; "
    done = subprocess.run(
        [sys.executable, "-c", code + call], cwd=tmp_path, capture_output=True, text=True
    )
    assert extra in done.stderr.splitlines()[-1]
