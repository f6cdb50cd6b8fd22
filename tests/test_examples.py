"""The example scripts run, and their models learn."""

import re

import pytest

from tests.support import run_python


@pytest.mark.parametrize("arguments", [["--steps", "20"], ["--interpret", "--steps", "4"]], ids=" ".join)
def test_train_example_matches_torch_losses(arguments):
    output = run_python("examples/train.py", *arguments, env={"TRITON_INTERPRET": "0"})
    loss_rows = re.findall(r"loss at step \d+ +(\S+) +(\S+)", output)
    fused_losses, reference_losses = zip(*[map(float, row) for row in loss_rows], strict=True)
    assert fused_losses == pytest.approx(reference_losses, abs=0.01)
    assert fused_losses[-1] < fused_losses[0]
    assert "--interpret" not in arguments or " triton " in output


@pytest.mark.slow
def test_recommender_example_matches_torch_validation_loss():
    output = run_python("examples/recommender.py", "--steps", "40", "--batch", "512", "--rows", "1000")
    reference_loss, adagrad_loss, row_wise_loss = map(float, re.search(r"held-out loss(.*)", output)[1].split())
    assert [adagrad_loss, row_wise_loss] == pytest.approx([reference_loss] * 2, rel=0.05)
    assert reference_loss < 0.5


@pytest.mark.slow
def test_trpo_example_increases_mean_return():
    pytest.importorskip("gymnasium")
    output = run_python("examples/trpo.py", "--updates", "8")
    mean_returns = list(map(float, re.findall(r"mean return +(\S+)", output)))
    assert mean_returns[-1] > 3 * mean_returns[0]


@pytest.mark.offline
@pytest.mark.latest_only
def test_fsdp_example_resumes_with_different_world_size(tmp_path):
    torchrun_args = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    losses_by_step = {}
    for world_size, step_count in ((2, 5), (1, 15)):
        script_args = ["examples/fsdp.py", "--steps", step_count, "--checkpoint", tmp_path]
        output = run_python(
            *torchrun_args, f"--nproc-per-node={world_size}", *script_args, env={"GLOO_SOCKET_IFNAME": "lo"}
        )
        new_losses = dict(re.findall(r"step +(\d+) +loss (\S+)", output))
        assert not new_losses.keys() & losses_by_step.keys()
        losses_by_step |= new_losses
    assert float(losses_by_step["15"]) < float(losses_by_step["5"]) < 4.5
