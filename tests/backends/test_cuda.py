"""Behaviour that needs a CUDA device to test: streams, synchronization, data races and memory allocation."""

import contextlib
import warnings

import pytest
import torch

import fusedopt
from tests.support import (
    FULL_OPTIONS,
    OptimizerPair,
    assert_equal,
    clone_params,
    make_params,
    parametrize_optimizers,
    set_random_grads,
)

pytestmark = pytest.mark.gpu


@contextlib.contextmanager
def forbid_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@parametrize_optimizers
@pytest.mark.huge
def test_step_on_large_grid_matches_torch(name, backend):
    OptimizerPair(name, backend, make_params([(3000, 1001), (1 << 22,), *[(257,)] * 500], torch.float64)).step(3)


@parametrize_optimizers
@pytest.mark.rehearsal
def test_step_does_not_synchronize(name, launches):
    params = make_params()
    opt = getattr(fusedopt, name)(params, **FULL_OPTIONS[name])
    set_random_grads(params, skip=(2,))  # the state of parameter 2 is initialized inside the loop
    opt.step()
    for skip, lr in [((), 0.5), ((1,), torch.full((), 0.1, device="cuda")), ((), 0.2)]:
        set_random_grads(params, skip=skip)
        opt.param_groups[0]["lr"] = lr
        with forbid_synchronization():
            opt.step()
    assert len(launches) == 4


@parametrize_optimizers
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_step_with_clipping_and_grad_scaler_does_not_synchronize(name, dtype, launches):
    params = make_params(dtype=dtype)
    opt = getattr(fusedopt, name)(params, max_grad_norm=1.0, fused=True, **FULL_OPTIONS[name])
    scaler = torch.amp.GradScaler(enabled=dtype is torch.float32)
    for make_context in (contextlib.nullcontext, forbid_synchronization, forbid_synchronization):
        opt.zero_grad()
        scaler.scale(sum(p.sum() for p in params)).backward()
        with make_context():
            scaler.step(opt)
            scaler.update()
    assert launches == ["squares", "clip", "update"] * 3


@parametrize_optimizers
def test_steps_with_default_device_and_eager_fallback_do_not_synchronize(name, launches):
    """The first step is checked too. The strided view is not dense, so it uses the eager backend."""
    params = make_params(dtype=torch.bfloat16)
    params.append(torch.nn.Parameter(params[1].detach().clone()[:, ::2]))
    with torch.device("cuda"):
        opt = getattr(fusedopt, name)(params, max_grad_norm=1.0, **FULL_OPTIONS[name])
        for _ in range(12):
            set_random_grads(params)
            with forbid_synchronization():
                opt.step()
    assert launches.count("update") == 12


@parametrize_optimizers
def test_state_dict_round_trip_synchronizes_at_most_twice(name, recwarn):
    params = make_params([(4,)] * 50)
    opt = getattr(fusedopt, name)(params, **FULL_OPTIONS[name])
    set_random_grads(params)
    opt.step()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        warnings.simplefilter("always")
        opt.load_state_dict(opt.state_dict())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert 1 <= sum("called a synchronizing" in str(warning.message) for warning in recwarn) <= 2


def set_skewed_sparse_grads(tables, nnz):
    """Set COO gradients with log-uniform row indices, so that a few rows have most of the `nnz` nonzeros."""
    for table in tables:
        row_indices = (len(table) ** torch.rand(nnz, device="cuda")).long() - 1
        values = torch.randn(nnz, table.shape[1], dtype=table.dtype, device="cuda")
        table.grad = torch.sparse_coo_tensor(row_indices[None], values, table.shape)


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "RowWiseAdagrad"])
@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0}, {"state_dtype": "int8"}], ids=str)
def test_sparse_step_does_not_synchronize(name, options, launches):
    tables = make_params([(50, 32), (9, 32), (20, 5 + 27 * ("state_dtype" in options))])
    opt = getattr(fusedopt, name)(tables, **options)
    for nnz in (40, 0, 3):
        set_skewed_sparse_grads(tables, nnz)
        with forbid_synchronization():
            opt.step()
    assert "chunks" in launches


@pytest.mark.huge
def test_sparse_step_on_large_grid_is_deterministic_and_matches_torch(launches):
    initial_tables = make_params([(100_000, 128), (1000, 128)], torch.float64)
    set_skewed_sparse_grads(initial_tables, 200_000)
    results = []
    for library in (fusedopt, fusedopt, torch.optim):
        results.append(tables := clone_params(initial_tables))
        for table, initial_table in zip(tables, initial_tables, strict=True):
            table.grad = initial_table.grad
        library.Adagrad(tables, initial_accumulator_value=1.0).step()
    assert_equal(results[0], results[1])
    torch.testing.assert_close(results[0], results[2])
    assert launches.count("update") == 2


@pytest.mark.huge
def test_int8_state_on_large_grid_matches_eager_backend(launches):
    """A data race between the loads and the store of a block scale would make the states differ."""
    params = make_params([(3000, 1001), (1 << 22,)])
    reference_params = clone_params(params)
    optimizers = [
        fusedopt.SGD(param_list, momentum=0.5, state_dtype="int8", backend=backend)
        for param_list, backend in ((params, "triton"), (reference_params, "torch"))
    ]
    for _ in range(3):
        set_random_grads(params, reference_params)
        for opt in optimizers:
            opt.step()
    assert_equal(list(optimizers[0].state.values()), list(optimizers[1].state.values()))
    assert len(launches) == 3


def test_cuda_graph_replay_of_sparse_step_matches_torch():
    (table,) = make_params([(30, 8)])
    (reference_table,) = clone_params([table])
    fused_optimizer = fusedopt.Adagrad([table], 0.1, lr_decay=0.1)
    reference_optimizer = torch.optim.Adagrad([reference_table], 0.1, lr_decay=0.1)
    set_skewed_sparse_grads([table], 40)
    reference_table.grad = table.grad
    fused_optimizer.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        fused_optimizer.step()
    reference_optimizer.step()
    for _ in range(2):
        table.grad._indices().random_(30)
        graph.replay()
        reference_optimizer.step()
    torch.testing.assert_close(table, reference_table)


def test_state_tensor_supports_record_stream():
    (p,) = make_params([(1 << 18,)])
    set_random_grads([p])
    (opt := fusedopt.RMSprop([p])).step()
    opt.state[p]["square_avg"].record_stream(torch.cuda.Stream())
    stats_before = torch.cuda.memory_stats()
    del opt.state[p]["square_avg"]
    stats_after = torch.cuda.memory_stats()
    assert stats_after["allocated_bytes.all.current"] == stats_before["allocated_bytes.all.current"] - p.nbytes
    # The freed block stays active until the allocator has seen the recorded stream's event complete.
    assert stats_after["active_bytes.all.current"] == stats_before["active_bytes.all.current"]


@pytest.mark.huge
def test_grad_norm_on_large_grid_is_deterministic_and_matches_fp64(launches):
    params = make_params([(20_000_003,), (4096,), (77,)])
    set_random_grads(params)
    opt, norms = fusedopt.SGD(params, max_grad_norm=1.0), set()
    for _ in range(20):
        opt.step()
        norms.add(opt.grad_norm.item())
    assert list(norms) == pytest.approx([torch.cat([p.grad for p in params]).double().norm().item()], rel=1e-6)
    assert len(launches) == 60


def test_queued_steps_use_their_own_gradient_and_lr(launches):
    """The host must not overwrite the `dynamic_args` of a launch before the device has read them."""
    (p,) = make_params([(8,)], torch.float64)
    opt, expected = fusedopt.SGD([p]), p.detach() - sum(k * k for k in range(50))
    p.grad = torch.zeros_like(p)
    opt.step()
    torch.cuda._sleep(500_000_000)
    grads = []
    for k in range(50):
        p.grad, opt.param_groups[0]["lr"] = torch.full_like(p, k), k
        grads.append(p.grad)
        opt.step()
    torch.testing.assert_close(p.detach(), expected)
    assert len(launches) == 51


def test_step_runs_on_current_stream(backend):
    pair = OptimizerPair("RMSprop", backend)
    pair.step(3)
    side_stream = torch.cuda.Stream()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        torch.cuda._sleep(200_000_000)  # a launch on another stream would run before the gradients are written
        pair.step(2)


@parametrize_optimizers
def test_steady_state_step_allocates_less_than_64_kib(name, launches):
    params = make_params([(1 << 24,)])
    opt = getattr(fusedopt, name)(params, **FULL_OPTIONS[name])
    set_random_grads(params)
    opt.step()
    set_random_grads(params)
    torch.cuda.reset_peak_memory_stats()
    baseline_bytes = torch.cuda.memory_allocated()
    opt.step()
    assert torch.cuda.max_memory_allocated() - baseline_bytes < 1 << 16
    assert len(launches) == 2


@pytest.mark.huge
def test_step_updates_tensor_whose_numel_exceeds_int32(launches):
    params = [torch.full((numel,), 3.0, dtype=torch.bfloat16, device="cuda") for numel in (2**31 + 4101, 1000)]
    for p in params:
        p.grad = torch.full_like(p, 4.0)
    fusedopt.SGD(params, lr=0.5).step()
    assert [tuple(map(float, p.aminmax())) for p in params] == [(1.0, 1.0)] * 2
    assert launches == ["update"]


@pytest.mark.huge
def test_cg_on_large_grid_is_deterministic_and_solves_diagonal_system(launches):
    b = [torch.randn(numel, device="cuda") for numel in (20_000_003, 4096, 77)]
    diagonals = [1 + torch.rand_like(tensor) for tensor in b]
    results = [fusedopt.linalg.cg(lambda v: torch._foreach_mul(v, diagonals), b, iterations=30) for _ in range(10)]
    torch.testing.assert_close(results[0].solution, list(torch._foreach_div(b, diagonals)), rtol=1e-3, atol=1e-4)
    for result in results[1:]:
        assert_equal(result.solution, results[0].solution)
    assert len(launches) <= 10 * (1 + 3 * (results[0].iterations + 1))


def test_cg_does_not_synchronize_between_matvec_calls(launches):
    diagonal, calls = torch.linspace(1, 100, 1000, device="cuda"), []

    def apply_matrix(v):
        calls.append(1)
        torch.cuda.set_sync_debug_mode("error" if len(calls) < 10 else "default")
        return diagonal * v

    try:
        assert fusedopt.linalg.cg(apply_matrix, torch.ones_like(diagonal)).iterations == 10
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(launches) == 31
