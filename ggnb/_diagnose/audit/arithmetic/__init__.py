"""The arithmetics that a healthy ggml may have used for a node: one file for each backend."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from ggnb._diagnose.audit.arithmetic import cpu, cuda, metal, vendors, vulkan
from ggnb._diagnose.audit.arithmetic.model import BF16, F16, F32, Arithmetic, Noise
from ggnb._diagnose.audit.arithmetic.operands import backwards
from ggnb._diagnose.audit.arithmetic.setting import Family, Setting
from ggnb._diagnose.isolate import Isolated
from ggnb.ops import _traits as traits

__all__ = ["BF16", "F16", "F32", "Arithmetic", "Family", "Noise", "Setting"]
__all__ += ["coarser", "legitimate"]

_OWN: dict[Family, Callable[[Isolated, Setting], Iterable[Arithmetic]]] = {
    Family.CPU: cpu.own,
    Family.CUDA: cuda.own,
    Family.METAL: metal.own,
    Family.VULKAN: vulkan.own,
    Family.SYCL: vendors.sycl,
    Family.OPENCL: vendors.opencl,
    Family.CANN: vendors.cann,
}


def legitimate(node: Isolated, setting: Setting) -> list[Arithmetic]:
    """The tight arithmetics, most likely first, and then ever looser ones.

    Every backend may do what the CPU does, since none is faulted for being that exact.
    """
    if node.searched:
        nearest = Arithmetic("nearest codes", "none", searched=True)
        return [nearest, replace(nearest, prepare=backwards)][: 1 + (node.op in traits.SCATTER)]
    found = list(cpu.common(node, setting))
    if own := _OWN.get(setting.family):
        found += own(node, setting)
    return sorted(found, key=lambda arithmetic: arithmetic.looseness)


def coarser(node: Isolated) -> list[Arithmetic]:
    """Every loose arithmetic that any backend or release has for this node, tightest first."""
    found: dict[Arithmetic, None] = {}
    for old in (False, True):
        setting = Setting("any", gpu=True, old=old, arm=True)
        found |= dict.fromkeys(cpu.common(node, setting))
        for own in _OWN.values():
            found |= dict.fromkeys(own(node, setting))
    return sorted((a for a in found if not a.tight), key=lambda arithmetic: arithmetic.looseness)
