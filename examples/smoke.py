"""A first run on a new cluster: what the workers find in their pods, and what a failure looks like.

pyflyte run --remote examples/smoke.py one_node
"""

import os
import shutil

import torch
import torch.distributed as dist
from flytekit import Resources, task

from flytekitplugins.torchelastic import Elastic

SMALL = Resources(cpu="500m", mem="1536Mi")


def look_around() -> dict[str, str]:
    dist.init_process_group("gloo")
    ranks = torch.ones(())
    dist.all_reduce(ranks)
    found = {name: value for name, value in os.environ.items() if name.endswith("NCCL_ASYNC_ERROR_HANDLING")}
    if os.path.isdir("/dev/shm"):
        found["shm"] = str(shutil.disk_usage("/dev/shm").total)
    return found | {"ranks": str(int(ranks))}


@task(task_config=Elastic(nproc_per_node=2, dshm_size_limit="256Mi"), requests=SMALL)
def one_node() -> dict[str, str]:
    return look_around()


@task(task_config=Elastic(nnodes=2, nproc_per_node=2, dshm_size_limit="256Mi"), requests=SMALL)
def two_nodes() -> dict[str, str]:
    return look_around()


@task(task_config=Elastic(nnodes=2), requests=SMALL, enable_deck=True)
def failing() -> None:
    dist.init_process_group("gloo")
    if dist.get_rank() == 1:
        raise ValueError("this batch is bad")
    dist.barrier()
