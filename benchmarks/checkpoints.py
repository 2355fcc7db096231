"""Measures what saving and resuming cost, on a real S3 server. docs/benchmarks.md has the method."""

import argparse
import contextlib
import functools
import itertools
import re
import signal
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import xxhash

from flytekitplugins.torchelastic import get_checkpoint, save_checkpoint
from testing.harness.flyte import wait_until
from testing.harness.scenario import Scenario
from testing.programs import training
from testing.stores import s3

GIB, TENSOR = 2**30, 2**24
# So many floats stay in the processor's cache.
BLOCK = 2**17


def make_state(size: int, is_sharded: bool, tensor_size: int = TENSOR) -> dict[str, torch.Tensor]:
    from torch.distributed.tensor import DTensor, Shard

    world = dist.get_world_size() if is_sharded else 1
    mesh, state = is_sharded and dist.init_device_mesh("cpu", (world,)), {}
    for number in range(size // tensor_size):
        local = torch.full([tensor_size // 4 // world], number + 0.5)
        state[f"w{number}"] = DTensor.from_local(local, mesh, [Shard(0)]) if is_sharded else local
    return state


def local(state: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Returns the state with this rank's shard in place of each sharded tensor."""
    return {name: tensor.to_local() if hasattr(tensor, "to_local") else tensor for name, tensor in state.items()}


def copy_and_hash(tensors: Iterable[torch.Tensor], copies: Iterable[torch.Tensor]) -> None:
    """Does the least that the save of a replica must do, with no file and no code of the plugin."""
    for tensor, copy in zip(tensors, copies, strict=True):
        source, target, hashing = tensor.numpy(), copy.numpy(), xxhash.xxh3_128()
        for start in range(0, source.size, BLOCK):
            target[start : start + BLOCK] = block = source[start : start + BLOCK]
            hashing.update(block)


class Run(training.Run):
    """The program of each rank, which calls the method that the script names as its `measure`."""

    def train(self, context: Any) -> list[float]:
        dist.init_process_group("gloo")
        self.state, self.context = make_state(self.script.get("size", 1) * GIB, self.script["sharded"]), context
        getattr(self, self.script["measure"])()
        while not (self.folder / "release").exists():
            time.sleep(0.1)
        return []

    def save_as_file(self) -> None:
        if self.script["sharded"] or self.rank == 0:
            torch.save(local(self.state), path := Path(self.context.working_directory, self.file))
            self.context.checkpoint.save(path)

    def timed(self, action: Callable, in_turn: bool) -> tuple[Any, float]:
        """Returns the action's result, and the slowest rank's seconds. With `in_turn`, one rank acts at a time."""
        for turn in range(self.world if in_turn else 1):
            # An agent may still be making its checksums, or copying its neighbour's files.
            wait_until(lambda: psutil.cpu_percent(0.1) < 25, "idle cores")
            dist.barrier()
            if turn == self.rank or not in_turn:
                start = time.perf_counter()
                made = action()
                seconds = torch.tensor(time.perf_counter() - start)
            dist.barrier()
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return made, seconds.item()

    def blocking(self) -> None:
        tensors, copies = local(self.state), [tensor.clone() for tensor in local(self.state).values()]
        writer = functools.partial(dcp.FileSystemWriter, "/dev/shm/dcp", sync_files=False)
        # The collectives of `dcp.async_save` come from another thread, and must not mix with those that time it.
        group = dist.new_group()
        ways: dict[str, tuple[int, Callable]] = {
            "save_checkpoint": (11, lambda: save_checkpoint({"model": self.state}, 1)),
            "a plain copy": (
                11,
                lambda: [copy.copy_(tensor) for copy, tensor in zip(copies, tensors.values(), strict=True)],
            ),
            "a plain copy with its hash": (11, lambda: copy_and_hash(tensors.values(), copies)),
            "dcp.async_save": (4, lambda: dcp.async_save(self.state, storage_writer=writer(), process_group=group)),
            "torch.save, checkpoint.save": (1, self.save_as_file),
        }
        # The machine's speed drifts, so the first three take turns. The others' uploads come afterwards.
        for names in (list(ways)[:3], *([way] for way in list(ways)[3:])):
            count = ways[names[0]][0]
            for number, way in itertools.product(range(count), names):
                action = ways[way][1]
                made, seconds = self.timed(action, in_turn=self.script["in_turn"] and way != "dcp.async_save")
                self.note("blocked", way=way, seconds=seconds, is_warm=number > 1 or count == 1)
                # Of our saves only the last is uploaded, so the store leaves the cores to the ranks.
                is_held_enough = hasattr(made, "held") and number < count - 1
                getattr(made.held if is_held_enough else made, "result", bool)()
        self.note("done")

    def resuming(self) -> None:
        if not self.round:
            save_checkpoint({"model": self.state}, 1).result() if self.script["new"] else self.save_as_file()
        elif self.script["new"]:
            get_checkpoint().load({"model": self.state})  # type: ignore[union-attr]
        else:
            loaded = torch.load(self.context.checkpoint.restore() / self.file, weights_only=True)
            for name, tensor in local(self.state).items():
                tensor.copy_(loaded[name])
            del loaded
        dist.barrier()
        self.note("done")

    def memory(self) -> None:
        self.note("ready")
        wait_until((self.folder / "go").exists, "the first look")
        for step in range(3):
            save_checkpoint({"model": self.state}, step).result()
        self.note("done")


@contextlib.contextmanager
def running(store: s3.Proxy, nodes: int, ranks: int, **script: Any) -> Iterator[tuple[Scenario, Path]]:
    config = {"nnodes": nodes, "nproc_per_node": ranks, "max_restarts": 2}
    if script["measure"] == "blocking":
        config["upload_interval"] = 3600
    environment = store.environment | {"OMP_NUM_THREADS": "1"} | (store.direct if script["measure"] == "memory" else {})
    with (
        tempfile.TemporaryDirectory() as name,
        Scenario(folder := Path(name), config, {"module": __spec__.name, **script}, environment=environment) as job,
    ):
        job.attempt.checkpoints = f"s3://bucket/{folder.name}"
        yield job.start(), folder


def blocking(store: s3.Proxy) -> None:
    for title, nodes, ranks, sharded, in_turn in [
        ("1 rank", 1, 1, False, False),
        ("replicated, 2 ranks on 1 node", 1, 2, False, False),
        ("sharded, 2 nodes", 2, 1, True, False),
        ("replicated, 2 nodes", 2, 1, False, False),
        # Each node then has both cores, as it would have a machine of its own.
        ("sharded, 2 nodes in turn", 2, 1, True, True),
        ("replicated, 2 nodes in turn", 2, 1, False, True),
    ]:
        with running(store, nodes, ranks, measure="blocking", sharded=sharded, in_turn=in_turn) as (job, _):
            wait_until(lambda: job.events("done", rank=0), "the saves", 600)
            events, first = job.events("blocked", rank=0, is_warm=True), job.events("blocked", rank=0)[0]["seconds"]
        ways: dict[str, list[float]] = {}
        for event in events:
            ways.setdefault(event["way"], []).append(event["seconds"])
        print(f"A save blocks, {title} (the first: {first:.2f} s)")
        for way, seconds in ways.items():
            ratio = statistics.median(ways["save_checkpoint"]) / statistics.median(seconds)
            print(f"  {way:28} {statistics.median(seconds):6.3f} s   first/this {ratio:.3f}", flush=True)


def resume(store: s3.Proxy, sharded: bool, new: bool) -> tuple[float, int, int]:
    """Returns the seconds and the downloaded bytes after a killed worker, and the bytes after a replaced pod."""
    with running(store, 2, 1, measure="resuming", sharded=sharded, new=new) as (job, _):

        def after(number: int, fault: Callable[[], None]) -> tuple[float, int]:
            wait_until(lambda: len(job.events("done", round=number - 1)) == 2, "the last round", 300)
            start, before = time.time(), store.answered
            fault()
            wait_until(lambda: len(job.events("done", round=number)) == 2, "the load", 300)
            return job.events("done")[-1]["time"] - start, store.answered - before

        killed = after(1, lambda: max(job.pods[1].tree(), key=psutil.Process.create_time).send_signal(signal.SIGKILL))
        return *killed, after(2, lambda: job.delete(1))[1]


def resuming(store: s3.Proxy) -> None:
    for sharded in (True, False):
        (seconds, killed, replaced), old = resume(store, sharded, True), resume(store, sharded, False)
        print(f"Resuming on 2 nodes, {'sharded' if sharded else 'replicated'}")
        print(f"  killed worker to state loaded: {seconds:.2f} s, against {old[0]:.2f} s: {seconds / old[0]:.2f}")
        print(f"  downloaded then: {killed / 2**20:.2f} MiB, against {old[1] / 2**20:.0f} MiB")
        print(f"  a replacement downloads {replaced / (GIB / (1 + sharded)):.3f} of what it loads", flush=True)


def memory(store: s3.Proxy) -> None:
    for size in (1, 4):
        with running(store, 1, 2, measure="memory", sharded=True, size=size) as (job, folder):
            wait_until(lambda: len(job.events("ready")) == 2, "the state", 300)
            tree, shm = job.pods[0].tree(), Path(job.pods[0].shm)

            def used(tree: list[psutil.Process] = tree) -> int:
                texts = (Path(f"/proc/{process.pid}/smaps_rollup").read_text() for process in tree)
                return sum(int(found) for text in texts for found in re.findall(r"Pss_Anon: +(\d+)", text)) * 1024

            before = peak = used()
            (folder / "go").touch()
            while not job.events("done"):
                peak = max(peak, used())
                time.sleep(0.2)
            held = sum(file.stat().st_size for file in shm.rglob("*") if file.is_file())
        print(f"Memory at {size} GiB: {(peak - before) / 2**20:.0f} MiB more, and {held / GIB:.2f} GiB in /dev/shm")


def main() -> None:
    measures = {measure.__name__: measure for measure in (blocking, resuming, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(measures), default=list(measures))
    warnings.simplefilter("ignore")
    for name in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as folder, s3.serving(Path(folder)) as store:
            measures[name](store)


if __name__ == "__main__":
    main()
