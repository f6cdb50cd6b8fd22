"""Train a small click model with sparse embedding tables, using fusedopt's Adagrad variants and torch's Adagrad.

The dataset is synthetic. The IDs of each feature follow a Zipf distribution, as in real logs, and each ID adds a
random term to the click logit.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from tqdm import trange

import fusedopt

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
FEATURE_COUNT, EMBEDDING_DIM = 12, 32
VALIDATION_BATCH_SIZE = 1 << 15
OPTIMIZER_CLASSES = {
    "torch.optim": torch.optim.Adagrad,
    "Adagrad": fusedopt.Adagrad,
    "RowWiseAdagrad": fusedopt.RowWiseAdagrad,
}


class ClickDataset:
    def __init__(self, row_count: int) -> None:
        self.row_count, self.logit_terms = row_count, torch.randn(FEATURE_COUNT, row_count)

    def sample_batch(self, batch_size: int) -> tuple[Tensor, Tensor]:
        """Return `(ids, labels)`. The frequency of an ID is proportional to 1 / rank."""
        ids = (self.row_count ** torch.rand(FEATURE_COUNT, batch_size)).long() - 1
        labels = self.logit_terms.gather(1, ids).sum(0).sigmoid().bernoulli()
        return ids.to(DEVICE), labels.to(DEVICE)


class Recommender(nn.Module):
    def __init__(self, row_count: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(row_count, EMBEDDING_DIM, sparse=True) for _ in range(FEATURE_COUNT))
        self.head = nn.Sequential(nn.Linear(FEATURE_COUNT * EMBEDDING_DIM, 64), nn.ReLU(), nn.Linear(64, 1))
        for table in self.tables:
            nn.init.normal_(table.weight, std=0.01)

    def forward(self, ids: Tensor) -> Tensor:
        embeddings = [table(feature_ids) for table, feature_ids in zip(self.tables, ids, strict=True)]
        return self.head(torch.cat(embeddings, dim=1))[:, 0]


@dataclass(frozen=True)
class TrainingResult:
    validation_loss: float
    median_step_seconds: float
    state_bytes: int


def train_model(
    label: str, optimizer_class: Callable[..., torch.optim.Optimizer], args: argparse.Namespace
) -> TrainingResult:
    torch.manual_seed(0)
    dataset, model, step_seconds = ClickDataset(args.rows), Recommender(args.rows).to(DEVICE), []
    optimizer = optimizer_class(model.parameters(), lr=0.03)  # one optimizer updates the tables and the dense layers

    def compute_loss(batch_size: int) -> Tensor:
        ids, labels = dataset.sample_batch(batch_size)
        return nn.functional.binary_cross_entropy_with_logits(model(ids), labels)

    for _ in trange(args.steps, desc=label):
        optimizer.zero_grad()
        compute_loss(args.batch).backward()
        torch.get_device_module(DEVICE).synchronize()
        start_time = time.perf_counter()
        optimizer.step()
        torch.get_device_module(DEVICE).synchronize()
        step_seconds.append(time.perf_counter() - start_time)
    state_bytes = sum(tensor.nbytes for param_state in optimizer.state.values() for tensor in param_state.values())
    return TrainingResult(compute_loss(VALIDATION_BATCH_SIZE).item(), statistics.median(step_seconds), state_bytes)


def print_row(title: str, values: Iterable[str]) -> None:
    print(f"{title:<18}" + "".join(f"{value:>16}" for value in values))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--steps", type=int, default=200, help="the number of steps per optimizer")
    parser.add_argument("--batch", type=int, default=2048, help="the batch size")
    parser.add_argument("--rows", type=int, default=100_000, help="the number of rows per embedding table")
    args = parser.parse_args()
    for name in ("steps", "batch", "rows"):
        if (value := getattr(args, name)) < 1:
            parser.error(f"--{name} must be at least 1, got {value}")
    results = [train_model(label, optimizer_class, args) for label, optimizer_class in OPTIMIZER_CLASSES.items()]

    print()
    print_row(f"Adagrad on {DEVICE.type}", OPTIMIZER_CLASSES)
    print_row("held-out loss", (f"{result.validation_loss:.4f}" for result in results))
    print_row("median step()", (f"{result.median_step_seconds * 1e3:.2f} ms" for result in results))
    print_row("optimizer state", (f"{result.state_bytes / 2**20:.1f} MiB" for result in results))
    print("Guessing has a loss of 0.693.")


if __name__ == "__main__":
    main()
