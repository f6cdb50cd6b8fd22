"""Hugging Face's Trainer, accelerate and Lightning: each trains, clips, saves and resumes as with torch.optim."""

import functools

import pytest
import torch

import fusedopt
from tests.support import DEVICE, assert_close, assert_equal
from tests.support.frameworks import BATCHES, LIGHTNING_NO_OUTPUT_OPTIONS, make_mlp, make_tiny_gpt2

pytestmark = pytest.mark.filterwarnings("ignore:::(lightning|transformers|accelerate).*", "ignore:.*pin_memory")
OPTIONS = {"lr": 1e-2, "momentum": 0.5, "eps": 1e-3}
MAX_GRAD_NORM = 0.05
make_reference_optimizer = functools.partial(torch.optim.RMSprop, **OPTIONS)
parametrize_clipping = pytest.mark.parametrize("clipped_by", ["framework", "optimizer"])


def make_fused_config(clipped_by, **options):
    """Return a factory of fusedopt optimizers, and the framework's maximum gradient norm. 0 disables its clipping."""
    optimizer_max_norm, framework_max_norm = (
        (MAX_GRAD_NORM, 0.0) if clipped_by == "optimizer" else (None, MAX_GRAD_NORM)
    )
    optimizer_factory = functools.partial(fusedopt.RMSprop, **OPTIONS, max_grad_norm=optimizer_max_norm, **options)
    return optimizer_factory, framework_max_norm


def run_trainer(model, optimizer_factory, max_grad_norm, output_directory, checkpoint_path=None, **arguments):
    """Train for four steps, and return the loss of each."""
    transformers = pytest.importorskip("transformers")
    tokens = torch.randint(32, (8, 8), generator=torch.Generator().manual_seed(0))
    arguments |= {"max_steps": 4, "logging_steps": 1, "per_device_train_batch_size": 2, "use_cpu": DEVICE.type == "cpu"}
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(
            str(output_directory), max_grad_norm=max_grad_norm, report_to=[], disable_tqdm=True, **arguments
        ),
        train_dataset=[{"input_ids": row, "labels": row} for row in tokens],
        optimizer_cls_and_kwargs=(optimizer_factory.func, optimizer_factory.keywords),
    )
    trainer.train(resume_from_checkpoint=checkpoint_path and str(checkpoint_path))
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@parametrize_clipping
def test_hugging_face_trainer_matches_torch(clipped_by, backend, tmp_path):
    model, reference_model = make_tiny_gpt2(), make_tiny_gpt2()
    losses = run_trainer(model, *make_fused_config(clipped_by, backend=backend), tmp_path, save_strategy="no")
    expected = run_trainer(reference_model, make_reference_optimizer, MAX_GRAD_NORM, tmp_path, save_strategy="no")
    assert losses == pytest.approx(expected, abs=2e-4)
    assert_close(model.parameters(), reference_model.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.slow
def test_hugging_face_trainer_resumes_exactly_from_checkpoint(dtype, backend, tmp_path):
    uninterrupted_model, resumed_model = make_tiny_gpt2(dtype), make_tiny_gpt2(dtype)
    config = make_fused_config("optimizer", backend=backend, rounding="master")
    run_trainer(uninterrupted_model, *config, tmp_path, save_steps=2)
    run_trainer(resumed_model, *config, tmp_path, tmp_path / "checkpoint-2", save_steps=2)
    assert_equal(resumed_model.state_dict(), uninterrupted_model.state_dict())


@pytest.mark.download
def test_distilgpt2_fine_tuning_losses_match_torch(tmp_path):
    transformers = pytest.importorskip("transformers")

    def run_fine_tuning(library, trainer_max_norm, **options):
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        optimizer_factory = functools.partial(library.RMSprop, lr=1e-5, momentum=0.5, **options)
        return run_trainer(model, optimizer_factory, trainer_max_norm, tmp_path, save_strategy="no")

    losses = run_fine_tuning(fusedopt, 0.0, max_grad_norm=1.0)
    assert losses == pytest.approx(run_fine_tuning(torch.optim, 1.0), abs=2e-3)
    assert losses[-1] < losses[0]


def run_accelerate(optimizer_factory, max_grad_norm, batches, save_directory=None, load_directory=None):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=DEVICE.type == "cpu", gradient_accumulation_steps=2)
    model = make_mlp()
    optimizer = optimizer_factory(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    if load_directory:
        accelerator.load_state(load_directory)
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch.to(DEVICE)).square().mean())
            if max_grad_norm and accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), max_grad_norm)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    if save_directory:
        accelerator.save_state(save_directory)
    return list(model.parameters())


@parametrize_clipping
def test_accelerate_matches_torch_and_resumes_exactly(clipped_by, backend, tmp_path):
    config = make_fused_config(clipped_by, backend=backend)
    uninterrupted_params = run_accelerate(*config, BATCHES)
    assert_close(uninterrupted_params, run_accelerate(make_reference_optimizer, MAX_GRAD_NORM, BATCHES))
    run_accelerate(*config, BATCHES[:2], save_directory=tmp_path)
    assert_equal(run_accelerate(*config, BATCHES[2:], load_directory=tmp_path), uninterrupted_params)


def run_lightning(optimizer_factory, max_grad_norm, epoch_count, output_directory, checkpoint_path=None):
    lightning = pytest.importorskip("lightning")

    class MLPModule(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = make_mlp()

        def training_step(self, batch):
            return self.model(batch).square().mean()

        def configure_optimizers(self):
            optimizer = optimizer_factory(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    trainer = lightning.Trainer(
        accelerator=DEVICE.type,
        devices=1,
        max_epochs=epoch_count,
        gradient_clip_val=max_grad_norm,
        **LIGHTNING_NO_OUTPUT_OPTIONS,
    )
    module = MLPModule()
    trainer.fit(module, torch.utils.data.DataLoader(BATCHES[:2], batch_size=None), ckpt_path=checkpoint_path)
    trainer.save_checkpoint(output_directory / f"{epoch_count}.ckpt")
    return list(module.parameters())


@parametrize_clipping
def test_lightning_matches_torch_and_resumes_exactly(clipped_by, backend, tmp_path):
    config = make_fused_config(clipped_by, backend=backend)
    uninterrupted_params = run_lightning(*config, 2, tmp_path)
    assert_close(uninterrupted_params, run_lightning(make_reference_optimizer, MAX_GRAD_NORM, 2, tmp_path))
    run_lightning(*config, 1, tmp_path)
    assert_equal(run_lightning(*config, 2, tmp_path, tmp_path / "1.ckpt"), uninterrupted_params)
