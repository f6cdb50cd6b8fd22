"""DeepSpeed on two CPU ranks: `pip install -e ".[test,heavy]"`, then `pytest -m heavy`.

The only `test_` function launches the ranks, and each rank runs the `case_` functions.
"""

import importlib.util
import os

import pytest
import torch
import torch.distributed as dist

import fusedopt
from tests.support import FULL_OPTIONS, assert_close, assert_equal, run_python
from tests.support.frameworks import BATCHES, compute_loss, make_mlp, run_recipe

pytestmark = pytest.mark.heavy
WORLD_SIZE = 2
# These select DeepSpeed's three optimizer wrappers for bf16. `BF16_FP32_GRADS` selects `BF16_Optimizer`.
BF16_WITHOUT_ZERO = {"bf16": {"enabled": True}}
BF16_ZERO = {**BF16_WITHOUT_ZERO, "zero_optimization": {"stage": 2}}
BF16_FP32_GRADS = {**BF16_WITHOUT_ZERO, "zero_optimization": {"stage": 1}, "data_types": {"grad_accum_dtype": "fp32"}}


def test_deepspeed_cases_pass_on_two_ranks():
    if not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed")
    env = {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    output = run_python(
        "-m", "tests.integrations.ranks", WORLD_SIZE, __file__, "-m", "heavy", "-o", "python_functions=case_", env=env
    )
    assert output.count(" passed") == WORLD_SIZE


@pytest.fixture
def deepspeed(monkeypatch):
    import deepspeed

    monkeypatch.setenv("RANK", str(dist.get_rank()))
    monkeypatch.setenv("WORLD_SIZE", str(WORLD_SIZE))
    # Use gloo for all collectives, so that DeepSpeed does not compile its shared-memory extension.
    monkeypatch.setattr(importlib.import_module("deepspeed.comm.torch"), "build_shm_op", lambda: None)
    return deepspeed


def make_zero_config(stage):
    return {"zero_optimization": {"stage": stage}}


def add_config_defaults(config):
    return {"train_micro_batch_size_per_gpu": 4, "gradient_clipping": 0.0, **config}


def make_engine(deepspeed, optimizer_class, config, **options):
    """The optimizer has two parameter groups, because ZeRO calls `step()` for one group at a time."""
    model = make_mlp()
    optimizer = optimizer_class([{"params": list(model[i].parameters())} for i in (0, 2)], **options)
    config = add_config_defaults({"zero_allow_untested_optimizer": True, **config})
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def gather_weights(deepspeed, engine):
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        return [p.detach().clone() for p in engine.parameters()]


def train_engine(deepspeed, engine):
    for batch in BATCHES:
        local_batch = batch.chunk(WORLD_SIZE)[dist.get_rank()].to(next(engine.parameters()).dtype)
        engine.backward(compute_loss(engine, local_batch))
        engine.step()
    return gather_weights(deepspeed, engine)


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("name", ["Adagrad", "AdamW"])
def case_zero_training_matches_torch(name, stage, deepspeed, cpu_calls):
    engine = make_engine(deepspeed, getattr(fusedopt, name), make_zero_config(stage), **FULL_OPTIONS[name])
    weights = train_engine(deepspeed, engine)
    assert type(engine.optimizer.optimizer) is getattr(fusedopt, name)
    assert len(cpu_calls) >= len(BATCHES)
    reference_engine = make_engine(deepspeed, getattr(torch.optim, name), make_zero_config(stage), **FULL_OPTIONS[name])
    assert_close(weights, train_engine(deepspeed, reference_engine))


@pytest.mark.parametrize(
    "config", [BF16_WITHOUT_ZERO, BF16_ZERO, BF16_FP32_GRADS], ids=["without_zero", "zero", "fp32_grads"]
)
@pytest.mark.parametrize("name", ["Adagrad", "AdamW"])
def case_bf16_training_matches_torch(name, config, deepspeed):
    engine = make_engine(deepspeed, getattr(fusedopt, name), config, **FULL_OPTIONS[name])
    reference_engine = make_engine(deepspeed, getattr(torch.optim, name), config, **FULL_OPTIONS[name])
    torch.testing.assert_close(train_engine(deepspeed, engine), train_engine(deepspeed, reference_engine))


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("name", ["Adagrad", "AdamW"])
def case_zero_training_resumes_exactly_from_checkpoint(name, stage, deepspeed):
    engine, resumed_engine = (
        make_engine(deepspeed, getattr(fusedopt, name), make_zero_config(stage), **FULL_OPTIONS[name]) for _ in range(2)
    )
    checkpoint_directory = os.path.join(os.environ["RANKS_SHARED_DIRECTORY"], f"{name}-{stage}")
    train_engine(deepspeed, engine)
    engine.save_checkpoint(checkpoint_directory)
    resumed_engine.load_checkpoint(checkpoint_directory)
    assert_equal(train_engine(deepspeed, resumed_engine), train_engine(deepspeed, engine))


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def case_deepspeed_recipe_matches_torch_adamw(stage, deepspeed):
    engine = run_recipe("DeepSpeed", model=make_mlp(), config=add_config_defaults(make_zero_config(stage)))["engine"]
    reference_engine = make_engine(deepspeed, torch.optim.AdamW, {**make_zero_config(stage), "gradient_clipping": 1.0})
    assert_close(train_engine(deepspeed, engine), train_engine(deepspeed, reference_engine))


@pytest.mark.parametrize(
    "config",
    [*map(make_zero_config, (1, 2, 3)), BF16_ZERO, BF16_FP32_GRADS],
    ids=["stage1", "stage2", "stage3", "bf16", "bf16_fp32_grads"],
)
@pytest.mark.parametrize("optimizer_class", [fusedopt.Adagrad, fusedopt.AdamW])
def case_max_grad_norm_is_rejected_under_zero(optimizer_class, config, deepspeed):
    engine = make_engine(deepspeed, optimizer_class, config, max_grad_norm=1.0)
    initial_weights = gather_weights(deepspeed, engine)
    with pytest.raises(ValueError, match=r"max_grad_norm needs all gradients.*DeepSpeed.*gradient_clipping"):
        train_engine(deepspeed, engine)
    assert_equal(gather_weights(deepspeed, engine), initial_weights)


@pytest.mark.parametrize(
    "config",
    [*map(make_zero_config, (1, 2, 3)), BF16_FP32_GRADS],
    ids=["stage1", "stage2", "stage3", "bf16_fp32_grads"],
)
def case_rowwise_adagrad_rejects_flattened_params(config, deepspeed):
    engine = make_engine(deepspeed, fusedopt.RowWiseAdagrad, config)
    initial_weights = gather_weights(deepspeed, engine)
    with pytest.raises(ValueError, match=r"whole rows.*DeepSpeed"):
        train_engine(deepspeed, engine)
    assert_equal(gather_weights(deepspeed, engine), initial_weights)


@pytest.mark.parametrize("config", [{}, BF16_WITHOUT_ZERO], ids=["fp32", "bf16"])
def case_max_grad_norm_matches_gradient_clipping_without_zero(config, deepspeed):
    """Uses SGD, because its update is proportional to the clipped gradient."""
    engine = make_engine(deepspeed, fusedopt.SGD, config, lr=0.1, max_grad_norm=1.0)
    reference_engine = make_engine(deepspeed, torch.optim.SGD, {**config, "gradient_clipping": 1.0}, lr=0.1)
    torch.testing.assert_close(train_engine(deepspeed, engine), train_engine(deepspeed, reference_engine))
    assert engine.basic_optimizer.grad_norm > 1
