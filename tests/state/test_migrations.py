"""Checkpoints of earlier versions load completely and resume training.

`python -m tests.state.test_migrations` writes the missing fixtures for `CASES`. It never overwrites an existing one.
"""

import copy
import math

import pytest
import torch

import fusedopt
from tests.support import DEVICE, FULL_OPTIONS, ROOT, assert_equal
from tests.support.int8 import dequantize_entry

CHECKPOINT_DIRECTORY = ROOT / "tests" / "data" / "checkpoints"

# The class name, parameter dtype and options of each fixture, by file stem.
CASES = {
    **{name.lower(): (name, torch.float32, options) for name, options in FULL_OPTIONS.items()},
    "rmsprop-tf": ("RMSpropTF", torch.float32, {"momentum": 0.9}),
    "sgd-stochastic": ("SGD", torch.bfloat16, FULL_OPTIONS["SGD"]),
    "rmsprop-master": ("RMSprop", torch.bfloat16, {"rounding": "master", "state_dtype": torch.float32}),
    "adamw-stochastic": ("AdamW", torch.bfloat16, {"lr": 0.1, "max_grad_norm": 1.0}),
    "adamw-int8": ("AdamW", torch.bfloat16, {"lr": 0.1, "state_dtype": torch.int8}),
    "sgd-int8-master": ("SGD", torch.bfloat16, FULL_OPTIONS["SGD"] | {"state_dtype": torch.int8, "rounding": "master"}),
    "row-wise-adagrad": ("RowWiseAdagrad", torch.float32, FULL_OPTIONS["Adagrad"]),
    "conjugate-gradient": ("ConjugateGradient", torch.float32, {"max_distance": 0.5, "iterations": 3}),
}

# `load_state_dict` does not restore these options, so they must be passed to the constructor.
CONSTRUCTOR_OPTION_KEYS = ("rounding", "state_dtype", "max_grad_norm")


def run_training_step(optimizer, params):
    initial_params = [param.detach().clone() for param in params]

    def closure():
        distance = sum((param - initial).square().sum() for param, initial in zip(params, initial_params, strict=True))
        return sum((param - 1).square().sum() for param in params), 1.1 * distance + distance**2

    if isinstance(optimizer, fusedopt.ConjugateGradient):
        optimizer.step(closure)
    else:
        optimizer.zero_grad()
        closure()[0].backward()
        optimizer.step()


@pytest.mark.parametrize("case", CASES)
def test_stored_state_dict_loads_completely_and_resumes(case, backend):
    name, _, options = CASES[case]
    fixture = torch.load(CHECKPOINT_DIRECTORY / f"{case}.pt", weights_only=True)
    checkpoint = fixture["optimizer"]
    params = [param.to(DEVICE, copy=True).requires_grad_() for param in fixture["before"]]
    constructor_options = {key: options[key] for key in CONSTRUCTOR_OPTION_KEYS if key in options}
    optimizer = getattr(fusedopt, name)(params, backend=backend, **constructor_options)
    optimizer.load_state_dict(checkpoint)
    state_dict = optimizer.state_dict()
    assert state_dict["param_groups"][0].items() >= checkpoint["param_groups"][0].items()
    for param_id, expected_state in checkpoint["state"].items():
        assert_equal({key: state_dict["state"][param_id][key].cpu() for key in expected_state}, expected_state)
    run_training_step(optimizer, params)
    torch.testing.assert_close([param.detach().cpu() for param in params], fixture["after"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("source", ["state_dict", "pickle"])
def test_int8_amsgrad_of_format_2_is_widened_exactly_and_resumes(source):
    fixture = torch.load(CHECKPOINT_DIRECTORY / "adamw-int8-amsgrad.pt", weights_only=False)
    optimizer, checkpoint = fixture["optimizer"], fixture["state_dict"]
    params = optimizer.param_groups[0]["params"]
    if source == "state_dict":
        (optimizer := fusedopt.AdamW(params, state_dtype="int8")).load_state_dict(checkpoint)
    for param, saved_state in zip(params, checkpoint["state"].values(), strict=True):
        for key in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"):
            assert_equal(optimizer.get_state(param, key).double(), dequantize_entry(saved_state, key))
    run_training_step(optimizer, params)
    torch.testing.assert_close([param.detach() for param in params], fixture["after"])
    assert optimizer.state[params[0]]["exp_avg_sq"].dtype is torch.bfloat16


def test_pickled_optimizers_of_format_1_load_and_resume():
    optimizers = torch.load(CHECKPOINT_DIRECTORY / "whole-optimizers.pt", weights_only=False)
    assert [type(optimizer) for optimizer in optimizers.values()] == [getattr(fusedopt, name) for name in optimizers]
    sgd, adagrad = optimizers["SGD"], optimizers["Adagrad"]
    assert (sgd.max_grad_norm, sgd.seed, adagrad.error_if_unused) == (0.5, 3, True)
    assert optimizers["ConjugateGradient"].last_step.status is fusedopt.StepStatus.ACCEPTED
    for optimizer in optimizers.values():
        params = optimizer.param_groups[0]["params"]
        run_training_step(optimizer, params)
        assert optimizer.state[params[0]]["step"] == 2 if optimizer.state else optimizer.last_step.accepted
    assert sgd.grad_norm > 0.5


def test_pickled_optimizers_of_format_2_load_and_resume():
    fixtures = torch.load(CHECKPOINT_DIRECTORY / "whole-optimizers-format-2.pt", weights_only=False)
    assert fixtures.keys() >= {"adam", "adamw-int8", "row-wise-adagrad", "conjugate-gradient"}
    assert (fixtures["adam"]["optimizer"].seed, fixtures["adamw-stochastic"]["optimizer"].max_grad_norm) == (3, 1.0)
    for fixture in fixtures.values():
        unpickled_optimizer = fixture["optimizer"]
        assert_equal(unpickled_optimizer.state_dict()["state"], fixture["state_dict"]["state"])
        reloaded_optimizer = copy.deepcopy(unpickled_optimizer)
        reloaded_optimizer.load_state_dict(fixture["state_dict"])
        for optimizer in (unpickled_optimizer, reloaded_optimizer):
            params = optimizer.param_groups[0]["params"]
            run_training_step(optimizer, params)
            torch.testing.assert_close([param.detach() for param in params], fixture["after"])


def write_missing_fixtures():
    for case, (name, dtype, options) in CASES.items():
        if (path := CHECKPOINT_DIRECTORY / f"{case}.pt").exists():
            continue
        shapes = [(6,), (9,)]
        if case == "adamw-int8":
            shapes += [(2, 64), (16385,)]  # covers the per-row and flat checkpoint layouts of the scales
        if name == "RowWiseAdagrad":
            shapes += [(3, 4)]
        params = [torch.linspace(-2, 3, math.prod(shape), dtype=dtype).view(shape).requires_grad_() for shape in shapes]
        optimizer = getattr(fusedopt, name)(params, **options)
        run_training_step(optimizer, params)
        run_training_step(optimizer, params)
        fixture = copy.deepcopy({"before": [param.detach() for param in params], "optimizer": optimizer.state_dict()})
        run_training_step(optimizer, params)
        torch.save(fixture | {"after": [param.detach() for param in params]}, path)


if __name__ == "__main__":
    write_missing_fixtures()
