"""Stochastic gradient descent."""

from __future__ import annotations

from collections.abc import Mapping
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
class SGD(Optimizer, torch.optim.SGD):
    """`torch.optim.SGD` in one pass over memory.

    With `g` the gradient after `maximize` and weight decay::

        b = g  on a parameter's first step, later  b = momentum * b + (1 - dampening) * g
        p -= lr * (g + momentum * b  if nesterov else  b)

    Nesterov momentum follows Sutskever et al. (2013), "On the importance of initialization and momentum in deep
    learning". Unlike in torch, the state has a `step` count as well as the `momentum_buffer`.

    >>> p = torch.ones(2, requires_grad=True)
    >>> opt = SGD([p], lr=0.25, momentum=0.9)
    >>> p.sum().backward()
    >>> opt.step()
    >>> p.tolist()
    [0.75, 0.75]

    Args:
        params: Tensors, (name, tensor) pairs, or dicts that define groups.
        lr: The learning rate.
        momentum: The momentum factor, by which the buffer is multiplied at each step.
        dampening: After the first step, each gradient enters the momentum multiplied by `1 - dampening`.
        weight_decay: Adds `weight_decay * p` to the gradient.
        nesterov: Use Nesterov momentum.
        maximize: Maximize the objective instead of minimizing it.
        foreach: Accepted for compatibility with torch. The kernel runs either way.
        differentiable: Let autograd record the step. It then runs as eager PyTorch operations, not as a kernel.
        fused: Let a `GradScaler` step without synchronizing with the GPU. The kernel runs either way.
        decoupled_weight_decay: Decay with `p *= 1 - lr * weight_decay`, not through the gradient.
    """

    first_step_entry = "momentum_buffer"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        modes = {"maximize": maximize, "foreach": foreach, "differentiable": differentiable, "fused": fused}
        numbers = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        defaults = get_torch_defaults(torch.optim.SGD, **numbers, nesterov=nesterov, **modes)
        super().__init__(params, defaults | {"decoupled_weight_decay": decoupled_weight_decay}, **options)

    def convert_group(self, saved: Group) -> None:
        convert_timm_weight_decay(saved)

    def rule(self, p: Tensor, g: Tensor, state: StateProxy, group: Mapping[str, Any]) -> Tensor:
        p, g = apply_maximize_and_decay(p, g, group)
        if momentum := group["momentum"]:
            # The buffer starts at zero, so a first step without dampening leaves it equal to g.
            dampened = torch.where(state["step"] == 1, 1.0, 1 - group["dampening"]) * g if group["dampening"] else g
            b = state["momentum_buffer"] = dampened + momentum * state.get("momentum_buffer", 0.0)
            g = g + momentum * b if group["nesterov"] else b
        return p - group["lr"] * g  # type: ignore[no-any-return]
