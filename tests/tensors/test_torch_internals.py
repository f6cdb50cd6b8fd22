"""The behaviour of the private torch APIs that `fusedopt/tensors/torch_internals.py` wraps."""

import re

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd.function import once_differentiable
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint

import fusedopt
from fusedopt.tensors import torch_internals
from tests.support import DEVICE, ROOT, make_params, run_python


def test_private_torch_apis_are_used_only_in_torch_internals():
    pattern = r"torch(\.\w+)*\._[a-zA-Z]|from torch[\w.]* import .*\b_[a-z]|\._(local_tensor|spec|cdata)\b"
    file_names = {path.name for path in (ROOT / "fusedopt").rglob("*.py") if re.search(pattern, path.read_text())}
    assert file_names == {"torch_internals.py"}


def test_distributed_accessors_read_fsdp1_fsdp2_and_dtensor_attributes():
    script = """
import torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from fusedopt.tensors import torch_internals
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
for use_orig_params in (False, True):
    module = torch.nn.Linear(2, 2)
    model = FullyShardedDataParallel(module, device_id=torch.device("cpu"), use_orig_params=use_orig_params)
    assert all(map(torch_internals.is_fsdp1_flattened, model.parameters()))
assert not torch_internals.is_fsdp1_flattened(torch.nn.Linear(2, 2).weight)
x = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (1,)), [Shard(0)])
assert torch_internals.get_local_tensor(x).data_ptr() == x.to_local().data_ptr()
assert torch_internals.get_dtensor_spec(x).placements == x.placements
layer = fully_shard(torch.nn.Linear(2, 2, bias=False), mesh=x.device_mesh)
weight, nodes = layer.weight, [layer(torch.ones(2, requires_grad=True)).grad_fn]
for node in nodes:
    nodes += [child for child, _ in node.next_functions if child]
fsdp_node = next(node for node in nodes if type(node) is torch_internals.get_fsdp_node_type())
((sharded, unsharded, flat_buffers),) = torch_internals.get_fsdp_params(fsdp_node)
expected_addresses = [torch_internals.get_local_tensor(weight).data_ptr(), unsharded.data_ptr()]
assert [buffer.data_ptr() for buffer in flat_buffers] == expected_addresses
assert sharded is weight and any(getattr(node, "variable", None) is unsharded for node in nodes)
print(torch_internals.make_dtensor_like(torch.ones(4).double(), x).full_tensor().dtype)
"""
    assert "torch.float64" in run_python("-c", script, env={"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"})


def test_is_error_node_detects_once_differentiable():
    class Square(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * x)
        backward = staticmethod(once_differentiable(lambda ctx, grad: 2 * grad))

    x = torch.ones(2, requires_grad=True)
    (grad,) = torch.autograd.grad(Square.apply(x), x, torch.ones(2, requires_grad=True), create_graph=True)
    assert torch_internals.is_error_node(grad.grad_fn)
    assert not torch_internals.is_error_node((2 * x).grad_fn)


def test_is_in_backward_is_true_only_during_backward():
    x, results_in_hook = torch.ones((), requires_grad=True), []
    x.register_post_accumulate_grad_hook(lambda _: results_in_hook.append(torch_internals.is_in_backward()))
    (2 * x).backward()
    assert (results_in_hook, torch_internals.is_in_backward()) == ([True], False)


def test_backward_calls_engine_entry_point_with_expected_arguments(monkeypatch):
    x, calls = torch.ones((), requires_grad=True), []
    monkeypatch.setattr(
        torch.autograd, torch_internals.ENGINE_ENTRY_POINT, lambda *args, **kwargs: calls.append((args, kwargs))
    )
    y, grad_output = 2 * x, torch.ones(())
    y.backward(grad_output, retain_graph=True, inputs=[x])
    assert calls[0][0] == ((y,), (grad_output,), True, False, (x,))
    assert calls[0][1]["accumulate_grad"]


def test_autograd_node_accessors_return_sequence_numbers_and_saved_tensors():
    def get_saved_tensors(output):
        return list(torch_internals.iterate_saved_tensors(output.grad_fn))

    x, factor = torch.ones(2, requires_grad=True), torch.tensor(3.0)
    product = x * factor
    sine = checkpoint(torch.sin, product, use_reentrant=False)
    assert type(product.grad_fn.next_functions[0][0]) is torch_internals.AccumulateGrad
    assert torch_internals.get_sequence_number(product.grad_fn) < torch_internals.get_sequence_number(sine.grad_fn)
    assert torch_internals.get_right_factor(product.grad_fn) is factor
    assert [(saved.data, saved.unpack_hook) for saved in get_saved_tensors(product)] == [(factor, None)]
    assert [callable(saved.unpack_hook) for saved in get_saved_tensors(sine)] == [True]
    sine.sum().backward()
    assert not get_saved_tensors(product) + get_saved_tensors(sine)


def test_tensor_accessors_return_use_counts_view_base_version_hooks_and_sparse_size():
    x, calls = torch.ones(2, requires_grad=True), []
    tensor_use_count, storage_use_count = torch_internals.get_use_counts(x)
    alias = x.data
    assert torch_internals.get_use_counts(x) == (tensor_use_count, storage_use_count + 1)
    assert (torch_internals.get_view_base(alias), torch_internals.get_view_base(alias[1:]) is alias) == (None, True)
    assert torch_internals.get_version(alias) < torch_internals.get_version(alias.add_(1))
    torch_internals.get_post_accumulate_hooks(x)["key"] = calls.append
    loss = x.sum()
    assert torch_internals.get_use_counts(x)[0] > tensor_use_count
    loss.backward()
    assert len(calls) == 1
    assert torch_internals.get_sparse_nbytes(torch.eye(3).to_sparse()) == 3 * (2 * 8 + 4)


def test_is_compiled_autograd_enabled_is_true_only_inside_context():
    from torch._dynamo import compiled_autograd

    with compiled_autograd._enable(lambda graph: graph):
        assert torch_internals.is_compiled_autograd_enabled()
    assert not torch_internals.is_compiled_autograd_enabled()


def test_storage_predicates_detect_zero_functorch_and_fake_tensors():
    def compute_loss(x):
        assert not torch_internals.has_own_storage(x)
        return x.sum()

    assert torch_internals.has_own_storage(torch.ones(2))
    assert not torch_internals.has_own_storage(torch._efficientzerotensor(2))
    torch.func.grad(compute_loss)(torch.ones(2))
    with FakeTensorMode():
        assert torch_internals.is_dataless(torch.ones(2))
    assert not torch_internals.is_dataless(torch.ones(2))


@pytest.mark.parametrize("register_hook", [register_optimizer_step_pre_hook, register_optimizer_step_post_hook])
@pytest.mark.parametrize("overrides_step", [False, True])
def test_global_step_hook_is_called_once_per_step(register_hook, overrides_step):
    class SGDSubclass(fusedopt.SGD):
        def step(self):
            return super().step()

    opt, calls = (SGDSubclass if overrides_step else fusedopt.SGD)(make_params()), []
    with register_hook(lambda *_: calls.append(1)):
        opt.step()
        assert torch_internals.has_step_pre_hooks(opt) == (register_hook is register_optimizer_step_pre_hook)
    assert calls == [1]


@pytest.mark.skipif(DEVICE.type == "cuda", reason="the profiler would stay attached to the GPU")
def test_profiler_records_step_event():
    opt = fusedopt.SGD(make_params())
    with torch.profiler.profile() as profile:
        opt.step()
    assert "Optimizer.step#SGD.step" in {event.name for event in profile.events()}
