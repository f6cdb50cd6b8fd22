"""Detection of a run in which every step is skipped."""

from __future__ import annotations

from torch import Tensor

from ..tensors import layout, transfer

MAX_CONSECUTIVE_SKIPS = 100
SKIP_CHECK_INTERVAL = 10
"""The number of steps between two reads of the skip counter."""


class SkipMonitor:
    """Reads the device's skip counter from a completed asynchronous copy, and so never synchronizes."""

    def __init__(self) -> None:
        self._step_count = 0
        self._download: transfer.Download | None = None

    def check_consecutive_skips(self, device_counter: Tensor) -> None:
        """Call once per step. Raise, and reset `device_counter`, if it has reached `MAX_CONSECUTIVE_SKIPS`."""
        self._step_count += 1
        if self._step_count % SKIP_CHECK_INTERVAL or not layout.is_base_strided_tensor(device_counter):
            return
        self._download = self._download or transfer.Download(device_counter)
        if not self._download.is_complete():
            return
        skip_count, self._download = self._download.wait_for_values(), None
        if skip_count >= MAX_CONSECUTIVE_SKIPS:
            device_counter.zero_()
            raise RuntimeError(
                f"the gradient norm was not finite in {skip_count} consecutive steps, so all were skipped and the "
                "model is not learning. Find the NaN or infinite gradient with torch.autograd.detect_anomaly."
            )
