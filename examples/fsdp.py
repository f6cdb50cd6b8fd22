"""Train a bf16 transformer under FSDP2, with master bits, global gradient clipping and a resumable checkpoint.

    torchrun --standalone --nproc-per-node 2 examples/fsdp.py --checkpoint checkpoint

A second run with a larger `--steps` resumes from the checkpoint, even if the number of processes differs.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from train import Transformer, compute_loss, load_sequences

import fusedopt

BATCH_SIZE_PER_RANK = 8
LOG_INTERVAL = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--checkpoint", type=Path, help="the checkpoint directory; an existing checkpoint is resumed")
    args = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("expected the environment variable RANK, but it is unset; start this script with torchrun")
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    rank, mesh = dist.get_rank(), init_device_mesh(device, (dist.get_world_size(),))

    torch.manual_seed(0)
    model = Transformer(width=64, depth=2).to(device, torch.bfloat16)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = fusedopt.RMSprop(model.parameters(), lr=1e-3, rounding="master", max_grad_norm=1.0)

    def make_checkpoint(step: int) -> dict:
        model_state, optimizer_state = get_state_dict(model, optimizer)
        return {"model": model_state, "optimizer": optimizer_state, "step": step}

    start_step = 0
    if args.checkpoint and (args.checkpoint / ".metadata").exists():
        dcp.load(checkpoint := make_checkpoint(step=0), checkpoint_id=args.checkpoint)
        set_state_dict(model, optimizer, model_state_dict=checkpoint["model"], optim_state_dict=checkpoint["optimizer"])
        start_step = checkpoint["step"]

    sequences = load_sequences()
    for step in range(start_step, args.steps):
        generator = torch.Generator().manual_seed(step)
        indices_by_rank = torch.randint(len(sequences), (mesh.size(), BATCH_SIZE_PER_RANK), generator=generator)
        loss = compute_loss(model, sequences[indices_by_rank[rank]].to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and (step + 1) % LOG_INTERVAL == 0:
            grad_norm = optimizer.grad_norm.item()
            print(f"step {step + 1:4}  loss {loss.item():.3f}  gradient norm {grad_norm:.3f}", flush=True)

    if args.checkpoint and start_step < args.steps:
        dcp.save(make_checkpoint(args.steps), checkpoint_id=args.checkpoint)
    if rank == 0:
        print(optimizer.explain())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
