"""What every family of ops is written in. docs/adding-an-op.md shows how."""

from ggnb._core import Array as Array, Four as Four, Layout as Layout, Tensor as Tensor
from ggnb.ops._namespace import Namespace as Namespace, Packed as Packed
from ggnb.ops._op import Domain as Domain, Op as Op, building as building, declare as declare
