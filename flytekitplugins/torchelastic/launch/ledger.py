"""What a job keeps in the blob store, because it must outlive any pod: who owes the verdict, and the history.

_elastic/owner            the id of the one process that may write the verdict
_elastic/<id>.json        the history, as that process knows it
_elastic/pulse            changes for as long as the owner lives
_elastic/waiting/<pod>    the pods that have waited for worker 0
_elastic/ignored          the verdict of a task that raised IgnoreOutputs
"""

from __future__ import annotations

import contextlib
import re
import threading
import time
import uuid

from ..blob import Blobs
from ..records import History

_VERDICT = re.compile(r"outputs\.pb|error(-\w+)?\.pb")


class Superseded(Exception):
    """Another process now owes the job's verdict, or has written it."""


class Ledger:
    """For a job in one process, which has nothing to outlive."""

    is_superseded = False

    def take_over(self) -> History:
        return History()

    def save(self, history: History) -> None:
        pass


class SharedLedger(Ledger):
    def __init__(self, blobs: Blobs, output_prefix: str) -> None:
        self._blobs, self._prefix = blobs, output_prefix.rstrip("/")
        self._id = uuid.uuid4().hex
        self.has_claimed = False

    def _path(self, name: str) -> str:
        return f"{self._prefix}/_elastic/{name}"

    def has_verdict(self) -> bool:
        names = self._blobs.names(self._prefix)
        return any(map(_VERDICT.fullmatch, names)) or self._blobs.read(self._path("ignored")) is not None

    def mark_ignored(self) -> None:
        self._blobs.write(self._path("ignored"), "")

    def owner(self) -> str:
        return (self._blobs.read(self._path("owner")) or b"").decode()

    def is_owner(self) -> bool:
        return self.owner() == self._id

    def history(self) -> History:
        text = self._blobs.read(self._path(f"{owner}.json")) if (owner := self.owner()) else None
        return History.from_json(text) if text else History()

    def take_over(self) -> History:
        history = self.history()
        self._blobs.write(self._path(f"{self._id}.json"), history.to_json())
        self._beat()
        self._blobs.write(self._path("owner"), self._id)
        self.has_claimed, self.is_superseded = True, False
        return history

    def save(self, history: History) -> None:
        if not self.is_owner():
            raise Superseded
        self._blobs.write(self._path(f"{self._id}.json"), history.to_json())

    def pulse(self) -> bytes | None:
        return self._blobs.read(self._path("pulse"))

    def _beat(self) -> None:
        self._blobs.write(self._path("pulse"), uuid.uuid4().hex)

    def keep_pulse(self, interval: float) -> None:
        """Until the process ends, which is after flytekit has uploaded the verdict."""

        def keep() -> None:
            while not self.is_superseded:
                time.sleep(interval)
                # A store that fails for a moment is no reason to end a job.
                with contextlib.suppress(Exception):
                    if self.has_claimed and (not self.is_owner() or self.has_verdict()):
                        self.is_superseded = True
                    else:
                        self._beat()

        threading.Thread(target=keep, name="elastic-pulse", daemon=True).start()

    def sign_in(self, name: str) -> None:
        self._blobs.write(self._path(f"waiting/{name}"), "")

    def signed_in(self) -> list[str]:
        return self._blobs.names(self._path("waiting"))
