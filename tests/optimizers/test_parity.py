"""Numerical parity with torch.optim, timm, dfdx and the update equations."""

import inspect
import itertools
import json

import pytest
import torch

import fusedopt
from tests.support import (
    DEVICE,
    FULL_OPTIONS,
    ROOT,
    OptimizerPair,
    assert_close,
    clone_params,
    make_params,
    parametrize_optimizers,
    set_random_grads,
)


def make_option_grid(**choices):
    """Return one dict of options for each element of the Cartesian product of `choices`."""
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


COMMON_CHOICES = {"lr": [0.05], "weight_decay": [0, 0.1], "maximize": [False, True]}
OPTIMIZER_CHOICES = [
    ("SGD", {"momentum": [0, 0.9], "dampening": [0, 0.3]}),
    ("SGD", {"momentum": [0.9], "nesterov": [True]}),
    ("RMSprop", {"alpha": [0.9], "eps": [1e-3], "momentum": [0, 0.8], "centered": [False, True]}),
    ("Adagrad", {"eps": [1e-3], "lr_decay": [0, 0.2], "initial_accumulator_value": [0, 0.1]}),
    ("Adam", {"eps": [1e-3], "amsgrad": [False, True], "decoupled_weight_decay": [False, True]}),
    ("AdamW", {"betas": [(0.0, 0.0), (0.3, 0.9999)]}),
]
OPTION_GRID = [
    (name, options) for name, choices in OPTIMIZER_CHOICES for options in make_option_grid(**COMMON_CHOICES, **choices)
]


@pytest.mark.parametrize(("name", "options"), OPTION_GRID, ids=str)
def test_step_matches_torch_across_option_grid(name, options, backend):
    OptimizerPair(name, backend, options=options).step(3)


@parametrize_optimizers
@pytest.mark.conversions
def test_step_matches_torch_with_default_options(name, backend):
    OptimizerPair(name, backend, options={}).step(3)


@parametrize_optimizers
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, torch.complex128], ids=str)
def test_step_matches_torch_for_fp64_and_complex_dtypes(name, dtype, backend):
    OptimizerPair(name, backend, make_params(dtype=dtype)).step(3)


@parametrize_optimizers
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.conversions
def test_16_bit_step_matches_rounded_fp32_step(name, dtype, backend):
    params = make_params(dtype=dtype)
    reference_params = clone_params(params, torch.float32)
    set_random_grads(params, reference_params)
    options = dict(FULL_OPTIONS[name])
    if name == "Adagrad":
        options["initial_accumulator_value"] = 0.125  # exactly representable in bf16
    getattr(fusedopt, name)(params, backend=backend, **options).step()
    getattr(torch.optim, name)(reference_params, **options).step()
    for param, reference_param in zip(params, reference_params, strict=True):
        torch.testing.assert_close(param.float(), reference_param, rtol=torch.finfo(dtype).eps, atol=1e-6)


@parametrize_optimizers
def test_constructor_extends_torch_signature_and_defaults(name):
    def list_arguments(optimizer_class):
        arguments = inspect.signature(optimizer_class).parameters.values()
        return [(argument.name, argument.kind, argument.default) for argument in arguments]

    fused_class, reference_class = getattr(fusedopt, name), getattr(torch.optim, name)
    expected_prefix = list_arguments(reference_class)
    assert list_arguments(fused_class)[: len(expected_prefix)] == expected_prefix
    optimizer = fused_class(make_params())
    # DeepSpeed replaces instances of `torch.optim.Adagrad`, so `fusedopt.Adagrad` does not subclass it.
    assert isinstance(optimizer, reference_class) == (name != "Adagrad")
    assert optimizer.defaults.items() >= reference_class(make_params()).defaults.items()


@pytest.mark.parametrize(
    "options",
    make_option_grid(
        momentum=[0, 0.9], centered=[False, True], lr_in_momentum=[False, True], decoupled_decay=[False, True]
    ),
    ids=str,
)
def test_rmsprop_tf_matches_timm(options, backend):
    timm = pytest.importorskip("timm.optim")
    params = make_params()
    reference_params = clone_params(params)
    fused_optimizer = fusedopt.RMSpropTF(params, weight_decay=0.1, backend=backend, **options)
    reference_optimizer = timm.RMSpropTF(reference_params, weight_decay=0.1, **options)
    for lr in (0.01, 0.03, 0.002):  # `lr_in_momentum` affects the result only if `lr` changes between steps
        set_random_grads(params, reference_params)
        for optimizer in (fused_optimizer, reference_optimizer):
            optimizer.param_groups[0]["lr"] = lr
            optimizer.step()
    assert_close(params, reference_params)


DFDX_FIXTURE = json.loads((ROOT / "tests/data/rmsprop_dfdx.json").read_text())


@pytest.mark.parametrize("case_name", DFDX_FIXTURE["cases"])
def test_rmsprop_matches_dfdx_reference_values(case_name, backend):
    case = DFDX_FIXTURE["cases"][case_name]
    coefficients = torch.tensor(DFDX_FIXTURE["rate"], device=DEVICE)
    param = torch.ones_like(coefficients, requires_grad=True)
    optimizer = fusedopt.RMSprop([param], backend=backend, **case["options"])
    for expected in case["expected"]:
        optimizer.zero_grad()
        (param * coefficients).square().sum().backward()
        optimizer.step()
        assert param.tolist() == pytest.approx(expected, abs=1e-6, rel=0)


@pytest.mark.parametrize("delayed", [False, True])
def test_adagrad_with_eps_in_sqrt_matches_update_equation(delayed, backend):
    (param,) = make_params([(40,)])
    optimizer = fusedopt.Adagrad(
        [param], lr=0.1, lr_decay=0.5, eps=0.01, eps_in_sqrt=True, delayed=delayed, backend=backend
    )
    expected_param, expected_sum = param.detach().double(), torch.zeros(40, dtype=torch.float64, device=DEVICE)
    for step_index in range(4):
        set_random_grads([param])
        param.grad[10 * (step_index + 1) :] = 0  # at each step, 10 more elements get their first nonzero gradient
        optimizer.step()
        grad, decayed_lr = param.grad.double(), 0.1 / (1 + 0.5 * step_index)
        previous_sum, expected_sum = expected_sum, expected_sum + grad * grad
        if delayed:
            update = torch.where(previous_sum > 0, grad / (previous_sum + 0.01).sqrt(), grad)
        else:
            update = grad / (expected_sum + 0.01).sqrt()
        expected_param = expected_param - decayed_lr * update
        assert_close([param, optimizer.state[param]["sum"]], [expected_param, expected_sum])


@pytest.mark.parametrize("name", ["SGD", "RMSprop", "Adagrad"])
def test_decoupled_weight_decay_scales_params_before_update(name, backend):
    pair = OptimizerPair(name, backend, decoupled_weight_decay=True)
    pair.reference_optimizer.param_groups[0]["weight_decay"] = 0
    for _ in range(3):
        for reference_param in pair.reference_params:
            reference_param.data.mul_(1 - FULL_OPTIONS[name]["lr"] * FULL_OPTIONS[name]["weight_decay"])
        pair.step()


def test_training_loss_matches_torch_and_decreases(backend):
    def train_model(optimizer_class, **options):
        torch.manual_seed(1)
        layers = [torch.nn.Conv2d(2, 4, 3), torch.nn.GroupNorm(2, 4), torch.nn.Tanh(), torch.nn.Flatten()]
        model = torch.nn.Sequential(*layers, torch.nn.Linear(36, 1)).to(DEVICE, torch.float64)
        inputs = torch.randn(16, 2, 5, 5, device=DEVICE, dtype=torch.float64)
        optimizer, losses = optimizer_class(model.parameters(), lr=3e-3, **options), []
        for _ in range(15):
            optimizer.zero_grad()
            loss = (model(inputs).squeeze() - inputs[:, 0, 2, 2]).square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    fused_losses = train_model(fusedopt.RMSprop, backend=backend)
    assert fused_losses == pytest.approx(train_model(torch.optim.RMSprop), rel=1e-6)
    assert fused_losses[-1] < fused_losses[0] / 3
