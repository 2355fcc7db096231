"""Measures what a job of hundreds of nodes asks of one of them. `benchmarks.growth` runs these cases.

The controller, the agents' protocol and the sockets are real. The nodes' workers and files are played.
"""

import asyncio
import contextlib
import gc
import multiprocessing
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from flytekitplugins.torchelastic.agent.agent import Agent
from flytekitplugins.torchelastic.agent.checkpoints.copy_keeper import FinishedCopy
from flytekitplugins.torchelastic.agent.checkpoints.peer_server import PeerServer
from flytekitplugins.torchelastic.checkpoint.tiers import peers
from flytekitplugins.torchelastic.controller.job_state import JobStateLog, Owner
from flytekitplugins.torchelastic.controller.server import Server
from flytekitplugins.torchelastic.controller.state import Prepared, State
from flytekitplugins.torchelastic.core.concurrency import Shutdown, first
from flytekitplugins.torchelastic.protocol.messages import Peers, Settled
from flytekitplugins.torchelastic.protocol.network import LOOPBACK, Tcp
from flytekitplugins.torchelastic.protocol.records.activity import Activity
from flytekitplugins.torchelastic.protocol.records.checkpoints import RankSave
from flytekitplugins.torchelastic.protocol.records.nodes import NodeInfo, Peer
from flytekitplugins.torchelastic.protocol.records.rounds import History, StartTimes
from flytekitplugins.torchelastic.protocol.settings import Settings
from flytekitplugins.torchelastic.spec.values import RENDEZVOUS_DEFAULTS
from flytekitplugins.torchelastic.worker.protocol import SaveBegun, SaveCopied
from testing.harness.controller import Controller
from testing.harness.node import Node

WORKERS, FILES_A_RANK, FILE_SIZE = 8, 32, 2**25
SAVES, TOKEN = 3, "token"
FORK = multiprocessing.get_context("fork")


def _files_of_a_node():
    """Returns the names of a node's manifests, one for each rank, and the names of all its files."""
    manifests = [f"{uuid.uuid4().hex}.json" for _ in range(WORKERS)]
    return manifests, manifests + [f"{uuid.uuid4().hex}.distcp" for _ in range(WORKERS * FILES_A_RANK)]


class _PlayedNode:
    """Stands in for the launcher and the copies of a node that saves again as soon as a save is stored."""

    port = 1
    compile_caches = None
    is_setting_up = False
    node_start = StartTimes()

    def __init__(self):
        self.copies = self
        self._manifests, self._names = _files_of_a_node()
        self._copied = 0

    async def _nothing(self, *_):
        pass

    prepare = keep_list = retire = _nothing

    def admit(self, _):
        pass

    async def start(self, round_, _, saves, relay):
        self._ranks, self._saves = range(round_.first_rank, round_.first_rank + WORKERS), saves
        saves.expect_ranks(self._ranks, self._hear)
        self._save()
        workers = SimpleNamespace(failures=(), returned=(), alive=True, activity=Activity, progress=lambda: None)
        workers.changed, workers.kill = asyncio.Future, self._nothing
        return workers

    def _hear(self, message):
        if isinstance(message, Settled) and message.outcome and self._copied < SAVES:
            self._save()

    def _save(self):
        self._copied += 1
        for rank, manifest in zip(self._ranks, self._manifests, strict=True):
            self._saves.hear_rank(rank, SaveBegun(self._copied, is_folder=False))
            self._saves.hear_rank(rank, SaveCopied(self._copied, RankSave(rank, self._copied, None, manifest)))

    async def finish(self, *_):
        return FinishedCopy(dict.fromkeys(self._names, FILE_SIZE), {name: name[:32] for name in self._names}, None)

    async def upload(self, _):
        return []

    async def room(self):
        return 0

    async def files(self, _):
        return self._names


class _Services:
    """Stands in for the controller's services, with no earlier attempt and no store for the workers."""

    async def earlier_attempts(self):
        return []

    async def prepare(self, ranks):
        return Prepared("round", 1)


def _run_agents(settings, port, controller):
    async def serve(number):
        agent = Agent(str(number), NodeInfo(f"node-{number}", WORKERS), _PlayedNode(), settings, time, Shutdown())
        connection = await Tcp(True).connect(LOOPBACK, port)
        await connection.receive()
        await agent.serve(connection, controller, TOKEN)

    async def serve_all():
        await asyncio.gather(*map(serve, range(settings.max_nodes)))

    asyncio.run(serve_all())


async def _control(folder, settings, port_found):
    accepted, sent, longest = asyncio.Queue(), 0, 0

    def accept(connection):
        write = connection._writer.write

        def count_and_write(data):
            nonlocal sent
            sent += len(data)
            write(data)

        connection._writer.write = count_and_write
        accepted.put_nowait(connection)

    async def watch_loop():
        """Finds the loop's longest turn. That is measured in CPU time, since the played nodes share the machine."""
        nonlocal longest, sent
        while not catalog.entry.checkpoints:
            await asyncio.sleep(0.001)
        # The first commit compiles the messages' code.
        sent = 0
        while catalog.entry.checkpoints[-1].step < SAVES:
            since = time.thread_time()
            await asyncio.sleep(0)
            longest = max(longest, time.thread_time() - since)

    listener, port = await Tcp(True).listen(0, accept)
    port_found.put(port)
    owner, job_state_log, catalog = Owner("node-0", "controller"), JobStateLog(None, "", ""), Controller(folder).catalog
    await job_state_log.take_over(owner, History(), TOKEN)
    state = State(settings, owner.node, History(), time.monotonic(), time.monotonic())
    with contextlib.closing(listener):
        await first(
            Server(state, owner, job_state_log, _Services(), catalog, time, Shutdown()).run(accepted), watch_loop()
        )
    return {"MB sent": sent / (SAVES - 1) / 1e6, "ms for the loop's longest turn": 1000 * longest}


def commit(folder, nodes):
    """Measures one save of sharded state, from the nodes' copies to the catalog."""
    settings, port_found = Settings(nodes, nodes, 0, **RENDEZVOUS_DEFAULTS), FORK.SimpleQueue()
    agents = FORK.Process(target=lambda: _run_agents(settings, port_found.get(), "controller"))
    agents.start()
    # A pod's process does not freeze its libraries' objects, so a full collection counts.
    gc.unfreeze()
    try:
        return asyncio.run(_control(folder / "checkpoints", settings, port_found))
    finally:
        gc.freeze()
        agents.kill()
        agents.join()


def _ask(peer, ranks, answers):
    def ask(_):
        return peers.PeerFiles(Peers([peer], TOKEN), print, set())._list(peer, "save")

    since = time.monotonic()
    with ThreadPoolExecutor(64) as pool:
        counts = {len(names) for names in pool.map(ask, range(ranks))}
    answers.put((counts, time.monotonic() - since))


def asking_one_peer(folder, ranks):
    """Measures a peer that all ranks ask for its files at once, from one other process."""
    copies, answers = Node(folder).copies, FORK.SimpleQueue()
    for name in (names := _files_of_a_node()[1]):
        copies.create("save", name, 1)
    with contextlib.closing(PeerServer(copies, loopback_only=True)) as server:
        server.token = TOKEN
        peer = Peer("peer", LOOPBACK, server.port)
        _ask(peer, 1, answers)
        answers.get()
        asker, since = FORK.Process(target=_ask, args=[peer, ranks, answers]), time.process_time()
        asker.start()
        counts, seconds = answers.get()
        asker.join()
    assert counts == {len(names)}
    return {"seconds": seconds, "seconds of the peer's CPU": time.process_time() - since}
