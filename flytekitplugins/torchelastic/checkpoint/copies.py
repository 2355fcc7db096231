"""A node's own copies of checkpoints: in the shared memory volume as far as there is room, and otherwise on disk.

Each has a folder. The memory of one that is outdated is used again, since fresh pages cost several times the copying.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..core import text
from ..core.log import log
from ..core.once import is_first, locked

SHARE = 0.5
LEAST_REUSED = 2**20
_PREFIX = ".elastic-checkpoints-"
_SPARE = "spare"


@contextlib.contextmanager
def memory_folder(volume: str) -> Iterator[Path | None]:
    """It is locked while in use, so any other that is not was left by a container that has died."""
    if not os.access(volume, os.W_OK):
        yield None
        return
    with locked(volume):
        for other in Path(volume).glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError), locked(other, fcntl.LOCK_EX | fcntl.LOCK_NB):
                shutil.rmtree(other)
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=volume))
        lock = contextlib.ExitStack()
        lock.enter_context(locked(folder))
    with lock:
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _files(folder: Path) -> dict[Path, os.stat_result]:
    found = {}
    for file in folder.glob("*"):
        with contextlib.suppress(FileNotFoundError):
            found[file] = file.stat()
    return found


@dataclass
class CheckpointCopies:
    memory: Path | None
    disk: Path
    free_memory: Callable[[], int]

    def __post_init__(self) -> None:
        # Listed once for each copy.
        self._spare_files: dict[Path, os.stat_result] = {}
        self._spare_listed_for: Path | None = None

    def _folders(self, checkpoint: str) -> list[Path]:
        return [root / checkpoint for root in (self.memory, self.disk) if root]

    def marks(self, checkpoint: str) -> Path:
        """Where the node's ranks note who makes which file."""
        folder = self.disk / checkpoint / "marks"
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def find(self, checkpoint: str, name: str) -> Path | None:
        return next((each / name for each in self._folders(checkpoint) if (each / name).exists()), None)

    def is_in_memory(self, file: Path) -> bool:
        return file.parent.parent == self.memory

    def files(self, checkpoint: str) -> dict[str, int]:
        found = (each for folder in self._folders(checkpoint) for each in _files(folder).items())
        return {file.name: status.st_size for file, status in found if file.suffix}

    def _in_memory(self) -> list[os.stat_result]:
        if not self.memory:
            return []
        return [status for folder in self.memory.iterdir() for status in _files(folder).values()]

    def inodes(self) -> set[int]:
        return {each.st_ino for each in self._in_memory()}

    def create(self, checkpoint: str, name: str, size: int, preferred: Collection[int] = ()) -> Path:
        """A file with room for `size` bytes and any content. Of the spare ones, the `preferred` inodes go first."""
        marks = self.marks(checkpoint)
        if self.memory and size:
            file = self.memory / checkpoint / name
            file.parent.mkdir(exist_ok=True)
            if self._reuse(file, size, preferred) or self._reserve(marks, size):
                try:
                    with open(file, "ab") as opened:
                        # A mapped page that the volume cannot give would be a bus error.
                        start = min(opened.tell(), size - 1)
                        os.posix_fallocate(opened.fileno(), start, size - start)
                    return file
                except OSError:
                    file.unlink(missing_ok=True)
            if is_first(self.disk, "spilled"):
                held, room = self._usage()
                log.warning(
                    "Checkpoints may take %d%% of the %s that %s and the memory limit leave. They hold %s, so a file "
                    "of %s and any more go to the local disk, which is slower. Raise dshm_size_limit or the memory.",
                    *(100 * SHARE, text.size(room), self.memory.parent, text.size(held), text.size(size)),
                )
        file = self.disk / checkpoint / name
        file.touch()
        return file

    def _reuse(self, file: Path, size: int, preferred: Collection[int]) -> bool:
        if self._spare_listed_for != file.parent:
            self._spare_files = _files(file.parent.with_name(_SPARE))
            self._spare_listed_for = file.parent
        if size < LEAST_REUSED:
            return False
        spare = self._spare_files
        fitting = [(each, status) for each, status in list(spare.items()) if abs(status.st_size - size) <= size / 8]
        fitting.sort(key=lambda pair: (pair[1].st_ino not in preferred, abs(pair[1].st_size - size)))
        for each, _ in fitting:
            spare.pop(each, None)
            with contextlib.suppress(FileNotFoundError):
                each.rename(file)
                return True
        return False

    def _usage(self) -> tuple[int, int]:
        """What the copies hold, and what they could hold at most."""
        assert self.memory
        held = sum(each.st_size for each in self._in_memory())
        return held, held + min(shutil.disk_usage(self.memory).free, self.free_memory())

    def _reserve(self, marks: Path, size: int) -> bool:
        with locked(marks):
            file = marks / "allowance"
            if file.exists():
                allowance = int(file.read_text() or 0)
            else:
                held, room = self._usage()
                allowance = int(SHARE * room) - held
            file.write_text(str(allowance - size if size <= allowance else allowance))
        return size <= allowance

    def in_use(self) -> contextlib.AbstractContextManager:
        """Keeps the copies from being retired."""
        self.disk.mkdir(parents=True, exist_ok=True)
        return locked(self.disk, fcntl.LOCK_SH)

    def drop_spare(self) -> None:
        if self.memory:
            shutil.rmtree(self.memory / _SPARE, ignore_errors=True)

    def retire(self, but: Collection[str]) -> None:
        """Ends all other copies, unless one is being read."""
        with contextlib.suppress(BlockingIOError, FileNotFoundError), locked(self.disk, fcntl.LOCK_EX | fcntl.LOCK_NB):
            for name in [each.name for each in self.disk.iterdir() if each.is_dir() and each.name not in but]:
                if self.memory and (self.memory / name).exists():
                    self.drop_spare()
                    (self.memory / name).rename(self.memory / _SPARE)
                shutil.rmtree(self.disk / name, ignore_errors=True)
