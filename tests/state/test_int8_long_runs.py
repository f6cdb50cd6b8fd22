"""8-bit state follows fp32 state over thousands of steps, in which a small bias would accumulate."""

import pytest
import torch

import fusedopt
from tests.support import DEVICE
from tests.support.int8 import dequantize_entry


@pytest.mark.parametrize(
    ("name", "options"),
    [("AdamW", {"weight_decay": 0}), ("RMSprop", {"alpha": 0.999}), ("Adagrad", {}), ("SGD", {"momentum": 0.9})],
)
@pytest.mark.latest_only
def test_int8_update_stays_below_twice_fp32_update_in_long_run_with_intermittent_gradients(name, options):
    """Momentum of random gradients crosses zero, so the bound uses a decaying maximum of the fp32 update."""
    grad_magnitudes = 10 ** (-3 * torch.rand(1024))
    is_intermittent = torch.rand(1024) < 0.3
    is_intermittent[:128] = True  # in four blocks, all gradients are zero at the same time
    param, reference_param, max_reference_update = torch.zeros(1024), torch.zeros(1024), torch.zeros(1024)
    fused_optimizer = getattr(fusedopt, name)([param], lr=1.0, state_dtype="int8", **options)
    reference_optimizer = getattr(torch.optim, name)([reference_param], lr=1.0, **options)
    for step_index in range(5000):
        has_zero_grad = is_intermittent & (1000 <= step_index < 4500)
        param.grad = reference_param.grad = grad_magnitudes * torch.randn(1024) * ~has_zero_grad
        param.zero_()
        reference_param.zero_()
        fused_optimizer.step()
        reference_optimizer.step()
        max_reference_update = torch.maximum(0.98 * max_reference_update, reference_param.abs())
        assert (param.abs() <= 2 * max_reference_update + 1e-4).all(), f"{step_index=}"
    assert torch.cosine_similarity(param, reference_param, 0) > 0.98


def test_int8_momentum_accumulates_increments_below_block_range():
    """Each increment is a third of the smallest nonzero magnitude, so round-to-nearest would always discard it."""
    param = torch.zeros(1024, 32)
    optimizer = fusedopt.SGD([param], momentum=0.99, state_dtype="int8")
    param.grad = torch.zeros_like(param).index_fill(1, torch.tensor(0), -1.0)
    for step_index in range(800):
        param.grad[:, 1:] = 1e-3 * (step_index >= 400)
        optimizer.step()
    momentum = dequantize_entry(optimizer.state[param], "momentum_buffer")
    assert momentum[:, 1:].mean() == pytest.approx(0.098, rel=0.1)


def test_int8_columns_without_gradient_stop_moving():
    """A third of the columns have a small gradient every 500 steps, in blocks whose other gradients are near 1."""
    param, reference_param = torch.zeros(64, 192), torch.zeros(64, 192)
    options = {"lr": 1e-3, "betas": (0.9, 0.95), "weight_decay": 0}
    fused_optimizer = fusedopt.AdamW([param], state_dtype="int8", **options)
    reference_optimizer = torch.optim.AdamW([reference_param], **options)
    for step_index in range(2000):
        param.grad = reference_param.grad = torch.randn(64, 192)
        param.grad[:, ::3] *= 0.01 * (step_index % 500 == 0)
        previous_columns = param[:, ::3].clone()
        fused_optimizer.step()
        reference_optimizer.step()
        if step_index % 500 >= 100:
            assert (param[:, ::3] - previous_columns).abs().max() < 1e-6, f"{step_index=}"
    assert (param - reference_param)[:, ::3].norm() < 0.2 * reference_param[:, ::3].norm()


@pytest.mark.slow_in_interpreter
@pytest.mark.parametrize("period", [55, 233, 305, 512, 610, 987])
def test_int8_accumulator_is_accurate_for_any_gradient_period(period, backend):
    """A Fibonacci number, or half of one, is a resonant period of the golden ratio's Weyl sequence."""
    param, expected_sum = torch.zeros(256, device=DEVICE), 0
    optimizer = fusedopt.Adagrad([param], state_dtype="int8", backend=backend)
    for _ in range(160):
        param.grad = torch.randn_like(param)
        optimizer.step()
        optimizer.state[param]["step"] += period - 1  # steps with a zero gradient would change nothing else
        expected_sum += param.grad.cpu().double().square()
    step_ratios = (expected_sum / dequantize_entry(optimizer.state[param], "sum")).sqrt()
    assert 0.7 < step_ratios.min() < step_ratios.max() < 1.4


@pytest.mark.latest_only
def test_int8_amsgrad_keeps_its_step_size():
    param, reference_param = torch.zeros(512), torch.zeros(512)
    fused_optimizer = fusedopt.Adam([param], amsgrad=True, state_dtype="int8")
    reference_optimizer = torch.optim.Adam([reference_param], amsgrad=True)
    for _ in range(20_000):
        param.grad = reference_param.grad = torch.randn(512)
        fused_optimizer.step()
        reference_optimizer.step()
    expected_maximum = reference_optimizer.state[reference_param]["max_exp_avg_sq"]
    step_ratios = (expected_maximum / dequantize_entry(fused_optimizer.state[param], "max_exp_avg_sq")).sqrt()
    assert step_ratios.mean() == pytest.approx(1, abs=0.05)
