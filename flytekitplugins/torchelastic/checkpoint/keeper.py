"""Carries the checkpoint from round to round and from attempt to attempt. One process of a job does this."""

from __future__ import annotations

import os
import threading
import uuid

from ..blob import Blobs
from ..log import log
from .index import Save
from .store import CheckpointStore


class Keeper:
    def __init__(self, blobs: Blobs, prefix: str, previous: str | None, output_prefix: str | None) -> None:
        self._blobs, self._prefix, self._previous = blobs, prefix, previous
        self._store = CheckpointStore(blobs, prefix)
        self._sweeper: threading.Thread | None = None
        # Flyte's output prefixes end in the attempt's number, so an attempt can leave a note for later ones.
        node_prefix, _, attempt = (output_prefix or "").rstrip("/").rpartition("/")
        numbered = attempt.isdigit() and attempt == os.environ.get("FLYTE_ATTEMPT_NUMBER")
        numbers = range(int(attempt), -1, -1) if numbered else ()
        self._notes = [f"{node_prefix}/{number}/_elastic/checkpoint" for number in numbers]

    def adopt(self) -> None:
        """Takes over the last attempt's checkpoint, by reference, so that it survives if this one never saves."""
        if self._store.index() is None:
            self._store.begin_round("adopted", 0, self._store.saves() or self._inherited())
            if self._notes:
                self._blobs.write(self._notes[0], self._prefix)

    def _inherited(self) -> list[Save]:
        if not self._previous:
            return []
        saves = CheckpointStore(self._blobs, self._previous).saves()
        if saves is None:
            # The attempt before this one never got to run.
            earlier = next(filter(None, map(self._blobs.read, self._notes[1:])), None)
            saves = CheckpointStore(self._blobs, earlier.decode()).saves() if earlier else None
        return saves or []

    def begin_round(self, ranks: int) -> str:
        """Returns the id under which the round's workers save."""
        self.wait()
        round_id, saves = uuid.uuid4().hex[:12], self._store.saves() or []
        self._store.begin_round(round_id, ranks, saves)
        self._sweeper = threading.Thread(target=self._sweep, args=(round_id, saves), daemon=True)
        self._sweeper.start()
        return round_id

    def _sweep(self, round_id: str, saves: list[Save]) -> None:
        try:
            self._store.sweep(round_id, saves)
        except Exception as error:
            log.warning("Old checkpoints under %s were not deleted: %s", self._prefix, error)

    def wait(self) -> None:
        if self._sweeper:
            self._sweeper.join()
