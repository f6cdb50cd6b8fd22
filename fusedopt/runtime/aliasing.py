"""The parameters whose updates could race within a launch, and which are therefore updated one at a time."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ..tensors import shards
from ..tensors.overlap import find_overlapping, get_memory_ranges
from .bucket_cache import BucketAssignment
from .param_metadata import MetadataCache

ADDRESS_HISTORY_LENGTH = 4
"""The number of sets of gradient addresses to cache. The allocator tends to cycle through a few."""


class AliasTracker:
    def __init__(self, metadata: MetadataCache, duplicate_indices: set[int]) -> None:
        self._metadata, self._duplicate_indices = metadata, duplicate_indices
        self._written_storages: set[int] = set()
        self._has_grad_aliases = False
        self.aliased_indices = duplicate_indices
        """The parameters whose weight or state overlaps another tensor of the step, or whose gradient overlaps one."""

    def find_written_overlaps(self) -> set[int]:
        return find_overlapping(self._metadata.get_written_ranges(self._metadata.by_index))

    def refresh(self, written_overlaps: set[int]) -> None:
        """Recompute the aliases and the written storages. `written_overlaps` is from `find_written_overlaps`."""
        self.aliased_indices, self._has_grad_aliases = written_overlaps | self._duplicate_indices, False
        self._written_storages = set()
        self.add_written_storages(self._metadata.by_index)

    def add_written_storages(self, param_indices: Iterable[int]) -> None:
        storage_addresses = b"".join([self._metadata.by_index[i].storage_addresses for i in param_indices])
        self._written_storages.update(filter(None, memoryview(storage_addresses).cast("q")))

    def refresh_grad_aliases(self, assignment: BucketAssignment, grads: list[Any]) -> bool:
        """Check the current gradients of `assignment` for overlaps. Return whether `aliased_indices` changed."""
        addresses = [bucket.grad_addresses for bucket in assignment.buckets]
        if not self._has_grad_aliases and addresses in assignment.disjoint_grad_addresses:
            return False
        previous_indices = self.aliased_indices
        storages = memoryview(b"".join([bucket.grad_storage_addresses for bucket in assignment.buckets])).cast("q")
        if self._has_grad_aliases or not self._written_storages.isdisjoint(storages):
            param_indices = [i for bucket in assignment.buckets for i in bucket.param_indices]
            written = self._metadata.get_written_ranges(param_indices)
            read = get_memory_ranges((i, shards.to_local(grads[i])) for i in param_indices)
            grad_aliases = find_overlapping(written, read) | find_overlapping(read, written)
            self.aliased_indices = self.find_written_overlaps() | self._duplicate_indices | grad_aliases
            self._has_grad_aliases = bool(grad_aliases)
        if not self._has_grad_aliases:
            history = assignment.disjoint_grad_addresses
            assignment.disjoint_grad_addresses = [addresses, *history[: ADDRESS_HISTORY_LENGTH - 1]]
        return self.aliased_indices != previous_indices
