"""One JupyterLab, one browser and one kernel serve all the browser tests."""

import pytest

from support import lab, recordings

SETUP = """
%load_ext ggnb
import numpy as np, ipywidgets, ggnb as gg
from ggnb import ops

def small():
    a = ops.scale(ops.input("x", ne=(3, 2)), 2.0).named("a")
    w = ops.tensor(np.eye(3), name="w")
    b = ops.mul_mat(w, ops.reshape(a, (3, 2)).named("viewed")).named("b")
    n = ops.rms_norm(b, eps=1e-5).named("n")
    return gg.Graph(ops.sum(ops.log(n).named("log")).named("total"))

X = {"x": np.array([[1.0, 2, 3], [4, 5, -6]])}

def value_of(array, **options):
    return gg.run(ops.tensor(array, name="t", **options))["t"]
"""


@pytest.fixture(scope="session")
def browser():
    with lab.chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    server = lab.Server(tmp_path_factory.mktemp("jupyter"))
    yield server
    server.close()


@pytest.fixture(scope="session")
def shared_notebook(browser, server):
    notebook = lab.Notebook(browser, server, "tests.ipynb")
    notebook.python(SETUP)
    yield notebook
    notebook.close()


@pytest.fixture
def notebook(shared_notebook):
    shared_notebook.errors.clear()
    yield shared_notebook
    assert not shared_notebook.errors


@pytest.fixture
def smollm2(notebook):
    """The recording that the notebook's kernel knows as `rec`, and its prompt as `trace`."""
    recording = recordings.smollm2()
    notebook.python(f"rec = gg.Recording({str(recording.path)!r}); trace = rec.first()")
    return recording.first()
