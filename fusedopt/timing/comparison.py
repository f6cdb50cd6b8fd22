"""The implementation of `fusedopt.compare`."""

from __future__ import annotations

import gc
import json
import math
import os
import pickle
import subprocess
import sys
import time
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import ParamsT

from ..optimizer import Optimizer
from ..param_groups import Group
from ..tensors import torch_internals
from . import profiling
from .report import Report, Row
from .steps import StepFactory, make_contenders
from .synthetic_params import SyntheticParams, TensorSpec, make_spec_groups

MIN_ROUND_COUNT, MAX_ROUND_COUNT = 2, 5
"""A round times every contender once. Rounds beyond the minimum run only while the time budget lasts."""
LAUNCH_COUNT_TIMEOUT_SECONDS = 120
PROGRESS_BAR_WIDTH, PROGRESS_LINE_WIDTH = 20, 50


class Measurements(NamedTuple):
    """The results of one contender. The fields have the same meaning as in `Row`."""

    seconds: float
    bytes_moved: int
    state_bytes: int
    peak_bytes: int


class LaunchCountRequest(NamedTuple):
    """The pickled input of the subprocess that counts launches."""

    spec_groups: list[Group]
    optimizer_class: type[Optimizer]
    options: Group
    contender_names: list[str]
    devices: list[torch.device]


@torch.inference_mode(False)
def compare(
    model_or_params: torch.nn.Module | ParamsT,
    optimizer: type[Optimizer],
    *,
    compiled: bool = False,
    seconds: float = 10.0,
    device: torch.device | str | None = None,
    lookups: int = 4096,
    progress: bool = True,
    **options: Any,
) -> Report:
    """Time the step of `optimizer` and each equivalent step in torch, and return a printable report.

    The steps run on new tensors with the same shapes, strides, dtypes, devices and groups. The caller's weights,
    gradients and random number generators do not change.

    >>> import fusedopt
    >>> report = compare(torch.nn.Linear(8, 8), fusedopt.RMSprop, lr=1e-3, momentum=0.9, seconds=0.01)
    >>> [row.name for row in report.rows]
    ['fusedopt', 'torch-loop', 'torch-foreach']

    Args:
        model_or_params: A module, which may be on the meta device, or an optimizer's `params` argument.
        optimizer: A subclass of `fusedopt.Optimizer`, such as `fusedopt.AdamW` or a custom rule.
        compiled: Also time both steps under `torch.compile`. Compiling torch's can take minutes.
        seconds: The time budget. It is exceeded if the minimum number of steps per contender takes longer.
        device: The device to run on. Defaults to each parameter's device; meta parameters use a GPU if available.
        lookups: The number of row indices in each sparse gradient.
        progress: Show a progress bar on stderr.
        **options: Keyword arguments for the constructor of `optimizer`.
    """
    _check_arguments(optimizer, seconds, lookups, options)
    lookups = math.ceil(lookups)
    spec_groups = make_spec_groups(model_or_params, _parse_device(device), lookups)
    specs: list[TensorSpec] = [spec for group in spec_groups for spec in group["params"]]
    trainable_specs = [spec for spec in specs if spec.trainable]
    numel_by_device = Counter[torch.device]()
    for spec in trainable_specs:
        numel_by_device[spec.device] += spec.template.numel()
    devices = sorted(numel_by_device, key=numel_by_device.__getitem__, reverse=True)
    primary_device = devices[0]

    def show_progress(fraction: float, label: str) -> None:
        """Redraw the progress bar, or erase it if `label` is empty."""
        bar = ("#" * int(PROGRESS_BAR_WIDTH * min(fraction, 1))).ljust(PROGRESS_BAR_WIDTH, ".")
        line = f"[{bar}] {label}" if label else ""
        if progress:
            print(f"\r{line:{PROGRESS_LINE_WIDTH}}", end="" if label else "\r", file=sys.stderr, flush=True)

    try:
        show_progress(0, "copy bandwidth")
        bandwidth = profiling.measure_copy_bandwidth(primary_device)
        synthetic_params = SyntheticParams(spec_groups)
        step_factories, torch_differences = make_contenders(synthetic_params, optimizer, options, compiled)
        measurements, notes = _measure_contenders(step_factories, synthetic_params, devices, seconds, show_progress)
        del step_factories, synthetic_params
        # Transient load may have lowered the first measurement.
        bandwidth = max(bandwidth, profiling.measure_copy_bandwidth(primary_device))
        launch_counts: dict[str, int] = {}
        if primary_device.type == "cuda":
            show_progress(1, "launches")
            eager_names = [name for name in measurements if not name.endswith("-compiled")]
            request = LaunchCountRequest(spec_groups, optimizer, options, eager_names, devices)
            if not (launch_counts := _count_launches_in_subprocess(request)):
                notes.append("Launches are counted in a new process, which could not run this optimizer.")
    finally:
        show_progress(1, "")

    has_sparse_grads = any(spec.nnz for spec in trainable_specs)
    if "unfused" in measurements:
        notes.append("torch has no optimizer with this rule, so 'unfused' is the rule in plain torch operations.")
    if has_sparse_grads:
        notes.append(f"Each sparse gradient is assumed to name {lookups:,} random rows; lookups= changes that.")
    if frozen_count := len(specs) - len(trainable_specs):
        notes.append(f"Frozen tensors are in the groups, but not in the sizes: there are {frozen_count:,}.")
    if len(devices) > 1:
        notes.append(f"The copy and the temporaries are measured on {primary_device} only.")
    rows = _make_rows(measurements, launch_counts, torch_differences, has_sparse_grads)
    return Report(_format_title(optimizer, options, trainable_specs, primary_device), rows, bandwidth, tuple(notes))


def _check_arguments(optimizer: object, seconds: float, lookups: int, options: Group) -> None:
    if not (isinstance(optimizer, type) and issubclass(optimizer, Optimizer)):
        actual = optimizer if isinstance(optimizer, type) else f"an instance of {type(optimizer).__name__}"
        raise TypeError(f"optimizer must be a subclass of fusedopt.Optimizer, such as fusedopt.AdamW, got {actual}")
    for name, value in (("seconds", seconds), ("lookups", lookups)):
        if not value > 0:  # also rejects NaN
            raise ValueError(f"{name} must be positive, got {value}")
    if differentiable := options.get("differentiable"):
        raise ValueError(f"differentiable must be False, because no kernel supports it, got {differentiable!r}")
    if torch_internals.is_profiling():
        raise RuntimeError("compare starts torch.profiler, which would stop the active profile; call it outside that")


def _parse_device(device: torch.device | str | None) -> torch.device | None:
    if device is None:
        return None
    device = torch.device(device)
    if device.type == "meta":
        raise ValueError("device must be able to run kernels, such as 'cpu' or 'cuda', got 'meta'")
    if (device.index or 0) >= (device_count := torch.get_device_module(device).device_count()):
        raise ValueError(f"device index must be less than the {device.type} device count, {device_count}, got {device}")
    return device


def _measure_contenders(
    step_factories: dict[str, StepFactory],
    synthetic_params: SyntheticParams,
    devices: list[torch.device],
    budget_seconds: float,
    show_progress: Callable[[float, str], None],
) -> tuple[dict[str, Measurements], list[str]]:
    """Return the measurements by contender name, and a note for each peer that raised an exception.

    Contenders run round-robin, so that transient load affects them equally. Each round constructs new optimizers, so
    that only one has state at a time.
    """
    measurements: dict[str, Measurements] = {}
    failure_notes: dict[str, str] = {}
    live_optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()

    def measure_contender(name: str) -> Measurements:
        if live_optimizers:  # a reference cycle retains the state of an earlier contender
            gc.collect()
        synthetic_params.reset_values()
        step = step_factories[name]()
        live_optimizers.add(step.optimizer)
        timer = profiling.StepTimer(step.run, synthetic_params.assign_new_grads, devices)
        sample_count = timer.warm_up(budget_seconds / MAX_ROUND_COUNT / len(step_factories))
        min_seconds = timer.measure_min_seconds(sample_count)
        if name in measurements:
            return measurements[name]._replace(seconds=min(min_seconds, measurements[name].seconds))
        timer.prepare_sample()
        params = synthetic_params.trainable_params
        state_bytes, bytes_moved = step.compute_state_bytes(params), step.compute_bytes_moved()
        persistent_bytes = state_bytes + profiling.compute_nbytes([(param, param.grad) for param in params])
        peak_bytes = persistent_bytes + profiling.measure_extra_memory(step.run, devices[0])
        return Measurements(min_seconds, bytes_moved, state_bytes, peak_bytes)

    start_time = time.perf_counter()
    for round_index in range(MAX_ROUND_COUNT):
        names = [name for name in step_factories if name not in failure_notes]
        for contender_index, name in enumerate(names):
            completed_rounds = round_index + contender_index / len(names)
            budget_fraction = (time.perf_counter() - start_time) / budget_seconds
            fraction = max(completed_rounds / MAX_ROUND_COUNT, min(completed_rounds / MIN_ROUND_COUNT, budget_fraction))
            show_progress(fraction, name)
            try:
                measurements[name] = measure_contender(name)
            except Exception as error:
                if name == "fusedopt":
                    raise
                failure_notes[name] = f"{name} does not run here: {(str(error) or repr(error)).splitlines()[0]}"
                measurements.pop(name, None)
        if round_index + 1 >= MIN_ROUND_COUNT and time.perf_counter() - start_time > budget_seconds:
            break
    return measurements, list(failure_notes.values())


def _count_launches_in_subprocess(request: LaunchCountRequest) -> dict[str, int]:
    """Return the launch count by contender name, or an empty dict if the subprocess fails.

    Counting requires the profiler, which would stay attached to the caller's process and slow down its later launches.
    """
    torch.cuda.empty_cache()
    command = [sys.executable, "-c", f"import {__name__} as module; module._print_launch_counts()"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        process = subprocess.run(
            command, input=pickle.dumps(request), env=env, capture_output=True, timeout=LAUNCH_COUNT_TIMEOUT_SECONDS
        )
        return dict(json.loads(process.stdout.splitlines()[-1]))
    except Exception:  # for example, the subprocess cannot import an `optimizer_class` that a notebook defines
        return {}


def _print_launch_counts() -> None:
    """Read a `LaunchCountRequest` from stdin, and print the launch counts as JSON. Runs in the subprocess."""
    request: LaunchCountRequest = pickle.load(sys.stdin.buffer)
    synthetic_params = SyntheticParams(request.spec_groups)
    step_factories, _ = make_contenders(synthetic_params, request.optimizer_class, request.options, compiled=False)
    launch_counts = {
        name: profiling.count_launches(step_factories[name]().run, synthetic_params.assign_new_grads, request.devices)
        for name in request.contender_names
    }
    print(json.dumps(launch_counts))


def _make_rows(
    measurements: dict[str, Measurements],
    launch_counts: dict[str, int],
    torch_differences: list[str],
    has_sparse_grads: bool,
) -> tuple[Row, ...]:
    fused_result, rows = measurements["fusedopt"], []
    for name, result in measurements.items():
        differences = list(torch_differences) if name.startswith("torch") else []
        if result.state_bytes != fused_result.state_bytes:
            differences.append(f"holds {'more' if result.state_bytes > fused_result.state_bytes else 'less'} state")
        baseline = measurements.get("fusedopt-compiled", fused_result) if name == "torch-compiled" else fused_result
        rows.append(
            Row(
                name=name,
                seconds=result.seconds,
                speedup=result.seconds / baseline.seconds,
                bytes_moved=None if has_sparse_grads else result.bytes_moved,
                launches=launch_counts.get(name),
                state_bytes=result.state_bytes,
                peak_bytes=result.peak_bytes,
                differences=tuple(differences),
            )
        )
    return tuple(rows)


def _format_title(
    optimizer_class: type[Optimizer], options: Group, specs: list[TensorSpec], device: torch.device
) -> str:
    arguments = ", ".join(f"{key}={value!r}" for key, value in options.items())
    dtype_names = " and ".join(dict.fromkeys(str(spec.template.dtype).removeprefix("torch.") for spec in specs))
    total_numel = sum(spec.template.numel() for spec in specs)
    return (
        f"{optimizer_class.__name__}({arguments}) on "
        f"{total_numel:,} {dtype_names} elements in {len(specs):,} tensor{'s' * (len(specs) > 1)}\n"
        f"{profiling.get_device_name(device)}; torch {torch.__version__}"
    )
