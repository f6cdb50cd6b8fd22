"""Validating one member of a cohort must give the results that validating each parameter would."""

import copy
import random

import pytest
import torch

import fusedopt
from fusedopt.runtime.param_metadata import MetadataCache
from tests.support import DEVICE, assert_close, clone_params, make_params, set_random_grads
from tests.support.rules import make_rule_optimizer

SHAPES = [(3,), (5, 2), (), (0, 2), (64,), (1,), (2, 3, 4), (4, 16)]


def test_contiguous_params_of_any_shape_and_group_are_validated_once(monkeypatch):
    validated_indices, validate_param = [], MetadataCache._validate_param
    monkeypatch.setattr(
        MetadataCache, "_validate_param", lambda *args: (validated_indices.append(args[2]), validate_param(*args))[1]
    )
    set_random_grads(params := make_params([shape for shape in SHAPES if 0 not in shape]))
    fusedopt.AdamW([{"params": [param], "lr": 0.1 * i} for i, param in enumerate(params)], backend="torch").step()
    assert validated_indices == [0]


@pytest.mark.parametrize("seed", range(5))
def test_mixed_layouts_and_groups_match_torch_across_checkpoint(seed, auto_backend):
    rng = random.Random(seed)
    params = [make_params([rng.choice(SHAPES)], rng.choice([torch.float32, torch.float64]))[0] for _ in range(16)]
    for param in rng.sample(params, 4):
        param.data = param.data.transpose(0, -1)
    reference_params = clone_params(params)
    options = [{"amsgrad": rng.random() < 0.5, "lr": rng.random()} for _ in range(4)]

    def make_optimizer(optimizer_class, params, **keywords):
        return optimizer_class([{"params": params[i::4], **group} for i, group in enumerate(options)], **keywords)

    optimizer = make_optimizer(fusedopt.Adam, params, backend=auto_backend)
    reference_optimizer = make_optimizer(torch.optim.Adam, reference_params)
    for step in range(3):
        set_random_grads(params, reference_params, skip=rng.sample(range(16), 4))
        optimizer.step(), reference_optimizer.step()
        optimizer.load_state_dict(copy.deepcopy((reference_optimizer if step else optimizer).state_dict()))
    assert_close(params, reference_params)


def test_groups_with_different_initial_values_get_their_own():
    params = make_params(SHAPES)
    groups = [{"params": params[i::2], "initial_accumulator_value": value} for i, value in enumerate([0.0, 2.0])]
    (optimizer := fusedopt.Adagrad(groups)).state.clear()
    optimizer.init_state()
    for i, param in enumerate(params):
        assert torch.equal(optimizer.state[param]["sum"], torch.full_like(param, 2.0 * (i % 2)))


def test_entry_that_starts_at_param_copies_each_member():
    params = make_params(SHAPES)
    (optimizer := make_rule_optimizer(lambda p, g, state, group: state.get("anchor", p) - g, params)).init_state()
    assert all(torch.equal(optimizer.state[param]["anchor"], param) for param in params)


@pytest.mark.parametrize("operation", ["step", "load_state_dict"])
@pytest.mark.parametrize(
    ("optimizer_class", "options", "key", "shape"),
    [
        (fusedopt.Adam, {}, "exp_avg", (1,)),
        (fusedopt.Adam, {}, "step", (4, 16)),
        (fusedopt.Adam, {"state_dtype": "int8"}, "exp_avg_scales", (1,)),
        (fusedopt.RowWiseAdagrad, {}, "sum", (4, 16)),
    ],
)
def test_invalid_entry_is_rejected_if_its_shape_suits_an_earlier_param(optimizer_class, options, key, shape, operation):
    set_random_grads(params := make_params([(1,), (4, 16)]))
    (optimizer := optimizer_class(params, **options)).step()
    state_dict = optimizer.state_dict()
    param_states = [optimizer.state[param] for param in params] if operation == "step" else state_dict["state"]
    dtype = param_states[0][key].dtype
    param_states[0][key] = param_states[0][key].reshape(1)
    param_states[1][key] = torch.ones(shape, dtype=dtype, device=DEVICE)
    with pytest.raises(ValueError, match="parameter 1 of group 0"):
        optimizer.step() if operation == "step" else optimizer.load_state_dict(state_dict)


@pytest.mark.parametrize("optimizer_class", [fusedopt.Adam, fusedopt.Adagrad])
def test_state_keeps_order_of_params(optimizer_class):
    params = [make_params([(2,)], dtype)[0] for dtype in (torch.float32, torch.float64) * 2]
    set_random_grads(params)
    (optimizer := optimizer_class(params)).step()
    assert list(optimizer.state_dict()["state"]) == [0, 1, 2, 3]
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert list(map(id, optimizer.state)) == list(map(id, params))


def test_entry_that_is_its_param_does_not_affect_other_members():
    params = [torch.ones(3, device=DEVICE) for _ in range(2)]
    optimizer = fusedopt.SGD(params, momentum=0.5, state_dtype=torch.float64)
    for param, value in zip(params, [params[0], torch.full_like(params[1], 7)], strict=True):
        optimizer.state[param]["momentum_buffer"], param.grad = value, torch.zeros_like(param)
    optimizer.step()
    assert optimizer.state[params[1]]["momentum_buffer"].tolist() == [3.5] * 3


def test_per_element_scales_are_converted_beside_one_element_param():
    set_random_grads(params := make_params([(1,), (64,)]))
    (optimizer := fusedopt.SGD(params, momentum=0.5, state_dtype="int8")).step()
    optimizer.state[params[1]].update(optimizer.state_dict()["state"][1])
    optimizer.step()
    assert optimizer.state[params[1]]["momentum_buffer_scales"].shape == (2,)
