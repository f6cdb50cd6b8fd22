"""Compares `step_in_backward` with `backward(); step(); zero_grad()` on an identical model."""

import contextlib

import pytest
import torch
from torch import nn

import fusedopt
from tests.support import DEVICE, FULL_OPTIONS, assert_equal, take_snapshot

FAIL_ON_STEP_WARNINGS = pytest.mark.filterwarnings("error:step_in_backward keeps", "error:This step was partial")
NON_REENTRANT, REENTRANT = {"use_reentrant": False}, {"use_reentrant": True}


def make_model(dtype=torch.float32):
    """Return four linear layers. Each has 80 bytes of fp32 gradients: 64 for the weight and 16 for the bias."""
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(4))).to(DEVICE, dtype)


def apply_layers(layers, x):
    for layer in layers:
        x = layer(x).tanh()
    return x


def apply_layer_with_late_bias(layer, x):
    """Under checkpointing, the bias gradient is complete before the recomputation, which reads the bias."""
    y = (x @ layer.weight).tanh() + layer.bias
    return y, y.sin()


def apply_gate_without_grad(layer, x):
    with torch.no_grad():
        gate = layer(x)
    return x * gate


def make_batch(seed, dtype=torch.float32):
    x = torch.randn(3, 4, generator=torch.Generator().manual_seed(seed))
    return x.to(DEVICE, dtype).requires_grad_()


def expect_deferral_warning(reason):
    return pytest.warns(UserWarning, match=f"keeps all gradients.*{reason}")


class BackwardStepPair:
    """Two identical models: `model` uses `step_in_backward`, and `reference_model` calls `step()` after backward.

    Args:
        forward: Computes the output from `(model, x)`.
        name: Selects the entry of `FULL_OPTIONS`, and the default `optimizer_class`.
    """

    def __init__(
        self,
        forward=apply_layers,
        name="AdamW",
        model_factory=make_model,
        bucket_bytes=0,
        optimizer_class=None,
        **options,
    ):
        self.forward, self.bucket_bytes = forward, bucket_bytes
        self.model, self.reference_model = model_factory(), model_factory()
        optimizer_class, options = optimizer_class or getattr(fusedopt, name), FULL_OPTIONS[name] | options
        self.optimizer = optimizer_class(self.model.named_parameters(), **options)
        self.reference_optimizer = optimizer_class(self.reference_model.named_parameters(), **options)
        self.step_index = 0

    def get_optimizers_and_models(self):
        return (self.optimizer, self.model), (self.reference_optimizer, self.reference_model)

    def make_step_context(self):
        return self.optimizer.step_in_backward(self.model, bucket_bytes=self.bucket_bytes)

    def compute_loss(self, model=None):
        model = self.model if model is None else model
        return self.forward(model, make_batch(self.step_index, next(model.parameters()).dtype)).square().sum()

    def step(self, step_count=1, backward=torch.Tensor.backward):
        """Step both models, and return the names of the parameters that were updated during the last backward pass."""
        for _ in range(step_count):
            loss, versions = self.compute_loss(), [p._version for p in self.model.parameters()]
            with self.make_step_context():
                backward(loss)
                named_params = zip(self.model.named_parameters(), versions, strict=True)
                updated_names = {name for (name, p), version in named_params if p._version != version}
            self.step_reference_and_compare(backward)
        return updated_names

    def step_reference_and_compare(self, backward=torch.Tensor.backward):
        backward(self.compute_loss(self.reference_model))
        self.reference_optimizer.step()
        self.reference_optimizer.zero_grad()
        self.step_index += 1
        assert_equal(take_snapshot(self.optimizer), take_snapshot(self.reference_optimizer))
        assert all(p.grad is None and type(p) is nn.Parameter for p in self.model.parameters())

    def synchronize_reference(self):
        """Copy the weights and the optimizer state to the reference, so that both are equal after a partial step."""
        self.reference_model.load_state_dict(self.model.state_dict())
        self.reference_optimizer.load_state_dict(self.optimizer.state_dict())

    @contextlib.contextmanager
    def expect_error_without_update(self, match):
        snapshot = take_snapshot(self.optimizer)
        with pytest.raises(RuntimeError, match=match):
            yield
        assert_equal(take_snapshot(self.optimizer), snapshot)

    @contextlib.contextmanager
    def expect_partial_step(self, match):
        with (
            pytest.warns(RuntimeWarning, match=r"partial.* [1-7] of 8 parameters"),
            pytest.raises(RuntimeError, match=match),
        ):
            yield
        self.synchronize_reference()
