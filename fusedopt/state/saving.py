"""The checkpoint that `state_dict` returns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from ..options import GLOBAL_DEFAULTS, format_state_dtype, requests_int8_state
from ..param_groups import Group, Groups, RuleOptimizer, list_params, list_trainable_params
from ..tensors import shards, torch_internals, transfer
from .allocation import collect_state_requests, initialize_state, materialize_state
from .formats import MASTER_BITS_KEY, STEP_KEY, export_param_state, has_integer_entries, has_shadowed_entries
from .migrations import make_dcp_placeholder
from .schema import ROUNDING_KEYS, SchemaProvider


def _encode_assigned_entries(optimizer: RuleOptimizer, schemas: SchemaProvider) -> None:
    """Quantize each value that was assigned to the key of an 8-bit entry, as the next step would."""
    for group in filter(requests_int8_state, optimizer.param_groups):
        params = [param for param in group["params"] if has_shadowed_entries(optimizer.state.get(param, {}))]
        requests = collect_state_requests(optimizer, schemas, [group | {"params": params}], optimizer.state)
        materialize_state(optimizer.state, requests)


def _complete_state(optimizer: RuleOptimizer, schemas: SchemaProvider) -> None:
    """Allocate, for all trainable parameters, the entries that may otherwise exist for only some of them.

    Those are the entries in `ROUNDING_KEYS`, and all entries if `optimizer.eager_state` is set.
    `torch.distributed.checkpoint` needs state for all trainable parameters or for none, and initializes the state only
    if no parameter has any.
    """
    if optimizer.eager_state:
        initialize_state(optimizer, schemas)
        return
    groups, param_states = optimizer.param_groups, optimizer.state.values()
    if not all(isinstance(param_state, dict) and param_state.keys() <= ROUNDING_KEYS for param_state in param_states):
        return
    has_state = any(param_states)
    if has_state or any(param.dtype.itemsize == 2 for param in list_params(groups)):
        requests = collect_state_requests(optimizer, schemas, groups, {})
        if has_state or (requests and all(request.spec.key in ROUNDING_KEYS for request in requests)):
            initialize_state(optimizer, schemas)
            for member in list_trainable_params(groups):
                optimizer.state.setdefault(member.param, {})


def build_state_dict(optimizer: RuleOptimizer, schemas: SchemaProvider) -> StateDict:
    """Return the checkpoint. It omits the state of parameters that are in no group, on which torch would raise."""
    _encode_assigned_entries(optimizer, schemas)
    _complete_state(optimizer, schemas)
    params, state = list_params(optimizer.param_groups), optimizer.state
    object_ids = list(map(id, params))
    index_by_id = dict(zip(object_ids, range(len(params)), strict=True))  # as in torch, a duplicate has its last index
    param_indices = map(index_by_id.get, object_ids) if len(index_by_id) < len(params) else iter(range(len(params)))
    saved_groups = [_export_group(group, param_indices) for group in optimizer.param_groups]
    state_indices = map(index_by_id.get, map(id, state))
    saved_state: dict[Any, Any] = {
        i: param_state for i, param_state in zip(state_indices, state.values(), strict=True) if i is not None
    }
    _export_entries(optimizer, saved_state, saved_groups, params)
    if len(saved_state) < len(state):
        saved_state |= {key: value for key, value in state.items() if not isinstance(key, Tensor)}
    return {"state": saved_state, "param_groups": saved_groups}


def _export_group(group: Group, param_indices: Iterator[Any]) -> Group:
    saved_group = {key: make_dcp_placeholder() if key in GLOBAL_DEFAULTS else value for key, value in group.items()}
    if group.get("state_dtype") is not None:
        saved_group["state_dtype"] = format_state_dtype(group["state_dtype"])
    saved_group["params"] = list(islice(param_indices, len(saved_group.pop("params"))))  # last, as in torch
    return saved_group


def _export_entries(
    optimizer: RuleOptimizer, saved_state: dict[int, Any], saved_groups: Groups, params: list[Tensor]
) -> None:
    """Convert the entries in `saved_state` to the form for a checkpoint. A live dict is copied before any change."""
    if has_integer_entries(set().union(*saved_state.values())):
        saved_state |= {i: export_param_state(param_state, params[i]) for i, param_state in saved_state.items()}
    if torch.cuda.is_initialized():
        device_steps = {
            i: saved_state[i][STEP_KEY]
            for group in saved_groups
            if not (group.get("fused") or group.get("capturable"))  # torch's optimizers then expect it on the host
            for i in group["params"]
            if not getattr(saved_state.get(i, {}).get(STEP_KEY), "is_cpu", True)
        }
        for i, step in zip(device_steps, transfer.copy_scalars_to_host([*device_steps.values()]), strict=True):
            saved_state[i] = saved_state[i] | {STEP_KEY: step}
    # After a skipped first step, omit the entry whose presence tells torch that a step was taken. An optimizer that has
    # never stepped may be the target of a distributed load, which needs every key. Sharded state and state with master
    # bits also need every key.
    if (key := optimizer.first_step_entry) and hasattr(optimizer, torch_internals.HAS_STEPPED):
        for i, is_nonzero in find_states_at_step_zero(saved_state, key):
            if not (is_nonzero or MASTER_BITS_KEY in saved_state[i] or shards.is_dtensor(saved_state[i][key])):
                saved_state[i] = {name: value for name, value in saved_state[i].items() if name not in (key, STEP_KEY)}


def find_states_at_step_zero(state: Mapping[Any, Any], key: str) -> list[tuple[Any, bool]]:
    """Return the key in `state` of each state with the tensor `key` at step 0, and whether that tensor is nonzero."""
    steps = {
        owner: step
        for owner, param_state in state.items()
        if isinstance(param_state, dict) and type(step := param_state.get(STEP_KEY)) is Tensor and key in param_state
    }
    host_steps = zip(steps, transfer.copy_scalars_to_host([*steps.values()]), strict=True)
    owners = [owner for owner, step in host_steps if step.is_cpu and not step.item()]
    owners = [owner for owner in owners if isinstance(state[owner][key], Tensor)]
    nonzero_flags = [shards.to_local(state[owner][key]).to_dense().any() for owner in owners]
    return list(zip(owners, map(bool, transfer.copy_scalars_to_host(nonzero_flags)), strict=True))
