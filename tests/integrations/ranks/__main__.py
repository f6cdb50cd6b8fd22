"""`python -m tests.integrations.ranks WORLD_SIZE PYTEST_ARGUMENTS` runs pytest on each rank of a process group.

The process group uses NCCL if there is one GPU per rank, and otherwise gloo. Both use the loopback interface.
"""

import datetime
import os
import sys
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint.state_dict  # imported before the fork, so that the ranks do not each import it


def run_rank(rank, world_size, shared_directory, use_gpus):
    os.environ.update(
        LOCAL_RANK=str(rank), RANKS_SHARED_DIRECTORY=shared_directory, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo"
    )
    torch.set_num_threads(1)
    if use_gpus:
        torch.cuda.set_device(rank)
    else:
        os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
    backend, timeout = "cpu:gloo,cuda:nccl" if use_gpus else "gloo", datetime.timedelta(minutes=3)
    dist.init_process_group(backend, f"file://{shared_directory}/store", timeout, world_size, rank)
    if exit_code := pytest.main(["-qx", "--tb=short", "-p", "no:cacheprovider", *sys.argv[2:]]):
        sys.exit(exit_code)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    world_size = int(sys.argv[1])
    with tempfile.TemporaryDirectory() as shared_directory:
        arguments = world_size, shared_directory, torch.cuda.device_count() >= world_size
        torch.multiprocessing.start_processes(run_rank, arguments, world_size, start_method="fork")
