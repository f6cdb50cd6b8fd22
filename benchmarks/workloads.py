"""The parameter sets that are timed: the shapes of real models, and synthetic edge cases."""

import math
import random
from dataclasses import dataclass

import torch

from fusedopt.timing.shapes import SHAPE_FACTORIES, Shapes, make_resnet50_shapes
from fusedopt.timing.synthetic_params import SyntheticParams, TensorSpec


def make_ragged_shapes() -> Shapes:
    """Return 500 matrix shapes whose dimensions are odd and log-uniformly distributed in [1, 2047]."""
    rng = random.Random(0)
    return [(int(2 ** rng.uniform(0, 11)) | 1, int(2 ** rng.uniform(0, 11)) | 1) for _ in range(500)]


@dataclass(frozen=True)
class Workload:
    shapes: Shapes
    group_count: int = 1
    active_fraction: float = 1.0
    """The fraction of tensors that have a gradient. The subset is resampled for each step."""
    grad_offset: int = 0
    """The offset of each gradient from an aligned address, in elements. DDP and FSDP2 produce misaligned gradients."""

    @property
    def numel(self) -> int:
        return sum(map(math.prod, self.shapes))


LOG2_NUMELS = {"1K": 10, "8K": 13, "64K": 16, "512K": 19, "4M": 22, "32M": 25, "128M": 27, "1G": 30}
SINGLE_TENSOR_WORKLOADS = {f"one-{label}": Workload([(1 << log2_numel,)]) for label, log2_numel in LOG2_NUMELS.items()}
UNTUNED_WORKLOADS = ("vit-b", "moe", "mobilenet")
WORKLOADS = {
    **{name: Workload(make_shapes()) for name, make_shapes in SHAPE_FACTORIES.items()},
    "experts": Workload([(256, 128), (128, 256)] * 512, active_fraction=0.25),
    "300-small": Workload([(256,), (16, 16), (100,)] * 100),
    "3000-small": Workload([(256,), (16, 16), (100,)] * 1000),
    "10000-tiny": Workload([(16,), (4, 4)] * 5000),
    "ragged": Workload(make_ragged_shapes()),
    "misaligned": Workload(make_resnet50_shapes(), grad_offset=1),
    "200-groups": Workload([(192, 192), (192,)] * 200, group_count=200),
    **SINGLE_TENSOR_WORKLOADS,
}


class WorkloadParams(SyntheticParams):
    """The parameters and gradients of a `Workload`."""

    def __init__(self, workload: Workload, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        specs = [TensorSpec(torch.empty(shape, dtype=dtype, device="meta"), device) for shape in workload.shapes]
        group_size = len(specs) // workload.group_count
        spec_groups = [{"params": specs[start : start + group_size]} for start in range(0, len(specs), group_size)]
        super().__init__(spec_groups, workload.grad_offset)
        self._inactive_count = round(len(specs) * (1 - workload.active_fraction))
        self._rng = random.Random(0)

    def assign_new_grads(self, *, include_inactive: bool = False) -> None:
        super().assign_new_grads()
        for param in self._rng.sample(self.params, 0 if include_inactive else self._inactive_count):
            param.grad = None
