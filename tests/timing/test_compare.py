"""`fusedopt.compare` and `python -m fusedopt`. No test asserts a measured time."""

import doctest
import itertools
import random
import weakref
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import fusedopt
from fusedopt import __main__ as cli
from fusedopt.timing import comparison, profiling, steps

# Bound at import, so `_mock_slow_measurements` does not affect these two names.
from fusedopt.timing.comparison import _count_launches_in_subprocess
from fusedopt.timing.profiling import measure_copy_bandwidth
from tests.support import DEVICE, run_python

NUMEL = 4096
UNFUSED_TORCH_NAMES = ["torch-loop", "torch-foreach"]
TORCH_NAMES = [*UNFUSED_TORCH_NAMES, "torch-fused"]


@pytest.fixture(autouse=True)
def _mock_slow_measurements(monkeypatch):
    monkeypatch.setattr(profiling, "measure_copy_bandwidth", lambda device: 1e9)
    monkeypatch.setattr(comparison, "_count_launches_in_subprocess", lambda request: {"fusedopt": 1})


class SignSGD(fusedopt.SGD):
    def rule(self, p, g, state, group):
        return p - group["lr"] * g.sign()


def run_compare(model_or_params, optimizer_class=fusedopt.SGD, **options):
    return fusedopt.compare(model_or_params, optimizer_class, **{"seconds": 1e-6, "progress": False} | options)


def compute_rows_by_name(*arguments, **options):
    return {row.name: row for row in run_compare(*arguments, **options).rows}


def make_single_param_list(dtype=torch.float32):
    return [nn.Parameter(torch.ones(NUMEL, dtype=dtype, device=DEVICE))]


class StepCall(NamedTuple):
    optimizer_class: type
    groups: list[dict]
    params: list[torch.Tensor]
    grads: list[torch.Tensor]


@pytest.fixture
def step_calls():
    """A `StepCall` for each call of any optimizer's `step`."""
    calls = []

    def record_call(optimizer, *_):
        groups = [dict(group) for group in optimizer.param_groups]
        params = [param for group in groups for param in group["params"]]
        calls.append(StepCall(type(optimizer), groups, params, [param.grad for param in params]))

    with register_optimizer_step_pre_hook(record_call):
        yield calls


def test_compare_preserves_params_grads_groups_and_rng_state():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(DEVICE)
    model[0](torch.ones(4, device=DEVICE)).sum().backward()
    groups = [{"params": model[0].parameters(), "lr": 0.5}, {"params": list(model[1].parameters())}]

    def snapshot_caller_state():
        return {
            "tensors": [tensor.tolist() for p in model.parameters() for tensor in (p, p.grad) if tensor is not None],
            "cpu_rng": torch.get_rng_state().tolist(),
            "cuda_rng": [state.tolist() for state in torch.cuda.get_rng_state_all()],
            "python_rng": random.getstate(),
            "group_keys": [list(group) for group in groups],
        }

    expected = snapshot_caller_state()
    run_compare(groups, fusedopt.AdamW, max_grad_norm=0.1)
    assert snapshot_caller_state() == expected
    assert len(list(groups[0]["params"])) == 2


def test_contenders_run_round_robin_on_same_layouts_and_groups(step_calls):
    conv = nn.Conv2d(4, 8, 3, device=DEVICE).to(memory_format=torch.channels_last)
    view = torch.ones(6, 10, dtype=torch.float64, device=DEVICE)[:, ::2].requires_grad_()
    groups = [{"params": [conv.weight, conv.bias], "lr": 0.5}, {"params": view, "momentum": 0.0}]
    (conv.weight.sum() + conv.bias.sum() + view.sum()).backward()
    run_compare(groups, lr=0.25, momentum=0.9)
    for call in step_calls:
        assert [(group["lr"], group["momentum"]) for group in call.groups] == [(0.5, 0.9), (0.25, 0.0)]
        for param, grad, original in zip(call.params, call.grads, [conv.weight, conv.bias, view], strict=True):
            assert (param.shape, param.stride(), param.dtype) == (original.shape, original.stride(), original.dtype)
            assert param.device == original.device
            assert grad.stride() == original.grad.stride()
    contender_per_call = [(call.optimizer_class, call.groups[0]["foreach"]) for call in step_calls]
    contender_order = [contender for contender, _ in itertools.groupby(contender_per_call)]
    expected_round = [(fusedopt.SGD, None), *((torch.optim.SGD, foreach) for foreach in (False, True, None))]
    assert contender_order[:6] == expected_round + expected_round[:2]


def test_only_one_contender_has_state_at_a_time():
    live_optimizers, live_counts = weakref.WeakSet(), []

    def record_live_count(optimizer, *_):
        live_optimizers.add(optimizer)
        live_counts.append(len(live_optimizers))

    with register_optimizer_step_post_hook(record_live_count):
        run_compare(make_single_param_list(), fusedopt.Adagrad)
    assert max(live_counts) == 1


def test_grads_are_reset_after_peer_overwrites_them(monkeypatch):
    original_step, is_finite_per_step = fusedopt.SGD.step, []
    monkeypatch.setattr(torch.optim.SGD, "step", lambda self: self.param_groups[0]["params"][0].grad.fill_(torch.inf))

    class RecordingSGD(fusedopt.SGD):
        def step(self):
            is_finite_per_step.append(bool(self.param_groups[0]["params"][0].grad.isfinite().all()))
            original_step(self)

    assert list(compute_rows_by_name(make_single_param_list(), RecordingSGD)) == ["fusedopt", *TORCH_NAMES]
    assert all(is_finite_per_step)


@pytest.mark.parametrize(
    ("name", "dtype", "options", "bytes_moved", "state_bytes"),
    [
        ("SGD", torch.float32, {}, 12, 0),
        ("AdamW", torch.float32, {}, 28, 8),
        ("AdamW", torch.float32, {"max_grad_norm": 1.0}, 32, 8),
        ("AdamW", torch.float32, {"state_dtype": "bfloat16"}, 20, 4),
        ("SGD", torch.bfloat16, {"momentum": 0.9, "rounding": "master", "state_dtype": "bfloat16"}, 14, 4),
    ],
)
def test_row_reports_expected_bytes_per_element(name, dtype, options, bytes_moved, state_bytes):
    row = compute_rows_by_name(make_single_param_list(dtype), getattr(fusedopt, name), **options)["fusedopt"]
    assert (row.bytes_moved, row.state_bytes) == (bytes_moved * NUMEL, state_bytes * NUMEL)
    assert 0 <= row.peak_bytes - (2 * dtype.itemsize + state_bytes) * NUMEL < NUMEL


def test_peak_bytes_include_peer_temporaries():
    """`torch-foreach` allocates a third tensor for the gradient with weight decay, and `torch-fused` does not."""
    rows = compute_rows_by_name(make_single_param_list(), weight_decay=0.1)
    assert rows["torch-foreach"].peak_bytes >= 3 * torch.float32.itemsize * NUMEL > rows["torch-fused"].peak_bytes


def test_torch_steps_call_clip_grad_norm_with_max_grad_norm(monkeypatch):
    clip_calls = set()
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda params, norm: clip_calls.add((len(params), norm)))
    assert not any(row.differences for row in run_compare(make_single_param_list(), max_grad_norm=0.5).rows)
    assert clip_calls == {(1, 0.5)}


@pytest.mark.parametrize(
    ("name", "dtype", "options", "difference"),
    [
        ("AdamW", torch.float32, {}, None),
        ("SGD", torch.bfloat16, {"rounding": "nearest"}, None),
        ("SGD", torch.bfloat16, {}, "rounds to nearest"),
        ("Adam", torch.float32, {"state_dtype": torch.bfloat16}, "holds more state"),
        ("SGD", torch.float32, {"weight_decay": 0.1, "decoupled_weight_decay": True}, "has no decoupled_weight_decay"),
        ("RMSpropTF", torch.float32, {}, "has no eps_in_sqrt"),
    ],
)
def test_report_marks_peers_whose_computation_differs(name, dtype, options, difference):
    report = run_compare(make_single_param_list(dtype), getattr(fusedopt, name), **options)
    assert [row.name for row in report.rows[1:]] == (UNFUSED_TORCH_NAMES if name == "RMSpropTF" else TORCH_NAMES)
    assert [bool(row.differences) for row in report.rows] == [False] + [bool(difference)] * (len(report.rows) - 1)
    assert f"* torch {difference}" in str(report) if difference else "*" not in str(report)


def test_custom_rule_is_compared_with_torch_backend(step_calls):
    assert list(compute_rows_by_name(make_single_param_list(), SignSGD)) == ["fusedopt", "unfused"]
    assert {call.groups[0].get("backend", "auto") for call in step_calls} == {"auto", "torch"}


def test_meta_model_excludes_frozen_weights_and_counts_tied_weights_once():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(1 << 20, 1 << 20).requires_grad_(False), *[nn.Linear(64, 64, False)] * 2)
    report = run_compare(model, fusedopt.Adagrad, device=DEVICE)
    assert "4,096 float32 elements in 1 tensor" in report.title
    assert [(row.state_bytes, row.differences) for row in report.rows] == [(4 * NUMEL, ())] * len(report.rows)


def test_sparse_embedding_gets_sparse_grads_and_failing_peer_is_reported(step_calls):
    report = run_compare(nn.Embedding(1000, 8, sparse=True, device=DEVICE), fusedopt.Adagrad, lookups=50)
    grads = [call.grads[0] for call in step_calls]
    assert {(grad.is_sparse, grad._nnz()) for grad in grads} == {(True, 50)}
    expected_names = ["fusedopt", *UNFUSED_TORCH_NAMES]
    assert [(row.name, row.bytes_moved) for row in report.rows] == [(name, None) for name in expected_names]
    assert "assumed to name 50 random rows" in str(report)
    assert "torch-fused does not run here" in str(report)


def test_compiled_steps_are_compiled_once_and_compared_with_each_other(monkeypatch):
    compiled_steps = []
    monkeypatch.setattr(torch, "compile", lambda step: compiled_steps.append(step) or step)
    rows = compute_rows_by_name(make_single_param_list(), compiled=True)
    assert list(rows) == ["fusedopt", *TORCH_NAMES, "fusedopt-compiled", "torch-compiled"]
    assert rows["torch-compiled"].speedup == rows["torch-compiled"].seconds / rows["fusedopt-compiled"].seconds
    assert [type(step.__self__) for step in compiled_steps] == [fusedopt.SGD, torch.optim.SGD]


def test_table_columns_are_computed_from_timer_samples(monkeypatch):
    def record_fixed_sample(self):
        self._step()
        self.wall_seconds.append(4e-5 if isinstance(self._step.__self__, fusedopt.SGD) else 1e-4)

    monkeypatch.setattr(profiling.StepTimer, "record_sample", record_fixed_sample)
    lines = str(run_compare(make_single_param_list(), momentum=0.9)).splitlines()
    columns_by_name = {name: columns for name, *columns in map(str.split, filter(None, lines))}
    assert columns_by_name["fusedopt"][:4] == ["0.040", "-", "2.05", "205%"]  # 20 bytes per element
    assert columns_by_name["torch-fused"][:4] == ["0.100", "2.50x", "0.819", "82%"]


def test_copy_bandwidth_counts_reads_and_writes(monkeypatch):
    monkeypatch.setattr(profiling.StepTimer, "measure_min_seconds", lambda self, sample_count: 2.0)
    assert measure_copy_bandwidth(torch.device("cpu")) == 256 * 2**20


def test_bytes_moved_includes_all_state_except_step_counter():
    (param,) = make_single_param_list(torch.bfloat16)
    param.grad, optimizer = torch.ones_like(param), torch.optim.SGD([param])
    codes, scales = torch.zeros(NUMEL, dtype=torch.int8), torch.zeros(NUMEL // 32, dtype=torch.int8)
    optimizer.state[param] = {"step": torch.tensor(1.0), "m_codes": codes, "m_scales": scales}
    assert steps.Step(optimizer, optimizer.step).compute_bytes_moved() == NUMEL * (6 + 2 * (1 + 1 / 32))


@pytest.mark.parametrize(
    ("make_input", "optimizer_class", "options", "message"),
    [
        (make_single_param_list, torch.optim.SGD, {}, "subclass of fusedopt.Optimizer.*got <class .torch.optim"),
        (make_single_param_list, fusedopt.ConjugateGradient, {}, "subclass of fusedopt.Optimizer"),
        (make_single_param_list, "AdamW", {}, "subclass of fusedopt.Optimizer"),
        (make_single_param_list, fusedopt.SGD, {"betas": (0.9, 0.9)}, "unexpected keyword argument 'betas'"),
        (make_single_param_list, fusedopt.SGD, {"seconds": 0}, "seconds must be positive, got 0"),
        (make_single_param_list, fusedopt.SGD, {"device": "meta"}, "device must be able to run kernels.*got 'meta'"),
        (make_single_param_list, fusedopt.SGD, {"device": "cuda:99"}, "device index must be less than.*got cuda:99"),
        (lambda: make_single_param_list()[0], fusedopt.SGD, {}, "model_or_params must be a module, or an iterable"),
        (lambda: [1.0], fusedopt.SGD, {}, "parameter 0 must be a tensor.*got float"),
        (lambda: make_single_param_list() * 2, fusedopt.SGD, {}, "parameter 1 must occur once"),
        (lambda: [{"lr": 1.0}], fusedopt.SGD, {}, "group 0 must have a 'params' key"),
        (lambda: nn.LazyLinear(2), fusedopt.SGD, {}, "weight must be initialized"),
        (lambda: nn.Linear(2, 2).requires_grad_(False), fusedopt.SGD, {}, "parameter that requires a gradient"),
        (lambda: nn.Embedding(2, 2, sparse=True), fusedopt.RMSprop, {}, "sparse gradients.*weight"),
    ],
)
def test_compare_rejects_invalid_arguments(make_input, optimizer_class, options, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        run_compare(make_input(), optimizer_class, **options)


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
def test_compare_runs_with_autograd_disabled(grad_mode):
    params = list(nn.Linear(4, 4, device=DEVICE).named_parameters())
    with grad_mode():
        assert list(compute_rows_by_name(params, fusedopt.AdamW)) == ["fusedopt", *TORCH_NAMES]


@pytest.mark.gpu
def test_launches_are_counted_without_profiler_in_calling_process(monkeypatch):
    monkeypatch.delattr(torch.profiler, "profile")
    monkeypatch.setattr(comparison, "_count_launches_in_subprocess", _count_launches_in_subprocess)
    assert all(row.launches is not None for row in run_compare(make_single_param_list()).rows)


def test_cli_prints_report_progress_and_option_errors(capfd, tmp_path):
    """The successful run uses a subprocess, because the profiler reads its log level only at its first start."""
    script = """
import os, sys
from fusedopt.__main__ import main
os.dup2(os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT), 2)
main(sys.argv[2:])
"""
    arguments = ["--model=mlp", "momentum=0.5", "--optimizer=SGD", "--dtype=bfloat16", "--seconds=1e-6"]
    stdout = run_python("-c", script, tmp_path / "stderr", *arguments, "rounding=master")
    stderr = (tmp_path / "stderr").read_bytes().decode()
    assert "mlp: SGD(momentum=0.5, rounding='master') on 4,996 bfloat16 elements in 6 tensors" in stdout
    assert "] torch-fused" in stderr
    assert "\n" not in stderr
    with pytest.raises(SystemExit):
        cli.main(["--model=mlp", "rounding=up"])
    assert "error: rounding must be one of" in capfd.readouterr().err


def test_importing_fusedopt_does_not_import_timing():
    script = """
import fusedopt, runpy, sys
assert "fusedopt.timing" not in sys.modules
runpy.run_module("fusedopt", run_name="__main__")
"""
    assert "--optimizer {SGD,Adagrad,Adam,AdamW," in run_python("-c", script, "--help")


def test_compare_docstring_example_passes():
    results = doctest.testmod(comparison)
    assert (results.failed, results.attempted) == (0, 3)
