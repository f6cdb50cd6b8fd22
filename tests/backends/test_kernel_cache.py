"""Compiled kernels are reused only where they are valid, and freed when they are no longer in use."""

import gc
import types
import weakref
from unittest import mock

import pytest
import torch

from fusedopt.backends.triton import Kernel
from fusedopt_kernels.ir import KERNEL_CACHE_CAPACITY, Program
from tests.support import make_params, set_random_grads
from tests.support.rules import make_rule_optimizer


def list_live_programs():
    gc.collect()
    return [value for value in gc.get_objects() if type(value) is Program]


@pytest.mark.slow
@pytest.mark.latest_only
def test_programs_of_deleted_optimizers_are_evicted(backend):
    def run_distinct_rule(factor):
        make_rule_optimizer(lambda p, g, state, group: p - factor * g, params, backend=backend).step()

    set_random_grads(params := make_params([(2,)]))
    previous_programs = weakref.WeakSet(list_live_programs())
    for index in range(KERNEL_CACHE_CAPACITY + 16):
        run_distinct_rule(1e-3 * index + 0.123)
    assert sum(program not in previous_programs for program in list_live_programs()) <= KERNEL_CACHE_CAPACITY


def make_jit_function(target_backend):
    """Return a mock of a `triton.JITFunction`."""
    compiled = mock.MagicMock(metadata=types.SimpleNamespace(target=types.SimpleNamespace(backend=target_backend)))
    function = mock.MagicMock(arg_names=["NAME"], device_caches={0: ({"key": compiled, "other": None},)})
    function.__getitem__.return_value.return_value = compiled
    return function


@pytest.mark.parametrize(("target_backend", "expected_dispatch_count"), [("cuda", 1), ("hip", 2)])
def test_rocm_kernel_is_dispatched_again_for_tensor_of_2_gib(target_backend, expected_dispatch_count):
    function = make_jit_function(target_backend)
    kernel = Kernel(function, NAME="update")
    for nbytes in (16, 2**31 - 1, 2**31, 16):
        kernel.launch(1, 0, torch.empty(nbytes, dtype=torch.uint8, device="meta"))
    assert function.__getitem__.call_count == expected_dispatch_count


def test_deleted_kernel_is_evicted_from_triton_cache():
    function = make_jit_function("cuda")
    Kernel(function, NAME="update").launch(1, 0)
    assert list(function.device_caches[0][0]) == ["other"]
