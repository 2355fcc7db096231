"""Checks a cluster's nodes as `flyte-elastic doctor` does, compares them, and names one that differs or is slow.

NODES=4 GPUS=8 pyflyte run --remote examples/doctor.py doctor
"""

import os

from flytekit import Resources, task, workflow

from flytekitplugins.torchelastic import Elastic
from flytekitplugins.torchelastic.doctor import check_nodes

NODES, GPUS = os.environ.get("NODES", "2"), os.environ.get("GPUS", "0")


@task(
    task_config=Elastic(nnodes=NODES, nproc_per_node=int(GPUS) or 1, collective_timeout=120),
    requests=Resources(cpu="1", mem=f"{2 + 2 * int(GPUS)}Gi", gpu=GPUS if int(GPUS) else None),
    # The pods import this file again, and must arrive at the same config.
    environment={"NODES": NODES, "GPUS": GPUS},
)
def examine() -> str:
    return check_nodes()


@workflow
def doctor() -> str:
    return examine()
