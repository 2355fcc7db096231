"""The controller's side of checkpoints: it joins the parts of this package, and tells the agents."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable

from ...checkpoint.catalog.catalog import Catalog
from ...core import text
from ...core.concurrency import Clock, first
from ...core.log import log
from ...protocol.messages import (
    Awaited,
    Copied,
    Damaged,
    Dismissed,
    Fetched,
    Holding,
    InUse,
    Listed,
    Message,
    NoMoreSaves,
    Peers,
    RoundEnded,
    SaveOutcome,
    Settled,
    Started,
    Status,
    TookFallback,
    Uploaded,
)
from ...protocol.records.checkpoints import (
    MOST_HELD,
    CheckpointRecord,
    Fallback,
    HeldCheckpoint,
    Lineage,
    newest_of_each_series,
)
from ...protocol.records.nodes import NodeInfo, Peer
from ...protocol.settings import Settings
from ..job_state import Owner
from . import grace
from .assembly import SaveAssembler
from .fetches import Fetches
from .handover import Handover
from .holdings import HeldSave, Holder, Holdings
from .neighbours import NeighbourCopier
from .uploads import UploadScheduler


class CheckpointCoordinator:
    """Passes the agents' messages about saves to the part that they concern, and tells all agents what has changed.

    It also decides when a leaving node may go, and which held checkpoints a round begins with.
    """

    def __init__(
        self,
        catalog: Catalog,
        lineage: Lineage,
        owner: Owner,
        settings: Settings,
        claim: Callable[[], Awaitable],
        send: Callable[[int, Message], None],
        announce: Callable[[], None],
        warn: Callable[[str, str], None],
        clock: Clock,
    ) -> None:
        """`claim` makes this the catalog's writer before its first round. `announce` is told of each change."""
        self._catalog = catalog
        self._node = owner.node
        self._settings = settings
        self._send = send
        self._announce = announce
        self._warn = warn
        interval = settings.upload_interval
        self._holdings = Holdings(lineage, stores_every_save=interval is None)
        self._changes = self._holdings.changes
        self._assembler = SaveAssembler(self._holdings, self._predecessors, send, self._hold_or_fail, clock)
        self._uploads = UploadScheduler(
            holdings=self._holdings,
            catalog=catalog,
            writer=owner.id,
            interval=interval or 0,
            claim=claim,
            send=send,
            publish=self._publish,
            note_upload=self._check_grace,
            is_round_over=self._is_round_over,
            clock=clock,
        )
        self._fetches = Fetches(self._holdings, send)
        self._handover = Handover(self._holdings, self._fetches, settings.replaces_pods)
        self._copier = NeighbourCopier(
            self._holdings, self._fetches, self._is_round_over, lambda: self._publish(None), warn, clock
        )
        self._has_waited = False
        """Whether the last controller's nodes have had their time to come."""
        self._dismissed: set[int] = set()
        self._unheard: set[int] = set()
        """These agents have been silent since a node last began to leave. Their machines may be gone too."""

    @property
    def held(self) -> list[HeldCheckpoint]:
        """All held checkpoints, backups included. The newest is last."""
        return self._holdings.records(self._holdings.all_saves)

    def _is_round_over(self) -> bool:
        return not self._assembler.saving

    async def run(self) -> None:
        saving = self._assembler.run(), self._uploads.run(), self._copier.run()
        await first(*saving, self._see_leavers_off(), self._wait_for_nodes(), self._record_fallbacks())

    async def _record_fallbacks(self) -> None:
        """Puts each fallback in the catalog at once, since the job may time out before its first commit."""
        recorded: list[Fallback] = []
        while True:
            await self._changes.until(lambda: self._catalog.fallbacks != recorded)  # noqa: B023
            recorded = self._catalog.fallbacks
            self._announce()
            try:
                await self._catalog.record_notes()
            except Exception as error:
                log.warning("The fallback is not in the catalog until the next commit: %s", error)

    def admit(self, agent: int, node: NodeInfo, host: str) -> None:
        host = "" if node.name == self._node else host.removeprefix("::ffff:")
        self._holdings.holders[agent] = Holder(node.name, host, node.machine)

    def peer_of(self, agent: int) -> Peer | None:
        """Returns where the agent serves its files, if it does."""
        holder = self._holdings.holders.get(agent)
        return holder.peer if holder and holder.port else None

    def take(self, agent: int, message: Message | None) -> None:
        """Takes an agent's message in. None says that the agent is gone."""
        holdings = self._holdings
        if (holder := holdings.holders.get(agent)) is None:
            return
        self._assembler.take(agent, message)
        if agent in self._unheard:
            self._unheard.remove(agent)
            self._changes.notify()
        match message:
            case Status(leaving=True) if not holder.is_leaving:
                holder.is_leaving = True
                self._unheard = set(holdings.staying())
            case Holding():
                is_new = holder.port is None
                holdings.note(agent, message)
                if is_new and self._assembler.round_id and message.parts:
                    self._send(agent, self._make_settled_message(None))
            case Awaited(number, series):
                self._uploads.note_wait(series, number)
            case InUse(name) if (save := holdings.find(name)) and not save.is_in_use:
                save.is_in_use = True
                self._publish(None)
            case Uploaded():
                self._uploads.note_answer(agent, message)
            case Fetched():
                if order := self._fetches.note_answer(agent, message):
                    (self._copier if order.is_copy else self._handover).note_answer(agent, order, message)
            case Damaged(uri, problem):
                self._catalog.note_damage(uri, problem)
            case TookFallback(fallback):
                self._catalog.note_fallback(fallback)
            case Started() | Copied():
                self._copier.has_made_step = True
            case NoMoreSaves() | RoundEnded():
                pass
            case None:
                holdings.remove_holder(agent)
            case _:
                return
        self._changes.notify()

    def _predecessors(self, series: str | None) -> list[str]:
        """Returns the saves that a new one follows: its series' newest stored one, and all that may yet be stored."""
        unstored = [*self._holdings.all_saves, *filter(None, [self._uploads.current])]
        return [self._catalog.newest_save(series), *(save.id for save in unstored if save.series == series)]

    def _hold_or_fail(self, result: HeldSave | SaveOutcome) -> None:
        """Takes the assembler's result, which is a held save or the reason why there is none, and tells all agents."""
        if isinstance(result, SaveOutcome):
            self._publish(result)
            return
        self._holdings.saves.append(result)
        self._holdings.drop_superseded()
        if not self._holdings.stores_every_save:
            log.info("Holding the checkpoint of %s (%s).", result.checkpoint.label, text.size(result.checkpoint.size))
        self._publish(None)

    def _check_grace(self, save: HeldSave, upload_seconds: float) -> None:
        if warning := grace.shortfall(save, upload_seconds, self._settings):
            self._warn("grace period", warning)

    def _make_settled_message(self, outcome: SaveOutcome | None) -> Settled:
        holdings = self._holdings
        stored = list(self._catalog.newest_by_series.values())
        likely = [*stored[-1:], *(checkpoint for checkpoint in stored if checkpoint.series is None)]
        copies = [checkpoint.save for checkpoint in likely if self._is_worth_memory(checkpoint)]
        held = holdings.records(holdings.saves)
        backups = holdings.records(holdings.backups)
        assembler = self._assembler
        return Settled(assembler.number, self._catalog.entry, assembler.round_id, held, copies, outcome, backups)

    def _is_worth_memory(self, stored: CheckpointRecord) -> bool:
        """Whether the nodes keep their copies of a series' newest stored checkpoint, to which a kill may lead back."""
        holdings = self._holdings
        if holdings.stores_every_save or holdings.stored_and_copied.get(stored.series) == stored.save:
            return True
        held = [save for save in holdings.all_saves if save.series == stored.series]
        return len(held) < MOST_HELD and not any(save.was_copied for save in held)

    def _publish(self, outcome: SaveOutcome | None) -> None:
        message = self._make_settled_message(outcome)
        for agent in self._holdings.reporting():
            self._send(agent, message)
        self._announce()
        self._changes.notify()

    async def _wait_for_nodes(self) -> None:
        if self._holdings.is_inheriting:
            await asyncio.sleep(self._settings.lease / 3)
        self._has_waited = True
        self._changes.notify()
        await asyncio.Future()

    def _knows_all(self) -> bool:
        """Whether no more news of held saves is to be expected. After a takeover, their nodes may not have come yet."""
        holdings = self._holdings
        if self._has_waited or not holdings.is_inheriting:
            return True
        has_own = any(holdings.holders[agent].name == self._node for agent in holdings.reporting())
        return has_own and all(save.is_whole for save in holdings.saves)

    async def _see_leavers_off(self) -> None:
        """Has the files of leaving nodes handed over, and dismisses each such node once nothing needs it."""
        holdings = self._holdings
        while True:
            await self._changes.wait()
            if not (leavers := holdings.leaving()):
                continue
            self._handover.advance()
            at_risk = self._handover.at_risk()
            self._make_way_for(at_risk)
            if self._unheard or not (self._knows_all() and self._assembler.is_idle):
                continue
            for agent in leavers:
                is_needed = any(not names.isdisjoint(save.files.get(agent, ())) for save, names in at_risk.items())
                if not (is_needed or agent in self._assembler.saving or agent in self._dismissed):
                    self._dismissed.add(agent)
                    self._send(agent, Dismissed())

    def _make_way_for(self, saves: Iterable[HeldSave]) -> None:
        """Gives up an upload that one of these saves replaces, since the grace period may be too short for both."""
        current = self._uploads.current
        if current is None or current not in self._holdings.saves or self._holdings.must_be_stored(current):
            return
        if any(save.series == current.series for save in saves) and current not in saves:
            self._holdings.drop([current])
            self._publish(None)

    async def await_handover(self) -> None:
        """Returns once the last round's saves are held, and none would be lost with the nodes that are leaving."""
        await self._changes.until(lambda: self._assembler.is_idle and not self._handover.at_risk())

    async def await_stored(self) -> None:
        """Returns once each series' newest checkpoint is stored or has failed."""
        await self._changes.until(lambda: self._assembler.is_idle and self._knows_all() and self._uploads.is_done)

    def choose_bases(self, round_id: str) -> Lineage:
        """Fixes the held checkpoints that the round begins with.

        The catalog must have been read, and the result must be in the job state before the round starts.
        """
        holdings = self._holdings
        holdings.drop_outdated(self._catalog.newest_save)
        for save in holdings.begin_round(round_id):
            log.warning("The held checkpoint of %s is lost, as no node has all of it.", save.checkpoint.label)
        holdings.drop_superseded()
        self._changes.notify()
        return holdings.lineage

    def begin_round(self, round_id: str, agents: Collection[int]) -> None:
        holdings = self._holdings
        holdings.is_inheriting = False
        self._assembler.begin_round(round_id, agents)
        self._copier.begin_round(list(agents))
        self._uploads.begin_round()
        bases = newest_of_each_series(holdings.saves).values()
        self._catalog.note_bases([base.checkpoint for base in bases])
        for save in bases:
            log.info("The round starts from the held checkpoint of %s.", save.checkpoint.label)
        peers = Peers([holdings.holders[agent].peer for agent in holdings.staying()])
        agents = sorted(self._assembler.saving & holdings.holders.keys())
        for agent in agents:
            self._send(agent, peers)
        for save in holdings.saves:
            self._complete_lists(save, agents)
        self._publish(None)

    def _complete_lists(self, save: HeldSave, agents: list[int]) -> None:
        """Tells newcomers of the save, and has the first agent list the files that only the store can give."""
        orphans = sorted(save.missing | save.only_on(self._holdings.leaving()))
        for agent in agents:
            names = orphans if agent == agents[0] else []
            if names or agent not in save.files:
                self._send(agent, Listed(save.file_list.part(names)))
