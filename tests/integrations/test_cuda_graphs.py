"""CUDA graphs. The host logic of a capture is also tested without a GPU, by patching `transfer.is_capturing`."""

import contextlib
import copy
import gc
import math

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import fusedopt
from fusedopt.backends.triton import Kernel
from fusedopt.tensors import transfer
from tests.support import (
    DEVICE,
    FULL_OPTIONS,
    OptimizerPair,
    assert_close,
    assert_equal,
    compile_as_operator,
    make_params,
    parametrize_optimizers,
    randn,
    set_random_grads,
    take_snapshot,
)


@contextlib.contextmanager
def simulate_capture():
    """Record kernel launches without executing them, and yield a function that replays them."""
    recorded_launches = []

    def replay_launches():
        for kernel, *arguments in recorded_launches:
            kernel.launch(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transfer, "is_capturing", lambda: True)
        patch.setattr(Kernel, "launch", lambda *arguments: recorded_launches.append(arguments))
        yield replay_launches


@pytest.mark.parametrize("options", [{}, {"momentum": 0.9}], ids=["no_momentum", "momentum"])
def test_capture_requires_warm_up_step(options):
    params = make_params()
    set_random_grads(params)
    optimizer = fusedopt.SGD(params, backend="triton", **options)
    snapshot = take_snapshot(optimizer)
    with simulate_capture(), pytest.raises(RuntimeError, match="warm-up step"):
        optimizer.step()
    assert_equal(take_snapshot(optimizer), snapshot)


def test_capture_rejects_torch_backend_and_cpu_tensor_lr():
    pair = OptimizerPair("SGD", "torch")
    pair.step()
    with simulate_capture(), pytest.raises(RuntimeError, match="capture requires backend='triton'"):
        pair.fused_optimizer.step()
    pair.fused_optimizer.param_groups[0]["lr"] = torch.tensor(0.1)
    with simulate_capture(), pytest.raises(RuntimeError, match="CPU tensor"):
        pair.fused_optimizer.step()
    pair.check_parity()


def test_captured_launch_stays_valid_after_eager_steps_and_load_state_dict(launches):
    pair = OptimizerPair("RMSprop", "triton")
    pair.step()
    state_dicts = [copy.deepcopy(optimizer.state_dict()) for optimizer, _ in pair.get_optimizers_and_params()]
    set_random_grads(pair.params)
    static_grads = [p.grad for p in pair.params]
    with simulate_capture() as replay_launches:
        pair.fused_optimizer.step()
    pair.fused_optimizer.param_groups[0]["lr"] = pair.reference_optimizer.param_groups[0]["lr"] = 0.5
    pair.fused_optimizer.load_state_dict(pair.fused_optimizer.state_dict() | {"state": state_dicts[0]["state"]})
    pair.step(2, skip=(1,))
    for (optimizer, _), state_dict in zip(pair.get_optimizers_and_params(), state_dicts, strict=True):
        optimizer.load_state_dict(state_dict)

    for reference, grad in zip(pair.reference_params, static_grads, strict=True):
        reference.grad = grad.clone()
    replay_launches()
    pair.reference_optimizer.step()
    pair.check_parity()
    assert launches == ["update"] * 4


def capture_step(optimizer, params):
    set_random_grads(params)  # allocates the gradients at new addresses, as a backward pass would
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    return graph


@pytest.mark.gpu
@parametrize_optimizers
def test_graph_replay_applies_current_lr_clipping_and_nonfinite_skip(name, launches):
    pair = OptimizerPair(name, "auto", max_grad_norm=2.0)
    lr_tensor = pair.fused_optimizer.param_groups[0]["lr"] = torch.full((), 0.0, device=DEVICE)
    set_random_grads(pair.params)
    pair.params[0].grad.fill_(math.nan)
    pair.fused_optimizer.step()  # the NaN skips this warm-up step, so a replay makes the first update
    graph = capture_step(pair.fused_optimizer, pair.params)
    for lr, grad_factor in [(0.1, 1.0), (0.05, math.inf), (0.02, 0.001), (0.03, 1.0)]:
        for param, reference in zip(pair.params, pair.reference_params, strict=True):
            reference.grad = param.grad.copy_(grad_factor * randn(param.shape)).clone()
        pair.reference_optimizer.param_groups[0]["lr"] = lr
        lr_tensor.fill_(lr)
        graph.replay()
        if (expected_norm := clip_grad_norm_(pair.reference_params, 2.0)).isfinite():
            pair.reference_optimizer.step()
            torch.testing.assert_close(pair.fused_optimizer.grad_norm, expected_norm)
        pair.check_parity()
    assert launches == ["squares", "clip", "update"] * 2


@pytest.mark.gpu
def test_graph_replay_matches_eager_stochastic_rounding_after_load_state_dict(launches):
    eager_params, graph_params = (make_params(dtype=torch.bfloat16) for _ in range(2))
    eager_optimizer = fusedopt.RMSprop(eager_params, **FULL_OPTIONS["RMSprop"])
    graph_optimizer = fusedopt.RMSprop(graph_params, **FULL_OPTIONS["RMSprop"])
    for optimizer, params in [(eager_optimizer, eager_params), (graph_optimizer, graph_params)]:
        set_random_grads(params)
        optimizer.step()
    captures = [(capture_step(graph_optimizer, graph_params), [p.grad for p in graph_params]) for _ in range(2)]
    graph_optimizer.load_state_dict(eager_optimizer.state_dict())
    torch._foreach_copy_([p.detach() for p in graph_params], [p.detach() for p in eager_params])
    for graph, static_grads in captures * 2:
        set_random_grads(eager_params)
        torch._foreach_copy_(static_grads, [p.grad for p in eager_params])
        eager_optimizer.step()
        graph.replay()
    assert_equal(take_snapshot(graph_optimizer), take_snapshot(eager_optimizer))
    assert len(launches) == 8


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "options"), [("SGD", {}), ("AdamW", {"max_grad_norm": 1e6})])
def test_graph_stays_valid_after_optimizer_is_deleted(name, options, launches):
    pair = OptimizerPair(name, "auto", options={"lr": 0.1}, **options)
    pair.step()
    graph, retained_objects = capture_step(pair.fused_optimizer, pair.params), []
    if not hasattr(graph, "get_currently_capturing_graph"):  # with torch 2.11, the caller must keep the state alive
        retained_objects.append(pair.fused_optimizer.state)
    del pair.fused_optimizer
    gc.collect()
    # These allocations reuse any freed memory, so a use after free reads or overwrites their values.
    sentinels = [torch.full((64,), -1, device=DEVICE) for _ in range(500)]
    sentinels += [torch.full((64,), -1).pin_memory() for _ in range(50)]
    for param, reference in zip(pair.params, pair.reference_params, strict=True):
        reference.grad = param.grad.clone()
    for _ in range(2):
        graph.replay()
        pair.reference_optimizer.step()
    assert_close(pair.params, pair.reference_params)
    assert all((sentinel == -1).all() for sentinel in sentinels)


@pytest.mark.gpu
def test_graph_replay_reads_tensor_betas_after_load_state_dict(launches):
    pair = OptimizerPair("AdamW", "auto")
    betas = tuple(torch.tensor([0.8, 0.9], dtype=torch.float64, device=DEVICE))
    pair.fused_optimizer.param_groups[0]["betas"] = betas
    pair.step()
    graph = capture_step(pair.fused_optimizer, pair.params)
    for param, reference in zip(pair.params, pair.reference_params, strict=True):
        reference.grad = param.grad.clone()
    pair.reference_optimizer.param_groups[0]["betas"] = (0.5, 0.6)
    pair.fused_optimizer.load_state_dict(pair.reference_optimizer.state_dict())
    assert pair.fused_optimizer.param_groups[0]["betas"] is betas
    for _ in range(3):
        graph.replay()
        pair.reference_optimizer.step()
    pair.check_parity()


@pytest.mark.gpu
@parametrize_optimizers
def test_compiled_step_in_reduce_overhead_mode_matches_torch(name, launches):
    torch.compiler.reset()
    pair = OptimizerPair(name, "auto", max_grad_norm=2.0)
    lr_tensor = pair.fused_optimizer.param_groups[0]["lr"] = torch.full((), 0.0, device=DEVICE)
    compiled_step = compile_as_operator(pair.fused_optimizer.step, mode="reduce-overhead", fullgraph=True)
    for lr in (0.1, 0.05, 0.02, 0.03, 0.01):
        set_random_grads(pair.params, pair.reference_params)
        pair.reference_optimizer.param_groups[0]["lr"] = lr
        lr_tensor.fill_(lr)
        compiled_step()
        clip_grad_norm_(pair.reference_params, 2.0)
        pair.reference_optimizer.step()
        pair.check_parity()
    assert launches.count("update") == 5


def make_captured_optimizer(params, make_groups=list, **options):
    """Return an optimizer that has run one warm-up step and one step in a simulated capture."""
    optimizer = fusedopt.Adagrad(make_groups(params), backend="triton", **options)
    set_random_grads(params)
    optimizer.step()
    with simulate_capture():
        optimizer.step()
    return optimizer


def test_eager_step_after_capture_reuses_step_and_grad_norm_tensors():
    params = make_params()
    optimizer = make_captured_optimizer(params, max_grad_norm=1.0)
    step_tensor, norm_tensor = optimizer.state[params[0]]["step"], optimizer.grad_norm
    optimizer.param_groups[0]["lr_decay"] = 0.1
    set_random_grads(params)
    optimizer.step()
    assert optimizer.state[params[0]]["step"] is step_tensor
    assert optimizer.grad_norm is norm_tensor
    torch.testing.assert_close(norm_tensor, torch.nn.utils.get_total_norm([p.grad for p in params]))
    optimizer.add_param_group({"params": make_params()})
    with pytest.warns(UserWarning, match="must not be replayed"):
        optimizer.step()


def test_load_state_dict_after_capture_rejects_different_lrs_for_shared_tensor():
    optimizer = make_captured_optimizer(make_params(), lambda params: [{"params": [p]} for p in params])
    state_dict, lr_tensor = optimizer.state_dict(), torch.tensor(0.5, device=DEVICE)
    state_dict["param_groups"][1]["lr"] = 0.25
    for group in optimizer.param_groups:
        group["lr"] = lr_tensor
    with pytest.raises(ValueError, match="groups differ in lr"):
        optimizer.load_state_dict(state_dict)
    assert lr_tensor == 0.5
