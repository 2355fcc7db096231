"""Has the nodes upload the held checkpoints, one at a time and the oldest first, and commits them to the catalog."""

from __future__ import annotations

import itertools
import math
from collections.abc import Awaitable, Callable
from dataclasses import replace

from ...checkpoint.catalog.catalog import Catalog
from ...checkpoint.format.contents import Contents
from ...core import text
from ...core.concurrency import Clock, first, in_turns
from ...core.log import log
from ...protocol.messages import Message, SaveOutcome, Upload, Uploaded
from ...protocol.records.checkpoints import CheckpointRecord, checkpoint_label, newest_of_each_series, number_in_round
from ...storage import checksums
from ..job_state import Superseded
from . import shares
from .holdings import HeldSave, Holdings

# After a takeover, the next round's requests would otherwise queue behind an upload that has just begun.
_HEAD_START = 2.0


class UploadScheduler:
    """Decides when each held checkpoint is due, shares its files out among the nodes, and commits it.

    It also deletes the stored checkpoints that have made way.
    """

    def __init__(
        self,
        *,
        holdings: Holdings,
        catalog: Catalog,
        writer: str,
        interval: float,
        claim: Callable[[], Awaitable],
        send: Callable[[int, Message], None],
        publish: Callable[[SaveOutcome | None], None],
        note_upload: Callable[[HeldSave, float], None],
        is_round_over: Callable[[], bool],
        clock: Clock,
    ) -> None:
        """Makes the scheduler of one controller.

        Args:
            writer: The controller's id, from which the names of repeated uploads are made.
            interval: The least time between two uploads of a series, unless something makes one urgent.
            claim: Makes this controller the catalog's writer, or raises if it is the controller no more.
            send: Sends a message to the agent of that number.
            publish: Tells all agents which checkpoints are held and stored, and a save's outcome if there is one.
            note_upload: Is told of each save that has been stored, and how many seconds that took.
            is_round_over: Returns whether all workers have ended, which makes every held save due.
        """
        self._holdings = holdings
        self._changes = holdings.changes
        self._catalog = catalog
        self._interval = interval
        self._claim = claim
        self._send = send
        self._publish = publish
        self._note_upload = note_upload
        self._is_round_over = is_round_over
        self._clock = clock
        self._created_at = clock.monotonic()
        # The writer's own name is a secret.
        self._suffixes = (checksums.digest(f"{writer} {number}")[:6] for number in itertools.count())
        self._timer_starts: dict[str | None, float] = {}
        self._first_round_at: float | None = None
        self._awaited: set[tuple[str | None, int]] = set()
        self._latest_begun: dict[str | None, int] = {}
        """This has, by series, the number of the round's last save whose upload has begun."""
        self._answers: dict[int, Uploaded] = {}
        self._outdated: list[str] = []
        """These addresses are being deleted."""
        self.current: HeldSave | None = None

    def begin_round(self) -> None:
        self._awaited = set()
        self._latest_begun = {}
        if self._first_round_at is None:
            self._first_round_at = self._clock.monotonic()

    def note_wait(self, series: str | None, number: int) -> None:
        if number > self._latest_begun.get(series, 0):
            self._awaited.add((series, number))

    def note_answer(self, agent: int, answer: Uploaded) -> None:
        if self.current and self.current.address == answer.uri:
            self._answers[agent] = answer

    @property
    def is_done(self) -> bool:
        return self.current is None and not self._outdated and not self._candidates()

    def _number(self, save: HeldSave) -> int:
        return number_in_round(save.id, self._holdings.lineage.round_id)

    def _candidates(self) -> list[HeldSave]:
        holdings = self._holdings
        # After a takeover, the nodes that have the rest of one may yet come.
        possible = (save for save in holdings.saves if not save.error and (not holdings.is_inheriting or save.is_whole))
        return holdings.worth_keeping(possible)

    def _time_left(self, save: HeldSave) -> float:
        """Returns the seconds until the save is due for its upload."""
        holdings = self._holdings
        is_awaited = any(series == save.series and number <= self._number(save) for series, number in self._awaited)
        is_leaving = any(holdings.holders[agent].is_leaving for agent in save.files)
        if holdings.is_inheriting and not is_leaving:
            return self._created_at + _HEAD_START - self._clock.monotonic()
        is_at_risk = self._is_round_over() or is_leaving
        is_wanted = holdings.must_be_stored(save) or is_awaited or holdings.is_crowded_out(save.series)
        if is_wanted or is_at_risk or self._first_round_at is None:
            return 0
        return self._timer_starts.get(save.series, self._first_round_at) + self._interval - self._clock.monotonic()

    async def _next_due(self) -> HeldSave:
        while True:
            times = {save: self._time_left(save) for save in self._candidates()}
            if due := [save for save, seconds in times.items() if seconds <= 1e-3]:
                return due[0]
            pause = min(times.values(), default=math.inf)
            await (self._changes.wait() if math.isinf(pause) else self._changes.wait_at_most(pause))

    async def run(self) -> None:
        await first(self._keep_storing(), self._keep_deleting())

    async def _keep_deleting(self) -> None:
        """Deletes the checkpoints that have made way, while the next upload runs.

        That upload must not wait for this. The later it ends, the more steps are lost if a node is killed meanwhile.
        """
        while True:
            await self._changes.until(lambda: self._outdated)
            await self._catalog.remove(self._outdated)
            self._outdated = []
            self._changes.notify()

    async def _keep_storing(self) -> None:
        while True:
            save = self.current = await self._next_due()
            number = self._latest_begun[save.series] = self._number(save)
            self._awaited = {
                (series, awaited) for series, awaited in self._awaited if series != save.series or awaited > number
            }
            self._timer_starts[save.series] = self._clock.monotonic()
            outdated = await self._store(save)
            await self._changes.until(lambda: not self._outdated)
            self._outdated = outdated
            self.current = None
            self._changes.notify()

    async def _store(self, save: HeldSave) -> list[str]:
        """Uploads and commits the save, or gives it up. Returns the addresses to delete."""
        since = self._clock.monotonic()
        unfinished = []
        try:
            if self._holdings.is_inheriting:
                await self._claim()
                self._holdings.drop_outdated(self._catalog.newest_save)
            if save not in self._holdings.saves:
                self._publish(None)
                return []
            stored = self._give_address(save)
            unfinished = [stored.uri]
            await first(self._upload(save), self._changes.until(lambda: save not in self._holdings.saves))
            if save.file_list.files.keys() - save.uploaded:
                log.info("The upload of %s is given up.", stored.label)
                self._forget_upload(save)
                return unfinished
            # A commit that fails may have arrived all the same, so from here on the files stay until a later one.
            unfinished = []
            stored = replace(stored, time=self._clock.time())
            outdated = await self._catalog.commit(Contents.of(stored, save.file_list))
        except Superseded:
            raise
        except Exception as error:
            self._fail(save, text.redact(str(error)).rstrip("."))
            return unfinished
        label = checkpoint_label(stored.step, None, stored.series)
        seconds = self._clock.monotonic() - since
        log.info("Stored the checkpoint of %s (%s) in %.1f s: %s", label, text.size(stored.size), seconds, stored.uri)
        self._note_upload(save, seconds)
        self._holdings.note_stored(save)
        self._holdings.drop_outdated(self._catalog.newest_save)
        self._publish(SaveOutcome(save.id, save.series, stored))
        return outdated

    def _give_address(self, save: HeldSave) -> CheckpointRecord:
        """Returns the checkpoint as it is to be stored. No two uploads share a folder, as a failed one is deleted."""
        name = f"{save.id}.{next(self._suffixes)}" if save.needs_new_id else save.id
        save.needs_new_id = True
        save.address = self._catalog.address(save.checkpoint.step, name)
        self._publish(None)
        return replace(save.checkpoint, id=name, uri=save.address)

    def _forget_upload(self, save: HeldSave) -> None:
        self._catalog.note_failure()
        save.address = ""
        save.uploaded = set()

    def _fail(self, save: HeldSave, problem: str) -> None:
        self._forget_upload(save)
        save.error = problem
        holdings = self._holdings
        # Ranks may have seen the newest, and all must go on seeing the same.
        may_be_seen = save.is_in_use or not holdings.stores_every_save
        if may_be_seen and newest_of_each_series(holdings.saves).get(save.series) is save:
            log.error("The checkpoint of %s was not stored: %s.", save.checkpoint.label, problem)
        else:
            log.error("Step %d has no checkpoint: %s.", save.checkpoint.step, problem)
            holdings.drop([save])
        self._publish(SaveOutcome(save.id, save.series, error=problem))

    async def _upload(self, save: HeldSave) -> None:
        """Has each file uploaded by one node. A lost node's files go to any other that holds them too."""
        listed = save.file_list
        while left := {name: size for name, size in listed.files.items() if name not in save.uploaded}:
            orders = await shares.among_holders(left, save.files, set(self._holdings.staying()))
            self._answers = {}
            async for agent, names in in_turns(orders.items()):
                self._send(agent, Upload(save.id, save.address, {name: listed.checksums[name] for name in names}))
            while orders:
                await self._changes.until(lambda: any(map(self._has_ended, orders)))  # noqa: B023
                agent = next(filter(self._has_ended, orders))
                self._end_share(save, agent, orders.pop(agent))

    def _has_ended(self, agent: int) -> bool:
        return agent in self._answers or agent not in self._holdings.holders

    def _end_share(self, save: HeldSave, agent: int, names: list[str]) -> None:
        answer = self._answers.get(agent)
        if answer is None:
            if not save.missing.isdisjoint(names):
                raise ConnectionError(shares.LOST_NODE)
            return
        if answer.error:
            raise OSError(answer.error)
        save.uploaded |= set(names).difference(answer.lacking)
        if answer.lacking and agent in save.files:
            save.note(agent, save.files[agent].difference(answer.lacking))
        if answer.lacking and (lost := save.missing.intersection(answer.lacking)):
            raise FileNotFoundError(f"the only copy of {min(lost)} is gone or has changed")
