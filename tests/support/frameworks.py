"""Models, data and recipes for the tests that run fusedopt inside a training framework."""

import re

import pytest
import torch

import fusedopt
from tests.support import ROOT

BATCHES = torch.randn(4, 8, 4, generator=torch.Generator().manual_seed(0))
LIGHTNING_NO_OUTPUT_OPTIONS = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def make_mlp():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 1))


def make_tiny_gpt2(dtype=torch.float32):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).to(dtype)


def compute_loss(model, batch):
    """The factor 20 raises the gradient norm above 1, so that `max_grad_norm=1.0` clips."""
    return 20 * model(batch.to(next(model.parameters()).device)).square().mean()


def read_code_blocks(heading, language="py"):
    """Return the code blocks in `language` from the section `heading` of docs/recipes.md."""
    section = (ROOT / "docs" / "recipes.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(rf"```{language}\n(.*?)```", section, flags=re.DOTALL)


def run_recipe(heading, block_index=0, **namespace):
    """Execute a Python block of docs/recipes.md with `namespace` as its globals, and return the resulting globals."""
    namespace |= {"torch": torch, "fusedopt": fusedopt, "__name__": "recipe"}
    exec(compile(read_code_blocks(heading)[block_index], heading, "exec"), namespace)
    return namespace
