"""Compilation of the Triton kernels for real GPU targets. No test requires a GPU."""

import json

import pytest

from fusedopt.backends.triton import REDUCTION_GRID_SIZE
from tests.support import run_python

COMPILER_ENV = {"TRITON_INTERPRET": "0"}


@pytest.mark.offline
@pytest.mark.parametrize(
    "target", ["sm_90", *(pytest.param(name, marks=pytest.mark.latest_only) for name in ("sm_80", "sm_100", "gfx942"))]
)
def test_kernel_variants_compile_within_resource_limits(target):
    kernels = json.loads(run_python("-m", "tests.kernels.compile_kernels", target, env=COMPILER_ENV))
    assert len(kernels) >= (90 if target == "sm_90" else 30)
    assert all(kernel["binary_bytes"] for kernel in kernels)
    if target == "sm_90":
        assert max(kernel.get("issue_utilization", 0) for kernel in kernels) > 0.3
        for kernel in kernels:
            max_issue_utilization = 0.9 if kernel.get("int8_vectorized_fraction") else 0.7
            assert kernel.get("issue_utilization", 0) < max_issue_utilization, kernel
            assert kernel.get("integer_utilization", 0) < 0.75, kernel
            assert kernel.get("resident_program_count", REDUCTION_GRID_SIZE) >= REDUCTION_GRID_SIZE, kernel
            assert kernel["local_bytes"] == 0, kernel
            assert kernel.get("vector_load_count", 1), kernel
            assert kernel.get("int8_vectorized_fraction", 1) > 0.98, kernel
            if "scalar_load_count" in kernel:
                assert kernel["scalar_load_count"], kernel
                assert kernel["scalar_load_count"] <= kernel["max_scalar_load_count"], kernel
                assert kernel["scalar_store_count"] <= kernel["max_scalar_store_count"], kernel
    if target == "gfx942":  # the approximate square root instruction must not receive a subnormal input
        assert all(kernel["scales_sqrt_input"] for kernel in kernels if kernel["name"] == "fusedopt_rmsprop_float32")


@pytest.mark.slow
def test_changing_hyperparameters_does_not_recompile():
    script = """
import torch, fusedopt
from benchmarks import offline
kernels = offline.install_driver()
param = torch.ones(8)
param.grad = param.clone()
optimizer = fusedopt.RMSprop([param], momentum=0.9, backend="triton")
for lr, momentum, weight_decay in [(0, 1, 0), (1, 0.5, 1), (0.0, 0.9, 0.1), (torch.tensor(1e-3), 0.85, 0.0)]:
    optimizer.param_groups[0].update(lr=lr, momentum=momentum, weight_decay=weight_decay)
    optimizer.step()
print(len(kernels))
"""
    assert run_python("-c", script, env=COMPILER_ENV) == "1\n"


@pytest.mark.slow
def test_constexprs_are_json_serializable_for_post_compile_hook():
    """torch's NVSHMEM integration installs such a hook."""
    script = """
import json, torch, triton, fusedopt
from benchmarks import offline
offline.install_driver()
specializations = []
def record_specialization(**hook_args):
    specializations.append(hook_args["compile"]["specialization_data"])
triton.knobs.runtime.jit_post_compile_hook = record_specialization
param = torch.ones(8, dtype=torch.bfloat16)
param.grad = param.clone()
fusedopt.AdamW([param], max_grad_norm=1.0, backend="triton").step()
print(len(list(map(json.loads, specializations))))
"""
    assert run_python("-c", script, env=COMPILER_ENV) == "4\n"


@pytest.mark.slow
def test_barrier_precedes_store_that_does_not_depend_on_its_load():
    script = """
import torch, fusedopt
from benchmarks import offline
from fusedopt.backends.triton import REDUCTION_GRID_SIZE
from tests.support.rules import make_rule_optimizer
kernels = offline.install_driver()
def rule(p, g, state, group):
    previous = state.get("x", 0.0, wide=True)
    state["x"] = group["lr"] + (previous if group["accumulate"] else 0)
    return p - previous * g
param = torch.ones(8, dtype=torch.bfloat16)
param.grad = param.clone()
for accumulate in (False, True):
    make_rule_optimizer(rule, [param], accumulate=accumulate, rounding="nearest", backend="triton").step()
print(kernels[0].asm["ttir"].count("barrier") - kernels[1].asm["ttir"].count("barrier"))
"""
    assert run_python("-c", script, env=COMPILER_ENV) == "3\n"  # one barrier per branch of the kernel
