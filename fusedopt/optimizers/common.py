"""The code that the built-in optimizers share: torch's argument validation, `maximize` and weight decay."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..options import check_numeric_options
from ..param_groups import Group


def get_torch_defaults(torch_class: type, **arguments: Any) -> Any:
    """Build torch's optimizer with these arguments, so that it validates them, and return its `defaults`."""
    python_arguments = {key: value for key, value in arguments.items() if not isinstance(value, Tensor)}
    check_numeric_options(python_arguments, _get_default_arguments(torch_class))
    return torch_class([torch.empty(0)], **arguments).defaults


@functools.cache
def _get_default_arguments(torch_class: type) -> dict[str, Any]:
    return {name: parameter.default for name, parameter in inspect.signature(torch_class).parameters.items()}


def apply_maximize_and_decay(p: Tensor, g: Tensor, group: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """Return the weight and the gradient after `maximize` and either kind of weight decay."""
    decay, is_sparse = group["weight_decay"], g.is_sparse
    if group["maximize"]:
        g = -g
    if is_sparse and not decay:
        return p, g
    if not group["decoupled_weight_decay"]:
        # Without a branch, groups with and without decay share a launch. `where` avoids the NaN of `0 * inf`.
        return p, torch.where(decay != 0, g + decay * p, g)
    if is_sparse:
        raise RuntimeError("decoupled_weight_decay is not compatible with sparse gradients")
    return p * (1 - group["lr"] * decay), g


def convert_timm_weight_decay(saved: Group) -> None:
    """Set `decoupled_weight_decay` for timm's SGDW and AdamWLegacy, which always decouple and save no such option."""
    if "caution" in saved and "fused" not in saved:  # torch's classes save "fused" and not "caution"
        saved.setdefault("decoupled_weight_decay", True)


def check_not_negative(group: Group, key: str) -> None:
    if not group[key] >= 0:
        raise ValueError(f"Invalid {key} value: {group[key]}, expected 0 or more")
