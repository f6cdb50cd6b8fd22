"""Execution of a kernel on several threads."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from .llvm import compile_function, wrap_function

KernelFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
PF_FORKNOEXEC = 0x40
"""Linux sets this flag in `/proc/self/stat` for a process that has forked and not called exec."""

_IMPORT_PID = os.getpid()

# A task is the kernel's address, its argument, and a `fenv_t`, which has at most 64 bytes on any platform.
_EMPTY_TASK = array("q", bytes(16 + 64))

# `set_flush_denormal` changes only the calling thread, and with work stealing any thread may process a tile. So every
# worker runs the kernel in the caller's floating-point environment.
_TASK_SOURCE = """
define void @capture_environment(i64* %task) {
  %environment = getelementptr i64, i64* %task, i64 2
  call i32 @fegetenv(i64* %environment)
  ret void
}
define void @run_task(i64* %task) {
  %kernel_address = load i64, i64* %task
  %kernel = inttoptr i64 %kernel_address to void (i64)*
  %params_ptr = getelementptr i64, i64* %task, i64 1
  %params = load i64, i64* %params_ptr
  %caller_environment = getelementptr i64, i64* %task, i64 2
  %own_environment = alloca i64, i64 8, align 16
  call i32 @fegetenv(i64* %own_environment)
  call i32 @fesetenv(i64* %caller_environment)
  call void %kernel(i64 %params)
  call i32 @fesetenv(i64* %own_environment)
  ret void
}
declare i32 @fegetenv(i64*)
declare i32 @fesetenv(i64*)
"""


@functools.cache
def get_parallel_runner(library_path: str, pid: int) -> Callable[[int, int, int], None]:
    """Return `run(kernel_address, params_address, thread_count)`, which calls the kernel on every thread.

    It uses the OpenMP threads of `library_path` if possible, because those spin after each parallel region and would
    compete with another pool for the cores. A forked process lacks those threads, so there OpenMP would deadlock.
    """
    compiled = compile_function(_TASK_SOURCE, "run_task")
    capture_address = compiled.engine.get_function_address("capture_environment")
    capture_environment = wrap_function(compiled._replace(address=capture_address), KernelFunction)
    can_use_openmp = sys.platform == "linux" and not _is_forked(pid)
    if can_use_openmp and (parallel_address := find_openmp_symbol(library_path, "GOMP_parallel")):
        prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
        run_on_threads = functools.partial(_run_in_openmp, prototype(parallel_address), compiled.address)
    else:
        run_task = wrap_function(compiled, KernelFunction)
        run_on_threads = functools.partial(_run_in_pool, ThreadPoolExecutor(os.cpu_count(), "fusedopt"), run_task)

    def run_parallel(kernel_address: int, params_address: int, thread_count: int) -> None:
        task = _EMPTY_TASK[:]
        task[0], task[1] = kernel_address, params_address
        capture_environment(task_address := task.buffer_info()[0])
        run_on_threads(task_address, thread_count)

    return run_parallel


def _run_in_openmp(parallel: Callable[..., None], function_address: int, task_address: int, thread_count: int) -> None:
    parallel(function_address, task_address, thread_count, 0)


def _run_in_pool(pool: ThreadPoolExecutor, run_task: Callable[..., None], task_address: int, thread_count: int) -> None:
    futures = []
    try:
        for _ in range(thread_count - 1):
            futures.append(pool.submit(run_task, task_address))
    finally:  # the workers use the caller's memory, so they must finish even after an interrupt
        try:
            run_task(task_address)
        finally:
            wait([future for future in futures if not future.cancel()])


@functools.cache
def find_openmp_symbol(library_path: str, name: str) -> int:
    """Return the address to which the dynamic linker binds `name` for the library, or 0 if there is none.

    The global scope is searched first, because an OpenMP runtime from `LD_PRELOAD` replaces the library's own.
    """
    scopes = [None, library_path] if sys.platform == "linux" else [library_path]
    function = next(filter(None, (getattr(ctypes.CDLL(scope), name, None) for scope in scopes)), 0)
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _is_forked(pid: int) -> bool:
    _state, _ppid, _pgrp, _session, _tty, _tpgid, flags, *_ = (
        Path("/proc/self/stat").read_text().rpartition(")")[2].split()
    )
    return pid != _IMPORT_PID or bool(int(flags) & PF_FORKNOEXEC)
