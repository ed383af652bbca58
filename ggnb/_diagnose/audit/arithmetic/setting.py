"""Where a node ran, as far as that decides which arithmetics are legitimate."""

import re
from enum import Enum
from typing import NamedTuple

from ggnb._core import Provenance, Tensor
from ggnb._diagnose.isolate import on_gpu


class Family(Enum):
    """Backends that share their kernels. The value matches the start of their names."""

    CPU = "CPU|BLAS"
    CUDA = "CUDA|ROCm|HIP|MUSA"
    METAL = "MTL|Metal"
    VULKAN = "Vulkan"
    SYCL = "SYCL"
    OPENCL = "(GPU)?OpenCL"
    CANN = "CANN"
    RPC = "RPC"
    UNKNOWN = ""


class Setting(NamedTuple):
    backend: str
    gpu: bool
    old: bool  # a recorded ggml that is not known to be 1.0 or later
    arm: bool

    @staticmethod
    def of(known: Provenance, node: Tensor) -> "Setting":
        recorded = node.backend is not None or known.ggml_version is not None
        return Setting(
            node.backend or "CPU",
            gpu=on_gpu(node),
            old=recorded and not re.match(r"[1-9]\d*\.", str(known.ggml_version)),
            arm=str(known.machine).startswith(("arm", "aarch")),
        )

    @property
    def family(self) -> Family:
        """Of a backend that splits tensors, as Meta(CUDA0,CUDA1) does, that of its first device."""
        name = self.backend.removeprefix("Meta(")
        return next(family for family in Family if re.match(family.value, name, re.IGNORECASE))
