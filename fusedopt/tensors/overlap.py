"""Detection of tensors whose memory overlaps."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from operator import gt
from typing import NamedTuple

from torch import Tensor

from . import layout


class MemoryRanges(NamedTuple):
    """Byte ranges `[start, end)`. `owners` has a caller-defined index for each range, and indices may repeat."""

    owners: Sequence[int]
    starts: Sequence[int]
    ends: Sequence[int]


def get_memory_ranges(owned_tensors: Iterable[tuple[int, Tensor]]) -> MemoryRanges:
    """Return the ranges of `(owner, tensor)` pairs. A tensor without an address has an empty range."""
    owners, starts, ends = [], [], []
    for owner, tensor in owned_tensors:
        owners.append(owner)
        starts.append(start := layout.get_address(tensor))
        ends.append(start + layout.get_extent(tensor))
    return MemoryRanges(owners, starts, ends)


def find_overlapping(ranges: MemoryRanges, others: MemoryRanges | None = None) -> set[int]:
    """Return the owners of the `ranges` that overlap one of `others` or, by default, another of `ranges`."""
    if others is None and not any(map(gt, sorted(ranges.ends), sorted(ranges.starts)[1:])):
        return set()  # the common case, which needs no Python loop
    candidates = [(start, end) for _, start, end in zip(*(others or ranges), strict=True) if start < end]
    starts, ends = sorted(start for start, _ in candidates), sorted(end for _, end in candidates)
    self_overlap_count = int(others is None)
    return {
        owner
        for owner, start, end in zip(*ranges, strict=True)
        if start < end and bisect_left(starts, end) - bisect_right(ends, start) > self_overlap_count
    }
