"""Asynchronous copies of small arrays between the host and a device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from .torch_internals import is_dataless


def upload_bytes(data: bytes, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Return a new tensor on `device` with the bytes of `data`. The copy is ordered on the current stream."""
    host_tensor = torch.frombuffer(bytearray(data), dtype=dtype)
    if device.type != "cuda":
        return host_tensor.to(device, copy=True)
    # The pinned tensor needs no reference: torch reuses its memory only after the copy has completed or, if a CUDA
    # graph has captured the copy, after that graph is freed.
    return host_tensor.pin_memory().to(device, non_blocking=True)


class Download:
    """An asynchronous copy of a tensor to the host, ordered on the current stream."""

    def __init__(self, tensor: Tensor) -> None:
        # A non-blocking copy from a GPU allocates pinned memory.
        self._host_tensor = tensor.to("cpu", non_blocking=True) if tensor.is_cuda else tensor.clone()
        self._event = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def is_complete(self) -> bool:
        return self._event is None or bool(self._event.query())

    def wait_for_values(self) -> Any:
        """Wait for the copy, but not for work that was queued after it, and return the copy's `tolist()`."""
        if not self.is_complete():
            cast(Any, self._event).synchronize()
        return self._host_tensor.tolist()


def copy_scalars_to_host(scalars: Sequence[Tensor]) -> list[Tensor]:
    """Copy 0-dim tensors to the CPU, with one synchronization per device. CPU tensors are returned as they are."""
    results = list(scalars)
    for device in {scalar.device for scalar in scalars if not (scalar.is_cpu or is_dataless(scalar))}:
        indices = [i for i, scalar in enumerate(scalars) if scalar.device == device]
        for i, value in zip(indices, torch.stack([scalars[i].reshape(()) for i in indices]).cpu(), strict=True):
            results[i] = value.clone()
    return results


def is_capturing() -> bool:
    """Return whether a CUDA graph is capturing the current stream."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
