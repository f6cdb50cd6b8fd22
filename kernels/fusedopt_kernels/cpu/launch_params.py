"""The argument of the CPU kernel."""

from typing import NamedTuple

CACHE_LINE_BYTES = 64


class LaunchParams(NamedTuple):
    """The fields of the int64 array that the kernel receives. Module `table` describes the arrays they point to."""

    tensor_count: int
    tile_to_tensor: int
    descriptors: int
    column_count: int
    """Row-wise passes only."""
    tile_rows: int
    """Row-wise passes only: the rows per tile, or the sorted positions per tile of a sparse pass."""
    tile_count: int
    partial_sums: int
    """The address of one fp64 value per tile."""
    tiles_per_task: int
    dynamic_args: int = 0
    thread_count: int = 1
    get_thread_index: int = 0
    """The address of a function `int32_t ()`. If it is null, every thread starts with work queue 0."""
    work_queues: int = 0
    """The address of one zeroed cache line per thread, whose first int64 counts the tiles dequeued from that queue."""
    nnz: int = 0
    """Only a sparse pass uses `nnz`, `keys` and `permutation`."""
    keys: int = 0
    permutation: int = 0
    completed_tile_count: int = 0


PARAM_INDEX = LaunchParams(*range(len(LaunchParams._fields)))
"""The array index of each field, for the LLVM IR templates."""
