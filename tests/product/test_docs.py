"""The manual's examples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import models, needs, recordings

MANUAL = sorted((needs.ROOT / "docs").glob("*.md"))
PAGES = [needs.ROOT / "README.md", needs.ROOT / "CONTRIBUTING.md", *MANUAL]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    """A page's examples run in order in one IPython, beside two models and a recording."""
    needs.slow()
    code = "\n".join(examples(page))
    if "transformers" in code or "torch" in code:
        needs.module("transformers")
    env = dict(os.environ)
    if "llama-" in code:
        programs = Path(needs.llama_program("llama-completion")).parent
        env["PATH"] += f"{os.pathsep}{programs}"
    if "run.ggtrace" in code:
        (tmp_path / "run.ggtrace").write_bytes(recordings.smollm2().path.read_bytes())
    for name, kind in {"model.gguf": "Q8_0", "model-f16.gguf": "F16"}.items():
        if name in code:
            (tmp_path / name).symlink_to(models.smollm2_gguf(kind))
    (tmp_path / "page.ipy").write_text(code)
    command = [sys.executable, "-m", "IPython", "--colors=nocolor", "page.ipy"]
    env["IPYTHONDIR"] = str(tmp_path / ".ipython")
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in MANUAL if f"(docs/{page.name})" not in readme] == []
