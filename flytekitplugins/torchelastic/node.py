"""One process of a job: it finds the controller or becomes it, until the job has its result."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from .agent.agent import REMINDER_INTERVAL, Agent, Ending
from .checkpoint import attempts
from .checkpoint.catalog import Catalog
from .controller import failure_policy
from .controller.job_log import JobLog, Owner, Superseded
from .controller.server import RoundServices, Server
from .controller.state import State
from .core.blobs import AsyncBlobs
from .core.concurrency import Clock, Shutdown, first
from .core.log import log
from .core.network import Connection, Network
from .core.protocol import Welcome
from .core.records import Loss
from .core.retry import retrying
from .core.settings import Settings

_T = TypeVar("_T")
_SLOWEST_POLL = 2.0
# The other pods exit when the controller's does, which first uploads the deck.
_DECK_PATIENCE = 15.0
_EXIT_PATIENCE = 15.0


class Leaving(Exception):
    """This process must end with no result, and so with a code other than 0."""


@dataclass
class Node:
    settings: Settings
    agents: Sequence[Agent]
    """One in a pod. In a local run, one for each node."""
    hosts: list[str]
    """How others reach this process: its address, and then any names."""
    blobs: AsyncBlobs
    output_prefix: str
    checkpoint_prefix: str
    services: Callable[[], RoundServices]
    network: Network
    clock: Clock
    shutdown: Shutdown
    restarts: int = 0
    """Of this pod's container."""

    def __post_init__(self) -> None:
        self._name = self.agents[0].node.name
        self._blobs = self._retrying(self.blobs)
        self.job_log = JobLog(self._blobs if self.settings.endpoint else None, self.output_prefix, self.agents[0].id)
        self.agents[0].has_run = self.restarts > 0
        self._is_broken = self.agents[0].failure is not None
        self._tenures = 0
        self._leading: asyncio.Future | None = None
        self._reached: tuple[Owner, str] | None = None
        self._silent: Owner | None = None
        self._unanswered = (0, 0.0)
        """The job state's version that holds a challenge, and how long it has stood."""
        self._gone: tuple[Owner, Loss] | None = None

    def _retrying(self, target: _T) -> _T:
        return retrying(target, self.settings.join_timeout, self.clock.monotonic, lambda: self.shutdown.is_urgent)

    @property
    def state(self) -> State | None:
        return self._server.state if self._leading and not self._leading.done() else None

    async def run(self) -> State | None:
        """The controller's last state, if this process is to `store` the result. None if that is stored already."""
        marks = (self.blobs, self.checkpoint_prefix, self.agents[0].id)

        def may_save() -> bool:
            return self.shutdown.is_requested and self.settings.in_pod and self.agents[0].has_run

        async def mark() -> None:
            await self.shutdown.until(may_save)
            await attempts.mark_stopping(*marks, self.settings.lease)

        try:
            return await first(self._run(), mark())
        except Leaving:
            if may_save():
                await first(attempts.mark_stopped(*marks), asyncio.sleep(self.settings.lease / 3))
            raise

    async def _run(self) -> State | None:
        while (state := await self.job_log.refresh()).result is None:
            if self.shutdown.is_requested:
                raise Leaving
            if self._is_broken and failure_policy.tries_again(state.history, self.restarts, self.settings):
                log.error("This pod could not load the task, though others have. It exits, to try again.")
                raise Leaving
            owner = state.owner
            # An owner of this name is an earlier container, unless this one has been replaced itself.
            is_ours = owner and owner.node == self._name and not (owner.id and self._tenures)
            gone, self._gone = self._gone, None
            loss = gone[1] if gone and gone[0] == owner else None
            if owner is None or is_ours or loss:
                if decided := await self._lead(loss or Loss.DIED):
                    return decided
            else:
                await self._follow(owner)
        await self.job_log.publish()
        return None

    async def store(self, files: Mapping[str, bytes]) -> bool:
        """Whether these files became the result. If another process has stored its own, that is in place."""
        assert self._leading
        state = self._server.state
        # The log that matters most is the failing pod's, or else rank 0's.
        blamed = "" if state.history.succeeded else state.history.cause.node
        first_to_exit = blamed if any(member.name == blamed for member in state.members.values()) else self._name
        try:
            await self.job_log.claim(self._server.owner, files, first_to_exit)
        except Superseded:
            if self.job_log.state.result is None:
                raise Leaving from None
        await self.job_log.publish()
        asyncio.get_running_loop().call_later(_DECK_PATIENCE, self._leading.cancel)
        return self.job_log.state.owner == self._server.owner

    async def close(self) -> None:
        """Just before the process exits. The operator keeps only the pods that have ended when it sees the first."""
        if self._leading:
            self._leading.cancel()
            with contextlib.suppress(asyncio.CancelledError, Superseded):
                await self._leading
        state = self.job_log.state
        if self.settings.cleans_pods and self._reached and state.first_to_exit not in ("", self._name):
            await self.shutdown.until(lambda: self.shutdown.is_requested, _EXIT_PATIENCE)

    async def _lead(self, loss: Loss) -> State | None:
        accepted: asyncio.Queue[Connection] = asyncio.Queue()
        endpoint = self.settings.endpoint
        port = endpoint[1] if endpoint and self.settings.first_node == self._name else 0
        listener, port = await self.network.listen(port, accepted.put_nowait)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(listener.close)
            owner = Owner(self._name, f"{self.agents[0].id}-{self._tenures}", self.hosts, port)
            before, history = self.job_log.state.owner, self.job_log.state.history
            if before:
                history = failure_policy.inherit(history, before.node, loss, self.settings, self.clock.time())
            if self.job_log.state.result is not None or not await self.job_log.take_over(owner, history):
                return None
            self._tenures += 1
            if before and before.id:
                log.warning("%s takes over as the controller from %s.", self._name, before.node)
            now = self.clock.monotonic()
            state = State(
                self.settings, self._name, history, now, now, departed_at=now if history.rounds else -math.inf
            )
            keep, lease = self.settings.keep_checkpoints, self.settings.lease
            catalog = Catalog(self._blobs, self.checkpoint_prefix, owner.id, keep, lease)
            self._server = Server(
                state, owner, self.job_log, self._retrying(self.services()), catalog, self.clock, self.shutdown
            )
            self._leading = asyncio.ensure_future(self._control(owner, accepted, cleanup.pop_all()))
        try:
            await first(self._server.finished(), asyncio.shield(self._leading))
        except Superseded:
            log.warning("Another pod has taken over as the controller. This node's workers are stopped.")
        return self._server.state if self._server.is_finished else None

    async def _control(self, owner: Owner, accepted: asyncio.Queue[Connection], cleanup: contextlib.ExitStack) -> None:
        async def serve(agent: Agent) -> None:
            while connection := await self._connect(owner):
                if await agent.serve(connection, owner.id) is Ending.LEFT:
                    break
            await asyncio.Future()

        with cleanup:
            await first(self._server.run(accepted), *map(serve, self.agents))

    async def _follow(self, owner: Owner) -> None:
        """Returns when the job state needs another look."""
        was_silent, self._silent = self._silent == owner, None
        connection = await first(self._connect(owner), self._watch(owner, was_silent), self.shutdown.requested())
        if connection is None:
            return
        ending = await first(self.agents[0].serve(connection, owner.id), self._challenge_early(owner))
        state = await self.job_log.refresh()
        if ending is Ending.LEFT or state.owner != owner or state.result is not None:
            return
        log.warning("Lost the controller on %s: %s. This node's workers are stopped.", owner.node, ending.value)
        if ending is Ending.SILENT:
            self._silent = owner
        elif ending is Ending.REFUSED:
            await self.shutdown.until(lambda: self.shutdown.is_requested, self.settings.lease)

    async def _challenge_early(self, owner: Owner) -> None:
        """While the lease of a silent owner runs, so that no second one is needed to be sure."""
        lease, interval, has_challenged = self.settings.lease, self.settings.heartbeat_interval, False
        while True:
            self._unanswered, (version, age) = (0, 0.0), self._unanswered
            if self.agents[0].silent_for < lease / 3:
                has_challenged = False
            else:
                # Training needs no blob store.
                with contextlib.suppress(Exception):
                    asked_at, state = self.clock.monotonic(), await self.job_log.refresh()
                    is_prompt = self.clock.monotonic() - asked_at < lease / 3
                    if state.owner == owner and state.challenged and is_prompt:
                        self._unanswered = (
                            self.job_log.version,
                            age + interval if version == self.job_log.version else 0,
                        )
                    elif state.owner == owner and not has_challenged:
                        has_challenged = True
                        await self.job_log.challenge()
            await asyncio.sleep(interval)

    async def _connect(self, owner: Owner) -> Connection | None:
        """None if the owner is gone, as its port is closed where it was open."""

        async def dial(host: str) -> Connection | None:
            connection = await self.network.connect(host, owner.port)
            with contextlib.ExitStack() as cleanup:
                cleanup.callback(connection.close)
                if await connection.receive() != Welcome.of(owner.id):
                    return None
                cleanup.pop_all()
                self._reached = (owner, host)
                return connection

        async def insist(place: int, host: str) -> Connection | None:
            # DNS may be slow or stale, so a name is tried only where the address does not work.
            await asyncio.sleep(place * _SLOWEST_POLL)
            for tries in itertools.count(1):
                try:
                    if connection := await first(dial(host), asyncio.sleep(self.settings.lease / 3)):
                        return connection
                except OSError as error:
                    if isinstance(error, ConnectionRefusedError) and self._reached == (owner, host):
                        break
                await asyncio.sleep(min(0.1 * tries, _SLOWEST_POLL))
            self._gone = (owner, Loss.DIED)
            return None

        return await first(asyncio.Future(), *itertools.starmap(insist, enumerate(owner.hosts)))

    async def _watch(self, owner: Owner, is_suspect: bool) -> None:
        """While the owner is out of reach. Returns when it is the owner no more, or has let a challenge expire."""
        lease, since, reminders = self.settings.lease, self.clock.monotonic(), 1
        version, unchanged_for = self.job_log.version, 0.0
        if is_suspect:
            # The owner looks for a challenge three times in a lease.
            is_unanswered = self._unanswered[0] == version and self._unanswered[1] >= lease / 2
            unchanged_for = lease if is_unanswered or not self.job_log.state.challenged else 0
        for polls in itertools.count(1):
            await asyncio.sleep(pause := min(0.05 * polls**2, _SLOWEST_POLL, lease / 3))
            asked_at = self.clock.monotonic()
            state = await self.job_log.refresh()
            if state.owner != owner or state.result is not None:
                return
            # While the blob store is down, or this process is frozen, the owner's silence proves nothing.
            is_prompt = self.clock.monotonic() - asked_at < lease / 3
            unchanged_for = unchanged_for + pause if self.job_log.version == version and is_prompt else 0
            version = self.job_log.version
            # A successor takes its place at once, if it is still there.
            if (state.challenged and unchanged_for >= lease) or (not owner.id and unchanged_for >= lease / 3):
                self._gone = (owner, Loss.SILENT)
                return
            if not state.challenged and unchanged_for >= (lease / 3 if asked_at - since < lease else 4 * lease):
                await self.job_log.challenge()
            if asked_at - since >= reminders * REMINDER_INTERVAL:
                reminders += 1
                log.info("Waiting for the controller on %s, at %s port %d.", owner.node, owner.hosts[:1], owner.port)
