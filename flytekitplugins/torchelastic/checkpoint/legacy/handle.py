"""What a worker finds at `current_context().checkpoint`."""

from __future__ import annotations

import hashlib
import io
import os
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

from flytekit.core.checkpointer import Checkpoint, SyncCheckpoint
from flytekit.exceptions.user import FlyteRecoverableException

from ...core.once import once
from .index import FOLDER, Index, Journal, Save, family_of, slot_of, sources
from .store import CheckpointStore

_BYTES_FILE = SyncCheckpoint.TMP_DST_PATH
_T = TypeVar("_T")


class ElasticCheckpoint(Checkpoint):
    """Until a rank saves, it sees the checkpoint as of the round's start, so that all ranks resume from one."""

    def __init__(
        self, store: CheckpointStore, round_id: str, rank: int, shared: Path, index: Index | None = None
    ) -> None:
        self._store, self._round_id, self._rank, self._shared = store, round_id, rank, shared
        self._index, self._journal = index, Journal()
        self._saving = threading.RLock()

    def _sources(self) -> dict[str, str]:
        if any(self._journal.slots.values()):
            return sources(self._store.saves() or [])
        index = self._index or self._store.index()
        return sources(index.saves if index else [])

    def prev_exists(self) -> bool:
        return bool(self._sources())

    def restore(self, path: Path | str | None = None) -> Path | None:
        if path is not None and Path(path).is_file():
            raise ValueError(f"A checkpoint is restored into a folder, and {path} is a file.")
        return self._fetch(lambda files: self._download(files, path))

    def _fetch(self, get: Callable[[dict[str, str]], _T]) -> _T | None:
        files = self._sources()
        while files:
            try:
                return get(files)
            except FileNotFoundError:
                # Another rank may have saved twice meanwhile.
                files, missing = self._sources(), files
                if files == missing:
                    raise
        return None

    def _download(self, files: dict[str, str], path: Path | str | None) -> Path:
        identity = hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:16]
        folder = self._shared / f"checkpoint-{identity}" if path is None else Path(path)
        paths = [os.path.abspath(folder / name) for name in files]
        once(
            self._shared,
            f"{identity} {folder.absolute()}",
            lambda: self._store.blobs.download(list(files.values()), paths),
            still_there=lambda: all(map(os.path.exists, paths)),
        )
        return folder

    def read(self) -> bytes | None:
        return self._fetch(self._read)

    def _read(self, files: dict[str, str]) -> bytes:
        if len(files) > 1 and _BYTES_FILE not in files:
            raise ValueError(f"read() needs a checkpoint of one file, not {sorted(files)[:5]}. Use restore().")
        address = files.get(_BYTES_FILE) or next(iter(files.values()))
        if (content := self._store.blobs.read(address)) is None:
            raise FileNotFoundError(f"The checkpoint's file {address} has been deleted.")
        return content

    def write(self, b: bytes) -> None:
        self.save(io.BytesIO(b))

    def save(self, cp: Any) -> None:
        if isinstance(cp, io.IOBase):
            with tempfile.NamedTemporaryFile(dir=self._shared) as copy:
                shutil.copyfileobj(cast(BinaryIO, cp), copy)
                copy.flush()
                self._commit(_BYTES_FILE, {_BYTES_FILE: copy.name})
        elif not isinstance(cp, str | os.PathLike):
            raise ValueError(
                f"save() takes a path or a binary reader, not {type(cp).__name__}. For bytes, use write()."
            )
        elif os.path.isdir(cp):
            paths = [Path(folder, name) for folder, _, names in os.walk(Path(cp), followlinks=True) for name in names]
            self._commit(FOLDER, {path.relative_to(cp).as_posix(): str(path) for path in paths})
        else:
            name = os.path.basename(cp)
            self._commit(slot_of(name), {name: os.fspath(cp)})

    def _commit(self, slot: str, paths: dict[str, str]) -> None:
        store, slots = self._store, self._journal.slots
        real_paths = [os.path.realpath(path, strict=True) for path in paths.values()]
        root = store.data_folder(self._round_id, uuid.uuid4().hex)
        with self._saving:
            is_first, earlier = slot not in slots, slots.setdefault(slot, [])
            if is_first:
                store.write_journal(self._round_id, self._rank, self._journal)
            store.blobs.upload([f"{root}/{name}" for name in paths], real_paths)
            if slots[slot] is not earlier:
                # A signal handler has saved something newer meanwhile.
                store.blobs.remove(root)
                return
            counts = (save.count for other in slots if family_of(other) == family_of(slot) for save in slots[other])
            slots[slot] = [
                *earlier[-1:],
                Save(self._rank, slot, root, list(paths), max(counts, default=0) + 1, time.time()),
            ]
            store.write_journal(self._round_id, self._rank, self._journal)
            if not store.is_current(self._round_id):
                raise FlyteRecoverableException("The job has gone on without this worker, so its save does not count.")
            for replaced in earlier[:-1]:
                store.blobs.remove(replaced.root)
