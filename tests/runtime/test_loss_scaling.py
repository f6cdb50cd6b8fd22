"""Loss scaling with `torch.amp.GradScaler`, compared with torch's non-fused step."""

import io
import math

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import fusedopt
from tests.support import (
    DEVICE,
    FULL_OPTIONS,
    OptimizerPair,
    assert_equal,
    make_params,
    parametrize_optimizers,
    randn,
    set_random_grads,
)


def run_scaled_backward(scaler, params, unscaled_grads):
    """Backpropagate a scaled linear loss whose gradients before scaling are `unscaled_grads`."""
    for param in params:
        param.grad = None
    scaler.scale(sum((param * grad).sum() for param, grad in zip(params, unscaled_grads, strict=True))).backward()


@parametrize_optimizers
@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("unscale_before_step", [False, True])
@pytest.mark.parametrize("max_grad_norm", [None, 2.0])
def test_grad_scaler_steps_match_torch_across_overflows(name, fused, unscale_before_step, max_grad_norm, backend):
    pair = OptimizerPair(name, backend, make_params([(3, 5), (32,)]), fused=fused, max_grad_norm=max_grad_norm)
    scaler, reference_scaler = (
        torch.amp.GradScaler(DEVICE.type, init_scale=1000.0, growth_interval=2) for _ in range(2)
    )
    for has_overflow in [True, False, False, True, False]:
        unscaled_grads = [randn(param.shape) for param in pair.params]
        unscaled_grads[1][7] = math.inf if has_overflow else 1.0
        run_scaled_backward(scaler, pair.params, unscaled_grads)
        if unscale_before_step:
            scaler.unscale_(pair.fused_optimizer)
        scaler.step(pair.fused_optimizer)
        run_scaled_backward(reference_scaler, pair.reference_params, unscaled_grads)
        reference_scaler.unscale_(pair.reference_optimizer)
        expected_norm = max_grad_norm and clip_grad_norm_(pair.reference_params, max_grad_norm)
        reference_scaler.step(pair.reference_optimizer)
        scaler.update()
        reference_scaler.update()
        pair.check_parity()
        assert scaler.get_scale() == reference_scaler.get_scale()
        if max_grad_norm and not has_overflow:
            torch.testing.assert_close(pair.fused_optimizer.grad_norm, expected_norm)


@parametrize_optimizers
def test_amp_scaling_support_is_declared_only_with_fused_option(name):
    optimizer_class = getattr(fusedopt, name)
    assert optimizer_class(make_params(), fused=True)._step_supports_amp_scaling
    assert not getattr(optimizer_class(make_params()), "_step_supports_amp_scaling", False)


@pytest.mark.parametrize(
    ("found_inf", "expected_value"), [(0, -2.0), (torch.tensor(0.0), -2.0), (torch.tensor([2.0]), 0.0)]
)
def test_step_accepts_found_inf_as_number_or_tensor(found_inf, expected_value, backend):
    param = torch.zeros(4, device=DEVICE)
    param.grad = torch.full_like(param, 2.0)
    optimizer = fusedopt.SGD([param], lr=1.0, fused=True, backend=backend)
    optimizer.grad_scale, optimizer.found_inf = None, found_inf
    optimizer.step()
    assert param.tolist() == [expected_value] * 4


def test_fused_step_does_not_unscale_gradients_in_place(backend):
    (param,) = make_params([(4,)])
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=8.0)
    run_scaled_backward(scaler, [param], [1.0])
    scaler.step(fusedopt.SGD([param], fused=True, backend=backend))
    assert param.grad.tolist() == [8.0] * 4


@parametrize_optimizers
@pytest.mark.parametrize("target_library", [fusedopt, torch.optim])
def test_checkpoint_after_skipped_first_step_resumes_from_initial_state(name, target_library, backend):
    pair = OptimizerPair(name, backend, fused=True)
    set_random_grads(pair.params)
    pair.fused_optimizer.found_inf = torch.ones((), device=DEVICE)
    pair.fused_optimizer.step()
    assert_equal(pair.params, pair.reference_params)
    checkpoint = pair.fused_optimizer.state_dict()
    assert name != "SGD" or not any(checkpoint["state"].values())
    checkpoint["param_groups"][0]["fused"] = None
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    buffer.seek(0)
    backend_options = {"backend": backend} if target_library is fusedopt else {}
    pair.fused_optimizer = getattr(target_library, name)(pair.params, **FULL_OPTIONS[name], **backend_options)
    pair.fused_optimizer.load_state_dict(torch.load(buffer, weights_only=True))
    pair.step(2)
