"""Training on spot machines: a range of nodes, of which one is preempted or killed every 30 s, in turn."""

import argparse
import collections
import contextlib
import itertools
import json
import shutil
import signal
import statistics
import tempfile
import time
import urllib.parse
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from flytekitplugins.torchelastic import get_checkpoint, save_checkpoint, should_stop
from testing.harness.flyte import wait_until
from testing.harness.scenario import Scenario
from testing.programs import training
from testing.stores import s3

from .checkpoints import local, make_state

MIB = 2**20
STATE = 96 * MIB
# Any number of nodes divides it.
TENSOR = 6 * MIB
LINK = 12 * MIB
LATENCY = 0.03
PACE = 0.25
SAVE_EVERY = 4
NODES = 3
KEPT = "steps that were kept"
OVERRUN = "steps, beyond their 0.25 s"
SAVING = "saving"
OTHER_INTERVALS = (15, 30, 60, 120, 300, 600)


def start_up(script: str) -> None:
    """Stands for loading a model and its data, as the job's setup or at the top of its function."""
    time.sleep(json.loads(script)["start_up"])


class Run(training.Run):
    """A step sleeps, as a host does while its GPU works."""

    def train(self, context: Any) -> list[float]:
        if not self.script["has_setup"]:
            start_up(json.dumps(self.script))
        dist.init_process_group("gloo")
        state = {"model": make_state(STATE, self.script["sharded"], TENSOR), "step": 0}
        self.note("starting")
        if checkpoint := get_checkpoint():
            checkpoint.load(state)
        corners = [tensor.view(-1)[:1] for tensor in local(state["model"]).values()]
        dist.barrier()
        self.note("loading")
        while True:
            time.sleep(PACE)
            state["step"] += 1
            for corner in corners:
                corner.fill_(state["step"])
            dist.all_reduce(torch.zeros(1))
            is_stopping = should_stop()
            self.note("step", step=state["step"])
            if is_stopping or state["step"] % SAVE_EVERY == 0:
                since = time.process_time()
                save_checkpoint(state, state["step"])
                self.note("stopping" if is_stopping else "saving", cpu=time.process_time() - since)
            if is_stopping:
                raise SystemExit


@contextlib.contextmanager
def running(
    sharded: bool,
    max_restarts: int,
    nodes: int = NODES,
    start_up: float = 0,
    has_setup: bool = False,
    upload_interval: float = 0,
    has_spare: bool = False,
) -> Iterator[tuple[Scenario, list[s3.Proxy]]]:
    """Yields a job after its first step, and each pod's link to the store. The job can do without one node."""
    config = {"nnodes": f"{nodes - 1}:{nodes}", "max_restarts": max_restarts, "upload_interval": upload_interval}
    ranks = nodes - has_spare
    if has_spare:
        config["node_counts"] = [ranks]
    if has_setup:
        config["setup"] = "start_up"
    script = {"module": __spec__.name, "sharded": sharded, "start_up": start_up, "has_setup": has_setup}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        # On this machine's disk, a request would wait for the uploads' writes on top of its latency.
        in_memory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        store = stack.enter_context(s3.serving(in_memory))
        environment = store.environment | {"OMP_NUM_THREADS": "1"}
        job = stack.enter_context(
            Scenario(folder, config, script, environment=environment, own_network=True, bucket="s3://bucket/spot")
        )
        links = []
        for index in range(nodes):
            listener = job.hosts.listen(index, urllib.parse.urlsplit(store.config.endpoint).port)
            links.append(stack.enter_context(contextlib.closing(store.link(listener))))
            links[index].latency = LATENCY
            links[index].bandwidth = LINK
        job.start()
        wait_until(lambda: job.events("step", world=ranks), "the first step", 300)
        yield job, links


def stretches(job: Scenario, start: float, end: float) -> Iterator[tuple[str, float, float]]:
    """Yields what rank 0 did, from when and for how long. Each of its events ends one stretch."""
    kinds = ("starting", "loading", "step", "saving", "stopping")
    events = sorted((event for kind in kinds for event in job.events(kind, rank=0)), key=lambda event: event["time"])
    steps = [step for step in events if step["what"] == "step"]
    last_time = {step["step"]: step["time"] for step in steps}
    for before, event in itertools.pairwise(events):
        match event["what"]:
            case "step" if last_time[event["step"]] == event["time"] and event["step"] <= steps[-1]["step"]:
                name = KEPT
            case "step":
                name = "steps that were lost"
            case "starting" if before["what"] == "stopping":
                name = "between rounds, after a stop"
            case "starting":
                name = "between rounds, after a kill"
            case "loading":
                name = "loading"
            case _:
                name = SAVING
        since = max(start, before["time"])
        seconds = min(end, event["time"]) - since
        if name == KEPT:
            yield KEPT, since, max(0, min(seconds, PACE))
            yield OVERRUN, since + PACE, max(0, seconds - PACE)
        elif seconds > 0:
            yield name, since, seconds


def shares(job: Scenario, start: float, end: float) -> dict[str, float]:
    spent = collections.Counter[str]()
    for name, _, seconds in stretches(job, start, end):
        spent[name] += seconds / (end - start)
    return dict(spent.most_common())


def kept_steps_by_nodes(job: Scenario, start: float, end: float) -> collections.Counter[int]:
    """Counts the steps that were kept, by how many nodes have made them. Otherwise never growing would win."""
    kept = {step["step"]: step for step in job.events("step", rank=0)}
    return collections.Counter(step["world"] for step in kept.values() if start < step["time"] <= end)


def steps_made_again(job: Scenario) -> list[int]:
    pairs = itertools.pairwise(job.events("step", rank=0))
    return [before["step"] + 1 - step["step"] for before, step in pairs if before["round"] != step["round"]]


def measure(sharded: bool, limits_peers: bool, options: argparse.Namespace) -> None:
    faults, interval, nodes = options.faults, options.interval, options.nodes
    has_setup = bool(options.start_up) and not options.no_setup
    with running(sharded, 3 * faults, nodes, options.start_up, has_setup, options.upload_interval) as (job, _):
        for index in range(nodes) if limits_peers else ():
            job.hosts.limit(index, LINK)
        start = job.events("step", world=nodes)[0]["time"]
        moments = [start + (number + 0.5) * interval for number in range(faults)]
        for number, moment in enumerate(moments):
            time.sleep(max(0, moment - time.time()))
            job.delete(number % nodes, signal.SIGKILL if number % 2 else signal.SIGTERM)
        end = start + faults * interval
        wait_until(lambda: job.events("step")[-1]["time"] > end, "the last step", 2 * interval)
        spent = shares(job, start, end)
        saves = [seconds for name, _, seconds in stretches(job, start, end) if name == SAVING]
        loads = job.events("loading", rank=0)
        kept = kept_steps_by_nodes(job, start, end)
        if options.keep:
            shutil.copytree(job.attempt.folder, options.keep, dirs_exist_ok=True)
        again = steps_made_again(job)
        cpu = statistics.mean(save["cpu"] for save in job.events("saving", rank=0))
    training = spent[KEPT] + spent[OVERRUN] + spent[SAVING]
    cost = (1 - training) * interval
    others = (f"{spent[KEPT] / training * max(0, 1 - cost / other):.0%} at {other} s" for other in OTHER_INTERVALS)
    print(f"{'Sharded' if sharded else 'Replicated'}, {'limited' if limits_peers else 'plain'} peers")
    print(*(f"  {share:5.1%} {name}" for name, share in spent.items()), sep="\n")
    print(f"  {len(loads)} rounds, of {statistics.mean(load['world'] for load in loads):.1f} nodes on average")
    node_time = sum(size * count for size, count in kept.items()) * PACE / (nodes * (end - start))
    print(f"  {kept[nodes] / kept.total():.0%} of the kept steps were on all nodes")
    print(f"  {node_time:.1%} of the time of {nodes} nodes went into kept steps")
    print(f"  Steps made again after each round's start: {again}")
    quickest = statistics.quantiles(saves, n=10)[0]
    print(f"  A save takes {statistics.mean(saves):.3f} s on average, and the quickest tenth {quickest:.3f} s")
    print(f"  Of that average, {cpu:.3f} s are the rank's own CPU time")
    print(f"  A fault costs {cost:.1f} s. That would give {', '.join(others)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=12)
    parser.add_argument("--interval", type=float, default=30)
    parser.add_argument("--layouts", nargs="+", choices=["replicated", "sharded"], default=["replicated", "sharded"])
    parser.add_argument("--peers", nargs="+", choices=["plain", "limited"], default=["plain", "limited"])
    parser.add_argument("--start-up", type=float, default=0, help="the seconds that the task's start-up takes")
    parser.add_argument("--nodes", type=int, choices=[2, NODES], default=NODES)
    parser.add_argument("--upload-interval", type=float, default=0)
    parser.add_argument("--no-setup", action="store_true", help="make the start-up in every round")
    parser.add_argument("--keep", help="a folder that gets the last run's logs and events")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for peers, layout in itertools.product(options.peers, options.layouts):
        measure(layout == "sharded", peers == "limited", options)


if __name__ == "__main__":
    main()
