"""Offers what this node has compiled to the job, and gives a new node what the job has compiled.

Nothing here may fail a round. Without a cache, a worker only compiles for itself.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from ...checkpoint.tiers.peers import PeerFiles
from ...core import text
from ...core.concurrency import Changes, first
from ...core.log import log, say_once
from ...protocol.messages import Compiled, LastOffer, Message, Peers
from ...protocol.records.compile_caches import CompileCache, folder_in_store
from ...storage import checksums
from ...storage.blobs import Blobs
from ..checkpoints.peer_server import COMPILED, PeerServer
from . import archive

_FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 30.0
# Large caches take seconds to pack, so they must have stood still for longer.
_BYTES_A_SECOND = 20 * 2**20
# A file's time comes from a coarser clock than ours.
_CLOCK_MARGIN = 1.0
# A round gives its nodes 60 s to start their workers.
_PATIENCE = 20.0


@contextlib.contextmanager
def _never_failing(consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        say_once(f"{consequence}: {text.one_line(error)}")


class CompileCacheKeeper:
    """A pod's part in passing compile caches on. It takes them until its first round, and then offers its own."""

    def __init__(
        self,
        versions: Mapping[str, str],
        environment: Mapping[str, str],
        folder: Path,
        blobs: Blobs,
        prefix: str,
        server: PeerServer | None,
        on_compiled: Callable[[bool], None],
    ) -> None:
        """The archives are kept in `folder`, and stored under `prefix`, which is the attempt's for checkpoints.

        `on_compiled` is told that the job compiles, and whether for the CPU too.
        """
        self._on_compiled = on_compiled
        self._caches = archive.cache_folders(environment)
        self._machine = archive.kind_of_machine(versions)
        self._folder = folder
        self._blobs = blobs
        self._prefix = prefix
        self._server = server
        self._since = time.time() - _CLOCK_MARGIN
        self._changes = Changes()
        self._offered: list[CompileCache] = []
        """The controller has named these, the best first."""
        self._tried: set[CompileCache] = set()
        self._taken_size = 0
        self._is_taking = False
        self._patience = _PATIENCE
        """The node may still wait so many seconds for caches, in all."""
        self._has_run = False
        self._stores = False
        self._packed: list[archive.CacheFile] = []
        self._own: CompileCache | None = None
        self._is_ending = False
        self._send: Callable[[Message], None] = lambda _: None
        self._token = ""

    async def run(self, send: Callable[[Message], None], token: str) -> None:
        """Does the work of one connection to a controller, until it is cancelled."""
        self._send = send
        self._token = token
        if self._own:
            send(Compiled(self._own))
        await first(self._keep_taking(), self._keep_offering())

    def hear_of(self, caches: list[CompileCache]) -> None:
        self._offered = [cache for cache in caches if cache.machine == self._machine]
        self._changes.notify()

    async def await_warm(self) -> None:
        """Returns once the node has the best of the caches that it has heard of, or has waited long enough."""
        began = time.monotonic()
        await self._changes.until(lambda: not (self._is_taking or self._next_to_take()), self._patience)
        self._patience -= time.monotonic() - began

    async def begin_round(self, stores: bool) -> None:
        """Is called before the workers start. One node of each round `stores` its caches, for a retry."""
        await self.await_warm()
        self._has_run = True
        self._stores = stores
        self._changes.notify()

    def make_last_offer(self) -> None:
        self._is_ending = True
        self._changes.notify()

    # Taking.

    def _next_to_take(self) -> CompileCache | None:
        better = (cache for cache in self._offered if cache.size > self._taken_size and cache not in self._tried)
        return None if self._has_run else next(better, None)

    async def _keep_taking(self) -> None:
        while True:
            await self._changes.until(self._next_to_take)
            cache = self._next_to_take()
            assert cache
            self._is_taking = True
            try:
                with _never_failing("The job's compile caches were not taken, so this node compiles for itself"):
                    await asyncio.to_thread(self._take, cache)
                    await self._new_files()
                self._tried.add(cache)
            finally:
                self._is_taking = False
                self._changes.notify()

    def _take(self, cache: CompileCache) -> None:
        self._folder.mkdir(exist_ok=True)
        file = self._folder / f"taken-{time.monotonic_ns()}"
        try:
            if cache.peer:
                # A blocked port is reported by the ranks, once for the whole job.
                source = PeerFiles(Peers([cache.peer], self._token), lambda *_: None, set())
                if not source.get(COMPILED, cache.checksum, file, cache.size, cache.checksum):
                    return
            else:
                self._blobs.get(cache.uri, str(file), cache.size)
                if checksums.of_file(file) != cache.checksum:
                    raise ValueError(f"{cache.uri} is damaged")
            archive.unpack(file, self._caches)
        finally:
            file.unlink(missing_ok=True)
        self._taken_size = cache.size
        origin = cache.peer.node if cache.peer else "the blob store"
        log.info("Took the job's compile caches (%s) from %s.", text.size(cache.size), origin)

    # Offering.

    async def _keep_offering(self) -> None:
        """Looks often at first and after each change, and offers the files once two looks have found the same."""
        await self._changes.until(lambda: self._has_run or self._is_ending)
        last = self._packed
        pause = _FIRST_PAUSE
        while True:
            await self._changes.until(lambda: self._is_ending, pause)
            is_ending = self._is_ending
            files = await self._new_files()
            if files == last or is_ending:
                pause = min(pause * 1.2, _LONGEST_PAUSE)
                await self._offer(files)
            else:
                pause = _FIRST_PAUSE + sum(file.size for file in files) / _BYTES_A_SECOND
            last = files
            if is_ending:
                self._is_ending = False
                self._send(LastOffer())

    async def _new_files(self) -> list[archive.CacheFile]:
        if files := await asyncio.to_thread(archive.new_files, self._caches, self._since):
            self._on_compiled(archive.has_cpu_kernels(files))
        return files

    async def _offer(self, files: list[archive.CacheFile]) -> None:
        with _never_failing("This node's compile caches were not passed on"):
            # Many a file is only written again in each round.
            if {file[:2] for file in files} - {file[:2] for file in self._packed}:
                self._own = await asyncio.to_thread(self._pack, files)
                self._packed = files
                self._send(Compiled(self._own))
            if self._own and self._stores and not self._own.uri:
                self._own = await asyncio.to_thread(self._store, self._own)
                self._send(Compiled(self._own))

    def _pack(self, files: list[archive.CacheFile]) -> CompileCache:
        self._folder.mkdir(exist_ok=True)
        file = self._folder / f"own-{time.monotonic_ns()}"
        try:
            archive.pack(files, self._caches, file)
            cache = CompileCache(checksums.of_file(file), file.stat().st_size, self._machine)
            file.replace(self._folder / cache.checksum)
        finally:
            file.unlink(missing_ok=True)
        if self._server:
            self._server.compiled = {cache.checksum: self._folder / cache.checksum}
        if self._own and self._own.checksum != cache.checksum:
            (self._folder / self._own.checksum).unlink(missing_ok=True)
        return cache

    def _store(self, cache: CompileCache) -> CompileCache:
        uri = f"{folder_in_store(self._prefix)}/{cache.checksum}.zip"
        self._blobs.put(uri, str(self._folder / cache.checksum))
        return replace(cache, uri=uri)
