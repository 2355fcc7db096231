"""Training on spot machines: a range of nodes, of which one is killed or preempted every 30 s, in turn."""

import argparse
import collections
import io
import itertools
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from flytekitplugins import torchelastic
from tests.harness import s3, training
from tests.harness.flyte import ROOT, wait_until
from tests.harness.scenario import Scenario

RELEASED, PACE, SAVE_EVERY = "6dd653d", 0.25, 40


class Run(training.Run):
    """A step sleeps, as a host does while its GPU works. The released code gets the recipe of its own docs."""

    def train(self, context: Any) -> list[float]:
        is_released = not hasattr(torchelastic, "save_checkpoint")
        if is_released:
            signal.signal(signal.SIGTERM, lambda *_: setattr(self, "told_to_stop", True))
        dist.init_process_group("gloo")
        state = {"model": [torch.empty(2**22) for _ in range(int(64 * self.script["size"]))], "step": 0}
        file = Path(context.working_directory, self.file)
        self.note("starting")
        if is_released and (folder := context.checkpoint.restore()):
            state = torch.load(folder / self.file, weights_only=True)
        elif not is_released and (checkpoint := torchelastic.get_checkpoint()):
            checkpoint.load(state)
        else:
            for number, tensor in enumerate(state["model"]):
                tensor.fill_(number)
        dist.barrier()
        self.note("loading")
        while True:
            time.sleep(PACE)
            state["step"] += 1
            is_stopping = (
                self.agree(self.told_to_stop) if is_released else self.agree(False) or torchelastic.should_stop()
            )
            self.note("step", step=state["step"])
            if is_stopping or state["step"] % SAVE_EVERY == 0:
                if not is_released:
                    torchelastic.save_checkpoint(state, state["step"])
                elif self.rank == 0:
                    torch.save(state, file)
                    context.checkpoint.save(file)
                self.note("stopping" if is_stopping else "saving")
            if is_stopping:
                raise SystemExit


def account(job: Scenario, start: float, end: float) -> dict[str, float]:
    """Each of rank 0's events ends a stretch of time."""
    kinds = ("starting", "loading", "step", "saving", "stopping")
    events = sorted((each for kind in kinds for each in job.events(kind, rank=0)), key=lambda each: each["time"])
    last_time = {each["step"]: each["time"] for each in events if each["what"] == "step"}
    reached, spent = [each["step"] for each in events if each["what"] == "step"][-1], collections.Counter[str]()
    for before, event in itertools.pairwise(each for each in events if start <= each["time"] <= end):
        name = {"stopping": "saving", "starting": "between rounds, after a kill"}.get(event["what"], event["what"])
        if event["what"] == "starting" and before["what"] == "stopping":
            name = "between rounds, for the upload after a stop"
        elif name == "step":
            name = (
                "steps kept" if last_time[event["step"]] == event["time"] and event["step"] <= reached else "steps lost"
            )
        spent[name] += event["time"] - before["time"]
    return {name: seconds / (end - start) for name, seconds in spent.most_common()}


def measure(faults: int, interval: float, size: float) -> None:
    with tempfile.TemporaryDirectory() as name, s3.serving(Path(name, "s3")) as store:
        config, script = {"nnodes": "2:3", "max_restarts": 3 * faults}, {"module": __spec__.name, "size": size}
        package = Path(torchelastic.__file__).parents[2]
        environment = (
            store.environment | store.direct | {"PYTHONPATH": f"{name}:{package}:{ROOT}", "OMP_NUM_THREADS": "1"}
        )
        with Scenario(Path(name), config, script, environment=environment) as job:
            job.attempt.checkpoints = "s3://bucket/spot"
            job.start()
            start = wait_until(lambda: job.events("step"), "the first step", 300)[0]["time"]
            for number in range(faults):
                time.sleep(start + (number + 0.5) * interval - time.time())
                job.delete(number % 3, signal.SIGKILL if number % 2 else signal.SIGTERM)
            time.sleep(start + faults * interval - time.time())
            shares, error = account(job, start, time.time()), job.result and job.result.error
    print(*(f"  {share:4.0%} {name}" for name, share in shares.items()), *filter(None, [error]), sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=4)
    parser.add_argument("--interval", type=float, default=30)
    parser.add_argument("--size", type=float, default=1, help="Of the state, in GiB.")
    parser.add_argument("--alone", action="store_true", help="Leave out the released code.")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    measure(options.faults, options.interval, options.size)
    if not options.alone:
        print(f"The released code, {RELEASED}", flush=True)
        archive = subprocess.check_output(["git", "archive", RELEASED, "flytekitplugins"], cwd=ROOT)
        with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder)
            command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--alone"]
            subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)


if __name__ == "__main__":
    main()
