"""`state_dict` and `load_state_dict`: resumption, validation, and compatibility with other libraries' checkpoints."""

import copy
import io

import pytest
import torch

import fusedopt
from tests.support import (
    DEVICE,
    FULL_OPTIONS,
    OptimizerPair,
    assert_close,
    assert_equal,
    clone_params,
    make_params,
    parametrize_optimizers,
    randn,
    set_random_grads,
    take_snapshot,
)
from tests.support.rules import make_rule_optimizer


def round_trip_state_dict(optimizer):
    """Return `optimizer.state_dict()` after serialization and deserialization to the CPU."""
    buffer = io.BytesIO()
    torch.save(optimizer.state_dict(), buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True, map_location="cpu")


def make_trained_optimizer(optimizer_class, params=None, **options):
    """Return an optimizer that has taken two steps with random gradients."""
    params = make_params([(5,)]) if params is None else params
    optimizer = optimizer_class(params, **options)
    for _ in range(2):
        set_random_grads(params)
        optimizer.step()
    return optimizer


def import_class(qualified_name):
    """Return the class, or skip the test if its module is not installed."""
    module_name, _, class_name = qualified_name.rpartition(".")
    return getattr(pytest.importorskip(module_name), class_name)


@parametrize_optimizers
@pytest.mark.parametrize(
    ("dtype", "storage_options"),
    [(torch.float32, {}), (torch.float16, {}), (torch.bfloat16, {}), (torch.bfloat16, {"state_dtype": torch.float32})],
    ids=str,
)
def test_resumed_run_is_bitwise_identical(name, dtype, storage_options, backend):
    params = make_params(dtype=dtype)
    optimizer = getattr(fusedopt, name)(params, backend=backend, **FULL_OPTIONS[name], **storage_options)
    for skipped_indices in [(3,), (0, 3)]:
        set_random_grads(params, skip=skipped_indices)
        optimizer.step()
    resumed_params = clone_params(params)
    resumed_optimizer = getattr(fusedopt, name)(resumed_params, backend=backend, **storage_options)
    resumed_optimizer.load_state_dict(round_trip_state_dict(optimizer))
    for _ in range(2):
        set_random_grads(params, resumed_params)
        optimizer.step()
        resumed_optimizer.step()
    assert_equal(take_snapshot(resumed_optimizer), take_snapshot(optimizer))


@parametrize_optimizers
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_checkpoints_are_interchangeable_with_torch(name, dtype, backend):
    pair = OptimizerPair(name, backend, make_params(dtype=dtype))
    pair.step(2, skip=(1,))
    fused_checkpoint = round_trip_state_dict(pair.fused_optimizer)
    reference_checkpoint = round_trip_state_dict(pair.reference_optimizer)
    pair.fused_optimizer = getattr(fusedopt, name)(pair.params, backend=backend)
    pair.reference_optimizer = getattr(torch.optim, name)(pair.reference_params)
    pair.fused_optimizer.load_state_dict(reference_checkpoint)
    pair.reference_optimizer.load_state_dict(fused_checkpoint)
    if name == "SGD":  # torch's SGD keeps a loaded step counter without incrementing it
        for param_state in pair.reference_optimizer.state.values():
            del param_state["step"]
    pair.step(2)


@parametrize_optimizers
def test_state_dict_contains_only_parameter_shaped_tensors_and_step(name, backend):
    pair = OptimizerPair(name, backend)
    pair.step(2)
    checkpoint = pair.fused_optimizer.state_dict()
    assert checkpoint.keys() == {"state", "param_groups"}
    for index, param in enumerate(pair.params):
        param_state = dict(checkpoint["state"][index])
        assert_equal(param_state.pop("step"), torch.tensor(2.0))
        assert param_state.keys() == pair.reference_optimizer.state[pair.reference_params[index]].keys() - {"step"}
        assert all(tensor.shape == param.shape for tensor in param_state.values())


@parametrize_optimizers
def test_loaded_state_aliases_neither_checkpoint_nor_previous_state_dict(name, backend):
    pair = OptimizerPair(name, backend)
    pair.step(2)
    previous_state_dict = pair.fused_optimizer.state_dict()
    checkpoint = copy.deepcopy(pair.fused_optimizer.state_dict())
    expected_state = copy.deepcopy(checkpoint["state"])
    pair.fused_optimizer.load_state_dict(checkpoint)
    pair.step(2)
    assert_equal(previous_state_dict["state"], expected_state)
    assert_equal(checkpoint["state"], expected_state)


def test_load_state_dict_converts_state_to_parameter_strides(backend):
    pair = OptimizerPair("RMSprop", backend, make_params([(4, 6)]))
    pair.step()
    checkpoint = pair.fused_optimizer.state_dict()
    checkpoint["state"][0]["square_avg"] = checkpoint["state"][0]["square_avg"].t().contiguous().t()
    pair.fused_optimizer.load_state_dict(checkpoint)
    assert pair.fused_optimizer.state[pair.params[0]]["square_avg"].is_contiguous()
    pair.step()


def test_load_state_dict_overrides_hyperparameters_and_preserves_storage_and_missing_options():
    params = make_params()
    optimizer = fusedopt.RMSprop(params, lr=1.0, eps_in_sqrt=True, state_dtype=torch.float64, backend="torch")
    optimizer.load_state_dict(torch.optim.RMSprop(params, lr=0.5).state_dict())
    group = optimizer.param_groups[0]
    assert (group["lr"], group["eps_in_sqrt"]) == (0.5, True)
    optimizer.load_state_dict(fusedopt.RMSprop(params, backend="triton").state_dict())
    group = optimizer.param_groups[0]
    assert (group["eps_in_sqrt"], group["state_dtype"]) == (False, torch.float64)
    assert optimizer.backend == "torch"


def test_load_state_dict_accepts_integer_step(backend):
    pair = OptimizerPair("Adagrad", backend)
    pair.step(2)
    checkpoint = copy.deepcopy(pair.reference_optimizer.state_dict())
    for param_state in checkpoint["state"].values():
        param_state["step"] = int(param_state["step"])
    pair.fused_optimizer.load_state_dict(checkpoint)
    pair.step(2)


def test_load_state_dict_takes_step_from_saved_group(backend):
    """apex and Transformer Engine save one step count per group."""
    pair = OptimizerPair("AdamW", backend)
    pair.step(3)
    checkpoint = copy.deepcopy(pair.reference_optimizer.state_dict())
    for param_state in checkpoint["state"].values():
        del param_state["step"]
    checkpoint["param_groups"][0] |= {"step": 3, "bias_correction": True}
    pair.fused_optimizer.load_state_dict(checkpoint)
    pair.step(2)
    assert "step" not in pair.fused_optimizer.state_dict()["param_groups"][0]
    checkpoint["param_groups"][0]["bias_correction"] = False
    with pytest.raises(ValueError, match="bias_correction=False"):
        pair.fused_optimizer.load_state_dict(checkpoint)


def test_state_without_step_raises_if_rule_reads_step(backend):
    pair = OptimizerPair("AdamW", backend)
    pair.step(2)
    checkpoint = copy.deepcopy(pair.reference_optimizer.state_dict())
    del checkpoint["state"][1]["step"]
    with pytest.raises(ValueError, match="parameter 1 of group 0 has no 'step'"):
        pair.fused_optimizer.load_state_dict(checkpoint)
    pair.step()
    del pair.fused_optimizer.state[pair.params[1]]["step"]
    with pytest.raises(ValueError, match="parameter 1 of group 0 has no 'step'"):
        pair.fused_optimizer.step()


def select_state_key(p, g, state, group):
    key = "slow" if group["is_slow"] else "fast"
    state[key] = state.get(key, 0.0) + g
    return p - state[key]


def require_momentum(p, g, state, group):
    if group["momentum"] == 0:
        raise NotImplementedError("momentum must be nonzero")
    state["m"] = group["momentum"] * state.get("m", 0.0) + g
    return p - state["m"]


@pytest.mark.parametrize("rule", [select_state_key, require_momentum])
def test_custom_rule_that_depends_on_option_loads_its_own_checkpoint(rule):
    param = torch.zeros(2, device=DEVICE)
    param.grad = torch.ones_like(param)
    source_optimizer, optimizer = (make_rule_optimizer(rule, [param], is_slow=True, momentum=1.0) for _ in range(2))
    source_optimizer.step()
    optimizer.load_state_dict(round_trip_state_dict(source_optimizer))
    optimizer.step()
    assert param.tolist() == [-3, -3]


def test_load_state_dict_accepts_none_and_sparse_momentum_buffers(backend):
    pair = OptimizerPair("SGD", backend)
    pair.step(2)
    pair.reference_optimizer.state[pair.reference_params[0]]["momentum_buffer"] = None
    checkpoint = copy.deepcopy(pair.reference_optimizer.state_dict())
    checkpoint["state"][1]["momentum_buffer"] = checkpoint["state"][1]["momentum_buffer"].to_sparse()
    pair.fused_optimizer.load_state_dict(checkpoint)
    pair.step(2)


@pytest.mark.parametrize(
    ("key", "invalid_value", "message"),
    [
        ("square_avg", torch.zeros(5, 3), r"'square_avg' of parameter 'b': .* got shape \(5, 3\)"),
        ("grad_avg", 0.5, "'grad_avg' of parameter 'b': .* got a float"),
        ("step", torch.zeros(2), "'step' of parameter 'b'"),
    ],
)
def test_load_state_dict_rejects_invalid_entry_without_side_effects(key, invalid_value, message, backend):
    pair = OptimizerPair(
        "RMSprop", backend, make_params([(2,), (3, 5)]), groups=lambda params: list(zip("ab", params, strict=True))
    )
    pair.step()
    checkpoint = copy.deepcopy(pair.fused_optimizer.state_dict())
    checkpoint["state"][1][key] = invalid_value
    checkpoint["param_groups"][0]["lr"] = 9.0
    pair.step()
    with pytest.raises(ValueError, match=message):
        pair.fused_optimizer.load_state_dict(checkpoint)
    pair.step()


def test_load_state_dict_rejects_mismatched_group_size():
    with pytest.raises(ValueError, match="doesn't match the size"):
        fusedopt.SGD(make_params()).load_state_dict(fusedopt.SGD(make_params([(1,)])).state_dict())


def test_state_dict_hooks_receive_complete_state(backend):
    pair = OptimizerPair("RMSprop", backend)
    pair.step()
    optimizer, observed_state_counts = pair.fused_optimizer, []
    optimizer.register_state_dict_post_hook(lambda _, state_dict: {"wrapped": state_dict})
    optimizer.register_load_state_dict_pre_hook(lambda _, state_dict: state_dict["wrapped"])
    optimizer.register_load_state_dict_post_hook(lambda target: observed_state_counts.append(len(target.state)))
    optimizer.load_state_dict(optimizer.state_dict())
    assert observed_state_counts == [len(pair.params)]
    pair.step()


def test_checkpoint_round_trip_preserves_third_party_state_entries():
    (param,) = make_params([(3,)])
    optimizer, slow_weights = fusedopt.SGD([param]), randn((3,))
    optimizer.state[param]["slow_weights"] = slow_weights
    optimizer.state["shared"] = {"k": 2}
    optimizer.load_state_dict(round_trip_state_dict(optimizer))
    assert_equal(optimizer.state[param]["slow_weights"], slow_weights)
    assert optimizer.state["shared"] == {"k": 2}


def test_rmsprop_tf_resumes_timm_checkpoint_and_rejects_caution(backend):
    timm = pytest.importorskip("timm.optim")
    reference_params = make_params()
    reference_optimizer = timm.RMSpropTF(reference_params, momentum=0.9, weight_decay=0.1, decoupled_decay=True)
    set_random_grads(reference_params)
    reference_optimizer.step()
    params = clone_params(reference_params)
    fused_optimizer = fusedopt.RMSpropTF(params, backend=backend)
    fused_optimizer.load_state_dict(round_trip_state_dict(reference_optimizer))
    set_random_grads(params, reference_params)
    fused_optimizer.step()
    reference_optimizer.step()
    assert_close(params, reference_params)
    with pytest.raises(ValueError, match="caution"):
        fused_optimizer.load_state_dict(timm.RMSpropTF(reference_params, caution=True).state_dict())


def test_adagrad_allocates_state_before_first_step():
    (param,) = make_params([(3,)])
    optimizer = fusedopt.Adagrad([param], initial_accumulator_value=0.5)
    optimizer.share_memory()
    expected_state = {0: {"step": torch.tensor(0.0), "sum": torch.full((3,), 0.5, device=DEVICE)}}
    assert_equal(optimizer.state_dict()["state"], expected_state)
    assert optimizer.state[param]["sum"].is_shared()


def test_state_dict_keeps_nonzero_momentum_buffer_after_step_counter_reset(backend):
    pair = OptimizerPair("SGD", backend)
    pair.step()
    pair.fused_optimizer.state[pair.params[0]]["step"].zero_()
    assert "momentum_buffer" in pair.fused_optimizer.state_dict()["state"][0]


@parametrize_optimizers
def test_load_state_dict_accepts_uninitialized_lazy_parameters(name, backend):
    pair = OptimizerPair(name, backend, make_params([(2, 3), (2,)]))
    pair.step()
    lazy_module = torch.nn.LazyLinear(2, device=DEVICE)
    pair.fused_optimizer = getattr(fusedopt, name)(lazy_module.parameters(), backend=backend)
    pair.fused_optimizer.load_state_dict(pair.reference_optimizer.state_dict())
    lazy_module.load_state_dict(dict(zip(["weight", "bias"], pair.params, strict=True)))
    pair.params = list(lazy_module.parameters())
    pair.step()


INCOMPATIBLE_TORCH_CLASSES = [
    torch.optim.Adadelta,
    torch.optim.Adamax,
    torch.optim.NAdam,
    torch.optim.RAdam,
    torch.optim.Rprop,
]


@parametrize_optimizers
@pytest.mark.parametrize("options_by_name", [{}, FULL_OPTIONS], ids=["default_options", "full_options"])
def test_load_state_dict_rejects_checkpoint_of_different_algorithm(name, options_by_name):
    source_optimizers = [
        *map(make_trained_optimizer, INCOMPATIBLE_TORCH_CLASSES),
        fusedopt.ConjugateGradient(make_params([(5,)])),
    ]
    for source_name in FULL_OPTIONS.keys() - {name}:
        source_optimizers += [
            make_trained_optimizer(getattr(library, source_name), **options_by_name.get(source_name, {}))
            for library in (fusedopt, torch.optim)
        ]
    optimizer = make_trained_optimizer(getattr(fusedopt, name), **options_by_name.get(name, {}))
    expected_snapshot, expected_group = take_snapshot(optimizer), dict(optimizer.param_groups[0])
    for source_optimizer in source_optimizers:
        with pytest.raises(ValueError, match="another kind of optimizer"):
            optimizer.load_state_dict(source_optimizer.state_dict())
    assert_equal(take_snapshot(optimizer), expected_snapshot)
    assert optimizer.param_groups[0] == expected_group


@pytest.mark.parametrize(
    ("timm_name", "options", "name"),
    [
        *[(timm_name, {"momentum": 0.9}, "SGD") for timm_name in ("SGDP", "Lars")],
        *[(timm_name, {}, "AdamW") for timm_name in ("AdamP", "Mars", "Muon", "NAdamLegacy")],
        ("SGDP", {"wd_ratio": 0.0}, "SGD"),
        ("SGDW", {"caution": True}, "SGD"),
        ("AdamWLegacy", {"corrected_weight_decay": True}, "AdamW"),
    ],
)
def test_load_state_dict_rejects_unsupported_timm_variants(timm_name, options, name):
    timm_optimizer = make_trained_optimizer(import_class(f"timm.optim.{timm_name}"), lr=0.1, **options)
    optimizer = make_trained_optimizer(getattr(fusedopt, name))
    expected_snapshot, expected_group = take_snapshot(optimizer), dict(optimizer.param_groups[0])
    with pytest.raises(ValueError, match="another kind of optimizer"):
        optimizer.load_state_dict(timm_optimizer.state_dict())
    assert_equal(take_snapshot(optimizer), expected_snapshot)
    assert optimizer.param_groups[0] == expected_group


@pytest.mark.parametrize("source_library", [torch.optim, fusedopt], ids=["torch", "fusedopt"])
@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_load_state_dict_accepts_user_group_keys_that_collide_with_timm_keys(source_library, name):
    source_optimizer = make_trained_optimizer(getattr(source_library, name), lr=0.1)
    source_optimizer.param_groups[0].update(trust_coeff=0.02, caution=True)
    optimizer = make_trained_optimizer(getattr(fusedopt, name))
    optimizer.load_state_dict(source_optimizer.state_dict())
    assert optimizer.param_groups[0]["trust_coeff"] == 0.02
    assert not optimizer.param_groups[0]["decoupled_weight_decay"]


@pytest.mark.parametrize(
    ("timm_name", "options", "name"), [("SGDW", {"momentum": 0.9}, "SGD"), ("AdamWLegacy", {}, "Adam")]
)
def test_timm_checkpoint_resumes_with_decoupled_weight_decay(timm_name, options, name):
    timm_class = import_class(f"timm.optim.{timm_name}")
    reference_optimizer = make_trained_optimizer(timm_class, lr=0.1, weight_decay=0.5, **options)
    reference_params = reference_optimizer.param_groups[0]["params"]
    params = copy.deepcopy(reference_params)
    fused_optimizer = getattr(fusedopt, name)(params)
    fused_optimizer.load_state_dict(reference_optimizer.state_dict())
    for _ in range(2):  # with SGD, coupled and decoupled weight decay first differ at the second step
        set_random_grads(params, reference_params)
        fused_optimizer.step()
        reference_optimizer.step()
    assert_close(params, reference_params)


@pytest.mark.parametrize(("name", "key"), [("RMSprop", "square_avg"), ("Adagrad", "sum"), ("AdamW", "exp_avg_sq")])
def test_load_state_dict_rejects_state_with_step_but_no_second_moment(name, key):
    optimizer = make_trained_optimizer(getattr(fusedopt, name))
    checkpoint = optimizer.state_dict()
    del checkpoint["state"][0][key]
    with pytest.raises(ValueError, match=f"and lacks .*{key}"):
        optimizer.load_state_dict(checkpoint)


def test_load_state_dict_rejects_incomplete_state_without_step():
    lion_checkpoint = {
        "state": {0: {"exp_avg": torch.ones(5)}},
        "param_groups": [{"betas": (0.9, 0.99), "params": [0]}],
    }
    with pytest.raises(ValueError, match=r"and lacks \['exp_avg_sq'\]"):
        fusedopt.AdamW(make_params([(5,)])).load_state_dict(lion_checkpoint)


@pytest.mark.parametrize(("name", "option"), [("SGD", "momentum"), ("RMSprop", "momentum"), ("AdamW", "amsgrad")])
def test_checkpoint_resumes_with_option_enabled_after_last_step(name, option, backend):
    params = make_params([(5,)], torch.bfloat16)
    optimizer = make_trained_optimizer(getattr(fusedopt, name), params, backend=backend)
    optimizer.param_groups[0][option] = 0.5 if option == "momentum" else True
    resumed_params = clone_params(params)
    resumed_optimizer = getattr(fusedopt, name)(resumed_params, backend=backend)
    resumed_optimizer.load_state_dict(round_trip_state_dict(optimizer))
    set_random_grads(params, resumed_params)
    optimizer.step()
    resumed_optimizer.step()
    assert_equal(take_snapshot(resumed_optimizer), take_snapshot(optimizer))


@pytest.mark.parametrize(
    ("source_name", "target_name", "options"),
    [
        ("torch.optim.RMSprop", "fusedopt.RMSpropTF", {}),
        ("stable_baselines3.common.sb2_compat.rmsprop_tf_like.RMSpropTFLike", "fusedopt.RMSpropTF", {}),
        ("timm.optim.RMSpropTF", "fusedopt.RMSprop", {"weight_decay": 0.1, "decoupled_decay": True}),
        ("fusedopt.RMSpropTF", "timm.optim.RMSpropTF", {}),
        ("fusedopt.RMSpropTF", "timm.optim.RMSpropTF", {"weight_decay": 0.1}),
        ("fusedopt.RMSpropTF", "timm.optim.RMSpropTF", {"weight_decay": 0.1, "decoupled_decay": True}),
    ],
)
def test_rmsprop_checkpoint_resumes_source_trajectory_across_variants(source_name, target_name, options, backend):
    source_options, target_options = (
        {"backend": backend} if "fusedopt" in class_name else {} for class_name in (source_name, target_name)
    )
    params = make_params()
    source_optimizer = make_trained_optimizer(
        import_class(source_name), params, momentum=0.9, eps=0.1, **options, **source_options
    )
    resumed_params = clone_params(params)
    target_optimizer = import_class(target_name)(resumed_params, **target_options)
    target_optimizer.load_state_dict(round_trip_state_dict(source_optimizer))
    for _ in range(2):
        set_random_grads(params, resumed_params)
        source_optimizer.step()
        target_optimizer.step()
    assert_close(resumed_params, params)


@parametrize_optimizers
def test_load_state_dict_of_live_state_preserves_tensor_addresses(name, backend):
    def list_state_addresses():
        param_states = pair.fused_optimizer.state.values()
        return [
            tensor.data_ptr() for param_state in param_states for key, tensor in param_state.items() if key != "step"
        ]

    pair = OptimizerPair(name, backend)
    pair.step()
    expected_addresses = list_state_addresses()
    pair.fused_optimizer.load_state_dict(pair.fused_optimizer.state_dict())
    assert list_state_addresses() == expected_addresses
    pair.step()
