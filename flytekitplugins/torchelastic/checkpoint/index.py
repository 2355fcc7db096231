"""Which of the saves that ranks have made are the checkpoint. Pure."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ..records import Record

FORMAT = 1
FOLDER = "/"
NO_RANK = -1
_SERIES = re.compile(r"(step|epoch|iter|iteration|ckpt|checkpoint)[-_=.]?\d+", re.IGNORECASE)


@dataclass
class Save(Record):
    """One finished call of `save`. A rank's next save to the same slot replaces it."""

    rank: int
    slot: str
    root: str
    files: list[str]
    count: int = 0
    time: float = 0.0


@dataclass
class Index(Record):
    """The checkpoint as it stood when a round began. Of two files with one name, the later save's counts."""

    round: str
    ranks: int
    saves: list[Save] = field(default_factory=list)
    format: int = FORMAT


@dataclass
class Journal(Record):
    """A rank's last two saves to each slot in one round. An empty list is a first save under way."""

    slots: dict[str, list[Save]] = field(default_factory=dict)


def slot_of(file_name: str) -> str:
    """`step-100.pt` and `step-200.pt` are one slot; `model.pt` and `optimizer.pt` are two."""
    return _SERIES.sub(r"\1/", file_name)


def _family(slot: str) -> str:
    return re.sub(r"\d+", "", slot)


def newest(index: Index, journals: Mapping[int, Journal]) -> list[Save]:
    """The index with the round's saves laid over it."""
    families: dict[str, dict[tuple[int, str], list[Save]]] = defaultdict(dict)
    for rank, journal in journals.items():
        for slot, saves in journal.slots.items():
            families[_family(slot)][rank, slot] = saves
    fresh = []
    for family, versions in families.items():
        earlier = [save for save in index.saves if _family(save.slot) == family and 0 <= save.rank < index.ranks]
        fresh += _in_step({(save.rank, save.slot): [] for save in earlier} | versions)
    fresh.sort(key=lambda save: (save.time, -save.rank))
    kept = [save for save in index.saves if not any(_replaces(new, save, index.ranks) for new in fresh)]
    return _visible(kept + fresh)


def _in_step(versions: Mapping[tuple[int, str], list[Save]]) -> list[Save]:
    """Each slot's last save, unless ranks save shards in step and some did not finish their last one."""
    counts = [saves[-1].count if saves else 0 for saves in versions.values()]
    slots = {slot for _, slot in versions}
    # Ranks that save under one plain file name save copies, any of which is whole.
    copies = len(slots) == 1 and not any("/" in slot for slot in slots)
    sharded = len({rank for rank, _ in versions}) > 1 and not copies
    limit = min(counts) if sharded and max(counts) - min(counts) == 1 else max(counts)
    reached = ([save for save in saves if save.count <= limit] for saves in versions.values())
    return [saves[-1] for saves in reached if saves]


def _replaces(new: Save, old: Save, ranks: int) -> bool:
    if old.rank == NO_RANK:
        return new.slot in (old.slot, FOLDER)
    if old.rank >= ranks:
        # The job has shrunk, and this rank will not save again.
        return _family(new.slot) == _family(old.slot)
    return (new.rank, new.slot) == (old.rank, old.slot)


def _visible(saves: list[Save]) -> list[Save]:
    owners = {name: position for position, save in enumerate(saves) for name in save.files}
    return [saves[position] for position in sorted(set(owners.values()))]


def sources(saves: Iterable[Save]) -> dict[str, str]:
    """Each file's name in the checkpoint, and its address in the store."""
    return {name: f"{save.root}/{name}" for save in saves for name in save.files}
