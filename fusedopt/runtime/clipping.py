"""Clipping and unscaling: a multiplier for the gradients and a predicate for the step, both computed on the device."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedopt_kernels.ir import Program
from fusedopt_kernels.table import WORD_BYTES

from .. import backends
from ..backends.launcher import Launcher
from ..backends.table import build_table
from ..compiler.expr import where
from ..compiler.memory_ops import load_device_scalar, load_scalar_arg, store_device_scalar
from ..compiler.scheduler import build_program
from ..tensors import layout
from ..tensors.shards import Sharding
from .bucket_key import BucketKey
from .distributed_norm import all_reduce_squared_norm
from .plan import Launches, Plan
from .skip_monitor import SkipMonitor
from .tracing import BuiltinArgs


class ScalerArgs(NamedTuple):
    """The attributes that a `GradScaler` sets on the optimizer. Either may be None."""

    grad_scale: Any
    found_inf: Any


class ClipScalarArgs(NamedTuple):
    """The scalar arguments of `build_clip_program`. All except `max_norm` are device scalars."""

    max_norm: Any
    squared_norm: Any
    grad_scale: Any
    found_inf: Any
    norm: Any
    """Output: the norm of the unscaled gradients."""
    grad_multiplier: Any
    """Output: the factor that unscales a gradient, and clips it as `clip_grad_norm_` does."""
    should_update: Any
    skipped_steps: Any
    consecutive_skips: Any


@functools.cache
def build_clip_program(norm_dtype: torch.dtype) -> Program:
    """Return the scalar program that computes the outputs from `squared_norm`, and then zeroes `squared_norm`."""
    index = ClipScalarArgs(*range(len(ClipScalarArgs._fields)))
    grad_scale, found_inf = (load_device_scalar(k, torch.float32) for k in (index.grad_scale, index.found_inf))
    skipped, consecutive = (load_device_scalar(k, torch.int32) for k in (index.skipped_steps, index.consecutive_skips))
    norm = load_device_scalar(index.squared_norm).sqrt() / grad_scale
    clip_factor, is_finite = load_scalar_arg(index.max_norm) / (norm + 1e-6), norm.isfinite()
    epilogue = [
        store_device_scalar(index.norm, norm, norm_dtype),
        store_device_scalar(index.grad_multiplier, where(clip_factor < 1, clip_factor, 1.0) / grad_scale),
        store_device_scalar(index.should_update, is_finite & (found_inf == 0)),
        store_device_scalar(index.squared_norm, 0.0),
        store_device_scalar(index.skipped_steps, where(is_finite, skipped, skipped + 1), torch.int32),
        store_device_scalar(index.consecutive_skips, where(is_finite, 0, consecutive + 1), torch.int32),
    ]
    return build_program("fusedopt_clip", (), epilogue)


class ClipDeviceScalars:
    """The device scalars on one device. They are allocated once, because a CUDA graph keeps their addresses."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.grad_multiplier, self.should_update = self._allocate(torch.float64), self._allocate(torch.float64)
        self.skipped_steps, self.consecutive_skips = self._allocate(torch.int32), self._allocate(torch.int32)
        self.norm_by_dtype = {dtype: self._allocate(dtype) for dtype in (torch.float32, torch.float64)}
        self.squared_norm_by_sharding: dict[Sharding | None, Tensor]
        self.squared_norm_by_sharding = defaultdict(functools.partial(self._allocate, torch.float64))
        self._constants = {value: self._allocate(torch.float32, value) for value in (0.0, 1.0)}

    @torch.inference_mode(False)
    def _allocate(self, dtype: torch.dtype, value: float = 0) -> Tensor:
        return torch.full((), value, dtype=dtype, device=self.device)

    def convert_scaler_arg(self, value: Any, default: float) -> Tensor:
        """Return a tensor, a number or None as an fp32 device scalar. `default` is 0.0 or 1.0."""
        if isinstance(value, Tensor):
            return value.to(self.device, torch.float32).reshape(())
        return self._constants[default] if value is None or value == default else self._allocate(torch.float32, value)


class GradClipper:
    """The clipping and unscaling of one optimizer."""

    def __init__(self) -> None:
        self._scalars_by_device: dict[torch.device, ClipDeviceScalars] = {}
        self._reduction_scalars: ClipDeviceScalars | None = None
        """The scalars of the device on which the last step computed the norm."""
        self._launchers: dict[tuple[torch.device, str], Launcher] = {}
        self._skip_monitor = SkipMonitor()
        self._has_partial_sums = False

    def get_builtin_args(self, seed: int, key: BucketKey) -> BuiltinArgs:
        scalars = self._get_scalars(layout.get_scalar_device(key.device))
        squared_norm = scalars.squared_norm_by_sharding[key.sharding]
        return BuiltinArgs(seed, scalars.grad_multiplier, scalars.should_update, squared_norm)

    def get_skipped_steps(self, params: Sequence[Tensor]) -> Tensor:
        return (self._reduction_scalars or self._get_scalars(layout.get_reduction_device(params))).skipped_steps

    def compute_grad_multiplier(
        self,
        plan: Plan,
        launches: Launches,
        *,
        max_norm: float | None,
        norm_group: Any,
        scaler: ScalerArgs,
        is_capturing: bool,
    ) -> Tensor:
        """Write the multiplier and the predicate that the updates read, and return the device scalar of the norm."""
        scalars = self._select_reduction_device(plan.placement.reduction_device)
        if not is_capturing:
            self._skip_monitor.check_consecutive_skips(scalars.consecutive_skips)
        if self._has_partial_sums:  # the previous step was interrupted
            for _, partial_sum in self._list_partial_sums():
                partial_sum.zero_()
        self._has_partial_sums = True
        for bucket, inputs, _ in launches if max_norm is not None else ():
            assert bucket.key.norm_program is not None
            bucket.launcher.launch(bucket.key.norm_program, inputs)

        squared_norm, found_inf = (
            scalars.squared_norm_by_sharding[None],
            scalars.convert_scaler_arg(scaler.found_inf, 0.0),
        )
        other_devices = {layout.get_scalar_device(bucket.key.device) for bucket, _, _ in launches} - {scalars.device}
        if (shardings := plan.placement.shardings) or norm_group is not None or other_devices:
            squared_norm, found_inf = all_reduce_squared_norm(
                self._list_partial_sums(), shardings, norm_group, found_inf
            )
        has_float64 = any(bucket.trace.signature.param_dtype is torch.float64 for bucket, _, _ in launches)
        norm = scalars.norm_by_dtype[torch.float64 if has_float64 else torch.float32]
        args = ClipScalarArgs(
            math.inf if max_norm is None else float(max_norm),
            squared_norm,
            scalars.convert_scaler_arg(scaler.grad_scale, 1.0),
            found_inf,
            norm,
            scalars.grad_multiplier,
            scalars.should_update,
            scalars.skipped_steps,
            scalars.consecutive_skips,
        )
        self._launch_clip_program(args, plan.config.backend, is_capturing)
        self._has_partial_sums = False
        for other_scalars in map(self._get_scalars, other_devices):
            other_scalars.grad_multiplier.copy_(scalars.grad_multiplier)
            other_scalars.should_update.copy_(scalars.should_update)
        return norm

    def release_to_graph(self) -> list[object]:
        """Return the launchers and scalars that a captured CUDA graph needs. Later steps create new launchers."""
        launchers, self._launchers = self._launchers, {}
        return [launchers, self._scalars_by_device]

    def _get_scalars(self, device: torch.device) -> ClipDeviceScalars:
        return self._scalars_by_device.get(device) or self._scalars_by_device.setdefault(
            device, ClipDeviceScalars(device)
        )

    def _list_partial_sums(self) -> list[tuple[Sharding | None, Tensor]]:
        return [
            item for scalars in self._scalars_by_device.values() for item in scalars.squared_norm_by_sharding.items()
        ]

    def _select_reduction_device(self, device: torch.device) -> ClipDeviceScalars:
        previous, current = self._reduction_scalars, self._get_scalars(device)
        if previous and previous is not current:
            current.skipped_steps.copy_(previous.skipped_steps)
            self._skip_monitor = SkipMonitor()
        self._reduction_scalars = current
        return current

    def _launch_clip_program(self, args: ClipScalarArgs, backend: str, is_capturing: bool) -> None:
        """Launch the clip program. It has no body, so its table has one empty tensor."""
        program, placeholder = build_clip_program(args.norm.dtype), args.grad_multiplier
        device = placeholder.device
        if (launcher := self._launchers.get((device, backend))) is None:
            table = build_table(device, [0], is_device_scalar=[isinstance(arg, Tensor) for arg in args])
            requested = backend if backends.supports_device(backend, device) else "auto"
            fallback_reason = layout.get_fallback_reason(placeholder, placeholder)
            choice = backends.select_backend(requested, device, fallback_reason, "the gradient norm")
            launcher = self._launchers[device, backend] = backends.create_launcher(choice.backend, table, program)
        if is_capturing:
            launcher.begin_capture()
        null_address = bytes(WORD_BYTES) if layout.is_base_strided_tensor(placeholder) else b""
        launcher.launch(program, launcher.table.pack_inputs([[placeholder]], null_address, list(args)))
