"""Carries the checkpoint from round to round and from attempt to attempt. Only the controller does this."""

from __future__ import annotations

import os
import uuid
from concurrent.futures import ThreadPoolExecutor

from ...core.blobs import Blobs
from ...core.log import log
from ...core.retry import is_refusal
from .index import Index, Save
from .store import CheckpointStore

_ADOPTED = "adopted"


class CheckpointManager:
    def __init__(self, blobs: Blobs, prefix: str, previous: str | None, output_prefix: str | None) -> None:
        self._blobs, self._prefix, self._previous = blobs, prefix, previous
        self._store = CheckpointStore(blobs, prefix)
        self._index: Index | None = None
        self._has_left_note = False
        self._sweeper = ThreadPoolExecutor(1, "elastic-sweep")
        # Flyte's output prefixes end in the attempt's number, so an attempt can leave a note for later ones.
        node_prefix, _, attempt = (output_prefix or "").rstrip("/").rpartition("/")
        numbered = attempt.isdigit() and attempt == os.environ.get("FLYTE_ATTEMPT_NUMBER")
        numbers = range(int(attempt), -1, -1) if numbered else ()
        self._notes = [f"{node_prefix}/{number}/_elastic/checkpoint" for number in numbers]

    def _inherited(self) -> list[Save]:
        """The last attempt's checkpoint is taken over by reference, so that it survives if this one never saves."""
        if not self._previous:
            return []
        saves = CheckpointStore(self._blobs, self._previous).saves()
        if saves is None:
            # The attempt before this one never got to run.
            earlier = next(filter(None, map(self._blobs.read, self._notes[1:])), None)
            saves = CheckpointStore(self._blobs, earlier.decode()).saves() if earlier else None
        return saves or []

    def adopt(self) -> None:
        """At once, so that the checkpoint is passed on even if this attempt never gets to a round."""
        if self._previous and self._store.index() is None:
            self._store.create_index(Index(_ADOPTED, 0, self._inherited()))
            self._leave_note()

    def _leave_note(self) -> None:
        if self._notes and not self._has_left_note:
            self._blobs.create(self._notes[0], self._prefix.encode())
            self._has_left_note = True

    def next_index(self, ranks: int) -> Index:
        """The checkpoint that a round would start from, and a new id under which its workers would save."""
        self._index = self._index or self._store.index()
        saves = self._store.saves(self._index) or []
        if not (self._index or saves) or (self._index and self._index.round == _ADOPTED and saves == self._index.saves):
            # The last attempt may have gone on saving since.
            saves = self._inherited() or saves
        return Index(uuid.uuid4().hex[:12], ranks, saves)

    def begin_round(self, index: Index) -> Index:
        before = self._index
        try:
            self._store.begin_round(index)
        except Exception as error:
            # On GCS, overwriting takes the permission to delete, which a task that never saves need not have.
            if not (before and is_refusal(error) and index.saves == before.saves):
                raise
            index = before
        self._leave_note()
        self._index = index
        self._sweeper.submit(self._sweep, index)
        return index

    def _sweep(self, index: Index) -> None:
        try:
            self._store.sweep(index.round, index.saves)
        except Exception as error:
            log.warning("Old checkpoints under %s were not deleted: %s", self._prefix, error)

    def close(self, succeeded: bool) -> None:
        """A success leaves one copy of the checkpoint."""
        if succeeded and self._index and (index := self.next_index(0)).saves != self._index.saves:
            self.begin_round(index)
        self._sweeper.shutdown()
