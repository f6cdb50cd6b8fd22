"""The keyword-only options that fusedopt adds to every optimizer, and the validation of a group's values."""

from __future__ import annotations

import ast
import contextlib
import inspect
import operator
from collections.abc import Mapping
from typing import Any, TypedDict

import torch
from torch import Tensor
from torch.optim.optimizer import required

from . import backends
from .compiler.hyperparameters import is_number, is_sequence
from .param_groups import Group, RuleOptimizer
from .tensors import layout


class Options(TypedDict, total=False):
    """Options of every fusedopt optimizer except `ConjugateGradient`:

    backend: "auto" selects the kernel by device. "triton", "cpu" or "torch" (eager PyTorch) forces one.
    max_grad_norm: Clip by the L2 norm over all groups, without modifying `.grad`. A non-finite norm skips the step.
    grad_norm_group: A process group whose ranks hold different parameters, such as pipeline stages. The norm covers
        all of them.
    seed: The seed of stochastic rounding. It must be the same on all replicas.
    error_if_unused: Raise, before anything changes, if a trainable parameter has no gradient.
    state_dtype: The dtype of the state, or its name: a floating-point dtype or int8. A dict gives one per state key.
        It may differ between groups.
    rounding: How 16-bit results are stored: "stochastic", "nearest" or "master". It may differ between groups.
    """

    backend: str
    max_grad_norm: float | None
    grad_norm_group: torch.distributed.ProcessGroup | None
    seed: int
    error_if_unused: bool
    state_dtype: torch.dtype | str | Mapping[str, torch.dtype | str] | None
    rounding: str


GLOBAL_DEFAULTS: Group = {
    "backend": "auto",
    "max_grad_norm": None,
    "grad_norm_group": None,
    "seed": 0,
    "error_if_unused": False,
}
"""The options that have one value for the whole optimizer. Loading a checkpoint does not change them."""
STORAGE_DEFAULTS: Group = {"state_dtype": None, "rounding": "stochastic"}
"""The group options that select storage formats. Loading a checkpoint does not change them either."""
ROUNDING_MODES = ("stochastic", "nearest", "master")
STATE_DTYPES = (*layout.FLOAT_DTYPES, torch.int8)


def document_options[Class: type](cls: Class) -> Class:
    """Expand `**options` in the signature and the docstring that `help(cls)` shows."""
    init: Any = vars(cls)["__init__"]
    signature = inspect.signature(init)
    *own_parameters, _ = signature.parameters.values()
    option_parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        for name, default in (GLOBAL_DEFAULTS | STORAGE_DEFAULTS).items()
    ]
    init.__signature__ = signature.replace(parameters=[*own_parameters, *option_parameters])
    cls.__doc__ = "\n\n".join(inspect.cleandoc(docstring or "") for docstring in (cls.__doc__, Options.__doc__))
    return cls


def parse_state_dtype(value: Any) -> Any:
    """Replace names such as "bfloat16" or "torch.bfloat16" with dtypes. This is the inverse of `format_state_dtype`."""
    if isinstance(value, str) and value.startswith("{"):
        with contextlib.suppress(SyntaxError, ValueError):  # validation rejects the string
            value = ast.literal_eval(value)
    if isinstance(value, Mapping):
        return {key: parse_state_dtype(dtype) for key, dtype in value.items()}
    return getattr(torch, value.removeprefix("torch."), value) if isinstance(value, str) else value


def format_state_dtype(value: Any) -> str:
    """Return one string, since `torch.distributed.checkpoint` cannot gather a dtype, and would flatten a dict."""
    return str({key: dtype and str(dtype) for key, dtype in value.items()} if isinstance(value, Mapping) else value)


def _list_dtypes(state_dtype: Any) -> list[Any]:
    return list(state_dtype.values()) if isinstance(state_dtype, dict) else [state_dtype]


def requests_int8_state(group: Mapping[str, Any]) -> bool:
    return torch.int8 in _list_dtypes(parse_state_dtype(group.get("state_dtype")))


def validate_group(optimizer: RuleOptimizer, group: Group) -> None:
    """Add missing defaults to `group`, normalize it in place, and raise if a value is invalid."""
    for key, default in optimizer.defaults.items():  # a wrapper may have inserted another optimizer's groups
        if default is not required:
            group.setdefault(key, default)
    check_numeric_options(group, optimizer.defaults)
    validate_storage_options(group)
    optimizer.check_group(group)


def check_numeric_options(group: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Raise if an option whose default is a number, or a tuple of numbers, has a value of another type."""
    for key, default in defaults.items():
        value = group.get(key, default)
        if key in GLOBAL_DEFAULTS or value is default or type(value) is type(default) is float:
            continue
        if isinstance(default, tuple | list) and default and all(map(is_number, default)):
            if not (is_sequence(value) and len(value) == len(default) and all(map(_is_scalar, value))):
                raise TypeError(f"{key} must be {len(default)} numbers, got {value!r}")
        elif is_number(default) and not _is_scalar(value):
            raise TypeError(f"{key} must be a number or a one-element tensor, got {value!r}")


def _is_scalar(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else hasattr(value, "__float__") and not is_sequence(value)


def validate_storage_options(group: Group) -> None:
    """Check `rounding` and `state_dtype`, and replace the names of dtypes in `group` with the dtypes."""
    if group["rounding"] not in ROUNDING_MODES:
        raise ValueError(f"rounding must be one of {ROUNDING_MODES}, got {group['rounding']!r}")
    state_dtype = parse_state_dtype(group["state_dtype"])
    if not all(dtype is None or dtype in STATE_DTYPES for dtype in _list_dtypes(state_dtype)):
        raise ValueError(
            f"state_dtype must be None, one of {STATE_DTYPES} or a dict of those, got {group['state_dtype']!r}"
        )
    group["state_dtype"] = state_dtype


def validate_global_option(key: str, value: Any, defaults: Mapping[str, Any]) -> Any:
    """Return `value` in the form in which groups store it, or raise if it is invalid."""
    if key == "backend":
        backends.check_backend_name(value)
    elif key == "seed":
        if not hasattr(value, "__index__"):
            raise TypeError(f"seed must be an integer, got {value!r}")
        return operator.index(value)
    elif key == "max_grad_norm" and value is not None:
        if not (_is_scalar(value) and value > 0):
            raise ValueError(f"max_grad_norm must be positive, or None for no clipping, got {value!r}")
        if defaults.get("differentiable"):
            raise ValueError(f"max_grad_norm must be None with differentiable=True, got {value!r}")
    elif key == "grad_norm_group" and not (value is None or isinstance(value, str)):
        if not isinstance(value, torch.distributed.ProcessGroup):
            raise TypeError(f"grad_norm_group must be a process group that contains this rank, got {value!r}")
        return value.group_name  # unlike the process group, its name can be copied and pickled
    return value
