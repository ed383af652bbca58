"""The steps of ggml's optimisers, which update a parameter in place."""

from typing import Any

from ggnb.ops._family import Layout, Namespace, Tensor, declare
from ggnb.ops._rules import need, same_ne, typed
from ggnb.ops._traits import UPDATE

__all__ = ["opt_step_adamw", "opt_step_sgd"]


def _step_shape(a: Tensor, *others: Tensor, params: Tensor, count: int) -> Layout:
    typed(("f32",), a, *others, params)
    same_ne(a, *others)
    need(params.layout.size == count, f"there must be {count} parameters", params)
    return a.layout


def _sgd_shape(a: Tensor, grad: Tensor, params: Tensor) -> Layout:
    return _step_shape(a, grad, params=params, count=2)


@declare(_sgd_shape, writes=0, traits=[UPDATE])
def OPT_STEP_SGD(xp: Namespace, node: Tensor, a: Any, grad: Any, params: Any) -> Any:
    rate, decay = params.reshape(-1)
    return a * (1 - rate * decay) - rate * grad


def opt_step_sgd(a: Tensor, grad: Tensor, params: Tensor) -> Tensor:
    """`a` after a · (1 − α·wd) − α · grad is written to it. params: α and wd."""
    return OPT_STEP_SGD(a, grad, params)


def _adamw_shape(a: Tensor, grad: Tensor, m: Tensor, v: Tensor, params: Tensor) -> Layout:
    return _step_shape(a, grad, m, v, params=params, count=7)


@declare(_adamw_shape, writes=0, traits=[UPDATE])
def OPT_STEP_ADAMW(
    xp: Namespace, node: Tensor, a: Any, grad: Any, m: Any, v: Any, params: Any
) -> Any:
    rate, beta1, beta2, eps, decay, unbias1, unbias2 = params.reshape(-1)
    m, v = m * beta1 + grad * (1 - beta1), v * beta2 + grad * grad * (1 - beta2)
    return a * (1 - rate * decay) - rate * (m * unbias1) / (xp.sqrt(v * unbias2) + eps)


def opt_step_adamw(a: Tensor, grad: Tensor, m: Tensor, v: Tensor, params: Tensor) -> Tensor:
    """`a` after one step of AdamW. ggml also stores the new moments in `m` and `v`; ggnb does not.

    params: α, β1, β2, ε, wd, and the corrections 1 / (1 − β1ᵗ) and 1 / (1 − β2ᵗ).
    """
    return OPT_STEP_ADAMW(a, grad, m, v, params)
