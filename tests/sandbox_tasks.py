"""The tasks that tests/test_sandbox.py runs on a real backend, beside the examples."""

import itertools
import os
import signal
import socket
import sys
import time

import flytekit
from flytekit import PodTemplate, Resources, map_task, task, workflow
from kubernetes.client import V1Container, V1EnvVar, V1PodSpec

from flytekitplugins.torchelastic import Elastic, should_stop

SMALL = Resources(cpu="100m", mem="2Gi")

if os.environ.get("_F_WN", "").endswith(os.environ.get("BAD_POD", "none")):
    if os.environ["TROUBLE"] == "crashes":
        os._exit(137)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    print("importing", flush=True)
    signal.pause()


def ranks() -> int:
    import torch
    import torch.distributed as dist

    if not dist.is_initialized():
        dist.init_process_group("gloo")
    total = torch.ones(())
    dist.all_reduce(total)
    return int(total)


def until_restarted() -> str:
    """The first round saves and trains for good. The next returns what it has restored."""
    checkpoint, count = flytekit.current_context().checkpoint, ranks()
    if restored := checkpoint.read():
        print(f"resumed at {time.time()}", flush=True)
        return f"{restored.decode()}, then {count} ranks with rank 0 on worker {socket.gethostname()[-1]}"
    ranks()
    checkpoint.write(b"saved")
    ranks()
    print("training", flush=True)
    while True:
        ranks()
        time.sleep(0.1)


@task(task_config=Elastic(nnodes=2), requests=SMALL)
def no_restarts() -> str:
    return until_restarted()


@task(task_config=Elastic(nnodes=2, max_restarts=1), requests=SMALL)
def one_restart() -> str:
    return until_restarted()


@task(task_config=Elastic(nnodes="1:2"), requests=SMALL)
def a_range() -> str:
    return until_restarted()


@task(task_config=Elastic(nnodes=2, max_restarts=1), requests=SMALL)
def until_stopped() -> bool:
    import torch.distributed as dist

    checkpoint, steps = flytekit.current_context().checkpoint, [0] * ranks()
    if restored := checkpoint.read():
        return len(set(restored.split())) == 1
    for step in itertools.count():
        if should_stop():
            break
        if step == 10:
            print("training", flush=True)
        time.sleep(0.01 * (1 + dist.get_rank()))
    dist.all_gather_object(steps, step)
    checkpoint.write(" ".join(map(str, steps)).encode())
    return False


@task(task_config=Elastic(nnodes="1:2", rdzv_configs={"last_call_timeout": 1}), requests=SMALL)
def until_released() -> None:
    print("training", flush=True)
    while not os.path.exists("/dev/shm/release"):
        time.sleep(0.1)


@task(task_config=Elastic(nnodes=2), requests=SMALL)
def times_ranks(number: int) -> int:
    return number * ranks()


@workflow
def mapped() -> list[int]:
    return map_task(times_ranks)(number=[1, 5])


config = Elastic(nnodes=2, dshm_size_limit="128Mi")
references = [V1EnvVar(name="ROOT", value="/data"), V1EnvVar(name="RUNS", value="$(ROOT)/runs")]
base = PodTemplate(V1PodSpec(containers=[V1Container(name="primary", env=references)]), labels={"on": "pods"})


@task(
    task_config=config,
    pod_template=config.pod_template(base),
    environment={"RUNS": "elsewhere"},
    labels={"of": "job"},
    annotations={"about": "job"},
    requests=SMALL,
)
def templated() -> str:
    return os.environ["RUNS"]


@task(task_config=Elastic(), requests=Resources(cpu="100m", mem="1Gi"))
def out_of_memory() -> int:
    return len(b"x" * 2**31)
