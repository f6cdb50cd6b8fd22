"""Keeps torch's in-place semantics for a mapping that a caller has assigned to `optimizer.state`.

`torch.optim.swap_in_optimizer_params_and_state` assigns a checkpoint's tensors, and expects steps to update them. A
step works on converted copies of the tensors that are in an exported form, such as scales, or step counters on the
host. When the mapping is replaced again, the values of those copies are written back, except to a tensor that has been
freed, has been modified meanwhile, or cannot be written.
"""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..param_groups import OptimizerState
from ..tensors import layout, shards
from ..tensors.torch_internals import get_version
from .formats import detect_format, flatten_entry, get_first_tensor, group_entries
from .schema import StateSpec


class _Original(NamedTuple):
    spec: StateSpec
    tensors: dict[str, weakref.ref[Tensor]]
    versions: list[int]


_originals: Any = WeakIdKeyDictionary()
"""The `_Original` of each converted entry, by the entry's first tensor."""


def record_replacement(spec: StateSpec, old_value: Any, new_value: Any) -> None:
    if not isinstance(old_tensor := get_first_tensor(old_value), Tensor):
        return
    tensors, original = flatten_entry(spec.key, old_value), _originals.get(old_tensor)
    if not original and all(map(_is_writable, tensors.values())):
        references = {key: weakref.ref(tensor) for key, tensor in tensors.items()}
        original = _Original(spec, references, list(map(get_version, tensors.values())))
    if original:
        _originals[get_first_tensor(new_value)] = original


@torch.no_grad()
def write_back_state(state: OptimizerState) -> None:
    """Copy each converted entry of `state` to the tensors that it replaced."""
    copies = []  # views share a version counter, so all targets are selected before the first copy
    for param_state in state.values() if _originals else ():
        for value in group_entries(param_state).values() if isinstance(param_state, dict) else ():
            original = isinstance(tensor := get_first_tensor(value), Tensor) and _originals.get(tensor)
            if original and (target := _get_unmodified_target(original)) is not None:
                copies.append((original.spec, target, value))
    for spec, target, value in copies:
        detect_format(spec.key, target).copy_into(target, value, is_divisor=spec.is_divisor)


def _get_unmodified_target(original: _Original) -> Any:
    tensors: dict[str, Any] = {key: reference() for key, reference in original.tensors.items()}
    if all(map(_is_writable, tensors.values())) and list(map(get_version, tensors.values())) == original.versions:
        return group_entries(tensors)[original.spec.key]
    return None


def _is_writable(tensor: Tensor | None) -> bool:
    if tensor is None or tensor.layout is not torch.strided or tensor.is_inference():
        return False
    shard = shards.to_local(tensor)
    return not (layout.is_storage_too_small(shard) or layout.is_expanded(shard))
