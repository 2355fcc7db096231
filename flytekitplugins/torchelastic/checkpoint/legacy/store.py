"""An attempt's checkpoints in the blob store."""

from __future__ import annotations

import json
from concurrent.futures import ThreadPoolExecutor

from ...core.blobs import Blobs
from .index import FORMAT, NO_RANK, Index, Journal, Save, newest, slot_of

_OURS = "_elastic"
_READERS = 16


class CheckpointStore:
    def __init__(self, blobs: Blobs, prefix: str) -> None:
        self.blobs = blobs
        self._prefix = prefix.rstrip("/")
        self._root = f"{self._prefix}/{_OURS}"

    def index(self) -> Index | None:
        text = self.blobs.read(f"{self._root}/index.json")
        if text is None:
            return None
        fields = json.loads(text)
        if fields["format"] > FORMAT:
            raise ValueError(
                f"The checkpoint at {self._prefix} has format {fields['format']}, and this version of "
                f"flytekitplugins-torchelastic reads up to {FORMAT}. Upgrade it."
            )
        return Index.from_dict(fields)

    def data_folder(self, round_id: str, name: str) -> str:
        return f"{self._root}/data/{round_id}.{name}"

    def write_journal(self, round_id: str, rank: int, journal: Journal) -> None:
        self.blobs.write(f"{self._root}/journals/{round_id}/{rank}.json", journal.to_json())

    def saves(self, index: Index | None = None) -> list[Save] | None:
        """The newest complete checkpoint here, or None if no attempt has been here."""
        index = index or self.index()
        if index is None:
            # flytekit's own layout: the files themselves.
            names = [name for name in self.blobs.files(self._prefix) if not name.startswith(f"{_OURS}/")]
            return [Save(NO_RANK, slot_of(name), self._prefix, [name]) for name in names] or None
        folder = f"{self._root}/journals/{index.round}"
        # Asking for a few journals that may not be there is quicker than listing them first.
        names = (
            [f"{rank}.json" for rank in range(index.ranks)] if 0 < index.ranks <= _READERS else self.blobs.names(folder)
        )
        with ThreadPoolExecutor(_READERS) as pool:
            texts = pool.map(self.blobs.read, [f"{folder}/{name}" for name in names])
        found = zip(names, texts, strict=True)
        return newest(index, {int(name.split(".")[0]): Journal.from_json(text) for name, text in found if text})

    def begin_round(self, index: Index) -> None:
        """Fixes the checkpoint that a round starts from. What earlier rounds write from now on is never read."""
        self.blobs.write(f"{self._root}/index.json", index.to_json())

    def create_index(self, index: Index) -> None:
        self.blobs.create(f"{self._root}/index.json", index.to_json().encode())

    def sweep(self, round_id: str, saves: list[Save]) -> None:
        """Deletes what earlier rounds left beside `saves`. It is safe while the round saves."""
        needed = {save.root for save in saves}
        leftovers = [
            f"{self._root}/{part}/{name}"
            for part in ("journals", "data")
            for name in self.blobs.names(f"{self._root}/{part}")
            if name.split(".")[0] != round_id
        ]
        # Asked after the listing, so that nothing in it can belong to a later round.
        if leftovers and self.is_current(round_id):
            for folder in set(leftovers) - needed:
                self.blobs.remove(folder)

    def is_current(self, round_id: str) -> bool:
        index = self.index()
        return index is not None and index.round == round_id
