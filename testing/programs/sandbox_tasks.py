"""The tasks that tests/external/test_sandbox.py runs on a real backend, beside the examples."""

import dataclasses
import os
import signal
import socket
import sys
import time
from pathlib import Path
from typing import Optional

import flytekit
from flytekit import FlyteFile, PodTemplate, Resources, dynamic, map_task, task, workflow
from flytekit.exceptions.user import FlyteRecoverableException
from kubernetes.client import V1Container, V1EnvVar, V1PodSpec

from flytekitplugins.torchelastic import (
    Checkpoint,
    Elastic,
    Steps,
    get_checkpoint,
    report,
    save_checkpoint,
    setup_result,
    should_stop,
)

SMALL = Resources(cpu="100m", mem="2Gi")

if os.environ.get("_F_WN", "").endswith(os.environ.get("BAD_POD", "none")):
    if os.environ["TROUBLE"] == "crashes":
        os._exit(137)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    print("importing", flush=True)
    signal.pause()
if os.environ.get("FLYTE_ATTEMPT_NUMBER") == os.environ.get("BAD_ATTEMPT", "none"):
    raise ImportError("this attempt dies in its import")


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


def prepare(data: FlyteFile) -> str:
    print("setting up", flush=True)
    return Path(data).read_text()


@task(task_config=Elastic(nnodes=2, max_restarts=1, setup=prepare), requests=SMALL, retries=1)
def set_up_and_compiled(data: FlyteFile) -> list[str]:
    """The first attempt compiles a kernel and loses a pod, and then fails. The retry says what each node has."""
    import torch.distributed as dist
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    kernel = Path(cache_dir(), "fxgraph", "kernel")
    ranks()
    if os.environ["FLYTE_ATTEMPT_NUMBER"] != "0":
        dist.all_gather_object(found := [""] * 2, f"{setup_result()} {kernel.read_text()}")
        return found
    if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
        assert kernel.exists()
        ranks()
        raise FlyteRecoverableException("once more")
    kernel.parent.mkdir()
    kernel.write_text("compiled")
    print("training", flush=True)
    while True:
        ranks()
        time.sleep(0.1)


def until_stopped(saving_takes: float = 0) -> int:
    """The next round returns the step that it finds, if the ranks stopped there together."""
    state, step = {"ranks": ranks(), "step": 0}, 0
    if checkpoint := get_checkpoint():
        checkpoint.load(state)
        print(f"resumed at {time.time()}", flush=True)
        return state["step"]
    while True:
        step += 1
        report(step, loss=1 / step)
        if step == 10:
            save_checkpoint(state | {"step": step}, step).result()
            print("training", flush=True)
        if should_stop():
            time.sleep(saving_takes)
            save_checkpoint(state | {"step": step}, step)
            raise SystemExit
        time.sleep(0.01 * (1 + int(os.environ["RANK"])))


@task(task_config=Elastic(nnodes=2, max_preemptions=1), requests=SMALL, enable_deck=True)
def one_preemption() -> int:
    return until_stopped()


@task(task_config=Elastic(nnodes="1:2"), requests=SMALL)
def a_stopping_range() -> int:
    return until_stopped()


@task(task_config=Elastic(nnodes=2), requests=SMALL, retries=1)
def a_slow_save() -> int:
    return until_stopped(20)


@task(task_config=Elastic(nnodes=2, max_restarts=1, upload_interval=3600), requests=SMALL)
def only_held() -> int:
    import torch

    ranks()
    if checkpoint := get_checkpoint():
        checkpoint.load(state := {"weights": torch.zeros(2**21)})
        while os.environ["RANK"] == "1" and not os.path.exists("/dev/shm/release"):
            time.sleep(0.1)
        return int(state["weights"].mean())
    for step in (1, 2, 3):
        save_checkpoint({"weights": torch.full([2**21], float(step))}, step)
    while True:
        time.sleep(1)


@task(task_config=Elastic(nnodes=2, max_restarts=1, upload_interval=3600), requests=SMALL)
def copied_shards() -> int:
    import torch
    import torch.distributed as dist

    from flytekitplugins.torchelastic.worker.round import current_round

    ranks()
    state = {f"shard {dist.get_rank()}": (shard := torch.zeros(2**21))}
    if checkpoint := get_checkpoint():
        checkpoint.load(state)
        while dist.get_rank() == 1 and not os.path.exists("/dev/shm/release"):
            time.sleep(0.1)
        dist.all_reduce(shard)
        return int(shard.mean())
    shard += 10 ** dist.get_rank()
    save_checkpoint(state, 1)
    while not any(held.is_copied for held in current_round().known.settled.held):
        time.sleep(0.1)
    print("copied", flush=True)
    while True:
        time.sleep(1)


@task(task_config=Elastic(nnodes="1:2", max_restarts=2), requests=SMALL)
def with_a_bad_gpu() -> int:
    """Returns the number of the first round that has both nodes again."""
    import torch.distributed as dist

    ranks()
    if dist.get_world_size() == 2 and (number := int(os.environ["TORCHELASTIC_RESTART_COUNT"]) + 1) > 2:
        return number
    print("training", flush=True)
    while not os.path.exists("/dev/shm/bad"):
        time.sleep(0.1)
    raise RuntimeError("CUDA error: uncorrectable ECC error encountered")


@task(task_config=Elastic(), requests=SMALL, retries=1)
def fails_once_it_has_saved() -> int:
    if checkpoint := get_checkpoint():
        return checkpoint.step
    save_checkpoint({"x": 1}, 7)
    raise FlyteRecoverableException("saved")


@workflow
def recoverable() -> int:
    return fails_once_it_has_saved()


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


@dynamic(requests=SMALL)
def sweep(sizes: list[int]) -> list[int]:
    return [times_ranks(number=1).with_overrides(task_config=Elastic(1, size)) for size in sizes]


@workflow
def sized() -> list[int]:
    return sweep(sizes=[1, 3])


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


@task(task_config=Elastic(nnodes="2:3", node_counts=[2]), requests=SMALL)
def with_a_spare() -> int:
    return until_stopped()


@task(task_config=Elastic(nnodes=2), requests=SMALL, timeout=60)
def never_ends() -> None:
    import torch

    save_checkpoint({"model": {"w": torch.arange(3)}}, 5).result()
    print("training", flush=True)
    signal.pause()


@workflow
def times_out() -> None:
    never_ends()


@task(task_config=Elastic(), requests=SMALL)
def saves_its_number(number: int) -> int:
    save_checkpoint({"number": number}, number)
    return number


@dynamic(requests=SMALL)
def saves_in_a_dynamic(number: int) -> int:
    return saves_its_number(number=number)


@workflow
def several() -> None:
    saves_its_number(number=1)
    map_task(saves_its_number)(number=[2, 3])
    saves_in_a_dynamic(number=4)


@dataclasses.dataclass
class Trained:
    newest: Checkpoint
    tagged: list[Checkpoint]


@task(task_config=Elastic(nnodes=2), requests=SMALL)
def count(total: int, earlier: Optional[Checkpoint] = None) -> Trained:  # noqa: UP045
    tagged = []
    for step in (steps := Steps({"count": 0}, total, save_every=2, fallback=earlier)):
        steps.state["count"] += 10
        tagged.append(save_checkpoint(steps.state, step, tag=str(step), series="all").result())
    return Trained(get_checkpoint(), tagged)


@task(requests=SMALL, cache=True, cache_version="1")
def read_counts(checkpoint: Checkpoint, others: Optional[list[Checkpoint]] = None) -> list[int]:  # noqa: UP045
    """Returns each checkpoint's count, and then a number that tells one run of this task from another."""
    states = [{} for _ in range(1 + len(others or []))]
    for source, state in zip([checkpoint, *(others or [])], states, strict=True):
        source.load(state)
    return [*(state["count"] for state in states), time.time_ns()]


@task(requests=SMALL)
def newest_of(trained: Trained) -> Checkpoint:
    return trained.newest


@workflow
def checkpoints_travel() -> list[list[int]]:
    first = count(total=2)
    second = count(total=4, earlier=newest_of(trained=first))
    once, again = (read_counts(checkpoint=second.newest, others=first.tagged) for _ in range(2))
    once >> again
    return [once, again]
