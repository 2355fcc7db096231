"""A node's own copies of checkpoints: in the shared memory volume as far as there is room, and otherwise on disk.

Each has a folder. The memory of one that is outdated is used again, since fresh pages cost several times the copying.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from ...core import text
from ...core.log import log
from ...core.once import is_first, locked
from ...protocol.file_lists import FileList
from .disk_bound import DiskBound

SHARE = 0.5
"""The copies may take this much of the memory that the volume and the pod's limit leave."""
LEAST_REUSED = 2**20
"""A smaller file's memory is not worth using again."""
OWN_LIST = "files.json"
"""In this file the agent leaves the node's part of a held checkpoint's list of files."""
GATHERED_LIST = "all-files.json"
"""This file has the whole list, once a rank has needed it."""
# So many bytes of files may follow one look at the disk, since a load may fetch thousands of small ones.
_DISK_ALLOWANCE = 2**26
_PREFIX = ".elastic-checkpoints-"
_RETIRED = "retired"
_NEXT_RETIRED = "next-retired"
_ORIGIN = "origin"


@contextlib.contextmanager
def memory_folder(volume: str) -> Iterator[Path | None]:
    """Makes a folder for a node's copies, or gives None if the volume cannot be written.

    The folder is locked while it is in use. So any other that is not locked was left by a dead container, and goes.
    """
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


def _statuses_in(folder: Path) -> dict[Path, os.stat_result]:
    found = {}
    # The agent may retire the folder, and a rank take a file, at any moment.
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        for file in folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                found[file] = file.stat()
    return found


@dataclass
class CopyFolders:
    """The folders of a node's copies, which its agent and all its ranks use at once.

    Each `save` is a save's id, which names its copy. A *retired* copy is outdated, and is kept only for its memory.
    """

    memory: Path | None
    disk: Path
    free_memory: Callable[[], int]
    disk_bound: DiskBound | None = None
    """Only a pod has such a bound."""

    def __post_init__(self) -> None:
        # The retired files are listed once for each new copy.
        self._retired_files: dict[Path, os.stat_result] = {}
        self._retired_listed_for: Path | None = None

    def _folders(self, save: str) -> list[Path]:
        return [root / save for root in (self.memory, self.disk) if root]

    def marks(self, save: str) -> Path:
        """Returns the folder in which the node's ranks note who makes which file."""
        folder = self.disk / save / "marks"
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def find(self, save: str, name: str) -> Path | None:
        return next((folder / name for folder in self._folders(save) if (folder / name).exists()), None)

    def path(self, save: str, name: str) -> Path:
        """Returns the path of a file that should be there. If it is not, opening that path fails."""
        return self.find(save, name) or self.disk / save / name

    def list_path(self, save: str, name: str) -> Path:
        return self.disk / save / "marks" / name

    def keep_list(self, name: str, file_list: FileList) -> None:
        """Replaces the list in one step, since ranks and peers may be reading the last one."""
        file = self.marks(file_list.checkpoint.id) / name
        draft = file.with_suffix(".draft")
        draft.write_text(file_list.to_json())
        draft.replace(file)

    def read_list(self, save: str, name: str) -> FileList | None:
        with contextlib.suppress(FileNotFoundError):
            return FileList.from_json(self.list_path(save, name).read_bytes())
        return None

    def is_in_memory(self, file: Path) -> bool:
        return file.parent.parent == self.memory

    def files(self, save: str) -> dict[str, int]:
        """Returns the size of each whole file by its name. A draft has no suffix."""
        found = (pair for folder in self._folders(save) for pair in _statuses_in(folder).items())
        return {file.name: status.st_size for file, status in found if file.suffix}

    def names(self, save: str) -> list[str]:
        """Returns the names that `files` would, in a tenth of the time."""
        names = []
        for folder in self._folders(save):
            with contextlib.suppress(FileNotFoundError):
                names += os.listdir(folder)
        return [name for name in names if "." in name]

    def _in_memory(self) -> list[os.stat_result]:
        if not self.memory:
            return []
        return [status for folder in self.memory.iterdir() for status in _statuses_in(folder).values()]

    def inodes(self) -> set[int]:
        return {status.st_ino for status in self._in_memory()}

    def create(self, save: str, name: str, size: int, preferred: Collection[int] = ()) -> Path:
        """Makes a file with room for `size` bytes and any content. Of retired files, `preferred` inodes go first."""
        marks = self.marks(save)
        if self.memory and size:
            file = self.memory / save / name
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
        return self._create_on_disk(marks, self.disk / save / name, size)

    def _create_on_disk(self, marks: Path, file: Path, size: int) -> Path:
        if not (self.disk_bound and size):
            file.touch()
            return file
        with locked(marks):
            note = marks / "disk-allowance"
            allowance = int(note.read_text() or 0) if note.exists() else 0
            if size > allowance:
                found = (status for folder in self.disk.iterdir() for status in _statuses_in(folder).values())
                held = sum(status.st_size for status in found if stat.S_ISREG(status.st_mode))
                allowance = min(self.disk_bound.room_for(size, held), size + _DISK_ALLOWANCE)
            note.write_text(str(allowance - size))
            with open(file, "ab") as opened:
                # The next look at the disk must count it, though it is not written yet.
                os.posix_fallocate(opened.fileno(), 0, size)
        return file

    @contextlib.contextmanager
    def receiving(self, save: str, name: str, size: int) -> Iterator[Path]:
        """Gives a draft to write, which gets its name only when the block has succeeded."""
        draft = self.create(save, uuid.uuid4().hex, size)
        try:
            yield draft
            draft.rename(draft.with_name(name))
        finally:
            draft.unlink(missing_ok=True)

    def _reuse(self, file: Path, size: int, preferred: Collection[int]) -> bool:
        if self._retired_listed_for != file.parent:
            self._retired_files = _statuses_in(file.parent.with_name(_RETIRED))
            self._retired_listed_for = file.parent
        if size < LEAST_REUSED:
            return False
        retired = self._retired_files
        fitting = [
            (old_file, status) for old_file, status in list(retired.items()) if abs(status.st_size - size) <= size / 8
        ]
        fitting.sort(key=lambda pair: (pair[1].st_ino not in preferred, abs(pair[1].st_size - size)))
        for old_file, _ in fitting:
            retired.pop(old_file, None)
            with contextlib.suppress(FileNotFoundError):
                old_file.rename(file)
                return True
        return False

    def _usage(self) -> tuple[int, int]:
        """Returns how many bytes the copies hold in memory, and how many they could hold at most."""
        assert self.memory
        held = sum(status.st_size for status in self._in_memory())
        return held, held + min(shutil.disk_usage(self.memory).free, self.free_memory())

    def room(self) -> int:
        """Returns how many bytes the copies may take in memory, with those that they have."""
        return int(SHARE * self._usage()[1]) if self.memory else 0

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

    def drop_unused(self) -> None:
        if self.memory:
            shutil.rmtree(self.memory / _RETIRED, ignore_errors=True)

    def retire(
        self,
        is_needed: Callable[[str], bool],
        kept: int = 1,
        uploading: Collection[str] = (),
        before_end: Callable[[str], None] = lambda _: None,
    ) -> None:
        """Ends the copies that are not needed, unless any is being read. The memory of `kept` goes to later saves."""
        with contextlib.suppress(BlockingIOError, FileNotFoundError), locked(self.disk, fcntl.LOCK_EX | fcntl.LOCK_NB):
            self._take_back_needed(is_needed)
            outdated = [entry.name for entry in self.disk.iterdir() if entry.is_dir() and not is_needed(entry.name)]
            for name in outdated:
                before_end(name)
            if self.memory:
                # An upload that has been given up may still be reading, and must not get a later save's bytes.
                self._keep_for_reuse([name for name in outdated if name not in uploading], kept)
            for name in outdated:
                for folder in self._folders(name):
                    shutil.rmtree(folder, ignore_errors=True)

    def _take_back_needed(self, is_needed: Callable[[str], bool]) -> None:
        """A file that no save has taken yet is intact. The job needs it again if it falls back to that checkpoint."""
        for retired in (self.memory / _RETIRED, self.memory / _NEXT_RETIRED) if self.memory else ():
            with contextlib.suppress(OSError):
                save = os.readlink(retired / _ORIGIN)
                if is_needed(save):
                    self.marks(save)
                    retired.rename(retired.with_name(save))

    def _keep_for_reuse(self, names: list[str], count: int) -> None:
        assert self.memory
        for name in names:
            # A link takes no room, of which the volume may have none.
            with contextlib.suppress(OSError):
                (self.memory / name / _ORIGIN).symlink_to(name)
        # A stored checkpoint of which only the manifests were read has nothing to offer.
        folders = [self.memory / name for name in (_RETIRED, _NEXT_RETIRED, *names)]
        useful = [
            candidate
            for candidate in folders
            if any(file.st_size >= LEAST_REUSED for file in _statuses_in(candidate).values())
        ]
        for place, name in enumerate((_RETIRED, _NEXT_RETIRED)):
            folder = useful[place] if place < min(count, len(useful)) else None
            if folder != self.memory / name:
                shutil.rmtree(self.memory / name, ignore_errors=True)
                if folder:
                    folder.rename(self.memory / name)
