"""Edge cases in which a torch.optim implementation raises or computes an incorrect result, and fusedopt must not."""

import pytest
import torch

import fusedopt
from tests.support import DEVICE, OptimizerPair, assert_close, assert_equal, clone_params, make_params, set_random_grads


@pytest.mark.parametrize("state_dtype", [None, torch.float64], ids=str)
def test_centered_rmsprop_stays_finite_with_constant_gradient(state_dtype, backend):
    param = torch.zeros(1, device=DEVICE)
    param.grad = torch.full_like(param, 0.7)
    optimizer = fusedopt.RMSprop([param], alpha=0.9, centered=True, state_dtype=state_dtype, backend=backend)
    for _ in range(170):
        previous_value = param.item()
        optimizer.step()
    assert 0 < previous_value - param.item() <= 1.01 * 0.01 / torch.finfo(torch.float32).eps ** 0.5


@pytest.mark.parametrize("name", ["RMSprop", "Adagrad"])
@pytest.mark.rehearsal
def test_fp16_step_matches_fp32_when_squared_gradient_is_zero_or_underflows(name, backend):
    param = torch.ones(2, dtype=torch.float16, device=DEVICE)
    param.grad = torch.tensor([0, 1e-4], dtype=torch.float16, device=DEVICE)
    reference_param = param.float()
    reference_param.grad = param.grad.float()
    getattr(fusedopt, name)([param], backend=backend).step()
    getattr(torch.optim, name)([reference_param]).step()
    torch.testing.assert_close(param.float(), reference_param, rtol=2**-10, atol=0)


def test_sgd_initializes_momentum_at_first_gradient_of_each_param(backend):
    pair = OptimizerPair("SGD", backend)
    pair.step(2, skip=(1,))
    pair.step(2)


@pytest.mark.parametrize("options", [{"nesterov": True, "momentum": 0.9}, {"maximize": True, "weight_decay": 0.1}])
def test_sgd_does_not_modify_gradients(options, backend):
    params = make_params()
    optimizer = fusedopt.SGD(params, backend=backend, **options)
    set_random_grads(params)
    expected_grads = [param.grad.clone() for param in params]
    optimizer.step()
    optimizer.step()
    assert_equal([param.grad for param in params], expected_grads)


@pytest.mark.parametrize(
    ("option", "value", "state_key"), [("momentum", 0.9, "momentum_buffer"), ("centered", True, "grad_avg")]
)
def test_rmsprop_allocates_state_for_option_enabled_between_steps(option, value, state_key, backend):
    pair = OptimizerPair("RMSprop", backend, options={})
    pair.step(2)
    for optimizer, _ in pair.get_optimizers_and_params():
        optimizer.param_groups[0][option] = value
    for reference_param in pair.reference_params:
        pair.reference_optimizer.state[reference_param][state_key] = torch.zeros_like(reference_param)
    pair.step(2)


def test_sgd_supports_toggling_momentum_between_steps(backend):
    pair = OptimizerPair("SGD", backend, options={"lr": 0.1, "dampening": 0.5})
    for momentum in (0, 0.9, 0, 0.5):
        for optimizer, _ in pair.get_optimizers_and_params():
            optimizer.param_groups[0]["momentum"] = momentum
        pair.step(2)


def test_adagrad_uses_per_group_initial_accumulator_value(backend):
    params = make_params()
    reference_params = clone_params(params)
    set_random_grads(params, reference_params)
    fusedopt.Adagrad([{"params": params, "initial_accumulator_value": 3.0}], backend=backend).step()
    torch.optim.Adagrad(reference_params, initial_accumulator_value=3.0).step()
    assert_close(params, reference_params)


def test_sgd_preserves_infinite_weight_in_group_without_weight_decay(backend):
    mask_param, decayed_param = torch.tensor([-torch.inf, 1.0], device=DEVICE), torch.ones(2, device=DEVICE)
    mask_param.grad, decayed_param.grad = torch.zeros_like(mask_param), torch.zeros_like(decayed_param)
    groups = [{"params": [mask_param]}, {"params": [decayed_param], "weight_decay": 1.0}]
    fusedopt.SGD(groups, lr=0.5, backend=backend).step()
    assert (mask_param.tolist(), decayed_param.tolist()) == ([-torch.inf, 1.0], [0.5, 0.5])
