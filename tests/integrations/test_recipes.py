"""Executes each recipe in docs/recipes.md, and compares the result with that of the optimizer that it replaces."""

import functools
import io
import re
import shlex
from dataclasses import replace

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import fusedopt
from tests.support import DEVICE, assert_close, run_python
from tests.support.frameworks import (
    BATCHES,
    LIGHTNING_NO_OUTPUT_OPTIONS,
    compute_loss,
    make_mlp,
    make_tiny_gpt2,
    read_code_blocks,
    run_recipe,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:::(lightning|transformers|accelerate|stable_baselines3).*", "ignore:.*pin_memory"
)


def train_model(model, optimizer, max_grad_norm=None):
    for batch in BATCHES:
        optimizer.zero_grad()
        compute_loss(model, batch).backward()
        if max_grad_norm:
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm) > max_grad_norm
        optimizer.step()
    return list(model.parameters())


def train_with_torch_adamw(max_grad_norm=None, **options):
    model = make_mlp()
    return train_model(model, torch.optim.AdamW(model.parameters(), **options), max_grad_norm)


def compute_max_abs_error(actual, expected):
    return max((tensor - reference).abs().max().item() for tensor, reference in zip(actual, expected, strict=True))


@pytest.fixture
def stepped_classes():
    """The class of each fusedopt optimizer whose `step()` has run."""
    classes = set()

    def record_class(optimizer, *_):
        if isinstance(optimizer, fusedopt.Optimizer | fusedopt.ConjugateGradient):
            classes.add(type(optimizer))

    with register_optimizer_step_post_hook(record_class):
        yield classes


def test_hugging_face_trainer_recipe_matches_default_optimizer(tmp_path, stepped_classes):
    transformers = pytest.importorskip("transformers")
    tokens = torch.randint(32, (16, 8))
    dataset = [{"input_ids": row, "labels": row} for row in tokens]
    namespace = run_recipe("Hugging Face Trainer", model=make_tiny_gpt2(), dataset=dataset, output_dir=str(tmp_path))
    arguments = transformers.TrainingArguments(str(tmp_path), learning_rate=1e-4, weight_decay=0.1)
    reference_model = make_tiny_gpt2()
    transformers.Trainer(reference_model, arguments, train_dataset=dataset).train()
    assert_close(namespace["model"].parameters(), reference_model.parameters())
    assert stepped_classes == {fusedopt.AdamW}


def test_accelerate_recipe_matches_torch_adamw(stepped_classes):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=DEVICE.type == "cpu")
    namespace = run_recipe("accelerate", accelerator=accelerator, model=make_mlp())
    assert_close(train_model(namespace["model"], namespace["opt"]), train_with_torch_adamw(max_grad_norm=1.0))
    assert namespace["opt"].optimizer.grad_norm > 1
    assert stepped_classes == {fusedopt.AdamW}


@pytest.fixture
def lightning_module_class():
    class MLPModule(pytest.importorskip("lightning").LightningModule):
        def __init__(self):
            super().__init__()
            self.model = make_mlp()

        def training_step(self, batch):
            return compute_loss(self.model, batch)

        def train_dataloader(self):
            return torch.utils.data.DataLoader(BATCHES, batch_size=None)

    return MLPModule


LIGHTNING_TRAINER_OPTIONS = {"accelerator": DEVICE.type, "devices": 1, "max_epochs": 1, **LIGHTNING_NO_OUTPUT_OPTIONS}


def test_lightning_recipe_matches_torch_adamw(lightning_module_class, stepped_classes):
    module = run_recipe("Lightning", MyModule=lightning_module_class)["Fused"]()
    pytest.importorskip("lightning").Trainer(**LIGHTNING_TRAINER_OPTIONS).fit(module)
    assert_close(module.parameters(), train_with_torch_adamw(max_grad_norm=1.0))
    assert stepped_classes == {fusedopt.AdamW}


def test_lightning_cli_recipe_matches_torch_sgd(lightning_module_class, stepped_classes, monkeypatch):
    pytest.importorskip("jsonargparse")
    from lightning.pytorch.cli import LightningCLI

    def run_cli(*arguments):
        monkeypatch.setattr("sys.argv", ["main.py", *arguments])
        cli = LightningCLI(
            lightning_module_class,
            trainer_defaults=dict(LIGHTNING_TRAINER_OPTIONS),
            save_config_callback=None,
            seed_everything_default=False,
        )
        return list(cli.model.parameters())

    params = run_cli(*shlex.split(read_code_blocks("Lightning CLI", "sh")[0])[2:])
    reference_arguments = "--optimizer.lr=0.1", "--optimizer.momentum=0.9", "--trainer.gradient_clip_val=1.0"
    assert_close(params, run_cli("fit", "--optimizer=torch.optim.SGD", *reference_arguments))
    assert stepped_classes == {fusedopt.SGD}


@pytest.mark.parametrize("name", ["adamw", "sgd", "rmsproptf"])
def test_timm_recipe_matches_builtin_optimizer(name, stepped_classes, monkeypatch):
    factory = pytest.importorskip("timm.optim._optim_factory")
    monkeypatch.setattr(factory.default_registry, "_optimizers", dict(factory.default_registry._optimizers))
    run_recipe("timm")
    make_optimizer = functools.partial(factory.create_optimizer_v2, lr=0.01, weight_decay=0.1)
    model, reference_model = make_mlp(), make_mlp()
    params = train_model(model, make_optimizer(model, f"fusedopt-{name}"))
    assert_close(params, train_model(reference_model, make_optimizer(reference_model, name)))
    assert len(stepped_classes) == 1
    # timm ignores the part of a name before the last underscore, as docs/recipes.md warns.
    factory.default_registry.register(replace(factory.get_optimizer_info(f"fusedopt-{name}"), name=f"fusedopt_{name}"))
    assert not isinstance(make_optimizer(model, f"fusedopt_{name}"), fusedopt.Optimizer)


def train_agent(agent, timestep_count):
    agent.set_random_seed(0)
    return list(agent.learn(timestep_count).policy.parameters())


def make_sb3_agent(algorithm, optimizer_class=None, optimizer_kwargs=None):
    torch.manual_seed(0)
    policy_kwargs = (
        {"optimizer_class": optimizer_class, "optimizer_kwargs": optimizer_kwargs} if optimizer_class else {}
    )
    sizes = {"n_steps": 20, "batch_size": 10, "n_epochs": 2} if algorithm == "PPO" else {}
    agent_class = getattr(pytest.importorskip("stable_baselines3"), algorithm)
    return agent_class("MlpPolicy", "CartPole-v1", policy_kwargs=policy_kwargs, **sizes)


def test_stable_baselines3_recipe_matches_rmsprop_tf_like(stepped_classes):
    reference_class = pytest.importorskip("stable_baselines3.common.sb2_compat.rmsprop_tf_like").RMSpropTFLike
    expected = train_agent(make_sb3_agent("A2C", reference_class, {"eps": 1e-5}), 20)
    torch.manual_seed(0)
    assert_close(train_agent(run_recipe("Stable-Baselines3", env="CartPole-v1")["agent"], 20), expected)
    assert stepped_classes == {fusedopt.RMSprop}
    for optimizer_class in (fusedopt.RMSprop, fusedopt.RMSpropTF):  # without the recipe's other arguments
        params = train_agent(make_sb3_agent("A2C", optimizer_class, {"eps": 1e-5}), 20)
        assert compute_max_abs_error(params, expected) > 2e-5


@pytest.mark.parametrize(("algorithm", "optimizer_class"), [("A2C", fusedopt.RMSprop), ("PPO", fusedopt.Adam)])
def test_stable_baselines3_default_optimizer_is_matched_only_with_explicit_eps(algorithm, optimizer_class):
    expected = train_agent(make_sb3_agent(algorithm), 20)
    assert_close(train_agent(make_sb3_agent(algorithm, optimizer_class, {"eps": 1e-5}), 20), expected)
    assert compute_max_abs_error(train_agent(make_sb3_agent(algorithm, optimizer_class), 20), expected) > 2e-5


@pytest.mark.parametrize("block_index", [0, 1], ids=["solver", "policy_step"])
def test_trpo_recipe_matches_sb3_contrib_with_gaussian_policy(block_index, stepped_classes, monkeypatch):
    trpo = pytest.importorskip("sb3_contrib.trpo.trpo")

    def compute_param_deltas(agent_class):
        agent = agent_class("MlpPolicy", "Pendulum-v1", n_steps=128, batch_size=64, n_critic_updates=2, seed=0)
        initial_weights = [p.detach().clone() for p in agent.policy.parameters()]
        return [p.detach() - initial for p, initial in zip(train_agent(agent, 128), initial_weights, strict=True)]

    expected_deltas = compute_param_deltas(trpo.TRPO)
    monkeypatch.setattr(trpo, "conjugate_gradient_solver", None)  # the teardown also undoes the recipe's assignment
    deltas = compute_param_deltas(run_recipe("TRPO in sb3-contrib", block_index).get("FusedTRPO", trpo.TRPO))
    for delta, expected in zip(deltas, expected_deltas, strict=True):
        assert (delta - expected).norm() < 0.02 * expected.norm()  # sb3-contrib's solver has a random initial guess
    assert stepped_classes == ({fusedopt.ConjugateGradient} if block_index else set())


def read_yaml_config():
    return read_code_blocks("Hydra and YAML", "yaml")[0]


def check_yaml_optimizer(model, optimizer):
    """Check that `optimizer` has the options of the YAML recipe, and that its state dict can be saved and loaded."""
    expected = train_with_torch_adamw(lr=1e-3, betas=(0.9, 0.95))
    # Four steps with lr=1e-3, from bf16 state, which has 8 significant bits.
    assert compute_max_abs_error(train_model(model, optimizer), expected) < 5e-5
    assert {state["exp_avg"].dtype for state in optimizer.state.values()} == {torch.bfloat16}
    torch.save(optimizer.state_dict(), buffer := io.BytesIO())
    optimizer.load_state_dict(torch.load(io.BytesIO(buffer.getvalue())))  # `torch.load` rejects Hydra's `ListConfig`


@pytest.mark.parametrize("lr_literal", ["1.0e-3", "1e-3"])
def test_hydra_recipe_instantiates_configured_optimizer(lr_literal):
    pytest.importorskip("hydra")
    config = pytest.importorskip("omegaconf").OmegaConf.create(read_yaml_config().replace("1.0e-3", lr_literal))
    namespace = run_recipe("Hydra and YAML", config=config, model=make_mlp())
    check_yaml_optimizer(namespace["model"], namespace["opt"])


def test_pyyaml_config_is_accepted_unless_lr_is_parsed_as_string():
    def make_model_and_optimizer(yaml_text):
        options = pytest.importorskip("yaml").safe_load(yaml_text)
        del options["_target_"]
        model = make_mlp()
        return model, fusedopt.AdamW(model.parameters(), **options)

    check_yaml_optimizer(*make_model_and_optimizer(read_yaml_config()))
    with pytest.raises(TypeError, match=r"lr must be a number.*'1e-3'"):
        make_model_and_optimizer(read_yaml_config().replace("1.0e-3", "1e-3"))


@pytest.mark.heavy
def test_higher_supports_fusedopt_as_outer_optimizer():
    higher = pytest.importorskip("higher")

    def run_meta_step(outer_class):
        model = make_mlp()
        inner_loop = higher.innerloop_ctx(
            model, torch.optim.SGD(model.parameters(), lr=0.01), copy_initial_weights=False
        )
        with inner_loop as (functional_model, inner_optimizer):
            inner_optimizer.step(compute_loss(functional_model, BATCHES[0]))
            compute_loss(functional_model, BATCHES[1]).backward()
        outer_class(model.parameters()).step()
        return list(model.parameters())

    assert_close(run_meta_step(fusedopt.AdamW), run_meta_step(torch.optim.AdamW))


@pytest.mark.download
def test_finetune_example_reaches_fp32_loss_in_bf16():
    pytest.importorskip("transformers")
    output = run_python("examples/finetune.py", "--steps", "5")
    loss_rows = re.findall(r"held-out loss (?:before|after) +(.*)", output)
    initial_losses, final_losses = ([*map(float, row.split())] for row in loss_rows)
    fp32_loss, _, *fused_losses = final_losses
    assert initial_losses[1] == initial_losses[2] == initial_losses[3]  # the three bf16 runs
    assert max(fused_losses) < initial_losses[1]
    assert fused_losses == pytest.approx([fp32_loss, fp32_loss], rel=0.01)
    assert all(label in output for label in ("median step()", "optimizer state", "peak memory"))
