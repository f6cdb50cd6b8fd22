"""Compares training with DTensor parameters to torch.optim in a single process on full batches."""

import functools
import math
import types

import pytest
import torch
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import fusedopt
from tests.support import (
    DEVICE,
    FULL_OPTIONS,
    assert_close,
    assert_equal,
    compile_as_operator,
    parametrize_optimizers,
    randn,
)

from .models import (
    LOCAL_BATCH,
    RANK,
    WORLD_SIZE,
    compute_loss,
    gather_tensor,
    gather_weights,
    get_mesh,
    make_model,
    parallelize_model,
    train_model,
)


@pytest.mark.parametrize(
    ("strategy", "name", "max_grad_norm"),
    [
        *(("fsdp", name, None) for name in FULL_OPTIONS),
        ("fsdp", "RMSprop", 0.1),
        ("hsdp", "SGD", 0.1),
        ("tp", "Adagrad", 0.1),
        ("fsdp+tp", "RMSprop", 0.1),
    ],
)
def test_sharded_training_matches_single_process(strategy, name, max_grad_norm, backend):
    model, reference_model = make_model(), make_model()
    batch_shard = parallelize_model(model, strategy)
    options = FULL_OPTIONS[name]
    optimizer = getattr(fusedopt, name)(model.parameters(), **options, max_grad_norm=max_grad_norm, backend=backend)
    reference_optimizer = getattr(torch.optim, name)(reference_model.parameters(), **options)
    train_model(model, optimizer, range(3), batch_shard)
    expected_norm = train_model(reference_model, reference_optimizer, range(3), max_grad_norm=max_grad_norm)
    assert_close(gather_weights(model), gather_weights(reference_model))
    torch.testing.assert_close(optimizer.grad_norm, expected_norm)
    for param, reference_param in zip(model.parameters(), reference_model.parameters(), strict=True):
        state, reference_state = optimizer.state[param], reference_optimizer.state[reference_param]
        for key in reference_state.keys() - {"step"}:
            assert getattr(state[key], "placements", None) == getattr(param, "placements", None)
            assert_close([gather_tensor(state[key])], [reference_state[key]])


@pytest.mark.parametrize(
    ("strategy", "compiler"), [("fsdp", "inductor"), ("fsdp", "aot_eager"), ("tp", "aot_eager")], ids=str
)
def test_compiled_step_of_dtensors_has_no_graph_break(strategy, compiler):
    model, reference_model = make_model(), make_model()
    batch_shard = parallelize_model(model, strategy)
    optimizer = fusedopt.RMSprop(model.parameters(), **FULL_OPTIONS["RMSprop"], max_grad_norm=0.1)
    reference_optimizer = torch.optim.RMSprop(reference_model.parameters(), **FULL_OPTIONS["RMSprop"])
    torch.compiler.reset()
    compiled_step = compile_as_operator(optimizer.step, fullgraph=True, backend=compiler)
    trainer = types.SimpleNamespace(step=compiled_step, zero_grad=optimizer.zero_grad)
    train_model(model, trainer, range(3), batch_shard)
    expected_norm = train_model(reference_model, reference_optimizer, range(3), max_grad_norm=0.1)
    assert_close(gather_weights(model), gather_weights(reference_model))
    torch.testing.assert_close(optimizer.grad_norm, expected_norm)


@pytest.mark.parametrize("compiler", ["inductor", "aot_eager"])
def test_compiled_graph_reads_dtensor_around_step_with_partial_gradient(compiler):
    weight, grad = randn((5, 3)), randn((5, 3))
    param = torch.nn.Parameter(distribute_tensor(weight.clone(), get_mesh(), [Shard(0)]))
    param.grad = DTensor.from_local(grad / WORLD_SIZE, get_mesh(), [Partial()])
    optimizer = fusedopt.SGD([param], lr=0.5)

    def compute_step_delta():
        old_weight = param.detach().clone()
        optimizer.step()
        return param.detach() - old_weight

    torch.compiler.reset()
    delta = torch.compile(compute_step_delta, fullgraph=True, backend=compiler)()
    assert_close([gather_tensor(delta), gather_tensor(param)], [-grad / 2, weight - grad / 2])


@pytest.mark.parametrize(
    "fsdp_options",
    [
        {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)},
        {"offload_policy": CPUOffloadPolicy(pin_memory=DEVICE.type == "cuda")},
    ],
    ids=["mixed_precision", "cpu_offload"],
)
def test_fsdp_training_with_policy_matches_torch(fsdp_options, launches, cpu_calls):
    weight_lists = []
    for make_optimizer in (functools.partial(fusedopt.SGD, max_grad_norm=1e3), torch.optim.SGD):
        model = make_model(torch.float32)
        batch_shard = parallelize_model(model, "fsdp", **fsdp_options)
        optimizer = make_optimizer(model.parameters(), **FULL_OPTIONS["SGD"])
        train_model(model, optimizer, range(2), batch_shard)
        assert all(optimizer.state[p]["momentum_buffer"].device == p.device for p in model.parameters())
        weight_lists.append(gather_weights(model))
    assert_close(*weight_lists)
    assert (bool(launches), bool(cpu_calls)) == (model[0].weight.is_cuda, model[0].weight.is_cpu)


def test_clipped_step_supports_mixed_placements_and_partial_gradients(backend, monkeypatch):
    placement_lists = [[Shard(0)], [Shard(1)], [Replicate()], None]
    reference_params = [randn((5, 3), torch.float64) for _ in placement_lists]
    params = [
        distribute_tensor(reference.clone(), get_mesh(), placements) if placements else reference.clone()
        for reference, placements in zip(reference_params, placement_lists, strict=True)
    ]
    for param, reference in zip(params, reference_params, strict=True):
        reference.grad = randn((5, 3), torch.float64)
        if isinstance(param, DTensor):
            partial_grad = reference.grad * (RANK + 1) / sum(range(WORLD_SIZE + 1))
            param.grad = DTensor.from_local(partial_grad, get_mesh(), [Partial()])
        else:
            param.grad = reference.grad.clone()
    optimizer = fusedopt.SGD(params, lr=1.0, max_grad_norm=0.5, backend=backend)
    all_reduce_sizes, all_reduce = [], torch.distributed.all_reduce

    def record_all_reduce(tensor, **kwargs):
        all_reduce_sizes.append(len(tensor))
        return all_reduce(tensor, **kwargs)

    monkeypatch.setattr(torch.distributed, "all_reduce", record_all_reduce)
    versions = [p._version for p in params]
    optimizer.step()
    torch.testing.assert_close(optimizer.grad_norm, torch.nn.utils.clip_grad_norm_(reference_params, 0.5))
    torch.optim.SGD(reference_params, lr=1.0).step()
    assert_close(map(gather_tensor, params), reference_params)
    assert all_reduce_sizes == [2]
    assert params[0].grad.placements == (Partial(),)
    assert all(p._version > version for p, version in zip(params, versions, strict=True))


@pytest.mark.parametrize("strategy", ["fsdp", "hsdp"])
@pytest.mark.parametrize("detector", ["grad_norm", "found_inf"])
def test_nonfinite_gradient_on_one_rank_skips_step_on_all_ranks(strategy, detector, backend):
    model = make_model()
    batch_shard = parallelize_model(model, strategy)
    optimizer = fusedopt.RMSprop(
        model.parameters(), max_grad_norm=1.0 if detector == "grad_norm" else None, fused=True, backend=backend
    )
    initial_weights = gather_weights(model)
    compute_loss(model, 0, batch_shard).backward()
    if detector == "found_inf":
        optimizer.found_inf = torch.tensor(float(RANK == WORLD_SIZE - 1), device=DEVICE)
    elif RANK == WORLD_SIZE - 1:
        model[0].weight.grad.to_local()[0, 0] = math.nan
    optimizer.step()
    assert_equal(gather_weights(model), initial_weights)
    assert all(state["step"] == 0 for state in optimizer.state.values())
    assert detector == "found_inf" or not optimizer.grad_norm.isfinite()


def test_rank_without_gradients_participates_in_norm_reduction(backend):
    sharded_param = distribute_tensor(torch.zeros(4 * WORLD_SIZE), get_mesh(), [Shard(0)])
    local_param = torch.zeros(1, device=DEVICE)
    optimizer = fusedopt.SGD([sharded_param, local_param], max_grad_norm=1.0, backend=backend)
    grad = distribute_tensor(torch.ones(4 * WORLD_SIZE), get_mesh(), [Shard(0)])
    for active_rank_count in (1, WORLD_SIZE):
        sharded_param.grad = grad if RANK < active_rank_count else None
        optimizer.step()
        assert optimizer.grad_norm.item() == pytest.approx(2 * math.sqrt(active_rank_count))


@parametrize_optimizers
def test_sharded_master_weights_match_fp32_step(name, backend):
    fp32_model, bf16_model = make_model(torch.float32), make_model(torch.bfloat16)
    parallelize_model(bf16_model, "fsdp")
    options = {**FULL_OPTIONS[name], "backend": backend, "state_dtype": torch.float32}
    optimizer = getattr(fusedopt, name)(bf16_model.parameters(), rounding="master", **options)
    for param, fp32_param in zip(bf16_model.parameters(), fp32_model.parameters(), strict=True):
        optimizer.set_master_weight(param, fp32_param)
        fp32_param.grad = torch.randn_like(fp32_param).bfloat16().float()
        param.grad = distribute_tensor(fp32_param.grad.bfloat16(), param.device_mesh, param.placements)
    optimizer.step()
    getattr(fusedopt, name)(fp32_model.parameters(), **options).step()
    master_weights = [gather_tensor(optimizer.master_weight(p)) for p in bf16_model.parameters()]
    assert_close(master_weights, gather_weights(fp32_model))


def step_conjugate_gradient(model):
    fusedopt.ConjugateGradient(model.parameters()).step(lambda: (compute_loss(model, 0), compute_loss(model, 1)))


@pytest.mark.parametrize("use_orig_params", [False, True])
@pytest.mark.filterwarnings("ignore:.*FSDP")
def test_fsdp1_supports_step_but_not_clipping_or_conjugate_gradient(use_orig_params, backend):
    model = FullyShardedDataParallel(make_model(), device_id=DEVICE, use_orig_params=use_orig_params)
    reference_model = make_model()
    with pytest.raises(ValueError, match="only this rank's shard"):
        train_model(model, fusedopt.SGD(model.parameters(), max_grad_norm=1.0), [0], LOCAL_BATCH)
    with pytest.raises(TypeError, match="sharded by FSDP"):
        step_conjugate_gradient(model)
    train_model(model, fusedopt.RMSprop(model.parameters(), backend=backend), range(3), LOCAL_BATCH)
    train_model(reference_model, torch.optim.RMSprop(reference_model.parameters()), range(3))
    torch.testing.assert_close(compute_loss(model, 9), compute_loss(reference_model, 9))


def test_rowwise_adagrad_supports_row_shards_and_rejects_column_shards(backend):
    model, reference_model = make_model(), make_model()
    batch_shard = parallelize_model(model, "fsdp")
    optimizer = fusedopt.RowWiseAdagrad(model.parameters(), backend=backend)
    reference_optimizer = fusedopt.RowWiseAdagrad(reference_model.parameters(), backend=backend)
    train_model(model, optimizer, range(2), batch_shard)
    train_model(reference_model, reference_optimizer, range(2))
    assert_close(gather_weights(model), gather_weights(reference_model))
    optimizer.load_state_dict(reference_optimizer.state_dict())
    expected_sum = reference_optimizer.state[reference_model[0].weight]["sum"].cpu()
    assert_equal(gather_tensor(optimizer.state[model[0].weight]["sum"]), expected_sum)

    parallelize_model(tp_model := make_model(), "tp")
    with pytest.raises(ValueError, match="sharded within its rows"):
        train_model(tp_model, fusedopt.RowWiseAdagrad(tp_model.parameters()), [0])


def test_conjugate_gradient_rejects_dtensor_params():
    model = make_model()
    parallelize_model(model, "fsdp")
    with pytest.raises(TypeError, match=r"parameter 0 of group 0.*DTensor"):
        step_conjugate_gradient(model)
