"""One node's side of the protocol: it runs the rounds that the controller starts, and reports how they ended."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Sequence
from typing import Protocol, cast

from ..core.concurrency import Changes, Clock, Shutdown, first
from ..core.log import log
from ..core.network import Connection
from ..core.progress import Progress
from ..core.protocol import (
    Copied,
    Counted,
    DumpStacks,
    Ending,
    Heartbeat,
    Hello,
    Message,
    NoMoreSaves,
    Reported,
    RoundEnded,
    Settled,
    Stacks,
    StartRound,
    Status,
    StopAt,
    StopReason,
    StopRound,
    Upload,
    Uploaded,
)
from ..core.records import Activity, Failure, Kind, Loss, NodeInfo, Report, StackDump
from ..core.settings import REMINDER_INTERVAL, Settings
from ..core.text import redact

_FIRST_REMINDER = 10.0
# How long the ranks get to fail on their own, so that the cause is not mistaken for a rank that we stopped.
_SETTLE = {StopReason.PEER: 5.0, StopReason.TIMEOUT: 1.0}
_REASONS = {Kind.STOPPED: StopReason.STOPPED, Kind.TIMEOUT: StopReason.TIMEOUT, Kind.PEER: StopReason.PEER}
_MAY_SAVE = {StopReason.STOPPED, StopReason.RESIZE}
_FAULT_GRACE = 2.0
_PROGRESS_INTERVAL = 2.0
# Breaking a start off costs the fork server, and a healthy start is over sooner.
_ABANDON_START_AFTER = 10.0


class WorkerGroup(Protocol):
    """A node's workers in one round."""

    @property
    def failures(self) -> list[Failure]: ...
    @property
    def returned(self) -> list[int]: ...
    @property
    def running(self) -> bool: ...
    @property
    def alive(self) -> bool: ...
    def activity(self) -> Activity: ...
    def progress(self) -> Progress | None:
        """That of the lowest rank that reports, if it has changed."""

    def terminate(self, may_save: bool) -> bool:
        """Signals the ranks, less those that may save and call `should_stop`. Returns whether none was signalled."""

    async def count_calls(self) -> Counted: ...
    def stop_at(self, call: int) -> None: ...
    async def changed(self) -> None: ...
    async def stack_dumps(self) -> list[StackDump]: ...
    async def kill(self) -> None: ...


class Uploads(Protocol):
    """The node's copies of the latest round's checkpoints."""

    def news(self, returned: Sequence[int]) -> list[Message]: ...
    def settle(self, message: Settled | NoMoreSaves) -> None: ...
    async def changed(self) -> None: ...
    async def upload(self, order: Upload) -> None: ...


class Launcher(Protocol):
    @property
    def uploads(self) -> Uploads: ...
    async def prepare(self) -> Failure | None:
        """Returns when workers could start at once, or with the reason why they never will."""

    async def start(self, round_: StartRound, store_host: str) -> WorkerGroup: ...


class Agent:
    def __init__(
        self,
        agent_id: str,
        node: NodeInfo,
        launcher: Launcher | Failure,
        settings: Settings,
        clock: Clock,
        shutdown: Shutdown,
    ) -> None:
        """A pod that could not load the task has that failure in place of a launcher."""
        self.id, self.node = agent_id, node
        self._launcher, self._settings, self._clock, self._shutdown = (
            cast(Launcher, launcher),
            settings,
            clock,
            shutdown,
        )
        self._changes = Changes()
        self._group: WorkerGroup | None = None
        self.failure = launcher if isinstance(launcher, Failure) else None
        self.has_run, self._unanswered = False, 0

    @property
    def silent_for(self) -> float:
        """How long the controller has not answered."""
        return self._unanswered * self._settings.heartbeat_interval

    async def serve(self, connection: Connection, controller: str) -> Ending:
        """When it returns, the workers are gone."""
        self._connection, self._ready, self._unanswered, self._wants_stacks = connection, False, 0, False
        self._round: StartRound | None = None
        self._reasons: list[StopReason] = []
        self._waiting_for, self._unsettled = "", 0
        self._last_save: float = math.inf
        self._order: Upload | None = None
        connection.send(Hello(controller, self.id, self.node, self.has_run, self.failure))
        try:
            talking = self._listen(), self._beat(), self._announce_shutdown(), self._dump()
            return await first(*talking, self._upload(), self._work())
        finally:
            if self._group:
                # A lost controller is no reason to cut this pod's own save short. Otherwise the workers must be gone
                # before the others go on without them.
                await (self._stop(self._group, is_alone=True) if self._shutdown.is_requested else self._group.kill())
                self._group = None
            connection.close()

    def _send_status(self) -> None:
        group, leaving = self._group, self._shutdown.is_requested
        activity = group.activity() if group else Activity()
        self._connection.send(Status(self._ready, self.failure, leaving, group is not None, activity))

    async def _listen(self) -> Ending:
        ending = Ending.REFUSED
        while message := await self._connection.receive():
            self._unanswered, ending = 0, Ending.CLOSED
            match message:
                case Heartbeat(waiting_for):
                    self._waiting_for = waiting_for
                    continue
                case StartRound():
                    self._round, self._reasons, self._ready, self.has_run = message, [], False, True
                    self._unsettled, self._last_save = 0, math.inf
                case Upload():
                    self._order = message
                case Settled():
                    self._unsettled, self._order = 0, None
                    self._launcher.uploads.settle(message)
                case NoMoreSaves(count):
                    self._last_save = count
                    self._launcher.uploads.settle(message)
                case StopRound(reason):
                    self._reasons.append(reason)
                case StopAt(call) if self._group:
                    self._group.stop_at(call)
                case DumpStacks():
                    self._wants_stacks = True
            self._changes.notify()
        return ending

    async def _beat(self) -> Ending:
        # Heartbeats are counted, not timed, so that this process's own pause is not held against the controller.
        interval = self._settings.heartbeat_interval
        while self._unanswered <= self._settings.lease / interval:
            self._unanswered += 1
            self._send_status()
            await asyncio.sleep(interval)
        return Ending.SILENT

    async def _announce_shutdown(self) -> None:
        await self._shutdown.requested()
        self._send_status()
        self._changes.notify()
        await asyncio.Future()

    async def _dump(self) -> None:
        while True:
            await self._changes.until(lambda: self._wants_stacks)
            self._wants_stacks = False
            self._connection.send(Stacks(await self._group.stack_dumps() if self._group else []))

    async def _upload(self) -> None:
        while True:
            await self._changes.until(lambda: self._order)
            assert self._order
            await self._carry_out(self._order)

    async def _carry_out(self, order: Upload) -> None:
        problem = ""
        try:
            await first(self._launcher.uploads.upload(order), self._changes.until(lambda: self._order is not order))
        except Exception as error:
            problem = redact(f"{self.node.name} could not upload its part: {type(error).__name__}: {error}")
        if self._order is order:
            self._order = None
            self._connection.send(Uploaded(order.number, problem))

    def _announce_saves(self, group: WorkerGroup) -> None:
        for message in self._launcher.uploads.news(group.returned):
            self._unsettled = message.number if isinstance(message, Copied) else self._unsettled
            self._connection.send(message)

    async def _watch_saves(self, group: WorkerGroup) -> None:
        while True:
            self._announce_saves(group)
            await self._launcher.uploads.changed()

    def _announce_progress(self, group: WorkerGroup) -> None:
        if progress := group.progress():
            self._connection.send(Reported(progress))

    async def _watch_progress(self, group: WorkerGroup, round_: StartRound) -> None:
        while True:
            # Another node's counts only if rank 0's reports nothing, and a job may have hundreds.
            await asyncio.sleep(REMINDER_INTERVAL if round_.node_rank else _PROGRESS_INTERVAL)
            self._announce_progress(group)

    async def _work(self) -> Ending:
        while not self._shutdown.is_requested:
            await first(self._await_round(), self._shutdown.requested())
            if self._round and not self._shutdown.is_requested:
                report = await self._run(self._round)
                self._round = self._group = None
                self._connection.send(RoundEnded(report))
        self._send_status()
        # The node's copy is lost with the pod.
        settled = self._changes.until(lambda: not 0 < self._unsettled <= self._last_save)
        await first(settled, self._shutdown.until(lambda: self._shutdown.is_urgent))
        return Ending.LEFT

    async def _await_round(self) -> None:
        # A node is not ready before its libraries are imported, or a running job would stop to wait for that.
        self.failure = self.failure or await self._launcher.prepare()
        self._ready = self.failure is None
        self._send_status()
        await self._changes.until(lambda: self._round, _FIRST_REMINDER)
        while not self._round:
            if self._waiting_for:
                log.info("%s", self._waiting_for)
            await self._changes.until(lambda: self._round, REMINDER_INTERVAL)

    def _must_stop(self) -> bool:
        return bool(self._reasons) or self._shutdown.is_requested

    async def _run(self, round_: StartRound) -> Report:
        async def abandon() -> None:
            await self._changes.until(self._must_stop)
            await asyncio.sleep(_ABANDON_START_AFTER)

        group = self._group = await first(self._launcher.start(round_, self._connection.peer), abandon())
        if group is None:
            return Report(Loss.PREEMPTED if self._shutdown.is_requested else None)
        self._send_status()
        report = await first(self._attend(group), self._watch_saves(group), self._watch_progress(group, round_))
        self._announce_saves(group)
        self._announce_progress(group)
        return report

    async def _attend(self, group: WorkerGroup) -> Report:
        told: set[StopReason] = set()
        returned: list[int] = []
        while not self._must_stop():
            returned = group.returned
            if not group.alive and not group.failures:
                await group.kill()
                return Report(returned=returned, activity=group.activity())
            await self._supervise(group, told, None)
        dumps = await self._settle(group, told)
        # A machine that shuts down signals the workers too, so one that returned with the signal has not finished.
        loss, returned = (Loss.PREEMPTED, returned) if self._shutdown.is_requested else (None, group.returned)
        failures = group.failures
        # Ranks that nothing has told to stop yet may still come to their end.
        may_have_finished = await self._stop(group)
        return Report(loss, group.returned if may_have_finished else returned, failures, dumps)

    async def _supervise(self, group: WorkerGroup, told: set[StopReason], timeout: float | None) -> None:
        """Tells the controller of any new kind of failure, and waits for the next change."""
        if kinds := {failure.kind for failure in group.failures}:
            reason = (
                StopReason.FAULT
                if kinds - _REASONS.keys()
                else next(_REASONS[each] for each in _REASONS if each in kinds)
            )
            if reason not in told:
                told.add(reason)
                self._connection.send(StopRound(reason))
        await self._next_change(group, timeout)

    async def _next_change(self, group: WorkerGroup, timeout: float | None) -> None:
        seen = (len(self._reasons), self._shutdown.is_requested, self._shutdown.is_urgent)

        def has_news() -> bool:
            return seen != (len(self._reasons), self._shutdown.is_requested, self._shutdown.is_urgent)

        await first(group.changed(), self._changes.until(has_news, timeout), self._shutdown.until(has_news))

    async def _settle(self, group: WorkerGroup, told: set[StopReason]) -> list[StackDump]:
        """Waits for the cause of the round's end to show itself. If it does not, looks where the ranks are."""
        since = self._clock.monotonic()
        while group.running and not self._shutdown.is_requested:
            left = since + min(_SETTLE.get(reason, 0) for reason in self._reasons) - self._clock.monotonic()
            if left <= 1e-3:
                break
            await self._supervise(group, told, left)
        explained = self._shutdown.is_requested or {StopReason.FAULT, *_MAY_SAVE} & {*self._reasons}
        return await group.stack_dumps() if group.running and not explained else []

    async def _stop(self, group: WorkerGroup, is_alone: bool = False) -> bool:
        async def agree() -> None:
            if self._may_save():
                counted = await group.count_calls()
                group.stop_at(counted.calls + 1) if is_alone else self._connection.send(counted)
            await asyncio.Future()

        is_unsignalled = group.terminate(self._may_save())
        await first(self._await_exit(group), agree())
        await group.kill()
        return is_unsignalled

    def _may_save(self) -> bool:
        return self._shutdown.is_requested or bool(_MAY_SAVE & {*self._reasons[:1]})

    async def _await_exit(self, group: WorkerGroup) -> None:
        since = self._clock.monotonic()
        while group.alive and (left := since + self._grace() - self._clock.monotonic()) > 1e-3:
            await self._next_change(group, None if math.isinf(left) else left)
        if group.alive and self._grace() not in (0, _FAULT_GRACE):
            log.warning("The grace period of %g s has run out, so the workers are killed.", self._grace())

    def _grace(self) -> float:
        if self._shutdown.is_urgent:
            return 0
        if self._shutdown.is_requested and self._settings.in_pod:
            # Only the kubelet knows the pod's real grace period, and it will enforce it.
            return math.inf
        return self._settings.grace if self._may_save() else _FAULT_GRACE
