"""Detection of wrappers under which an optimizer sees flattened parameters, or incomplete or scaled gradients."""

from __future__ import annotations

import gc
import inspect
import math
import sys
import sysconfig
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from ..param_groups import RuleOptimizer, format_param_name, list_params
from ..runtime.trace_cache import TraceCache
from ..runtime.tracing import Signature
from ..tensors import layout, torch_internals
from .autograd_entry import BackwardCall
from .autograd_graph import BackwardGraph


class PartitioningWrapper(NamedTuple):
    name: str
    advice: str
    supports_norm_group: bool = False
    """Whether `grad_norm_group` suffices. It does not for DeepSpeed, which also steps one parameter group at a time."""


PARTITIONING_WRAPPERS = {
    "torch.distributed.optim.zero_redundancy_optimizer": PartitioningWrapper(
        "ZeroRedundancyOptimizer",
        "Pass grad_norm_group=<its process group>, or call clip_grad_norm_(model.parameters(), ...) instead.",
        supports_norm_group=True,
    ),
    "fairscale.optim.oss": PartitioningWrapper(
        "FairScale's OSS", "Call its clip_grad_norm instead.", supports_norm_group=True
    ),
    "deepspeed.runtime.zero": PartitioningWrapper(
        "DeepSpeed's ZeRO", "Set gradient_clipping in DeepSpeed's configuration instead."
    ),
    "deepspeed.runtime.bf16_optimizer": PartitioningWrapper(
        "DeepSpeed's bf16 optimizer", "Set gradient_clipping instead."
    ),
    "deepspeed.runtime.pipe": PartitioningWrapper("DeepSpeed's pipeline engine", "Set gradient_clipping instead."),
}
"""The wrappers that partition the parameters across ranks, by the prefix of their module name."""


def _iterate_caller_modules() -> Iterator[str]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame.f_globals.get("__name__", "")


def check_not_partitioned(*, has_norm_group: bool) -> None:
    """Raise if one of the `PARTITIONING_WRAPPERS` would hide gradients from clipping.

    They set no attribute on the optimizer or its tensors, so they are detected from the call stack.
    """
    for module_name in _iterate_caller_modules():
        for prefix, wrapper in PARTITIONING_WRAPPERS.items():
            if module_name.startswith(prefix) and not (has_norm_group and wrapper.supports_norm_group):
                raise ValueError(
                    f"max_grad_norm needs all gradients, but under {wrapper.name} it would see only some. "
                    f"{wrapper.advice}"
                )


def check_not_in_backward_hook() -> None:
    if torch_internals.is_in_backward():
        raise RuntimeError(
            "max_grad_norm needs all gradients, but a step in a backward hook would see only some. "
            "Step after backward(), or leave max_grad_norm unset."
        )


def reset_fsdp(model: torch.nn.Module) -> bool:
    """Clear the state that an interrupted backward pass leaves in FSDP2, and return whether that was possible."""
    roots: list[Any] = [
        module
        for module in model.modules()
        if torch_internals.is_fsdp_root(module) and hasattr(module, "reset_iter_state")
    ]
    for root in roots:
        root.reset_iter_state()
    return bool(roots)


class OriginalParams:
    """The parameters that were passed to the optimizer, before any wrapper replaced them in its groups.

    A wrapper's flat buffer has the shape of a bias. It is recognized by three properties: it was not passed to the
    optimizer, its group has no matrix, and the groups have fewer matrices than were passed.
    """

    def __init__(self) -> None:
        self._matrix_count = 0
        self._non_matrix_ids: set[int] = set()

    def add_params(self, params: Sequence[Tensor]) -> None:
        non_matrices = [param for param in params if not _is_matrix(param)]
        self._matrix_count += len(params) - len(non_matrices)
        self._non_matrix_ids.update(map(id, non_matrices))

    def check_not_flattened(self, optimizer: RuleOptimizer, traces: TraceCache) -> None:
        """Raise if a row-wise rule would treat each element of a flattened matrix as a row."""
        groups = optimizer.param_groups
        all_params = list_params(groups)
        candidates = [param for param in all_params if id(param) not in self._non_matrix_ids]
        if 1 not in map(Tensor.dim, candidates) or sum(map(_is_matrix, all_params)) >= self._matrix_count:
            return
        for group_index, group in enumerate(groups):
            params = group["params"]
            new_vectors = (
                i
                for i, candidate in enumerate(params)
                if id(candidate) not in self._non_matrix_ids and candidate.dim() == 1
            )
            if (index := next(new_vectors, None)) is not None and not any(map(_is_matrix, params)):
                name = format_param_name(groups, group_index, index)
                trace, _ = traces.get_trace(optimizer, group, Signature(torch.float32, torch.float32), name)
                if trace.update_program.is_rowwise:
                    raise ValueError(
                        f"this optimizer needs whole rows, but {name} is a vector that has replaced its matrices. "
                        "A wrapper that flattens parameters does that, such as DeepSpeed's ZeRO. "
                        "Keep the matrices out of the wrapper, or shard them with fully_shard."
                    )


def _is_matrix(param: Tensor) -> bool:
    """Return whether a row has several elements. ZeRO stage 3 empties a parameter, and sets `ds_shape`."""
    if (shape := getattr(param, "ds_shape", None)) is None:
        shape = () if is_lazy(param) or param.is_nested or param.dim() < 2 else param.shape
    return math.prod(tuple(shape)[1:]) > 1


class _InstanceFinder:
    """Finds the live instances of a class that sets no attribute on the tensors that it manages.

    That requires a scan of the heap. Each instance references its class, so the scan is repeated only when the
    reference count of a class has changed or an instance has been collected. Free-threaded Python defers those
    counts, so there the caller must force a scan.
    """

    def __init__(self, base_class: type) -> None:
        self._base_class = base_class
        self._reference_counts: list[int] = []
        self._instances: list[weakref.ref[Any]] = []
        self.is_exhaustive = True
        """Whether the last scan covered the whole heap. `gc.freeze()` hides the objects that existed before it."""

    def find_instances(self, *, force_scan: bool = False) -> list[Any]:
        classes = [self._base_class]
        for cls in classes:
            classes += cls.__subclasses__()
        reference_counts = list(map(sys.getrefcount, classes))
        if (
            force_scan
            or reference_counts != self._reference_counts
            or any(reference() is None for reference in self._instances)
        ):
            referrers = gc.get_referrers(*classes)
            self._reference_counts = reference_counts
            self._instances = [weakref.ref(referrer) for referrer in referrers if type(referrer) in classes]
            self.is_exhaustive = any(referrer is self._base_class.__mro__ for referrer in referrers)
        return [instance for reference in self._instances if (instance := reference()) is not None]


HAS_DEFERRED_REFERENCE_COUNTS = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))

_scanned_factors: Any = WeakIdKeyDictionary()
"""The tensors that existed when the heap was last scanned for a scaler that owns them."""
_scaler_finder, _ddp_finder = _InstanceFinder(torch.amp.GradScaler), _InstanceFinder(DistributedDataParallel)


def check_no_late_reduction(model: torch.nn.Module, params: Sequence[Tensor]) -> None:
    """Raise under a wrapper that reduces gradients only after their post-accumulate hooks have run."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    param_ids, wrapper_name = set(map(id, params)), ""
    ddp_wrappers = set(_ddp_finder.find_instances())  # `model` may be the module inside the wrapper
    if not _ddp_finder.is_exhaustive:
        ddp_wrappers.update(module for module in model.modules() if isinstance(module, DistributedDataParallel))
    ddp_modules = [wrapper.module for wrapper in ddp_wrappers if hasattr(wrapper, "module")]  # set by its constructor
    if any(id(param) in param_ids for module in ddp_modules for param in module.parameters()):
        wrapper_name = "DistributedDataParallel"
    elif any(map(torch_internals.is_fsdp1_flattened, params)):
        wrapper_name = "FullyShardedDataParallel"
    elif any(name.startswith("deepspeed.") for name in (type(model).__module__, *_iterate_caller_modules())):
        wrapper_name = "DeepSpeed"
    if wrapper_name:
        raise RuntimeError(
            f"step_in_backward cannot work under {wrapper_name}, which reduces gradients after their hooks have run. "
            "Shard the model with fully_shard, or call backward() and then step()."
        )


def check_loss_not_scaled(call: BackwardCall) -> None:
    """Raise if a `GradScaler` has scaled the loss of `call`.

    A scaler first calls the optimizer after backward. Until then, it is detectable only as a factor in the graph.
    """
    scales = _find_loss_scales()
    if not (scales or HAS_DEFERRED_REFERENCE_COUNTS) and _scaler_finder.is_exhaustive:
        return
    root_factors = list(filter(_may_be_loss_scale, map(torch_internals.get_right_factor, call.get_root_nodes())))
    nodes = BackwardGraph(call).nodes if scales or HAS_DEFERRED_REFERENCE_COUNTS else ()
    saved_tensors = [saved.data for node in nodes for saved in torch_internals.iterate_saved_tensors(node)]
    factors = root_factors + list(filter(_may_be_loss_scale, saved_tensors))
    if HAS_DEFERRED_REFERENCE_COUNTS and not all(factor in _scanned_factors for factor in factors):
        scales = _find_loss_scales(force_scan=True)
        _scanned_factors.update((factor, None) for factor in factors)
    # An output gradient may be the result of `scaler.scale(torch.ones(()))`, so only its value identifies it.
    output_grads: list[Any] = list(filter(_may_be_loss_scale, call.output_grads)) if scales else []
    has_scale = any(_is_same_scale(factor, scale) for scale in scales for factor in factors)
    has_scale |= any(float(grad) == float(scale) != 1 for scale in scales for grad in output_grads)
    if has_scale or (root_factors and not _scaler_finder.is_exhaustive):
        raise RuntimeError(
            "step_in_backward cannot take a loss that a GradScaler has scaled, since the scaler must check all "
            "gradients before any is used. Train in bf16, which needs no scaler, or use scaler.step(opt)."
        )


def _find_loss_scales(*, force_scan: bool = False) -> list[Tensor]:
    scales = map(torch_internals.get_loss_scale, _scaler_finder.find_instances(force_scan=force_scan))
    return [scale for scale in scales if scale is not None]


def _is_same_scale(factor: Tensor, scale: Tensor) -> bool:
    """Return whether `factor` is `scale`, or the copy of it that a scaler uses for a loss on another device."""
    return factor.is_set_to(scale) if factor.device == scale.device else float(factor) == float(scale)


def _may_be_loss_scale(value: Any) -> bool:
    is_base_tensor = isinstance(value, Tensor) and layout.is_base_strided_tensor(value)
    return is_base_tensor and not value.dim() and value.dtype is torch.float32 and not value.requires_grad
