"""Fine-tune distilgpt2 with fusedopt's AdamW and torch's in several precisions, and compare loss, time and memory.

The dataset is the Python language reference from the standard library. The first run downloads the model.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pydoc_data.topics import topics
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusedopt

MODEL_NAME = "distilbert/distilgpt2"
MAX_CONTEXT_LENGTH = 1024
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
MAX_GRAD_NORM = 1.0
VALIDATION_SEQUENCE_COUNT = 8


class TrainingConfig(NamedTuple):
    library: ModuleType
    dtype: torch.dtype
    options: dict[str, Any]


CLIP_OPTIONS = {"max_grad_norm": MAX_GRAD_NORM}
CONFIGS = {
    "torch fp32": TrainingConfig(torch.optim, torch.float32, {"fused": True}),
    "torch bf16": TrainingConfig(torch.optim, torch.bfloat16, {"fused": True}),
    "fusedopt bf16": TrainingConfig(fusedopt, torch.bfloat16, CLIP_OPTIONS),
    "+ int8 state": TrainingConfig(fusedopt, torch.bfloat16, CLIP_OPTIONS | {"state_dtype": torch.int8}),
}


@dataclass(frozen=True)
class TrainingResult:
    initial_loss: float
    final_loss: float
    median_step_seconds: float
    state_bytes: int
    peak_bytes: int


def load_sequences(context_length: int) -> Tensor:
    """Return non-overlapping sequences of `context_length + 1` tokens. torch's global seed determines their order."""
    text = " ".join(" ".join(topics.values()).split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL_NAME)(text, verbose=False).input_ids)
    sequences = tokens.unfold(0, context_length + 1, context_length + 1)
    return sequences[torch.randperm(len(sequences))].to(DEVICE)


def compute_loss(model: nn.Module, batch: Tensor) -> Tensor:
    """Return the cross-entropy of next-token prediction."""
    # bf16 matrix multiplication is very slow on many CPUs, so a CPU computes in fp32. Weights and gradients stay bf16.
    fp32_params = {name: param.float() for name, param in model.named_parameters()} if DEVICE.type == "cpu" else {}
    logits = torch.func.functional_call(model, fp32_params, batch[:, :-1]).logits
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), batch[:, 1:].flatten())


@torch.no_grad()
def evaluate_model(model: nn.Module, sequences: Tensor) -> float:
    return compute_loss(model.eval(), sequences).item()


def get_peak_bytes() -> int:
    """Return the peak GPU allocation, or on a CPU the peak resident set size of the process."""
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def finetune_model(config_name: str, args: argparse.Namespace) -> TrainingResult:
    config = CONFIGS[config_name]
    torch.manual_seed(0)
    validation_set, training_set = load_sequences(args.context).tensor_split([VALIDATION_SEQUENCE_COUNT])
    model = AutoModelForCausalLM.from_pretrained(MODEL_NAME, dtype=config.dtype).to(DEVICE)
    optimizer = config.library.AdamW(model.parameters(), lr=args.lr, **config.options)

    initial_loss, step_seconds = evaluate_model(model, validation_set), []
    model.train()
    for _ in (progress_bar := trange(args.steps, desc=config_name)):
        optimizer.zero_grad()
        loss = compute_loss(model, training_set[torch.randint(len(training_set), (args.batch,))])
        loss.backward()
        # item() synchronizes, so the step time excludes the backward pass.
        progress_bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
        start_time = time.perf_counter()
        if config.library is torch.optim:
            nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        torch.get_device_module(DEVICE).synchronize()
        step_seconds.append(time.perf_counter() - start_time)

    state_bytes = sum(tensor.nbytes for param_state in optimizer.state.values() for tensor in param_state.values())
    peak_bytes = get_peak_bytes()
    final_loss = evaluate_model(model, validation_set)
    return TrainingResult(initial_loss, final_loss, statistics.median(step_seconds), state_bytes, peak_bytes)


def print_row(title: str, values: Iterable[str]) -> None:
    print(f"{title:<22}" + "".join(f"{value:>15}" for value in values))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--steps", type=int, default=20, help="the number of steps per optimizer")
    parser.add_argument("--batch", type=int, default=1, help="the batch size")
    parser.add_argument("--context", type=int, default=32, help=f"the sequence length, at most {MAX_CONTEXT_LENGTH}")
    parser.add_argument("--lr", type=float, default=5e-5, help="the learning rate")
    args = parser.parse_args()
    for name in ("steps", "batch", "context"):
        if (value := getattr(args, name)) < 1:
            parser.error(f"--{name} must be at least 1, got {value}")
    if args.context > MAX_CONTEXT_LENGTH:
        parser.error(f"--context must be at most {MAX_CONTEXT_LENGTH}, got {args.context}")

    results = []
    for config_name in CONFIGS:  # a separate process per configuration isolates its peak memory
        with ProcessPoolExecutor(max_workers=1, mp_context=multiprocessing.get_context("spawn")) as executor:
            results.append(executor.submit(finetune_model, config_name, args).result())

    print()
    print_row(f"AdamW on {DEVICE.type}", CONFIGS)
    print_row("held-out loss before", (f"{result.initial_loss:.4f}" for result in results))
    print_row("held-out loss after", (f"{result.final_loss:.4f}" for result in results))
    print_row("median step()", (f"{result.median_step_seconds * 1e3:.1f} ms" for result in results))
    print_row("optimizer state", (f"{result.state_bytes / 2**20:.0f} MiB" for result in results))
    print_row("peak memory", (f"{result.peak_bytes / 2**20:.0f} MiB" for result in results))
    print("torch's AdamW has fused=True. All step times include clipping.")


if __name__ == "__main__":
    main()
