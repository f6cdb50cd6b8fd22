"""Reading and writing single state entries as ordinary tensors, in any storage format."""

from __future__ import annotations

import numbers
from typing import Any

import torch
from torch import Tensor

from ..param_groups import Group, RuleOptimizer
from .allocation import get_state_requests, materialize_state, validate_entry
from .formats import MASTER_BITS_KEY, STEP_KEY, get_format, group_entries
from .schema import STEP_SPEC, SchemaProvider, StateSchema, StateSpec


@torch.no_grad()
def read_entry(optimizer: RuleOptimizer, schemas: SchemaProvider, param: Tensor, group: Group, key: str) -> Tensor:
    schema, scalar_args = schemas.get_schema(optimizer, param, group, "param")
    spec = _find_spec(schema, key)
    value = group_entries(optimizer.state.get(param, {})).get(key)
    if value is None:
        value = spec.compute_initial_value(scalar_args) if spec.compute_initial_value else param
    else:
        validate_entry(spec, value, param, "param")
    result_format = (
        spec.format if key == STEP_KEY else get_format(torch.promote_types(spec.format.dtype, torch.float32))
    )
    result: Tensor = result_format.allocate(value, spec.get_template(param))
    return result


@torch.no_grad()
def write_entry(
    optimizer: RuleOptimizer, schemas: SchemaProvider, param: Tensor, group: Group, key: str, value: Any
) -> None:
    """Overwrite entry `key` in place, so that a CUDA graph reads the new value. Allocate absent entries first."""
    schema, scalar_args = schemas.get_schema(optimizer, param, group, "param")
    spec, state = _find_spec(schema, key), optimizer.state
    if isinstance(value, numbers.Real) or (isinstance(value, Tensor) and not (value.dim() or value.is_complex())):
        value = float(value)
    else:
        validate_entry(spec, value, param, "param")
    if key == STEP_KEY and not float(value) >= 0:
        raise ValueError(f"the value of 'step' must be at least 0, got {value}")
    if spec.compute_initial_value is None and not float(state.get(param, {}).get(STEP_KEY, 0)):
        raise ValueError(
            f"state {key!r} starts as a copy of param while 'step' is 0, so this value would be lost. "
            "Take a step first, or set 'step' first."
        )
    new_value = spec.format.allocate(value, spec.get_template(param), is_divisor=spec.is_divisor)
    materialize_state(state, get_state_requests(state.get(param, {}), param, "param", schema, scalar_args))
    spec.format.copy_into(group_entries(state[param])[key], new_value, is_divisor=spec.is_divisor)
    if key == schema.first_step_entry:  # the next step must continue from this value
        state[param][STEP_KEY].clamp_(min=1)


def _find_spec(schema: StateSchema, key: str) -> StateSpec:
    specs = {spec.key: spec for spec in schema.specs if spec.key != MASTER_BITS_KEY}
    if schema.has_step_counter:
        specs[STEP_KEY] = STEP_SPEC
    if key not in specs:
        raise KeyError(f"key must be one of this parameter's state keys {list(specs)}, got {key!r}")
    return specs[key]
