"""What must outlive any pod: who controls the job, its history, and its result. It lies in the output prefix."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..core.blobs import AsyncBlobs
from ..core.numbered_log import NumberedLog
from ..core.records import History, Record


class Superseded(Exception):
    """Another process controls the job now."""


@dataclass(frozen=True)
class Owner(Record):
    """The controller. With no id, the place is kept for the node of that name."""

    node: str
    id: str = ""
    hosts: list[str] = field(default_factory=list)
    port: int = 0


@dataclass(frozen=True)
class JobState(Record):
    owner: Owner | None = None
    challenged: bool = False
    """A pod cannot reach the owner, and will take over unless the owner writes another entry within the lease."""
    history: History = field(default_factory=History)
    result: list[str] | None = None
    """The files that Flyte is to read. The owner has stored them, so that any pod can put them in place."""
    first_to_exit: str = ""


class JobLog(NumberedLog[JobState]):
    """With no blob store, it is the state of a job in one process, which has nothing to outlive."""

    def __init__(self, blobs: AsyncBlobs | None, output_prefix: str, writer: str) -> None:
        self._prefix = output_prefix.rstrip("/")
        super().__init__(blobs, f"{self._prefix}/_elastic/log", JobState(), writer)

    def _result_file(self, owner: Owner, name: str) -> str:
        return f"{self._prefix}/_elastic/results/{owner.id}/{name}"

    async def _append(self, **changes: Any) -> bool:
        return await self.append(replace(self.state, **{"challenged": False, **changes}))

    async def challenge(self) -> None:
        await self._append(challenged=True)

    async def take_over(self, owner: Owner, history: History) -> bool:
        """Fails if the state has changed since it was read."""
        return await self._append(owner=owner, history=history)

    async def amend(self, by: Owner, **changes: Any) -> None:
        while self.state.owner == by:
            if await self._append(**changes):
                return
        raise Superseded

    async def claim(self, owner: Owner, files: Mapping[str, bytes], first_to_exit: str) -> None:
        """Makes these files the job's one result."""
        assert self._blobs
        for name, content in files.items():
            await self._blobs.create(self._result_file(owner, name), content)
        await self.amend(owner, result=sorted(files), first_to_exit=first_to_exit)

    async def publish(self) -> None:
        """Puts the claimed result where Flyte reads it. Whoever does so writes the same bytes."""
        assert self._blobs and self.state.owner and self.state.result is not None
        for name in sorted(set(self.state.result) - set(await self._blobs.names(self._prefix))):
            content = await self._blobs.read(self._result_file(self.state.owner, name))
            assert content is not None
            await self._blobs.create(f"{self._prefix}/{name}", content)
