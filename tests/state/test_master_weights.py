"""`rounding="master"` and floating-point `state_dtype`: stored values, validation, and checkpoint conversion."""

import math

import pytest
import torch

import fusedopt
from tests.support import (
    DEVICE,
    FULL_OPTIONS,
    SHAPES,
    OptimizerPair,
    assert_equal,
    clone_params,
    make_params,
    parametrize_optimizers,
    randn,
    set_random_grads,
)


def bitcast_to_float32(*bit_patterns):
    return torch.tensor(bit_patterns, device=DEVICE).to(torch.int32).view(torch.float32)


def step_with_zero_grad(optimizer, param):
    param.grad = torch.zeros_like(param)
    optimizer.step()


def train_bf16_rmsprop(**options):
    """Return the parameters and the optimizer after one step."""
    params = make_params(dtype=torch.bfloat16)
    optimizer = fusedopt.RMSprop(params, **options)
    set_random_grads(params)
    optimizer.step()
    return params, optimizer


@parametrize_optimizers
@pytest.mark.parametrize("use_full_options", [False, True])
def test_master_weights_are_bitwise_identical_to_fp32_run(name, use_full_options, backend):
    fp32_params = make_params([*SHAPES, (4200,)])
    bf16_params = clone_params(fp32_params, torch.bfloat16)
    options = {"backend": backend, **(FULL_OPTIONS[name] if use_full_options else {"lr": 0.01})}
    fp32_optimizer = getattr(fusedopt, name)(fp32_params, **options)
    bf16_optimizer = getattr(fusedopt, name)(bf16_params, rounding="master", state_dtype=torch.float32, **options)
    for bf16_param, fp32_param in zip(bf16_params, fp32_params, strict=True):
        bf16_optimizer.set_master_weight(bf16_param, fp32_param)
    for _ in range(4):
        set_random_grads(bf16_params, fp32_params)
        bf16_optimizer.step()
        fp32_optimizer.step()
    for bf16_param, fp32_param in zip(bf16_params, fp32_params, strict=True):
        assert_equal(bf16_optimizer.master_weight(bf16_param), fp32_param.detach())
        actual_state, expected_state = bf16_optimizer.state[bf16_param], fp32_optimizer.state[fp32_param]
        assert all(torch.equal(actual_state[key], expected) for key, expected in expected_state.items())


@pytest.mark.sanitizer
@pytest.mark.conversions
def test_bf16_param_is_master_weight_rounded_to_nearest_with_ties_away_from_zero(backend):
    edge_cases = bitcast_to_float32(0x3F808000, 0xBF808000, 0x3F818000, 0x3F807FFF, 0x00000001, 0x7F800000)
    weights = torch.cat([edge_cases, randn(500)])
    param = torch.zeros_like(weights, dtype=torch.bfloat16)
    param.grad_dtype = torch.float32
    param.grad = -weights
    optimizer = fusedopt.SGD([param], lr=1.0, rounding="master", backend=backend)
    optimizer.step()
    assert param[:6].tolist() == [1 + 2**-7, -1 - 2**-7, 1 + 2**-6, 1, 0, math.inf]
    assert_equal(param[6:], weights[6:].bfloat16())
    assert_equal(optimizer.master_weight(param), weights)


@pytest.mark.conversions
def test_master_rounding_preserves_nan_for_any_payload(backend):
    nans = bitcast_to_float32(0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF, 0xFF808000, 0x7FFF8000)
    param = torch.zeros_like(nans, dtype=torch.bfloat16)
    param.grad_dtype = torch.float32
    param.grad = nans
    optimizer = fusedopt.SGD([param], rounding="master", backend=backend)
    for _ in range(2):
        optimizer.step()
        assert param.isnan().all()
        assert optimizer.master_weight(param).isnan().all()


@pytest.mark.parametrize("value", [0.0, -0.0, 1.0, -2.0, 3.3895e38, math.inf])
def test_stale_master_bits_do_not_change_overwritten_param(value, backend):
    stale_weights = torch.cat([bitcast_to_float32(0x3F808000, 0x3F807FFF, 0x3F7FFFFF), randn(200)])
    param = torch.zeros_like(stale_weights, dtype=torch.bfloat16)
    optimizer = fusedopt.SGD([param], rounding="master", backend=backend)
    optimizer.set_master_weight(param, stale_weights)
    expected_param = param.fill_(value).clone()
    step_with_zero_grad(optimizer, param)
    assert_equal(param, expected_param)
    actual_weight, expected_weight = (
        tensor.float().clamp(max=torch.finfo().max) for tensor in (optimizer.master_weight(param), expected_param)
    )
    torch.testing.assert_close(actual_weight, expected_weight, rtol=2**-8, atol=2**-134)


def test_master_weight_api_rejects_invalid_arguments():
    fp16_params = make_params(dtype=torch.float16)
    (param,) = make_params([(4,)], torch.bfloat16)
    optimizer = fusedopt.SGD([param], rounding="master")
    with pytest.raises(ValueError, match=r"needs bf16.*parameter 0 of group 1 is torch.float16"):
        optimizer.add_param_group({"params": fp16_params})
    assert len(optimizer.param_groups) == 1
    with pytest.raises(ValueError, match="shape"):
        optimizer.set_master_weight(param, randn(5))
    with pytest.raises(ValueError, match="not one of the optimizer's parameters"):
        optimizer.master_weight(fp16_params[0])
    with pytest.raises(ValueError, match="rounding must be one of"):
        fusedopt.SGD([param], rounding="up")


@parametrize_optimizers
@pytest.mark.parametrize(
    ("param_dtype", "state_dtype"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)]
)
def test_state_dtype_is_independent_of_param_dtype(name, param_dtype, state_dtype, backend):
    params = make_params([(2000,)], param_dtype)
    reference_params = clone_params(params, torch.float64)
    fused_optimizer = getattr(fusedopt, name)(params, backend=backend, state_dtype=state_dtype, **FULL_OPTIONS[name])
    reference_optimizer = getattr(torch.optim, name)(reference_params, **FULL_OPTIONS[name])
    for _ in range(3):
        set_random_grads(params, reference_params)
        fused_optimizer.step()
        reference_optimizer.step()
    torch.testing.assert_close(params[0].double(), reference_params[0], rtol=0.02, atol=0.01)
    for key in reference_optimizer.state[reference_params[0]].keys() - {"step"}:
        is_wide = name == "RMSprop"  # with `centered=True`
        assert fused_optimizer.state_dict()["state"][0][key].dtype == (torch.float32 if is_wide else state_dtype)


@pytest.mark.parametrize(
    ("source_options", "target_options", "expected_warning"),
    [
        ({"state_dtype": torch.float32}, {}, "'square_avg' is rounded from torch.float32 to torch.bfloat16"),
        ({"rounding": "master"}, {}, "master bits are dropped"),
        ({}, {"state_dtype": torch.float32}, None),
        ({}, {"rounding": "master"}, "the live ones are cleared"),
        ({"rounding": "master"}, {"rounding": "master"}, None),
    ],
)
def test_load_state_dict_converts_storage_format_and_warns_about_precision_loss(
    source_options, target_options, expected_warning, recwarn
):
    source_params, source_optimizer = train_bf16_rmsprop(**source_options)
    target_params, target_optimizer = train_bf16_rmsprop(**target_options)
    torch._foreach_copy_([param.detach() for param in target_params], source_params)
    target_optimizer.load_state_dict(source_optimizer.state_dict())
    assert [expected_warning in str(warning.message) for warning in recwarn] == ([True] if expected_warning else [])
    target_dtype = target_options.get("state_dtype", torch.bfloat16)
    for target_param, source_param in zip(target_params, source_params, strict=True):
        expected_square_avg = source_optimizer.state[source_param]["square_avg"].to(target_dtype)
        assert_equal(target_optimizer.state[target_param]["square_avg"], expected_square_avg)
        expected_weight = (
            source_param.detach().float() if expected_warning else source_optimizer.master_weight(source_param)
        )
        assert_equal(target_optimizer.master_weight(target_param), expected_weight)
    target_optimizer.step()
    assert ("master_bits" in target_optimizer.state[target_params[0]]) == ("rounding" in target_options)


def test_load_state_dict_warns_when_fp32_params_discard_master_bits():
    source_params, source_optimizer = train_bf16_rmsprop(rounding="master")
    with pytest.warns(UserWarning, match="master bits are dropped"):
        fusedopt.RMSprop(clone_params(source_params, torch.float32)).load_state_dict(source_optimizer.state_dict())


def test_clipped_step_on_master_weights_is_bitwise_identical_to_fp32_step():
    bf16_params = make_params([(600_000,)], torch.bfloat16)
    fp32_params = clone_params(bf16_params, torch.float32)
    options = {"lr": 0.1, "max_grad_norm": 1.0, "backend": "torch"}
    bf16_optimizer = fusedopt.SGD(bf16_params, rounding="master", **options)
    set_random_grads(bf16_params, fp32_params)
    bf16_optimizer.step()
    fusedopt.SGD(fp32_params, **options).step()
    assert_equal(bf16_optimizer.master_weight(bf16_params[0]), fp32_params[0].detach())


def test_step_rejects_cast_master_bits_and_invalid_rounding_mode():
    (param,) = make_params([(50,)], torch.bfloat16)
    optimizer = fusedopt.SGD([param], rounding="master")
    step_with_zero_grad(optimizer, param)
    optimizer.state[param]["master_bits"] = optimizer.state[param]["master_bits"].bfloat16()
    with pytest.raises(ValueError, match=r"expected torch\.int16, got torch\.bfloat16"):
        optimizer.step()
    optimizer.param_groups[0]["rounding"] = "Master"
    with pytest.raises(ValueError, match="rounding must be one of"):
        optimizer.step()


def test_complex_state_keeps_fp32_precision_with_bf16_state_dtype(backend):
    pair = OptimizerPair("AdamW", backend, make_params(dtype=torch.complex64), state_dtype=torch.bfloat16)
    pair.step(2)
