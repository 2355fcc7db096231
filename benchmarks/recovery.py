"""What one fault costs while the store is slow, and how fast a peer serves. docs/benchmarks.md has the method."""

import argparse
import contextlib
import functools
import itertools
import multiprocessing
import os
import signal
import socket
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from flytekitplugins.torchelastic.agent.checkpoints.peer_server import PeerServer
from flytekitplugins.torchelastic.checkpoint.tiers.copies import CopyFolders
from flytekitplugins.torchelastic.checkpoint.tiers.peers import PeerFiles
from flytekitplugins.torchelastic.protocol.messages import Peers
from flytekitplugins.torchelastic.protocol.records.nodes import Peer
from flytekitplugins.torchelastic.storage import checksums
from testing.harness.flyte import wait_until
from testing.harness.scenario import Scenario

from . import spot

MIB = 2**20
FILES = 16
FILE_SIZE = 32 * MIB
SAVE = "round-1"
TOKEN = "benchmark"


def _await_steady(job: Scenario, ranks: int = spot.NODES) -> dict:
    """Returns the last step of rank 0, once all nodes have saved a few times in one round."""

    def last_step() -> dict | None:
        last = job.events("step", rank=0)[-1]
        is_steady = last["world"] == ranks and len(job.events("saving", rank=0, round=last["round"])) > 3
        return last if is_steady else None

    return wait_until(last_step, "a steady round", 300)


def _index(event: dict) -> int:
    return int(event["host"].rpartition("-")[2])


def _kill_worker(job: Scenario, index: int) -> None:
    max(job.pods[index].tree(), key=psutil.Process.create_time).send_signal(signal.SIGKILL)


def _strike(job: Scenario, fault: Callable[[int], None], rank: int, ranks: int = spot.NODES) -> tuple[int, float, int]:
    """Returns the node that was struck, the seconds until the next step, and how many steps are made again."""
    number = _await_steady(job, ranks)["round"]
    index = _index(job.events("step", rank=rank, round=number)[-1])
    since = time.time()
    fault(index)
    first = wait_until(lambda: [event for event in job.events("step") if event["round"] > number], "the next step")[0]
    return index, first["time"] - since, job.events("step", round=number)[-1]["step"] + 1 - first["step"]


def faults() -> None:
    with spot.running(sharded=False, max_restarts=10) as (job, links):
        kill_worker = functools.partial(_kill_worker, job)
        cases = [("a worker", kill_worker, 1), ("a node", job.delete, 2), ("the controller's node", job.delete, 0)]
        for name, fault, rank in cases:
            results = []
            for _ in range(3 if fault is kill_worker else 2):
                index, seconds, steps = _strike(job, fault, rank)
                results.append(f"{seconds:.2f} s and {steps} step(s) again")
                before = links[index].answered
                _await_steady(job)
            print(f"Killing {name}: {', '.join(results)}", flush=True)
        print(f"The last newcomer got {(links[index].answered - before) / 1024:.0f} KiB from the store")


def spares() -> None:
    with spot.running(sharded=False, max_restarts=0, has_spare=True) as (job, _):

        def spares_so_far() -> int:
            return sum(job.log(index).count("This node is a spare") for index in range(spot.NODES))

        def is_spare_warm(count: int) -> bool:
            # It says that it is a spare while it still imports.
            return spares_so_far() > count and psutil.cpu_percent(2) < 45

        strikes = itertools.count()
        for name, rank in [("a node", 1), ("the controller's node", 0)]:
            results = []
            for _ in range(3):
                wait_until(functools.partial(is_spare_warm, next(strikes)), "a warm spare", 300)
                _, seconds, steps = _strike(job, job.delete, rank, ranks=2)
                results.append(f"{seconds:.2f} s and {steps} step(s) again")
            print(f"With a spare and no restarts, killing {name}: {', '.join(results)}", flush=True)


def _serve(copies: CopyFolders, pipe: Connection) -> None:
    """Serves the same files both as a peer does and over a plain socket."""
    server = PeerServer(copies, loopback_only=True)
    server.token = TOKEN
    with socket.create_server(("127.0.0.1", 0)) as listener:
        pipe.send((server.port, listener.getsockname()[1]))
        while True:
            with (
                listener.accept()[0] as connection,
                open(copies.path(SAVE, connection.recv(99).decode()), "rb") as file,
            ):
                connection.sendfile(file)


def transfers() -> None:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name, contextlib.ExitStack() as stack:
        copies = CopyFolders(None, Path(name), lambda: 0)
        names = [f"{number}.distcp" for number in range(FILES)]
        content = os.urandom(FILE_SIZE)
        for file in names:
            copies.create(SAVE, file, FILE_SIZE).write_bytes(content)
            Path(name, file).write_bytes(content)
        ours, theirs = multiprocessing.Pipe()
        server = multiprocessing.get_context("fork").Process(target=_serve, args=(copies, theirs))
        server.start()
        stack.callback(server.kill)
        peer_port, plain_port = ours.recv()
        peers = PeerFiles(Peers([Peer("peer", "127.0.0.1", peer_port)], TOKEN), print, set())
        checksum = checksums.digest(content)
        block = memoryview(bytearray(MIB))

        def from_peer(file: str) -> None:
            assert peers.get(SAVE, file, Path(name, file), FILE_SIZE, checksum)

        def from_socket(file: str) -> None:
            with socket.create_connection(("127.0.0.1", plain_port)) as source, open(Path(name, file), "r+b") as target:
                source.sendall(file.encode())
                while size := source.recv_into(block):
                    target.write(block[:size])

        def speed(fetch: Callable[[str], None]) -> float:
            since = time.perf_counter()
            for file in names:
                fetch(file)
            return FILES * FILE_SIZE / MIB / (time.perf_counter() - since)

        runs = [(speed(from_peer), speed(from_socket)) for _ in range(5)]
    peer, plain = map(statistics.median, zip(*runs, strict=True))
    print(f"From a peer: {peer:.0f} MiB/s, {peer / plain:.2f} of a plain socket's {plain:.0f} MiB/s", flush=True)


def main() -> None:
    measures = {measure.__name__: measure for measure in (transfers, faults, spares)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(measures), default=list(measures))
    warnings.simplefilter("ignore")
    for name in parser.parse_args().only:
        measures[name]()


if __name__ == "__main__":
    main()
