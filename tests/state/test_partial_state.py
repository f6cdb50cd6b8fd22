"""`torch.distributed.checkpoint` in one process, with optimizers that have state for only some parameters."""

import copy
from typing import NamedTuple

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

import fusedopt
from tests.support import DEVICE, ROOT, assert_equal, set_random_grads
from tests.support.int8 import dequantize_entry

pytestmark = pytest.mark.filterwarnings("ignore:.*(single process|TypedStorage)")
parametrize_flatten = pytest.mark.parametrize("flatten", [False, True])


class TrainingRun(NamedTuple):
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer


def make_model(dtype=torch.float32):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.LayerNorm(8), torch.nn.Linear(8, 2)).to(DEVICE, dtype)


def run_steps(run, seeds, skipped_indices=()):
    """Take one step per seed. The parameters at `skipped_indices` get no gradient."""
    for seed in seeds:
        torch.manual_seed(seed)
        set_random_grads(list(run.model.parameters()), skip=skipped_indices)
        run.optimizer.step()
    run.optimizer.zero_grad()


def load_checkpoint(run, checkpoint_directory, flatten):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    checkpoint = {"opt": get_optimizer_state_dict(*run, options=options)}
    dcp.load(checkpoint, checkpoint_id=checkpoint_directory)
    set_optimizer_state_dict(*run, checkpoint["opt"], options=options)


def transfer_checkpoint(source_run, target_run, checkpoint_directory, flatten):
    """With `checkpoint_directory=None`, pass a deep copy, which simulates a full state dict read from a file."""
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    state_dict = get_optimizer_state_dict(*source_run, options=options)
    target_run.model.load_state_dict(source_run.model.state_dict())
    if checkpoint_directory is None:
        set_optimizer_state_dict(*target_run, copy.deepcopy(state_dict), options=options)
    else:
        dcp.save({"opt": state_dict}, checkpoint_id=checkpoint_directory)
        load_checkpoint(target_run, checkpoint_directory, flatten)


def assert_same_trajectory(source_run, target_run, skipped_indices=()):
    for run in (source_run, target_run):
        run_steps(run, range(10, 13), skipped_indices)
    assert_equal(target_run.model.state_dict(), source_run.model.state_dict())


@parametrize_flatten
@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("library", [fusedopt, torch.optim], ids=["fusedopt", "torch_control"])
def test_adagrad_resumes_with_layer_unfrozen_after_construction(library, flatten, on_disk, tmp_path):
    def make_run():
        model = make_model()
        model[0].requires_grad_(False)
        optimizer = library.Adagrad(model.parameters())
        return TrainingRun(model.requires_grad_(), optimizer)

    source_run, target_run = make_run(), make_run()
    run_steps(source_run, range(3))
    transfer_checkpoint(source_run, target_run, tmp_path if on_disk else None, flatten)
    assert_same_trajectory(source_run, target_run)


@parametrize_flatten
@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("rounding", ["stochastic", "master"])
@pytest.mark.parametrize("case", ["unused_param", "fp32_layer_norm", "target_has_grads"])
@pytest.mark.slow_in_interpreter
def test_bf16_sgd_without_momentum_resumes_with_rounding_state(case, rounding, flatten, on_disk, backend, tmp_path):
    def make_run():
        model = make_model(torch.bfloat16)
        model[1].to(torch.float32 if case == "fp32_layer_norm" else torch.bfloat16)
        return TrainingRun(model, fusedopt.SGD(model.parameters(), rounding=rounding, backend=backend))

    source_run, target_run = make_run(), make_run()
    skipped_indices = (4,) if case == "unused_param" else ()
    run_steps(source_run, range(3), skipped_indices)
    if case == "target_has_grads":
        set_random_grads(list(target_run.model.parameters()))
    transfer_checkpoint(source_run, target_run, tmp_path if on_disk else None, flatten)
    assert_same_trajectory(source_run, target_run, skipped_indices)


@parametrize_flatten
def test_sgd_resumes_with_momentum_enabled_after_first_state_dict_call(flatten, tmp_path):
    def make_run():
        model = make_model(torch.bfloat16)
        optimizer = fusedopt.SGD(model.parameters())
        optimizer.state_dict()  # accelerate calls `state_dict` when it wraps an optimizer
        optimizer.param_groups[0]["momentum"] = 0.9  # a scheduler such as `OneCycleLR` assigns the momentum
        return TrainingRun(model, optimizer)

    source_run, target_run = make_run(), make_run()
    run_steps(source_run, range(3))
    transfer_checkpoint(source_run, target_run, tmp_path, flatten)
    assert_same_trajectory(source_run, target_run)


@parametrize_flatten
def test_distributed_checkpoint_of_format_1_loads_completely(flatten, backend):
    """The fixture was saved after `run_steps(run, range(2))`, and lacks the group keys that later versions added."""
    options = {"momentum": 0.9, "weight_decay": 0.1, "decoupled_decay": True, "max_grad_norm": 1.0, "seed": 3}
    model = make_model()
    optimizer = fusedopt.RMSpropTF(model.parameters(), **options, backend=backend)
    checkpoint_directory = ROOT / "tests" / "data" / "checkpoints" / ("distributed-flat" if flatten else "distributed")
    load_checkpoint(TrainingRun(model, optimizer), checkpoint_directory, flatten)
    actual_state = {
        param_id: {key: tensor.cpu() for key, tensor in param_state.items()}
        for param_id, param_state in optimizer.state_dict()["state"].items()
    }
    assert_equal(actual_state, torch.load(checkpoint_directory / "state.pt", weights_only=True))
    group = optimizer.param_groups[0]
    assert (optimizer.max_grad_norm, optimizer.seed, group["decoupled_weight_decay"]) == (1.0, 3, True)


@parametrize_flatten
def test_distributed_checkpoint_resumes_with_state_dtype_dict(flatten, tmp_path):
    def make_run():
        model = make_model()
        return TrainingRun(model, fusedopt.AdamW(model.parameters(), state_dtype={"exp_avg": "int8"}))

    source_run, target_run = make_run(), make_run()
    run_steps(source_run, range(2))
    transfer_checkpoint(source_run, target_run, tmp_path, flatten)
    assert_same_trajectory(source_run, target_run)


def test_stored_distributed_checkpoint_of_int8_amsgrad_loads_with_explicit_dtypes():
    """Format 2 has `exp_avg_sq` in 8 bits. `dcp.load` needs an optimizer with the same keys as the checkpoint."""
    model, state_dtype = make_model(), dict.fromkeys(("exp_avg", "exp_avg_sq", "max_exp_avg_sq"), "int8")
    optimizer = fusedopt.AdamW(model.parameters(), amsgrad=True, state_dtype=state_dtype)
    checkpoint_directory = ROOT / "tests" / "data" / "checkpoints" / "distributed-int8-amsgrad"
    load_checkpoint(TrainingRun(model, optimizer), checkpoint_directory, flatten=False)
    optimizer.param_groups[0]["state_dtype"] = "int8"
    expected_states = torch.load(checkpoint_directory / "state.pt", weights_only=True)["state"]
    for param, expected_state in zip(model.parameters(), expected_states.values(), strict=True):
        expected = {key: dequantize_entry(expected_state, key) for key in state_dtype}
        assert_equal({key: optimizer.get_state(param, key).cpu().double() for key in state_dtype}, expected)
    run_steps(TrainingRun(model, optimizer), [0])
    assert optimizer.state[param]["exp_avg_sq"].dtype is torch.bfloat16
