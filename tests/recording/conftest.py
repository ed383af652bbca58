import functools
from pathlib import Path

import pytest

import ggnb as gg
from support import programs


@pytest.fixture(scope="session")
def program(tmp_path_factory):
    """Gives the command line for a scenario of program.c."""
    folder = tmp_path_factory.mktemp("programs")
    source = Path(__file__).with_name("program.c")

    @functools.cache
    def built(release):
        return programs.compiled(source, folder / f"program-{release}", release=release)

    return lambda *words, release="1.0": [built(release), *map(str, words)]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run.ggtrace"


@pytest.fixture
def record(program, out):
    """Records a scenario of program.c to `out`."""
    return lambda *words, release="1.0", **options: gg.record(
        program(*words, release=release), out=out, **options
    )


@pytest.fixture
def compile_text(tmp_path):
    def compile_text(name, text, *flags, release=None):
        (source := tmp_path / name).write_text(text)
        return programs.compiled(source, source.with_suffix(""), *flags, release=release)

    return compile_text
