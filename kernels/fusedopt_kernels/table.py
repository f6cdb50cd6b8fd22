"""The memory layout of a tensor table, through which a kernel finds its operands.

The tensors of a launch are concatenated in one index space of tiles. Each tensor starts at a tile boundary and has at
least one tile. A buffer is one tensor argument of a program, such as the gradient, the parameter or its momentum.

    tile_to_tensor[tile]    int32   the index of the tensor that contains the tile
    descriptors[tensor]     int64   the fields below, followed by the addresses of buffers 1, 2, ...
    dynamic_args            int64   what may change between launches: each tensor's address of buffer 0, followed by
                                    the scalar arguments

A scalar argument is either an fp64 value or a pointer to a device scalar, which is a 0-dim tensor.

A row-wise pass requires one column count for all of its tensors. If it is sparse, buffer 0 has one row per nonzero of
the COO gradients. Nonzeros are numbered across all tensors of the launch, and two more arrays give their destinations:

    keys[position]          int64   sorted values of `(tensor_index << key_bits) + row_index + 1`
    permutation[position]   int64   the index of the nonzero; the sort is stable

A segment is a maximal range of equal keys. Keys whose row index is out of bounds are ignored. `key_bits` is `KEY_BITS`,
except that a GPU uses int32 keys with fewer bits where they fit, which halves the passes of its radix sort.
"""

WORD_BYTES = 8
"""The size of an address, of a descriptor field and of a scalar argument."""

FIRST_TILE = 0
NUMEL = 1
SCALAR_ARGS_OFFSET = 2
"""The index in `dynamic_args` of the tensor's first scalar argument."""
STEP_ADDRESS = 3
"""The address of the tensor's fp32 step counter."""
BUFFER_BASE = 3
"""The address of buffer `k >= 1` is field `BUFFER_BASE + k`. A descriptor has `BUFFER_BASE + buffer_count` fields."""

KEY_BITS = 40
