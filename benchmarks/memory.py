"""Measure the peak memory per parameter of a training step in each configuration: `python -m benchmarks.memory`."""

import argparse
from types import ModuleType
from typing import Any, NamedTuple

import torch
from tabulate import tabulate

import fusedopt
from examples.train import Transformer, compute_loss, load_sequences
from fusedopt.timing.profiling import measure_extra_memory

from .measure import DEVICE


class MemoryConfig(NamedTuple):
    library: ModuleType
    dtype: torch.dtype
    options: dict[str, Any]
    steps_in_backward: bool = False


BASELINE_NAME = "torch.optim, fp32"
INT8_OPTIONS = {"state_dtype": torch.int8}
CONFIGS = {
    BASELINE_NAME: MemoryConfig(torch.optim, torch.float32, {"fused": True}),
    "fp32": MemoryConfig(fusedopt, torch.float32, {}),
    "fp32, in backward": MemoryConfig(fusedopt, torch.float32, {}, steps_in_backward=True),
    "fp32, int8 state": MemoryConfig(fusedopt, torch.float32, INT8_OPTIONS),
    "bf16, master bits": MemoryConfig(fusedopt, torch.bfloat16, {"rounding": "master"}),
    "bf16": MemoryConfig(fusedopt, torch.bfloat16, {}),
    "bf16, int8 state": MemoryConfig(fusedopt, torch.bfloat16, INT8_OPTIONS),
    "bf16, int8 state, in backward": MemoryConfig(fusedopt, torch.bfloat16, INT8_OPTIONS, steps_in_backward=True),
}


def measure_bytes_per_parameter(config_name: str, width: int, depth: int, **backward_options: int) -> float:
    """Return the allocator's peak while allocating the weights and running two steps, divided by the element count.

    `backward_options` are passed to `step_in_backward`.
    """
    config = CONFIGS[config_name]
    batch = load_sequences()[:1].to(DEVICE)
    with torch.device("meta"):
        model = Transformer(width, depth).to(config.dtype)

    def allocate_and_train() -> None:
        for param in model.to_empty(device=DEVICE).parameters():
            torch.nn.init.normal_(param, std=0.02)
        optimizer = config.library.AdamW(model.parameters(), **config.options)
        for _ in range(2):
            loss = compute_loss(model, batch)
            if config.steps_in_backward:
                with optimizer.step_in_backward(model, **backward_options):
                    loss.backward()
            else:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()

    return measure_extra_memory(allocate_and_train, DEVICE) / sum(map(torch.numel, model.parameters()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--depth", type=int, default=8)
    args = parser.parse_args()
    peak_bytes = {name: measure_bytes_per_parameter(name, args.width, args.depth) for name in CONFIGS}
    rows = [[name, f"{peak:.2f}", f"{peak / peak_bytes[BASELINE_NAME]:.0%}"] for name, peak in peak_bytes.items()]
    print(tabulate(rows, headers=["AdamW", "bytes", "of torch's"], tablefmt="github", disable_numparse=True))


if __name__ == "__main__":
    main()
