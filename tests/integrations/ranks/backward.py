"""Compares `step_in_backward` with `backward(); step(); zero_grad()` under the same distributed wrapper."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import fusedopt
from fusedopt.tensors import torch_internals
from tests.support import DEVICE, FULL_OPTIONS, assert_close, assert_equal
from tests.support.backward import apply_gate_without_grad

from .models import (
    LOCAL_BATCH,
    WORLD_SIZE,
    compute_loss,
    gather_weights,
    get_mesh,
    is_equal_on_all_ranks,
    make_model,
    parallelize_model,
    train_model,
)


def shard_layers(model, mesh_ndim=1, **fsdp_options):
    """Apply `fully_shard` to each layer that has parameters, and then to `model`."""
    for module in (*(layer for layer in model if list(layer.parameters())), model):
        fully_shard(module, mesh=get_mesh(mesh_ndim), **fsdp_options)
    return model


def is_updated(param):
    """Inside the block, return whether the `.grad` of `param` raises."""
    try:
        assert param.grad is None or param.grad.shape == param.shape
    except RuntimeError:
        return True
    return False


def check_step_parity(
    model_factory, before_step=lambda model: None, batch_shard=LOCAL_BATCH, bucket_bytes=0, **options
):
    """Train one model with `step_in_backward` and another with `step()`, and assert that their weights are equal.

    Returns:
        The first model, and the number of its parameters that were updated during the last backward pass.
    """
    model, reference_model = model_factory(), model_factory()
    optimizer = fusedopt.AdamW(model.parameters(), **FULL_OPTIONS["AdamW"], **options)
    reference_optimizer = fusedopt.AdamW(reference_model.parameters(), **FULL_OPTIONS["AdamW"], **options)
    for step in range(2):
        before_step(model)
        before_step(reference_model)
        with optimizer.step_in_backward(model, bucket_bytes=bucket_bytes):
            compute_loss(model, step, batch_shard).backward()
            updated_count = sum(map(is_updated, model.parameters()))
        compute_loss(reference_model, step, batch_shard).backward()
        reference_optimizer.step()
        reference_optimizer.zero_grad()
    assert_equal(gather_weights(model), gather_weights(reference_model))
    return model, updated_count


def test_fsdp_step_in_backward_matches_regular_step_and_single_process(backend):
    model, updated_count = check_step_parity(lambda: shard_layers(make_model()), backend=backend)
    assert updated_count >= 4
    reference_model = make_model()
    train_model(reference_model, torch.optim.AdamW(reference_model.parameters(), **FULL_OPTIONS["AdamW"]), range(2))
    assert_close(gather_weights(model), gather_weights(reference_model))


@pytest.mark.parametrize(
    "fsdp_options",
    [
        {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)},
        {"offload_policy": CPUOffloadPolicy(pin_memory=DEVICE.type == "cuda")},
        {"reshard_after_forward": False},
    ],
    ids=["mixed_precision", "cpu_offload", "no_reshard"],
)
def test_step_in_backward_supports_fsdp_policies(fsdp_options):
    _, updated_count = check_step_parity(lambda: shard_layers(make_model(torch.float32), **fsdp_options))
    assert updated_count >= 4


@pytest.mark.parametrize("has_all_reduce_hook", [False, True])
def test_step_in_backward_supports_buckets_that_span_fsdp_modules(has_all_reduce_hook):
    """On a GPU, such a bucket is updated on another stream than the one that allocated its gradients."""

    def make_sharded_model():
        model = LayerReuseModel()
        for layer in model if has_all_reduce_hook else ():
            layer.set_all_reduce_hook(lambda output: None)
        return model

    _, updated_count = check_step_parity(make_sharded_model, bucket_bytes=200 // WORLD_SIZE)
    assert updated_count >= 3


@pytest.mark.parametrize("mesh_ndim", [1, 2], ids=["fsdp", "hsdp"])
def test_sharded_gradients_are_freed_during_backward(mesh_ndim):
    def record_live_buffers(param):
        live_counts.append(sum(ref() is not None for ref in storage_refs))
        storage_refs.append(weakref.ref(param.grad.to_local().untyped_storage()))

    model = shard_layers(nn.Sequential(*(nn.Linear(6, 6, bias=False) for _ in range(12))).to(DEVICE), mesh_ndim)
    storage_refs, live_counts = [], []
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(record_live_buffers)
    with fusedopt.SGD(model.parameters()).step_in_backward(model, bucket_bytes=0):
        compute_loss(model, 0, LOCAL_BATCH).backward()
    assert len(live_counts) == 12
    assert max(live_counts) <= 3


@pytest.mark.parametrize("async_op", [False, True])
def test_all_reduce_in_post_accumulate_hook_matches_single_process(async_op):
    def reduce_grad(param):
        handles.append(dist.all_reduce(param.grad.div_(WORLD_SIZE), async_op=async_op))

    model, reference_model, handles = make_model(), make_model(), []
    optimizer = fusedopt.AdamW(model.parameters(), **FULL_OPTIONS["AdamW"])
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(reduce_grad)
    for step in range(3):
        with optimizer.step_in_backward(model, bucket_bytes=0):
            compute_loss(model, step, LOCAL_BATCH).backward()
            updated_count = sum(map(is_updated, model.parameters()))
            while async_op and handles:
                handles.pop().wait()
    assert updated_count == 0 if async_op else updated_count >= 4
    assert is_equal_on_all_ranks(model.parameters())
    train_model(reference_model, torch.optim.AdamW(reference_model.parameters(), **FULL_OPTIONS["AdamW"]), range(3))
    assert_close(gather_weights(model), gather_weights(reference_model))


def test_all_reduce_after_backward_inside_context_raises():
    model = make_model()
    context = fusedopt.SGD(model.parameters()).step_in_backward(model, bucket_bytes=0)
    with pytest.warns(RuntimeWarning, match="partial"), pytest.raises(RuntimeError, match="was accessed"), context:  # noqa: PT012, PT031
        compute_loss(model, 0, LOCAL_BATCH).backward()
        for grad in [p.grad for p in model.parameters() if p.grad is not None]:
            dist.all_reduce(grad)


def accumulate_grads(model):
    compute_loss(model, 9, LOCAL_BATCH).backward()


def accumulate_grads_without_sync(model):
    model.set_requires_gradient_sync(False)
    accumulate_grads(model)
    model.set_requires_gradient_sync(True)


def accumulate_grads_without_all_reduce(model):
    model.set_requires_all_reduce(False)
    accumulate_grads(model)
    model.set_requires_all_reduce(True)


@pytest.mark.parametrize(
    ("before_step", "mesh_ndim"),
    [(accumulate_grads, 1), (accumulate_grads_without_sync, 1), (accumulate_grads_without_all_reduce, 2)],
    ids=["with_sync", "without_sync", "hsdp_without_all_reduce"],
)
def test_step_in_backward_supports_fsdp_gradient_accumulation(before_step, mesh_ndim):
    _, updated_count = check_step_parity(lambda: shard_layers(make_model(), mesh_ndim), before_step)
    assert updated_count >= 4


@pytest.mark.parametrize(
    "before_step", [lambda model: None, accumulate_grads_without_sync], ids=["no_accumulation", "accumulation"]
)
@pytest.mark.parametrize("layer_indices", [(0, 1, 2, 1, 3), (0, 1, 2, 0, 3)], ids=["inner_layer", "first_layer"])
def test_step_in_backward_supports_fsdp_module_called_twice(layer_indices, before_step):
    class RepeatedLayerModel(nn.Sequential):
        def forward(self, x):
            for i in layer_indices:
                x = self[i](x).tanh()
            return x

    def make_sharded_model():
        torch.manual_seed(0)
        return shard_layers(RepeatedLayerModel(*(nn.Linear(6, 6) for _ in range(4))).to(DEVICE))

    _, updated_count = check_step_parity(make_sharded_model, before_step)
    assert updated_count >= 2


class LayerReuseModel(nn.Sequential):
    """Calls `reuse_layer(self[3], x)` after layer 0. Backward reaches that call after it has processed layer 3."""

    def __init__(self, reuse_layer=lambda layer, x: x):
        torch.manual_seed(0)
        super().__init__(nn.Linear(6, 5), nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 5))
        self.reuse_layer = reuse_layer
        shard_layers(self.to(DEVICE))

    def forward(self, x):
        x = self.reuse_layer(self[3], self[0](x).tanh())
        return self[3](self[2](self[1](x).tanh()).tanh())


def make_hook_registrar(read_weight):
    """Return a `reuse_layer` function, which registers a gradient hook that calls `read_weight(layer.weight)`."""

    def register_read_hook(layer, x):
        x.register_hook(lambda grad: grad * read_weight(layer.weight))
        return x

    return register_read_hook


def get_param_and_shard_types(params):
    return [(type(p), type(torch_internals.get_local_tensor(p))) for p in params]


@pytest.mark.parametrize(
    "reuse_layer",
    [
        lambda layer, x: checkpoint(apply_gate_without_grad, layer, x, use_reentrant=False),
        make_hook_registrar(lambda weight: weight.full_tensor().sum()),
        make_hook_registrar(lambda weight: weight.to_local().sum()),
        make_hook_registrar(lambda weight: weight.to_local().cpu().numpy().sum()),
        make_hook_registrar(lambda weight: weight.norm().full_tensor()),
    ],
    ids=["recomputation", "full_tensor", "to_local", "numpy", "dtensor_operation"],
)
def test_sharded_weight_read_outside_graph_raises_once_and_then_defers_updates(reuse_layer):
    model = LayerReuseModel(reuse_layer)
    optimizer, params = fusedopt.SGD(model.named_parameters()), list(model.parameters())
    original_types = get_param_and_shard_types(params)
    warning_pattern = r"resume from a checkpoint\.$" if hasattr(model, "reset_iter_state") else "reset_iter_state"
    with (
        pytest.warns(RuntimeWarning, match=warning_pattern),
        pytest.raises(RuntimeError, match=r"read parameter '3\.(weight|bias)' after"),
        optimizer.step_in_backward(model, bucket_bytes=0),
    ):
        compute_loss(model, 0, LOCAL_BATCH).backward()
    assert get_param_and_shard_types(params) == original_types
    assert is_equal_on_all_ranks([torch.ones(3, device=DEVICE)])  # fails if a rank has an unmatched collective
    if hasattr(model, "reset_iter_state"):
        reference_model = LayerReuseModel(reuse_layer)
        reference_model.load_state_dict(model.state_dict())
        with pytest.warns(UserWarning, match="keeps all gradients"), optimizer.step_in_backward(model, bucket_bytes=0):
            compute_loss(model, 1, LOCAL_BATCH).backward()
        compute_loss(reference_model, 1, LOCAL_BATCH).backward()
        torch.optim.SGD(reference_model.parameters()).step()
        assert_close(gather_weights(model), gather_weights(reference_model))


def get_local_weight(layer):
    with torch.no_grad():
        return layer.weight.to_local()


@pytest.mark.parametrize(
    "get_weight",
    [get_local_weight, lambda layer: get_local_weight(layer).detach(), lambda layer: layer.weight.full_tensor()],
    ids=["local_shard", "detached_shard", "full_tensor"],
)
def test_sharded_weight_used_outside_its_module_is_deferred(get_weight):
    def reuse_layer(layer, x):
        return x + (x[:, None] * get_weight(layer)).sum(1)

    _, baseline_count = check_step_parity(LayerReuseModel)
    _, updated_count = check_step_parity(lambda: LayerReuseModel(reuse_layer))
    assert updated_count == baseline_count - 1


def test_fsdp_prefetch_after_no_grad_forward_does_not_trigger_read_barrier():
    """FSDP2's prefetch order includes the `no_grad` forward pass, so it all-gathers an updated but unused layer."""

    @torch.no_grad()
    def evaluate_model(model):
        compute_loss(model, 9, LOCAL_BATCH)

    _, baseline_count = check_step_parity(lambda: shard_layers(make_model()))
    _, updated_count = check_step_parity(lambda: shard_layers(make_model()), evaluate_model)
    assert updated_count == baseline_count


@pytest.mark.parametrize("bucket_bytes", [45, 65, 100])
def test_ranks_with_uneven_shards_update_same_params(bucket_bytes):
    """Otherwise a read barrier could raise on one rank, while the other ranks block in a collective."""
    model = LayerReuseModel()
    with fusedopt.SGD(model.parameters()).step_in_backward(model, bucket_bytes=bucket_bytes):
        compute_loss(model, 0, LOCAL_BATCH).backward()
        updated_mask = torch.tensor(list(map(is_updated, model.parameters())))
    assert updated_mask.any()
    assert is_equal_on_all_ranks([updated_mask])


@pytest.mark.parametrize("foreach", [None, True])
def test_clip_grad_norm_on_dtensors_inside_context_raises(foreach):
    model = shard_layers(make_model())
    context = fusedopt.SGD(model.parameters()).step_in_backward(model, bucket_bytes=0)
    with pytest.warns(RuntimeWarning, match="partial"), pytest.raises(RuntimeError, match="was accessed"), context:  # noqa: PT012, PT031
        compute_loss(model, 0, LOCAL_BATCH).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3, foreach=foreach)


def test_step_in_backward_supports_fsdp_activation_checkpointing():
    def make_checkpointed_model():
        model = make_model()
        apply_activation_checkpointing(model, check_fn=lambda layer: isinstance(layer, nn.Linear | nn.LayerNorm))
        return shard_layers(model)

    _, updated_count = check_step_parity(make_checkpointed_model)
    assert updated_count >= 2


@pytest.mark.parametrize("strategy", ["tp", "fsdp+tp"])
def test_step_in_backward_supports_tensor_parallelism(strategy):
    def make_parallel_model():
        model = make_model()
        parallelize_model(model, strategy)
        return model

    check_step_parity(make_parallel_model, batch_shard=parallelize_model(make_model(), strategy))


@pytest.mark.parametrize(
    "get_model_argument",
    [lambda ddp: ddp, lambda ddp: ddp.module, torch.compile, nn.Sequential],
    ids=["wrapper", "inner_module", "compiled_wrapper", "parent_module"],
)
def test_step_in_backward_rejects_ddp(get_model_argument):
    ddp, unwrapped_model = DistributedDataParallel(make_model()), make_model()
    optimizer = fusedopt.SGD(ddp.parameters())
    with (
        pytest.raises(RuntimeError, match="DistributedDataParallel"),
        optimizer.step_in_backward(get_model_argument(ddp)),
    ):
        pytest.fail("__enter__ did not raise under DistributedDataParallel")
    with fusedopt.SGD(unwrapped_model.parameters()).step_in_backward(unwrapped_model):
        compute_loss(unwrapped_model, 0).backward()


def test_step_in_backward_uses_reduced_gradients_if_gc_freeze_hides_ddp():
    ddp, reference_model = type("CustomDDP", (DistributedDataParallel,), {})(make_model()), make_model()
    optimizer = fusedopt.SGD(ddp.parameters(), **FULL_OPTIONS["SGD"])
    gc.freeze()
    try:
        with pytest.raises(RuntimeError, match="DistributedDataParallel"), optimizer.step_in_backward(ddp):
            pytest.fail("__enter__ did not raise under DistributedDataParallel")
        for step in range(2):
            with optimizer.step_in_backward(ddp.module, bucket_bytes=0):
                compute_loss(ddp, step, LOCAL_BATCH).backward()
    finally:
        gc.unfreeze()
    train_model(reference_model, torch.optim.SGD(reference_model.parameters(), **FULL_OPTIONS["SGD"]), range(2))
    assert_close(gather_weights(ddp), gather_weights(reference_model))


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_step_in_backward_rejects_fsdp1(use_orig_params):
    model = FullyShardedDataParallel(make_model(), device_id=DEVICE, use_orig_params=use_orig_params)
    optimizer = fusedopt.SGD(model.parameters())
    with pytest.raises(RuntimeError, match="FullyShardedDataParallel"), optimizer.step_in_backward(model.module):
        pytest.fail("__enter__ did not raise under FullyShardedDataParallel")
