"""Knows a pod across its container's restarts, by marks in /dev/shm, which lasts as long as the pod does."""

from __future__ import annotations

import contextlib
import hashlib
import os
import uuid
from pathlib import Path

from ...core.machine import SHM_PATH


def _stem(job: str, pod: str) -> str:
    """Returns how the names of this pod's marks begin. With hostIPC, other pods share the folder."""
    return f".elastic-start-{hashlib.sha256(f'{job} {pod}'.encode()).hexdigest()[:16]}"


def marks_of(job: str, pod: str) -> list[Path]:
    return list(Path(SHM_PATH).glob(f"{_stem(job, pod)}*"))


class StartMark:
    """Marks one start of the container. `restarts` counts the marks that earlier ones have left by crashing."""

    def __init__(self, job: str, pod: str) -> None:
        self._id_link = Path(SHM_PATH, _stem(job, pod))
        self.restarts = len(set(marks_of(job, pod)) - {self._id_link})
        self.pod_id = uuid.uuid4().hex
        """This stays the same until the pod is replaced, unlike its name, which the replacement has too."""
        with contextlib.suppress(OSError):
            self._id_link.symlink_to(self.pod_id)
        with contextlib.suppress(OSError):
            self.pod_id = os.readlink(self._id_link)
        # Neither a link nor an empty file takes room, of which the volume may have none.
        self._file = Path(SHM_PATH, f"{_stem(job, pod)}-{self.restarts}")
        with contextlib.suppress(OSError):
            self._file.touch()

    def remove(self) -> None:
        """Removes the mark, so that this container's end does not count as a crash."""
        with contextlib.suppress(OSError):
            self._file.unlink()

    def forget_pod(self) -> None:
        with contextlib.suppress(OSError):
            self._id_link.unlink()
