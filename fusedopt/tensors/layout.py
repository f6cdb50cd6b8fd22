"""Queries about the memory layout of tensors."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from . import torch_internals

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
ADDRESSABLE_DEVICE_TYPES = ("cpu", "cuda")
"""Devices whose `data_ptr` is an address in one address space. On Apple GPUs, for example, it is a handle."""


def is_base_strided_tensor(tensor: Tensor) -> bool:
    """Return whether `tensor` is strided, has its own storage, and overrides no operation."""
    return (
        torch_internals.has_default_dispatch(type(tensor))
        and tensor.layout is torch.strided
        and not tensor.is_meta
        and torch_internals.has_own_storage(tensor)
    )


def is_addressable(tensor: Tensor) -> bool:
    return (tensor.is_cpu or tensor.is_cuda) and is_base_strided_tensor(tensor)


def is_in_shared_memory(value: object) -> bool:
    """Return whether `value` is a CPU tensor in shared memory. `Tensor.is_shared` is also true for all GPU tensors."""
    return isinstance(value, Tensor) and value.is_cpu and is_base_strided_tensor(value) and value.is_shared()


def get_address(tensor: Tensor) -> int:
    """Return the address of the first element, or 0 if the tensor is not addressable."""
    return tensor.data_ptr() if is_addressable(tensor) else 0


def get_extent(tensor: Tensor) -> int:
    """Return the number of bytes from the first element to the end of the last."""
    if not is_addressable(tensor) or not tensor.numel():
        return 0
    if tensor.is_contiguous():
        return tensor.nbytes
    last_offset = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.itemsize * (1 + last_offset)


def is_dense(tensor: Tensor) -> bool:
    """Return whether some permutation of the dimensions is contiguous."""
    if tensor.is_contiguous():
        return True
    expected_stride = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected_stride:
            return False
        expected_stride *= size
    return True


def is_expanded(tensor: Tensor) -> bool:
    """Return whether a zero stride makes several elements share an address."""
    strides = tensor.stride()
    return (
        0 in strides
        and tensor.numel() > 0
        and any(size > 1 and not stride for size, stride in zip(tensor.shape, strides, strict=True))
    )


def have_same_strides(a: Tensor, b: Tensor) -> bool:
    """Compare the strides of two tensors of one shape, except those of dimensions of size 1."""
    if a.stride() == b.stride() or not a.numel():
        return True
    return all(
        size == 1 or stride_a == stride_b
        for size, stride_a, stride_b in zip(a.shape, a.stride(), b.stride(), strict=True)
    )


def flatten_in_memory_order(dense_tensor: Tensor) -> Tensor:
    return dense_tensor.as_strided((dense_tensor.numel(),), (1,))


def get_fallback_reason(param: Tensor, grad: Tensor) -> str:
    """Return why a kernel cannot access `param` and `grad` as two matching flat arrays, or "" if it can."""
    if (
        is_base_strided_tensor(param)
        and torch_internals.has_default_dispatch(type(grad))
        and grad.layout is not torch.strided
    ):
        return f"a gradient with layout {grad.layout}"
    for tensor in (param, grad):
        if tensor.is_meta:
            return "on meta"
        if not is_base_strided_tensor(tensor):
            return f"not a plain strided tensor ({type(tensor).__name__}, {tensor.layout})"
    if param.device.type not in ADDRESSABLE_DEVICE_TYPES:
        return f"on {param.device.type}"
    if not is_dense(param):
        return "a view with gaps"
    if not have_same_strides(param, grad):
        return "the gradient's strides differ from the parameter's"
    if param.is_conj() or param.is_neg() or grad.is_conj() or grad.is_neg():
        return "a lazily conjugated or negated view"
    return ""


def get_column_count(tensor: Tensor) -> int:
    """Return the number of elements in a row, which spans all dimensions after the first."""
    return tensor.shape[1:].numel()


def get_rowwise_fallback_reason(param: Tensor, grad: Tensor) -> str:
    """Like `get_fallback_reason`, for a row-wise pass. `grad` may be sparse."""
    is_sparse = torch_internals.has_default_dispatch(type(grad)) and grad.is_sparse
    if reason := get_fallback_reason(param, param if is_sparse else grad):
        return reason
    if is_sparse and (grad.sparse_dim() != 1 or grad.is_complex() or not param.is_contiguous()):
        return "a sparse gradient that is not real rows of a contiguous table"
    if not get_column_count(param):
        return "empty rows"
    if param.shape[:1].numel() > 1 and param.stride(0) != get_column_count(param):
        return "rows that are not contiguous in memory"
    return ""


def get_real_numel(tensor: Tensor) -> int:
    """Return the number of real values. A complex element counts as two."""
    return tensor.numel() * (2 if tensor.is_complex() else 1)


def promote_sparse(tensor: Tensor) -> Tensor:
    """Cast a sparse tensor to at least fp32, so that its duplicates sum accurately. Return a dense one unchanged."""
    return tensor if tensor.layout is torch.strided else tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def get_scalar_device(device: torch.device) -> torch.device:
    """Return the device for the scalars of tensors on `device`. Accelerators that may lack fp64 use the CPU."""
    return device if device.type in (*ADDRESSABLE_DEVICE_TYPES, "meta") else torch.device("cpu")


def get_reduction_device(tensors: Sequence[Tensor]) -> torch.device:
    """Return the device for a scalar that is reduced over all `tensors`: their first GPU, if they have one."""
    devices = dict.fromkeys(map(get_scalar_device, dict.fromkeys(tensor.device for tensor in tensors)))
    return min(devices, key=lambda device: ("cuda", "cpu", "meta").index(device.type), default=torch.device("cpu"))


def _get_required_storage_bytes(tensor: Tensor) -> int:
    extent = get_extent(tensor)
    return extent and int(tensor.storage_offset()) * tensor.itemsize + extent


def is_storage_too_small(tensor: Tensor) -> bool:
    """Return whether the storage was resized below the tensor's extent, as sharding libraries do to free it."""
    required_bytes = _get_required_storage_bytes(tensor)
    return required_bytes > 0 and tensor.untyped_storage().nbytes() < required_bytes


def check_storage_size(tensor: Tensor, name: str) -> None:
    if is_storage_too_small(tensor):
        raise RuntimeError(
            f"{name} has no memory: its storage was resized to {tensor.untyped_storage().nbytes()} bytes, and "
            f"{_get_required_storage_bytes(tensor)} are expected. Restore it before the step."
        )
