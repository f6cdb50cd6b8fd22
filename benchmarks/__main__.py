"""Run the benchmarks, and write raw results, tables and plots to a directory. Other arguments are passed to pytest."""

import argparse
import contextlib
import io
import sys
from pathlib import Path

import pytest
from tqdm import tqdm

from . import report
from .cells import parse_cell_id


class SizeFilterPlugin:
    """Deselects the cells with the `full` marker unless `size` is "full", and counts those that `-k` had selected."""

    def __init__(self, size):
        self.size, self.deselected_count = size, 0

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        selected_items = [item for item in items if self.size == "full" or not item.get_closest_marker("full")]
        self.deselected_count = len(items) - len(selected_items)
        items[:] = selected_items


class CellListPlugin:
    def pytest_collection_finish(self, session):
        self.cell_ids = [item.callspec.id for item in session.items]


class ProgressBarPlugin:
    def pytest_collection_finish(self, session):
        self.progress_bar = tqdm(total=len(session.items), unit="cell", file=sys.__stderr__, disable=None)

    def pytest_runtest_logstart(self, nodeid):
        self.progress_bar.set_postfix_str(parse_cell_id(nodeid))

    def pytest_runtest_logfinish(self):
        self.progress_bar.update()

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report):
        """Suppress pytest's per-test status characters, which would corrupt the progress bar."""
        category = report.outcome if report.when == "call" or not report.passed else ""
        return pytest.TestShortLogReport(category, letter="", word="")


def list_cells(pytest_args: list[str], size_filter: SizeFilterPlugin) -> int:
    """Print the selected cell IDs, or pytest's output if collection fails. Return pytest's exit code."""
    cell_list = CellListPlugin()
    with contextlib.redirect_stdout(io.StringIO()) as pytest_output:
        exit_code = pytest.main([*pytest_args, "--collect-only"], [size_filter, cell_list])
    has_failed = exit_code not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
    print(pytest_output.getvalue() if has_failed else "\n".join(cell_list.cell_ids))
    return exit_code


def run_cells(pytest_args: list[str], size_filter: SizeFilterPlugin, output_directory: Path) -> int:
    """Time the selected cells, then write and print the report. Return pytest's exit code."""
    output_directory.mkdir(parents=True, exist_ok=True)
    cells_path = output_directory / "cells.jsonl"
    output_args = [f"--cells={cells_path}", "--benchmark-quiet", "-qq", "--tb=short", "--disable-warnings"]
    exit_code = pytest.main([*output_args, *pytest_args], [size_filter, ProgressBarPlugin()])
    if cells_path.exists() and exit_code != pytest.ExitCode.NO_TESTS_COLLECTED:
        print(report.write_report(cells_path))
    return exit_code


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "output_directory", type=Path, nargs="?", help="existing results are kept; each cell reports its minimum time"
    )
    parser.add_argument("--size", choices=["quick", "full"], default="quick")
    parser.add_argument("-k", default="", help="select by case, cell, marker or substring, as in pytest")
    parser.add_argument("--list", action="store_true", help="print the selected cells without running them")
    args, extra_args = parser.parse_known_args()
    size_filter, pytest_args = SizeFilterPlugin(args.size), [str(Path(__file__).parent), "-k", args.k, *extra_args]
    if args.list:
        exit_code = list_cells(pytest_args, size_filter)
    elif args.output_directory is None:
        parser.error("output_directory is required unless --list is passed")
    else:
        exit_code = run_cells(pytest_args, size_filter, args.output_directory)
    size_message = f"--size full is needed for {size_filter.deselected_count} of the selected cells"
    if exit_code == pytest.ExitCode.NO_TESTS_COLLECTED:
        no_match_message = f"no cell matches -k {args.k!r}; --size full --list prints all cells"
        parser.error(size_message if size_filter.deselected_count else no_match_message)
    if size_filter.deselected_count:
        print(size_message)
    return exit_code


if __name__ == "__main__":
    sys.exit(main())
