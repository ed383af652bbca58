"""A notebook debugger for ggml compute graphs."""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

# Started inside a checkout, Python finds these sources first. The compiled parts are with the
# installed copy.
__path__ = pkgutil.extend_path(__path__, __name__)

from ggnb._base.calls import exported
from ggnb._base.errors import Error
from ggnb._base.mistakes import no_attribute
from ggnb._base.top_level import hint

if TYPE_CHECKING:
    from ggnb import models, ops
    from ggnb._capture.record import record
    from ggnb._capture.torch import from_torch
    from ggnb._capture.transformers import from_transformers
    from ggnb._core.graph import Graph
    from ggnb._core.report import Finding, Report
    from ggnb._core.tensor import Tensor
    from ggnb._core.trace import Trace
    from ggnb._core.value import Value
    from ggnb._diagnose.audit import audit
    from ggnb._diagnose.check import check
    from ggnb._diagnose.compare import compare
    from ggnb._diagnose.diagnose import diagnose
    from ggnb._diagnose.profile import profile
    from ggnb._diagnose.reduce import reduce
    from ggnb._diagnose.snapshot import assert_snapshot
    from ggnb._formats.ggtrace.recording import Recording
    from ggnb._formats.load import load
    from ggnb._formats.log_writer import to_log
    from ggnb._render.dot import to_dot
    from ggnb._run import run
    from ggnb._save import save
    from ggnb._to_jax import to_jax
    from ggnb._widgets import show
    from ggnb.ops._backward import backward

# These load on first use, so that `import ggnb` needs only the standard library.
_LAZY = {
    "Finding": "_core",
    "Graph": "_core",
    "Recording": "_formats.ggtrace.recording",
    "Report": "_core",
    "Tensor": "_core",
    "Trace": "_core",
    "Value": "_core",
    "assert_snapshot": "_diagnose.snapshot",
    "audit": "_diagnose.audit",
    "backward": "ops._backward",
    "check": "_diagnose.check",
    "compare": "_diagnose.compare",
    "diagnose": "_diagnose.diagnose",
    "from_torch": "_capture.torch",
    "from_transformers": "_capture.transformers",
    "load": "_formats.load",
    "load_ipython_extension": "_ipython",
    "profile": "_diagnose.profile",
    "record": "_capture.record",
    "reduce": "_diagnose.reduce",
    "run": "_run",
    "save": "_save",
    "show": "_widgets",
    "to_dot": "_render.dot",
    "to_jax": "_to_jax",
    "to_log": "_formats.log_writer",
    "unload_ipython_extension": "_ipython",
}

__all__ = [
    "Error",
    "Finding",
    "Graph",
    "Recording",
    "Report",
    "Tensor",
    "Trace",
    "Value",
    "assert_snapshot",
    "audit",
    "backward",
    "check",
    "compare",
    "diagnose",
    "from_torch",
    "from_transformers",
    "load",
    "models",
    "ops",
    "profile",
    "record",
    "reduce",
    "run",
    "save",
    "show",
    "to_dot",
    "to_jax",
    "to_log",
]


def __getattr__(name: str) -> Any:
    if name in ("models", "ops"):
        return importlib.import_module(f"ggnb.{name}")
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("ggnb")
    if name not in _LAZY:
        raise no_attribute(__name__, name, hint)
    if name != "record":  # which starts its program first
        importlib.import_module("ggnb.ops")  # it gives tensors their operators
    found = getattr(importlib.import_module(f"ggnb.{_LAZY[name]}"), name)
    globals()[name] = found if isinstance(found, type) else exported(found)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
