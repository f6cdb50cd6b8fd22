"""Train a small transformer twice, with fusedopt and with torch.optim, and compare the losses and step times.

The dataset is the Python language reference from the standard library, with one token per byte.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from tqdm import trange

import fusedopt

OPTIMIZER_OPTIONS = {
    "SGD": {"lr": 0.2, "momentum": 0.9},
    "RMSprop": {"lr": 1e-3, "momentum": 0.5, "weight_decay": 1e-5},
    "Adagrad": {"lr": 0.03},
    "AdamW": {"lr": 2e-3},
}
VOCAB_SIZE, CONTEXT_LENGTH, BATCH_SIZE = 128, 32, 16


class Transformer(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCAB_SIZE, width), nn.Embedding(CONTEXT_LENGTH, width)
        layer_options = {"nhead": 4, "dim_feedforward": 4 * width, "dropout": 0.0, "activation": "gelu"}
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, **layer_options, batch_first=True, norm_first=True) for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCAB_SIZE))

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.tokens(tokens) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT_LENGTH, hidden.device, hidden.dtype)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(hidden)


def load_sequences() -> Tensor:
    """Return every window of `CONTEXT_LENGTH + 1` consecutive tokens in the dataset, one per row."""
    tokens = torch.frombuffer(bytearray("".join(topics.values()), "ascii", "replace"), dtype=torch.uint8).long()
    return tokens.unfold(0, CONTEXT_LENGTH + 1, 1)


def compute_loss(model: nn.Module, batch: Tensor) -> Tensor:
    """Return the cross-entropy of next-token prediction."""
    return nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1).float(), batch[:, 1:].flatten())


@dataclass(frozen=True)
class TrainingResult:
    optimizer: torch.optim.Optimizer
    losses: list[float]
    step_seconds: list[float]


def train_model(
    label: str, make_optimizer: Callable[[Iterable[Tensor]], torch.optim.Optimizer], model: nn.Module, step_count: int
) -> TrainingResult:
    """Train `model` for `step_count` steps. torch's global seed determines the batches."""
    device = next(model.parameters()).device
    sequences = load_sequences()
    optimizer, losses, step_seconds = make_optimizer(model.parameters()), [], []
    for _ in (progress_bar := trange(step_count, desc=label)):
        batch = sequences[torch.randint(len(sequences), (BATCH_SIZE,))].to(device)
        optimizer.zero_grad()
        loss = compute_loss(model, batch)
        loss.backward()
        losses.append(loss.item())  # item() synchronizes, so the step time excludes the backward pass
        start_time = time.perf_counter()
        optimizer.step()
        torch.get_device_module(device).synchronize()
        step_seconds.append(time.perf_counter() - start_time)
        progress_bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return TrainingResult(optimizer, losses, step_seconds)


def print_row(title: str, values: Iterable[str]) -> None:
    print(f"{title:<18}" + "".join(f"{value:>13}" for value in values))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizer", choices=OPTIMIZER_OPTIONS, default="RMSprop")
    parser.add_argument("--steps", type=int, help="default: 300, or 12 with --interpret")
    parser.add_argument("--interpret", action="store_true", help="run the Triton kernels in the CPU interpreter")
    args = parser.parse_args()
    if args.steps is not None and args.steps < 1:
        parser.error(f"--steps must be at least 1, got {args.steps}")
    if args.interpret:
        os.environ["TRITON_INTERPRET"] = "1"  # takes effect, because fusedopt imports Triton lazily
        width, depth, step_count, backend = 16, 1, args.steps or 12, "triton"
    else:
        width, depth, step_count, backend = 64, 4, args.steps or 300, "auto"
    device = "cuda" if torch.cuda.is_available() and not args.interpret else "cpu"

    options = OPTIMIZER_OPTIONS[args.optimizer]
    optimizer_factories = {
        "fusedopt": lambda params: getattr(fusedopt, args.optimizer)(params, **options, backend=backend),
        "torch.optim": lambda params: getattr(torch.optim, args.optimizer)(params, **options),
    }
    results = []
    for label, make_optimizer in optimizer_factories.items():
        torch.manual_seed(0)
        results.append(train_model(label, make_optimizer, Transformer(width, depth).to(device), step_count))

    print()
    print_row(f"{args.optimizer} on {device}", optimizer_factories)
    for step_index in sorted({round(decile * (step_count - 1) / 10) for decile in range(11)}):
        print_row(f"loss at step {step_index + 1}", (f"{result.losses[step_index]:.4f}" for result in results))
    print_row("median step()", (f"{statistics.median(result.step_seconds) * 1e3:.3f} ms" for result in results))
    if args.interpret:
        print("The interpreter runs kernels in numpy, so its time says nothing about a GPU.")
    fused_result, _ = results
    print(f"\n{fused_result.optimizer.explain()}")


if __name__ == "__main__":
    main()
