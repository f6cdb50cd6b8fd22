"""The properties that the parameters of one bucket share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedopt_kernels.ir import BLOCK_SIZE, Program, ScalarType

from .. import backends
from ..compiler.interpreter import SCALAR_TYPES
from ..state.formats import FIRST_STATE_BUFFER, STEP_KEY
from ..tensors import fingerprint, layout, shards, torch_internals
from .tracing import Trace
from .validation import StepConfig

OVERLAP_FALLBACK_REASON = "shares memory with another"


class BucketKey(NamedTuple):
    update_program: Program
    norm_program: Program | None
    state_keys: tuple[str, ...]
    """One key per state buffer, followed by "step" if there is a step counter."""
    scalar_arg_dtypes: tuple[torch.dtype | None, ...]
    device: torch.device
    sharding: shards.Sharding | None
    backend: str
    fallback_reason: str
    """Why the backend is "torch". Empty if it is a kernel."""
    compute_fingerprints: Callable[[list[Any]], fingerprint.Fingerprints]
    column_count: int = 0
    """The number of elements per row if a kernel runs row-wise, and otherwise 0."""
    sparse_type: ScalarType | None = None
    """The type of the gradients' values, if a kernel reads them as sparse rows."""

    @property
    def buffer_count(self) -> int:
        return FIRST_STATE_BUFFER + len(self.state_keys) - (STEP_KEY in self.state_keys)

    @property
    def dtensor_buffers(self) -> list[int]:
        """The indices of the buffers that are DTensors. Block scales are local to a shard."""
        if not self.sharding:
            return []
        buffer_types = self.update_program.buffer_types
        return [k for k in range(self.buffer_count) if buffer_types.get(k) is not ScalarType.BLOCK_SCALE]


def compute_bucket_key(param: Tensor, grad: Tensor, trace: Trace, config: StepConfig, name: str) -> BucketKey:
    shard, grad, program = shards.to_local(param), shards.to_local(grad), trace.update_program
    if program.is_rowwise and (torch_internals.is_fsdp1_flattened(param) or shards.is_sharded_within_rows(param)):
        raise ValueError(f"this optimizer needs whole rows, but {name} is sharded within its rows, or flattened")
    layout_reason = "differentiable=True" if config.differentiable else _get_fallback_reason(shard, grad, program)
    backend, fallback_reason = backends.select_backend(config.backend, shard.device, layout_reason, name)
    key = BucketKey(
        update_program=program,
        norm_program=trace.norm_program,
        state_keys=(*trace.schema.buffer_keys, *[STEP_KEY] * trace.schema.has_step_counter),
        scalar_arg_dtypes=trace.scalar_arg_dtypes,
        device=shard.device,
        sharding=shards.get_sharding(param),
        backend=backend,
        fallback_reason=fallback_reason,
        compute_fingerprints=(
            fingerprint.compute_fingerprints_python if layout_reason else fingerprint.compute_fingerprints_native
        ),
    )
    if fallback_reason or not (program.is_rowwise or grad.is_sparse):
        return key
    if grad.is_sparse:
        key = key._replace(compute_fingerprints=fingerprint.compute_fingerprints_sparse)
        key = key._replace(sparse_type=SCALAR_TYPES[grad.dtype])
    return key._replace(column_count=layout.get_column_count(shard))


def _get_fallback_reason(param: Tensor, grad: Tensor, program: Program) -> str:
    if grad.is_sparse and not program.is_identity_at_zero_grad:
        return "a sparse gradient, and a rule that may change the other rows"
    if grad.is_sparse and program.has_block_scales and layout.get_column_count(param) % BLOCK_SIZE:
        return f"a sparse gradient, and 8-bit state in rows that are not a multiple of {BLOCK_SIZE} wide"
    if program.is_rowwise or grad.is_sparse:
        return layout.get_rowwise_fallback_reason(param, grad)
    return layout.get_fallback_reason(param, grad)
