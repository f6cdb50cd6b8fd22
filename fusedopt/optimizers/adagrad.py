"""Adagrad, with a sum for each element or for each row."""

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
from .common import apply_maximize_and_decay, check_not_negative, get_torch_defaults


@document_options
class Adagrad(Optimizer):  # not a torch.optim.Adagrad, because DeepSpeed replaces instances of that class
    """`torch.optim.Adagrad` in one pass over memory.

    With `g` the gradient after `maximize` and weight decay, and `t` the parameter's step count from 1::

        rate = lr / (1 + (t - 1) * lr_decay)
        root(s) = sqrt(s + eps)  if eps_in_sqrt else  sqrt(s) + eps
        default:  s += g * g;  p -= rate * g / root(s)
        delayed:  p -= rate * (g / root(s)  if s > 0 else  g);  s += g * g

    See Duchi et al. (2011), "Adaptive subgradient methods for online learning and stochastic optimization". Unlike in
    torch, each group may have its own `initial_accumulator_value`. A sparse gradient updates only its own rows.

    >>> p = torch.ones(2, requires_grad=True)
    >>> opt = Adagrad([p], lr=0.25)
    >>> p.sum().backward()
    >>> opt.step()
    >>> p.tolist()
    [0.75, 0.75]

    Args:
        params: Tensors, (name, tensor) pairs, or dicts that define groups.
        lr: The learning rate.
        lr_decay: The decay of the learning rate with the step count.
        weight_decay: Adds `weight_decay * p` to the gradient.
        initial_accumulator_value: The starting value of the sum of squared gradients.
        eps: Added to the denominator, to keep it above zero.
        foreach: Accepted for compatibility with torch. The kernel runs either way.
        maximize: Maximize the objective instead of minimizing it.
        differentiable: Let autograd record the step. It then runs as eager PyTorch operations, not as a kernel.
        fused: Let a `GradScaler` step without synchronizing with the GPU. The kernel runs either way.
        eps_in_sqrt: Add `eps` before taking the root.
        delayed: Divide by the sum of earlier gradients only. It needs `eps_in_sqrt=True`. It can multiply a gradient by
            up to `1 / sqrt(eps)`, so raise `eps` to about 1e-8.
        decoupled_weight_decay: Decay with `p *= 1 - lr * weight_decay`, not through the gradient.
    """

    eager_state = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        eps_in_sqrt: bool = False,
        delayed: bool = False,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        modes = {"foreach": foreach, "maximize": maximize, "differentiable": differentiable, "fused": fused}
        numbers = {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps}
        defaults = get_torch_defaults(
            torch.optim.Adagrad, **numbers, initial_accumulator_value=initial_accumulator_value, **modes
        )
        defaults.update(eps_in_sqrt=eps_in_sqrt, delayed=delayed, decoupled_weight_decay=decoupled_weight_decay)
        super().__init__(params, defaults, **options)

    def check_group(self, group: Group) -> None:
        check_not_negative(group, "initial_accumulator_value")
        if group["delayed"] and not group["eps_in_sqrt"]:
            raise ValueError("delayed=True requires eps_in_sqrt=True, since it diverges otherwise")

    def rule(self, p: Tensor, g: Tensor, state: StateProxy, group: Mapping[str, Any]) -> Tensor:
        if g.is_sparse and group["weight_decay"]:
            raise RuntimeError("weight_decay option is not compatible with sparse gradients")
        p, g = apply_maximize_and_decay(p, g, group)
        rate = group["lr"] / (1 + (state["step"] - 1) * group["lr_decay"]) if group["lr_decay"] else group["lr"]
        previous_sum = self._accumulate_squares(g, state, group["initial_accumulator_value"])
        s = previous_sum if group["delayed"] else state["sum"]
        root = (s + group["eps"]).sqrt() if group["eps_in_sqrt"] else s.sqrt() + group["eps"]
        if group["delayed"]:
            root = torch.where(s > 0, root, 1.0)
        return p - rate * (g / root)  # type: ignore[no-any-return]

    def _accumulate_squares(self, g: Tensor, state: StateProxy, start: Any) -> Any:
        """Add this gradient to the sum of squares, and return the previous sum."""
        previous_sum = state.get("sum", start)
        state["sum"] = previous_sum + g * g
        return previous_sum

    def share_memory(self) -> None:
        """Move the state to shared memory, for training in several processes."""
        self.init_state()
        for param_state in self.state.values():
            for tensor in filter(torch.is_tensor, param_state.values()):
                tensor.share_memory_()


class RowWiseAdagrad(Adagrad):
    """Adagrad with one sum for each row, as in FBGEMM, so that an embedding table needs almost no state::

        s += mean(g * g over the row);  p -= rate * g / root(s)

    A row is everything after the first dimension, and `sum` has the shape `(rows, 1)` for a table. It is fp32, or fp64
    for an fp64 table, regardless of `state_dtype`. Gradients may be sparse or dense. The arguments are `Adagrad`'s.

    >>> table = torch.nn.Embedding.from_pretrained(torch.ones(3, 2), freeze=False, sparse=True)
    >>> opt = RowWiseAdagrad(table.parameters(), lr=0.25)
    >>> table(torch.tensor([1, 1])).sum().backward()
    >>> opt.step()
    >>> table.weight[:, 0].tolist(), opt.state[table.weight]["sum"].tolist()
    ([1.0, 0.75, 1.0], [[0.0], [4.0], [0.0]])
    """

    def _accumulate_squares(self, g: Tensor, state: StateProxy, start: Any) -> Any:
        previous_sum = state.get("sum", start, per_row=True)
        state["sum"] = previous_sum + state.row_mean(g * g)
        return previous_sum
