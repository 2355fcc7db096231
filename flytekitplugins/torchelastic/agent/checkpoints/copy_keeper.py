"""The agent's work on the node's copies of checkpoints: it lists, uploads, fetches and retires them."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol, TypeVar

from ...checkpoint.save import nan
from ...checkpoint.tiers.copies import GATHERED_LIST, OWN_LIST, CopyFolders
from ...checkpoint.tiers.neighbours_files import NeighboursFiles
from ...core.log import log
from ...protocol.file_lists import FileList
from ...protocol.messages import Fetch, Fetched, Peers, Settled, Upload
from ...protocol.records.checkpoints import NanSearch, number_in_round
from ...protocol.settings import Settings
from ...storage import checksums
from ...storage.blobs import Blobs
from ...storage.clients import files_at_once
from ...storage.retry import retrying
from .fetching import FileFetcher
from .peer_server import PeerServer

_T = TypeVar("_T")
_CHECKSUMS_AT_ONCE = 4


class FinishedCopy(NamedTuple):
    """What the agent has found in the node's copy of a save. The fields are those of `Copied`."""

    files: dict[str, int]
    checksums: dict[str, str]
    with_nan: NanSearch


class CopyKeeper(Protocol):
    """Does the work on the node's copies that `NodeSaves` asks for. The simulator supplies a stand-in with no files."""

    @property
    def port(self) -> int:
        """The port at which the copies are served to peers."""

    def admit(self, token: str) -> None:
        """Serves the copies to those who know this token."""

    async def finish(self, save: str, parameters: list[nan.ParameterSpan]) -> FinishedCopy:
        """Takes the checksums of a save that all the node's ranks have written, and looks for NaN in its parameters."""

    async def keep_list(self, part: FileList, differing: list[str]) -> None:
        """Leaves the node's part of a list for its ranks and its peers, and deletes the files that differ from it."""

    async def gathered_list(self, save: str) -> FileList | None:
        """Returns the whole list, if a rank has put that together from the nodes' parts."""

    async def room(self) -> int:
        """Returns how many bytes the copies may take in memory, or 0 in a job that copies nothing to neighbours."""

    async def files(self, save: str) -> list[str]: ...
    async def retire(self, settled: Settled) -> None:
        """Gives up the copies that are not needed any more."""

    async def upload(self, order: Upload) -> list[str]:
        """Uploads the order's files, and returns those of which the node has no intact copy."""

    async def fetch(self, order: Fetch, peers: Peers) -> Fetched:
        """Fetches the order's files from these peers, as far as it can."""


class RealCopyKeeper:
    """The `CopyKeeper` of a real node. It works on the node's `CopyFolders`, and always in threads."""

    def __init__(self, copies: CopyFolders, blobs: Blobs, settings: Settings) -> None:
        self._copies = copies
        self._blobs = blobs
        self._settings = settings
        self.server = PeerServer(copies, settings.is_on_one_machine) if settings.max_nodes > 1 else None
        # Uploads do not take the event loop's own threads, which the job state needs meanwhile.
        self._upload_threads = ThreadPoolExecutor(files_at_once(), "elastic-upload")
        self._neighbours_files = NeighboursFiles(copies)
        self._fetcher = FileFetcher(copies, self._neighbours_files)
        self._round_id = ""
        # There is only one, so that copies are listed and removed in the order that was asked for.
        self._copies_thread = ThreadPoolExecutor(1, "elastic-copies")
        self._uploading: list[str] = []
        """This has the save of each file that a thread is uploading."""

    @property
    def port(self) -> int:
        return self.server.port if self.server else 0

    def admit(self, token: str) -> None:
        if self.server:
            self.server.token = token

    async def _in_order(self, function: Callable[..., _T], *arguments: Any) -> _T:
        return await asyncio.get_running_loop().run_in_executor(self._copies_thread, function, *arguments)

    async def finish(self, save: str, parameters: list[nan.ParameterSpan]) -> FinishedCopy:
        return await self._in_order(self._finish, save, parameters)

    def _finish(self, save: str, parameters: list[nan.ParameterSpan]) -> FinishedCopy:
        self._copies.drop_unused()
        files = self._copies.files(save)

        def examine(name: str) -> tuple[str, list[nan.ParameterSpan]]:
            return nan.checksum_and_find_nan(
                self._copies.path(save, name), [span for span in parameters if span.file == name]
            )

        with ThreadPoolExecutor(_CHECKSUMS_AT_ONCE, "elastic-checksum") as pool:
            found = dict(zip(files, pool.map(examine, files), strict=True))
        sums = {name: checksum for name, (checksum, _) in found.items()}
        spans_with_nan = {name: spans for name, (_, spans) in found.items()}
        with_nan = [span.name for span in parameters if span in spans_with_nan.get(span.file, ())]
        return FinishedCopy(files, sums, with_nan[:1] if parameters else None)

    async def room(self) -> int:
        has_neighbours = self.server and self._settings.upload_interval is not None
        return await self._in_order(self._copies.room) if has_neighbours else 0

    async def files(self, save: str) -> list[str]:
        return await self._in_order(self._copies.names, save)

    async def keep_list(self, part: FileList, differing: list[str]) -> None:
        def keep() -> None:
            for name in differing:
                self._copies.path(part.checkpoint.id, name).unlink()
            self._copies.keep_list(OWN_LIST, part)

        # With a full disk, the ranks wait for the list in the blob store.
        with contextlib.suppress(OSError):
            await self._in_order(keep)

    async def gathered_list(self, save: str) -> FileList | None:
        return await self._in_order(self._copies.read_list, save, GATHERED_LIST)

    async def retire(self, settled: Settled) -> None:
        try:
            await self._in_order(self._retire, settled)
        except OSError as error:
            log.warning("An outdated copy of a checkpoint was not removed: %s", error)

    def _retire(self, settled: Settled) -> None:
        if settled.round_id != self._round_id:
            # The next round may have other shards, or no neighbour.
            self._round_id = settled.round_id
            self._neighbours_files.expect({})
        # Between two saves, both an upload and a copy may end. Later saves will need the memory of both again.
        self._copies.retire(
            lambda save: settled.needs(save) or save in self._fetcher.busy,
            1 if self._settings.upload_interval is None else 2,
            self._uploading,
            self._take_back,
        )

    def _take_back(self, save: str) -> None:
        may_reuse = number_in_round(save, self._round_id) > 0 and save not in self._uploading
        self._neighbours_files.take_back(save, may_reuse)

    def _put(self, order: Upload, name: str, is_given_up: threading.Event) -> bool:
        """Uploads one file, and returns whether the node had an intact copy of it."""
        self._uploading.append(order.save)
        try:
            if (path := self._copies.find(order.save, name)) is None:
                return False
            self._blobs.put(f"{order.uri}/{name}", str(path), lambda: not is_given_up.is_set())
            return checksums.of_file(path) == order.checksums[name]
        finally:
            self._uploading.remove(order.save)

    async def upload(self, order: Upload) -> list[str]:
        names = iter(order.checksums)
        lacking = []
        is_given_up = threading.Event()

        async def put_in_thread(name: str) -> bool:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._upload_threads, self._put, order, name, is_given_up)

        async def stream() -> None:
            for name in names:
                if not await retrying(put_in_thread, self._settings.blob_patience)(name):
                    lacking.append(name)

        streams = [asyncio.ensure_future(stream()) for _ in range(files_at_once())]
        try:
            await asyncio.gather(*streams)
        finally:
            is_given_up.set()
            for task in streams:
                task.cancel()
        return lacking

    async def fetch(self, order: Fetch, peers: Peers) -> Fetched:
        return await self._fetcher.fetch(order, peers)

    def close(self) -> None:
        self._upload_threads.shutdown(wait=False, cancel_futures=True)
        self._fetcher.close()
        self._copies_thread.shutdown()
        if self.server:
            self.server.close()
