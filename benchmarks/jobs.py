"""The optimizer configurations that are timed."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from fusedopt_kernels.ir import BLOCK_SIZE


@dataclass(frozen=True)
class Job:
    optimizer_name: str
    options: dict[str, Any]
    state_count: int
    """The number of state tensors per parameter."""
    dtype: torch.dtype = torch.float32
    """The dtype of parameters and gradients, and of state unless `has_int8_state` is set."""
    rounding: str = "nearest"
    max_grad_norm: float | None = None
    has_int8_state: bool = False

    @property
    def bytes_per_element(self) -> float:
        """The memory traffic of one pass that reads the gradient, and reads and writes the weight and the state."""
        itemsize = self.dtype.itemsize
        grad_bytes = itemsize * (2 if self.max_grad_norm else 1)  # clipping reads the gradient twice
        weight_bytes = itemsize * (2 if self.rounding == "master" else 1)
        state_bytes = self.state_count * (1 + 1 / BLOCK_SIZE if self.has_int8_state else itemsize)
        return grad_bytes + 2 * (weight_bytes + state_bytes)


JOBS = {
    "sgd-plain": Job("SGD", {"lr": 0.01}, state_count=0),
    "sgd": Job("SGD", {"lr": 0.01, "momentum": 0.9, "weight_decay": 1e-4}, state_count=1),
    "adagrad": Job("Adagrad", {"lr": 0.01, "weight_decay": 1e-4, "initial_accumulator_value": 0.1}, state_count=1),
    "rmsprop": Job("RMSprop", {"lr": 0.01, "eps": 1e-3}, state_count=1),
    "rmsprop-full": Job(
        "RMSprop", {"lr": 0.01, "eps": 1e-3, "centered": True, "momentum": 0.9, "weight_decay": 1e-4}, state_count=3
    ),
    "adamw": Job("AdamW", {"lr": 0.01, "eps": 1e-3}, state_count=2),
    "rmsprop-tf": Job("RMSpropTF", {"lr": 0.01, "momentum": 0.9}, state_count=2),
}
JOBS |= {f"{name}-clip": replace(JOBS[name], max_grad_norm=1.0) for name in ("sgd", "adagrad", "adamw", "rmsprop-full")}
JOBS |= {
    f"{name}-bf16-{rounding}": replace(JOBS[name], dtype=torch.bfloat16, rounding=rounding)
    for name in ("sgd", "adagrad", "adamw", "rmsprop-full")
    for rounding in ("stochastic", "nearest", "master")
}
JOBS["sgd-fp16-stochastic"] = replace(JOBS["sgd"], dtype=torch.float16, rounding="stochastic")
# `exp_avg_sq` underflows in fp16, and a large `eps` keeps that from failing the comparison of the contenders.
JOBS["adamw-fp16-stochastic"] = Job("AdamW", {"lr": 0.01, "eps": 0.1}, 2, torch.float16, "stochastic")
JOBS["adamw-int8"] = replace(JOBS["adamw"], rounding="stochastic", has_int8_state=True)
JOBS |= {
    f"{name}-bf16-int8": replace(JOBS[f"{name}-bf16-stochastic"], has_int8_state=True) for name in ("sgd", "adamw")
}
