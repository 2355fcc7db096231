"""Files and listings in Flyte's blob store, which may be a local folder."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import functools
import os
import posixpath
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

from flytekit.core.data_persistence import FileAccessProvider

from .log import log
from .retry import remote_call, retrying

_F = TypeVar("_F", bound=Callable)
# s3fs would hold ten parts of 50 MiB for each file. S3 takes up to 10,000 parts.
_PART, _PARTS_AT_ONCE, _MOST_PARTS = 2**23, 3, 9000


def _waiting(operation: str) -> Callable[[_F], _F]:
    """For a method whose first argument is an address, or several."""

    def decorate(method: _F) -> _F:
        @functools.wraps(method)
        def call(self: Blobs, where: str | Sequence[str], *args: Any) -> Any:
            uri = where if isinstance(where, str) else next(iter(where), "")
            if not self._file_access.is_remote(uri):
                return method(self, where, *args)
            return retrying(self._patience)(remote_call(operation, uri)(method), self, where, *args)

        return cast(_F, call)

    return decorate


class Blobs:
    def __init__(self, file_access: FileAccessProvider, patience: float = 0) -> None:
        """`patience` is how long a call waits for a store that is down."""
        self._file_access, self._patience = file_access, patience

    def _fs(self, uri: str, **options: Any) -> Any:
        fs = self._file_access.get_filesystem_for_path(uri, **options)
        # Other processes write here, so a cached listing is a wrong one.
        fs.invalidate_cache()
        return fs

    @_waiting("read")
    def read(self, uri: str) -> bytes | None:
        # To read in parallel, s3fs would first ask for the size.
        options = {"max_concurrency": 1} if uri.startswith("s3://") else {}
        try:
            return self._fs(uri, **options).cat_file(uri)
        except (FileNotFoundError, NotADirectoryError):
            return None

    @_waiting("write")
    def write(self, uri: str, data: bytes | str, mode: str = "overwrite") -> None:
        """Readers see the old content or the new, never a part."""
        fs, content = self._fs(uri), data.encode() if isinstance(data, str) else data
        if self._file_access.is_remote(uri):
            fs.pipe_file(uri, content, **({"mode": mode} if mode == "create" else {}))
            return
        path = self._file_access.strip_file_header(uri)
        draft = Path(path).with_name(f".{uuid.uuid4().hex}")
        fs.pipe_file(str(draft), content)
        try:
            (os.link if mode == "create" else os.replace)(draft, path)
        finally:
            draft.unlink(missing_ok=True)

    def create(self, uri: str, data: bytes) -> bytes | None:
        """Writes an object if it is absent. Otherwise returns what is there. Some stores write regardless."""
        try:
            self.write(uri, data, "create")
        except Exception as error:
            # Each store has its own error for a lost race, and a request that timed out may have arrived.
            if (found := self.read(uri)) is not None:
                return found
            if getattr(error, "errno", None) not in (errno.ENOSYS, errno.ENOTSUP, errno.EPERM):
                raise
            self.write(uri, data)
        return None

    @_waiting("list")
    def names(self, folder: str) -> list[str]:
        """What is directly in a folder, less our own drafts."""
        try:
            paths = self._fs(folder).ls(folder, detail=False)
        except FileNotFoundError:
            return []
        names = (posixpath.basename(path.rstrip("/")) for path in paths)
        return sorted(name for name in names if not name.startswith("."))

    @_waiting("list")
    def sizes(self, folder: str) -> dict[str, int]:
        """Of every file below a folder, by its path from there."""
        fs = self._fs(folder)
        root, found = fs._strip_protocol(folder).rstrip("/") + "/", fs.find(folder, detail=True)
        return {
            path[len(root) :]: found[path]["size"]
            for path in sorted(found)
            if path.startswith(root) and path[-1] != "/"
        }

    @_waiting("upload")
    def put(self, uri: str, path: str) -> None:
        """With little memory, however large the file is."""
        part = max(_PART, os.path.getsize(path) // _MOST_PARTS)
        options = {"chunksize": part, "max_concurrency": _PARTS_AT_ONCE} if uri.startswith("s3://") else {}
        self._fs(uri).put_file(path, uri, **options)

    @_waiting("download")
    def get(self, uri: str, path: str) -> None:
        options = {"max_concurrency": 1} if uri.startswith("s3://") else {}
        self._fs(uri, **options).get_file(uri, path)

    @_waiting("upload")
    def upload(self, uris: Sequence[str], paths: Sequence[str]) -> None:
        # Lists on both sides keep fsspec from reading "[" or "*" in a name as a pattern.
        if paths:
            self._fs(uris[0]).put(list(paths), list(uris))

    @_waiting("download")
    def download(self, uris: Sequence[str], paths: Sequence[str]) -> None:
        if uris:
            self._fs(uris[0]).get(list(uris), list(paths))

    def remove(self, folder: str) -> None:
        """Clean-up, so it neither waits nor fails."""
        try:
            with contextlib.suppress(FileNotFoundError):
                self._fs(folder).rm(folder, recursive=True)
        except Exception as error:
            log.warning("%s was not deleted: %r", folder, error)


class AsyncBlobs(Protocol):
    async def read(self, uri: str) -> bytes | None: ...
    async def create(self, uri: str, data: bytes) -> bytes | None: ...
    async def names(self, folder: str) -> list[str]: ...
    async def sizes(self, folder: str) -> dict[str, int]: ...
    async def remove(self, folder: str) -> None: ...


class ThreadedBlobs:
    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs

    async def read(self, uri: str) -> bytes | None:
        return await asyncio.to_thread(self._blobs.read, uri)

    async def create(self, uri: str, data: bytes) -> bytes | None:
        return await asyncio.to_thread(self._blobs.create, uri, data)

    async def names(self, folder: str) -> list[str]:
        return await asyncio.to_thread(self._blobs.names, folder)

    async def sizes(self, folder: str) -> dict[str, int]:
        return await asyncio.to_thread(self._blobs.sizes, folder)

    async def remove(self, folder: str) -> None:
        await asyncio.to_thread(self._blobs.remove, folder)


@dataclass
class RetryingBlobs:
    blobs: AsyncBlobs
    retrying: Callable[[], Callable]

    async def read(self, uri: str) -> bytes | None:
        return await self.retrying()(self.blobs.read, uri)

    async def create(self, uri: str, data: bytes) -> bytes | None:
        return await self.retrying()(self.blobs.create, uri, data)

    async def names(self, folder: str) -> list[str]:
        return await self.retrying()(self.blobs.names, folder)

    async def sizes(self, folder: str) -> dict[str, int]:
        return await self.retrying()(self.blobs.sizes, folder)

    async def remove(self, folder: str) -> None:
        await self.blobs.remove(folder)
