"""One suite for a GPU, for Triton's interpreter, and for any driver that runs kernels on CPU tensors."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

import fusedopt
from fusedopt import backends
from fusedopt.backends.cpu import CPULauncher
from fusedopt.backends.triton import Kernel
from fusedopt.runtime import trace_cache
from tests.support import BACKENDS, DEVICE

PASSED = pytest.StashKey[bool]()

if os.environ.get("TRITON_INTERPRET") == "1":
    from triton.runtime.interpreter import InterpretedFunction

    # The interpreter patches `triton.language` at each call of a device function, which dominates its run time. The
    # kernel launch has patched it already for fusedopt's functions.
    original_call = InterpretedFunction.__call__
    InterpretedFunction.__call__ = lambda self, *args, **kwargs: (
        self.rewrite()(*args, **kwargs) if "fusedopt" in self.fn.__module__ else original_call(self, *args, **kwargs)
    )


def pytest_report_header():
    return f"fusedopt: torch {torch.__version__} on {DEVICE}, TRITON_INTERPRET={os.environ.get('TRITON_INTERPRET')}"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark each case with its backend. Of a test that is `slow_in_interpreter`, only the Triton cases are slow."""
    for item in items:
        params = getattr(getattr(item, "callspec", None), "params", {})
        if (backend := params.get("backend", params.get("kernel"))) in ("triton", "cpu"):
            item.add_marker(f"{backend}_backend")
        if item.get_closest_marker("slow_in_interpreter") and backend == "triton":
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and DEVICE.type != "cuda":
        pytest.skip("needs a GPU")
    torch.manual_seed(0)


def pytest_runtest_makereport(item, call):
    item.stash[PASSED] = call.when == "call" and call.excinfo is None


@pytest.fixture(autouse=True)
def clear_shared_traces():
    """A trace must not outlive a test, which may have patched the tracer."""
    classes = [fusedopt.Optimizer]
    for optimizer_class in classes:
        classes += optimizer_class.__subclasses__()
        setattr(optimizer_class, trace_cache.SHARED_TRACES_ATTRIBUTE, None)


@pytest.fixture
def kernel_names(monkeypatch):
    """The name of each Triton kernel that has been launched, as a profiler would show it."""
    names, launch = [], Kernel.launch
    monkeypatch.setattr(Kernel, "launch", lambda self, *args: (launch(self, *args), names.append(self.name)))
    return names


@pytest.fixture
def launches(kernel_names, monkeypatch):
    """A short name for each pass that Triton has launched, without the prologue and key kernels."""
    names, launch = [], Kernel.launch

    def record_launch(self, *args):
        launch(self, *args)
        name = self.name.rpartition("_")[2]
        if name not in ("prologue", "keys"):
            names.append("update" if "float" in name else name)

    monkeypatch.setattr(Kernel, "launch", record_launch)
    return names


@pytest.fixture
def cpu_calls(monkeypatch):
    """The name of each program that the CPU kernel has run."""
    names, call = [], CPULauncher.launch
    monkeypatch.setattr(CPULauncher, "launch", lambda *args: (call(*args), names.append(args[1].name)))
    return names


@pytest.fixture(params=BACKENDS)
def backend(request, launches, cpu_calls):
    """Each backend in turn. The test fails unless that backend is the one that ran."""
    yield request.param
    if request.node.stash[PASSED]:  # a test that was skipped, or has failed, may have run nothing
        assert bool(launches) == (request.param == "triton")
        assert bool(cpu_calls) == (request.param == "cpu") or DEVICE.type == "cuda"


@pytest.fixture
def auto_backend(backend, monkeypatch):
    """`backend="auto"`, with each backend as the default in turn, for tests in which some tensors cannot be fused."""
    get_default = backends.get_default_backend
    monkeypatch.setattr(
        backends, "get_default_backend", lambda device: backend if device == DEVICE else get_default(device)
    )
    return "auto"
