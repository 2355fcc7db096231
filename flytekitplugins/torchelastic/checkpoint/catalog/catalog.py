"""The catalog lists an attempt's checkpoints that are whole in the blob store. Only the controller changes it."""

from __future__ import annotations

import asyncio
import itertools
import posixpath
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace

from ...errors import RetryableError
from ...protocol.records.checkpoints import CatalogEntry, CheckpointRecord, Fallback
from ...protocol.records.compile_caches import CompileCache
from ...storage import checksums
from ...storage.blobs import AsyncBlobs
from ..format.contents import CONTENTS, Contents, find_damage, folder_name
from . import attempts, catalog_log, pages
from .pages import PagedList
from .retention import Retention

_MOST_SHOWN = 20
_MOST_DAMAGED = 16


class Catalog:
    """One controller's hold on the catalog: it claims the log, appends commits, and finds what may be deleted.

    A series' *base* is the save that the round began with. It is kept until the next round begins or the job ends. A
    *sweep* lists the checkpoints' folders, to find those that no entry names, such as what a failed save has left.
    """

    def __init__(self, blobs: AsyncBlobs, prefix: str, writer: str, keep: int, lease: float) -> None:
        """`writer` names this controller in the entries, and `keep` is how many checkpoints of each series stay."""
        self._blobs = blobs
        self.prefix = prefix
        self._writer = writer
        self._keep = keep
        self._lease = lease
        self._log = catalog_log.CatalogLog(blobs, prefix, writer)
        self._folder = catalog_log.checkpoints_folder(prefix)
        self._lock = asyncio.Lock()
        self._retention = Retention([], keep)
        self._paged = PagedList()
        self._page_names = (f"{writer}-{number}.json" for number in itertools.count())
        self._bases: dict[str | None, str] = {}
        """This has each series' base."""
        self._damaged: list[str] = []
        self.fallbacks: list[Fallback] = []
        self.compile_cache: CompileCache | None = None
        self._reported_damage: dict[str, str] = {}
        """This has, by address, the damage that ranks have found since the round began."""
        self._is_claimed = False
        self._has_saves = False
        self._adopted_prefixes: list[str] = []
        """These are the earlier attempts' prefixes, until their unfinished saves have been removed."""
        self._commits_since_failure: int | None = None

    @property
    def entry(self) -> CatalogEntry:
        return self._entry_of(self._paged)

    def _entry_of(self, paged: PagedList) -> CatalogEntry:
        entry = CatalogEntry(self._writer, paged.latest, list(paged.pages), paged.dropped, self._damaged)
        return replace(entry, fallbacks=self.fallbacks, compile_cache=self.compile_cache)

    @property
    def public_address(self) -> str:
        """This is what a later job gives as its `fallback`. It is empty while nothing could be found there."""
        return self.prefix if self.fallbacks or self._retention.newest(1) else ""

    def note_fallback(self, fallback: Fallback) -> None:
        if fallback not in self.fallbacks:
            self.fallbacks = [*self.fallbacks, fallback]

    async def record_notes(self) -> None:
        """Appends an entry if the catalog has been claimed, and the latest lacks a fallback or the compile cache."""
        async with self._lock:
            await self._record_notes()

    async def _record_notes(self) -> None:
        latest = self._log.state
        if self._is_claimed and (latest.fallbacks, latest.compile_cache) != (self.fallbacks, self.compile_cache):
            await self._append(self._paged)

    @property
    def shown(self) -> list[CheckpointRecord]:
        """These are the checkpoints to display: the newest few, and the newest of each of a few series."""
        newest = self._retention.newest(_MOST_SHOWN)
        others = list(self.newest_by_series.values())[-_MOST_SHOWN:]
        return [stored for stored in others if stored not in newest] + newest

    @property
    def newest_by_series(self) -> Mapping[str | None, CheckpointRecord]:
        return self._retention.newest_by_series

    def newest_save(self, series: str | None) -> str:
        """Returns the save of the series' newest stored checkpoint, or an empty text if it has none."""
        newest = self.newest_by_series.get(series)
        return newest.save if newest else ""

    def _begin_with(self, found: CatalogEntry) -> None:
        self._retention = Retention(found.checkpoints, self._keep)
        self._damaged = found.damaged
        self.fallbacks = found.fallbacks
        self.compile_cache = self.compile_cache or found.compile_cache

    async def inherit(self, earlier: Sequence[str], patience: float) -> None:
        """Takes over the last attempt's checkpoints by reference, unless this attempt has done so."""
        if self._is_claimed or not earlier or await catalog_log.read(self._blobs, self.prefix):
            return
        for prefix in earlier:
            await attempts.adopt(self._blobs, prefix, self._lease, patience)
            found = await catalog_log.read(self._blobs, prefix)
            # An upload and a round's preparation may both be asking.
            if self._is_claimed:
                return
            if found:
                self._begin_with(found)
                self._adopted_prefixes = [prefix]
                self.note_failure()
                return

    async def begin_round(self, confirm: Callable[[], Awaitable], warn: Callable[[str, str], None]) -> None:
        """Fixes the checkpoints that the round starts from. `confirm` raises if this controller has been replaced."""
        problems: dict[str, str] = {}

        async def confirm_and_find_damage() -> None:
            nonlocal problems
            _, problems = await asyncio.gather(confirm(), self._find_damage())

        async with self._lock:
            if self._is_claimed:
                reading = self._log.read_pages(list(self._paged.pages))
                _, stored_pages = await asyncio.gather(confirm_and_find_damage(), reading)
                if None in stored_pages:
                    await self._rewrite(list(self._retention))
            else:
                await self._claim(confirm_and_find_damage)
            await self._drop_damaged(problems, warn)
            self._bases = {series: newest.save for series, newest in self.newest_by_series.items()}

    def note_bases(self, held: Sequence[CheckpointRecord]) -> None:
        """Notes that the round begins with these held checkpoints, in place of stored ones."""
        self._bases |= {checkpoint.series: checkpoint.save for checkpoint in held}

    async def claim(self, confirm: Callable[[], Awaitable]) -> None:
        """Makes this the catalog's writer, for a controller that has something to store before its first round."""
        if not self._is_claimed:
            async with self._lock:
                await self._claim(confirm)

    async def _claim(self, confirm: Callable[[], Awaitable]) -> None:
        # The entry is read before the confirmation, so a controller that is replaced meanwhile loses the race.
        while not self._is_claimed:
            await asyncio.gather(self._log.refresh(), self._log.probe())
            if found := await self._log.complete_entry():
                self._begin_with(found)
                self._has_saves = True
                self.note_failure()
            await confirm()
            self._paged = PagedList().changed(list(self._retention), [], next(self._page_names))
            await self._write_pages(self._paged, PagedList())
            self._is_claimed = await self._log.append(self.entry)

    def note_damage(self, uri: str, problem: str) -> None:
        """Notes damage that a rank has found, in a checkpoint of the job's own or of a `fallback`."""
        self._reported_damage[uri] = problem

    async def _find_damage(self) -> dict[str, str]:
        """Returns the problems by address. Each series is checked from its newest checkpoint back to an intact one."""
        problems = dict(self._reported_damage)

        async def check(series: str | None) -> None:
            for stored in reversed(self._retention.of_series(series)):
                if stored.uri not in problems:
                    if (problem := await find_damage(self._blobs, stored)) is None:
                        return
                    problems[stored.uri] = problem

        await asyncio.gather(*map(check, self.newest_by_series))
        return problems

    async def _drop_damaged(self, problems: dict[str, str], warn: Callable[[str, str], None]) -> None:
        """Takes the checkpoints at these addresses out of the catalog, and warns of each."""
        if not problems:
            return
        damaged = [stored for stored in self._retention if stored.uri in problems]
        self._damaged = list(dict.fromkeys([*self._damaged, *problems]))[-_MOST_DAMAGED:]
        await self._rewrite([stored for stored in self._retention if stored.uri not in problems])
        self._reported_damage = {uri: problem for uri, problem in self._reported_damage.items() if uri not in problems}
        newest = {series: f"that of step {stored.step}" for series, stored in self.newest_by_series.items()}
        for stored in damaged:
            warn(
                f"damaged {stored.uri}",
                f"The checkpoint of {stored.label} at {stored.uri} is damaged: {problems[stored.uri]}. "
                f"The job goes on from {newest.get(stored.series, 'none')}.",
            )

    def address(self, step: int, checkpoint_id: str) -> str:
        """Returns the folder to upload a checkpoint to, and notes that `close` will have saves to tidy up after."""
        self._has_saves = True
        return f"{self._folder}/{folder_name(step, checkpoint_id)}"

    def note_failure(self) -> None:
        """Notes a failed save, whose uploads may still arrive. The 1st, 2nd, 4th... commit from now looks for them."""
        self._commits_since_failure = 0

    def _count_commit_and_check_sweep(self) -> bool:
        """Counts a commit, and returns whether its number since the last failure is a power of two."""
        if self._commits_since_failure is None:
            return False
        self._commits_since_failure += 1
        return self._commits_since_failure.bit_count() == 1

    async def commit(self, contents: Contents) -> list[str]:
        """Adds a checkpoint whose files have all been uploaded. Returns the addresses of what has made way."""
        async with self._lock:
            stored = contents.checkpoint
            content = await checksums.dump_in_turns(replace(contents, entry=self._log.version + 1))
            await self._blobs.create(f"{stored.uri}/{CONTENTS}", content)
            return await self._append_change(stored, sweeps=self._count_commit_and_check_sweep())

    async def _append_change(self, new: CheckpointRecord | None, sweeps: bool) -> list[str]:
        """Appends an entry with the new checkpoint and without the outdated ones. Returns the addresses to delete."""
        outdated = self._retention.outdated(new, set(self._bases.values()))
        paged = self._paged.changed([new] if new else [], outdated, next(self._page_names))
        # The folders are listed first, since the entry then shows that no later controller can have begun any of them.
        present = await self._folders_to_sweep() if sweeps else []
        old_pages = await self._write_pages(paged, self._paged)
        await self._append(paged)
        if new:
            self._retention.add(new)
        for stored in outdated:
            self._retention.remove(stored)
        # What an earlier attempt stored stays, as its error may have named it.
        unwanted = {stored.uri for stored in outdated if posixpath.dirname(stored.uri) == self._folder}
        if sweeps:
            unwanted |= set(present).difference(self._damaged, (stored.uri for stored in self._retention))
            self._adopted_prefixes = []
        return sorted(unwanted) + old_pages

    async def _folders_to_sweep(self) -> list[str]:
        """Returns the folders of all of this attempt's saves, and of those that the last attempt never finished."""
        uris = [f"{self._folder}/{name}" for name in await self._blobs.names(self._folder)]
        listed = {stored.uri for stored in self._retention}
        for folder in map(catalog_log.checkpoints_folder, self._adopted_prefixes):
            for uri in [f"{folder}/{name}" for name in await self._blobs.names(folder)]:
                if uri not in listed and await self._blobs.read(f"{uri}/{CONTENTS}") is None:
                    uris.append(uri)
        return uris

    async def _rewrite(self, checkpoints: list[CheckpointRecord]) -> None:
        """Appends an entry that lists just these checkpoints, and names none of the earlier pages."""
        paged = PagedList().changed(checkpoints, [], next(self._page_names))
        await self._write_pages(paged, PagedList())
        await self._append(paged)
        self._retention = Retention(checkpoints, self._keep)

    async def _write_pages(self, paged: PagedList, before: PagedList) -> list[str]:
        """Writes the pages that are new in `paged`, and returns the addresses of those that neither list needs."""
        folder = pages.folder_of(self.prefix)
        new = [name for name in paged.pages if name not in before.pages]
        for name in new:
            await self._blobs.create(f"{folder}/{name}", checksums.dump(paged.pages[name]))
        names = await self._blobs.names(folder) if new else []
        return [f"{folder}/{name}" for name in names if name not in paged.pages and name not in before.pages]

    async def _append(self, paged: PagedList) -> None:
        """Appends an entry. Raises `RetryableError` if another controller or a later attempt has taken over."""
        while self._log.state.writer == self._writer:
            if await self._log.append(self._entry_of(paged)):
                # A later attempt leaves its mark and then reads, so it has seen this entry, or this sees its mark.
                if await self._blobs.read(attempts.adoption_mark(self.prefix)) is not None:
                    raise RetryableError("a later attempt has taken the checkpoints over")
                self._paged = paged
                return
        self._is_claimed = False
        raise RetryableError("another pod has taken over as the controller")

    async def renew(self) -> None:
        """Appends the same state again, so that a lifecycle rule never finds the newest entry old."""
        async with self._lock:
            if self._is_claimed:
                await self._append(self._paged)

    async def remove(self, uris: Sequence[str]) -> None:
        for uri in uris:
            await self._blobs.remove(uri)

    async def delete(self, uris: Sequence[str]) -> None:
        await self._blobs.delete(uris)

    async def close(self, earlier: Sequence[str], warn: Callable[[str, str], None]) -> None:
        """Deletes what only the last round needed, and what was never finished."""
        async with self._lock:
            if not self._is_claimed:
                self._begin_with(await catalog_log.read_first(self._blobs, [self.prefix, *earlier]) or CatalogEntry())
                return
            await self._drop_damaged(dict(self._reported_damage), warn)
            await self._record_notes()
            if self._has_saves:
                self._bases = {}
                outdated = await self._append_change(None, sweeps=True)
                await asyncio.gather(self.remove(outdated), attempts.mark_ended(self._blobs, self.prefix))
