"""Averaging over the ranks of a process group, so that all take the same trust-region step."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..tensors import torch_internals
from .flat_vector import FlatVectorLayout, ProductConverter


class Replicas:
    """The collectives of a step. Without a process group, every method returns its argument unchanged."""

    def __init__(self, process_group: dist.ProcessGroup | None, device: torch.device) -> None:
        self._process_group, self._device = process_group, device
        self._deferred_error: Exception | None = None

    @contextlib.contextmanager
    def propagate_rank_errors(self) -> Iterator[None]:
        """If the body raises on one rank, raise on all, so that their later collectives still match."""
        try:
            yield
            if self._deferred_error:
                raise self._deferred_error
        except Exception:
            self.all_reduce_any([True])
            raise
        if self.all_reduce_any([False])[0]:
            raise RuntimeError("the trust-region step raised on another rank, so no rank has taken it")

    def average_in_place(self, tensor: Tensor) -> Tensor:
        if self._process_group is not None:
            dist.all_reduce(tensor.div_(dist.get_world_size(self._process_group)), group=self._process_group)
        return tensor

    def all_reduce_any(self, flags: list[bool]) -> list[bool]:
        if self._process_group is None:
            return flags
        fractions = self.average_in_place(torch.tensor(flags, dtype=torch.float32, device=self._device))
        return [fraction > 0 for fraction in fractions.tolist()]

    def average_values(self, values: Sequence[float]) -> Sequence[float]:
        if self._process_group is None:
            return values
        return self.average_in_place(torch.tensor(values, dtype=torch.float64, device=self._device)).tolist()

    def wrap_product(
        self, hvp: Callable[[list[Tensor]], Any], vector_layout: FlatVectorLayout
    ) -> Callable[[list[Tensor]], Any]:
        """Wrap `hvp` so that its result is averaged over the ranks, in one collective."""
        if self._process_group is None:
            return hvp
        flat, converter = vector_layout.make_zeros(), ProductConverter(vector_layout, "hvp")
        views, read_tensors = vector_layout.get_views(flat), vector_layout.make_reader(flat)

        def compute_mean_product(vectors: list[Tensor]) -> list[Tensor]:
            try:
                local_product = hvp(vectors)
                with torch.no_grad():
                    torch_internals.foreach_copy(views, converter.convert_product(local_product)[0])
            except Exception as error:  # NaN ends the solve on all ranks, without a synchronization
                self._deferred_error = self._deferred_error or error
                flat.fill_(torch.nan)
            self.average_in_place(flat)
            return read_tensors()

        return compute_mean_product
