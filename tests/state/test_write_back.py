"""Assignment to `optimizer.state`: steps update swapped-in tensors in place, and replaced state is freed."""

import copy
import gc
import weakref
from collections import defaultdict

import pytest
import torch

import fusedopt
from tests.support import assert_equal, clone_params, make_params, set_random_grads, take_snapshot

# One shape for each checkpoint layout of int8 scales: per row, per element, and flat.
SHAPES = [(4, 64), (40,), (16400,)]

requires_swap_in = pytest.mark.skipif(
    not hasattr(torch.optim, "swap_in_optimizer_params_and_state"),
    reason="requires torch.optim.swap_in_optimizer_params_and_state",
)
parametrize_wrapper = pytest.mark.parametrize("use_wrapper", [False, True], ids=["direct", "wrapped"])


class OptimizerWrapper:
    """Forwards `state` and `param_groups` through properties, like accelerate's `AcceleratedOptimizer`."""

    def __init__(self, optimizer):
        self.optimizer = optimizer

    @property
    def state(self):
        return self.optimizer.state

    @state.setter
    def state(self, state):
        self.optimizer.state = state

    @property
    def param_groups(self):
        return self.optimizer.param_groups

    def step(self):
        self.optimizer.step()


def train_adamw(state_dtype, backend, shapes=SHAPES):
    """Return the parameters and the optimizer after one step."""
    params = make_params(shapes)
    optimizer = fusedopt.AdamW(params, state_dtype=state_dtype, backend=backend)
    set_random_grads(params)
    optimizer.step()
    return params, optimizer


def step_with_swapped_state(optimizer, params, checkpoint, use_wrapper):
    """Take one step on `params` and `checkpoint`, and assert that the optimizer's own tensors are unchanged."""
    expected_snapshot = take_snapshot(optimizer)
    target = OptimizerWrapper(optimizer) if use_wrapper else optimizer
    with torch.optim.swap_in_optimizer_params_and_state(target, dict(enumerate(params)), checkpoint):
        target.step()
    assert_equal(take_snapshot(optimizer), expected_snapshot)


def list_step_counts(checkpoint):
    return [param_state["step"].item() for param_state in checkpoint["state"].values()]


@requires_swap_in
@parametrize_wrapper
@pytest.mark.parametrize("state_dtype", [None, torch.int8], ids=str)
def test_swap_in_updates_checkpoint_tensors_in_place(state_dtype, use_wrapper, backend):
    params, optimizer = train_adamw(state_dtype, backend)
    swapped_params, checkpoint = clone_params(params), copy.deepcopy(optimizer.state_dict())
    for _ in range(2):
        set_random_grads(params, swapped_params)
        step_with_swapped_state(optimizer, swapped_params, checkpoint, use_wrapper)
        optimizer.step()
    assert_equal(swapped_params, params)
    assert_equal(checkpoint["state"], optimizer.state_dict()["state"])
    assert list_step_counts(checkpoint) == [3] * len(SHAPES)


@requires_swap_in
@parametrize_wrapper
def test_swap_in_increments_step_counter_that_requires_conversion(use_wrapper, backend):
    """An int64 counter is converted on every device, as an fp32 counter on the host is for a CUDA parameter."""
    params, optimizer = train_adamw(torch.int8, backend, SHAPES[:2])
    checkpoint = copy.deepcopy(optimizer.state_dict())
    step_counters = [torch.tensor(7), torch.tensor(9)]
    for param_state, step_counter in zip(checkpoint["state"].values(), step_counters, strict=True):
        param_state["step"] = step_counter
    swapped_params = clone_params(params)
    set_random_grads(swapped_params)
    step_with_swapped_state(optimizer, swapped_params, checkpoint, use_wrapper)
    assert_equal(step_counters, [torch.tensor(8), torch.tensor(10)])


parametrize_mismatched_dtypes = pytest.mark.parametrize(
    ("checkpoint_dtype", "optimizer_dtype"), [(torch.int8, None), (None, torch.int8), (torch.bfloat16, None)], ids=str
)


@requires_swap_in
@parametrize_wrapper
@parametrize_mismatched_dtypes
def test_swap_in_uses_state_dtype_of_checkpoint_groups(checkpoint_dtype, optimizer_dtype, use_wrapper, backend):
    _, optimizer = train_adamw(optimizer_dtype, backend)
    source_params, source_optimizer = train_adamw(checkpoint_dtype, backend)
    swapped_params, checkpoint = clone_params(source_params), copy.deepcopy(source_optimizer.state_dict())
    set_random_grads(source_params, swapped_params)
    step_with_swapped_state(optimizer, swapped_params, checkpoint, use_wrapper)
    source_optimizer.step()
    assert_equal(swapped_params, source_params)
    assert_equal(checkpoint["state"], source_optimizer.state_dict()["state"])
    assert list_step_counts(checkpoint) == [2] * len(SHAPES)
    assert optimizer.param_groups[0]["state_dtype"] is optimizer_dtype


@requires_swap_in
@parametrize_wrapper
@parametrize_mismatched_dtypes
@pytest.mark.filterwarnings("ignore:loading this checkpoint loses precision")
def test_swap_in_writes_converted_state_back_in_checkpoint_dtype(
    checkpoint_dtype, optimizer_dtype, use_wrapper, backend
):
    """The groups select `optimizer_dtype`, so the result must equal a load, a step, and a load in reverse."""
    _, optimizer = train_adamw(optimizer_dtype, backend)
    source_params, source_optimizer = train_adamw(checkpoint_dtype, backend)
    checkpoint = copy.deepcopy(source_optimizer.state_dict())
    checkpoint["param_groups"] = optimizer.state_dict()["param_groups"]
    swapped_params, reference_params = clone_params(source_params), clone_params(source_params)
    reference_optimizer = fusedopt.AdamW(reference_params, state_dtype=optimizer_dtype, backend=backend)
    reference_optimizer.load_state_dict(source_optimizer.state_dict())
    set_random_grads(swapped_params, reference_params)
    step_with_swapped_state(optimizer, swapped_params, checkpoint, use_wrapper)
    reference_optimizer.step()
    source_optimizer.load_state_dict(reference_optimizer.state_dict())
    assert_equal(swapped_params, reference_params)
    assert_equal(checkpoint["state"], source_optimizer.state_dict()["state"])
    assert list_step_counts(checkpoint) == [2] * len(SHAPES)


def make_storage_refs(state):
    return [weakref.ref(tensor.untyped_storage()) for param_state in state.values() for tensor in param_state.values()]


@parametrize_wrapper
@pytest.mark.parametrize("state_dtype", [None, torch.int8], ids=str)
@pytest.mark.parametrize("state_origin", ["allocated", "assigned"])
def test_state_reset_frees_previous_state(state_origin, state_dtype, use_wrapper, backend):
    """Assigned int8 state has scales in checkpoint layouts, so both the originals and their copies must be freed."""
    params, optimizer = train_adamw(state_dtype, backend, SHAPES[:2])
    target = OptimizerWrapper(optimizer) if use_wrapper else optimizer
    storage_refs = make_storage_refs(optimizer.state)
    if state_origin == "assigned":
        target.state = dict(zip(params, copy.deepcopy(optimizer.state_dict())["state"].values(), strict=True))
        storage_refs += make_storage_refs(optimizer.state)
        optimizer.step()
        storage_refs += make_storage_refs(optimizer.state)
    target.state = defaultdict(dict)
    gc.collect()
    assert storage_refs
    assert [storage_ref() for storage_ref in storage_refs] == [None] * len(storage_refs)
    optimizer.step()
    assert list_step_counts(optimizer.state_dict()) == [1] * len(params)


def make_inference_tensor():
    with torch.inference_mode():
        return torch.ones(4, 64, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    "make_buffer",
    [lambda: torch.ones(64).expand(4, 64), lambda: torch.ones(4, 64).to_sparse(1), make_inference_tensor],
    ids=["expanded", "sparse", "inference"],
)
def test_replacing_state_skips_assigned_tensor_that_cannot_be_written(make_buffer):
    set_random_grads(params := make_params([(4, 64)]))
    optimizer, buffer = fusedopt.SGD(params, momentum=0.9), make_buffer()
    optimizer.state = defaultdict(dict, {params[0]: {"momentum_buffer": buffer}})
    optimizer.step()
    optimizer.state = defaultdict(dict)
    assert not optimizer.state
    assert buffer.to_dense().unique().tolist() == [1]


def test_replacing_state_keeps_later_updates_of_assigned_tensors():
    set_random_grads(params := make_params([(4, 64)]))
    (torch_optimizer := torch.optim.AdamW(params)).step()
    optimizer = fusedopt.AdamW(params, state_dtype="int8")
    optimizer.state = defaultdict(dict, {params[0]: dict(torch_optimizer.state[params[0]])})
    optimizer.step()
    torch_optimizer.step()
    expected_snapshot = take_snapshot(torch_optimizer)
    optimizer.state = defaultdict(dict)
    assert_equal(take_snapshot(torch_optimizer), expected_snapshot)
