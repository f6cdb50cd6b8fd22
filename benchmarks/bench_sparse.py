"""Steps on embedding tables with sparse gradients."""

import functools
from collections import deque
from typing import NamedTuple

import pytest
import torch

import fusedopt

from .cells import make_cell, parametrize_cells
from .measure import DEVICE


class SparseWorkload(NamedTuple):
    table_count: int
    row_count: int
    column_count: int
    nnz: int
    """The number of row indices in each table's gradient, including duplicates."""
    is_skewed: bool = True
    """Index frequency is proportional to 1 / rank, as in `examples/recommender.py`. Otherwise it is uniform."""


class SparseTensors(NamedTuple):
    tables: list[torch.Tensor]
    grad_sets: deque[list[torch.Tensor]]
    """Each set has one gradient per table."""


WORKLOADS = {
    "26-tables-256": SparseWorkload(table_count=26, row_count=100_000, column_count=32, nnz=256),
    "26-tables-4096": SparseWorkload(table_count=26, row_count=100_000, column_count=32, nnz=4096),
    "table-200K": SparseWorkload(table_count=1, row_count=200_000, column_count=128, nnz=65536, is_skewed=False),
    "table-2M": SparseWorkload(table_count=1, row_count=2_000_000, column_count=128, nnz=65536, is_skewed=False),
    "table-2M-skewed": SparseWorkload(table_count=1, row_count=2_000_000, column_count=128, nnz=65536),
    "narrow-table": SparseWorkload(table_count=1, row_count=1_000_000, column_count=10, nnz=65536),
    "small-batch": SparseWorkload(table_count=1, row_count=30_000, column_count=64, nnz=32),
}
OPTIMIZER_NAMES = {"sparse-sgd": "SGD", "sparse-adagrad": "Adagrad", "sparse-row-wise": "RowWiseAdagrad"}
GRAD_SET_COUNT = 4
"""Steps cycle through this many sets of gradients, so that a step does not reuse the previous step's cached rows."""


def make_sparse_grad(workload):
    row_count, column_count = workload.row_count, workload.column_count
    uniform_samples = torch.rand(1, workload.nnz, device=DEVICE)
    positions = row_count**uniform_samples - 1 if workload.is_skewed else row_count * uniform_samples
    indices = positions.long().clamp(max=row_count - 1)
    values = torch.randn(workload.nnz, column_count, device=DEVICE)
    return torch.sparse_coo_tensor(indices, values, (row_count, column_count), check_invariants=False)


@functools.lru_cache(maxsize=1)
def get_sparse_tensors(workload):
    tables = [torch.rand(workload.row_count, workload.column_count, device=DEVICE) for _ in range(workload.table_count)]
    return SparseTensors(tables, deque([make_sparse_grad(workload) for _ in tables] for _ in range(GRAD_SET_COUNT)))


def get_torch_class(optimizer_name):
    return getattr(torch.optim, optimizer_name.removeprefix("RowWise"))


@functools.cache
def check_correctness(optimizer_name):
    """Compare one step with torch's. The gradient is constant per row, so `RowWiseAdagrad` equals Adagrad."""
    actual, expected = (torch.zeros(9, 4, device=DEVICE) for _ in range(2))
    indices, values = torch.tensor([[1, 7, 1]], device=DEVICE), torch.randn(3, 1, device=DEVICE).repeat(1, 4)
    actual.grad = expected.grad = torch.sparse_coo_tensor(indices, values, (9, 4), check_invariants=True)
    getattr(fusedopt, optimizer_name)([actual], lr=0.1).step()
    get_torch_class(optimizer_name)([expected], lr=0.1).step()
    torch.testing.assert_close(actual, expected)


@pytest.mark.headline
@parametrize_cells(
    make_cell(
        workload,
        job,
        contender,
        full="2M" in workload,
        low_priority=job == "sparse-sgd" or workload == "table-200K",
        rehearsal=workload == "small-batch",
    )
    for workload in WORKLOADS
    for job in OPTIMIZER_NAMES
    for contender in ("fusedopt", "torch-sparse")
)
def test_sparse_update_time(workload, job, contender, measure_cell):
    optimizer_name, is_peer = OPTIMIZER_NAMES[job], contender != "fusedopt"
    check_correctness(optimizer_name)
    tables, grad_sets = get_sparse_tensors(WORKLOADS[workload])
    optimizer_class = get_torch_class(optimizer_name) if is_peer else getattr(fusedopt, optimizer_name)

    def assign_next_grads():
        grad_sets.rotate(-1)
        for table, grad in zip(tables, grad_sets[0], strict=True):
            table.grad = grad

    difference = "keeps a sum for each element" if is_peer and optimizer_name == "RowWiseAdagrad" else ""
    measure_cell(optimizer_class(tables, lr=0.01).step, assign_next_grads, difference=difference, budget_multiplier=2)
