"""The buckets of recent steps, by the set of parameters that had gradients."""

from __future__ import annotations

from dataclasses import dataclass, field

from .bucket import Bucket
from .param_list import ParamIndices

BUCKET_CACHE_CAPACITY = 4
"""The maximum total `cache_weight`. An assignment of all parameters has a weight of 1."""


@dataclass(slots=True)
class BucketAssignment:
    """The buckets for one set of parameters."""

    buckets: list[Bucket]
    cache_weight: float
    """The maximum of `active_param_count / param_count` and `active_numel / total_numel`. A table grows with both."""
    disjoint_grad_addresses: list[list[bytes]] = field(default_factory=list)
    """Recent gradient addresses, per bucket, that overlapped no parameter and no state."""


class BucketCache:
    """An LRU cache of bucket assignments, keyed by their parameter indices."""

    def __init__(self) -> None:
        self._assignments: dict[ParamIndices, BucketAssignment] = {}
        self._total_weight = 0.0

    def get(self, param_indices: ParamIndices) -> BucketAssignment | None:
        if (assignment := self._assignments.pop(param_indices, None)) is not None:
            self._assignments[param_indices] = assignment
        return assignment

    def discard(self, param_indices: ParamIndices) -> None:
        if (assignment := self._assignments.pop(param_indices, None)) is not None:
            self._total_weight -= assignment.cache_weight

    def add(self, param_indices: ParamIndices, assignment: BucketAssignment) -> None:
        self._total_weight += assignment.cache_weight
        while self._total_weight > BUCKET_CACHE_CAPACITY:
            self._total_weight -= self._assignments.pop(next(iter(self._assignments))).cache_weight
        self._assignments[param_indices] = assignment
