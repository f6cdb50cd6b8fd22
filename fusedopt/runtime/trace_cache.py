"""The traces of one optimizer's rule, and those that the optimizers of one class share."""

from __future__ import annotations

import inspect
import warnings
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compiler.environment import EnvironmentGuard
from ..compiler.hyperparameters import is_number
from ..compiler.proxy import raise_unsupported
from ..options import STORAGE_DEFAULTS, validate_group
from ..param_groups import Group, RuleOptimizer, list_option_values
from ..state.schema import StateSchema, StateSpec
from .tracing import Signature, Trace, trace_rule
from .validation import get_signature, get_step_config

RETRACE_WARNING_COUNT = 8
SHARED_TRACES_ATTRIBUTE = "_shared_traces"
"""The traces reference their class, so only an attribute of the class lets both be freed together."""
SHARED_TRACES_PER_SIGNATURE = 16


class BoundTrace(NamedTuple):
    trace: Trace
    scalar_args: Sequence[Any]
    """The current values of the group's scalar arguments."""


class _SharedTraces:
    """The traces that new optimizers of one class reuse, for as long as `environment` finds no change."""

    def __init__(self, environment: EnvironmentGuard, first_step_entry: str | None) -> None:
        self.environment, self.first_step_entry = environment, first_step_entry
        self._traces: dict[Signature, deque[Trace]] = defaultdict(lambda: deque(maxlen=SHARED_TRACES_PER_SIGNATURE))

    def add_trace(self, optimizer: RuleOptimizer, trace: Trace) -> None:
        if _uses_only_class_methods(optimizer, trace):
            self._traces[trace.signature].append(trace)

    def find_trace(self, optimizer: RuleOptimizer, group: Group, signature: Signature) -> Trace | None:
        bound_trace = _find_trace(list(self._traces[signature]), group)  # a copy, since other threads may append
        return bound_trace.trace if bound_trace and _uses_only_class_methods(optimizer, bound_trace.trace) else None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # cloudpickle saves the attributes of a local class


def _uses_only_class_methods(optimizer: RuleOptimizer, trace: Trace) -> bool:
    """Return whether every attribute that the rule has looked up on `self` is the same for all instances."""
    return all(
        name not in vars(optimizer) and inspect.isroutine(getattr(type(optimizer), name, None))
        for name in trace.optimizer_attributes
    )


class TraceCache:
    """The `SchemaProvider` of one optimizer."""

    def __init__(self) -> None:
        self._environment: EnvironmentGuard | None = None
        self._invalidation_count = 0
        self._traces: dict[Signature, list[Trace]] = defaultdict(list)
        self._shared: _SharedTraces | None = None

    def refresh_rule_key(self, optimizer: RuleOptimizer) -> object:
        """Clear the cache if the rule or its environment has changed. The identity of the result then changes too."""
        if self._environment and not (changed_name := self._environment.find_changed_value(optimizer)):
            return self._traces
        self._invalidation_count += bool(self._environment)
        if self._invalidation_count == RETRACE_WARNING_COUNT:
            warnings.warn(
                f"{type(optimizer).__name__}.rule has been traced {RETRACE_WARNING_COUNT} times, most recently because "
                f"{changed_name} changed. Each new value compiles a kernel. To avoid that, put the value in the group.",
                stacklevel=2,
            )
        shared = vars(type(optimizer)).get(SHARED_TRACES_ATTRIBUTE)
        has_instance_methods = any(map(callable, vars(optimizer).values()))
        is_same_rule = shared and not has_instance_methods and shared.first_step_entry == optimizer.first_step_entry
        if shared and is_same_rule and not shared.environment.find_changed_value(optimizer):
            self._environment, self._shared = shared.environment, shared
        else:
            self._environment, self._shared = EnvironmentGuard(optimizer), None
            if not (has_instance_methods or self._environment.references_data):  # sharing would keep the data alive
                self._shared = _SharedTraces(self._environment, optimizer.first_step_entry)
                setattr(type(optimizer), SHARED_TRACES_ATTRIBUTE, self._shared)
        self._traces = defaultdict(list)
        return self._traces

    def _unshare_environment(self, optimizer: RuleOptimizer) -> EnvironmentGuard:
        """Return a guard that this cache may modify."""
        if self._shared or not self._environment:
            self._environment, self._shared = EnvironmentGuard(optimizer), None
        return self._environment

    def _trace_rule(self, optimizer: RuleOptimizer, group: Group, signature: Signature) -> Trace:
        """Trace the rule, and raise if it is impure.

        A rule may fill a cache on its first call, so it is impure only if its second call also has a side effect.
        """
        if callables := list(filter(callable, chain.from_iterable(map(list_option_values, group.values())))):
            self._unshare_environment(optimizer).add_callables(optimizer, callables)
        for _ in range(2):
            assert self._environment is not None
            with self._environment.monitor_rule():
                trace = trace_rule(optimizer, group, signature)
            if not (changed_name := self._environment.find_changed_value(optimizer)):
                _check_state_dtype_keys(optimizer, group, trace.schema)
                if self._shared:
                    self._shared.add_trace(optimizer, trace)
                return trace
            self._unshare_environment(optimizer).take_snapshot(optimizer)
        raise_unsupported(f"a side effect on {changed_name}", "A rule runs only once, so keep values in state.")

    def get_trace(self, optimizer: RuleOptimizer, group: Group, signature: Signature, param_name: str) -> BoundTrace:
        traces = self._traces[signature]
        if bound_trace := _find_trace(traces, group):
            return bound_trace
        validate_group(optimizer, group)  # may modify the group, so that a cached trace applies
        if not _find_trace(traces, group):
            try:
                shared_trace = self._shared and self._shared.find_trace(optimizer, group, signature)
                traces.append(shared_trace or self._trace_rule(optimizer, group, signature))
            except RuntimeError as error:
                if signature.is_sparse:
                    raise RuntimeError(f"{error}: {param_name} has a sparse gradient") from None
                raise
        if bound_trace := _find_trace(traces, group):
            return bound_trace
        raise TypeError("an optimizer's rule cannot change its group, or read an option that is not equal to itself")

    def get_default_trace(self, optimizer: RuleOptimizer, param: Tensor, group: Group, name: str) -> BoundTrace:
        """Return the trace for a dense gradient of the parameter's dtype, for use between steps."""
        self.refresh_rule_key(optimizer)
        signature = get_signature(param, param, group, get_step_config(optimizer), name)
        return self.get_trace(optimizer, group, signature, name)

    def get_schema(
        self, optimizer: RuleOptimizer, param: Tensor, group: Group, name: str
    ) -> tuple[StateSchema, Sequence[Any]]:
        trace, scalar_args = self.get_default_trace(optimizer, param, group, name)
        return trace.schema, scalar_args

    def get_required_keys(self, optimizer: RuleOptimizer, group: Group) -> list[str]:
        specs = _trace_with_all_options(optimizer, group, enabled=False) or ()
        return [spec.key for spec in specs if spec.compute_initial_value is not None]


def _find_trace(traces: Iterable[Trace], group: Group) -> BoundTrace | None:
    for trace in traces:
        if (scalar_args := trace.guard.read_scalar_args(group)) is not None:
            return BoundTrace(trace, scalar_args)
    return None


def _trace_with_all_options(optimizer: RuleOptimizer, group: Group, *, enabled: bool) -> Sequence[StateSpec] | None:
    """Return the specs that the rule declares, or None if it rejects the options.

    Every boolean option is set to `enabled`, and every number to 0.5 if `enabled` and to 0 otherwise.
    """
    options = {
        key: enabled if isinstance(value, bool) else 0.5 * enabled if is_number(value) else value
        for key, value in (group | STORAGE_DEFAULTS).items()
    }
    try:
        return trace_rule(optimizer, options, Signature(torch.float32, torch.float32)).schema.specs
    except Exception:  # a rule may reject options with an error of any type
        return None


def _check_state_dtype_keys(optimizer: RuleOptimizer, group: Group, schema: StateSchema) -> None:
    """Raise if a `state_dtype` dict has a key that is not a state key.

    A key may name an entry that only other options create, since groups with different options share the dict.
    """
    state_dtype, keys = group["state_dtype"], {spec.key for spec in schema.specs}
    if isinstance(state_dtype, dict) and not keys.issuperset(state_dtype):
        for enabled in (True, False):
            keys |= {spec.key for spec in _trace_with_all_options(optimizer, group, enabled=enabled) or ()}
        if unknown_keys := sorted(state_dtype.keys() - keys):
            raise ValueError(f"state_dtype has the keys {unknown_keys}, expected only state keys: {sorted(keys)}")
