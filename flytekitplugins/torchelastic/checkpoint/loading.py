"""`Checkpoint`: a stored one, read from the node's own copy where that has it."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..core import text
from ..core.blobs import Blobs
from ..core.log import log
from ..core.once import is_first, mark_of, once
from ..core.records import StoredCheckpoint
from . import _dcp
from .catalog import CONTENTS, Contents
from .copies import CheckpointCopies
from .manifest import Manifest, merge, read_trailer
from .restoring import Mismatch, Restorer

_STREAMS = 4


@dataclass
class RankStorage:
    """Where a checkpoint is read: in a rank, or else in a process that is on its own."""

    blobs: Blobs
    copies: CheckpointCopies | None = None
    shared: Path | None = None
    """A folder that the node's ranks share for the round."""
    rank: int = 0
    ranks: int = 0
    reads: collections.Counter[str] = field(default_factory=collections.Counter)


class Checkpoint:
    """A checkpoint that is whole in the blob store. `get_checkpoint` gives one."""

    def __init__(self, stored: StoredCheckpoint, storage: RankStorage) -> None:
        self._stored = stored
        self._storage = storage

    @property
    def step(self) -> int:
        return self._stored.step

    @property
    def uri(self) -> str:
        """What `get_checkpoint(fallback=...)` takes."""
        return self._stored.uri

    def __repr__(self) -> str:
        return f"Checkpoint(step={self.step}, uri={self.uri!r})"

    def load(self, state: MutableMapping[str, Any]) -> None:
        """Fills `state` in place, at any world size. It may have only some of the saved keys. An empty one gets all."""
        if not isinstance(state, MutableMapping):
            raise TypeError(
                f"Checkpoint.load: state is of type {type(state).__name__}, not a dict. "
                'For example: checkpoint.load({"model": model})'
            )
        with self._reading("Loaded") as reader:
            restorer = self._restorer(reader, state)
            items = _dcp.items_read(restorer.reads, restorer.manifest.items)
            paths = reader.fetch(chunk.file for item in items.values() for chunk in item.chunks)
            _dcp.read_items(restorer.reads, restorer.targets, items, _spans(paths))
            restorer.finish()
            self._warn([name for name in reader.differing if name in restorer.targets])

    def _restorer(self, reader: _Reader, state: MutableMapping[str, Any]) -> Restorer:
        # Mostly a rank's own manifest is enough, and a large job has hundreds of others.
        own = reader.manifest(own_only=True) if state else Manifest()
        if own.outlines:
            with contextlib.suppress(Mismatch):
                return Restorer(own, state)
        manifest = reader.manifest()
        if not manifest.outlines:
            raise ValueError(f"The checkpoint at {self.uri} is a folder. Use download() to get its files.")
        try:
            return Restorer(manifest, state)
        except Mismatch as error:
            raise ValueError(f"The checkpoint at {self.uri} does not fit this state: {error}.") from None

    def download(self) -> Path:
        """A folder with all ranks' files. The ranks of a node share it, so leave it as it is.

        Of a dict, it is a standard checkpoint of torch.distributed.checkpoint.
        """
        with self._reading("Downloaded") as reader:
            manifest = reader.manifest()
            data = sorted({chunk.file for item in manifest.items.values() for chunk in item.chunks})
            files = manifest.files | dict(zip(data, data, strict=True))

            def fill(folder: Path) -> None:
                reader.copy_out(files, folder)
                if manifest.outlines:
                    spans = _spans({name: folder / name for name in data}, relative=True)
                    _dcp.write_metadata(folder, manifest.items, spans)

            self._warn(reader.differing)
            return self._shared_folder(files, fill)

    def _shared_folder(self, files: Mapping[str, str], fill: Callable[[Path], None]) -> Path:
        root = self._storage.shared or Path(tempfile.mkdtemp(prefix="checkpoint-"))
        key = f"{self.uri} {sorted(files.items())}"
        folder = root / f"checkpoint-{mark_of(root, key).name[:16]}"
        if outside := [name for name in files if os.path.isabs(name) or ".." in name.split("/")]:
            raise ValueError(f"The checkpoint at {self.uri} names a file outside itself: {outside[0]}")

        def make() -> None:
            for parent in {folder, *((folder / name).parent for name in files)}:
                parent.mkdir(parents=True, exist_ok=True)
            fill(folder)

        once(root, key, make, lambda: all((folder / name).exists() for name in files))
        return folder

    @contextlib.contextmanager
    def _reading(self, verb: str) -> Iterator[_Reader]:
        storage = self._storage
        since = time.monotonic()
        with contextlib.ExitStack() as stack:
            copies = storage.copies
            if copies is None:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                copies = CheckpointCopies(memory=None, disk=folder, free_memory=lambda: 0)
            stack.enter_context(copies.in_use())
            reader = _Reader(self._stored, storage, copies)
            yield reader
        if self._speaks(verb):
            size = text.size(self._stored.size)
            fetched = text.size(reader.downloaded)
            log.info(
                "%s the checkpoint of step %d (%s, with %s from the blob store) in %.1f s: %s",
                *(verb, self.step, size, fetched, time.monotonic() - since, self.uri),
            )

    def _speaks(self, topic: str) -> bool:
        """For one rank of each node."""
        reads = self._storage.reads
        key = f"{topic} {self.uri}"
        reads[key] += 1
        return not self._storage.shared or is_first(self._storage.shared, f"{key} {reads[key]}")

    def _warn(self, differing: list[str]) -> None:
        if differing and self._stored.ranks != self._storage.ranks and self._speaks("differing"):
            log.warning(
                "The %d ranks that saved step %d had different values for %s. The world size has changed, so all get "
                "rank 0's.",
                *(self._stored.ranks, self.step, text.listing(differing, 4)),
            )


class LegacyCheckpoint(Checkpoint):
    """The files that `current_context().checkpoint` has saved. Nothing says of which step, so that is 0."""

    def __init__(self, uri: str, files: dict[str, str], storage: RankStorage) -> None:
        super().__init__(StoredCheckpoint("", 0, None, uri, 0, 0, 0), storage)
        self._files = files

    def load(self, state: MutableMapping[str, Any]) -> None:
        raise ValueError(f"The checkpoint at {self.uri} is a folder. Use download() to get its files.")

    def download(self) -> Path:
        files = self._files
        blobs = self._storage.blobs
        return self._shared_folder(
            files, lambda folder: blobs.download(list(files.values()), [str(folder / name) for name in files])
        )


def _spans(paths: Mapping[str, Path], relative: bool = False) -> _dcp.Spans:
    return {
        (name, position): (name if relative else str(path.absolute()), *span)
        for name, path in paths.items()
        for position, span in enumerate(read_trailer(path))
    }


class _Reader:
    def __init__(self, stored: StoredCheckpoint, storage: RankStorage, copies: CheckpointCopies) -> None:
        self._stored = stored
        self._storage = storage
        self._copies = copies
        self.downloaded = 0
        self.differing: list[str] = []

    def _damaged(self, name: str) -> OSError:
        return FileNotFoundError(f"The checkpoint at {self._stored.uri} is damaged: {name} is missing or cut short.")

    @functools.cached_property
    def _contents(self) -> Contents:
        marks = self._copies.marks(self._stored.id)

        def download() -> None:
            if (content := self._storage.blobs.read(f"{self._stored.uri}/{CONTENTS}")) is None:
                raise self._damaged(CONTENTS)
            (marks / CONTENTS).write_bytes(content)

        once(marks, CONTENTS, download, (marks / CONTENTS).exists)
        return Contents.from_json((marks / CONTENTS).read_bytes())

    def manifest(self, own_only: bool = False) -> Manifest:
        """This rank's own values come first if the world size is the same, and otherwise rank 0's."""
        names = self._contents.manifests
        own = [names[self._storage.rank]] if self._stored.ranks == self._storage.ranks else []
        paths = self.fetch(name for name in (own if own_only else own + names) if name)
        manifest, self.differing = merge(Manifest.from_json(path.read_bytes()) for path in paths.values())
        return manifest

    def _local(self, name: str) -> Path | None:
        path = self._copies.find(self._stored.id, name)
        return path if path and path.stat().st_size == self._contents.files[name] else None

    def _download(self, name: str, path: Path) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._storage.blobs.get(f"{self._stored.uri}/{name}", str(path))
            if path.stat().st_size == self._contents.files[name]:
                self.downloaded += self._contents.files[name]
                return
        path.unlink(missing_ok=True)
        raise self._damaged(name)

    def fetch(self, names: Iterable[str]) -> dict[str, Path]:
        """Completes the node's copy as far as these files go."""
        checkpoint = self._stored.id
        unique = list(dict.fromkeys(names))

        def get(name: str) -> Path:
            def download() -> None:
                if not self._local(name):
                    if stale := self._copies.find(checkpoint, name):
                        stale.unlink()
                    draft = self._copies.create(checkpoint, uuid.uuid4().hex, self._contents.files[name])
                    self._download(name, draft)
                    draft.rename(draft.with_name(name))

            once(self._copies.marks(checkpoint), f"download {name}", download, lambda: self._local(name))
            return self._local(name) or get(name)

        with ThreadPoolExecutor(_STREAMS) as pool:
            return dict(zip(unique, pool.map(get, unique), strict=True))

    def copy_out(self, files: Mapping[str, str], folder: Path) -> None:
        """The node's copy is overwritten by a later save, so it cannot be linked to."""

        def copy(path: str, name: str) -> None:
            if local := self._local(name):
                shutil.copyfile(local, folder / path)
            else:
                self._download(name, folder / path)

        with ThreadPoolExecutor(_STREAMS) as pool:
            list(pool.map(copy, files, files.values()))
