"""A state in the blob store that only one writer can change at a time.

Each entry holds the whole state, and is created only if it is absent, so a writer that has been replaced loses the race
for its next one. Where the store cannot decide that race, ballots do. Nothing is changed or deleted.
"""

from __future__ import annotations

import asyncio
import itertools
import random
from typing import Generic, TypeVar

from .ballots import Ballots
from .blobs import AsyncBlobs
from .log import say_once
from .records import Record

_R = TypeVar("_R", bound=Record)
_LONGEST_PAUSE = 8.0


class NumberedLog(Generic[_R]):
    """With no blob store, it is a state in this process alone. Each process that appends is another `writer`."""

    def __init__(self, blobs: AsyncBlobs | None, folder: str, empty: _R, writer: str = "") -> None:
        self._blobs = blobs
        self._folder = folder
        self._ballots = Ballots(blobs, writer) if blobs else None
        self._chance = random.Random(writer)
        self._is_atomic: bool | None = None
        self.version = 0
        self.state = empty

    def _entry(self, version: int) -> str:
        return f"{self._folder}/{version:08}.json"

    def _adopt(self, version: int, state: _R) -> None:
        if version > self.version:
            self.version = version
            self.state = state

    async def refresh(self) -> _R:
        """One request while nothing changes."""
        version = self.version + 1
        if self._blobs and (entry := await self._blobs.read(self._entry(version))):
            names = await self._blobs.names(self._folder)
            if (last := max(version, *(int(name.partition(".")[0]) for name in names), 0)) > version:
                entry = await self._blobs.read(self._entry(last)) or b""
            self._adopt(last, self.state.from_json(entry))
        return self.state

    async def append(self, state: _R) -> bool:
        """Fails if the state has changed since it was read."""
        version = self.version + 1
        if self._blobs:
            entry = state.to_json().encode()
            if await self._create(version, entry) != entry:
                await self.refresh()
                return False
        self._adopt(version, state)
        return True

    async def probe(self) -> bool:
        """Whether the store can create an object only if it is absent. It is asked once."""
        assert self._blobs
        if self._is_atomic is None:
            self._is_atomic = await self._blobs.is_atomic(f"{self._folder}.probe")
        if not self._is_atomic:
            say_once("The blob store has no conditional writes, so pods agree by ballots, which take more requests.")
        return self._is_atomic

    async def _create(self, version: int, entry: bytes) -> bytes:
        """Returns the entry that has won."""
        assert self._blobs
        if not await self.probe():
            entry = await self._vote(version, entry)
        return await self._blobs.create(self._entry(version), entry) or entry

    async def _vote(self, version: int, entry: bytes) -> bytes:
        assert self._blobs and self._ballots
        folder = f"{self._folder}.ballots/{version:08}"
        for tries in itertools.count():
            if won := await self._ballots.hold(folder, entry, is_first_try=not tries):
                return won
            # Two writers that try again at once would keep outbidding each other.
            await asyncio.sleep(self._chance.uniform(0, min(0.25 * 2**tries, _LONGEST_PAUSE)))
            if won := await self._blobs.read(self._entry(version)):
                return won
        raise AssertionError("unreachable")
