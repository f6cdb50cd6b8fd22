"""The cached result of validating each parameter."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from operator import add, itemgetter
from typing import Any, NamedTuple

from torch import Tensor

from fusedopt_kernels.table import WORD_BYTES

from ..param_groups import Group, Groups, OptimizerState, RuleOptimizer
from ..state.allocation import StateRequest, can_extend_requests, extend_requests, get_state_requests, materialize_state
from ..state.cohorts import validate_cohorts
from ..state.formats import PARAM_BUFFER
from ..state.schema import StateSchema
from ..tensors import layout, torch_internals
from ..tensors.overlap import MemoryRanges
from .bucket_key import BucketKey, compute_bucket_key
from .param_list import ParamIndices, ParamList
from .trace_cache import TraceCache
from .tracing import Trace
from .validation import StepConfig, check_param_and_grad, get_signature

WARM_UP_MESSAGE = (
    "CUDA graph capture needs a warm-up step, because each replay would initialize the optimizer's state again. "
    "First take an ordinary step with the same gradients present, also after loading a checkpoint."
)


@dataclass(slots=True)
class StepInputs:
    optimizer: RuleOptimizer
    groups: Groups
    state: OptimizerState
    params: list[Tensor]
    grads: list[Any]
    """The gradients by parameter index, with None for a parameter that the step omits."""
    traces: TraceCache
    get_builtin_args: Callable[[BucketKey], Sequence[Any]]
    is_capturing: bool = False


@dataclass(slots=True)
class ParamMetadata:
    """A validated parameter. It references no tensor. The `bytes` fields have one int64 per tensor."""

    bucket_key: BucketKey
    trace: Trace
    numel: int
    layout_hashes: bytes
    """The hashes of the gradient, the parameter and the state tensors."""
    addresses: bytes
    """The data addresses of the parameter and the state tensors. The fields below have the same order."""
    storage_addresses: bytes
    extents: bytes

    def matches_tensors(self, grad: Tensor, param: Tensor, param_state: Mapping[str, Any]) -> bool:
        """Return whether all layouts and addresses are unchanged, except for the gradient's address."""
        try:
            tensors = [tensor for (tensor,) in _list_local_columns(self.bucket_key, [grad], [param], [param_state])]
        except (AttributeError, KeyError):
            return False
        if not param_state.keys().isdisjoint(self.trace.schema.shadowing_keys):
            return False
        layout_hashes, addresses, *_ = self.bucket_key.compute_fingerprints(tensors)
        return layout_hashes == self.layout_hashes and addresses[WORD_BYTES:] == self.addresses


class _Validation(NamedTuple):
    bucket_key: BucketKey
    trace: Trace
    state_requests: list[StateRequest]


class MetadataCache:
    """The `ParamMetadata` of the parameters that have had a gradient."""

    def __init__(self, param_list: ParamList, config: StepConfig) -> None:
        self._param_list, self._config = param_list, config
        self._interned_keys: dict[BucketKey, BucketKey] = {}
        self.by_index: dict[int, ParamMetadata] = {}

    def refresh(self, inputs: StepInputs, param_indices: ParamIndices) -> None:
        """Validate these parameters, and then allocate or convert their state."""
        indices = [i for i in param_indices if not (i in self.by_index and self._is_unchanged_dtensor(inputs, i))]
        params, grads = [inputs.params[i] for i in indices], [inputs.grads[i] for i in indices]
        groups = [inputs.groups[self._param_list.group_indices[i]] for i in indices]
        param_states = list(map(inputs.state.get, params, repeat({})))

        def validate_param(k: int) -> tuple[_Validation, StateSchema | None]:
            validation = self._validate_param(inputs, indices[k], groups[k], param_states[k])
            is_general = can_extend_requests(validation.state_requests, param_states[k])
            return validation, validation.trace.schema if is_general else None

        tags = list(map(torch_internals.is_fsdp1_flattened, params))
        cohorts = list(validate_cohorts(params, param_states, groups, validate_param, grads=grads, tags=tags))
        requests = [
            request
            for cohort, validation in cohorts
            for request in extend_requests(validation.state_requests, [params[k] for k in cohort])
        ]
        if inputs.is_capturing and (requests or not all(map(self.by_index.__contains__, indices))):
            raise RuntimeError(WARM_UP_MESSAGE)
        if requests:
            materialize_state(inputs.state, requests, params)
        for cohort, (bucket_key, trace, _) in cohorts:
            self._record_metadata(inputs, [indices[k] for k in cohort], bucket_key, trace)

    def _is_unchanged_dtensor(self, inputs: StepInputs, param_index: int) -> bool:
        """Each DTensor is a cohort of its own, so comparing its fingerprints is much faster than validating it."""
        cached, param = self.by_index[param_index], inputs.params[param_index]
        if not cached.bucket_key.sharding:
            return False
        group = inputs.groups[self._param_list.group_indices[param_index]]
        is_trace_valid = cached.trace.guard.read_scalar_args(group) is not None
        return is_trace_valid and cached.matches_tensors(inputs.grads[param_index], param, inputs.state.get(param, {}))

    def _record_metadata(self, inputs: StepInputs, param_indices: list[int], key: BucketKey, trace: Trace) -> None:
        params, grads = [inputs.params[i] for i in param_indices], [inputs.grads[i] for i in param_indices]
        columns = _list_local_columns(key, grads, params, list(map(inputs.state.get, params)))
        tensors = list(chain.from_iterable(zip(*columns, strict=True)))
        layout_hashes, addresses, storages, extents, _ = key.compute_fingerprints(tensors)
        start, record_bytes = 0, WORD_BYTES * len(columns)
        for i, shard in zip(param_indices, columns[PARAM_BUFFER], strict=True):
            record, written = slice(start, end := start + record_bytes), slice(start + WORD_BYTES, end)
            numel, start = layout.get_real_numel(shard), end
            self.by_index[i] = ParamMetadata(
                key, trace, numel, layout_hashes[record], addresses[written], storages[written], extents[written]
            )

    def _validate_param(
        self, inputs: StepInputs, param_index: int, group: Group, param_state: Mapping[str, Any]
    ) -> _Validation:
        param, grad, config = inputs.params[param_index], inputs.grads[param_index], self._config
        name = self._param_list.format_name(inputs.groups, param_index)
        check_param_and_grad(param, grad, config, name)
        signature = get_signature(param, grad, group, config, name)
        trace, scalar_args = inputs.traces.get_trace(inputs.optimizer, group, signature, name)
        bucket_key = compute_bucket_key(param, grad, trace, config, name)
        requests = get_state_requests(param_state, param, name, trace.schema, scalar_args)
        return _Validation(self._interned_keys.setdefault(bucket_key, bucket_key), trace, requests)

    def get_written_ranges(self, param_indices: Iterable[int]) -> MemoryRanges:
        """Return the memory of these parameters and of their state, with parameter indices as the owners."""
        selected = {i: self.by_index[i] for i in param_indices}
        owners = [i for i, metadata in selected.items() for _ in range(0, len(metadata.extents), WORD_BYTES)]
        starts = array("q", b"".join([metadata.addresses for metadata in selected.values()])).tolist()
        extents = array("q", b"".join([metadata.extents for metadata in selected.values()]))
        return MemoryRanges(owners, starts, list(map(add, starts, extents)))


def _list_local_columns(
    key: BucketKey, grads: list[Tensor], params: list[Tensor], param_states: Sequence[Any]
) -> list[list[Any]]:
    """Return the tensors of each buffer, followed by the step counters."""
    columns = [grads, params, *(list(map(itemgetter(state_key), param_states)) for state_key in key.state_keys)]
    for k in key.dtensor_buffers:
        columns[k] = list(map(torch_internals.get_local_tensor, columns[k]))
    return columns
