"""The packing of a list of tensors into the flat vectors of conjugate gradient, and the validation of those tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from .. import backends
from ..tensors import layout, torch_internals
from ..tensors.fingerprint import compute_fingerprints_native

ALIGNMENT = 8
"""Each tensor starts at a multiple of this many elements."""


class FlatVectorLayout:
    """The layout of a real vector, of at least fp32, that concatenates tensors, each in its memory order.

    The padding between tensors is zero, and so does not affect a dot product.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.device = tensors[0].device
        self.dtypes = [tensor.dtype for tensor in tensors]
        self.devices = [tensor.device for tensor in tensors]
        self.compute_dtype = functools.reduce(
            torch.promote_types, {dtype.to_real() for dtype in self.dtypes}, torch.float32
        )
        self.shapes = [tensor.shape for tensor in tensors]
        self.strides = [
            (tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")).stride()
            for tensor in tensors
        ]
        self.numels = list(map(layout.get_real_numel, tensors))
        *self.offsets, self.size = accumulate((numel + -numel % ALIGNMENT for numel in self.numels), initial=0)

    def make_zeros(self) -> Tensor:
        return torch.zeros(self.size, dtype=self.compute_dtype, device=self.device)

    def flatten_tensors(self, tensors: Sequence[Tensor]) -> Tensor:
        flat = self.make_zeros()
        torch_internals.foreach_copy(self.get_views(flat), list(map(_to_dense, tensors)))
        return flat

    def get_addresses(self, flat: Tensor) -> list[int]:
        base_address, itemsize = layout.get_address(flat), flat.itemsize
        return [base_address + itemsize * offset for offset in self.offsets]

    def get_view(self, flat: Tensor, index: int) -> Tensor:
        """Return tensor `index` as a view of `flat`. The view has the precision of `flat`, not of the tensor."""
        shape, strides, offset = self.shapes[index], self.strides[index], self.offsets[index]
        if self.dtypes[index].is_complex:
            return flat.view(flat.dtype.to_complex()).as_strided(shape, strides, offset // 2)
        return flat.as_strided(shape, strides, offset)

    def get_views(self, flat: Tensor) -> list[Tensor]:
        return [self.get_view(flat, index) for index in range(len(self.shapes))]

    def make_reader(self, flat: Tensor) -> Callable[[], list[Tensor]]:
        """Return a function that gives the current value of `flat` as tensors of the original dtypes and devices."""
        targets = [(dtype.to_real(), device) for dtype, device in zip(self.dtypes, self.devices, strict=True)]
        copies = {
            (dtype, device): torch.empty_like(flat, dtype=dtype, device=device)
            for dtype, device in set(targets) - {(flat.dtype, flat.device)}
        }
        views = [self.get_view(copies.get(target, flat), index) for index, target in enumerate(targets)]

        def read_tensors() -> list[Tensor]:
            for copy in copies.values():
                copy.copy_(flat)
            return list(views)

        return read_tensors


def _to_dense(tensor: Tensor) -> Tensor:
    return layout.promote_sparse(tensor.detach()).to_dense()


def check_tensors(tensors: Sequence[Any], get_name: Callable[[int], str]) -> None:
    for i, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor) or tensor.dtype.to_real() not in layout.FLOAT_DTYPES:
            actual = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(f"{get_name(i)} must be a floating-point or complex tensor, got {actual}")
        if is_lazy(tensor):
            raise TypeError(f"{get_name(i)} belongs to a lazy module, and has no shape yet: run a forward pass first")
        if torch_internals.is_fsdp1_flattened(tensor):
            raise TypeError(f"{get_name(i)} is sharded by FSDP, but conjugate gradient needs whole tensors")
        if not layout.is_base_strided_tensor(tensor):
            raise TypeError(
                f"{get_name(i)} is a {type(tensor).__name__} with layout {tensor.layout} on {tensor.device}, but "
                "conjugate gradient needs whole, ordinary tensors: it does not support sharded or sparse ones"
            )
        if layout.is_storage_too_small(tensor):
            layout.check_storage_size(tensor, get_name(i))


def select_solver_backend(backend: str, device: torch.device) -> str:
    """Return the backend for flat vectors on `device`."""
    fallback_reason = "" if device.type in layout.ADDRESSABLE_DEVICE_TYPES else f"on {device.type}"
    backend = backends.get_effective_backend(backend)
    return backends.select_backend(backend, device, fallback_reason, "the solver's vectors").backend


class ProductConverter:
    """Validates the result of a matrix-vector product, and converts the tensors that the programs cannot read.

    Args:
        function_name: The name of the product in error messages.
    """

    def __init__(self, vector_layout: FlatVectorLayout, function_name: str) -> None:
        self._layout, self._function_name = vector_layout, function_name
        real_dtypes = {dtype.to_real() for dtype in vector_layout.dtypes}
        self.dtype = real_dtypes.pop() if len(real_dtypes) == 1 else vector_layout.compute_dtype
        self._copies: list[Tensor] = []
        self._valid_layout_hashes = b""
        """The hashes of the last product that needed no conversion. A matching product is not validated again."""

    def convert_product(self, product: Any) -> tuple[list[Tensor], bytes]:
        """Return the product's tensors, converted where necessary, and their addresses."""
        tensor_count = len(self._layout.shapes)
        if not isinstance(product, list | tuple) or len(product) != tensor_count:
            actual = f"{len(product)} of them" if isinstance(product, list | tuple) else f"a {type(product).__name__}"
            raise TypeError(f"{self._function_name} must return a list of {tensor_count} tensors, got {actual}")
        tensors = list(product)
        layout_hashes, addresses, *_ = compute_fingerprints_native(tensors)
        if layout_hashes == self._valid_layout_hashes:
            return tensors, addresses
        if indices := [i for i in range(tensor_count) if not self._validate_tensor(i, tensors[i])]:
            self._copies = self._copies or self._layout.get_views(self._layout.make_zeros().to(self.dtype))
            sources = [_to_dense(tensors[i]) for i in indices]
            for i in indices:
                tensors[i] = self._copies[i]
            torch_internals.foreach_copy([tensors[i] for i in indices], sources)
            return tensors, compute_fingerprints_native(tensors).addresses
        self._valid_layout_hashes = layout_hashes
        return tensors, addresses

    def _validate_tensor(self, index: int, tensor: Any) -> bool:
        """Raise unless `tensor` can be converted, and return whether it needs no conversion."""
        name, shape = f"result {index} of {self._function_name}", self._layout.shapes[index]
        is_complex = self._layout.dtypes[index].is_complex
        if not isinstance(tensor, Tensor) or tensor.shape != shape:
            actual = f"shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else f"a {type(tensor).__name__}"
            raise ValueError(f"{name} must be a tensor of shape {tuple(shape)}, got {actual}")
        if tensor.is_complex() and not is_complex:
            raise TypeError(f"{name} is complex, but its argument is real")
        layout.check_storage_size(tensor, name)
        if not layout.is_base_strided_tensor(tensor) or tensor.is_conj() or tensor.is_neg():
            return False
        expected = self.dtype, is_complex, self._layout.device, self._layout.strides[index]
        return (tensor.dtype.to_real(), tensor.is_complex(), tensor.device, tensor.stride()) == expected
