"""A state in the blob store that only one writer can change at a time.

Each entry holds the whole state, and is created only if it is absent, so a writer that has been replaced loses the race
for its next one. Nothing is overwritten or deleted.
"""

from __future__ import annotations

from typing import Generic, TypeVar

from .blobs import AsyncBlobs
from .records import Record

_R = TypeVar("_R", bound=Record)


class NumberedLog(Generic[_R]):
    """With no blob store, it is a state in this process alone."""

    def __init__(self, blobs: AsyncBlobs | None, folder: str, empty: _R) -> None:
        self._blobs, self._folder, self._is_atomic = blobs, folder, True
        self.version, self.state = 0, empty

    def _entry(self, version: int) -> str:
        return f"{self._folder}/{version:08}.json"

    def _adopt(self, version: int, state: _R) -> None:
        if version > self.version:
            self.version, self.state = version, state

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
            path, entry = self._entry(version), state.to_json().encode()
            found = None if self._is_atomic else await self._blobs.read(path)
            if (found or await self._blobs.create(path, entry) or entry) != entry:
                await self.refresh()
                return False
        self._adopt(version, state)
        return True
