"""Run the tests, memory checks and benchmarks that need a GPU, in under nine minutes and without network access.

Run it from the repository root; fusedopt need not be installed. docs/benchmarks.md lists the dependencies.
Stages run in order of priority, and each writes its results to the output directory incrementally.
"""

import argparse
import faulthandler
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import pytest

from . import report

ROOT = Path(__file__).parent.parent
TIMINGS_FILE_NAME = "timings.jsonl"
"""Each check deletes this file first, so it must differ from the `cells.jsonl` of `python -m benchmarks`."""
CUDA_TESTS_PATH = "tests/backends/test_cuda.py"
MAX_WORKER_COUNT = 12

STACK_DUMP_SIGNAL = signal.SIGURG
"""LLVM replaces the handlers of SIGUSR1 and SIGUSR2 when Triton compiles a kernel."""
STACK_DUMP_SECONDS = 1
KILL_TIMEOUT_SECONDS = 2
SHUTDOWN_SECONDS = STACK_DUMP_SECONDS + KILL_TIMEOUT_SECONDS
"""The part of a stage's timeout that is reserved for dumping its stacks and killing it."""

# This module is also a pytest plugin. Its hooks replace pytest's summary.
PYTEST_COMMAND = [sys.executable, "-m", "pytest", "-p", "benchmarks.gpu_check", "-p", "no:cacheprovider"]
PYTEST_COMMAND += ["-q", "--tb=short", "--no-summary", "--continue-on-collection-errors"]


def pytest_configure():
    faulthandler.register(STACK_DUMP_SIGNAL, os.dup(2))  # pytest does not capture a duplicate of stderr


def pytest_runtest_logstart(nodeid):
    print(f"[started] {nodeid}")


def pytest_runtest_logreport(report):
    """Print each outcome and traceback immediately, because a killed stage never prints its summary."""
    if report.when == "call" or not report.passed:
        print(f"[{report.outcome}] {report.nodeid}\n{report.longreprtext}".rstrip())


def pytest_collectreport(report):
    pytest_runtest_logreport(report)


@dataclass(frozen=True)
class Stage:
    name: str
    timeout_seconds: float
    command: list[str]
    env: dict[str, str] = field(default_factory=dict)


def make_stages(output_directory: Path, rehearse: bool) -> list[Stage]:
    """Return the stages in order of priority. They select by path and marker only, so test names can change."""

    def select_markers(*conditions: str) -> list[str]:
        common_conditions = ["not (offline or download or heavy)", *(["rehearsal"] if rehearse else [])]
        return ["-m", " and ".join([*conditions, *common_conditions])]

    worker_count = 0 if rehearse else min(MAX_WORKER_COUNT, os.cpu_count() or 1)
    test_command = [*PYTEST_COMMAND, "-n", str(worker_count)]
    sanitizer_command = [*([] if rehearse else ["compute-sanitizer", "--error-exitcode=1"]), *PYTEST_COMMAND]
    # Without the caching allocator, each tensor is a separate allocation, so the sanitizer can check its bounds.
    sanitizer_env = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    benchmark_command = [*PYTEST_COMMAND, *(f"benchmarks/bench_{suite}.py" for suite in ("sparse", "step", "cg"))]
    benchmark_command += [f"--cells={output_directory / TIMINGS_FILE_NAME}", "--seconds=0.2", "--benchmark-quiet"]
    other_cells = "headline and not (high_priority or low_priority or lengthy)"
    return [
        Stage("gpu-tests", 80, [*test_command, CUDA_TESTS_PATH, *select_markers("gpu")]),
        Stage("fused", 60, [*benchmark_command, *select_markers("high_priority")]),
        Stage("tests", 170, [*test_command, "tests", f"--ignore={CUDA_TESTS_PATH}", *select_markers()]),
        Stage(
            "sanitizer",
            60,
            [*sanitizer_command, "tests", *select_markers("sanitizer", "triton_backend", "not slow")],
            sanitizer_env,
        ),
        Stage("benchmarks", 115, [*benchmark_command, *select_markers(other_cells)]),
        Stage("launches", 25, [*benchmark_command, "--launches", *select_markers("launch_count")]),
    ]


def dump_stacks(root_process: psutil.Process) -> None:
    """Signal each process in the tree to print its Python stacks, sequentially so that lines do not interleave."""
    processes = [root_process, *root_process.children(recursive=True)]
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(STACK_DUMP_SIGNAL)
        time.sleep(STACK_DUMP_SECONDS / len(processes))


def run_stage(stage: Stage, log_path: Path, deadline: float) -> str:
    """Run `stage` with its output redirected to `log_path`, kill it by `deadline`, and return the outcome."""
    import_paths = [str(ROOT), str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(import_paths), "PYTHONUNBUFFERED": "1", **stage.env}
    with log_path.open("w") as log:
        if shutil.which(stage.command[0]) is None:
            return f"failed: {stage.command[0]} not found"
        process = subprocess.Popen(stage.command, cwd=ROOT, env=env, stdout=log, stderr=log, start_new_session=True)
    try:
        exit_code = process.wait(deadline - SHUTDOWN_SECONDS - time.monotonic())
    except subprocess.TimeoutExpired:
        dump_stacks(psutil.Process(process.pid))
        return "failed: timed out"
    finally:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):  # a process may be blocked in the GPU driver
            os.killpg(process.pid, signal.SIGKILL)  # includes the workers, which would slow down the next stage
            process.wait(KILL_TIMEOUT_SECONDS)
    if exit_code == pytest.ExitCode.NO_TESTS_COLLECTED:
        return "failed: no tests selected"
    return "failed" if exit_code else "passed"


def summarize_log(log_path: Path) -> str:
    """Return the test count per outcome, and one line for each failed or unfinished test."""
    events = re.findall(r"\[(started|passed|failed|skipped)\] (.+)", log_path.read_text(errors="replace"))
    outcomes = {node_id: "unfinished" if event == "started" else event for event, node_id in events}
    counts = ", ".join(f"{count} {outcome}" for outcome, count in Counter(outcomes.values()).items())
    failure_lines = [
        f"  - {outcome}: `{node_id}`" for node_id, outcome in outcomes.items() if outcome in ("failed", "unfinished")
    ]
    return "\n".join([f"({counts or 'no tests'}; see {log_path.name})", *failure_lines])


def run_stages(stages: list[Stage], output_directory: Path) -> bool:
    """Run `stages` within the sum of their timeouts, and return whether all passed. Each updates `summary.md`."""
    timings_path = output_directory / TIMINGS_FILE_NAME
    summary_lines, all_passed, deadline = [], True, time.monotonic()
    for stage in stages:
        log_path, start_time = output_directory / f"{stage.name}.log", time.monotonic()
        deadline += stage.timeout_seconds  # cumulative, so unused time carries over to later stages
        outcome = run_stage(stage, log_path, deadline)
        all_passed &= outcome == "passed"
        elapsed_seconds = time.monotonic() - start_time
        summary_lines.append(f"- {stage.name}: {outcome} in {elapsed_seconds:.0f} s {summarize_log(log_path)}\n")
        print(summary_lines[-1], end="", flush=True)
        tables = ""
        if timings_path.exists():
            tables = f"\n{report.render_summary(timings_path)}\n"
            tables += f"# Every figure\n\n{report.render_details(timings_path)}"
        (output_directory / "summary.md").write_text("".join(summary_lines) + tables)
    return all_passed


def main() -> int:
    import torch  # imported lazily, so that loading the plugin does not import torch before conftest.py does

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--only", nargs="+", choices=[stage.name for stage in make_stages(ROOT, rehearse=False)])
    parser.add_argument("--rehearse", action="store_true", help="run a few cases of each stage, with or without a GPU")
    args = parser.parse_args()
    if not (args.rehearse or torch.cuda.is_available()):
        parser.error("expected a GPU, but torch.cuda.is_available() is False; pass --rehearse to run without one")
    output_directory = args.output_directory.resolve()
    output_directory.mkdir(parents=True, exist_ok=True)
    if args.only is None or {"fused", "benchmarks"} & set(args.only):
        (output_directory / TIMINGS_FILE_NAME).unlink(missing_ok=True)
    stages = make_stages(output_directory, args.rehearse)
    selected_stages = [stage for stage in stages if args.only is None or stage.name in args.only]
    return 0 if run_stages(selected_stages, output_directory) else 1


if __name__ == "__main__":
    sys.exit(main())
