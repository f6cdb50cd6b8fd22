"""Benchmark identifiers. A case is `workload/job`, and a cell is `workload/job/contender`."""

import re
from collections.abc import Iterable

import pytest


def make_cell(workload: str, job: str, contender: str, **markers: bool):
    """Return the pytest parameter set of one cell, with each marker whose value is true."""
    marks = [getattr(pytest.mark, name) for name, is_enabled in markers.items() if is_enabled]
    return pytest.param(workload, job, contender, id=f"{workload}/{job}/{contender}", marks=marks)


def parametrize_cells(cells: Iterable):
    return pytest.mark.parametrize(("workload", "job", "contender"), list(cells))


def parse_cell_id(node_name: str) -> str:
    """Return the bracketed part of a pytest node name, such as `test_step_time[gpt2/sgd/fusedopt]`."""
    return node_name.partition("[")[2].removesuffix("]")


def get_case_id(cell_id: str) -> str:
    return cell_id.rpartition("/")[0]


def anchor_ids(expression: str, cell_ids: set[str]) -> str:
    """Anchor each complete case or cell ID in a `-k` expression, so that `gpt2/sgd` does not match `gpt2/sgd-clip`."""
    anchored_ids = {cell_id: f"[{cell_id}]" for cell_id in cell_ids}
    anchored_ids |= {case_id: f"[{case_id}/" for case_id in map(get_case_id, cell_ids)}
    return re.sub(r"[^\s()]+", lambda match: anchored_ids.get(match[0], match[0]), expression)
