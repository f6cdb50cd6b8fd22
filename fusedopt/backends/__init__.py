"""The three backends that execute a program (Triton, the CPU kernel and eager PyTorch), and the choice among them."""

from __future__ import annotations

import functools
import importlib.util
from typing import NamedTuple

import torch

from fusedopt_kernels.ir import Program

from ..tensors import torch_internals
from .eager import EagerLauncher
from .launcher import Launcher
from .table import TensorTable

BACKEND_NAMES = ("auto", "triton", "cpu", "torch")
_REQUIRED_PACKAGES = {"triton": "Triton", "cpu": "llvmlite"}


class BackendChoice(NamedTuple):
    backend: str
    fallback_reason: str
    """Why the backend is "torch". Empty if it is a kernel."""


def check_backend_name(backend: object) -> None:
    if backend not in BACKEND_NAMES:
        raise ValueError(f"backend must be one of {BACKEND_NAMES}, got {backend!r}")


def get_effective_backend(backend: str) -> str:
    """Return `backend`, or "torch" under `make_fx`, which cannot record a kernel's writes."""
    return "torch" if torch_internals.is_fx_tracing() else backend


def get_default_backend(device: torch.device) -> str:
    return "triton" if device.type == "cuda" else "cpu"


def select_backend(backend: str, device: torch.device, fallback_reason: str, tensor_name: str) -> BackendChoice:
    """Resolve the option `backend` for one tensor. Raise if it forces a kernel that cannot process the tensor.

    `fallback_reason` says why no kernel can process the tensor, and is empty if one can.
    """
    candidate = get_default_backend(device) if backend == "auto" else backend
    if candidate == "torch":
        return BackendChoice(candidate, fallback_reason or "backend='torch'")
    fallback_reason = fallback_reason or _get_unavailability_reason(candidate, device)
    if fallback_reason and backend != "auto":
        raise RuntimeError(f"backend={backend!r} cannot process {tensor_name}: {fallback_reason}. Use backend='auto'.")
    return BackendChoice("torch" if fallback_reason else candidate, fallback_reason)


def supports_device(backend: str, device: torch.device) -> bool:
    return backend not in _REQUIRED_PACKAGES or not _get_unavailability_reason(backend, device)


@functools.cache
def _get_unavailability_reason(backend: str, device: torch.device) -> str:
    if importlib.util.find_spec(_REQUIRED_PACKAGES[backend].lower()) is None:
        return f"{_REQUIRED_PACKAGES[backend]} is not installed"
    if backend == "cpu":
        return "" if device.type == "cpu" else f"on {device.type}"
    from .triton import get_unavailability_reason

    return get_unavailability_reason(device)


def create_launcher(backend: str, table: TensorTable, tiling_program: Program) -> Launcher:
    """Return a launcher for `table`. Kernel backends are imported on first use: they are optional and slow to load."""
    if backend == "triton" and table.column_count:
        from .triton_rowwise import RowwiseLauncher

        return RowwiseLauncher(table, tiling_program)
    if backend == "triton":
        from .triton import TritonLauncher

        return TritonLauncher(table, tiling_program)
    if backend == "cpu":
        from .cpu import CPULauncher

        return CPULauncher(table, tiling_program)
    return EagerLauncher(table, tiling_program)
