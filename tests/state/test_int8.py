"""`state_dtype=torch.int8`: block quantization, memory use, and checkpoints."""

import copy
import io
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fusedopt
from tests.support import (
    DEVICE,
    FULL_OPTIONS,
    assert_equal,
    clone_params,
    make_params,
    parametrize_optimizers,
    randn,
    set_random_grads,
    take_snapshot,
)
from tests.support.int8 import dequantize_entry
from tests.support.rules import make_rule_optimizer

# With these options every entry is stored in 8 bits, which represent an initial value of 0.125 exactly.
INT8_OPTIONS = FULL_OPTIONS | {
    "AdamW": FULL_OPTIONS["AdamW"] | {"amsgrad": False},
    "RMSprop": FULL_OPTIONS["RMSprop"] | {"centered": False},
    "Adagrad": FULL_OPTIONS["Adagrad"] | {"initial_accumulator_value": 0.125},
}
SHAPES = [(3, 5), (4, 64), (2100,), (), (0,)]
LAYOUT_TRANSFORMS = {
    "contiguous": lambda tensor: tensor,
    "channels_last": lambda tensor: tensor.contiguous(memory_format=torch.channels_last),
    "non_dense": lambda tensor: torch.cat([tensor, tensor], 1)[:, : tensor.shape[1]].transpose(0, 3),
    "unaligned": lambda tensor: torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view_as(tensor),
}


def make_optimizer(name, params, state_dtype=torch.int8, **options):
    return getattr(fusedopt, name)(params, **INT8_OPTIONS[name], state_dtype=state_dtype, **options)


def store_gradient(p, g, state, group):
    state["x"] = g
    return p


def round_trip_values(values, backend, **options):
    """Quantize `values` by storing them as state in one step, and return the dequantized result."""
    param = torch.zeros_like(values)
    param.grad = values
    optimizer = make_rule_optimizer(store_gradient, [param], state_dtype="int8", backend=backend, **options)
    optimizer.step()
    return dequantize_entry(optimizer.state[param], "x")


def round_trip_state_dict(optimizer):
    """Return `optimizer.state_dict()` after serialization and deserialization."""
    buffer = io.BytesIO()
    torch.save(optimizer.state_dict(), buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


def assert_faithfully_rounded(values, rounded_values):
    """Assert that each value is rounded up or down to 3 mantissa bits, unless it underflows its block's range."""
    for block, rounded_block in zip(values.cpu().double().split(32), rounded_values.split(32), strict=True):
        is_signed = block.signbit().any()
        underflow_threshold = block.abs().max() * 2.0 ** (-12 if is_signed else -28)
        ulp = 2 ** (block.abs().log2().floor() - 3)
        is_adjacent = ((rounded_block - block).abs() < ulp) & (rounded_block % ulp == 0)
        is_underflow = (block.abs() < underflow_threshold) & (rounded_block.abs() <= underflow_threshold)
        assert (is_adjacent | is_underflow | (block == 0)).all()
        assert not rounded_block[block == 0].any()


@pytest.mark.parametrize("is_signed", [False, True])
@pytest.mark.parametrize("numel", [5, 2048, 4133])
@pytest.mark.sanitizer
def test_int8_store_rounds_to_adjacent_representable_value(numel, is_signed, backend):
    values = randn(numel) * 10 ** (4 * randn(numel)).clamp(-12, 12)
    values[3::7] = 0
    values = values if is_signed else values.abs()
    assert_faithfully_rounded(values, round_trip_values(values, backend))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.floats(2.0**-120, 2.0**120, width=32) | st.just(0.0), min_size=1, max_size=70), st.integers(0, 99))
def test_int8_store_rounds_arbitrary_magnitudes_faithfully(magnitudes, negated_index):
    values = torch.tensor(
        [-magnitude if index == negated_index else magnitude for index, magnitude in enumerate(magnitudes)],
        device=DEVICE,
    )
    assert_faithfully_rounded(values, round_trip_values(values, "auto"))


def test_int8_rounding_is_unbiased_and_determined_by_seed(backend):
    values = torch.full((8192,), -1.03, device=DEVICE)
    result, same_seed_result, other_seed_result = (round_trip_values(values, backend, seed=seed) for seed in (0, 0, 1))
    assert abs(result.mean() + 1.03) < 1e-3
    assert torch.equal(result, same_seed_result)
    assert not torch.equal(result, other_seed_result)


def test_int8_block_scale_ignores_out_of_bounds_lanes(backend):
    def rule(p, g, state, group):
        state["x"] = 1 / g
        return p

    param = torch.zeros(37, device=DEVICE)
    param.grad = torch.full_like(param, 4.0)
    optimizer = make_rule_optimizer(rule, [param], state_dtype="int8", backend=backend)
    optimizer.step()
    assert dequantize_entry(optimizer.state[param], "x").tolist() == [0.25] * 37


def test_int8_nan_and_infinity_do_not_propagate_within_block(backend):
    def rule(p, g, state, group):
        previous_value = state.get("x", 0.0)
        state["x"] = g * g / group["lr"]
        return p * 0 + previous_value

    param = torch.zeros(64, device=DEVICE)
    param.grad = torch.ones_like(param)
    param.grad[1], param.grad[40] = torch.nan, torch.inf
    optimizer = make_rule_optimizer(rule, [param], state_dtype="int8", backend=backend)
    optimizer.step()
    optimizer.step()
    assert (param.isnan().nonzero().tolist(), param.isinf().nonzero().tolist()) == ([[1]], [[40]])


@parametrize_optimizers
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_int8_step_matches_torch_step_from_dequantized_state(name, dtype, backend):
    params = make_params(SHAPES, dtype)
    reference_params = clone_params(params)
    fused_optimizer = make_optimizer(name, params, backend=backend)
    reference_optimizer = getattr(torch.optim, name)(reference_params, **INT8_OPTIONS[name], foreach=False)
    for _ in range(3):
        set_random_grads(params, reference_params)
        fused_optimizer.step()
        reference_optimizer.step()
        torch.testing.assert_close(params, reference_params, rtol=2e-5, atol=2e-6)
        for param, reference_param in zip(params, reference_params, strict=True):
            reference_state = reference_optimizer.state[reference_param]
            for key in reference_state.keys() - {"step"}:
                dequantized = dequantize_entry(fused_optimizer.state[param], key)
                torch.testing.assert_close(dequantized, reference_state[key].cpu().double(), rtol=0.125, atol=1e-3)
                reference_state[key].copy_(dequantized)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("options", [{}, {"rounding": "nearest", "max_grad_norm": 1.0}])
def test_int8_state_with_16_bit_params_approximates_fp32_update(dtype, options, backend):
    def flatten_to_fp32(tensors):
        return torch.cat([tensor.detach().float().flatten() for tensor in tensors])

    params = make_params(SHAPES[:3], dtype)
    reference_params = clone_params(params, torch.float32)
    initial_weights = flatten_to_fp32(reference_params)
    fused_optimizer = fusedopt.AdamW(params, 0.2, state_dtype="int8", backend=backend, **options)
    reference_optimizer = torch.optim.AdamW(reference_params, 0.2)
    for _ in range(4):
        set_random_grads(params, reference_params)
        fused_optimizer.step()
        torch.nn.utils.clip_grad_norm_(reference_params, options.get("max_grad_norm", torch.inf))
        reference_optimizer.step()
    actual_update = flatten_to_fp32(params) - initial_weights
    expected_update = flatten_to_fp32(reference_params) - initial_weights
    assert (actual_update - expected_update).norm() < 0.05 * expected_update.norm()


def test_int8_state_uses_one_byte_per_element_and_one_per_block():
    params = make_params([(1000, 77), (40001,)], torch.bfloat16)
    optimizer = fusedopt.AdamW(params, state_dtype=torch.int8)
    set_random_grads(params)
    optimizer.step()
    state_bytes = sum(
        tensor.untyped_storage().nbytes() for param in params for tensor in optimizer.state[param].values()
    )
    assert state_bytes / (2 * 117001) == pytest.approx(1 + 1 / 32, abs=1e-4)
    assert f"{state_bytes - 8:,}" in optimizer.explain()  # `explain` excludes the two 4-byte step counters
    buffer = io.BytesIO()
    torch.save(optimizer.state_dict(), buffer)
    assert buffer.tell() < 1.02 * state_bytes


@pytest.mark.slow
def test_int8_state_with_step_in_backward_uses_about_one_third_of_torch_memory():
    from benchmarks.memory import measure_bytes_per_parameter

    size_options = {"width": 128, "depth": 16, "bucket_bytes": 1 << 16}
    fused_bytes = measure_bytes_per_parameter("bf16, int8 state, in backward", **size_options)
    reference_bytes = measure_bytes_per_parameter("torch.optim, fp32", **size_options)
    assert reference_bytes >= 16
    assert 4 < fused_bytes < 0.35 * reference_bytes


def test_int8_delayed_adagrad_preserves_zero_accumulator(backend):
    param = torch.zeros(32, device=DEVICE)
    optimizer = fusedopt.Adagrad([param], 1.0, delayed=True, eps_in_sqrt=True, state_dtype="int8", backend=backend)
    for index in (0, 1):
        param.grad = torch.zeros_like(param).index_fill(0, torch.tensor(index, device=DEVICE), 0.5)
        optimizer.step()
    assert param[:3].tolist() == [-0.5, -0.5, 0.0]


def test_int8_underflow_keeps_divisor_nonzero_without_inflating_numerator(backend):
    param = torch.zeros(32, device=DEVICE)
    param.grad = torch.tensor([1.0, 1e-25, 1e-7] + [1.0] * 29, device=DEVICE)  # 1e-25 squared underflows in fp32
    optimizer = fusedopt.Adam([param], 1.0, eps=1e-15, state_dtype="int8", backend=backend)
    for _ in range(3):
        optimizer.step()
    assert param[1].abs() < 1e-6
    assert dequantize_entry(optimizer.state[param], "exp_avg_sq")[2] > 0
    assert param.abs().max() < 3.3


def test_int8_nan_keeps_other_updates_in_block_bounded(backend):
    param = torch.zeros(32, device=DEVICE)
    optimizer = fusedopt.Adam([param], 1.0, state_dtype="int8", backend=backend)
    for first_element in (torch.nan, 1e-3, 1e-3):
        param.grad = torch.tensor([first_element] + [1e-3] * 31, device=DEVICE)
        optimizer.step()
    assert param[1:].abs().max() < 3.3


def test_int8_adam_computes_square_root_of_subnormal_second_moment(backend):
    param = torch.zeros(32, dtype=torch.bfloat16, device=DEVICE)
    param.grad = torch.full_like(param, 1e-19)
    fusedopt.Adam([param], 1.0, eps=1e-30, state_dtype="int8", backend=backend).step()
    assert param.tolist() == pytest.approx([-1] * 32, abs=0.01)


def store_previous_weight(p, g, state, group):
    previous_weight = state.get("previous", 0.0)
    state["previous"] = p
    return p - g + 0.5 * (p - previous_weight)


def store_weight_average(p, g, state, group):
    state["average"] = state.get("average", p).lerp(p, 0.5)
    return state["average"] - g


@pytest.mark.parametrize(
    ("optimizer_factory", "message"),
    [
        (partial(make_rule_optimizer, store_weight_average), "'average', which holds a copy of the weights"),
        (partial(make_rule_optimizer, store_previous_weight), "'previous', which holds a copy of the weights"),
        (partial(fusedopt.Adam, differentiable=True), "needs a plain tensor and differentiable=False"),
    ],
    ids=["weight_average", "previous_weight", "differentiable"],
)
def test_int8_rejects_unsupported_state_without_modifying_params(optimizer_factory, message):
    params = make_params()
    initial_params = clone_params(params)
    set_random_grads(params)
    with pytest.raises(ValueError, match=message):
        optimizer_factory(params, state_dtype="int8").step()
    assert_equal(params, initial_params)


@pytest.mark.parametrize("layout", LAYOUT_TRANSFORMS)
def test_int8_store_supports_any_param_layout(layout, auto_backend, backend, monkeypatch):
    monkeypatch.setattr(fusedopt.backends.eager, "get_slice_size", lambda device: 128)
    params = [LAYOUT_TRANSFORMS[layout](randn((70, 6, 3, 3))), randn(8)]
    optimizer = make_rule_optimizer(store_gradient, params, state_dtype="int8", backend=auto_backend)
    for param in params:
        param.grad = torch.empty_like(param).copy_(torch.rand(param.shape) * 10 ** (4 * torch.rand(param.shape)))
    optimizer.step()
    dequantized = dequantize_entry(optimizer.state[params[0]], "x")
    torch.testing.assert_close(dequantized, params[0].grad.cpu().double(), rtol=0.125, atol=0)


def test_int8_skipped_step_preserves_params_and_state(backend):
    params = make_params(SHAPES)
    optimizer = make_optimizer("AdamW", params, backend=backend, max_grad_norm=1.0)
    set_random_grads(params)
    optimizer.step()
    expected_snapshot = take_snapshot(optimizer)
    params[0].grad[0] = torch.nan
    optimizer.step()
    assert_equal(take_snapshot(optimizer), expected_snapshot)


@parametrize_optimizers
@pytest.mark.parametrize("rounding", ["stochastic", "master"])
@pytest.mark.slow_in_interpreter
def test_int8_resumed_run_is_bitwise_identical(name, rounding, backend):
    params = make_params([*SHAPES, (16385,), (4, 8, 2, 2)], torch.bfloat16)
    params[-1].data = LAYOUT_TRANSFORMS["channels_last"](params[-1].data)
    optimizer = make_optimizer(name, params, backend=backend, rounding=rounding)
    set_random_grads(params)
    optimizer.step()
    resumed_params = clone_params(params)
    resumed_optimizer = make_optimizer(name, resumed_params, backend=backend, rounding=rounding)
    resumed_optimizer.load_state_dict(round_trip_state_dict(optimizer))
    set_random_grads(params, resumed_params)
    optimizer.step()
    resumed_optimizer.step()
    assert_equal(take_snapshot(resumed_optimizer), take_snapshot(optimizer))
    assert_equal(take_snapshot(copy.deepcopy(optimizer)), take_snapshot(optimizer))


@parametrize_optimizers
def test_int8_checkpoint_converts_from_and_to_torch_format(name):
    params = make_params([*SHAPES, (16385,)])
    torch_source = getattr(torch.optim, name)(params, **INT8_OPTIONS[name])
    set_random_grads(params)
    torch_source.step()
    int8_optimizer = make_optimizer(name, params)
    with pytest.warns(UserWarning, match="rounded from torch.float32 to torch.int8"):
        int8_optimizer.load_state_dict(torch_source.state_dict())
    fp32_optimizer = make_optimizer(name, params, state_dtype=None)
    fp32_optimizer.load_state_dict(round_trip_state_dict(int8_optimizer))
    torch_target = getattr(torch.optim, name)(params)
    torch_target.load_state_dict(fp32_optimizer.state_dict())
    for param in params:
        source_state, target_state = torch_source.state[param], torch_target.state[param]
        for key in source_state.keys() - {"step"}:
            assert_equal(target_state[key].cpu().double(), dequantize_entry(int8_optimizer.state[param], key))
            torch.testing.assert_close(target_state[key], source_state[key], rtol=1 / 16, atol=1e-3)
    torch_target.step()


@pytest.mark.parametrize("shape", [(8, 8, 2, 2), (8, 5, 3, 3), (130, 15, 3, 3)])
@pytest.mark.parametrize(
    ("source_layout", "target_layout"), [("contiguous", "channels_last"), ("channels_last", "contiguous")]
)
def test_int8_checkpoint_loads_into_different_memory_format(shape, source_layout, target_layout):
    values = randn(shape).abs() + 0.1
    source_param = LAYOUT_TRANSFORMS[source_layout](values).clone()
    target_param = LAYOUT_TRANSFORMS[target_layout](values).clone()
    source_optimizer = make_rule_optimizer(store_gradient, [source_param], state_dtype="int8")
    target_optimizer = make_rule_optimizer(store_gradient, [target_param], state_dtype="int8")
    source_param.grad = source_param * 10 ** (3 * torch.rand_like(source_param))
    source_optimizer.step()
    target_optimizer.load_state_dict(round_trip_state_dict(source_optimizer))
    expected = dequantize_entry(source_optimizer.state[source_param], "x")
    assert_equal(dequantize_entry(target_optimizer.state[target_param], "x"), expected)


def test_step_converts_state_after_group_state_dtype_changes(backend):
    (param,) = make_params([(100,)])
    optimizer = fusedopt.SGD([param], momentum=1.0, backend=backend)
    param.grad = torch.ones_like(param)
    for state_dtype, expected_key_count in [(None, 2), (torch.int8, 3), (torch.bfloat16, 2)]:
        optimizer.param_groups[0]["state_dtype"] = state_dtype
        optimizer.step()
        assert len(optimizer.state[param]) == expected_key_count
    assert optimizer.state[param]["momentum_buffer"].tolist() == [3.0] * 100


def test_int8_state_dict_keeps_codes_and_scales_consistent_after_later_step():
    (param,) = make_params([(40,)])
    optimizer = make_rule_optimizer(store_gradient, [param], state_dtype="int8")
    param.grad = torch.ones_like(param)
    optimizer.step()
    state_dict = optimizer.state_dict()
    param.grad = torch.full_like(param, -96.0)
    optimizer.step()
    optimizer.load_state_dict(state_dict)
    assert dequantize_entry(optimizer.state[param], "x").tolist() == [1] * 40


@pytest.mark.parametrize("dcp_option", ["full_state_dict", "flatten_optimizer_state_dict"])
@pytest.mark.parametrize(("source_dtype", "target_dtype"), [("int8", None), (None, "int8")])
def test_distributed_checkpoint_rejects_conversion_between_int8_and_float(dcp_option, source_dtype, target_dtype):
    from torch.distributed.checkpoint import state_dict as dcp

    model, options = torch.nn.Linear(32, 4, device=DEVICE), dcp.StateDictOptions(**{dcp_option: True})
    source_optimizer = fusedopt.SGD(model.parameters(), momentum=0.9, state_dtype=source_dtype)
    target_optimizer = fusedopt.SGD(model.parameters(), momentum=0.9, state_dtype=target_dtype)
    set_random_grads(list(model.parameters()))
    source_optimizer.step()
    model.zero_grad()
    checkpoint = dcp.get_optimizer_state_dict(model, source_optimizer, options=options)
    with pytest.raises((ValueError, KeyError), match=r"momentum_buffer|mixes 8-bit and wider"):
        dcp.set_optimizer_state_dict(model, target_optimizer, checkpoint, options=options)


def test_load_state_dict_of_live_int8_state_reuses_tensors():
    (param,) = make_params([(4, 64)])
    optimizer = make_optimizer("AdamW", [param])
    set_random_grads([param])
    optimizer.step()
    original_state = dict(optimizer.state[param])
    optimizer.load_state_dict(optimizer.state_dict())
    assert all(optimizer.state[param][key] is original_state[key] for key in original_state.keys() - {"step"})


def truncate_scales(param_state):
    param_state["exp_avg_scales"] = param_state["exp_avg_scales"][:1]


def truncate_codes(param_state):
    param_state["exp_avg_codes"] = param_state["exp_avg_codes"][:1]


def delete_scales(param_state):
    del param_state["exp_avg_scales"]


@pytest.mark.parametrize(
    ("corrupt_state", "message"),
    [
        (truncate_scales, "'exp_avg' .* expected 8 scales"),
        (truncate_codes, "codes of state 'exp_avg' of parameter 0"),
        (delete_scales, "incomplete"),
    ],
)
def test_load_state_dict_rejects_corrupt_int8_state_without_side_effects(corrupt_state, message):
    params = make_params([(4, 64)])
    optimizer = make_optimizer("AdamW", params)
    set_random_grads(params)
    optimizer.step()
    checkpoint, expected_snapshot = round_trip_state_dict(optimizer), take_snapshot(optimizer)
    corrupt_state(checkpoint["state"][0])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(checkpoint)
    assert_equal(take_snapshot(optimizer), expected_snapshot)
