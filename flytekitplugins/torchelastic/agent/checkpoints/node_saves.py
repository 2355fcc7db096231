"""A save's way through the agent.

1. Each rank writes its files into the node's copy, and sends `SaveCopied` (`hear_rank`).
2. Once all have, the agent takes the checksums and sends `Copied` to the controller (`_announce_copy`).
3. The controller sends `Listed`, the node's part of the list of files. The agent answers with `Holding` (`_follow`).
4. The controller sends `Settled`, so the save is held. The agent retires older copies, and tells the ranks (`_settle`).
5. When the save is due, the controller sends `Upload`, and the agent answers with `Uploaded` (`_upload`).
6. Another `Settled` says that the save is stored.

With an `upload_interval`, the controller also sends `Listed` and `Fetch` after step 4, for the neighbour's files. The
agent answers with `Fetched` (`_fetch`).
"""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Generic, TypeVar

from ...core.concurrency import Changes, Clock, first
from ...core.text import redact
from ...protocol.file_lists import FileList
from ...protocol.messages import (
    Copied,
    Dismissed,
    Fetch,
    Fetched,
    Holding,
    Listed,
    Message,
    NoMoreSaves,
    Peers,
    Settled,
    Upload,
    Uploaded,
)
from ...protocol.network import Connection
from ...protocol.records.checkpoints import CatalogEntry, number_in_round, save_id
from ...protocol.records.nodes import Peer
from ...worker.protocol import SaveBegun, SaveCopied, SavesBegun
from .copy_keeper import CopyKeeper
from .rank_saves import RankSaves

_Order = TypeVar("_Order", Upload, Fetch)


class _Transfer(Generic[_Order]):
    """Carries out the controller's latest order of one kind. An order that is replaced or withdrawn gets no answer."""

    def __init__(self, carry_out: Callable[[_Order], Awaitable[Message]], send: Callable[[Message], None]) -> None:
        self.order: _Order | None = None
        self._carry_out: Callable[[_Order], Awaitable[Message]] = carry_out
        self._send = send
        self._changes = Changes()

    def set_order(self, order: _Order | None) -> None:
        self.order = order
        self._changes.notify()

    async def run(self) -> None:
        while True:
            await self._changes.until(lambda: self.order)
            assert self.order
            await self._answer(self.order)

    async def _answer(self, order: _Order) -> None:
        answer = await first(self._carry_out(order), self._changes.until(lambda: self.order is not order))
        if self.order is order:
            self.order = None
            self._send(answer)


class NodeSaves:
    """Hears all that the ranks and the controller say about saves, and answers both.

    It outlasts rounds and controllers, as the node's copies do.
    """

    def __init__(self, node: str, copies: CopyKeeper | None, clock: Clock) -> None:
        """A pod that could not load the task has no copies, and gets no orders about any."""
        self._node = node
        self._optional_copies = copies
        self._clock = clock
        self._changes = Changes()
        self._file_lists: dict[str, FileList] = {}
        """This has the node's part of the list of each held checkpoint, by save."""
        self._settled = Settled(0, CatalogEntry())
        self._peers = Peers([])
        self._is_dismissed = False
        self._round_id = ""
        self._unsettled: int | None = None
        """This is the number of the save that has been announced as copied, until it is held or has failed."""
        self._refusal: NoMoreSaves | None = None
        self._forget_ranks()

    @property
    def _copies(self) -> CopyKeeper:
        assert self._optional_copies
        return self._optional_copies

    # The connection to the controller, and the rounds.

    def connect(self, connection: Connection, token: str) -> None:
        self._connection = connection
        self._token = token
        self._work: asyncio.Queue[Callable[[], Awaitable[None]]] = asyncio.Queue()
        """These are done in turn: first the report of what the node holds, and then the controller's orders."""
        self._uploading = _Transfer(self._upload, connection.send)
        self._fetching = _Transfer(self._fetch, connection.send)
        self._listing = asyncio.Lock()
        """A `Holding` must not follow a `Fetched` whose files it lacks, since it replaces all that was said before."""
        self._forget_ranks()
        if self._optional_copies:
            self._copies.admit(token)
            self._work.put_nowait(self._report_all_held)

    async def run(self) -> None:
        """Does the work of one connection, until it is cancelled."""
        await first(self._keep_announcing(), self._keep_working(), self._uploading.run(), self._fetching.run())

    def disconnect(self) -> None:
        """Notes the loss of the controller, with which a save that it has not listed is lost too."""
        self._unsettled = None

    def begin_round(self, round_id: str) -> None:
        self._round_id = round_id
        self._unsettled = None
        self._refusal = None

    async def end_round(self) -> None:
        """Announces the last of what the ranks have said, and the files that they have fetched or found damaged."""
        await self._changes.until(lambda: not self._ranks.has_news)
        self._forget_ranks()
        if self._file_lists:
            await self._report_held(list(self._file_lists))

    @property
    def holds_unstored(self) -> bool:
        return bool(self._file_lists)

    @property
    def has_duty(self) -> bool:
        """Whether the job may lose a checkpoint with this node."""
        is_saving = self._unsettled is not None and (self._refusal is None or self._unsettled <= self._refusal.count)
        return not self._is_dismissed and (is_saving or self.holds_unstored)

    async def relieved(self) -> None:
        """Returns once the job can lose no checkpoint with this node."""
        await self._changes.until(lambda: not self.has_duty)

    # From the ranks to the controller.

    def expect_ranks(self, ranks: Sequence[int], tell_workers: Callable[[Message], None]) -> None:
        """Begins to count the saves of these ranks, which are about to start."""
        self._ranks = RankSaves(ranks, self._clock)
        self._tell_workers = tell_workers

    def _forget_ranks(self) -> None:
        self.expect_ranks((), lambda _: None)

    @property
    def first_orders(self) -> list[Message]:
        """What a worker must be told as it starts. It gets all later news through `tell_workers`."""
        return [self._settled, self._peers, *filter(None, [self._refusal])]

    def hear_rank(self, rank: int, message: SaveBegun | SaveCopied) -> None:
        if isinstance(message, SaveCopied):
            self._ranks.note_copy(rank, message)
            self._changes.notify()
            return
        self._ranks.note_beginning(rank, message)
        if self._ranks.saves_folders:
            self._tell_workers(SavesBegun(dict(self._ranks.latest_begun)))

    def note_return(self, rank: int) -> None:
        self._ranks.returned.add(rank)
        self._changes.notify()

    def note_stop(self, rank: int) -> None:
        """Notes that a rank has exited in a stop, while others may wait for their save."""
        self._ranks.stopped.add(rank)
        self._changes.notify()

    async def _keep_announcing(self) -> None:
        while True:
            await self._changes.until(lambda: self._ranks.has_news)
            if self._ranks.is_copied:
                await self._announce_copy(self._ranks)
            if refusal := self._ranks.pop_refusal():
                self._connection.send(refusal)
            self._changes.notify()

    async def _announce_copy(self, ranks: RankSaves) -> None:
        number = ranks.next_number
        try:
            files, checksums, with_nan = await self._copies.finish(save_id(self._round_id, number), ranks.parameters)
        except OSError as error:
            failed = [replace(save, error=save.error or repr(error)) for save in ranks.pop_copied()]
            copied = Copied(number, failed, {}, {})
        else:
            seconds = self._clock.monotonic() - ranks.begun_at
            copied = Copied(number, ranks.pop_copied(), files, checksums, with_nan, seconds)
        self._unsettled = number
        self._connection.send(copied)

    # From the controller to the node's copies and the ranks.

    def hear_controller(self, message: Message) -> None:
        if isinstance(message, NoMoreSaves):
            self.refuse_saves(message)
        else:
            self._work.put_nowait(functools.partial(self._follow, message))

    def refuse_saves(self, refusal: NoMoreSaves) -> None:
        self._refusal = refusal
        self._tell_workers(refusal)
        self._changes.notify()

    async def caught_up(self) -> None:
        """Returns once the first report is sent and all orders so far are followed. A transfer may be under way."""
        await self._work.join()

    async def _keep_working(self) -> None:
        while True:
            work = await self._work.get()
            await work()
            self._work.task_done()
            self._changes.notify()

    async def _report_all_held(self) -> None:
        """Tells a controller that may be new which files the node holds, with their sizes and checksums."""
        holding = await self._holding(list(self._file_lists))
        parts = [self._file_lists[save].part(names) for save, names in holding.files.items()]
        self._connection.send(replace(holding, parts=parts))

    async def _follow(self, order: Message) -> None:
        match order:
            case Listed(part, differing):
                save = part.checkpoint.id
                self._file_lists.setdefault(save, part.part(()))
                await self._add_to_list(part, differing)
                await self._report_held([save])
            case Settled():
                await self._settle(order)
            case Peers(nodes):
                others = [peer for peer in self._with_hosts(nodes) if peer.node != self._node]
                self._peers = Peers(others, self._token)
            case Upload():
                self._uploading.set_order(order)
            case Fetch():
                self._fetching.set_order(order)
            case Dismissed():
                self._is_dismissed = True

    async def _add_to_list(self, part: FileList, differing: list[str]) -> None:
        if known := self._file_lists.get(part.checkpoint.id):
            # The list is copied, since a thread may still be writing the old one.
            joined = self._file_lists[part.checkpoint.id] = known.part(known.files)
            joined.add(part)
            await self._copies.keep_list(joined, differing)

    async def _report_held(self, saves: list[str]) -> None:
        async with self._listing:
            self._connection.send(await self._holding(saves))

    async def _holding(self, saves: list[str]) -> Holding:
        """Returns which files the node has of these saves. Those that its ranks have fetched join its lists."""
        files = {save: await self._copies.files(save) for save in saves}
        for save, names in files.items():
            known = self._file_lists.get(save)
            has_fetched = known is not None and not known.files.keys() >= set(names)
            if has_fetched and (whole := await self._copies.gathered_list(save)):
                await self._add_to_list(whole.part(names), [])
        return Holding(files, self._copies.port, room=await self._copies.room())

    async def _settle(self, settled: Settled) -> None:
        if settled.round_id == self._round_id and settled.number >= (self._unsettled or 0):
            self._unsettled = None
        self._file_lists = {
            save: part
            for save, part in self._file_lists.items()
            if settled.holds(save) or number_in_round(save, settled.round_id) > settled.number
        }
        if (upload := self._uploading.order) and all(held.address != upload.uri for held in settled.held):
            self._uploading.set_order(None)
        if (fetch := self._fetching.order) and not settled.holds(fetch.save):
            self._fetching.set_order(None)
        await self._copies.retire(settled)
        # The ranks hear of it only now, since their next save takes the retired copy's memory.
        self._settled = settled
        self._tell_workers(settled)

    async def _upload(self, order: Upload) -> Uploaded:
        try:
            return Uploaded(order.uri, lacking=await self._copies.upload(order))
        except Exception as error:
            problem = f"{self._node} could not upload its part: {type(error).__name__}: {error}"
            return Uploaded(order.uri, redact(problem))

    async def _fetch(self, order: Fetch) -> Fetched:
        answer = await self._copies.fetch(order, Peers(self._with_hosts(order.peers), self._token))
        async with self._listing:
            return answer

    def _with_hosts(self, peers: list[Peer]) -> list[Peer]:
        return [peer.at(self._connection.peer) for peer in peers]
