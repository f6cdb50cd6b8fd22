"""RMSprop, in PyTorch's form and in TensorFlow's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from ..optimizer import Optimizer
from ..options import Options, check_numeric_options, document_options
from ..param_groups import Group
from ..state.migrations import is_dcp_placeholder, make_dcp_placeholder
from ..state.proxy import StateProxy
from .common import apply_maximize_and_decay, check_not_negative, get_torch_defaults


@document_options
class RMSprop(Optimizer, torch.optim.RMSprop):
    """`torch.optim.RMSprop` in one pass over memory.

    With `g` the gradient after `maximize` and weight decay::

        v = alpha * v + (1 - alpha) * g * g                      v starts at initial_square_avg
        centered:        a += (1 - alpha) * (g - a);  s = max(v - a * a, ulp * v)       otherwise s = v
        d = g / sqrt(s + eps)  if eps_in_sqrt else  g / (sqrt(s) + eps)
        no momentum:     p -= lr * d
        momentum:        b = momentum * b + d;       p -= lr * b
        lr_in_momentum:  b = momentum * b + lr * d;  p -= b

    The centered form is from Graves (2013), "Generating sequences with recurrent neural networks". `ulp` is the
    machine epsilon of `v`'s dtype. torch lacks the floor `ulp * v`, and so gives NaN when a gradient is steady.

    >>> p = torch.ones(2, requires_grad=True)
    >>> opt = RMSprop([p], lr=0.125, alpha=0.75)
    >>> p.sum().backward()
    >>> opt.step()
    >>> p.tolist()
    [0.75, 0.75]

    Args:
        params: Tensors, (name, tensor) pairs, or dicts that define groups.
        lr: The learning rate.
        alpha: The decay rate of the moving average of the squared gradient.
        eps: Added to the denominator, to keep it above zero.
        weight_decay: Adds `weight_decay * p` to the gradient.
        momentum: The momentum factor, by which the buffer is multiplied at each step.
        centered: Divide by the gradient's standard deviation instead of its root mean square.
        capturable: Accepted for compatibility with torch. The kernel runs either way.
        foreach: Accepted for compatibility with torch. The kernel runs either way.
        maximize: Maximize the objective instead of minimizing it.
        differentiable: Let autograd record the step. It then runs as eager PyTorch operations, not as a kernel.
        fused: Let a `GradScaler` step without synchronizing with the GPU. The kernel runs either way.
        eps_in_sqrt: Add `eps` before taking the root.
        initial_square_avg: The starting value of the moving average of the squared gradient.
        lr_in_momentum: Multiply by `lr` before adding to the momentum buffer, as TensorFlow does, instead of after.
        decoupled_weight_decay: Decay with `p *= 1 - lr * weight_decay`, not through the gradient.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        fused: bool | None = None,
        eps_in_sqrt: bool = False,
        initial_square_avg: float = 0.0,
        lr_in_momentum: bool = False,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        numbers = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay, "momentum": momentum}
        modes = {"foreach": foreach, "differentiable": differentiable}
        defaults = get_torch_defaults(
            torch.optim.RMSprop, **numbers, centered=centered, capturable=capturable, maximize=maximize, **modes
        )
        get_torch_defaults(torch.optim.SGD, **modes, fused=fused)  # validates `fused`, which torch's RMSprop lacks
        defaults.update(fused=fused, eps_in_sqrt=eps_in_sqrt, initial_square_avg=initial_square_avg)
        defaults.update(lr_in_momentum=lr_in_momentum, decoupled_weight_decay=decoupled_weight_decay)
        super().__init__(params, defaults, **options)

    def check_group(self, group: Group) -> None:
        _convert_timm_options(group)
        check_numeric_options(group, {"initial_square_avg": 0.0})
        check_not_negative(group, "initial_square_avg")

    def rule(self, p: Tensor, g: Tensor, state: StateProxy, group: Mapping[str, Any]) -> Tensor:
        if g.is_sparse:
            raise RuntimeError("RMSprop does not support sparse gradients")
        p, g = apply_maximize_and_decay(p, g, group)
        lr, alpha, centered = group["lr"], group["alpha"], bool(group["centered"])
        v = state.get("square_avg", group["initial_square_avg"], wide=centered)
        v = state["square_avg"] = alpha * v + (1 - alpha) * g * g
        if centered:
            a = state.get("grad_avg", 0.0, wide=True)
            a = state["grad_avg"] = a + (1 - alpha) * (g - a)
            v = torch.maximum(v - a * a, state.eps("square_avg") * v)  # a smaller difference is rounding error
        d = g / ((v + group["eps"]).sqrt() if group["eps_in_sqrt"] else v.sqrt() + group["eps"])
        if group["momentum"]:
            b = group["momentum"] * state.get("momentum_buffer", 0.0, wide=centered)
            d = state["momentum_buffer"] = b + (lr * d if group["lr_in_momentum"] else d)
            if group["lr_in_momentum"]:
                return p - d  # type: ignore[no-any-return]
        return p - lr * d  # type: ignore[no-any-return]

    def convert_group(self, saved: Group) -> None:
        if "decoupled_decay" in saved:  # only timm's checkpoints have this key
            saved.setdefault("eps_in_sqrt", True)
            saved.setdefault("initial_square_avg", 1.0)
        if "alpha" in saved:
            saved.setdefault("initial_square_avg", self.defaults["initial_square_avg"])
        if saved.get("momentum"):  # a library without this option does not multiply its buffer by lr
            saved.setdefault("lr_in_momentum", False)
        _convert_timm_options(saved)


@document_options
class RMSpropTF(RMSprop):
    """RMSprop with the arguments and defaults of `timm.optim.RMSpropTF`. Each class loads the other's checkpoints.

    Args:
        params: Tensors, (name, tensor) pairs, or dicts that define groups.
        lr: The learning rate.
        alpha: The decay rate of the moving average of the squared gradient.
        eps: Added to the denominator, to keep it above zero.
        weight_decay: Adds `weight_decay * p` to the gradient.
        momentum: The momentum factor, by which the buffer is multiplied at each step.
        centered: Divide by the gradient's standard deviation instead of its root mean square.
        decoupled_decay: timm's name for `decoupled_weight_decay`. It also works as a key of a group.
        corrected_weight_decay: Not implemented: `True` raises an error.
        lr_in_momentum: Multiply by `lr` before adding to the momentum buffer, as TensorFlow does, instead of after.
        caution: Not implemented: `True` raises an error.
        foreach: Accepted for compatibility with torch. The kernel runs either way.
        eps_in_sqrt: Add `eps` before taking the root.
        initial_square_avg: The starting value of the moving average of the squared gradient.

    It also takes `maximize`, `differentiable`, `fused` and `capturable`, as `RMSprop` does.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.9,
        eps: float = 1e-10,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        decoupled_decay: bool = False,
        corrected_weight_decay: bool = False,
        lr_in_momentum: bool = True,
        caution: bool = False,
        foreach: bool | None = None,
        *,
        eps_in_sqrt: bool = True,
        initial_square_avg: float = 1.0,
        **options: Any,
    ) -> None:
        _convert_timm_options({"corrected_weight_decay": corrected_weight_decay, "caution": caution})
        options.update(eps_in_sqrt=eps_in_sqrt, initial_square_avg=initial_square_avg, lr_in_momentum=lr_in_momentum)
        if decoupled_decay:
            options["decoupled_weight_decay"] = True
        super().__init__(params, lr, alpha, eps, weight_decay, momentum, centered, foreach=foreach, **options)

    def convert_group(self, saved: Group) -> None:
        if "maximize" in saved:  # saved by torch or by fusedopt; only torch's groups lack the keys below
            saved.setdefault("eps_in_sqrt", False)
            saved.setdefault("initial_square_avg", 0.0)
        super().convert_group(saved)

    def state_dict(self) -> StateDict:
        def add_timm_key(_: object, saved: StateDict) -> None:
            for group in saved["param_groups"]:
                _convert_timm_options(group)
                group["decoupled_decay"] = make_dcp_placeholder(group["decoupled_weight_decay"])

        with self.register_state_dict_post_hook(add_timm_key, prepend=True):
            return super().state_dict()


def _convert_timm_options(group: Group) -> None:
    for option in ("corrected_weight_decay", "caution"):
        if group.get(option):
            raise ValueError(f"fusedopt's RMSprop does not implement timm's {option}=True")
    if not is_dcp_placeholder(decoupled := group.pop("decoupled_decay", make_dcp_placeholder())):
        group["decoupled_weight_decay"] = decoupled
