"""Train the example transformer in each precision with 3 seeds: `python -m benchmarks.precision OUTPUT_DIRECTORY`."""

import argparse
import itertools
import json
import multiprocessing
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from tabulate import tabulate
from torch.optim.lr_scheduler import LinearLR

import fusedopt
from examples.train import OPTIMIZER_OPTIONS, Transformer, train_model

from .measure import DEVICE

type LossCurves = dict[str, dict[str, list[list[float]]]]
"""The loss by optimizer name, configuration name, seed and step."""


class PrecisionConfig(NamedTuple):
    library: ModuleType
    dtype: torch.dtype
    options: dict[str, Any]


CONFIGS = {
    "torch.optim fp32": PrecisionConfig(torch.optim, torch.float32, {}),
    "torch.optim bf16": PrecisionConfig(torch.optim, torch.bfloat16, {}),
    "bf16 stochastic": PrecisionConfig(fusedopt, torch.bfloat16, {}),
    "bf16 master": PrecisionConfig(fusedopt, torch.bfloat16, {"rounding": "master"}),
    "bf16, int8 state": PrecisionConfig(fusedopt, torch.bfloat16, {"state_dtype": torch.int8}),
}
"""The first is the baseline."""
LINE_STYLES = ("k-", "C3-", "C0--", "C2:", "C1-.")
SEED_COUNT = 3
AVERAGING_WINDOW = 100
"""The number of consecutive steps over which a reported loss is averaged."""
FIRST_PLOTTED_STEP = 200
MAX_WORKER_COUNT = 8


class Float32Compute(torch.nn.Module):
    """Runs `model` in fp32, so that configurations differ only in the storage of weights, gradients and state."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        weights = {name: param.float() for name, param in self.model.named_parameters()}
        return torch.func.functional_call(self.model, weights, tokens)


def compute_loss_curve(
    optimizer_name: str, config_name: str, seed: int, step_count: int, width: int = 64, depth: int = 2
) -> list[float]:
    """Train with the example's options and `lr` decaying linearly to 0. `seed` determines the weights and batches."""
    config = CONFIGS[config_name]

    def make_optimizer(params):
        seed_option = {"seed": seed} if config.library is fusedopt else {}
        optimizer_class = getattr(config.library, optimizer_name)
        optimizer = optimizer_class(params, **OPTIMIZER_OPTIONS[optimizer_name], **config.options, **seed_option)
        scheduler = LinearLR(optimizer, start_factor=1.0, end_factor=0.0, total_iters=step_count)
        optimizer._opt_called = True  # suppresses the call-order warning, since the hook steps `scheduler`
        optimizer.register_step_post_hook(lambda *_: scheduler.step())
        return optimizer

    torch.manual_seed(seed)
    model = Float32Compute(Transformer(width, depth)).to(DEVICE, config.dtype)
    return train_model(f"{optimizer_name}, {config_name}, seed {seed}", make_optimizer, model, step_count).losses


def plot_loss_curves(curves: LossCurves, output_path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((13, 3.4), layout="constrained")
    for axes, (optimizer_name, curves_by_config) in zip(figure.subplots(1, len(curves)), curves.items(), strict=True):
        for (config_name, seed_curves), style in zip(curves_by_config.items(), LINE_STYLES, strict=True):
            moving_average = torch.tensor(seed_curves).mean(0).unfold(0, AVERAGING_WINDOW, 1).mean(1)
            losses = moving_average[FIRST_PLOTTED_STEP - AVERAGING_WINDOW :]
            axes.plot(range(FIRST_PLOTTED_STEP, FIRST_PLOTTED_STEP + len(losses)), losses, style, label=config_name)
        y_label = f"loss, mean of {SEED_COUNT} seeds and {AVERAGING_WINDOW} steps"
        axes.set(title=optimizer_name, xlabel="step", ylabel=y_label)
    axes.legend()
    figure.savefig(output_path, dpi=90)


def format_final_losses(curves: LossCurves) -> str:
    """Return a table of the baseline's final loss, and each other configuration's relative difference from it."""
    rows = []
    for optimizer_name, curves_by_config in curves.items():
        baseline_losses, *other_losses = (
            torch.tensor(seed_curves)[:, -AVERAGING_WINDOW:].mean(1) for seed_curves in curves_by_config.values()
        )
        row = [optimizer_name, f"{baseline_losses.mean():.3f}"]
        for losses in other_losses:
            differences = losses / baseline_losses - 1
            row.append(f"{differences.mean():+.2%} ({differences.min():+.2%} to {differences.max():+.2%})")
        rows.append(row)
    return tabulate(rows, headers=["", *CONFIGS], tablefmt="github", disable_numparse=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--steps", type=int, default=1500)
    args = parser.parse_args()
    if args.steps < AVERAGING_WINDOW:
        parser.error(f"--steps must be at least the averaging window of {AVERAGING_WINDOW}, got {args.steps}")
    args.output_directory.mkdir(parents=True, exist_ok=True)
    curves = {optimizer_name: {config_name: [] for config_name in CONFIGS} for optimizer_name in OPTIMIZER_OPTIONS}
    tasks = list(itertools.product(OPTIMIZER_OPTIONS, CONFIGS, range(SEED_COUNT), [args.steps]))
    worker_count = min(MAX_WORKER_COUNT, torch.get_num_threads())
    with multiprocessing.get_context("spawn").Pool(worker_count, torch.set_num_threads, initargs=[1]) as pool:
        results = pool.starmap(compute_loss_curve, tasks, chunksize=1)
    for (optimizer_name, config_name, *_), curve in zip(tasks, results, strict=True):
        curves[optimizer_name][config_name].append(curve)
    (args.output_directory / "precision.json").write_text(json.dumps(curves))
    plot_loss_curves(curves, args.output_directory / "precision.png")
    print(format_final_losses(curves))


if __name__ == "__main__":
    main()
