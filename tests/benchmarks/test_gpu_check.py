"""Stage selection, timeouts and output files of the GPU check. No test asserts a speed."""

import fcntl
import json
import sys
import time

import pytest
import torch

from benchmarks import gpu_check, measure, report
from benchmarks.gpu_check import Stage
from tests.support import run_python

MAX_OUTPUT_FILE_COUNT = 8
CELL_LABELS = {"suite": "step", "case": "tiny sgd", "contender": "fusedopt"}
TIMED_CELL = CELL_LABELS | {
    "wall": 1.0,
    "memory": 0,
    "bytes": None,
    "copy": 1e9,
    "difference": "",
    "machine": "a machine",
}
HANGING_TEST_MODULE = """
import signal, time

def test_passes():
    pass

def test_raises():
    raise ValueError("the reason")

def test_hangs():
    for user_signal in (signal.SIGUSR1, signal.SIGUSR2):  # Triton's compiler also replaces these handlers
        signal.signal(user_signal, signal.SIG_IGN)
    time.sleep(120)
"""
NO_PLUGINS_ENV = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
"""Makes pytest start well within a short timeout."""


@pytest.mark.offline
@pytest.mark.latest_only
def test_rehearsal_passes_every_stage_and_preserves_existing_results(tmp_path):
    (existing_path := tmp_path / "cells.jsonl").write_text("an earlier benchmark")
    run_python("-m", "benchmarks.gpu_check", tmp_path, "--rehearse")
    assert existing_path.read_text() == "an earlier benchmark"
    assert len(set(tmp_path.rglob("*")) - {existing_path}) <= MAX_OUTPUT_FILE_COUNT
    summary = (tmp_path / "summary.md").read_text()
    assert summary.count(": passed") == len(gpu_check.make_stages(tmp_path, rehearse=True))
    assert "3000-small/sgd-plain" in summary
    assert "torch-fused" in (tmp_path / "fused.log").read_text()


@pytest.mark.offline
@pytest.mark.latest_only
def test_hanging_stage_is_killed_at_timeout_and_keeps_partial_results(tmp_path):
    (tmp_path / "test_hang.py").write_text(HANGING_TEST_MODULE)
    (tmp_path / "test_import_error.py").write_text("import no_such_package")
    (tmp_path / gpu_check.TIMINGS_FILE_NAME).write_text(json.dumps(TIMED_CELL))
    command, lock_path = [*gpu_check.PYTEST_COMMAND, str(tmp_path)], tmp_path / "lock"
    stages = [
        Stage("serial", 12, command, NO_PLUGINS_ENV),
        Stage("xdist", 15, [*command, "-p", "xdist.plugin", "-n", "1"], NO_PLUGINS_ENV),
        Stage("ignores-signals", 4, ["sh", "-c", f"trap '' TERM URG; flock '{lock_path}' sleep 120 & wait"]),
    ]
    start_time = time.monotonic()
    assert not gpu_check.run_stages(stages, tmp_path)
    with lock_path.open() as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)  # blocks if the child process of the last stage is still running
    assert time.monotonic() - start_time < sum(stage.timeout_seconds for stage in stages)

    summary = (tmp_path / "summary.md").read_text()
    assert summary.count("failed: timed out") == 3
    assert summary.count("2 failed, 1 passed, 1 unfinished") == 2
    for name in ("test_import_error.py", "test_raises", "test_hangs", "tiny sgd"):
        assert summary.count(name) == 2
    for stage_name in ("serial", "xdist"):
        log = (tmp_path / f"{stage_name}.log").read_text()
        assert "No module named 'no_such_package'" in log
        assert 'raise ValueError("the reason")' in log
        assert "in test_hangs" in log


def test_later_stages_run_after_failed_stage(tmp_path):
    stages = [
        Stage("nonzero-exit", 60, [sys.executable, "-c", "raise SystemExit(1)"]),
        Stage("missing-tool", 60, ["no-such-tool"]),
        Stage("zero-timeout", 0, ["cat", str(tmp_path / "summary.md")]),  # runs on the earlier stages' unused time
    ]
    assert not gpu_check.run_stages(stages, tmp_path)
    partial_summary = (tmp_path / "zero-timeout.log").read_text()
    assert "nonzero-exit: failed in" in partial_summary
    assert "missing-tool: failed: no-such-tool not found" in partial_summary
    assert "zero-timeout: passed" in (tmp_path / "summary.md").read_text()


@pytest.mark.parametrize("worker_count", [0, 1])
def test_stage_that_selects_no_tests_fails(worker_count, tmp_path):
    (tmp_path / "test_unmarked.py").write_text("def test_passes(): pass")
    command = [*gpu_check.PYTEST_COMMAND, str(tmp_path), "-p", "xdist.plugin", "-n", str(worker_count), "-m", "gpu"]
    assert not gpu_check.run_stages([Stage("empty", 60, command, NO_PLUGINS_ENV)], tmp_path)
    assert "empty: failed: no tests selected" in (tmp_path / "summary.md").read_text()


def test_launch_count_is_merged_into_cell_timed_by_another_run(tmp_path):
    cells_path = tmp_path / "cells.jsonl"
    cells_path.write_text(f"{json.dumps(TIMED_CELL)}\n{json.dumps(CELL_LABELS | {'launches': 3})}\n")
    expected_suites = {"step": {"tiny sgd": {"fusedopt": TIMED_CELL | {"launches": 3}}}}
    assert report.load_results(cells_path) == report.Results(expected_suites, untimed_cells=[])


@pytest.mark.gpu
def test_time_step_on_gpu_does_not_start_profiler(monkeypatch):
    class FakeBenchmark:
        def pedantic(self, target, **_):
            target()

    monkeypatch.delattr(torch.profiler, "profile")
    measurements = measure.time_step(FakeBenchmark(), lambda: torch.empty(1024, device="cuda"), lambda: None, 0.0)
    assert measurements["memory"] == 4096
