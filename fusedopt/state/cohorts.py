"""Cohorts: sets of parameters for which the validation of one member holds for all.

Validating a parameter takes about a hundred Python calls, and a model has thousands of parameters but few cohorts.
Members agree in the class, dtype and device of each of their tensors, in their state keys, and in the trace and the
initial values that their groups select. They may differ in shape if they are contiguous, and the rule is element-wise.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from operator import itemgetter, xor
from typing import Any

from torch import Tensor

from ..param_groups import Group
from ..tensors import layout
from ..tensors.fingerprint import compute_fingerprints_native
from .formats import SCALES_SUFFIX, STEP_KEY
from .schema import StateSchema


def validate_cohorts[Result](
    params: Sequence[Tensor],
    param_states: Sequence[Mapping[str, Any]],
    groups: Sequence[Group],
    validate_param: Callable[[int], tuple[Result, StateSchema | None]],
    *,
    grads: Sequence[Tensor] = (),
    tags: Sequence[Hashable] = (),
) -> Iterator[tuple[list[int], Result]]:
    """Yield the indices of each cohort, with the result of validating its first member.

    Args:
        params: The parameters. All other sequences have one item per parameter.
        param_states: The state to validate.
        groups: Each parameter's group.
        validate_param: Takes an index, and returns a result and the schema. If the result holds for no other
            parameter, the schema is None.
        grads: The gradients, if the validation depends on them.
        tags: Any other property on which the validation depends.
    """
    key_sets = _partition(range(len(params)), zip(map(tuple, param_states), tags or [None] * len(params), strict=True))
    pending = [part for indices in key_sets for part in _partition_by_layout(indices, params, param_states, grads)]
    heapq.heapify(pending)  # so that an error names the first invalid parameter
    while pending:
        indices = heapq.heappop(pending)
        result, schema = validate_param(indices[0])
        cohort, *rest = _partition_by_schema(indices, schema, params, groups) if schema else [[i] for i in indices]
        for part in rest:
            heapq.heappush(pending, part)
        yield cohort, result


def _partition(indices: Iterable[int], keys: Iterable[Hashable]) -> list[list[int]]:
    parts = defaultdict(list)
    for i, key in zip(indices, keys, strict=True):
        parts[key].append(i)
    return list(parts.values())


def _partition_by_layout(
    indices: list[int], params: Sequence[Tensor], param_states: Sequence[Mapping[str, Any]], grads: Sequence[Tensor]
) -> Iterator[list[int]]:
    """Partition parameters that have the same state keys. Only base strided tensors are comparable."""
    fingerprints = compute_fingerprints_native([params[i] for i in indices])
    shape_hashes, states = memoryview(fingerprints.shape_hashes).cast("q"), [param_states[i] for i in indices]
    columns: list[tuple[Any, list[Any]]] = [(key, list(map(itemgetter(key), states))) for key in states[0]]
    columns += [(None, [grads[i] for i in indices])] if grads else []
    hash_columns: list[Iterable[int]] = [map(xor, memoryview(fingerprints.layout_hashes).cast("q"), shape_hashes)]
    for key, column in columns:
        layout_hashes = memoryview(compute_fingerprints_native(column).layout_hashes).cast("q")
        if key == STEP_KEY:
            hash_columns.append(layout_hashes)
        elif str(key).endswith(SCALES_SUFFIX):  # the valid shapes depend on the parameter's
            hash_columns += layout_hashes, shape_hashes
        else:  # the parameter's shape cancels out of the hash of each tensor that has that shape
            hash_columns.append(map(xor, layout_hashes, shape_hashes))
    for part in _partition(indices, zip(*hash_columns, strict=True)):
        tensors = params[part[0]], *param_states[part[0]].values(), *grads[part[0] : part[0] + 1]
        yield from [part] if all(map(layout.is_base_strided_tensor, tensors)) else ([i] for i in part)


def _partition_by_schema(
    indices: list[int], schema: StateSchema, params: Sequence[Tensor], groups: Sequence[Group]
) -> list[list[int]]:
    """Partition `indices`, such that `schema` and the first member's initial values apply to the first part."""
    member_groups = [groups[i] for i in indices]
    group_ids = list(map(id, member_groups))
    distinct_groups = dict(zip(group_ids, member_groups, strict=True))
    if len(distinct_groups) == 1 and not schema.is_rowwise:
        return [indices]
    initial_values = {group_id: schema.compute_initial_values(group) for group_id, group in distinct_groups.items()}
    shapes = [params[i].shape if schema.is_rowwise else None for i in indices]
    return _partition(indices, zip(map(initial_values.get, group_ids), shapes, strict=True))
