"""The flat list of an optimizer's parameters. A parameter index is a position in this list."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from itertools import chain, count, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compiler.hyperparameters import make_tuple_getter
from ..param_groups import Groups, OptimizerState, format_param_name
from ..tensors import layout, shards
from ..tensors.fingerprint import get_object_ids

type ParamIndices = tuple[int, ...]


class ParamList:
    """The `id` and the group of each parameter. It holds no reference, so a removed parameter is freed at once.

    Another tensor may reuse an `id`. That is harmless, because fingerprints verify everything else.
    """

    def __init__(self, params: list[Tensor], group_sizes: list[int]) -> None:
        self.param_ids, self.group_sizes = get_object_ids(params), group_sizes
        self.group_indices = list(chain.from_iterable(map(repeat, count(), group_sizes)))
        id_counts = Counter(self.param_ids) if len(set(self.param_ids)) < len(params) else {}
        self.duplicate_indices = {i for i, key in enumerate(self.param_ids if id_counts else ()) if id_counts[key] > 1}
        """The parameters that are listed more than once."""

    def __len__(self) -> int:
        return len(self.param_ids)

    def has_same_params(self, params: list[Tensor]) -> bool:
        return get_object_ids(params) == self.param_ids

    def format_name(self, groups: Groups, param_index: int) -> str:
        group_index = self.group_indices[param_index]
        return format_param_name(groups, group_index, param_index - bisect_left(self.group_indices, group_index))


class Placement(NamedTuple):
    """The devices and meshes of a list of parameters."""

    dtensor_indices: list[int]
    shardings: list[shards.Sharding]
    """The distinct shardings, in an order that is the same on all ranks."""
    reduction_device: torch.device


def compute_placement(params: Sequence[Tensor]) -> Placement:
    candidates = params if any(map(shards.is_dtensor_class, set(map(type, params)))) else ()
    shardings = {i: sharding for i, param in enumerate(candidates) if (sharding := shards.get_sharding(param))}
    return Placement(list(shardings), list(dict.fromkeys(shardings.values())), layout.get_reduction_device(params))


class StateIndex:
    """Finds the state of all parameters without hashing them, since `Tensor.__hash__` is a Python call."""

    def __init__(self, params: Sequence[Tensor], state: OptimizerState) -> None:
        self._key_ids = get_object_ids(list(state))
        key_indices = dict(zip(self._key_ids, count()))
        self._get_param_states = make_tuple_getter(list(map(key_indices.get, map(id, params), repeat(-1))))

    def get_param_states(self, state: OptimizerState) -> Sequence[Any] | None:
        """Return each parameter's state or None, by parameter index. Return None if the keys of `state` changed."""
        if get_object_ids(list(state)) == self._key_ids:
            return self._get_param_states([*state.values(), None])
        return None
