"""`state_dtype` as a dict, and its precedence over the `wide` entries of a rule."""

import copy

import pytest
import torch

import fusedopt
from tests.support import DEVICE, assert_equal, clone_params, make_params, set_random_grads, take_snapshot


class AveragedSGD(fusedopt.SGD):
    def rule(self, p, g, state, group):
        average, p = state.get("average", p, wide=True), super().rule(p, g, state, group)
        state["average"] = torch.lerp(average, p, 1e-3)
        return p


def get_stored_dtypes(optimizer):
    (param_state,) = optimizer.state.values()
    return {key: value.dtype for key, value in param_state.items() if not key.endswith(("step", "_scales"))}


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8", {"momentum_buffer": "int8"}], ids=str)
def test_wide_entry_stays_fp32(state_dtype, backend):
    param = torch.ones(40, device=DEVICE)
    param.grad = torch.ones_like(param)
    optimizer = AveragedSGD([param], lr=0.5, momentum=0.5, state_dtype=state_dtype, backend=backend)
    optimizer.step()
    torch.testing.assert_close(optimizer.state[param]["average"], torch.full_like(param, 1 - 0.5e-3))


@pytest.mark.parametrize(
    ("optimizer_class", "options", "expected_dtypes"),
    [
        (
            fusedopt.Adam,
            {"state_dtype": {"exp_avg": "int8", "exp_avg_sq": torch.bfloat16}},
            {"exp_avg_codes": torch.int8, "exp_avg_sq": torch.bfloat16},
        ),
        (
            fusedopt.Adam,
            {"state_dtype": {"exp_avg": "float16", "max_exp_avg_sq": "int8"}},
            {"exp_avg": torch.float16, "exp_avg_sq": torch.float32},
        ),
        (
            fusedopt.Adam,
            {"state_dtype": "int8", "amsgrad": True},
            {"exp_avg_codes": torch.int8, "exp_avg_sq": torch.bfloat16, "max_exp_avg_sq_codes": torch.int8},
        ),
        (
            fusedopt.RMSprop,
            {"state_dtype": "int8", "centered": True, "momentum": 0.9},
            {"square_avg": torch.float32, "grad_avg": torch.float32, "momentum_buffer": torch.float32},
        ),
        (AveragedSGD, {"state_dtype": {"average": "bfloat16"}}, {"average": torch.bfloat16}),
    ],
    ids=["both_named", "unused_key", "amsgrad", "centered", "wide_named"],
)
def test_each_entry_has_its_dtype_and_resumes_bitwise(optimizer_class, options, expected_dtypes, backend):
    set_random_grads(params := make_params([(3, 40)]))
    (optimizer := optimizer_class(params, backend=backend, **options)).step()
    assert get_stored_dtypes(optimizer) == expected_dtypes
    resumed_optimizer = optimizer_class(resumed_params := clone_params(params), backend=backend, **options)
    resumed_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    set_random_grads(params, resumed_params)
    optimizer.step()
    resumed_optimizer.step()
    assert_equal(take_snapshot(resumed_optimizer), take_snapshot(optimizer))


def test_edit_of_state_dtype_dict_takes_effect_at_next_step(backend):
    set_random_grads(params := make_params([(40,)]))
    (optimizer := fusedopt.Adam(params, state_dtype={"exp_avg": "int8"}, backend=backend)).step()
    optimizer.param_groups[0]["state_dtype"]["exp_avg"] = "bfloat16"
    optimizer.step()
    assert get_stored_dtypes(optimizer) == {"exp_avg": torch.bfloat16, "exp_avg_sq": torch.float32}


@pytest.mark.parametrize(
    ("optimizer_class", "state_dtype", "message"),
    [
        (fusedopt.Adam, {"exp_average": "int8"}, r"keys \['exp_average'\], expected only state keys"),
        (fusedopt.Adam, {"exp_avg": "int4"}, "state_dtype must be"),
        (AveragedSGD, {"average": "int8"}, "must be floating-point for state 'average'"),
    ],
)
def test_invalid_state_dtype_dict_raises_before_any_update(optimizer_class, state_dtype, message):
    initial_params = clone_params(params := make_params())
    set_random_grads(params)
    with pytest.raises(ValueError, match=message):
        optimizer_class(params, state_dtype=state_dtype).step()
    assert_equal(params, initial_params)
