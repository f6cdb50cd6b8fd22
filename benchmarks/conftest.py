"""Command-line options, and the fixture that measures a cell and appends it to `--cells`."""

import json
from pathlib import Path

import pytest

from fusedopt.timing import profiling
from fusedopt.timing.steps import Step

from . import measure
from .cells import anchor_ids, get_case_id, parse_cell_id


def pytest_addoption(parser):
    parser.addoption("--cells", type=Path, help="append each result to this file, as a line of JSON")
    parser.addoption("--seconds", type=float, default=0.3, help="the time budget of each cell")
    parser.addoption("--launches", action="store_true", help="count GPU launches instead of measuring times")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    config.option.keyword = anchor_ids(config.option.keyword, {parse_cell_id(item.name) for item in items})


def append_cell(item, fields):
    """Append the labels of `item` and `fields` to the `--cells` file, with floats rounded to 4 significant digits."""
    if cells_path := item.config.getoption("--cells"):
        case, _, contender = item.callspec.id.rpartition("/")
        labels = {"suite": item.module.__name__.rpartition("bench_")[2], "case": case, "contender": contender}
        rounded = {key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in fields.items()}
        with cells_path.open("a") as file:
            print(json.dumps(labels | rounded, separators=(",", ":")), file=file)


def pytest_runtest_makereport(item, call):
    """Record a skipped or failed cell with the first line of its exception message."""
    if call.excinfo and call.when == "call":
        outcome = "skipped" if call.excinfo.errisinstance(pytest.skip.Exception) else "failed"
        append_cell(item, {outcome: str(call.excinfo.value).partition("\n")[0]})


@pytest.fixture
def measure_cell(benchmark, request):
    def measure_and_append(
        step,
        prepare=measure.do_nothing,
        *,
        bytes_moved=None,
        difference="",
        measure_memory=True,
        budget_multiplier=1,
        **extra_fields,
    ):
        """Time `step`, and record the measurements under the current cell ID.

        Args:
            step: The callback to time.
            prepare: An untimed callback that runs before each `step`.
            bytes_moved: The memory traffic of one pass. For a `Step`, the default is computed from its tensors.
            difference: How this peer's computation differs from fusedopt's.
            measure_memory: Also measure the step's temporaries, which requires one more call.
            budget_multiplier: Multiplies the `--seconds` time budget.
            **extra_fields: Additional fields to record.
        """
        benchmark.group, options = get_case_id(request.node.callspec.id), request.config.option
        if options.launches:  # requires a separate run, because the profiler's overhead persists in the process
            return append_cell(request.node, {"launches": profiling.count_launches(step, prepare, [measure.DEVICE])})
        fields = measure.time_step(benchmark, step, prepare, budget_multiplier * options.seconds, measure_memory)
        if isinstance(step, Step) and bytes_moved is None:
            prepare()  # some peers set `grad` to None
            params = [param for group in step.optimizer.param_groups for param in group["params"]]
            bytes_moved, fields["state"] = step.compute_bytes_moved(), step.compute_state_bytes(params)
            fields["tensors"] = profiling.compute_nbytes([(param, param.grad) for param in params])
        fields |= {"bytes": bytes_moved, "difference": difference, **extra_fields}
        fields |= {"copy": measure.get_copy_bandwidth(), "machine": measure.describe_machine()}
        benchmark.extra_info.update(fields)
        append_cell(request.node, fields)

    measure.release_cached_memory()
    return measure_and_append
