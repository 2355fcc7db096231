"""A node's copy of its neighbour's files, over real HTTP."""

import asyncio
import contextlib
import threading

import pytest
import torch

from flytekitplugins.torchelastic.agent.checkpoints.copy_keeper import RealCopyKeeper
from flytekitplugins.torchelastic.checkpoint.tiers import peers
from flytekitplugins.torchelastic.protocol.file_lists import FileList
from flytekitplugins.torchelastic.protocol.messages import Fetch, Peers, Settled
from flytekitplugins.torchelastic.protocol.records.checkpoints import CatalogEntry, CheckpointRecord, HeldCheckpoint
from flytekitplugins.torchelastic.protocol.records.nodes import Peer
from flytekitplugins.torchelastic.protocol.settings import Settings
from testing.harness.node import Node

MIB = 2**20
SETTINGS = Settings(2, 2, 0, 1, 1, 1, 1, 1, upload_interval=600)


def record(number):
    return CheckpointRecord(f"round-{number}", number, None, "", 0, 2, 0)


class Pair:
    """Two nodes that each save 4 MiB of their own and a small value. The second keeps the first one's files."""

    def __init__(self, folder, stack):
        self.nodes = [Node(folder / name) for name in ("first", "second")]
        self.keepers = [
            stack.enter_context(contextlib.closing(RealCopyKeeper(node.copies, node.blobs, SETTINGS)))
            for node in self.nodes
        ]
        self.keepers[0].admit("token")
        self.peers = Peers([Peer("first", "127.0.0.1", self.keepers[0].port)], "token")

    async def save(self, number):
        """Returns the order that copies the save."""
        save = f"round-{number}"
        for rank, node in enumerate(self.nodes):
            node.write({"model": {"w": torch.full([MIB], number + rank / 2)}, "seed": rank}, rank, 2, save)
        files, checksums, _ = await self.keepers[0].finish(save, [])
        await self.keepers[1].finish(save, [])
        await self.keepers[1].keep_list(FileList(record(number), [], 0, files, checksums), [])
        return Fetch(0, save, sorted(files.keys() - self.nodes[1].copies.names(save)), [], is_copy=True)

    async def copy(self, order):
        return await self.keepers[1].fetch(order, self.peers)

    async def keep(self, *numbers):
        held = [HeldCheckpoint(record(number)) for number in numbers]
        for keeper in self.keepers:
            await keeper.retire(Settled(numbers[-1], CatalogEntry(), "round", held[-1:], backups=held[:-1]))

    def large_inodes(self):
        files = self.nodes[1].copies.memory.glob("*/*")
        return {file.stat().st_ino for file in files if file.exists() and file.stat().st_size > MIB}


@pytest.fixture
def pair(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Pair(tmp_path, stack)


def test_steady_copying_takes_no_fresh_memory_and_gives_the_neighbours_bytes(pair):
    async def copy_six():
        for number in range(1, 7):
            order = await pair.save(number)
            assert (await pair.copy(order)).files == order.files
            for name in order.files:
                assert len({node.copies.find(order.save, name).read_bytes() for node in pair.nodes}) == 1
            await pair.keep(number)
            inodes.append(pair.large_inodes())

    inodes = []
    asyncio.run(copy_six())
    assert inodes[1:] == [inodes[1]] * 5 and len(inodes[1]) == 4


def test_a_slow_copy_is_neither_given_up_nor_keeps_other_saves_memory_from_being_used_again(pair, mocker):
    may_go_on, connect = threading.Event(), peers.PeerFiles._connect
    mocker.patch.object(peers.PeerFiles, "_connect", lambda *given: may_go_on.wait() and connect(*given))
    # With this, any transfer is too slow for a load.
    mocker.patch.object(peers, "time", mocker.Mock(monotonic=iter(range(0, 10**9, 1000)).__next__))

    async def save_while_copying():
        copying = asyncio.ensure_future(pair.copy(order := await pair.save(1)))
        for number in range(2, 7):
            await pair.save(number)
            await pair.keep(1, number)
            inodes.append(pair.large_inodes())
        may_go_on.set()
        assert (await copying).files == order.files

    inodes = []
    try:
        asyncio.run(save_while_copying())
    finally:
        may_go_on.set()
    assert inodes[1:] == [inodes[1]] * 4 and len(inodes[1]) == 3


def test_a_new_round_frees_the_memory_that_waited_for_the_neighbours_next_files(pair):
    async def copy_and_restart():
        await pair.keep(0)
        for number in (1, 2):
            await pair.copy(await pair.save(number))
        await pair.keep(2)
        before = pair.large_inodes()
        settled = Settled(0, CatalogEntry(), "next", [HeldCheckpoint(record(2))])
        await pair.keepers[1].retire(settled)
        at_start = pair.large_inodes()
        await pair.keepers[1].retire(Settled(0, CatalogEntry(), "next"))
        return len(before), len(at_start), list(pair.nodes[1].copies.memory.glob("outdated*/*"))

    assert asyncio.run(copy_and_restart()) == (4, 3, [])


def test_two_saves_that_are_retired_at_once_both_give_their_memory_to_later_ones(pair):
    async def lag_and_catch_up():
        for number, kept in enumerate([(1,), (1, 2), (1, 2, 3), (3, 4), (3, 4, 5), (3, 4, 6)], 1):
            await pair.save(number)
            await pair.keep(*kept)
            inodes.append(pair.large_inodes())

    inodes = []
    asyncio.run(lag_and_catch_up())
    assert inodes[3:] == [inodes[3]] * 3 and len(inodes[3]) == 4
