"""The replacement for the state conversion of torch's `load_state_dict`.

torch's loader casts state to the parameter's dtype, and shares memory with the checkpoint. So the state is removed from
the checkpoint after the user's pre-hooks, converted here, and installed before the user's post-hooks.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from copy import deepcopy
from itertools import compress, repeat
from operator import not_
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from ..compiler.hyperparameters import is_number
from ..options import GLOBAL_DEFAULTS, STORAGE_DEFAULTS, parse_state_dtype, requests_int8_state, validate_group
from ..param_groups import (
    Group,
    GroupMember,
    Groups,
    OptimizerState,
    RuleOptimizer,
    can_have_state,
    get_group_sizes,
    list_option_values,
)
from ..tensors import layout, shards
from .allocation import LazyStateDict, StateRequest, check_step_is_optional, materialize_state, validate_entry
from .cohorts import validate_cohorts
from .formats import (
    CODES_SUFFIX,
    MASTER_BITS_KEY,
    STEP_KEY,
    detect_format,
    flatten_entry,
    group_entries,
    has_shadowed_entries,
)
from .saving import find_states_at_step_zero
from .schema import ROUNDING_KEYS, STEP_SPEC, SchemaProvider, StateSchema, StateSpec

IMMUTABLE_TYPES = {bool, int, float, str, type(None)}
SCHEDULER_KEYS = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr", "param_names"}
TIMM_VARIANT_KEYS = {
    "wd_ratio": "SGDP or AdamP",
    "trust_coeff": "LARS",
    "mars_type": "MARS",
    "ns_steps": "Muon",
    "schedule_decay": "NAdam",
    "caution": "cautious updates",
    "corrected_weight_decay": "corrected weight decay",
    "clipping_threshold": "update clipping",
}
"""Group keys that identify timm's variants of SGD and Adam, whose checkpoints would otherwise load as those."""


class CheckpointLoader:
    """The two hooks of one call of `load_state_dict`.

    Args:
        optimizer: The optimizer to load into.
        schemas: Traces the optimizer's rule.
        before_install: A callback that receives the converted state and groups, and may replace tensors in both.
    """

    def __init__(
        self,
        optimizer: RuleOptimizer,
        schemas: SchemaProvider,
        before_install: Callable[[OptimizerState, Groups], None] | None = None,
    ) -> None:
        self._optimizer, self._schemas, self._before_install = optimizer, schemas, before_install
        self._state: OptimizerState = LazyStateDict(dict)
        self._groups: list[Group] = []
        self._requests: list[StateRequest] = []
        self._precision_warnings: dict[str, None] = {}  # an ordered set

    def convert_state_dict(self, _: object, state_dict: StateDict) -> StateDict | None:
        """Validate and convert `state_dict`, as the last pre-hook. Only the parameter ids are passed on to torch."""
        optimizer, saved_groups = self._optimizer, state_dict["param_groups"]
        if get_group_sizes(saved_groups) != get_group_sizes(optimizer.param_groups):
            return None  # torch's loader raises
        self._groups = [
            _merge_group(optimizer, *pair) for pair in zip(optimizer.param_groups, saved_groups, strict=True)
        ]
        self._plan_state(state_dict["state"], saved_groups)
        materialize_state(self._state, self._requests)
        for param in [key for key, value in self._state.items() if isinstance(key, Tensor) and not value]:
            del self._state[param]
        for key in (entry, entry + CODES_SUFFIX) if (entry := optimizer.first_step_entry) else ():
            for param, is_nonzero in find_states_at_step_zero(self._state, key):
                self._state[param][STEP_KEY].fill_(is_nonzero)  # torch's SGD keeps a loaded counter as it is
        if _discards_master_bits(optimizer.state, self._state):
            self._add_warning("it has no master bits, so the live ones are cleared (set master weights after loading)")
        if self._before_install:
            self._before_install(self._state, self._groups)
        return {**state_dict, "state": {}, "param_groups": [{"params": group["params"]} for group in saved_groups]}

    def install_state(self, _: object) -> None:
        """Install the converted state and groups, as the first post-hook."""
        self._optimizer.state.update(self._state)
        for group, merged_group in zip(self._optimizer.param_groups, self._groups, strict=True):
            group.clear()
            group.update(merged_group)

    def warn_about_precision(self) -> None:
        if self._precision_warnings:
            message = f"loading this checkpoint loses precision: {'; '.join(self._precision_warnings)}"
            warnings.warn(message, stacklevel=3)

    def _add_warning(self, message: str) -> None:
        self._precision_warnings[message] = None

    def _plan_state(self, saved_state: Mapping[Any, Any], saved_groups: Groups) -> None:
        members_by_id = {
            param_id: GroupMember(group["params"][i], group, group_index, i)
            for group_index, (group, saved_group) in enumerate(zip(self._groups, saved_groups, strict=True))
            for i, param_id in enumerate(saved_group["params"])
        }
        for key, value in saved_state.items():  # in the checkpoint's order, which cohorts would not keep
            if key in members_by_id:
                self._state[members_by_id[key].param] = {}
            else:
                self._state[key] = deepcopy(value)
        members = [members_by_id[key] for key in saved_state if key in members_by_id]
        param_states = [value for key, value in saved_state.items() if key in members_by_id]
        params, groups = [member.param for member in members], [member.group for member in members]
        group_tags = [repr((group.get(STEP_KEY), group.get("state_dtype"))) for group in saved_groups]

        def read_entries(i: int) -> dict[str, Any]:
            return _read_entries(param_states[i], saved_groups[members[i].group_index], groups[i])

        def validate_param(i: int) -> tuple[dict[str, StateSpec | None], StateSchema | None]:
            saved_group = saved_groups[members[i].group_index]
            return self._validate_entries(members[i], param_states[i], read_entries(i), saved_group)

        tags = [group_tags[member.group_index] for member in members]
        for cohort, specs in validate_cohorts(params, param_states, groups, validate_param, tags=tags):
            self._plan_cohort([params[i] for i in cohort], list(map(read_entries, cohort)), specs)

    def _validate_entries(
        self, member: GroupMember, saved: Mapping[str, Any], entries: dict[str, Any], saved_group: Group
    ) -> tuple[dict[str, StateSpec | None], StateSchema | None]:
        """Validate one parameter's state. Return the spec of each entry to load, or None to copy it as it is."""
        param, group, name = member.param, member.group, member.format_name(self._groups)
        schema, specs = None, {STEP_KEY: STEP_SPEC}
        if can_have_state(param):  # otherwise the first step converts the entries
            schema, _ = self._schemas.get_schema(self._optimizer, param, group, name)
            specs |= {spec.key: spec for spec in schema.specs}
        if STEP_KEY in entries:
            validate_entry(STEP_SPEC, entries[STEP_KEY], param, name)
        rule_keys = specs.keys() - ROUNDING_KEYS
        has_rule_state = any(entries.get(key) is not None for key in rule_keys)
        has_only_step = not has_rule_state and float(entries.get(STEP_KEY, 0)) != 0
        if (rule_keys and has_only_step) or has_shadowed_entries(saved):
            _check_same_int8_entries(saved_group, group, name)
        absent_keys = {key for key in rule_keys if entries.get(key) is None}
        if (absent_keys or not schema) and (has_rule_state or has_only_step):
            required_keys = self._schemas.get_required_keys(self._optimizer, group)
            if missing_keys := [key for key in required_keys if key in absent_keys or not (schema or key in entries)]:
                raise ValueError(
                    f"the state of {name} has {sorted(entries)} and lacks {missing_keys}: "
                    "it is incomplete, or from another kind of optimizer"
                )

        loaded_specs: dict[str, StateSpec | None] = {}
        for key, value in entries.items():
            if key == MASTER_BITS_KEY and schema and key not in specs:
                self._add_warning("the master bits are dropped, so weights keep only their bf16 values")
            elif key not in specs:
                loaded_specs[key] = None
            elif value is not None:
                self._validate_entry(spec := specs[key], value, param, name)
                loaded_specs[key] = spec
        if schema and has_rule_state and STEP_KEY not in entries:
            check_step_is_optional(schema, name)
            loaded_specs[STEP_KEY] = STEP_SPEC
        depends_on_step_value = rule_keys and not has_rule_state
        return loaded_specs, None if depends_on_step_value else schema

    def _validate_entry(self, spec: StateSpec, value: Any, param: Tensor, param_name: str) -> None:
        validate_entry(spec, value, param, param_name)
        if not spec.format.is_lossless_from(source_dtype := detect_format(spec.key, value).dtype, param):
            target_dtype = spec.format.get_tensor_dtype(param)
            overflow = ", which overflows above 65504" * (target_dtype is torch.float16)
            self._add_warning(
                f"{spec.key!r} is rounded from {source_dtype} to {target_dtype}{overflow} (see state_dtype)"
            )

    def _plan_cohort(
        self, params: list[Tensor], entries: list[dict[str, Any]], specs: Mapping[str, StateSpec | None]
    ) -> None:
        """Request the conversion of a cohort's entries. Entries that need none are stored directly."""
        live_entries = list(map(group_entries, map(self._optimizer.state.get, params, repeat({}))))
        for key, spec in specs.items():
            values = [param_entries.get(key, 1.0) for param_entries in entries]  # only `step` can be absent
            if spec is None:
                for param, value in zip(params, values, strict=True):
                    for part_key, part in flatten_entry(key, value).items():
                        self._state[param][part_key] = _copy_unknown_value(part, param)
                continue
            live_values = [param_entries.get(key) for param_entries in live_entries]
            is_live = _find_live_values(spec, params, values, live_values)
            if not any(is_live):
                self._requests.append(StateRequest(params, spec, values))
                continue
            for param, live_value in compress(zip(params, live_values, strict=True), is_live):
                self._state[param].update(flatten_entry(key, live_value))
            if not all(is_live):
                is_new = list(map(not_, is_live))
                self._requests.append(StateRequest([*compress(params, is_new)], spec, [*compress(values, is_new)]))


def _read_entries(saved: Mapping[str, Any], saved_group: Group, group: Group) -> dict[str, Any]:
    # Unflattening a distributed checkpoint gives an empty dict for each entry that it lacks.
    entries = group_entries({key: value for key, value in saved.items() if not isinstance(value, dict) or value})
    if entries and STEP_KEY in saved_group and STEP_KEY not in group:  # apex and Transformer Engine save it per group
        entries.setdefault(STEP_KEY, saved_group[STEP_KEY])
    return entries


def _find_live_values(spec: StateSpec, params: list[Tensor], values: list[Any], live_values: list[Any]) -> list[bool]:
    """Return whether each of a cohort's values is the live entry, in a usable form. Wrappers reload the live state."""
    source_format = detect_format(spec.key, values[0])
    is_compatible = spec.format.is_compatible(values[0], spec.get_template(params[0]))
    return [
        is_compatible
        if value is live_value
        else live_value is not None
        and source_format.is_alias(value, live_value)
        and spec.format.is_compatible(live_value, spec.get_template(param))
        for param, value, live_value in zip(params, values, live_values, strict=True)
    ]


def _merge_group(optimizer: RuleOptimizer, live_group: Group, saved_group: Group) -> Group:
    preserved_keys = {"params", *GLOBAL_DEFAULTS, *STORAGE_DEFAULTS}
    saved = {
        key: value if type(value) in IMMUTABLE_TYPES else deepcopy(value)
        for key, value in saved_group.items()
        if key not in preserved_keys
    }
    if STEP_KEY not in optimizer.defaults:  # the group's step count moves into the state of each parameter
        saved.pop(STEP_KEY, None)
    optimizer.convert_group(saved)
    absent_keys = optimizer.defaults.keys() - saved.keys() - preserved_keys
    missing_keys = [key for key, value in optimizer.defaults.items() if key in absent_keys and _is_numeric(value)]
    if missing_keys and (unknown_keys := sorted(saved.keys() - live_group.keys() - SCHEDULER_KEYS)):
        raise ValueError(
            f"this checkpoint is from another kind of optimizer: it has {unknown_keys}, and lacks {missing_keys}"
        )
    _reject_timm_variants(optimizer, live_group, saved)
    merged_group = live_group | saved
    validate_group(optimizer, merged_group)
    return merged_group


def _reject_timm_variants(optimizer: RuleOptimizer, live_group: Group, saved_group: Group) -> None:
    if "fused" in saved_group:  # torch's and fusedopt's SGD and Adam save this key, and timm's classes do not
        return
    for key, variant in TIMM_VARIANT_KEYS.items():
        value = saved_group.get(key)
        is_enabled = value is not None and value is not False  # a ratio of zero does not disable a variant
        if is_enabled and key not in optimizer.defaults and not live_group.get(key):
            raise ValueError(
                f"this checkpoint is from another kind of optimizer: {key}={value!r} selects {variant}, "
                f"which {type(optimizer).__name__} does not implement. Load only the model's weights."
            )


def _check_same_int8_entries(saved_group: Group, live_group: Group, param_name: str) -> None:
    """Raise if the groups differ in `state_dtype` and either has 8-bit state.

    `torch.distributed.checkpoint` loads only the live optimizer's keys, and 8-bit entries have different keys.
    """
    saved_dtype, live_dtype = (parse_state_dtype(group.get("state_dtype")) for group in (saved_group, live_group))
    if saved_dtype != live_dtype and (requests_int8_state(saved_group) or requests_int8_state(live_group)):
        raise ValueError(
            f"the state of {param_name} mixes 8-bit and wider formats: torch.distributed.checkpoint cannot convert "
            "between them. Load into an optimizer with the saved state_dtype, and pass its state_dict() to "
            "load_state_dict."
        )


def _is_numeric(value: Any) -> bool:
    return any(map(is_number, list_option_values(value)))


def _discards_master_bits(live_state: OptimizerState, loaded_state: OptimizerState) -> bool:
    discarded = (
        shards.to_local(param_state[MASTER_BITS_KEY])
        for param, param_state in live_state.items()
        if isinstance(param_state, dict)
        and MASTER_BITS_KEY in param_state
        and MASTER_BITS_KEY not in loaded_state.get(param, {})
    )
    return any(layout.is_base_strided_tensor(master_bits) and master_bits.any() for master_bits in discarded)


def _copy_unknown_value(value: Any, param: Tensor) -> Any:
    """Copy a value that the rule does not use with its current options, or that other code keeps in the state."""
    return value.detach().to(param.device, copy=True) if isinstance(value, Tensor) else deepcopy(value)
