"""The gradients of a step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import Tensor

from ..param_groups import Groups, format_param_name


def order_named_grads(groups: Groups, grads: Mapping[str, Tensor | None]) -> list[Tensor | None]:
    """Validate the argument of `step(grads=...)`, and return its gradients in the order of the parameters."""
    if not isinstance(grads, Mapping):
        raise TypeError(f"grads must map parameter names to gradients, got a {type(grads).__name__}")
    if any(len(group.get("param_names", ())) != len(group["params"]) for group in groups):
        raise ValueError("step(grads=...) needs an optimizer built from model.named_parameters()")
    names = [name for group in groups for name in group.get("param_names", ())]
    distinct_names = set(names)
    if len(distinct_names) != len(names):
        repeated_names = sorted(name for name in distinct_names if names.count(name) > 1)
        raise ValueError(f"step(grads=...) needs distinct parameter names, but these are repeated: {repeated_names}")
    if unknown_names := [name for name in grads if name not in distinct_names]:
        raise ValueError(f"grads names parameters that this optimizer does not have: {unknown_names}")
    for name, grad in grads.items():
        if grad is not None and not isinstance(grad, Tensor):
            raise TypeError(f"the gradient of parameter {name!r} is a {type(grad).__name__}, expected a tensor")
    return [grads.get(name) for name in names]


def check_no_unused_params(groups: Groups, grads: Sequence[Tensor | None]) -> None:
    indexed_params = [
        (group_index, i, param) for group_index, group in enumerate(groups) for i, param in enumerate(group["params"])
    ]
    unused_names = [
        format_param_name(groups, group_index, i)
        for (group_index, i, param), grad in zip(indexed_params, grads, strict=True)
        if grad is None and param.requires_grad
    ]
    if unused_names:
        raise RuntimeError(
            f"error_if_unused=True, and there is no gradient for {', '.join(unused_names)}. "
            "Use each in the loss, or freeze it with requires_grad_(False)."
        )
