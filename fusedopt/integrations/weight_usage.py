"""Whether anything other than a parameter can still reach its weight or gradient during a backward pass."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ..param_groups import OptimizerState
from ..tensors import fingerprint, layout, shards, torch_internals
from ..tensors.overlap import find_overlapping, get_memory_ranges
from ..tensors.torch_internals import UseCounts, get_use_counts
from .autograd_graph import Leaf


class OverlapCache:
    """Finds the parameters whose weight or state overlaps another's, and whose update order therefore matters.

    The plan tracks only the parameters that it has validated. When it validates the second of two overlapping
    parameters, the first has been updated already.
    """

    def __init__(self) -> None:
        self._fingerprints: fingerprint.Fingerprints | None = None
        self._param_indices: set[int] = set()

    def find_overlapping_params(self, params: list[Tensor], state: OptimizerState) -> set[int]:
        records = [(param, *state.get(param, {}).values()) for param in params]
        values = [shards.to_local(value) for record in records for value in record]
        if (fingerprints := fingerprint.compute_fingerprints_native(values)) != self._fingerprints:
            owners = [i for i, record in enumerate(records) for _ in record]
            owned_tensors = [(i, value) for i, value in zip(owners, values, strict=True) if isinstance(value, Tensor)]
            self._fingerprints, self._param_indices = fingerprints, find_overlapping(get_memory_ranges(owned_tensors))
        return self._param_indices


def has_other_references(param: Tensor, leaf: Leaf) -> bool:
    """During backward, return whether anything except `param` and its accumulation node references its memory.

    A node releases its saved tensors after it has executed. A remaining reference may still be read: a saved
    `detach()` or `.data`, another parameter in the same storage, or the reducer of `DistributedDataParallel`.
    """
    if leaf.tensor is param:
        return get_use_counts(param) != measure_baseline_use_counts()
    return _has_references_outside_fsdp(param, leaf)


def has_other_grad_references(param: Tensor) -> bool:
    """Return whether anything except `param` references its gradient, in Python or in C++."""
    grad: Any = param.grad
    param.grad = None
    try:
        # A new tensor provides the reference counts of an unshared tensor, on any version of Python and torch.
        parts = [grad, torch_internals.get_local_tensor(grad)] if shards.is_dtensor(grad) else [grad]
        probe = torch.empty(0)
        probes = [probe]
        if sys.getrefcount(parts[0]) > sys.getrefcount(probes[0]):
            return True
        if shards.is_dtensor(grad):  # FSDP2's gradients share one storage, so its use count is not checked
            return sys.getrefcount(parts[1]) > sys.getrefcount(probes[0]) or any(map(_has_cpp_references, parts))
        if grad.layout is not torch.strided:
            return _has_cpp_references(grad)
        return get_use_counts(grad) != get_use_counts(probe)
    finally:
        param.grad = grad


def _has_cpp_references(tensor: Tensor) -> bool:
    return torch_internals.get_tensor_use_count(tensor) > 1


def _has_references_outside_fsdp(param: Tensor, leaf: Leaf) -> bool:
    """Return whether the shard or the unsharded copy has more references than FSDP2's own."""
    shard, unsharded = torch_internals.get_local_tensor(param), shards.to_local(leaf.tensor)
    if not (layout.is_base_strided_tensor(shard) and layout.is_base_strided_tensor(unsharded)):
        return True  # a subclass hides its storage
    fsdp_tensors = [shard, unsharded, *leaf.flat_buffers]
    view_bases = [base for base in map(torch_internals.get_view_base, fsdp_tensors) if base is not None]
    fsdp_tensors = _deduplicate_tensors(*fsdp_tensors, *view_bases)
    # Each use count includes one reference from the Python object through which it is queried.
    storage_references = sum(get_use_counts(tensor).storage - 1 for tensor in (shard, unsharded))
    tensor_references = sum(
        get_use_counts(alias).tensor - 1 for alias in _deduplicate_tensors(*fsdp_tensors, param, leaf.tensor)
    )
    expected_tensor_references = len(view_bases) + 1  # from each view to its base, and from the accumulation node
    return storage_references > len(fsdp_tensors) or tensor_references > expected_tensor_references


def _deduplicate_tensors(*tensors: Tensor) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors}.values())


@functools.cache
@torch.inference_mode(False)
@torch.enable_grad()
def measure_baseline_use_counts() -> UseCounts:
    """Return the use counts that a post-accumulate hook sees for a parameter with no other references.

    The first call runs a backward pass, and so must not be made during another one.
    """
    probe, use_counts = Parameter(torch.ones((), device="cpu")), []
    probe.register_post_accumulate_grad_hook(lambda param: use_counts.append(get_use_counts(param)))
    probe.neg().backward()
    return use_counts[0]
