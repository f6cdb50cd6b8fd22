"""The CPU kernel: memory bounds, threading, older instruction sets, forked processes, and the fallback without LLVM."""

import random
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import fusedopt
from fusedopt_kernels.cpu import threads
from fusedopt_kernels.cpu.kernel import TILE_SIZE
from fusedopt_kernels.cpu.loops import LANE_COUNT
from tests.support import FULL_OPTIONS, assert_equal, run_python

STORAGE_FORMATS = [
    (torch.float32, {"max_grad_norm": 1.0}),
    (torch.float64, {}),
    (torch.bfloat16, {"max_grad_norm": 1.0}),
    (torch.bfloat16, {"rounding": "master"}),
    (torch.float16, {"state_dtype": torch.float16, "eps": 0.1}),
]
parametrize_storage_formats = pytest.mark.parametrize(("dtype", "options"), STORAGE_FORMATS, ids=str)
GUARD_BYTE = 0xA5


@pytest.fixture(autouse=True)
def restore_thread_count(cpu_calls):
    original_thread_count = torch.get_num_threads()
    yield
    torch.set_num_threads(original_thread_count)


def run_adamw_steps(params, options, relocate_tensor=lambda tensor: tensor):
    """Run two steps, and replace each gradient and state tensor by the result of `relocate_tensor`."""
    torch.manual_seed(1)
    opt = fusedopt.AdamW(params, backend="cpu", **FULL_OPTIONS["AdamW"] | options)
    for _ in range(2):
        for p in params:
            p.grad = relocate_tensor(torch.randn_like(p))
        opt.step()
        for param_state in opt.state.values():
            param_state.update({key: relocate_tensor(value) for key, value in param_state.items()})
    return params, list(opt.state.values()), opt.grad_norm


@parametrize_storage_formats
@pytest.mark.parametrize("seed", range(3))
def test_misaligned_tensors_of_any_length_give_equal_bits_and_write_in_bounds(dtype, options, seed, cpu_calls):
    rng, allocations = random.Random(seed), []

    def copy_between_guard_bytes(tensor):
        start, nbytes = 256 + tensor.itemsize * rng.randrange(64), tensor.nbytes
        buffer = torch.full((start + nbytes + 256,), GUARD_BYTE, dtype=torch.uint8)
        allocations.append((buffer, start, nbytes))
        return buffer[start : start + nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)

    lengths = [*range(4 * LANE_COUNT + 2), *(k * TILE_SIZE + rng.randint(-LANE_COUNT, LANE_COUNT) for k in (1, 1, 2))]
    params = [torch.randn(length).to(dtype) for length in lengths]
    actual = run_adamw_steps(list(map(copy_between_guard_bytes, params)), options, copy_between_guard_bytes)
    assert_equal(actual, run_adamw_steps(params, options))
    assert all(
        (buffer[:start] == GUARD_BYTE).all() and (buffer[start + nbytes :] == GUARD_BYTE).all()
        for buffer, start, nbytes in allocations
    )
    assert cpu_calls


def test_kernel_does_not_read_past_end_of_tensor():
    """Each tensor ends at the start of a guard page, so an out-of-bounds read is a segmentation fault."""
    script = """
import ctypes, mmap, torch, fusedopt
def allocate_before_guard_page(numel, dtype):
    memory = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    page = torch.frombuffer(memory, dtype=dtype, count=mmap.PAGESIZE // dtype.itemsize).fill_(1)
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(page.data_ptr() + mmap.PAGESIZE), mmap.PAGESIZE, 0)
    return page[-numel:]
dtypes = torch.float32, torch.bfloat16
params = [allocate_before_guard_page(numel, dtype) for numel in range(1, 40) for dtype in dtypes]
for p in params:
    p.grad = allocate_before_guard_page(len(p), p.dtype)
fusedopt.SGD(params, lr=0.5, max_grad_norm=1e9, backend="cpu").step()
print(torch.cat(params).unique().tolist())
"""
    assert run_python("-c", script) == "[0.5]\n"


@parametrize_storage_formats
@pytest.mark.parametrize("thread_pool", ["openmp", "executor"])
def test_step_is_bitwise_independent_of_thread_count(dtype, options, thread_pool, monkeypatch):
    used_thread_counts, get_parallel_runner = [], threads.get_parallel_runner

    def get_recording_runner(library_path, pid):
        # A different process ID simulates a fork, after which a `ThreadPoolExecutor` replaces OpenMP.
        run_parallel = get_parallel_runner(library_path, pid if thread_pool == "openmp" else -1)

        def record_and_run(kernel_address, params_address, thread_count):
            used_thread_counts.append(thread_count)
            run_parallel(kernel_address, params_address, thread_count)

        return record_and_run

    monkeypatch.setattr(threads, "get_parallel_runner", get_recording_runner)
    params = [torch.randn(numel).to(dtype) for numel in (5 * TILE_SIZE + 3, *range(1, 300, 7), 3 * TILE_SIZE)]
    results = []
    for thread_count in (1, 2, 5):
        torch.set_num_threads(thread_count)
        results.append(run_adamw_steps([p.clone() for p in params], options))
    assert_equal(results[1:], results[:1] * 2)
    assert set(used_thread_counts) == {2, 5}


@pytest.mark.parametrize("thread_pool", ["openmp", "executor"])
def test_every_thread_uses_denormal_mode_of_caller(thread_pool, monkeypatch):
    if thread_pool == "executor":
        monkeypatch.setattr(threads, "get_parallel_runner", partial(get_runner_after_fork, threads.get_parallel_runner))
    torch.set_num_threads(2)
    param, nonzero_counts = torch.zeros(1 << 22), []
    param.grad = torch.full_like(param, 1e-19)
    for flushes_denormals in (False, True, True, True, False):  # the first step starts the threads
        opt = fusedopt.Adam([param], backend="cpu")
        torch.set_flush_denormal(flushes_denormals)
        try:
            opt.step()
        finally:
            torch.set_flush_denormal(False)
        nonzero_counts.append(opt.state[param]["exp_avg_sq"].view(torch.int32).count_nonzero())
    assert nonzero_counts == [len(param), 0, 0, 0, len(param)]


def get_runner_after_fork(get_parallel_runner, library_path, pid):
    return get_parallel_runner(library_path, -1)


@pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD")
@pytest.mark.slow
def test_kernel_runs_on_threads_of_preloaded_openmp_runtime(tmp_path):
    """A copy of torch's runtime under another soname is a second runtime, which replaces the first."""
    library_path = next(word for word in Path("/proc/self/maps").read_text().split() if "/libgomp" in word)
    (preloaded_path := tmp_path / "libcopy.so").write_bytes(
        Path(library_path).read_bytes().replace(b"libgomp", b"libcopy")
    )
    script = """
import os, torch, fusedopt
torch.set_num_threads(3)
param = torch.ones(1 << 20).exp()  # starts torch's threads
param.grad, thread_ids = param.clone(), set(os.listdir("/proc/self/task"))
fusedopt.SGD([param], lr=1.0, backend="cpu").step()
print(param.count_nonzero().item(), len(set(os.listdir("/proc/self/task")) - thread_ids))
"""
    assert run_python("-c", script, env={"LD_PRELOAD": str(preloaded_path), "CUDA_VISIBLE_DEVICES": ""}) == "0 0\n"


def test_cg_is_bitwise_independent_of_thread_count():
    b, diagonal, solutions = torch.randn(7 * TILE_SIZE + 5), 1 + torch.rand(7 * TILE_SIZE + 5), []
    for thread_count in (1, 3):
        torch.set_num_threads(thread_count)
        solutions.append(fusedopt.linalg.cg(diagonal.mul, b, iterations=4, backend="cpu").solution)
    assert_equal(*solutions)


@pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs x86 with AVX2")
@pytest.mark.parametrize(
    ("cpu_name", "features"), [("haswell", "+avx2,+fma,-avx512f,-f16c"), ("x86-64", "-avx,-fma,-f16c,-sse4.1")]
)
@pytest.mark.slow
@pytest.mark.latest_only
def test_conversion_tests_pass_when_compiled_for_older_processors(cpu_name, features):
    script = f"""
import sys, pytest
from fusedopt_kernels.cpu import llvm
llvm.get_host_processor = lambda: llvm.Processor({cpu_name!r}, {features!r})
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "-m", "conversions and cpu_backend and not slow"]))
"""
    assert " passed" in run_python("-c", script, env={"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"})


@pytest.mark.parametrize("import_time", ["before_fork", "after_fork"])
@pytest.mark.slow
def test_step_does_not_deadlock_in_fork_of_process_that_used_openmp(import_time):
    """Each tensor is below torch's grain size, so torch cannot deadlock. Their total size makes the step parallel."""
    script = f"""
import os, signal, torch
torch.set_num_threads(2)
def is_step_correct():
    import fusedopt
    params = [torch.ones(1000) for _ in range(100)]
    for p in params:
        p.grad = torch.ones(1000)
    fusedopt.SGD(params, lr=0.5, backend="cpu").step()
    return all((p == 0.5).all() for p in params)
assert is_step_correct() if {import_time == "before_fork"} else torch.ones(1 << 20).exp().all()
if not os.fork():
    signal.alarm(200)
    os._exit(7 * is_step_correct())
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert run_python("-c", script, env={"CUDA_VISIBLE_DEVICES": ""}) == "7\n"


def test_step_without_llvmlite_falls_back_to_eager_and_detects_dtype_change():
    script = """
import sys
sys.modules["llvmlite"] = None
import pytest, torch, fusedopt
p = torch.ones(3)
p.grad = torch.ones(3)
(opt := fusedopt.SGD([p], lr=0.5, momentum=0.5)).step()
print(p.tolist(), opt.explain().splitlines()[-1])
p.data, p.grad = p.data.double(), None
p.grad = torch.ones_like(p)
opt.step()
print(p.tolist(), opt.state[p]["momentum_buffer"].dtype)
with pytest.raises(RuntimeError, match="llvmlite is not installed"):
    fusedopt.SGD([p], backend="cpu").step()
"""
    stdout = run_python("-c", script)
    assert "[0.5, 0.5, 0.5] Not fused (llvmlite is not installed)" in stdout
    assert "[-0.25, -0.25, -0.25] torch.float64" in stdout
