"""What s3fs, gcsfs and adlfs must be told, so that they move files quickly and in bounded memory."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import Any

import fsspec
from fsspec.asyn import reset_lock
from fsspec.callbacks import Callback
from fsspec.utils import get_protocol

_MIB = 2**20
FILES_AT_ONCE = 16
"""How many threads should move files. Each waits for its share of the memory."""
_CONNECTIONS = 32
MEMORY = 96 * _MIB
"""For the data of all of a process's transfers together. The HTTP clients copy it, and so hold twice as much."""
_FILES_MEMORY = MEMORY // 2
_S3_PART = 8 * _MIB
# S3 takes up to 10,000.
_S3_MOST_PARTS = 9000
_S3_RANGE = 16 * _MIB
_S3_RANGES_AT_ONCE = 6
_S3_LARGEST_STREAM = 256 * _MIB
_GCS_PART = 32 * _MIB
# Its blocks have 4 MiB, but it holds a whole file of up to 64 MiB.
_AZURE_BLOCKS_AT_ONCE = 8
_AZURE = ("abfs", "abfss", "az")
_GCS = ("gs", "gcs")

# An older fsspec would wait for ever in a forked worker, on a thread that only the parent has.
os.register_at_fork(after_in_child=reset_lock)


@dataclass(frozen=True)
class Transfer:
    options: dict[str, Any] = field(default_factory=dict)
    """For `put_file` or `get_file`."""
    memory: int = 0
    """The bytes that the client then holds."""

    @property
    def files_at_once(self) -> int:
        """For a client that moves a list of such files by itself."""
        return min(_CONNECTIONS, MEMORY // max(1, self.memory))


def upload(uri: str, size: int) -> Transfer:
    protocol = get_protocol(uri)
    if protocol == "s3":
        part = max(_S3_PART, size // _S3_MOST_PARTS)
        # s3fs 2024.9, which fsspec's version goes with, drops a last part that is alone in its batch.
        at_once = 1 if fsspec.__version__.startswith("2024") else max(1, _FILES_MEMORY // part)
        options = {"chunksize": part, "max_concurrency": at_once}
    elif protocol in _GCS:
        # It sends one part at a time, and reads the next while it still has the last.
        options = {"chunksize": _GCS_PART}
    elif protocol in _AZURE:
        options = {"max_concurrency": _AZURE_BLOCKS_AT_ONCE}
    else:
        return Transfer()
    return Transfer(options, min(size, _FILES_MEMORY))


def download(uri: str, size: int) -> Transfer:
    protocol = get_protocol(uri)
    if protocol == "s3" and size > _S3_LARGEST_STREAM:
        # It keeps one batch of ranges while it fetches the next.
        return Transfer({"chunksize": _S3_RANGE, "max_concurrency": _S3_RANGES_AT_ONCE}, MEMORY)
    if protocol in _GCS:
        # With headers, every version streams to the file. Otherwise some read 128 MiB ahead.
        return Transfer({"headers": {}})
    if protocol in _AZURE:
        return Transfer({"max_concurrency": _AZURE_BLOCKS_AT_ONCE}, min(size, _FILES_MEMORY))
    return Transfer()


def s3_settings(flytekits: Any) -> dict[str, Any]:
    """botocore would keep to 10 connections, and s3fs would ask for the size before each read."""
    connections = {"max_pool_connections": _CONNECTIONS}
    return {"max_concurrency": 1, "config_kwargs": flytekits.config_kwargs | connections}


def delete(fs: Any, uri: str) -> None:
    """So that a refusal shows. An older adlfs has no `rm_file`."""
    if get_protocol(uri) in _AZURE:
        fs.rm(uri, expand_path=False)
    else:
        fs.rm_file(uri)


def delete_permission(uri: str) -> str:
    protocol = get_protocol(uri)
    if protocol == "s3":
        return "s3:DeleteObject"
    if protocol in _GCS:
        return "storage.objects.delete"
    if protocol in _AZURE:
        return "Microsoft.Storage/storageAccounts/blobServices/containers/blobs/delete"
    return "the permission to delete"


class UploadProgress(Callback):
    """A client calls it before a file's first part, and after each."""

    def __init__(self, when_sent: Callable[[], None], is_wanted: Callable[[], bool]) -> None:
        super().__init__()
        self._when_sent = when_sent
        self._is_wanted = is_wanted

    def call(self, *_: object, **__: object) -> None:
        if not self._is_wanted():
            raise CancelledError
        if self.value == self.size:
            self._when_sent()


class DownloadProgress(Callback):
    def __init__(self, count_bytes: Callable[[int], None]) -> None:
        super().__init__()
        self._count_bytes = count_bytes
        self._counted = 0

    def call(self, *_: object, **__: object) -> None:
        self._count_bytes(self.value - self._counted)
        self._counted = self.value


class _Memory:
    def __init__(self) -> None:
        self._free = MEMORY
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def taking(self, size: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._free >= size)
            self._free -= size
        try:
            yield
        finally:
            with self._changed:
                self._free += size
                self._changed.notify_all()


@functools.cache
def _memory_of(pid: int) -> _Memory:
    """A forked process has none of its parent's transfers."""
    return _Memory()


def memory_for(transfer: Transfer) -> contextlib.AbstractContextManager[None]:
    return _memory_of(os.getpid()).taking(transfer.memory)
