"""Knows who has the job's compile caches, tells the new nodes, and keeps the stored one in the catalog."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from ..checkpoint.catalog.catalog import Catalog
from ..core.concurrency import Changes
from ..core.log import log
from ..protocol.messages import CompileCaches, Compiled, Hello, LastOffer, Message
from ..protocol.records.compile_caches import CompileCache, folder_in_store
from ..protocol.records.nodes import Peer

_PEERS_TO_TRY = 2
_LAST_OFFER_PATIENCE = 20.0


class CompileCacheDirectory:
    """The controller's side of `agent/compile_caches/`. In a job that compiles nothing, it makes no request."""

    def __init__(
        self, catalog: Catalog, peer_of: Callable[[int], Peer | None], send: Callable[[int, Message], None]
    ) -> None:
        self._catalog = catalog
        self._peer_of = peer_of
        self._send = send
        self._offers: dict[int, CompileCache] = {}
        self._newcomers: set[int] = set()
        """These agents have been in no round yet."""
        self._outdated: list[str] = []
        """These stored archives have made way for a newer one."""
        self._asked: int | None = None
        """This agent has yet to answer `LastOffer`."""
        self._changes = Changes()

    def hear(self, agent: int, message: Message | None) -> None:
        """Takes an agent's message in. None says that the agent is gone."""
        match message:
            case Hello(last_round=0):
                self._newcomers.add(agent)
                self._tell([agent])
            case Compiled(cache):
                self._offers[agent] = cache
                self._tell(self._newcomers)
                if cache.uri and cache != (stored := self._catalog.compile_cache):
                    self._outdated += [stored.uri] if stored else []
                    self._catalog.compile_cache = cache
                    self._changes.notify()
            case LastOffer():
                self._asked = None
                self._changes.notify()
            case None:
                self._asked = None if agent == self._asked else self._asked
                self._changes.notify()
                self._offers.pop(agent, None)
                self._newcomers.discard(agent)

    def begin_round(self, agents: Iterable[int]) -> None:
        """Is called once the catalog has been read, which may name an earlier attempt's or controller's archive."""
        self._tell(self._newcomers)
        self._newcomers.difference_update(agents)

    def _tell(self, agents: Collection[int]) -> None:
        if agents and (caches := self._sources()):
            for agent in sorted(agents):
                self._send(agent, CompileCaches(caches))

    def _sources(self) -> list[CompileCache]:
        """Returns the largest few archives on peers for each kind of machine, and then the stored one."""
        found: list[CompileCache] = []
        for agent, cache in sorted(self._offers.items(), key=lambda offer: -offer[1].size):
            is_needed = sum(other.machine == cache.machine for other in found) < _PEERS_TO_TRY
            if is_needed and (peer := self._peer_of(agent)):
                found.append(replace(cache, uri="", peer=peer))
        return [*found, *filter(None, [self._catalog.compile_cache])]

    def _is_own(self, cache: CompileCache) -> bool:
        return posixpath.dirname(cache.uri) == folder_in_store(self._catalog.prefix)

    async def run(self) -> None:
        """Has the catalog name each newly stored archive, and then deletes the one before."""
        recorded = None
        while True:
            await self._changes.until(lambda: self._catalog.compile_cache != recorded)  # noqa: B023
            recorded = self._catalog.compile_cache
            outdated = set(self._outdated) - {recorded and recorded.uri}
            self._outdated = []
            try:
                await self._catalog.record_notes()
                await self._catalog.delete(sorted(outdated))
            except Exception as error:
                log.warning("The compile caches are not in the catalog until the next commit: %s", error)

    async def await_last_offer(self, agent: int) -> None:
        """Has this agent store what it has compiled since its last offer, as the job has failed."""
        self._asked = agent
        self._send(agent, LastOffer())
        await self._changes.until(lambda: self._asked is None, _LAST_OFFER_PATIENCE)

    async def remove_stored(self) -> None:
        """Deletes the job's archives, once it has succeeded and so will have no retry."""
        if stored := self._catalog.compile_cache:
            self._catalog.compile_cache = None
            # The attempt may have taken it from the one before.
            await self._catalog.delete([] if self._is_own(stored) else [stored.uri])
            await self._catalog.remove([folder_in_store(self._catalog.prefix)])
