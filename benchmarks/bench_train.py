"""Complete training iterations of a transformer, and the optimizer's fraction of their time."""

import torch

from examples.train import CONTEXT_LENGTH, Transformer, compute_loss, load_sequences

from .cells import make_cell, parametrize_cells
from .contenders import CONTENDERS
from .jobs import JOBS
from .measure import DEVICE, ON_GPU, measure_wall_seconds

WIDTH, DEPTH, BATCH_SIZE = (1024, 12, 128) if ON_GPU else (512, 4, 4)
IN_BACKWARD_CONTENDER = "fusedopt-in-backward"
STEP_SAMPLE_COUNT = 5


def generate_cells():
    for job in ("sgd", "adamw", "rmsprop-full-clip"):
        for contender in ("fusedopt", "torch-foreach", "torch-fused"):
            if CONTENDERS[contender].supports_job(JOBS[job]):
                yield make_cell("transformer", job, contender)
        if not JOBS[job].max_grad_norm:  # clipping requires all gradients before the first update
            yield make_cell("transformer", job, IN_BACKWARD_CONTENDER)


@parametrize_cells(generate_cells())
def test_training_iteration_time(workload, job, contender, measure_cell):
    torch.manual_seed(0)
    model, sequences = Transformer(WIDTH, DEPTH).to(DEVICE), load_sequences()
    batch = sequences[torch.randint(len(sequences), (BATCH_SIZE,))].to(DEVICE)
    steps_in_backward = contender == IN_BACKWARD_CONTENDER
    make_step = CONTENDERS["fusedopt" if steps_in_backward else contender].make_step
    step = make_step(JOBS[job], [{"params": list(model.parameters())}])

    def compute_batch_loss():
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU):
            return compute_loss(model, batch)

    def run_iteration():
        loss = compute_batch_loss()
        if steps_in_backward:
            with step.optimizer.step_in_backward(model):
                loss.backward()
        else:
            loss.backward()
            step()
            step.optimizer.zero_grad()

    extra_fields = {"tokens": BATCH_SIZE * CONTEXT_LENGTH}
    if not steps_in_backward:
        compute_batch_loss().backward()
        extra_fields["optimizer"] = min(measure_wall_seconds(step) for _ in range(STEP_SAMPLE_COUNT))
        step.optimizer.zero_grad()
    # Iteration times differ by only a few percent between contenders, so they need more samples.
    measure_cell(run_iteration, budget_multiplier=5, **extra_fields)
