"""The backtracking line search of a trust-region step, and the record of its outcome."""

from __future__ import annotations

import enum
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedopt_kernels.ir import Program

from .. import backends
from ..backends.launcher import Launcher
from ..backends.table import build_table
from ..tensors import layout, torch_internals
from ..tensors.fingerprint import compute_fingerprints_native
from .flat_vector import FlatVectorLayout
from .programs import build_trial_program


class StepStatus(enum.Enum):
    """How a trust-region step ended. Each member's `value` describes it."""

    ACCEPTED = "a trial lowered the loss within the trust region"
    LOSS_NOT_IMPROVING = "the last trial did not lower the loss"
    CONSTRAINT_VIOLATED = "the last trial lowered the loss but was farther than max_distance"
    NAN_LOSS = "the loss of the last trial was not finite; lower max_distance or allow more backtracks"
    NAN_CONSTRAINT = "the distance of the last trial was not finite; lower max_distance or allow more backtracks"
    ZERO_GRADIENT = "the loss has no gradient"
    NON_FINITE_GRADIENT = "the gradient of the loss was not finite; check the batch and the weights"
    BAD_CURVATURE = "the distance has no finite positive curvature along the gradient; if finite, raise hvp_reg_coeff"


@dataclass(frozen=True)
class StepRecord:
    """The outcome of a trust-region step, in `ConjugateGradient.last_step`.

    `accepted` says whether the parameters changed. `loss_final` and `distance` are the last trial's values, whether or
    not it was kept. If there was no trial, they are the values before the step.
    """

    status: StepStatus
    accepted: bool
    loss_initial: float
    loss_final: float
    distance: float
    step_size: float = 0.0
    """The multiple of the natural gradient that reaches `max_distance` in the quadratic model."""
    step_scale: float = 0.0
    """The fraction of that step which was kept."""
    backtracks: int = 0
    """The number of rejected trials."""
    cg_iterations: int = 0


class Evaluation(NamedTuple):
    """The result of one call of the closure."""

    loss: float
    distance: float
    max_distance: float
    """The limit, rounded to the dtype of the closure's distance, so that a distance equal to it is accepted."""


def classify_trial(trial: Evaluation, initial_loss: float) -> StepStatus:
    if not math.isfinite(trial.loss):
        return StepStatus.NAN_LOSS
    if not math.isfinite(trial.distance):
        return StepStatus.NAN_CONSTRAINT
    if not trial.loss < initial_loss:
        return StepStatus.LOSS_NOT_IMPROVING
    return StepStatus.ACCEPTED if trial.distance <= trial.max_distance else StepStatus.CONSTRAINT_VIOLATED


class _TrialBucket(NamedTuple):
    """The parameters that share a launch."""

    params: list[Tensor]
    saved_params: list[Tensor]
    directions: list[Tensor]
    program: Program
    launcher: Launcher


class LineSearchState:
    """The parameters, a copy of their initial values, and the search direction."""

    def __init__(self, params: list[Tensor], vector_layout: FlatVectorLayout, direction: Tensor, backend: str) -> None:
        self._params, self._layout = params, vector_layout
        self._layout_hashes = list(map(_compute_layout_hash, params))
        self._buckets = []
        indices_by_key: dict[tuple[torch.device, torch.dtype, str], list[int]] = defaultdict(list)
        for i, param in enumerate(params):
            indices_by_key[param.device, param.dtype, layout.get_fallback_reason(param, param)].append(i)
        for (device, dtype, fallback_reason), indices in indices_by_key.items():
            members, saved_params = [params[i] for i in indices], list(map(self._allocate_like, indices))
            torch_internals.foreach_copy(saved_params, members)
            directions = [vector_layout.get_view(direction, i).to(device) for i in indices]
            addresses = [list(map(layout.get_address, buffer)) for buffer in (saved_params, directions)]
            table = build_table(device, [vector_layout.numels[i] for i in indices], addresses, is_device_scalar=[False])
            program = build_trial_program(dtype.to_real(), vector_layout.compute_dtype)
            choice = backends.select_backend(backend, device, fallback_reason, "the parameters")
            launcher = backends.create_launcher(choice.backend, table, program)
            self._buckets.append(_TrialBucket(members, saved_params, directions, program, launcher))

    def apply_step(self, step_length: float) -> None:
        """Set the parameters to `saved_params - step_length * direction`."""
        for params, saved_params, directions, program, launcher in self._buckets:
            addresses = compute_fingerprints_native(params).addresses
            inputs = launcher.table.pack_inputs([params, saved_params, directions], addresses, [step_length])
            launcher.launch(program, inputs)
        torch.autograd.graph.increment_version(self._params)

    def restore_params(self) -> None:
        self.reallocate_changed_params()
        for bucket in self._buckets:
            torch_internals.foreach_copy(bucket.params, bucket.saved_params)

    def reallocate_changed_params(self) -> bool:
        """Restore the dtype, device, shape and strides of each parameter. Return whether the closure changed any."""
        changed_indices = [
            i for i, param in enumerate(self._params) if _compute_layout_hash(param) != self._layout_hashes[i]
        ]
        for i in changed_indices:
            self._params[i].data = self._allocate_like(i)
            self._layout_hashes[i] = _compute_layout_hash(self._params[i])
        return bool(changed_indices)

    def _allocate_like(self, index: int) -> Tensor:
        shape, strides = self._layout.shapes[index], self._layout.strides[index]
        return torch.empty_strided(shape, strides, dtype=self._layout.dtypes[index], device=self._layout.devices[index])


def _compute_layout_hash(param: Tensor) -> bytes:
    return compute_fingerprints_native([param]).layout_hashes


def run_line_search(
    evaluate_trial: Callable[[], Evaluation],
    state: LineSearchState,
    step_length: float,
    options: Mapping[str, Any],
    record: StepRecord,
) -> StepRecord:
    """Try `step_length`, and then decreasing fractions of it. If no trial is accepted, restore the parameters."""
    try:
        for i in range(trial_count := options["max_backtracks"]):
            fraction = options["backtrack_ratio"] ** i
            state.apply_step(fraction * step_length)
            trial = evaluate_trial()
            if state.reallocate_changed_params():
                raise RuntimeError("the closure changed a parameter's dtype, device, shape or strides during a trial")
            status = classify_trial(trial, record.loss_initial)
            record = replace(record, status=status, loss_final=trial.loss, distance=trial.distance, backtracks=i + 1)
            may_violate = options["accept_violation"] and i + 1 == trial_count
            if status is StepStatus.ACCEPTED or (may_violate and status is StepStatus.CONSTRAINT_VIOLATED):
                record = replace(record, accepted=True, step_scale=fraction, backtracks=i)
                break
    finally:
        if not record.accepted:
            state.restore_params()
    return record
