"""Allocation and conversion of state. Each state tensor has its own storage, as in torch.

Both are planned as requests first and executed afterwards, so that an invalid entry raises before anything changes.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..param_groups import Group, Groups, OptimizerState, RuleOptimizer, list_params, list_trainable_params
from ..tensors import layout
from . import write_back
from .cohorts import validate_cohorts
from .formats import MASTER_BITS_KEY, STEP_KEY, detect_format, flatten_entry, get_first_tensor, group_entries
from .schema import ROUNDING_KEYS, STEP_SPEC, SchemaProvider, StateSchema, StateSpec


class LazyStateDict(defaultdict[Tensor, dict[str, Any]]):
    """An `optimizer.state` that calls `initializer` on a missing parameter. It is copied as a plain `defaultdict`."""

    initializer: weakref.WeakMethod[Callable[[Any], None]] | None = None

    def __missing__(self, key: Tensor) -> dict[str, Any]:
        param_state = self[key] = {}
        if initialize := self.initializer and self.initializer():
            initialize(key)
        return param_state

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict,), None, None, iter(self.items())


class StateRequest(NamedTuple):
    """An entry to allocate, for one parameter or for the members of a cohort."""

    params: Sequence[Tensor]
    spec: StateSpec
    sources: Sequence[Any]
    """Each entry's content: the same number for all, or a validated value in any format."""


def validate_entry(spec: StateSpec, value: Any, param: Tensor, param_name: str) -> bool:
    """Raise unless `value` can be converted to the entry `spec`, and return whether it needs no conversion."""
    template = spec.get_template(param)
    detect_format(spec.key, value).validate(value, template, f"state {spec.key!r} of {param_name}")
    return spec.format.is_compatible(value, template)


def get_state_requests(
    param_state: Mapping[str, Any], param: Tensor, param_name: str, schema: StateSchema, scalar_args: Sequence[Any]
) -> list[StateRequest]:
    """Return the entries that must be allocated or converted for `param_state` to match `schema`."""
    requests, entries = [], group_entries(param_state)
    has_stepped = resets_step = False
    for spec in schema.specs:
        value = entries.get(spec.key)
        if _is_absent(value, param):
            resets_step |= spec.key == schema.first_step_entry
            initial_value = spec.compute_initial_value(scalar_args) if spec.compute_initial_value else param
            requests.append(StateRequest([param], spec, [initial_value]))
            continue
        has_stepped |= spec.key != MASTER_BITS_KEY
        is_compatible = validate_entry(spec, value, param, param_name)
        if not (is_compatible or (schema.differentiable and get_first_tensor(value).requires_grad)):
            requests.append(StateRequest([param], spec, [value]))
    if schema.has_step_counter:
        if has_stepped and STEP_KEY not in entries:
            check_step_is_optional(schema, param_name)
        step = entries.get(STEP_KEY, float(has_stepped))
        is_compatible = validate_entry(STEP_SPEC, step, param, param_name)
        if resets_step or _is_absent(step, param):
            requests.append(StateRequest([param], STEP_SPEC, [0.0]))
        elif not is_compatible:
            requests.append(StateRequest([param], STEP_SPEC, [step]))
    for _, spec, (source,) in requests if layout.is_in_shared_memory(param) else ():
        if layout.is_in_shared_memory(source) and spec.key in entries and source is entries[spec.key]:
            raise ValueError(
                f"state {spec.key!r} of {param_name} is shared between processes, and a converted copy would not be. "
                f"Expected {spec.format.get_tensor_dtype(param)} in the parameter's layout, got {source.dtype} with "
                f"strides {source.stride()}."
            )
    return requests


def check_step_is_optional(schema: StateSchema, param_name: str) -> None:
    """Raise if the rule reads the step count. Otherwise, state without a counter, as in torch's SGD, is at step 1."""
    if schema.reads_step:
        raise ValueError(
            f"the state of {param_name} has no 'step', which this optimizer's rule reads. "
            "Add the number of steps that were taken as 'step', to each parameter's state or to a saved group."
        )


def _is_absent(value: Any, param: Tensor) -> bool:
    """Return whether `value` is None, or is a meta tensor although `param` has been materialized."""
    tensor = get_first_tensor(value)
    return value is None or (isinstance(tensor, Tensor) and tensor.is_meta and not param.is_meta)


def can_extend_requests(requests: Sequence[StateRequest], param_state: Mapping[str, Any]) -> bool:
    """Return whether one parameter's requests only create entries, so that they apply to its whole cohort."""
    return all(
        type(source) is float or (source is param and spec.key not in param_state)
        for (param,), spec, (source,) in requests
    )


def extend_requests(requests: list[StateRequest], cohort: Sequence[Tensor]) -> list[StateRequest]:
    """Return the requests of a cohort, given those of its first member."""
    return [
        StateRequest(cohort, spec, cohort if source is param else [source] * len(cohort))
        for (param,), spec, (source,) in requests
    ]


def collect_state_requests(
    optimizer: RuleOptimizer,
    schemas: SchemaProvider,
    groups: Groups,
    state: Mapping[Tensor, Any],
    first_group_index: int = 0,
) -> list[StateRequest]:
    """Return the requests of all trainable parameters in `groups[first_group_index:]`."""
    members = list_trainable_params(groups, first_group_index)
    params = [member.param for member in members]
    param_states = list(map(state.get, params, repeat({})))

    def validate_param(i: int) -> tuple[list[StateRequest], StateSchema | None]:
        name = members[i].format_name(groups)
        schema, scalar_args = schemas.get_schema(optimizer, params[i], members[i].group, name)
        requests = get_state_requests(param_states[i], params[i], name, schema, scalar_args)
        return requests, schema if can_extend_requests(requests, param_states[i]) else None

    cohorts = validate_cohorts(params, param_states, [member.group for member in members], validate_param)
    return [
        request for indices, requests in cohorts for request in extend_requests(requests, [params[i] for i in indices])
    ]


def initialize_state(optimizer: RuleOptimizer, schemas: SchemaProvider, first_group_index: int = 0) -> None:
    state, groups = optimizer.state, optimizer.param_groups
    requests = collect_state_requests(optimizer, schemas, groups, state, first_group_index)
    materialize_state(state, requests, list_params(groups[first_group_index:]))


def initialize_on_lookup(optimizer: RuleOptimizer, schemas: SchemaProvider, param: Tensor, group: Group) -> None:
    """Allocate the state of `param` if `optimizer.eager_state` is set, or if all its entries are in `ROUNDING_KEYS`.

    Unflattening a distributed checkpoint looks up each parameter, and loads only the entries that it finds.
    """
    if param.requires_grad and (optimizer.eager_state or param.dtype.itemsize == 2):
        requests = collect_state_requests(optimizer, schemas, [group | {"params": [param]}], {})
        if optimizer.eager_state or all(request.spec.key in ROUNDING_KEYS for request in requests):
            materialize_state(optimizer.state, requests)


@torch.inference_mode(False)
@torch.no_grad()
def materialize_state(state: OptimizerState, requests: Sequence[StateRequest], order: Iterable[Tensor] = ()) -> None:
    """Execute `requests`. Parameters that are new to `state` are inserted in `order`, as torch would insert them."""
    if len(cohorts := {id(request.params): request.params for request in requests}) > 1:
        requested_ids = set(map(id, chain.from_iterable(cohorts.values())))
        for param in order:
            if id(param) in requested_ids:
                state.setdefault(param, {})
    is_assigned_by_caller = not isinstance(state, LazyStateDict)
    cohort: Sequence[Tensor] = ()
    for params, spec, sources in requests:
        if params is not cohort:  # hashing a tensor is a Python call
            cohort, param_states = params, [state.setdefault(param, {}) for param in params]
        keys = spec.format.get_keys(spec.key)
        old_entries = list(map(group_entries, param_states)) if is_assigned_by_caller else []
        columns = spec.format.allocate_columns(sources, spec.get_templates(params), is_divisor=spec.is_divisor)
        for stale_key in {spec.key, *flatten_entry(spec.key, sources[0])}.difference(keys):
            for param_state in param_states:
                param_state.pop(stale_key, None)
        for key, column in zip(keys, columns, strict=True):
            for param_state, tensor in zip(param_states, column, strict=True):
                param_state[key] = tensor
        for entries, param_state in zip(old_entries, param_states, strict=False):
            write_back.record_replacement(spec, entries.get(spec.key), group_entries(param_state)[spec.key])
