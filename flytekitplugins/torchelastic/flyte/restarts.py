"""Counts the restarts of a pod's container, by marks in /dev/shm, which lasts as long as the pod does."""

from __future__ import annotations

import contextlib
import hashlib
from pathlib import Path

from ..spec.pod import SHM_PATH


class StartMark:
    def __init__(self, job: str, pod: str) -> None:
        # With hostIPC, other pods share the folder. The files are empty, so a full volume has room for them.
        stem = f".elastic-start-{hashlib.sha256(f'{job} {pod}'.encode()).hexdigest()[:16]}"
        self.restarts = len(list(Path(SHM_PATH).glob(f"{stem}-*")))
        self._file = Path(SHM_PATH, f"{stem}-{self.restarts}")
        with contextlib.suppress(OSError):
            self._file.touch()

    def remove(self) -> None:
        """This container has not crashed."""
        with contextlib.suppress(OSError):
            self._file.unlink()
