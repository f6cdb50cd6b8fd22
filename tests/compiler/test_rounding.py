"""Rounding to 16 bits: stochastic rounding is unbiased, uncorrelated and reproducible, and keeps special values."""

import io
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fusedopt
from fusedopt.compiler import memory_ops, rounding, scheduler
from fusedopt.compiler.interpreter import evaluate_code
from tests.support import (
    DEVICE,
    FULL_OPTIONS,
    assert_equal,
    clone_params,
    make_params,
    parametrize_optimizers,
    set_random_grads,
    take_snapshot,
)

SCALED_ELEMENT_INDEX = rounding.scale_element_index()
parametrize_16_bit_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])


def round_with_step(values, dtype, backend, **options):
    """Round fp32 `values` to `dtype` with an SGD step that stores `0 - 1.0 * -values` in a parameter."""
    p = torch.zeros(values.shape, dtype=dtype, device=DEVICE)
    p.grad_dtype = torch.float32
    p.grad = -values.to(DEVICE)
    fusedopt.SGD([p], lr=1.0, backend=backend, **options).step()
    return p.cpu()


def compute_bracketing_values(values, dtype):
    """Return `values` rounded down and rounded up to `dtype`."""
    nearest = values.to(dtype)
    direction = torch.where(values == nearest, nearest, torch.where(values > nearest, math.inf, -math.inf).to(dtype))
    adjacent = nearest.nextafter(direction)
    return torch.minimum(nearest, adjacent), torch.maximum(nearest, adjacent)


@parametrize_16_bit_dtypes
@pytest.mark.conversions
def test_stochastic_rounding_returns_a_bracketing_value(dtype, backend):
    """The inputs are random fp32 bit patterns, every value of `dtype`, and values near its overflow and underflow."""
    finfo = torch.finfo(dtype)
    random_values = torch.randint(-(2**31), 2**31, (20000,), dtype=torch.int32).view(torch.float32)
    representable_values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).float()
    limits = torch.tensor([finfo.max * (1 - 1e-7), finfo.tiny * (1 - 1e-7), finfo.tiny * finfo.eps / 3]).repeat(500)
    values = torch.cat([random_values[random_values.abs() <= finfo.max], representable_values, limits, -limits])
    result = round_with_step(values, dtype, backend)
    lower, upper = compute_bracketing_values(values, dtype)
    assert ((result == lower) | (result == upper) | (values.isnan() & result.isnan())).all()
    assert torch.equal(result.isfinite(), values.isfinite())


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(payload=st.integers(1, 2**23 - 1), is_negative=st.booleans(), is_bf16=st.booleans())
@pytest.mark.conversions
def test_rounding_preserves_nan_for_any_payload_and_random_bits(payload, is_negative, is_bf16):
    nans = torch.full((64,), (0x7F800000 | payload) - is_negative * 2**31, dtype=torch.int32).view(torch.float32)
    buffers = nans, -torch.arange(64, dtype=torch.int32) * 2**25 - 1
    x, random_bits = (memory_ops.load_buffer(k, buffer.dtype, torch.float32) for k, buffer in enumerate(buffers))
    dtype = torch.bfloat16 if is_bf16 else torch.float16
    rounded_values = [
        rounding.round_stochastic(x, dtype, random_bits, 0),
        rounding.split_master_weight(x)[0],
        rounding.round_nearest_even(x, dtype),
    ]
    code = scheduler.linearize_expressions(*(value.node for value in rounded_values))
    assert all(result.to(dtype).isnan().all() for result in evaluate_code(code, lambda load: buffers[load.immediate]))


@pytest.mark.parametrize(
    ("dtype", "base", "ulp"),
    [(torch.bfloat16, 1, 2**-7), (torch.bfloat16, -3, 2**-6), (torch.float16, 1, 2**-10), (torch.float16, 0, 2**-24)],
)
@pytest.mark.parametrize("fraction", [1 / 256, 0.3, 0.5, 0.97])
def test_stochastic_rounding_is_unbiased(dtype, base, ulp, fraction, backend):
    sample_count = 2**15
    rounded = round_with_step(torch.full((sample_count,), base + fraction * ulp), dtype, backend)
    round_up_frequency = (rounded.double().mean() - base) / ulp
    assert abs(round_up_frequency - fraction) < 4.5 * math.sqrt(fraction * (1 - fraction) / sample_count)


def sample_rounding_directions(backend, step_count=8, tensor_count=4, numel=4096):
    """Round the midpoint of two bf16 values. Return 1 where it was rounded up, and -1 where it was rounded down.

    The dimensions of the result are step, tensor, buffer (parameter or momentum) and element.
    """
    params = [torch.zeros(numel, dtype=torch.bfloat16, device=DEVICE) for _ in range(tensor_count)]
    for k, p in enumerate(params):  # the tensors differ only in the lowest bits of their gradients
        p.grad_dtype = torch.float32
        p.grad = torch.full_like(p, 1 + 2**-8 + k * 2**-23, dtype=torch.float32)
    opt, is_rounded_up = fusedopt.SGD(params, lr=1.0, momentum=0.5, maximize=True, backend=backend), []
    for _ in range(step_count):
        opt.step()
        buffer_pairs = [(p, opt.state[p]["momentum_buffer"]) for p in params]
        is_rounded_up.append(torch.stack([torch.stack(pair).abs() > 1 for pair in buffer_pairs]))
        torch._foreach_zero_([tensor for pair in buffer_pairs for tensor in pair])
    return torch.stack(is_rounded_up).cpu() * 2.0 - 1


def find_randomness_defects(directions):
    """Return the names of the statistics of `directions` that are more than five standard deviations from zero."""

    def compute_lagged_products(dim, lags):
        size = directions.shape[dim]
        return [directions.narrow(dim, 0, size - lag) * directions.narrow(dim, lag, size - lag) for lag in lags]

    samples_by_defect = {
        "bias": [directions],
        "step_correlation": compute_lagged_products(0, range(1, len(directions))),
        "tensor_correlation": compute_lagged_products(1, range(1, directions.shape[1])),
        "buffer_correlation": compute_lagged_products(2, [1]),
        "element_correlation": compute_lagged_products(3, [*range(1, 33), 64, 128, 256, 512, 1024, 2048]),
    }
    return {
        defect
        for defect, samples in samples_by_defect.items()
        if any(sample.sum().abs() > 5 * math.sqrt(sample.numel()) for sample in samples)
    }


def test_rounding_directions_are_unbiased_and_uncorrelated(backend):
    assert find_randomness_defects(sample_rounding_directions(backend)) == set()


@pytest.mark.parametrize(
    ("defect", "function_name", "inject_defect"),
    [
        (
            "step_correlation",
            "generate_random_bits",
            lambda original: lambda seed, step, param, grad: original(seed, step.clamp(max=7), param, grad),
        ),
        (
            "tensor_correlation",
            "generate_random_bits",
            lambda original: lambda seed, step, param, grad: original(seed, step, param, param),
        ),
        (
            "buffer_correlation",
            "round_stochastic",
            lambda original: lambda x, dtype, random_bits, buffer_index: original(x, dtype, random_bits, 1),
        ),
        (
            "element_correlation",
            "generate_random_bits",
            lambda original: lambda *args: original(*args) & 0xFF | SCALED_ELEMENT_INDEX,
        ),
        ("bias", "round_stochastic", lambda original: lambda x, *args: original(x * (1 + 2**-12), *args)),
    ],
)
def test_randomness_check_detects_injected_defect(defect, function_name, inject_defect, monkeypatch):
    monkeypatch.setattr(rounding, function_name, inject_defect(getattr(rounding, function_name)))
    assert defect in find_randomness_defects(sample_rounding_directions("torch"))


def test_rounding_directions_are_equal_across_backends(backend):
    sizes = {"step_count": 2, "tensor_count": 2, "numel": 20_001}
    assert torch.equal(sample_rounding_directions(backend, **sizes), sample_rounding_directions("torch", **sizes))


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
@pytest.mark.slow_in_interpreter
@pytest.mark.latest_only
def test_sub_ulp_updates_accumulate_over_1000_steps(name, backend):
    """In bf16, torch.optim would leave `p` unchanged, and its Adagrad `sum` would saturate at 256."""
    p, reference = torch.ones(2048, dtype=torch.bfloat16, device=DEVICE), torch.ones(1, dtype=torch.float64)
    p.grad, reference.grad = torch.ones_like(p), torch.ones_like(reference)
    lr = {"SGD": 2e-4, "Adagrad": 3e-3}[name]
    fused_optimizer = getattr(fusedopt, name)([p], lr=lr, backend=backend)
    reference_optimizer = getattr(torch.optim, name)([reference], lr=lr)
    for _ in range(1000):
        fused_optimizer.step()
        reference_optimizer.step()
    assert 1 - p.double().mean().item() == pytest.approx(1 - reference.item(), rel=0.02)
    assert name == "SGD" or fused_optimizer.state[p]["sum"].double().mean().item() == pytest.approx(1000, rel=0.02)


def run_steps(name, backend, step_indices, params, state_dict=None, **options):
    """Run each step under a nondeterministic global seed, and assert that it leaves the global RNG state unchanged."""
    opt = getattr(fusedopt, name)(params, backend=backend, **FULL_OPTIONS[name], **options)
    if state_dict:
        opt.load_state_dict(state_dict)
    for step_index in step_indices:
        torch.manual_seed(step_index)
        set_random_grads(params)
        torch.seed()
        rng_state = torch.get_rng_state()
        opt.step()
        assert torch.equal(torch.get_rng_state(), rng_state)
    return opt


@parametrize_optimizers
@pytest.mark.parametrize("rounding_mode", ["stochastic", "master"])
def test_resumed_run_equals_uninterrupted_run_for_any_global_seed(name, rounding_mode, backend):
    params = make_params(dtype=torch.bfloat16)
    uninterrupted = run_steps(name, backend, range(4), clone_params(params), rounding=rounding_mode)
    interrupted = run_steps(name, backend, range(2), params, rounding=rounding_mode)
    torch.save(interrupted.state_dict(), file := io.BytesIO())
    file.seek(0)
    state_dict = torch.load(file, weights_only=True)
    resumed = run_steps(name, backend, range(2, 4), clone_params(params), state_dict, rounding=rounding_mode)
    assert_equal(take_snapshot(resumed), take_snapshot(uninterrupted))


def test_seed_option_determines_random_bits(backend):
    values = torch.full((4096,), 1 + 2**-8)
    result, same_seed_result, other_seed_result = (
        round_with_step(values, torch.bfloat16, backend, seed=seed) for seed in (2**70, 2**70, -1)
    )
    assert torch.equal(result, same_seed_result)
    assert 0.45 < (result == other_seed_result).float().mean() < 0.55


@parametrize_16_bit_dtypes
@pytest.mark.conversions
def test_nearest_rounding_matches_torch_cast(dtype, backend):
    values = torch.cat([torch.randn(3000), torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1e-7, math.nan])])
    assert_equal(round_with_step(values, dtype, backend, rounding="nearest"), values.to(dtype))


def test_sub_ulp_updates_accumulate_for_strided_views_and_sparse_grads():
    base, table = torch.ones(2, 64, 128, dtype=torch.bfloat16, device=DEVICE)
    view = base[:, ::2]
    view.grad, table.grad = torch.ones_like(view), torch.ones_like(table).to_sparse(1)
    opt = fusedopt.SGD([view, table], lr=1e-3)
    for _ in range(100):
        opt.step()
    assert [view.float().mean().item(), table.float().mean().item()] == pytest.approx([0.9, 0.9], abs=0.002)


@parametrize_16_bit_dtypes
@pytest.mark.parametrize("momentum", [0.0, 0.5])
def test_duplicate_sparse_indices_are_summed_in_fp32(dtype, momentum):
    embedding = torch.nn.Embedding(2, 4, sparse=True, dtype=dtype, device=DEVICE)
    torch.nn.init.zeros_(embedding.weight)
    embedding(torch.zeros(4096, dtype=torch.long, device=DEVICE)).sum().backward()
    fusedopt.SGD(embedding.parameters(), lr=2**-10, momentum=momentum).step()
    assert embedding.weight.tolist() == [[-4.0] * 4, [0.0] * 4]


@pytest.mark.parametrize("sparse_dim", [1, 2, 3])
def test_sparse_and_dense_grads_use_equal_random_bits(sparse_dim):
    dense_params = make_params([(6, 5, 7)], torch.bfloat16)
    sparse_params = clone_params(dense_params)
    set_random_grads(dense_params)
    dense_params[0].grad[::2] = 0
    sparse_params[0].grad = dense_params[0].grad.to_sparse(sparse_dim)
    for params in (dense_params, sparse_params):
        fusedopt.SGD(params, lr=2**-8).step()
    assert_equal(sparse_params, dense_params)


@pytest.mark.conversions
def test_fp16_loads_and_stores_match_torch_for_all_values_and_ties(backend):
    fp16_values = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=DEVICE).view(torch.float16)
    p = torch.zeros_like(fp16_values, dtype=torch.float32)
    p.grad_dtype = torch.float16
    p.grad = fp16_values
    fusedopt.SGD([p], lr=1.0, maximize=True, backend=backend).step()
    assert_equal(p, fp16_values.float())
    ties = (fp16_values[:-1].float() + fp16_values[1:].float()).cpu() / 2
    values = torch.cat([ties, ties * (1 + 2**-20), torch.tensor([65519.0, 65520.0, 1e5, -1e30])])
    assert_equal(round_with_step(values, torch.float16, backend, rounding="nearest"), values.half())


@parametrize_optimizers
def test_stochastic_rounding_is_independent_of_param_index_and_group(name, backend):
    params = make_params(dtype=torch.bfloat16)
    regrouped_params, extra_params = clone_params(params), make_params([(7,)], torch.bfloat16)
    groups = [{"params": extra_params + regrouped_params[:1:-1]}, {"params": regrouped_params[1::-1]}]
    optimizers = [
        getattr(fusedopt, name)(params_or_groups, backend=backend, **FULL_OPTIONS[name])
        for params_or_groups in (params, groups)
    ]
    for _ in range(3):
        set_random_grads(params, regrouped_params)
        set_random_grads(extra_params)
        for opt in optimizers:
            opt.step()
    assert_equal(regrouped_params, params)


@pytest.mark.parametrize("scenario", ["new_optimizer", "cleared_state", "saturated_counter"])
@pytest.mark.slow_in_interpreter
def test_random_bits_vary_when_step_counter_restarts_or_saturates(scenario, backend):
    """The mean goes from 1.5 to 1.4. With constant random bits, most elements would not change and a few overshoot."""
    p = torch.full((1024,), 1.5, dtype=torch.bfloat16, device=DEVICE)
    opt = fusedopt.SGD([p], lr=1e-3, backend=backend)
    opt.state[p]["step"] = torch.tensor(2.0**24 - 2)
    for _ in range(100):
        p.grad = torch.ones_like(p) if scenario == "saturated_counter" else 1 + torch.randn_like(p)
        opt = fusedopt.SGD([p], lr=1e-3, backend=backend) if scenario == "new_optimizer" else opt
        if scenario == "cleared_state":
            opt.state.clear()
        opt.step()
    assert p.float().mean().item() == pytest.approx(1.4, abs=0.005)
    assert p.float().std() < 0.04  # independent rounding errors give a standard deviation of 0.03
