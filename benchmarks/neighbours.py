"""What copies to a neighbour cost while nothing fails, and what a killed node then costs. The state is sharded."""

import itertools
import re
import statistics
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from flytekitplugins.torchelastic import Steps
from flytekitplugins.torchelastic.controller.checkpoints.neighbours import NeighbourCopier
from testing.harness.flyte import wait_until
from testing.harness.scenario import Scenario
from testing.programs import training

from .checkpoints import make_state
from .spot import PACE, SAVE_EVERY, STATE, TENSOR

TURNS = 6
SAVES_A_TURN = 5
KILLS = 6


class Run(training.Run):
    """A step sleeps, as a host does while its GPU works, or else keeps its core busy for about as long."""

    def train(self, context: Any) -> list[float]:
        dist.init_process_group("gloo")
        matrix = torch.rand(256, 256)
        since = time.perf_counter()
        for step in Steps({"model": make_state(STATE, True, TENSOR)}, 10**6, save_every=SAVE_EVERY):
            began = time.perf_counter()
            until = time.thread_time() + PACE
            while self.script["computes"] and time.thread_time() < until:
                matrix @ matrix
            time.sleep(0 if self.script["computes"] else PACE)
            dist.all_reduce(torch.zeros(1))
            self.note("step", step=step, between=began - since, seconds=time.perf_counter() - began)
            since = time.perf_counter()
        return []


@contextmanager
def running(folder: Path, nnodes: str, computes: bool = False) -> Iterator[Scenario]:
    config = {"nnodes": nnodes, "max_restarts": KILLS, "upload_interval": 600}
    script = {"module": __spec__.name, "computes": computes}
    with Scenario(folder, config, script, environment={"OMP_NUM_THREADS": "1"}, forked=True) as job:
        yield job.start()


def await_saves(job: Scenario, count: int) -> list[dict]:
    """Returns rank 0's next steps, as many as make this count of saves."""
    before = len(job.events("step", rank=0))
    wait_until(lambda: len(job.events("step", rank=0)) >= before + count * SAVE_EVERY, "the steps")
    return job.events("step", rank=0)[before:]


def cost(folder: Path, computes: bool) -> None:
    """One job takes turns with and without copying, which has no setting."""
    next_save, off = NeighbourCopier._next_save, folder / "off"
    steps: dict[bool, list[dict]] = {True: [], False: []}
    with (
        mock.patch.object(NeighbourCopier, "_next_save", lambda copier: None if off.exists() else next_save(copier)),
        running(folder, "2", computes) as job,
    ):
        await_saves(job, 4)
        for copies in [True, False] * TURNS:
            off.unlink(missing_ok=True) if copies else off.touch()
            await_saves(job, 2)
            steps[copies] += await_saves(job, SAVES_A_TURN)
    print(f"On 2 nodes, with steps that {'compute' if computes else 'sleep'}")
    measures = {
        "A step, mean": lambda found: statistics.mean(step["seconds"] for step in found),
        "A warm save, median": lambda found: statistics.median(
            step["between"] for step in found if step["step"] % SAVE_EVERY == 1
        ),
    }
    for name, measure in measures.items():
        copying, without = measure(steps[True]), measure(steps[False])
        print(f"  {name}: {copying:.4f} s with copying, {without:.4f} s without: {copying / without:.3f}", flush=True)


def kills(folder: Path) -> None:
    with running(folder, "2:3") as job:
        for number in range(KILLS):
            last_round = max((step["round"] for step in job.events("step")), default=-1)
            wait_until(lambda: any(step["round"] > last_round for step in job.events("step", world=3)), "all nodes")  # noqa: B023
            await_saves(job, 2)
            time.sleep(number / KILLS * SAVE_EVERY * PACE)
            job.delete(number % 3)
        await_saves(job, 2)
        pairs = itertools.pairwise(job.events("step", rank=0))
        again = [last["step"] + 1 - step["step"] for last, step in pairs if last["world"] > step["world"]]
        from_store = re.findall(r"with ([\d.]+ \w+) from the blob store", "".join(map(job.log, range(3))))
    print(f"Steps made again after each kill, with a save every {SAVE_EVERY}: {again}")
    print(f"Files from the store in the {len(from_store)} loads: {sorted(set(from_store))}")


def main() -> None:
    warnings.simplefilter("ignore")
    for measure in (lambda folder: cost(folder, False), lambda folder: cost(folder, True), kills):
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder))


if __name__ == "__main__":
    main()
