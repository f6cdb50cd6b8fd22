"""The cost of a step in kernel launches, memory traffic and temporary tensors, by counting instead of timing."""

import os
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fusedopt
from tests.support import FULL_OPTIONS, OptimizerPair, make_params, parametrize_optimizers, randn, set_random_grads


class OperatorRecorder(TorchDispatchMode):
    """Records the name of each dispatched operator, and the largest `numel` of a newly allocated output."""

    def __init__(self):
        super().__init__()
        self.operator_names, self.max_output_numel = set(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.operator_names.add(op.overloadpacket.__name__)
        if not any(output.alias_info for output in op._schema.returns):
            numels = [leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
            self.max_output_numel = max([self.max_output_numel, *numels])
        return result


@parametrize_optimizers
def test_step_over_100_groups_is_one_launch(name, launches):
    def make_groups(params):
        return [{"params": [p], "lr": 0.001 * (i + 1), "weight_decay": 0.01 * (i % 7)} for i, p in enumerate(params)]

    OptimizerPair(name, "triton", make_params([(8,)] * 100), groups=make_groups).step()
    assert launches == ["update"]


@pytest.mark.parametrize(
    ("name", "dtype", "options", "expected_kernels"),
    [
        ("RMSprop", torch.float32, {}, ["rmsprop_float32"]),
        ("AdamW", torch.float32, {}, ["adamw_float32_prologue", "adamw_float32"]),
        ("SGD", torch.bfloat16, {}, ["sgd_bfloat16_prologue", "sgd_bfloat16"]),
        ("SGD", torch.float32, {"max_grad_norm": 1.0}, ["grad_squares", "clip", "sgd_float32"]),
    ],
)
def test_steady_state_step_launches_expected_kernels_and_no_torch_operators(
    name, dtype, options, expected_kernels, kernel_names
):
    """Only a program that reads the step counter needs a prologue kernel."""
    params = make_params(dtype=dtype)
    opt = getattr(fusedopt, name)(params, backend="triton", **options)
    set_random_grads(params)
    opt.step()
    with OperatorRecorder() as recorder:
        opt.step()
    assert kernel_names == [f"fusedopt_{kernel}" for kernel in expected_kernels] * 2
    # Triton's interpreter calls these operators to copy the kernel arguments.
    assert recorder.operator_names <= {"set_", "copy_", "empty", "new_empty", "detach"}


@pytest.fixture
def access_sizes(monkeypatch):
    """The size in bytes of each load and store that Triton's interpreter has executed."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("needs Triton's interpreter")
    from triton.runtime.interpreter import InterpreterBuilder

    sizes = []
    for method_name, mask_index in (("create_masked_load", 0), ("create_masked_store", 1)):
        original_method = getattr(InterpreterBuilder, method_name)

        def record_access(self, pointers, *args, original_method=original_method, mask_index=mask_index):
            sizes.append(int(args[mask_index].data.sum()) * pointers.get_element_ty().primitive_bitwidth // 8)
            return original_method(self, pointers, *args)

        monkeypatch.setattr(InterpreterBuilder, method_name, record_access)
    return sizes


@pytest.mark.parametrize(
    ("name", "options", "dtype", "min_bytes_per_element"),
    [
        ("SGD", FULL_OPTIONS["SGD"], torch.float32, 20),
        ("RMSprop", {}, torch.float32, 20),
        ("RMSprop", FULL_OPTIONS["RMSprop"], torch.float32, 36),
        ("RMSprop", {**FULL_OPTIONS["RMSprop"], "max_grad_norm": 1.0}, torch.float32, 40),
        ("Adagrad", FULL_OPTIONS["Adagrad"], torch.float32, 20),
        ("AdamW", {}, torch.float32, 28),
        ("AdamW", {"max_grad_norm": 1.0}, torch.float32, 32),
        ("AdamW", {}, torch.bfloat16, 14),
        ("AdamW", {"state_dtype": torch.int8}, torch.bfloat16, 10.125),
        ("SGD", FULL_OPTIONS["SGD"], torch.bfloat16, 10),
        ("SGD", {**FULL_OPTIONS["SGD"], "rounding": "master"}, torch.bfloat16, 14),
        ("RMSprop", {**FULL_OPTIONS["RMSprop"], "state_dtype": torch.bfloat16}, torch.bfloat16, 30),
    ],
)
def test_step_memory_traffic_is_within_3_percent_of_minimum(name, options, dtype, min_bytes_per_element, access_sizes):
    params = make_params([(640, 100), (20000,)], dtype)
    set_random_grads(params)
    getattr(fusedopt, name)(params, backend="triton", **options).step()
    assert min_bytes_per_element <= sum(access_sizes) / 84000 <= 1.03 * min_bytes_per_element


def test_cg_iteration_accesses_44_bytes_per_element(access_sizes):
    b = [randn((64, 100)), randn((10000,))]
    fusedopt.linalg.cg(lambda v: v, b, iterations=1, backend="triton")
    assert 44 <= sum(access_sizes) / 16400 - 12 <= 44.5  # initialization accesses 12 bytes per element


def forbid_calls_from_fusedopt(method):
    def check_caller(*args, **kwargs):
        caller_module = sys._getframe(1).f_globals["__name__"]
        assert not caller_module.startswith("fusedopt"), f"{caller_module} called Tensor.{method.__name__}"
        return method(*args, **kwargs)

    return check_caller


@parametrize_optimizers
@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_triton_step_has_no_host_reads_or_large_temporaries(name, max_grad_norm, launches, monkeypatch):
    params = make_params([(3000,), (50,)])
    opt = getattr(fusedopt, name)(params, backend="triton", max_grad_norm=max_grad_norm, **FULL_OPTIONS[name])
    set_random_grads(params)
    opt.step()
    for skip in [(), (1,)]:
        set_random_grads(params, skip=skip)
        with OperatorRecorder() as recorder, monkeypatch.context() as patch:
            for method_name in ("tolist", "numpy", "__array__"):  # these read a tensor without dispatching an operator
                patch.setattr(torch.Tensor, method_name, forbid_calls_from_fusedopt(getattr(torch.Tensor, method_name)))
            opt.step()
        assert recorder.max_output_numel < 100
        assert "_local_scalar_dense" not in recorder.operator_names
    assert launches == (["squares", "clip", "update"] if max_grad_norm else ["update"]) * 3


@parametrize_optimizers
def test_eager_step_has_bounded_temporaries(name):
    params = [torch.nn.Parameter(torch.randn(numel)) for numel in [2**23] + [4096] * 15]
    opt = getattr(fusedopt, name)(params, backend="torch", **FULL_OPTIONS[name])
    set_random_grads(params)
    opt.step()
    with OperatorRecorder() as recorder:
        opt.step()
    assert 0 < recorder.max_output_numel <= 2**22
