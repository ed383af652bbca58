"""The DSL: ggml's ops under their own names, with its operand order and its `ne` order."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from ggnb._base.calls import exported as _exported
from ggnb._base.mistakes import no_attribute as _no_attribute
from ggnb.ops import _other_names
from ggnb.ops._arithmetic import *
from ggnb.ops._attention import *
from ggnb.ops._conv import *
from ggnb.ops._copies import *
from ggnb.ops._generated import *
from ggnb.ops._glu import *
from ggnb.ops._hyper_connections import *
from ggnb.ops._im2col import *
from ggnb.ops._leaves import *
from ggnb.ops._linear_attention import *
from ggnb.ops._matmul import *
from ggnb.ops._matrices import *
from ggnb.ops._norms import *
from ggnb.ops._optimisers import *
from ggnb.ops._pool import *
from ggnb.ops._rearrange import *
from ggnb.ops._reductions import *
from ggnb.ops._repeat import *
from ggnb.ops._rope import *
from ggnb.ops._rows import *
from ggnb.ops._softmax import *
from ggnb.ops._sorting import *
from ggnb.ops._sparse_attention import *
from ggnb.ops._ssm import *
from ggnb.ops._unary import *
from ggnb.ops._upscale import *
from ggnb.ops._views import *
from ggnb.ops._windowed_attention import *

# Type checkers go by each family's `__all__`, and would take a computed one here for an empty one.
globals()["__all__"] = _NAMES = [name for name in dir() if not name.startswith("_")]
globals().update({name: _exported(globals()[name]) for name in _NAMES})

if not _TYPE_CHECKING:  # which would let any name pass

    def __getattr__(name: str) -> None:
        raise _no_attribute(__name__, name, lambda name: _other_names.hint(name, _NAMES))
