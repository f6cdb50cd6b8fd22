"""Cell selection, correctness checks, reports and plots of the benchmarks. No test asserts a measured time."""

import json
import math
import re
import statistics

import pytest

from benchmarks import bench_step, cells, contenders, precision, report, sweep, workloads
from tests.support import run_python


@pytest.mark.parametrize(
    ("name", "tensor_count", "numel"),
    [
        ("resnet50", 161, 25_557_032),
        ("gpt2", 148, 124_439_808),
        ("llama-1b", 146, 1_235_814_400),
        ("vit-b", 152, 86_567_656),
        ("mobilenet", 158, 3_504_872),
    ],
)
def test_workload_matches_published_model_size(name, tensor_count, numel):
    shapes = workloads.WORKLOADS[name].shapes
    assert (len(shapes), sum(map(math.prod, shapes))) == (tensor_count, numel)


@pytest.mark.offline
@pytest.mark.latest_only
def test_cli_runs_selected_case_and_reports_omitted_cells(tmp_path):
    (tmp_path / "optimi.py").write_text("raise ImportError('no optimi here')")
    output_directory, selection = tmp_path / "out", "(one-1K/sgd or one-512K/sgd/fusedopt) and not flashoptim"
    stdout = run_python("-m", "benchmarks", output_directory, "--seconds=0.01", "-k", selection, cwd=tmp_path)
    assert "| one-1K/sgd " in stdout
    assert "--size full is needed for 3 of the selected cells" in stdout  # the contenders that use torch.compile
    assert "optimi skipped: no optimi here" in stdout
    case = report.load_results(output_directory / "cells.jsonl").suites["step"]["one-1K/sgd"]
    assert {cell["bytes"] for cell in case.values()} == {20 * 1024}
    assert {path.name for path in output_directory.iterdir()} == {"cells.jsonl", "report.md", "bandwidth.png"}


def test_complete_case_or_cell_id_does_not_match_as_substring():
    cell_ids = {"a/sgd/fusedopt", "a/sgd/fusedopt-compiled", "a/sgd-clip/fusedopt", "ba/sgd/fusedopt"}

    def select_cells(keyword):
        return {cell_id for cell_id in cell_ids if cells.anchor_ids(keyword, cell_ids) in f"test_step_time[{cell_id}]"}

    assert select_cells("a/sgd/fusedopt") == {"a/sgd/fusedopt"}
    assert select_cells("a/sgd") == {"a/sgd/fusedopt", "a/sgd/fusedopt-compiled"}
    assert select_cells("sgd") == cell_ids


def write_cells(cells_path, seconds_by_case):
    """Write one cell per case and contender. A contender name that ends in `*` gets a non-empty `difference`."""
    common_fields = {"suite": "step", "copy": 1e9, "machine": "a machine"}
    common_fields |= {"bytes": 8, "tensors": 4, "state": 2, "memory": 1}
    records = [
        common_fields
        | {"case": case_id, "contender": name.strip("*"), "wall": seconds, "difference": "rounds" * ("*" in name)}
        for case_id, seconds_by_contender in seconds_by_case.items()
        for name, seconds in seconds_by_contender.items()
    ]
    cells_path.write_text("\n".join(map(json.dumps, records)))
    return cells_path


def test_report_ranks_cases_against_fastest_eager_peer_with_equal_work(tmp_path):
    seconds_by_case = {
        "faster/sgd": {"fusedopt": 1, "torch-loop": 5, "torch-fused": 4, "torch-compiled": 1, "fusedopt-compiled": 2},
        "tied/sgd": {"fusedopt": 1, "torch-fused": 0.95, "fusedopt-compiled": 0.1},
        "slower/sgd": {"fusedopt": 2, "torch-fused": 1},
        "mixed/sgd": {"fusedopt": 1, "torch-fused*": 0.25, "bitsandbytes": 3},
    }
    summary = report.render_summary(write_cells(tmp_path / "cells.jsonl", seconds_by_case))
    equal_work_section, other_work_section = summary.split("## ")[1:3]
    assert "2 ahead, 1 level (within 10%), 1 behind. The median speed-up is 1.98x" in equal_work_section
    assert re.findall(r"(\w+)/sgd", equal_work_section) == ["slower", "tied", "mixed", "faster"]
    assert re.search(r"faster/sgd.*4.00x torch-fused .*0.50x torch-compiled", equal_work_section)
    assert re.search(r"mixed/sgd.*0.25x torch-fused \*", other_work_section)


def test_workload_plot_hatches_differing_peer_and_shows_machine(tmp_path):
    cells_path = write_cells(tmp_path / "cells.jsonl", {"gpt2/adamw": {"fusedopt": 1, "torch-fused*": 2}})
    pytest.importorskip("matplotlib")
    from benchmarks import plots

    figure = plots.plot_workload(report.load_results(cells_path).suites["step"], "gpt2")
    time_axes, memory_axes = figure.axes
    assert [(bar.get_width(), bool(bar.get_hatch())) for bar in time_axes.patches] == [(1000, False), (2000, True)]
    assert [bar.get_width() for bar in memory_axes.patches] == [7e-9] * 2
    assert "a machine" in figure.get_suptitle()


def test_high_priority_cells_compare_fusedopt_with_torch_fused_on_two_workloads():
    selected_cells = [cell for cell in bench_step.generate_cells() if pytest.mark.high_priority in cell.marks]
    workload_names, _, contender_names = zip(*(cell.values for cell in selected_cells), strict=True)
    assert set(contender_names) == {"fusedopt", "torch-fused"}
    assert set(workload_names) == {"gpt2", "3000-small"}


def test_correctness_check_rejects_contender_with_incorrect_update(monkeypatch):
    contender = contenders.Contender(lambda job, groups: contenders.make_fusedopt_step(job, groups, maximize=True))
    monkeypatch.setitem(contenders.CONTENDERS, "incorrect", contender)
    bench_step.check_correctness("fusedopt", "sgd")
    with pytest.raises(AssertionError):
        bench_step.check_correctness("incorrect", "sgd")


def test_sweep_launches_one_kernel_per_launch_config(launches, monkeypatch):
    monkeypatch.setattr(sweep, "LAUNCH_CONFIGS", [sweep.LaunchConfig(512, 2), sweep.LaunchConfig(2048, 8)])
    monkeypatch.setattr(sweep, "get_copy_bandwidth", lambda: 1000.0)
    row = sweep.sweep_launch_configs("sgd", workloads.Workload([(100,)]), measure_seconds=lambda *_: 4.0)
    assert row == {"job": "sgd", "512/2": "50.0%", "2048/8": "50.0%"}
    assert launches == ["update"] * 2


@pytest.mark.parametrize("name", ["SGD", "RMSprop", "Adagrad", "AdamW"])
@pytest.mark.slow
def test_bf16_final_loss_is_close_to_fp32(name, monkeypatch):
    """At a tenth of the example's `lr`, torch's bf16 rounds away enough updates to exceed the tolerance."""
    monkeypatch.setitem(precision.OPTIMIZER_OPTIONS[name], "lr", precision.OPTIMIZER_OPTIONS[name]["lr"] / 10)
    fp32_loss, torch_bf16_loss, *fused_losses = (
        statistics.fmean(precision.compute_loss_curve(name, config, seed=0, step_count=100, width=16, depth=1)[-20:])
        for config in precision.CONFIGS
    )
    assert fused_losses == pytest.approx([fp32_loss] * 3, rel=0.005)
    assert torch_bf16_loss > 1.01 * fp32_loss
