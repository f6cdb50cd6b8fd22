"""`find_overlapping`, against a comparison of all pairs of ranges."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedopt.tensors.overlap import MemoryRanges, find_overlapping, get_memory_ranges

range_lists = st.lists(st.builds(lambda start, size: range(start, start + size), st.integers(0, 30), st.integers(0, 9)))


def make_memory_ranges(ranges):
    return MemoryRanges(range(len(ranges)), [r.start for r in ranges], [r.stop for r in ranges])


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(ranges=range_lists, others=range_lists)
def test_find_overlapping_matches_pairwise_intersection(ranges, others):
    indexed = list(enumerate(ranges))
    within = {i for i, a in indexed for j, b in indexed if i != j and set(a) & set(b)}
    across = {i for i, a in indexed for b in others if set(a) & set(b)}
    assert find_overlapping(make_memory_ranges(ranges)) == within
    assert find_overlapping(make_memory_ranges(ranges), make_memory_ranges(others)) == across


def test_adjacent_empty_and_meta_tensors_do_not_overlap():
    base = torch.zeros(12)
    tensors = [base[:4], base[4:8], base[7:], base[2:2], base.to("meta"), base.to("meta")]
    assert find_overlapping(get_memory_ranges(enumerate(tensors))) == {1, 2}
