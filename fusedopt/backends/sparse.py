"""Sorting the indices of sparse gradients, so that a kernel finds the nonzeros of each row in one segment."""

from __future__ import annotations

from array import array
from collections.abc import Container, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fusedopt_kernels.table import KEY_BITS

from ..tensors import layout
from ..tensors.torch_internals import get_sparse_indices, get_sparse_values
from ..tensors.transfer import upload_bytes
from .table import SortedIndices


class SparseIndexError(IndexError):
    """A sparse gradient has an index outside its shape."""

    def __init__(self, tensor_index: int) -> None:
        self.tensor_index = tensor_index


def sort_indices(
    grads: Sequence[Tensor], column_count: int, written_storages: Container[int], backend: str
) -> tuple[SortedIndices, bytes]:
    """Return the sorted indices and each gradient's address in buffer 0. Unlike `coalesce()`, it does not synchronize.

    `written_storages` has the address of each storage that the step modifies. Values in one of those are copied.
    """
    all_values, addresses = list(map(get_sparse_values, grads)), array("q")
    row_bytes, nnz_counts = column_count * all_values[0].itemsize, [values.shape[0] for values in all_values]
    *starts, nnz = accumulate(nnz_counts, initial=0)
    for k, values in enumerate(all_values):
        storage = values.untyped_storage()
        if not values.is_contiguous() or storage.data_ptr() in written_storages or storage.nbytes() < values.nbytes:
            layout.check_storage_size(values, "a sparse gradient")
            all_values[k] = values.clone(memory_format=torch.contiguous_format)
        addresses.append(all_values[k].data_ptr() - starts[k] * row_bytes)  # nonzeros are numbered across tensors
    sort: Any = _sort_on_host if backend == "cpu" else _sort_on_device
    keys, permutation, key_bits, tensor_starts = sort(grads, starts, nnz)
    return SortedIndices(keys, permutation, key_bits, tensor_starts, max(nnz_counts), all_values), addresses.tobytes()


def _sort_on_host(grads: Sequence[Tensor], starts: list[int], nnz: int) -> tuple[Tensor, Tensor, int, None]:
    from fusedopt_kernels.cpu.sort import compile_sort

    radix_sort = compile_sort()
    keys, permutation = (torch.empty(nnz, dtype=torch.int64, device="cpu") for _ in range(2))
    outputs = keys.data_ptr(), permutation.data_ptr()
    for tensor_index, (grad, start, end) in enumerate(zip(grads, starts, [*starts[1:], nnz], strict=True)):
        if start < end:
            row_indices = get_sparse_indices(grad).contiguous()
            max_row = radix_sort(row_indices.data_ptr(), end - start, (tensor_index << KEY_BITS) + 1, start, *outputs)
            if max_row >= grad.shape[0]:
                raise SparseIndexError(tensor_index)
    return keys, permutation, KEY_BITS, None


def _sort_on_device(grads: Sequence[Tensor], starts: list[int], nnz: int) -> tuple[Tensor, Tensor, int, Tensor]:
    from .triton_rowwise import make_keys

    if grads[0].is_cpu:  # under Triton's interpreter
        check_sparse_grads(grads)
    key_bits, key_dtype = max(grad.shape[0] for grad in grads).bit_length(), torch.int32
    if len(grads) << key_bits > 1 << 31:
        key_bits, key_dtype = KEY_BITS, torch.int64
    row_indices = [get_sparse_indices(grad).contiguous() for grad in grads]
    tensor_starts = upload_bytes(
        array("q", starts + list(map(Tensor.data_ptr, row_indices))).tobytes(), grads[0].device
    )
    keys, permutation = make_keys(tensor_starts, nnz, key_bits, key_dtype).sort(stable=True)
    return keys, permutation, key_bits, tensor_starts


def check_sparse_grads(grads: Sequence[Tensor]) -> None:
    """Check each gradient's storage size and, on a CPU, its indices. Reading a GPU's indices would synchronize."""
    for tensor_index, grad in enumerate(grads):
        if grad.is_sparse and layout.is_base_strided_tensor(indices := get_sparse_indices(grad)):
            layout.check_storage_size(get_sparse_values(grad), "a sparse gradient")
            if grad.is_cpu:
                sizes = indices.new_tensor(grad.shape[: len(indices)]).unsqueeze(1)
                if ((indices < 0) | (indices >= sizes)).any():
                    raise SparseIndexError(tensor_index)
