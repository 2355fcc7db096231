"""Which checkpoints of an attempt are whole in the blob store. Only the controller changes that."""

from __future__ import annotations

import asyncio
import collections
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field

from ..core import text
from ..core.blobs import AsyncBlobs
from ..core.log import log
from ..core.numbered_log import NumberedLog
from ..core.records import Record, StoredCheckpoint, newest_of_each_series
from ..errors import RetryableError
from . import attempts

FORMAT = 3
CONTENTS = "checkpoint.json"


def check_format(found: int, uri: str, newest: int = FORMAT) -> None:
    if found > newest:
        raise ValueError(
            f"The checkpoint at {uri} has format {found}, and this version of flytekitplugins-torchelastic reads up "
            f"to {newest}. Upgrade it."
        )


@dataclass(frozen=True)
class Contents(Record):
    """Lies beside a checkpoint's files, and is written after them."""

    checkpoint: StoredCheckpoint
    manifests: list[str]
    """For each rank, the file that says what it saved. Empty for a rank that had nothing to add."""
    files: dict[str, int]
    format: int = FORMAT


@dataclass(frozen=True)
class CatalogEntry(Record):
    writer: str = ""
    checkpoints: list[StoredCheckpoint] = field(default_factory=list)
    """The newest is last."""
    format: int = FORMAT


def _log_of(blobs: AsyncBlobs, prefix: str, writer: str = "") -> NumberedLog[CatalogEntry]:
    return NumberedLog(blobs, f"{prefix.rstrip('/')}/_elastic/catalog", CatalogEntry(), writer)


async def read(blobs: AsyncBlobs, prefix: str) -> list[StoredCheckpoint] | None:
    """None if the attempt never got to a round."""
    entries = _log_of(blobs, prefix)
    entry = await entries.refresh()
    check_format(entry.format, prefix)
    return entry.checkpoints if entries.version else None


async def first_of(blobs: AsyncBlobs, prefixes: Sequence[str]) -> list[StoredCheckpoint]:
    for prefix in prefixes:
        if (checkpoints := await read(blobs, prefix)) is not None:
            return checkpoints
    return []


async def damage(blobs: AsyncBlobs, uri: str) -> str | None:
    sizes, contents = await asyncio.gather(blobs.sizes(uri), blobs.read(f"{uri}/{CONTENTS}"))
    try:
        files = Contents.from_json(contents or b"").files
    except ValueError:
        return f"{CONTENTS} is missing or cut short"
    bad = [name for name, size in files.items() if sizes.get(name) != size]
    return f"{text.listing(bad, 2)} is missing or cut short" if bad else None


def kept(
    checkpoints: Sequence[StoredCheckpoint], count: int, bases: Collection[StoredCheckpoint]
) -> list[StoredCheckpoint]:
    """Of each series the newest few, and the newest with each tag and with none. `bases` stay too."""
    by_series = collections.defaultdict(list)
    for each in checkpoints:
        by_series[each.series].append(each)
    staying = {(each.series, each.tag): each for each in checkpoints}.values()
    latest = [each for series in by_series.values() for each in series[-count:]]
    wanted = {*staying, *latest, *bases}
    return [each for each in checkpoints if each in wanted]


class Catalog:
    def __init__(self, blobs: AsyncBlobs, prefix: str, writer: str, keep: int, lease: float) -> None:
        self._blobs = blobs
        self._prefix = prefix
        self._writer = writer
        self._keep = keep
        self._lease = lease
        self._log = _log_of(blobs, prefix, writer)
        self._folder = f"{prefix.rstrip('/')}/_elastic/checkpoints"
        self._bases: list[StoredCheckpoint] = []
        self._is_claimed = False
        self._has_saves = False
        self.checkpoints: list[StoredCheckpoint] = []

    async def inherit(self, earlier: Sequence[str], patience: float) -> None:
        """Takes over the last attempt's checkpoints by reference, unless this attempt has done so."""
        if self._is_claimed or not earlier or await read(self._blobs, self._prefix) is not None:
            return
        for prefix in earlier:
            await attempts.adopt(self._blobs, prefix, self._lease, patience)
            if (found := await read(self._blobs, prefix)) is not None:
                self.checkpoints = found
                return

    async def begin_round(self, confirm: Callable[[], Awaitable]) -> None:
        """Fixes the checkpoints that the round starts from. `confirm` raises if this is the controller no more."""
        if self._is_claimed:
            await asyncio.gather(confirm(), self._drop_damaged())
        else:
            await self._claim(confirm)
            await self._drop_damaged()
        self._bases = newest_of_each_series(self.checkpoints)

    async def _claim(self, confirm: Callable[[], Awaitable]) -> None:
        # The entry is read before the confirmation, so a controller that is replaced meanwhile loses the race.
        while not self._is_claimed:
            entry, _ = await asyncio.gather(self._log.refresh(), self._log.probe())
            if self._log.version:
                self.checkpoints = entry.checkpoints
                self._has_saves = True
            await confirm()
            self._is_claimed = await self._log.append(CatalogEntry(self._writer, self.checkpoints))

    async def _drop_damaged(self) -> None:
        names = [each.series for each in newest_of_each_series(self.checkpoints)]
        await asyncio.gather(*map(self._drop_damaged_of, names))

    async def _drop_damaged_of(self, series: str | None) -> None:
        left = [each for each in self.checkpoints if each.series == series]
        while left and (problem := await damage(self._blobs, left[-1].uri)):
            bad = left.pop()
            self.checkpoints = [each for each in self.checkpoints if each != bad]
            sequel = f"that of step {left[-1].step}" if left else "none"
            log.error(
                "The checkpoint of %s at %s is damaged: %s. The job goes on from %s.",
                bad.label,
                bad.uri,
                problem,
                sequel,
            )

    def address(self, step: int, checkpoint_id: str) -> str:
        self._has_saves = True
        return f"{self._folder}/step-{step}-{checkpoint_id}"

    async def commit(self, contents: Contents) -> list[str]:
        """Returns the addresses of the checkpoints that have made way."""
        await self._blobs.create(f"{contents.checkpoint.uri}/{CONTENTS}", contents.to_json().encode())
        before = self.checkpoints
        await self._change(kept([*before, contents.checkpoint], self._keep, self._bases))
        # What an earlier attempt stored stays, as its error may have named it.
        return [each.uri for each in before if each not in self.checkpoints and each.uri.startswith(self._folder)]

    async def _change(self, checkpoints: list[StoredCheckpoint]) -> None:
        while self._log.state.writer == self._writer:
            if await self._log.append(CatalogEntry(self._writer, checkpoints)):
                # A later attempt leaves its mark and then reads, so it has seen this entry, or this sees its mark.
                if await self._blobs.read(attempts.adoption_mark(self._prefix)) is not None:
                    raise RetryableError("a later attempt has taken the checkpoints over")
                self.checkpoints = checkpoints
                return
        raise RetryableError("another pod has taken over as the controller")

    async def remove(self, uris: Sequence[str]) -> None:
        for uri in uris:
            await self._blobs.remove(uri)

    async def close(self, earlier: Sequence[str]) -> None:
        """Deletes what only the last round needed, and what was never finished."""
        if not self._is_claimed:
            self.checkpoints = await first_of(self._blobs, [self._prefix, *earlier])
        elif self._has_saves:
            # Listed first: the entry then shows that no later controller can have begun any of them.
            uris = [f"{self._folder}/{name}" for name in await self._blobs.names(self._folder)]
            await self._change(kept(self.checkpoints, self._keep, ()))
            await self.remove(sorted(set(uris) - {each.uri for each in self.checkpoints}))
