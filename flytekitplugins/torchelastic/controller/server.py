"""Feeds the controller its events, and carries out its actions."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
from dataclasses import replace
from typing import Any, Protocol

from ..checkpoint.catalog.catalog import Catalog
from ..core.concurrency import Changes, Clock, Shutdown, first
from ..core.log import log
from ..core.text import redact
from ..protocol.messages import Hello, Message, Welcome
from ..protocol.network import LONGEST_GREETING, Connection
from ..protocol.records.rounds import History
from . import scaling_policy
from . import state as events
from .checkpoints.coordinator import CheckpointCoordinator
from .checkpoints.flytekit_index import IndexHandshake, IndexStore
from .compile_caches import CompileCacheDirectory
from .job_state import JobStateLog, Owner, Superseded
from .state import Disconnect, Event, Log, Phase, Prepare, SaveHistory, Send, State
from .step import step

# The next round is usually prepared within this time, and that saves the last one's end too.
_SAVE_DELAY = 0.05
_MOST_STRANGERS = 64
REWRITE_INTERVAL = 6 * 3600.0


class RoundServices(IndexStore, Protocol):
    """What the controller needs of its node beside the job state and the catalog. The simulator supplies its own."""

    async def earlier_attempts(self) -> list[str]:
        """Returns the checkpoint prefixes of the task's earlier attempts, the latest first."""

    async def prepare(self, ranks: int) -> events.Prepared:
        """Gives the next round its id, and a store at which its workers meet."""

    async def rewrite_index(self) -> None: ...
    async def close(self, succeeded: bool) -> None: ...


class Server:
    """One tenure of a controller. It holds the agents' connections, and makes the writes to the job state."""

    def __init__(
        self,
        state: State,
        owner: Owner,
        job_state_log: JobStateLog,
        services: RoundServices,
        catalog: Catalog,
        clock: Clock,
        shutdown: Shutdown,
    ) -> None:
        self.state = state
        self.owner = owner
        self._job_state_log = job_state_log
        self._services = services
        self._clock = clock
        self._shutdown = shutdown
        self._catalog = catalog
        self._checkpointing = CheckpointCoordinator(
            catalog,
            job_state_log.state.lineage,
            owner,
            state.settings,
            self._claim_catalog,
            self._send,
            self._announce_checkpoints,
            self._warn,
            clock,
        )
        self._compile_caches = CompileCacheDirectory(catalog, self._checkpointing.peer_of, self._send)
        self._connections: dict[int, Connection] = {}
        self._strangers: dict[int, Connection] = {}
        """These are the connections that have sent no `Hello` yet, the oldest first."""
        self._unsaved: SaveHistory | Prepare | None = None
        self._changes = Changes()
        self._index = IndexHandshake(services, lambda: self.state, self._send, self._changes.notify)
        self._is_rewrite_due = False
        self.is_finished = False

    async def run(self, accepted: asyncio.Queue[Connection]) -> None:
        """Returns once it has resigned, or raises `Superseded`. A finished job's controller answers until it exits."""
        try:
            listening = self._accept(accepted), self._tick(), self._await_shutdown()
            writing = self._write_in_turn(), self._answer_challenges(), self._outlast_expiry(), self._link_attempts()
            await first(*listening, *writing, self._checkpointing.run(), self._compile_caches.run())
        finally:
            for connection in self._connections.values():
                connection.close()

    async def finished(self) -> None:
        await self._changes.until(lambda: self.is_finished)

    def _take(self, event: Event) -> None:
        phase = self.state.phase
        self.state, actions = step(self.state, event, self._clock.monotonic(), self._clock.time())
        for action in actions:
            match action:
                case Send(agent, message):
                    self._send(agent, message)
                case Disconnect(agent):
                    self._checkpointing.take(agent, None)
                    self._compile_caches.hear(agent, None)
                    self._changes.notify()
                    if agent in self._connections:
                        self._connections.pop(agent).close()
                case Log(level, text):
                    log.log(level, "%s", text)
                case SaveHistory() | Prepare():
                    self._unsaved = action
        if self._unsaved or self.state.phase is not phase:
            self._changes.notify()

    def _send(self, agent: int, message: Message) -> None:
        if agent in self._connections:
            self._connections[agent].send(message)

    def _announce_checkpoints(self) -> None:
        self._take(events.Catalogued(self._catalog.shown, self._checkpointing.held, self._catalog.public_address))

    def _warn(self, topic: str, warning: str) -> None:
        self._take(events.Suspected(redact(topic), redact(warning)))

    async def _accept(self, accepted: asyncio.Queue[Connection]) -> None:
        readers: dict[asyncio.Future, None] = {}
        failed = asyncio.get_running_loop().create_future()

        def forget(reader: asyncio.Future) -> None:
            del readers[reader]
            if not reader.cancelled() and (error := reader.exception()) and not failed.done():
                failed.set_exception(error)

        try:
            for agent in itertools.count():
                reader = asyncio.ensure_future(self._read(agent, await first(accepted.get(), asyncio.shield(failed))))
                readers[reader] = None
                reader.add_done_callback(forget)
        finally:
            for unfinished in readers:
                unfinished.cancel()

    async def _read(self, agent: int, connection: Connection) -> None:
        self._connections[agent] = connection
        message: Message | None = await self._await_hello(agent, connection)
        if isinstance(message, Hello):
            self._checkpointing.admit(agent, message.node, connection.peer)
            while message:
                self._checkpointing.take(agent, message)
                self._compile_caches.hear(agent, message)
                self._index.hear(agent, message)
                self._take(events.Received(agent, message))
                message = await connection.receive()
            self._take(events.Disconnected(agent))
        self._connections.pop(agent, connection).close()

    async def _await_hello(self, agent: int, connection: Connection) -> Hello | None:
        """Returns None unless it comes from one of the job's own nodes. A node that is turned away dials again."""
        settings = self.state.settings
        self._strangers[agent] = connection
        # All of the job's nodes may come at once.
        if len(self._strangers) > settings.max_nodes + _MOST_STRANGERS:
            self._strangers.pop(next(iter(self._strangers))).close()
        connection.send(Welcome.of(self.owner.id))
        message = await first(connection.receive(LONGEST_GREETING), asyncio.sleep(settings.read_timeout))
        is_held = self._strangers.pop(agent, None) is not None
        proof = Hello.proof_for(self.owner.id, self._job_state_log.state.token)
        return message if is_held and isinstance(message, Hello) and message.proof == proof else None

    async def _tick(self) -> None:
        while True:
            self._take(events.Tick())
            await asyncio.sleep(self.state.settings.heartbeat_interval)

    async def _await_shutdown(self) -> None:
        await self._shutdown.requested()
        self._take(events.ShutdownRequested())
        await asyncio.Future()

    async def _write_in_turn(self) -> None:
        """Makes the writes that the rounds need, one at a time, while heartbeats go on. Then it ends the tenure."""
        while self.state.phase not in (Phase.FINISHED, Phase.RESIGNED):
            await self._write_next()
        if self.state.phase is Phase.RESIGNED:
            await self._resign()
            return
        await self._finish()
        await asyncio.Future()

    async def _write_next(self) -> None:
        if self._index.is_wanted:
            if (fingerprint := await self._index.open_for_running_round(self._write_history)) is not None:
                self._take(events.FingerprintFound(fingerprint))
            return
        if isinstance(self._unsaved, SaveHistory):
            await self._changes.until(lambda: self.state.phase is not Phase.GATHERING, _SAVE_DELAY)
        action = self._unsaved
        self._unsaved = None
        if isinstance(action, Prepare):
            self._take(await self._prepare(action.history))
            self._index.answer_ranks(action.history.last_round)
        elif isinstance(action, SaveHistory):
            await self._save(action.history)
        elif self._is_rewrite_due:
            self._is_rewrite_due = False
            await self._rewrite()
        else:
            await self._changes.wait()

    async def _resign(self) -> None:
        if self.state.leaving:
            await self._changes.until(self._has_own_agent_left)
        await self._checkpointing.await_handover()
        successor = Owner(self.state.successor) if self.state.successor else None
        await self._write_history(self.state.history, owner=successor)

    async def _finish(self) -> None:
        await self._checkpointing.await_stored()
        await self._write_history(self.state.history)
        await asyncio.gather(self._services.close(self.state.history.succeeded), self._close_catalog())
        self.is_finished = True
        self._changes.notify()

    async def _write_history(self, history: History, **changes: Any) -> None:
        await self._job_state_log.amend(self.owner, history=self._index.noted_in(history), **changes)

    async def _save(self, history: History) -> None:
        try:
            await self._write_history(history)
        except Superseded:
            raise
        except Exception as error:
            # A spare's coming or going must not end a round that needs no blob store.
            if self.state.phase is not Phase.RUNNING:
                raise
            log.warning("The job state was not written: %s", error)

    async def _link_attempts(self) -> None:
        """Finds the earlier attempts while the nodes gather. The round's preparation asks again, and reports errors."""
        with contextlib.suppress(Exception):
            await self._services.earlier_attempts()
        await asyncio.Future()

    def _has_own_agent_left(self) -> bool:
        state = self.state
        return state.name in state.nodes and all(member.name != state.name for member in state.members.values())

    async def _outlast_expiry(self) -> None:
        """Has the job's records written anew from time to time.

        A bucket's lifecycle rule deletes by age, and a quiet job could lose all that says who and where it is.
        """
        while True:
            await asyncio.sleep(REWRITE_INTERVAL)
            self._is_rewrite_due = True
            self._changes.notify()

    async def _rewrite(self) -> None:
        try:
            await self._write_history(self.state.history)
            await self._catalog.renew()
            await self._services.rewrite_index()
        except Superseded:
            raise
        except Exception as error:
            log.warning("The job state was not written anew: %s", error)

    async def _close_catalog(self) -> None:
        try:
            if self.state.history.succeeded:
                await self._compile_caches.remove_stored()
            elif (leader := next(iter(self.state.participants), None)) in self.state.members:
                await self._compile_caches.await_last_offer(leader)
            await self._catalog.close(await self._services.earlier_attempts(), self._warn)
        except Exception as error:
            log.warning("The checkpoints were not tidied up: %s", error)
        self._announce_checkpoints()

    async def _claim_catalog(self) -> None:
        # The only entry may be damaged, and with it what this attempt has taken over from the last.
        await self._catalog.inherit(await self._services.earlier_attempts(), self.state.settings.join_timeout)
        await self._catalog.claim(functools.partial(self._job_state_log.amend, self.owner))

    async def _prepare(self, history: History) -> Event:
        async def confirm() -> None:
            lineage = self._checkpointing.choose_bases(prepared.round_id)
            await self._write_history(history, lineage=lineage)

        fix_checkpoints = functools.partial(self._catalog.begin_round, confirm, self._warn)
        try:
            await self._checkpointing.await_handover()
            earlier = await self._services.earlier_attempts()
            await first(self._catalog.inherit(earlier, self.state.settings.join_timeout), self._shutdown.requested())
            if self._shutdown.is_requested:
                # The last attempt may still be saving, so its checkpoints are left to the next controller.
                self._take(events.ShutdownRequested())
                return events.Prepared("", 0)
            ranks = history.rounds[-1].ranks
            prepared = await self._services.prepare(ranks)
            prepared = replace(prepared, fingerprint=await self._index.open_before_round(ranks, fix_checkpoints))
        except Superseded:
            raise
        except Exception as error:
            return events.PreparationFailed(f"the checkpoint or the workers' store could not be prepared: {error}")
        agents = () if self.state.reasons else self.state.participants
        self._checkpointing.begin_round(prepared.round_id, agents)
        self._compile_caches.begin_round(agents)
        return prepared

    async def _answer_challenges(self) -> None:
        """Reads the job state three times in a lease. It raises `Superseded` if another pod has taken over."""
        while True:
            await asyncio.sleep(self.state.settings.lease / 3)
            try:
                if (await self._job_state_log.refresh()).owner != self.owner:
                    raise Superseded
                if self._job_state_log.state.challenged and not scaling_policy.is_cut_off(self.state):
                    await self._job_state_log.amend(self.owner)
            except Superseded:
                raise
            except Exception as error:
                # Training needs no blob store, and an expired token may be renewed before the next write.
                log.warning("The job state could not be read: %s", error)
