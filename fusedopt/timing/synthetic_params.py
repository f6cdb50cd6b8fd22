"""Parameters and gradients that have a model's layouts and random values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..param_groups import Group
from ..tensors import shards

GRAD_ADDRESS_STRIDE = 128
"""The offset in elements between the two addresses that a gradient alternates between. It preserves alignment."""
RANDOM_PATTERN_LENGTH = 1 << 14
PATTERN_OFFSET_COUNT = 1000
"""Buffers start at different offsets of the random pattern, so that their values differ."""


class TensorSpec(NamedTuple):
    """The picklable metadata of one parameter."""

    template: Tensor
    """A meta tensor with the parameter's shape, strides and dtype."""
    device: torch.device
    name: str | None = None
    trainable: bool = True
    nnz: int = 0
    """The number of row indices in a sparse gradient, including duplicates, or 0 for a dense gradient."""


def make_spec_groups(model_or_params: Any, device: torch.device | None, nnz: int) -> list[Group]:
    """Return the parameter groups of `model_or_params`, with each tensor replaced by its `TensorSpec`."""
    sparse_weights, visited_params = set[Tensor](), set[Tensor]()
    if isinstance(model_or_params, nn.Module):
        sparse_weights = _find_sparse_weights(model_or_params)
        model_or_params = model_or_params.named_parameters()
    if isinstance(model_or_params, Tensor | str | dict) or not hasattr(model_or_params, "__iter__"):
        raise TypeError(
            "model_or_params must be a module, or an iterable of parameters or of groups, "
            f"got {type(model_or_params).__name__}"
        )

    def make_spec(item: Any) -> TensorSpec:
        name, param = item if isinstance(item, tuple) and len(item) == 2 else (None, item)
        label = name or f"parameter {len(visited_params)}"
        if not isinstance(param, Tensor):
            raise TypeError(f"{label} must be a tensor or a (name, tensor) pair, got {type(param).__name__}")
        if nn.parameter.is_lazy(param):
            raise ValueError(f"{label} must be initialized, got {type(param).__name__}; run one forward pass first")
        if param in visited_params:
            raise ValueError(f"{label} must occur once in model_or_params, but is a duplicate")
        if param.layout is not torch.strided:
            raise ValueError(f"{label} must have layout torch.strided, got {param.layout}")
        visited_params.add(param)
        local_param, grad = shards.to_local(param), param.grad if param.is_leaf else None
        has_sparse_grad = param in sparse_weights if grad is None else grad.is_sparse
        return TensorSpec(
            torch.empty_strided(local_param.shape, local_param.stride(), dtype=local_param.dtype, device="meta"),
            device or (get_default_device() if local_param.is_meta else local_param.device),
            name,
            trainable=param.requires_grad or grad is not None,
            nnz=nnz if has_sparse_grad and local_param.numel() else 0,
        )

    items = list(model_or_params)
    spec_groups: list[Group] = []
    for group in items if items and all(isinstance(item, dict) for item in items) else [{"params": items}]:
        if "params" not in group:
            raise ValueError(f"parameter group {len(spec_groups)} must have a 'params' key, got keys {list(group)}")
        if isinstance(group["params"], Iterator):  # consuming the iterator would empty the caller's group
            group["params"] = list(group["params"])
        params = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        spec_groups.append(group | {"params": list(map(make_spec, params))})
    if not any(spec.trainable and spec.template.numel() for group in spec_groups for spec in group["params"]):
        raise ValueError("model_or_params must contain a non-empty parameter that requires a gradient, got none")
    return spec_groups


def _find_sparse_weights(model: nn.Module) -> set[Tensor]:
    """Return the embedding weights that receive sparse gradients. A tied weight is assumed to receive a dense one."""
    use_counts = Counter[Tensor](param for _, param in model.named_parameters(remove_duplicate=False))
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    return {module.weight for module in embeddings if module.sparse and use_counts[module.weight] == 1}


def get_default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


class SyntheticParams:
    """The parameters and gradients that all contenders share. A frozen parameter is allocated with one element.

    Args:
        spec_groups: Parameter groups whose `params` are `TensorSpec`s.
        grad_offset: The offset of each dense gradient from an aligned address, in elements.
    """

    def __init__(self, spec_groups: list[Group], grad_offset: int = 0) -> None:
        self._spec_groups, self._generator = spec_groups, torch.Generator().manual_seed(0)
        self._random_pattern = torch.rand(RANDOM_PATTERN_LENGTH, generator=self._generator, device="cpu") * 2 - 1
        self._buffers: list[Tensor] = []
        specs: list[TensorSpec] = [spec for group in spec_groups for spec in group["params"]]
        self.params = [self._make_param(spec) for spec in specs]
        self.trainable_params = [param for param in self.params if param.requires_grad]
        grad_pairs = [self._make_grad_pair(spec, grad_offset) for spec in specs if spec.trainable]
        self._current_grads, self._spare_grads = zip(*grad_pairs, strict=True)
        self.reset_values()

    def _allocate_buffer(self, spec: TensorSpec, numel: int) -> Tensor:
        self._buffers.append(torch.empty(numel, dtype=spec.template.dtype, device=spec.device))
        return self._buffers[-1]

    def _make_param(self, spec: TensorSpec) -> Tensor:
        template = spec.template
        if not spec.trainable:
            return nn.Parameter(torch.zeros(1, dtype=template.dtype, device=spec.device), requires_grad=False)
        buffer = self._allocate_buffer(spec, template.untyped_storage().nbytes() // template.itemsize)
        return nn.Parameter(buffer.as_strided(template.shape, template.stride()))

    def _make_grad_pair(self, spec: TensorSpec, grad_offset: int) -> list[Tensor]:
        """Return two gradients that share one buffer. Dense ones differ in address, and sparse ones in row indices."""
        template = torch.empty_like(spec.template)  # has dense strides even if the parameter is a strided view
        shape = template.shape
        if not spec.nnz:
            buffer = self._allocate_buffer(spec, template.numel() + GRAD_ADDRESS_STRIDE + grad_offset)
            offsets = (grad_offset, grad_offset + GRAD_ADDRESS_STRIDE)
            return [buffer.as_strided(shape, template.stride(), offset) for offset in offsets]
        values = self._allocate_buffer(spec, spec.nnz * template[0].numel()).view(spec.nnz, *shape[1:])
        index_pair = torch.randint(shape[0], (2, 1, spec.nnz), generator=self._generator, device="cpu").to(spec.device)
        with torch.sparse.check_sparse_tensor_invariants(enable=False):  # torch warns unless this is set explicitly
            return [torch.sparse_coo_tensor(indices, values, shape, device=spec.device) for indices in index_pair]

    def reset_values(self) -> None:
        """Refill all buffers with values in [-1, 1). Some steps modify gradients in place until they overflow."""
        patterns = {device: self._random_pattern.to(device) for device in {buffer.device for buffer in self._buffers}}
        for index, buffer in enumerate(self._buffers):  # tiling a pattern is much faster than generating random values
            pattern = patterns[buffer.device][index % PATTERN_OFFSET_COUNT :]
            remainder = len(buffer) % len(pattern)
            buffer[:remainder].copy_(pattern[:remainder])
            buffer[remainder:].view(-1, len(pattern)).copy_(pattern)

    def make_param_groups(self) -> list[Group]:
        """Return new group dicts, since an optimizer modifies those that it receives."""
        params = iter(self.params)
        return [
            group | {"params": [(spec.name, next(params)) if spec.name else next(params) for spec in group["params"]]}
            for group in self._spec_groups
        ]

    def assign_new_grads(self) -> None:
        """Set each `grad` to a new tensor at a different address, as `zero_grad()` followed by `backward()` does."""
        self._current_grads, self._spare_grads = self._spare_grads, self._current_grads
        for param, grad in zip(self.trainable_params, self._current_grads, strict=True):
            param.grad = grad.detach()
