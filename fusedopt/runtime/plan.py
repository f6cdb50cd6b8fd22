"""The partition of an optimizer's parameters into buckets.

`param_groups` and `state` are authoritative. The plan is a cache that every step verifies against them, and that is
updated in one of three ways, in order of increasing cost:

    the set of gradients has changed            assign the cached metadata to new buckets, unless the set is cached
    a tensor or a static option has changed     first validate the affected parameters again
    the list of parameters has changed          first build a new plan
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from itertools import compress, filterfalse, repeat
from operator import is_not
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from .. import backends
from ..compiler.hyperparameters import make_tuple_getter
from ..param_groups import Groups
from ..tensors import shards
from .aliasing import AliasTracker
from .bucket import Bucket, Launch
from .bucket_cache import BucketAssignment, BucketCache
from .bucket_key import OVERLAP_FALLBACK_REASON, BucketKey
from .param_list import ParamIndices, ParamList, StateIndex, compute_placement
from .param_metadata import MetadataCache, StepInputs
from .validation import StepConfig

type Launches = list[Launch]


class Plan:
    """The plan for one list of parameters, one `StepConfig` and one rule."""

    def __init__(self, params: list[Tensor], group_sizes: list[int], config: StepConfig, rule_key: object) -> None:
        self.param_list, self.config, self._rule_key = ParamList(params, group_sizes), config, rule_key
        self.placement = compute_placement(params)
        self._metadata = MetadataCache(self.param_list, config)
        self.aliases = AliasTracker(self._metadata, self.param_list.duplicate_indices)
        self._state_index: StateIndex | None = None
        self._bucket_cache = BucketCache()
        self._complete_assignment: BucketAssignment | None = None
        """The most recent assignment, if it contains every parameter."""
        self.last_buckets: list[Bucket] = []
        self._total_numel: int | None = None

    def is_valid_for(self, params: list[Tensor], group_sizes: list[int], config: StepConfig, rule_key: object) -> bool:
        has_same_settings = config == self.config and rule_key is self._rule_key
        return (
            has_same_settings and group_sizes == self.param_list.group_sizes and self.param_list.has_same_params(params)
        )

    def prepare_launches(self, inputs: StepInputs) -> Launches:
        """Return the launches for the parameters that have gradients. Any error is raised before a value changes."""
        grads = inputs.grads
        if self.placement.dtensor_indices:
            shards.redistribute_grads(inputs.params, grads, self.placement.dtensor_indices)
        param_states = self._state_index and self._state_index.get_param_states(inputs.state)
        # The fast path need not look for missing gradients, since they fail a bucket's fingerprint check.
        is_stale = False
        if param_states is not None and (assignment := self._complete_assignment):
            launches = _collect_launches(assignment, inputs, param_states)
            if launches is not None and not self._refresh_grad_aliases(assignment, grads):
                return launches
            is_stale = launches is None
        param_indices = tuple(compress(range(len(grads)), map(is_not, grads, repeat(None))))
        if is_stale and len(param_indices) == len(grads):  # do not verify the same buckets again
            param_states = None
        return self._prepare_subset(inputs, param_indices, param_states, self._refresh_metadata)

    def prepare_partial_launches(self, inputs: StepInputs, param_indices: ParamIndices) -> Launches:
        """Like `prepare_launches`, for these parameters only. The cost is independent of the total parameter count.

        The caller must ensure that their weights and state do not overlap those of any other parameter.
        """
        params = inputs.params
        if self.placement.dtensor_indices:
            shards.redistribute_grads(params, inputs.grads, [i for i in param_indices if shards.is_dtensor(params[i])])
        param_states = _look_up_states(inputs, param_indices)
        return self._prepare_subset(inputs, param_indices, param_states, self._refresh_partial_metadata)

    def release_buckets(self) -> None:
        """Make the next step build new buckets."""
        self._bucket_cache, self._complete_assignment = BucketCache(), None

    def _prepare_subset(
        self,
        inputs: StepInputs,
        param_indices: ParamIndices,
        param_states: Any,
        refresh_metadata: Callable[[StepInputs, ParamIndices], Any],
    ) -> Launches:
        """Return the launches for `param_indices`, after refreshing stale metadata.

        If the gradient aliases have changed, the buckets are rebuilt too.
        """
        launches = None
        if param_states is not None and (assignment := self._get_assignment(inputs, param_indices)):
            launches = _collect_launches(assignment, inputs, param_states)
        if launches is None:
            param_states = refresh_metadata(inputs, param_indices)
            assignment = self._get_assignment(inputs, param_indices)
            launches = _collect_launches(assignment, inputs, param_states)
        assert assignment is not None
        if self._refresh_grad_aliases(assignment, inputs.grads):
            launches = _collect_launches(self._get_assignment(inputs, param_indices), inputs, param_states)
        assert launches is not None
        return launches

    def _refresh_partial_metadata(self, inputs: StepInputs, param_indices: ParamIndices) -> Any:
        """Refresh only `param_indices`. Clearing the state index makes the next `prepare_launches` refresh the rest."""
        self._bucket_cache.discard(param_indices)
        self._state_index = self._complete_assignment = None
        self._metadata.refresh(inputs, param_indices)
        self.aliases.add_written_storages(param_indices)
        return _look_up_states(inputs, param_indices)

    def _refresh_grad_aliases(self, assignment: BucketAssignment, grads: list[Any]) -> bool:
        if has_changed := self.aliases.refresh_grad_aliases(assignment, grads):
            self.release_buckets()
        return has_changed

    def _refresh_metadata(self, inputs: StepInputs, param_indices: ParamIndices) -> Any:
        """Refresh every cache for `param_indices`, and return the state of all parameters by index."""
        params, metadata = inputs.params, self._metadata.by_index
        self.release_buckets()
        self.placement = compute_placement(params)
        shards.redistribute_grads(params, inputs.grads, self.placement.dtensor_indices)
        self._metadata.refresh(inputs, param_indices)
        self._state_index = StateIndex(params, inputs.state)
        param_states: Any = self._state_index.get_param_states(inputs.state)
        # The metadata of a parameter without a gradient is unverified: its state may have been deleted, or its address
        # may have changed.
        overlaps = self.aliases.find_written_overlaps()
        stateless_indices = {i for i in metadata if metadata[i].bucket_key.state_keys and param_states[i] is None}
        for i in (overlaps | stateless_indices).difference(param_indices):
            del metadata[i]
        self.aliases.refresh(self.aliases.find_written_overlaps() if overlaps else overlaps)
        return param_states

    def _get_assignment(self, inputs: StepInputs, param_indices: ParamIndices) -> BucketAssignment | None:
        """Return the cached or new buckets for these parameters, or None if one of them has no metadata."""
        if (assignment := self._bucket_cache.get(param_indices)) is None:
            if not all(map(self._metadata.by_index.__contains__, param_indices)):
                return None
            assignment = self._build_assignment(inputs, param_indices)
            self._bucket_cache.add(param_indices, assignment)
        self.last_buckets = assignment.buckets
        self._complete_assignment = assignment if len(param_indices) == len(self.param_list) else None
        return assignment

    def _build_assignment(self, inputs: StepInputs, param_indices: ParamIndices) -> BucketAssignment:
        metadata, aliased_indices = self._metadata.by_index, self.aliases.aliased_indices
        serial_indices = sorted(aliased_indices.intersection(param_indices))  # in the user's order, as torch does
        indices_by_key: dict[int, list[int]] = defaultdict(list)
        for i in filterfalse(aliased_indices.__contains__, param_indices) if serial_indices else param_indices:
            indices_by_key[id(metadata[i].bucket_key)].append(i)  # keys are interned
        buckets = [self._build_bucket(metadata[indices[0]].bucket_key, indices) for indices in indices_by_key.values()]
        buckets += [self._build_bucket(self._get_serial_key(inputs.groups, i), [i]) for i in serial_indices]
        if len(param_indices) == len(self.param_list):
            return BucketAssignment(buckets, cache_weight=1.0)
        if self._total_numel is None:
            self._total_numel = sum([shards.to_local(param).numel() for param in inputs.params if not is_lazy(param)])
        param_fraction = len(param_indices) / len(self.param_list)
        numel_fraction = sum([bucket.numel for bucket in buckets]) / (1 + self._total_numel)
        return BucketAssignment(buckets, max(param_fraction, numel_fraction))

    def _get_serial_key(self, groups: Groups, param_index: int) -> BucketKey:
        key, name = self._metadata.by_index[param_index].bucket_key, self.param_list.format_name(groups, param_index)
        try:
            choice = backends.select_backend(self.config.backend, key.device, OVERLAP_FALLBACK_REASON, name)
        except Exception:  # a forced backend rejects the overlap, so the next step must check whether it persists
            self._metadata.by_index.clear()
            self.release_buckets()
            raise
        return key._replace(backend=choice.backend, fallback_reason=choice.fallback_reason)

    def _build_bucket(self, key: BucketKey, param_indices: list[int]) -> Bucket:
        select = make_tuple_getter(param_indices)
        return Bucket(key, param_indices, select(self._metadata.by_index), select(self.param_list.group_indices))


def _look_up_states(inputs: StepInputs, param_indices: ParamIndices) -> dict[int, Any]:
    return dict(zip(param_indices, map(inputs.state.get, map(inputs.params.__getitem__, param_indices)), strict=True))


def _collect_launches(assignment: BucketAssignment | None, inputs: StepInputs, param_states: Any) -> Launches | None:
    if assignment is None:
        return None
    launches = []
    for bucket in assignment.buckets:
        if (launch := bucket.collect_launch(inputs, param_states)) is None:
            return None
        launches.append(launch)
    return launches
