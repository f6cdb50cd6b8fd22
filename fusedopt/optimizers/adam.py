"""Adam and AdamW."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..optimizer import Optimizer
from ..options import Options, document_options
from ..param_groups import Group
from ..state.proxy import StateProxy
from .common import apply_maximize_and_decay, convert_timm_weight_decay, get_torch_defaults


@document_options
class Adam(Optimizer, torch.optim.Adam):
    """`torch.optim.Adam` in one pass over memory.

    With `g` the gradient after `maximize` and weight decay, and `t` the parameter's step count from 1::

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g * g                amsgrad: use the largest v so far
        p -= lr / (1 - beta1**t) * m / (sqrt(v / (1 - beta2**t)) + eps)

    See Kingma and Ba (2015), "Adam: a method for stochastic optimization". The bias corrections are computed in fp64
    on the device.

    >>> p = torch.ones(2, requires_grad=True)
    >>> opt = Adam([p], lr=0.25)
    >>> p.sum().backward()
    >>> opt.step()
    >>> p.tolist()
    [0.75, 0.75]

    Args:
        params: Tensors, (name, tensor) pairs, or dicts that define groups.
        lr: The learning rate.
        betas: The decay rates of the moving averages of the gradient and of its square.
        eps: Added to the denominator, to keep it above zero.
        weight_decay: Adds `weight_decay * p` to the gradient.
        amsgrad: Use the largest `v` so far in the denominator.
        foreach: Accepted for compatibility with torch. The kernel runs either way.
        maximize: Maximize the objective instead of minimizing it.
        capturable: Accepted for compatibility with torch. The kernel runs either way.
        differentiable: Let autograd record the step. It then runs as eager PyTorch operations, not as a kernel.
        fused: Let a `GradScaler` step without synchronizing with the GPU. The kernel runs either way.
        decoupled_weight_decay: Decay with `p *= 1 - lr * weight_decay`, not through the gradient, as AdamW does.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Sequence[float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        modes = {"foreach": foreach, "capturable": capturable, "differentiable": differentiable, "fused": fused}
        flags = {"amsgrad": amsgrad, "maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay}
        numbers = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, get_torch_defaults(torch.optim.Adam, **numbers, **flags, **modes), **options)

    def rule(self, p: Tensor, g: Tensor, state: StateProxy, group: Mapping[str, Any]) -> Tensor:
        if g.is_sparse:
            raise RuntimeError("Adam does not support sparse gradients")
        p, g = apply_maximize_and_decay(p, g, group)
        (beta1, beta2), step = group["betas"], state["step"]
        m = state["exp_avg"] = (1 - beta1) * g + beta1 * state.get("exp_avg", 0.0)
        # A maximum would accumulate the peaks of 8-bit rounding noise, and shorten the steps.
        v = state.get("exp_avg_sq", 0.0, wide=torch.bfloat16 if group["amsgrad"] else False)
        v = state["exp_avg_sq"] = (1 - beta2) * g * g + beta2 * v
        if group["amsgrad"]:
            v = state["max_exp_avg_sq"] = torch.maximum(state.get("max_exp_avg_sq", 0.0), v)
        root = v.sqrt() * torch.rsqrt(1 - beta2**step) + group["eps"]
        return p - group["lr"] / (1 - beta1**step) * (m / root)  # type: ignore[no-any-return]

    def convert_group(self, saved: Group) -> None:
        if "betas" in saved and "amsgrad" not in saved and "foreach" in saved:  # RAdam and NAdam have Adam's state
            raise ValueError("this checkpoint is from another kind of optimizer: its groups have no amsgrad")
        if not saved.pop("bias_correction", True):  # apex and Transformer Engine have this option
            raise ValueError("this checkpoint has bias_correction=False, which fusedopt's Adam does not implement")
        convert_timm_weight_decay(saved)


@document_options
class AdamW(Adam, torch.optim.AdamW):
    """`torch.optim.AdamW` in one pass over memory: `Adam`, after `p *= 1 - lr * weight_decay`.

    See Loshchilov and Hutter (2019), "Decoupled weight decay regularization".

    >>> p = torch.ones(2, requires_grad=True)
    >>> opt = AdamW([p], lr=0.25, weight_decay=1.0)
    >>> p.sum().backward()
    >>> opt.step()
    >>> p.tolist()
    [0.5, 0.5]

    Args:
        params: Tensors, (name, tensor) pairs, or dicts that define groups.
        lr: The learning rate.
        betas: The decay rates of the moving averages of the gradient and of its square.
        eps: Added to the denominator, to keep it above zero.
        weight_decay: Each step multiplies the weights by `1 - lr * weight_decay`.
        amsgrad: Use the largest `v` so far in the denominator.
        maximize: Maximize the objective instead of minimizing it.
        foreach: Accepted for compatibility with torch. The kernel runs either way.
        capturable: Accepted for compatibility with torch. The kernel runs either way.
        differentiable: Let autograd record the step. It then runs as eager PyTorch operations, not as a kernel.
        fused: Let a `GradScaler` step without synchronizing with the GPU. The kernel runs either way.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Sequence[float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        modes: Any = {"foreach": foreach, "capturable": capturable, "differentiable": differentiable, "fused": fused}
        modes |= {"maximize": maximize, "decoupled_weight_decay": True}
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **modes | options)

    def convert_group(self, saved: Group) -> None:
        super().convert_group(saved)
        saved["decoupled_weight_decay"] = True  # as in torch
