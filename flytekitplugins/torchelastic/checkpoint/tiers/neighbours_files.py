"""The files that a node keeps for its neighbour. They lie in its own copies, and only ever in memory.

Their memory goes from one save to the next, as that of the ranks' files does. The two are kept apart, since the ranks
have their own files mapped.
"""

from __future__ import annotations

import collections
import contextlib
import threading
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

from .copies import LEAST_REUSED, CopyFolders

_OUTDATED = "outdated-of-neighbour"


class NeighboursFiles:
    """Makes those files, and takes them back when their save is retired. Only the agent has one."""

    def __init__(self, copies: CopyFolders) -> None:
        self._copies = copies
        self._lock = threading.Lock()
        self._in_use: dict[str, list[Path]] = collections.defaultdict(list)
        """This has the large files of each save."""
        self._outdated: dict[int, list[Path]] = collections.defaultdict(list)
        """These await their next use, and are listed by their size in units of `LEAST_REUSED`."""

    def expect(self, sizes: Mapping[str, int]) -> None:
        """Frees the memory of the outdated files that are of no use for files of these sizes."""
        with self._lock:
            for units in self._outdated.keys() - {size // LEAST_REUSED for size in sizes.values()}:
                for file in self._outdated.pop(units):
                    file.unlink(missing_ok=True)

    @contextlib.contextmanager
    def receiving(self, save: str, name: str, size: int) -> Iterator[Path]:
        """Gives a draft to write, which gets its name only when the block has succeeded."""
        assert self._copies.memory
        draft = self._copies.memory / save / uuid.uuid4().hex
        draft.parent.mkdir(exist_ok=True)
        with self._lock:
            if fitting := self._outdated.get(size // LEAST_REUSED):
                fitting.pop().rename(draft)
        try:
            yield draft
            file = draft.rename(draft.with_name(name))
        finally:
            draft.unlink(missing_ok=True)
        if size >= LEAST_REUSED:
            with self._lock:
                self._in_use[save].append(file)

    def take_back(self, save: str, may_reuse: bool) -> None:
        """Forgets the files of an outdated copy, or with `may_reuse`, takes them out of it."""
        with self._lock:
            files = self._in_use.pop(save, [])
            for file in files if may_reuse else ():
                folder = file.parent.with_name(_OUTDATED)
                folder.mkdir(exist_ok=True)
                # A rank deletes a file that it finds damaged.
                with contextlib.suppress(FileNotFoundError):
                    moved = file.rename(folder / uuid.uuid4().hex)
                    self._outdated[moved.stat().st_size // LEAST_REUSED].append(moved)
