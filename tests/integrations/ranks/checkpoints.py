"""Saving, loading and resharding optimizer state with `torch.distributed.checkpoint` and with FSDP1."""

from typing import NamedTuple

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import FullOptimStateDictConfig, FullyShardedDataParallel, StateDictType

import fusedopt
from tests.support import DEVICE, FULL_OPTIONS, assert_close, assert_equal, parametrize_optimizers

from .models import (
    FULL_BATCH,
    LOCAL_BATCH,
    SHARED_DIRECTORY,
    WORLD_SIZE,
    BatchShard,
    gather_tensor,
    gather_weights,
    make_model,
    parallelize_model,
    train_model,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(single process|TypedStorage)")
PRECISION_MODES = {
    "fp32": (torch.float32, {}),
    "stochastic": (torch.bfloat16, {}),
    "nearest": (torch.bfloat16, {"rounding": "nearest", "state_dtype": torch.float32}),
    "master": (torch.bfloat16, {"rounding": "master"}),
}


class Snapshot(NamedTuple):
    """Unsharded copies of a model's weights and of its optimizer's state."""

    weights: list[torch.Tensor]
    state: list[dict[str, torch.Tensor]]


class TrainingRun(NamedTuple):
    """A model, its optimizer, and the chunk of each batch that this rank processes."""

    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    batch_shard: BatchShard

    def run_steps(self, steps):
        train_model(self.model, self.optimizer, steps, self.batch_shard)

    def get_checkpoint(self):
        return dict(zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer), strict=True))

    def save_checkpoint(self, directory):
        dcp.save(self.get_checkpoint(), checkpoint_id=directory)

    def load_checkpoint(self, directory):
        checkpoint = self.get_checkpoint()
        dcp.load(checkpoint, checkpoint_id=directory)
        set_state_dict(
            self.model, self.optimizer, model_state_dict=checkpoint["model"], optim_state_dict=checkpoint["optimizer"]
        )

    def get_optimizer_state(self, **options):
        return get_optimizer_state_dict(self.model, self.optimizer, options=StateDictOptions(**options))

    def set_optimizer_state(self, state_dict, **options):
        set_optimizer_state_dict(self.model, self.optimizer, state_dict, options=StateDictOptions(**options))

    def take_snapshot(self):
        state = [
            {key: gather_tensor(value).double() for key, value in self.optimizer.state[p].items()}
            for p in self.model.parameters()
        ]
        return Snapshot([weight.clone() for weight in gather_weights(self.model)], state)

    def take_dequantized_snapshot(self):
        fp32_optimizer = fusedopt.AdamW(self.model.parameters(), state_dtype=torch.float32)
        fp32_optimizer.load_state_dict(self.optimizer.state_dict())
        return self._replace(optimizer=fp32_optimizer).take_snapshot()


@pytest.fixture
def checkpoint_directory(request):
    return SHARED_DIRECTORY / request.node.name


def make_run(name, precision_mode, strategy="fsdp", library=fusedopt, **options):
    """With `strategy=None`, the model is not sharded."""
    dtype, precision_options = PRECISION_MODES[precision_mode]
    model = make_model(dtype)
    batch_shard = parallelize_model(model, strategy) if strategy else FULL_BATCH
    optimizer = getattr(library, name)(model.parameters(), **FULL_OPTIONS[name], **precision_options, **options)
    return TrainingRun(model, optimizer, batch_shard)


@parametrize_optimizers
@pytest.mark.parametrize("precision_mode", PRECISION_MODES)
def test_dcp_checkpoint_resumes_and_reshards_exactly(name, precision_mode, checkpoint_directory, launches):
    run = make_run(name, precision_mode, backend="triton")
    run.run_steps(range(2))
    run.save_checkpoint(checkpoint_directory)
    saved_snapshot = run.take_snapshot()
    run.run_steps([2])

    resumed_run = make_run(name, precision_mode, backend="triton")
    if precision_mode == "master":  # a script may initialize master weights before it loads a checkpoint
        resumed_run.optimizer.set_master_weight(resumed_run.model[0].bias, torch.ones(24))
    resumed_run.load_checkpoint(checkpoint_directory)
    resumed_run.run_steps([2])
    assert_equal(resumed_run.take_snapshot(), run.take_snapshot())
    assert launches.count("update") >= 4

    for strategy in (None, "hsdp") if WORLD_SIZE == 4 else (None,):  # "hsdp" has two shards per parameter
        resharded_run = make_run(name, precision_mode, strategy)
        resharded_run.load_checkpoint(checkpoint_directory)
        assert_equal(resharded_run.take_snapshot(), saved_snapshot)


@pytest.mark.parametrize("precision_mode", ["stochastic", "nearest", "master"])
def test_full_state_dict_round_trip_preserves_state(precision_mode, backend):
    run = make_run("RMSprop", precision_mode, backend=backend)
    run.run_steps(range(2))
    state_dict = run.get_optimizer_state(full_state_dict=True)
    resumed_run = make_run("RMSprop", precision_mode, backend=backend)
    resumed_run.set_optimizer_state(state_dict, full_state_dict=True)
    assert_equal(resumed_run.take_snapshot().state, run.take_snapshot().state)
    assert all(state["square_avg"].device == DEVICE for state in resumed_run.optimizer.state.values())


def test_dcp_checkpoint_resumes_exactly_after_skipped_first_step(checkpoint_directory, backend):
    run, resumed_run = (make_run("SGD", "fp32", backend=backend, max_grad_norm=1) for _ in range(2))
    for param in run.model.parameters():
        param.grad = torch.full_like(param, torch.nan)
    run.optimizer.step()
    run.save_checkpoint(checkpoint_directory)
    resumed_run.load_checkpoint(checkpoint_directory)
    run.run_steps(range(2))
    resumed_run.run_steps(range(2))
    assert_equal(resumed_run.take_snapshot(), run.take_snapshot())


@parametrize_optimizers
def test_torch_dcp_checkpoint_migrates_through_torch_optimizer(name, checkpoint_directory, backend):
    """The documented migration: load the checkpoint into torch's optimizer, then load its `state_dict()`."""
    torch_run = make_run(name, "fp32", library=torch.optim)
    torch_run.run_steps(range(2))
    torch_run.save_checkpoint(checkpoint_directory)
    torch_run.run_steps([2])

    fused_run = make_run(name, "fp32", backend=backend)
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        fused_run.load_checkpoint(checkpoint_directory)
    torch_optimizer = getattr(torch.optim, name)(fused_run.model.parameters(), **FULL_OPTIONS[name])
    fused_run._replace(optimizer=torch_optimizer).load_checkpoint(checkpoint_directory)
    fused_run.optimizer.load_state_dict(torch_optimizer.state_dict())
    fused_run.run_steps([2])
    assert_close(gather_weights(fused_run.model), gather_weights(torch_run.model))


def make_int8_run(strategy, hidden_size=64, **options):
    """By default, rows of the first weight end inside a quantization block, and the other rows are block-aligned."""
    torch.manual_seed(0)
    layers = [torch.nn.Linear(*sizes) for sizes in ((6, hidden_size), (hidden_size, 128), (128, 1))]
    model = torch.nn.Sequential(layers[0], torch.nn.Tanh(), *layers[1:]).to(DEVICE, torch.bfloat16)
    batch_shard = parallelize_model(model, strategy) if strategy else FULL_BATCH
    return TrainingRun(model, fusedopt.AdamW(model.parameters(), 0.01, state_dtype="int8", **options), batch_shard)


def assert_int8_state_close(run, reference_run):
    actual, expected = run.take_dequantized_snapshot(), reference_run.take_dequantized_snapshot()
    torch.testing.assert_close(actual.state, expected.state, rtol=0, atol=1e-5)


@pytest.mark.parametrize("strategy", ["fsdp", "fsdp+tp"])
def test_int8_dcp_checkpoint_resumes_exactly_and_reshards(strategy, checkpoint_directory, launches):
    run = make_int8_run(strategy, backend="triton")
    run.run_steps(range(2))
    run.save_checkpoint(checkpoint_directory)
    saved_snapshot = run.take_dequantized_snapshot()
    run.run_steps([2])
    resumed_run = make_int8_run(strategy, backend="triton")
    resumed_run.load_checkpoint(checkpoint_directory)
    resumed_run.run_steps([2])
    assert_equal(resumed_run.take_dequantized_snapshot(), run.take_dequantized_snapshot())
    assert launches.count("update") >= 4

    for target_strategy in (None, "hsdp") if strategy == "fsdp" and WORLD_SIZE == 4 else ():
        resharded_run = make_int8_run(target_strategy)
        resharded_run.load_checkpoint(checkpoint_directory)
        # Resharding changes the quantization blocks, and with them each block's smallest representable magnitude.
        torch.testing.assert_close(resharded_run.take_dequantized_snapshot(), saved_snapshot, rtol=0, atol=1e-5)
        resharded_run.run_steps([2])


def test_int8_flattened_state_dict_round_trip_preserves_state():
    run, resumed_run = map(make_int8_run, ("fsdp", "fsdp"))
    run.run_steps([0])
    state_dict = run.get_optimizer_state(flatten_optimizer_state_dict=True)
    resumed_run.set_optimizer_state(state_dict, flatten_optimizer_state_dict=True)
    assert_equal(resumed_run.take_dequantized_snapshot().state, run.take_dequantized_snapshot().state)


def test_int8_full_state_dict_stays_quantized_and_reshards():
    run, unsharded_run, resharded_run = map(make_int8_run, ("fsdp", None, "fsdp"))
    run.run_steps(range(2))
    state_dict = run.get_optimizer_state(full_state_dict=True)
    tensors = [leaf for leaf in torch.utils._pytree.tree_leaves(state_dict) if torch.is_tensor(leaf)]
    assert sum(tensor.nbytes for tensor in tensors) < 2.2 * sum(p.numel() for p in run.model.parameters())
    unsharded_run.set_optimizer_state(state_dict, full_state_dict=True)
    resharded_run.set_optimizer_state(unsharded_run.get_optimizer_state(full_state_dict=True), full_state_dict=True)
    assert_int8_state_close(unsharded_run, run)
    assert_int8_state_close(resharded_run, run)


def test_int8_unsharded_state_dict_loads_into_column_shards():
    unsharded_run, tp_run = map(make_int8_run, (None, "tp"))
    unsharded_run.run_steps([0])
    tp_run.set_optimizer_state(unsharded_run.get_optimizer_state(), full_state_dict=True)
    assert_int8_state_close(tp_run, unsharded_run)


def test_int8_unsharded_state_dict_loads_into_large_unaligned_shards():
    unsharded_run, fsdp_run = (make_int8_run(strategy, hidden_size=3001) for strategy in (None, "fsdp"))
    unsharded_run.run_steps([0])
    fsdp_run.optimizer.load_state_dict(unsharded_run.optimizer.state_dict())
    assert_int8_state_close(fsdp_run, unsharded_run)
    fsdp_run.set_optimizer_state(unsharded_run.get_optimizer_state(), full_state_dict=True)
    assert_int8_state_close(fsdp_run, unsharded_run)


@pytest.mark.parametrize("use_orig_params", [False, True])
@pytest.mark.parametrize("precision_options", [{"rounding": "master"}, {"state_dtype": "int8"}], ids=["master", "int8"])
@pytest.mark.filterwarnings("ignore:.*FSDP")
def test_fsdp1_full_state_dict_preserves_master_bits_and_int8_codes(precision_options, use_orig_params):
    def make_model_and_optimizer():
        model = make_model(torch.bfloat16)
        model = FullyShardedDataParallel(model, device_id=DEVICE, use_orig_params=use_orig_params)
        return model, fusedopt.AdamW(model.parameters(), 0.01, **precision_options)

    model, optimizer = make_model_and_optimizer()
    resumed_model, resumed_optimizer = make_model_and_optimizer()
    train_model(model, optimizer, range(2), LOCAL_BATCH)
    # For a model on the CPU, `offload_to_cpu=True` makes all state tensors alias one buffer.
    config = FullOptimStateDictConfig(offload_to_cpu=False)
    FullyShardedDataParallel.set_state_dict_type(model, StateDictType.FULL_STATE_DICT, None, config)
    full_state_dict = FullyShardedDataParallel.optim_state_dict(model, optimizer)
    state_dict = FullyShardedDataParallel.optim_state_dict_to_load(resumed_model, resumed_optimizer, full_state_dict)
    resumed_optimizer.load_state_dict(state_dict)
    for param, resumed_param in zip(model.parameters(), resumed_model.parameters(), strict=True):
        if param.numel():
            assert_equal(resumed_optimizer.state[resumed_param], optimizer.state[param])
