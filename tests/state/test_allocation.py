"""State tensors behave as ordinary tensors: memory ownership, threads, processes, and torch's tracing tools."""

import gc
import threading
import weakref

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.fx.experimental.proxy_tensor import make_fx

import fusedopt
from tests.support import (
    DEVICE,
    FULL_OPTIONS,
    OptimizerPair,
    assert_equal,
    clone_params,
    make_params,
    parametrize_optimizers,
    run_python,
    set_random_grads,
)


def list_state_tensors(optimizer):
    return [tensor for param_state in optimizer.state.values() for tensor in param_state.values()]


@parametrize_optimizers
@pytest.mark.parametrize("operation", ["delete", "replace"])
def test_state_tensor_owns_its_storage_and_frees_it_on_removal(name, operation, backend):
    pair = OptimizerPair(name, backend, make_params([(3000,), (8,)]))
    pair.step(2)
    state, large_param = pair.fused_optimizer.state, pair.params[0]
    storages = [(tensor.untyped_storage(), tensor.nbytes) for tensor in list_state_tensors(pair.fused_optimizer)]
    assert all(storage.resizable() and storage.nbytes() == nbytes for storage, nbytes in storages)
    storage_refs = [weakref.ref(tensor.untyped_storage()) for tensor in state[large_param].values()]
    del storages
    if operation == "delete":
        del state[large_param]
    else:
        state[large_param].update({key: tensor.clone() for key, tensor in state[large_param].items()})
    gc.collect()
    assert [storage_ref() for storage_ref in storage_refs] == [None] * len(storage_refs)


@parametrize_optimizers
def test_state_can_be_offloaded_by_resizing_its_storage(name, backend):
    pair = OptimizerPair(name, backend)
    pair.step(2)
    state_tensors = list_state_tensors(pair.fused_optimizer)
    host_copies = [tensor.to("cpu", copy=True) for tensor in state_tensors]
    for tensor in state_tensors:
        tensor.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has no memory"):
        pair.fused_optimizer.step()
    for tensor, host_copy in zip(state_tensors, host_copies, strict=True):
        tensor.untyped_storage().resize_(tensor.nbytes)
        tensor.copy_(host_copy)
    pair.step(2)


def measure_state_bytes(library, name, device, **options):
    """Return the number of bytes that `MemTracker` attributes to optimizer state after one step."""
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Linear(256, 256)).to(device)
    optimizer = getattr(library, name)(model.parameters(), **FULL_OPTIONS[name], **options)
    tracker = MemTracker()
    tracker.track_external(model, optimizer)
    with tracker:
        model(torch.ones(1, 256, device=device)).sum().backward()
        optimizer.step()
    bytes_by_category = tracker.get_tracker_snapshot()[device]
    return next(nbytes for category, nbytes in bytes_by_category.items() if getattr(category, "name", "") == "OPT")


@parametrize_optimizers
def test_mem_tracker_reports_same_state_size_as_for_torch(name, backend):
    state_bytes = measure_state_bytes(fusedopt, name, DEVICE, backend=backend)
    assert state_bytes == pytest.approx(measure_state_bytes(torch.optim, name, DEVICE), rel=0.01)


@parametrize_optimizers
@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_fake_tensor_state_has_same_shapes_and_dtypes_as_real_state(name, options, dtype):
    def collect_state_metadata():
        params = make_params(dtype=dtype)
        optimizer = getattr(fusedopt, name)(params, **FULL_OPTIONS[name], **options, rounding="master")
        for _ in range(12):
            set_random_grads(params)
            optimizer.step()
        return [
            {key: (tensor.shape, tensor.dtype) for key, tensor in param_state.items()}
            for param_state in optimizer.state.values()
        ]

    with FakeTensorMode():
        fake_metadata = collect_state_metadata()
    assert fake_metadata == collect_state_metadata()


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_step_is_thread_safe(max_grad_norm, auto_backend):
    params = [torch.full((50,), float(index), device=DEVICE) for index in range(8)]
    initial_params = clone_params(params)
    optimizer = fusedopt.RMSprop(params, lr=0, max_grad_norm=max_grad_norm, backend=auto_backend)
    set_random_grads([param.requires_grad_() for param in params])
    threads = [threading.Thread(target=lambda: [optimizer.step() for _ in range(10)]) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_equal(params, initial_params)
    assert [int(param_state["step"]) for param_state in optimizer.state.values()] == [30] * 8


HOGWILD_SCRIPT = """
import multiprocessing, torch, fusedopt
torch.set_num_threads(1)

def train_in_forked_workers(name, is_sparse, **options):
    params = [torch.zeros(16, 4).share_memory_().requires_grad_() for _ in range(1 if is_sparse else 200)]
    optimizer = getattr(fusedopt, name)(params, **options)
    if hasattr(optimizer, "share_memory"):
        optimizer.share_memory()

    def run_worker():
        for param in params:
            param.grad = torch.ones(16, 4).to_sparse(1) if is_sparse else torch.ones(16, 4)
        for _ in range(100):
            optimizer.step()

    workers = [multiprocessing.get_context("fork").Process(target=run_worker) for _ in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0, 0]
    return params, optimizer
"""


@pytest.mark.parametrize(("kernel", "is_sparse"), [("cpu", False), ("torch", False), ("auto", True)])
@pytest.mark.slow
def test_hogwild_workers_preserve_concurrent_updates(kernel, is_sparse):
    """The thresholds are below the 200 steps taken because, as in torch, a data race can lose an update."""
    script = f"""{HOGWILD_SCRIPT}
params, _ = train_in_forked_workers("SGD", {is_sparse}, lr=1.0, backend={kernel!r})
_, optimizer = train_in_forked_workers("Adagrad", {is_sparse}, lr_decay=0.1, backend={kernel!r})
step_counters = [param_state["step"] for param_state in optimizer.state.values()]
print(-torch.stack(params).mean().item(), torch.stack(step_counters).mean().item())
"""
    output = run_python("-c", script, env={"CUDA_VISIBLE_DEVICES": ""})
    mean_update_count, mean_step_count = map(float, output.split())
    assert mean_update_count > 0.85 * 200
    assert mean_step_count > 0.7 * 200


def test_shared_memory_state_is_updated_in_place_and_never_converted():
    """A3C implementations assign state in shared memory before the first step."""
    param = torch.ones(4).share_memory_()
    param.grad = torch.ones(4)
    optimizer = fusedopt.Adam([param])
    shared_state = {"step": torch.zeros(1), "exp_avg": torch.zeros(4), "exp_avg_sq": torch.zeros(4)}
    optimizer.state[param].update({key: tensor.share_memory_() for key, tensor in shared_state.items()})
    optimizer.step()
    assert all(optimizer.state[param][key] is tensor and tensor.all() for key, tensor in shared_state.items())
    optimizer.state[param]["step"] = torch.tensor(1).share_memory_()
    with pytest.raises(ValueError, match="shared between processes"):
        optimizer.step()


@parametrize_optimizers
@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_graph_contains_parameter_update(name, pre_dispatch):
    def run_two_steps(library, param, grad):
        param = param.clone()
        param.grad = grad
        optimizer = getattr(library, name)([param], **FULL_OPTIONS[name])
        optimizer.step()
        optimizer.step()
        return param

    example_inputs, inputs = torch.randn(2, 2, 5, device=DEVICE)
    trace = make_fx(lambda param, grad: run_two_steps(fusedopt, param, grad), pre_dispatch=pre_dispatch)
    graph_module = trace(*example_inputs)
    torch.testing.assert_close(graph_module(*inputs), run_two_steps(torch.optim, *inputs))


def test_share_memory_shares_int8_state_and_master_bits():
    param = torch.zeros(40, dtype=torch.bfloat16, requires_grad=True)
    (optimizer := fusedopt.Adagrad([param], state_dtype="int8", rounding="master")).share_memory()
    shared_keys = {key for key, tensor in optimizer.state[param].items() if tensor.is_shared()}
    assert shared_keys == {"master_bits", "sum_codes", "sum_scales", "step"}
