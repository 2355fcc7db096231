"""An attempt's checkpoints in the blob store."""

from __future__ import annotations

import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from ...core.blobs import Blobs
from ..attempts import adoption_mark
from ..catalog import check_format
from . import format1, selection
from .index import FORMAT, NO_RANK, Index, Journal, Save, slot_of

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
        check_format(fields["format"], self._prefix, FORMAT)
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
            names = [name for name in self.blobs.sizes(self._prefix) if not name.startswith(f"{_OURS}/")]
            return [Save(NO_RANK, slot_of(name), self._prefix, [name]) for name in names] or None
        if index.format == 1:
            journals = {rank: format1.Journal.from_json(text) for rank, text in self._journal_texts(index).items()}
            return [replace(save, ranks=index.ranks) for save in format1.newest(index, journals)]
        return selection.newest(index, self.journals(index)).saves

    def journals(self, index: Index) -> dict[int, Journal]:
        return {rank: Journal.from_json(text) for rank, text in self._journal_texts(index).items()}

    def ranks_with_journals(self, round_id: str) -> list[int]:
        return [int(name.partition(".")[0]) for name in self.blobs.names(f"{self._root}/journals/{round_id}")]

    def _journal_texts(self, index: Index) -> dict[int, bytes]:
        # Asking for a few journals that may not be there is quicker than listing them first.
        ranks = range(index.ranks) if 0 < index.ranks <= _READERS else self.ranks_with_journals(index.round)
        with ThreadPoolExecutor(_READERS) as pool:
            texts = pool.map(self.blobs.read, [f"{self._root}/journals/{index.round}/{rank}.json" for rank in ranks])
        return {rank: text for rank, text in zip(ranks, texts, strict=True) if text}

    def begin_round(self, index: Index) -> None:
        """Fixes the checkpoint that a round starts from. What earlier rounds write from now on is never read."""
        self.blobs.write(f"{self._root}/index.json", index.to_json())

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
        """Whether neither a later round nor a later attempt has begun from what is here."""
        index = self.index()
        return index is not None and index.round == round_id and self.blobs.read(adoption_mark(self._prefix)) is None


def first_saves(blobs: Blobs, prefixes: Iterable[str]) -> list[Save]:
    """Of the first attempt that got to a round."""
    found = (CheckpointStore(blobs, prefix).saves() for prefix in prefixes)
    return next((saves for saves in found if saves is not None), [])
