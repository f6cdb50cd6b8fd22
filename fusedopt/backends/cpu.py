"""The CPU backend: a pass is one call of the native kernel."""

from __future__ import annotations

import os
from array import array
from collections.abc import Callable
from typing import Any

import torch

from fusedopt_kernels.cpu import threads
from fusedopt_kernels.cpu.kernel import TILE_SIZE, compile_kernel
from fusedopt_kernels.cpu.launch_params import CACHE_LINE_BYTES, PARAM_INDEX, LaunchParams
from fusedopt_kernels.cpu.llvm import wrap_function
from fusedopt_kernels.ir import Program
from fusedopt_kernels.table import WORD_BYTES

from ..tensors.torch_internals import LIBRARY_PATH
from .launcher import Launcher
from .table import LaunchInputs, TensorTable

GRAIN_SIZE = 1 << 15
"""A pass over at most this many elements is single-threaded, as in torch."""
TASKS_PER_THREAD = 32
"""Enough tasks to balance the load if one core is slow, and few enough that memory accesses stay sequential."""
SPARSE_TILE_POSITIONS = 64
MIN_SPARSE_ROW_COST = 64
"""Accessing a scattered row takes about as long as streaming this many elements."""

_EMPTY_WORK_QUEUE = array("q", bytes(CACHE_LINE_BYTES))


class CPULauncher(Launcher):
    def __init__(self, table: TensorTable, tiling_program: Program) -> None:
        super().__init__(table, tiling_program)
        self._kernels: dict[Program, tuple[int, Callable[..., Any]]] = {}
        row_size = table.column_count or 1
        tile_rows = SPARSE_TILE_POSITIONS if table.sparse_type else max(1, TILE_SIZE // row_size)
        self._device_table = tile_to_tensor, descriptors = table.upload(tile_rows * row_size)
        self._partial_sums = array("d", bytes(WORD_BYTES * len(tile_to_tensor)))
        self._numel = sum(table.numels)
        constant_params = LaunchParams(
            tensor_count=len(table.numels),
            tile_to_tensor=tile_to_tensor.data_ptr(),
            descriptors=descriptors.data_ptr(),
            column_count=table.column_count,
            tile_rows=tile_rows,
            tile_count=len(tile_to_tensor),
            partial_sums=self._partial_sums.buffer_info()[0],
            tiles_per_task=len(tile_to_tensor),
        )
        self._serial_params = array("q", constant_params)
        """The `LaunchParams` of a dense pass on one thread. Modifying a copy is faster than building all fields."""

    def launch(self, program: Program, inputs: LaunchInputs) -> None:
        if program not in self._kernels:
            compiled = compile_kernel(program, self.table.buffer_count, self.table.sparse_type)
            self._kernels[program] = compiled.address, wrap_function(compiled, threads.KernelFunction)
        kernel_address, kernel = self._kernels[program]
        launch_params, cost = self._serial_params[:], self._numel
        if indices := inputs.sorted_indices:
            launch_params[PARAM_INDEX.nnz] = nnz = len(indices.keys)
            launch_params[PARAM_INDEX.keys] = indices.keys.data_ptr()
            launch_params[PARAM_INDEX.permutation] = indices.permutation.data_ptr()
            launch_params[PARAM_INDEX.tile_count] = launch_params[PARAM_INDEX.tiles_per_task] = (
                1 + nnz // SPARSE_TILE_POSITIONS
            )
            partial_sums = array("d", bytes(WORD_BYTES * launch_params[PARAM_INDEX.tile_count]))
            launch_params[PARAM_INDEX.partial_sums] = partial_sums.buffer_info()[0]
            cost = nnz * max(MIN_SPARSE_ROW_COST, self.table.column_count)
        thread_count = torch.get_num_threads() if cost > GRAIN_SIZE else 1
        dynamic_args, work_queues = array("q", inputs.dynamic_args), _EMPTY_WORK_QUEUE * thread_count
        launch_params[PARAM_INDEX.dynamic_args] = dynamic_args.buffer_info()[0]
        launch_params[PARAM_INDEX.work_queues] = work_queues.buffer_info()[0]
        if thread_count == 1:
            kernel(launch_params.buffer_info()[0])
            return
        launch_params[PARAM_INDEX.thread_count] = thread_count
        launch_params[PARAM_INDEX.get_thread_index] = threads.find_openmp_symbol(LIBRARY_PATH, "omp_get_thread_num")
        launch_params[PARAM_INDEX.tiles_per_task] = 1 + launch_params[PARAM_INDEX.tile_count] // (
            TASKS_PER_THREAD * thread_count
        )
        run_parallel = threads.get_parallel_runner(LIBRARY_PATH, os.getpid())
        run_parallel(kernel_address, launch_params.buffer_info()[0], thread_count)
