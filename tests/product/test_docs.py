"""Every example in the manual runs and prints what its page shows, and every link leads somewhere.

| A block tagged | Is |
|---|---|
| python | Run with its page's others, in order, in one IPython |
| sh | Run in bash, a command at a time, in its scene of support/manual/scenes.py |
| text, json | The output of the example before it |
| anything, after the line "In `path`:" | A quotation of that file |

Any other block fails, unless ELSEWHERE says what runs it.
"""

import re
import shlex
import subprocess
import sys

import pytest

from support import manual, needs
from support.manual import MANUAL, PAGES, scenes

BLOCKS = [block for page in PAGES for block in manual.blocks(page)]

# What installs, runs the suite, or needs a GPU or several hosts: a pattern for the command or the
# block, the file that runs it or is the script, and what that file must hold.
ELSEWHERE = {
    r"scripts/demo": ("tests/product/test_workflow.py", "source scripts/install.sh; install_ggnb"),
    r"scripts/setup": ("tests/product/test_workflow.py", "source scripts/install.sh; install_ggnb"),
    r"source \.venv/bin/activate": ("scripts/install.sh", "python3 -m venv .venv"),
    r"scripts/test": (".ci/run", "scripts/test"),
    r"scripts/gpu": ("tests/jax_backend/test_accelerator.py", "scripts/gpu"),
    r"pytest (--fast|tests/.*)": ("scripts/test", "exec pytest"),
    r'pip install "\.\[lab\]"': ("binder/postBuild", 'install --no-cache-dir ".[lab]"'),
    r"pip install pytest nbval": ("pyproject.toml", '"nbval'),
    r"ggnb demo": ("tests/product/test_cli.py", 'cli("demo"'),
    r"python -m benchmarks.*": ("benchmarks/__main__.py", "--list"),
    r"python tests/ops/test_docs\.py": ("tests/ops/test_docs.py", '"__main__"'),
    r"python tests/product/test_public_names\.py > \S+": (
        "tests/product/test_public_names.py",
        '"__main__"',
    ),
    r"jax\.distributed\.initialize.*": (
        "tests/jax_backend/sharded.py",
        "jax.distributed.initialize",
    ),
}
DRAWINGS = [("architecture.md", "Architecture")]


def elsewhere(text):
    return next((key for key in ELSEWHERE if re.fullmatch(key, text, re.DOTALL)), None)


def to_run(block):
    return [command for command in block.commands() if not elsewhere(command)]


def tagged(language):
    return [block for block in BLOCKS if block.language == language and not block.source]


def name(block):
    return ": ".join(block.place)


def scene_of(block):
    return scenes.FOR_SHELL.get(block.place, scenes.HEALTHY)


def pytest_generate_tests(metafunc):
    full = metafunc.config.getoption("--exhaustive")
    if "session" in metafunc.fixturenames:
        chosen = [b for b in tagged("sh") if to_run(b) and (full or not scene_of(b).exhaustive)]
        metafunc.parametrize("session", chosen, ids=name)
    if "symptom" in metafunc.fixturenames:
        four = [block for block in tagged("sh") if block.page.name == "symptoms.md"]
        metafunc.parametrize("symptom", four if full else four[-1:], ids=name)


def assert_shown(block, printed):
    if block.shown is not None:
        assert manual.is_shown(block.shown, printed), f"{name(block)} prints:\n{printed}"


def run_commands(block, scene, folder):
    """What they print."""
    commands, printed = to_run(block), ""
    env = scene.set(folder, "\n".join(commands))
    streams = {"stdin": subprocess.DEVNULL, "capture_output": True, "errors": "replace"}
    for command, status in zip(commands, [*scene.statuses, *[0] * len(commands)], strict=False):
        shell = ["bash", "-o", "pipefail", "-c", command]
        done = subprocess.run(shell, cwd=folder, env=env, **streams)
        assert done.returncode == status, f"{command}\n{done.stderr[-1500:]}\n{done.stdout[-4000:]}"
        printed += done.stdout
    return printed


def test_shell_examples_run(session, tmp_path):
    assert_shown(session, run_commands(session, scene_of(session), tmp_path))


def test_a_symptoms_command_finds_nothing_without_its_fault(symptom, tmp_path):
    assert symptom.shown
    assert ": ok" in run_commands(symptom, scenes.HEALTHY, tmp_path).splitlines()[0]


@pytest.mark.parametrize(
    "page", sorted({block.page for block in tagged("python")}), ids=lambda page: page.name
)
def test_python_examples_run(page, tmp_path):
    examples = [block for block in tagged("python") if block.page == page]
    code = "print('<next example>')\n".join(block.text for block in examples)
    env = scenes.FOR_PYTHON.set(tmp_path, code) | {"IPYTHONDIR": str(tmp_path / ".ipython")}
    (tmp_path / "page.ipy").write_text(code)
    command = [sys.executable, "-m", "IPython", "--colors=nocolor", "page.ipy"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    for block, printed in zip(examples, done.stdout.split("<next example>"), strict=True):
        assert_shown(block, printed)


@pytest.mark.parametrize("block", [block for block in BLOCKS if block.source], ids=name)
def test_a_quotation_is_in_its_file(block):
    source = (needs.ROOT / block.source).read_text()
    assert [part for part in block.text.split("\n\n") if part.strip("\n") not in source] == []


def untested(blocks):
    others = [b for b in blocks if b.language not in ("python", "sh") and not b.source]
    return [name(b) for b in others if not elsewhere(b.text) and b.place not in DRAWINGS]


def test_no_block_is_untested():
    assert untested(BLOCKS) == []
    assert scenes.FOR_SHELL.keys() <= {block.place for block in tagged("sh")}


@pytest.mark.parametrize("language", ["", "py", "bash", "text"])
def test_a_new_block_that_nothing_runs_is_noticed(language, tmp_path):
    (page := tmp_path / "new.md").write_text(f"```sh\nls\n```\n# New\n```{language}\nls\n```\n")
    assert untested(manual.blocks(page)) == ["new.md: New"]


def test_what_is_run_elsewhere_is_still_there():
    commands = [command for block in tagged("sh") for command in block.commands()]
    used = {elsewhere(text) for text in [*commands, *(block.text for block in BLOCKS)]}
    for pattern, (file, words) in ELSEWHERE.items():
        assert pattern in used
        assert words in (needs.ROOT / file).read_text()
    words = [word for command in filter(elsewhere, commands) for word in shlex.split(command)]
    paths = [word for word in words if word.startswith(("scripts/", "tests/"))]
    assert [path for path in paths if not (needs.ROOT / path).exists()] == []


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        ("Wrong op · layer 3\n   (NMSE 2e-3, 0.51)", True),
        ("Wrong op · … 0.52)", True),
        ("Wrong … op", True),
        ("Wrong op · layer 4", False),
        ("Wrong mask", False),
        ("Wrong o", False),
        ("NMSE 1e-4", False),
        ("1e-3, 0.61", False),
    ],
)
def test_output_may_differ_only_in_wrapping_and_last_digits(shown, expected):
    assert manual.is_shown(shown, "1. Wrong op · layer 3 (NMSE 1e-3, 0.52)") is expected


def anchors(page):
    return {
        re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in manual.headings(page)
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page_and_the_symptoms_first():
    table = PAGES[0].read_text().partition("## Manual")[2]
    listed = re.findall(r"\(docs/([^)#]+)", table)
    assert listed[0] == "symptoms.md"
    assert [page.name for page in MANUAL if page.name not in listed] == []
