"""Helpers that several test modules share. Test modules never import each other."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fusedopt

ROOT = Path(__file__).parents[2]
ON_GPU = torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1"
DEVICE = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if ON_GPU else "cpu")
BACKENDS = ["triton", "torch"] if ON_GPU else ["triton", "cpu", "torch"]

# (3, 5): scalar accesses; (4, 8): whole vectors; (1100,): more than one tile, with a partial vector; (): 0-dim.
SHAPES = [(3, 5), (4, 8), (1100,), ()]

# (rtol, atol) after a few steps on values near 1.
TOLERANCE = {
    torch.float64: (1e-11, 1e-12),
    torch.complex128: (1e-11, 1e-12),
    torch.float32: (2e-5, 2e-6),
    torch.complex64: (2e-5, 2e-6),
}

# Options that enable all state of each optimizer.
FULL_OPTIONS = {
    "SGD": {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1},
    "RMSprop": {"lr": 0.01, "alpha": 0.9, "momentum": 0.8, "centered": True, "weight_decay": 0.1},
    "Adagrad": {"lr": 0.1, "lr_decay": 0.2, "initial_accumulator_value": 0.1, "weight_decay": 0.1},
    "AdamW": {"lr": 0.01, "betas": (0.8, 0.9), "amsgrad": True, "weight_decay": 0.1},
}
parametrize_optimizers = pytest.mark.parametrize("name", FULL_OPTIONS)


def randn(shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def make_params(shapes=SHAPES, dtype=torch.float32):
    return [torch.nn.Parameter(randn(shape, dtype)) for shape in shapes]


def clone_params(params, dtype=None):
    return [torch.nn.Parameter(p.detach().to(dtype or p.dtype, copy=True), p.requires_grad) for p in params]


def set_random_grads(*param_lists, skip=()):
    """Give every list the same new gradients, in each parameter's dtype and layout. Indices in `skip` get None."""
    for index, params in enumerate(zip(*param_lists, strict=True)):
        grad = None if index in skip or not params[0].requires_grad else randn(params[0].shape, params[0].dtype)
        for param in params:
            param.grad = None if grad is None else torch.empty_like(param).copy_(grad)


def assert_close(actual, expected):
    for tensor, reference in zip(actual, expected, strict=True):
        rtol, atol = TOLERANCE[tensor.dtype]
        torch.testing.assert_close(tensor.detach(), reference.detach().to(tensor), rtol=rtol, atol=atol)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def take_snapshot(opt):
    """Return copies of every parameter and state tensor."""
    params = [p for group in opt.param_groups for p in group["params"]]
    state = [{key: value.detach().cpu().clone() for key, value in opt.state.get(p, {}).items()} for p in params]
    return [p.detach().clone() for p in params], state


class OptimizerPair:
    """A fusedopt optimizer and torch's, over equal parameters."""

    def __init__(
        self, name, backend, params=None, *, reference_params=None, groups=list, options=None, **fused_options
    ):
        options = FULL_OPTIONS[name] if options is None else options
        self.params = make_params() if params is None else params
        self.reference_params = clone_params(self.params) if reference_params is None else reference_params
        self.fused_optimizer = getattr(fusedopt, name)(groups(self.params), backend=backend, **options, **fused_options)
        self.reference_optimizer = getattr(torch.optim, name)(
            groups(self.reference_params), **{**options, "foreach": False}
        )

    def get_optimizers_and_params(self):
        return (self.fused_optimizer, self.params), (self.reference_optimizer, self.reference_params)

    def step(self, step_count=1, skip=()):
        for _ in range(step_count):
            set_random_grads(self.params, self.reference_params, skip=skip)
            self.step_with_current_grads()

    def step_with_current_grads(self):
        self.fused_optimizer.step()
        self.reference_optimizer.step()
        self.check_parity()

    def check_parity(self):
        assert_close(self.params, self.reference_params)
        for param, reference in zip(self.params, self.reference_params, strict=True):
            for key, value in self.reference_optimizer.state.get(reference, {}).items():
                if key in self.fused_optimizer.state.get(param, {}):
                    assert_close([self.fused_optimizer.state[param][key]], [value.to_dense()])
                else:  # torch's Adagrad has state for every parameter before its first step, even a frozen one
                    assert self.reference_optimizer.state[reference]["step"] == 0


def run_python(*arguments, env=None, cwd=ROOT, timeout=1200):
    """Run Python in a subprocess, and return its standard output."""
    python_path = os.pathsep.join([str(ROOT), str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])])
    # A simulated GPU driver in this process does not exist in the subprocess.
    env = {**os.environ, "PYTHONPATH": python_path, "TRITON_INTERPRET": "0" if ON_GPU else "1", **(env or {})}
    env.pop("PYTEST_XDIST_WORKER", None)  # it would disable pytest-benchmark in the subprocess
    process = subprocess.run(
        [sys.executable, *map(str, arguments)], env=env, cwd=cwd, capture_output=True, text=True, timeout=timeout
    )
    assert process.returncode == 0, process.stdout[-4000:] + process.stderr[-4000:]
    return process.stdout


def compile_as_operator(step, **options):
    """Compile `step` followed by another call, so that it is an operator in the graph."""
    return torch.compile(lambda *arguments: (step(*arguments), abs(0)), **options)
