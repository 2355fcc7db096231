"""The held checkpoints, and which node has which of their files. It makes no request."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from ...core.concurrency import Changes
from ...protocol.file_lists import FileList
from ...protocol.messages import Holding
from ...protocol.records.checkpoints import (
    MOST_HELD,
    MOST_HELD_SERIES,
    CheckpointRecord,
    HeldCheckpoint,
    Lineage,
    newest_of_each_series,
)
from ...protocol.records.nodes import Peer


@dataclass
class Holder:
    """A connected agent, as one that may have files."""

    name: str
    host: str
    machine: str
    port: int | None = None
    """The port is None until the agent has said what it holds. A pod that could not load the task never does."""
    is_leaving: bool = False
    room: int = 0
    """Checkpoints may take so many bytes of its memory."""

    @property
    def peer(self) -> Peer:
        return Peer(self.name, self.host, self.port or 0)


@dataclass(eq=False)
class HeldSave:
    """A checkpoint that is on the nodes and not in the catalog, with where its files are and how far its upload is."""

    file_list: FileList
    """After a takeover, the list is incomplete until nodes have come that have all of the files between them."""
    files: dict[int, set[str]] = field(default_factory=dict)
    """This has the files of each agent that knows of the save. Only `note` and `forget` change it."""
    _copies: collections.Counter[str] = field(default_factory=collections.Counter)
    """This counts the agents that have each file, so that no message costs a look at all files."""
    seconds: float = 0.0
    """This is how long the slowest node took to make its copy."""
    written: dict[int, int] = field(default_factory=dict)
    """This has the bytes that each node's own ranks have written. It is empty after a takeover."""
    most_unique: int = 0
    """At most so many bytes were on any one node alone, when the save became held."""
    was_copied: bool = False
    """Whether it has been copied at some time since the round began. The loss of a node does not undo that."""
    is_in_use: bool = False
    """Whether the round has begun with it, or `get_checkpoint` has returned it."""
    needs_new_id: bool = False
    """Whether another upload may have begun under the save's own id."""
    address: str = ""
    uploaded: set[str] = field(default_factory=set)
    error: str = ""

    @property
    def checkpoint(self) -> CheckpointRecord:
        return self.file_list.checkpoint

    @property
    def id(self) -> str:
        return self.checkpoint.id

    @property
    def series(self) -> str | None:
        return self.checkpoint.series

    def note(self, agent: int, names: Iterable[str]) -> None:
        """Notes that the agent now has these files, and no others."""
        self.forget(agent)
        self.files[agent] = self.file_list.files.keys() & names
        self._copies.update(self.files[agent])

    def forget(self, agent: int) -> None:
        for name in self.files.pop(agent, ()):
            self._copies[name] -= 1
            if not self._copies[name]:
                self._copies.pop(name)

    @property
    def missing(self) -> set[str]:
        """The files that no node has."""
        files = self.file_list.files
        return set() if len(self._copies) == len(files) else files.keys() - self._copies.keys()

    def only_on(self, agents: Iterable[int]) -> set[str]:
        """Returns the files that these agents have, and no other."""
        counts = collections.Counter(name for agent in agents for name in self.files.get(agent, ()))
        return {name for name, count in counts.items() if count == self._copies[name]}

    def size_of(self, names: Iterable[str]) -> int:
        return sum(map(self.file_list.files.__getitem__, names))

    @property
    def is_whole(self) -> bool:
        return self.file_list.is_complete and self.missing <= self.uploaded

    @property
    def is_copied(self) -> bool:
        """Whether each of its files is on two nodes or more."""
        return len(self._copies) == self.file_list.file_count and 1 not in self._copies.values()


class Holdings:
    """The state that the parts of this package share. Whoever changes it notifies `changes`."""

    def __init__(self, lineage: Lineage, stores_every_save: bool) -> None:
        self.changes = Changes()
        self.holders: dict[int, Holder] = {}
        self.saves: list[HeldSave] = []
        """The ranks know of these, and the oldest is first."""
        self.backups: list[HeldSave] = []
        """Newer saves have replaced these. They are kept for the loss of a node, as they are or are being copied."""
        self.copying: HeldSave | None = None
        self.stored_and_copied: dict[str | None, str] = {}
        """This has, by series, a stored save that was copied, until a newer one is copied or stored."""
        self.stores_every_save = stores_every_save
        self.lineage = lineage
        self.is_inheriting = bool(lineage.round_id)
        """Until its first round, a controller that has taken over learns of saves from the agents."""

    def _oldest_first(self, saves: Iterable[HeldSave]) -> list[HeldSave]:
        return sorted(saves, key=lambda save: self.lineage.position(save.id) or 0)

    @property
    def all_saves(self) -> list[HeldSave]:
        return self._oldest_first([*self.backups, *self.saves])

    def find(self, save: str) -> HeldSave | None:
        return next((held for held in (*self.saves, *self.backups) if held.id == save), None)

    def of_series(self, series: str | None) -> list[HeldSave]:
        return [save for save in self.saves if save.series == series]

    def is_crowded_out(self, series: str | None) -> bool:
        """Whether so many other series have saved since that this one is likely to be finished."""
        latest = dict.fromkeys(save.series for save in reversed(self.saves) if not save.error)
        return series not in list(latest)[: MOST_HELD_SERIES // 2]

    def must_be_stored(self, save: HeldSave) -> bool:
        return self.stores_every_save or save.is_in_use or save.checkpoint.tag is not None

    def worth_keeping(self, candidates: Iterable[HeldSave]) -> list[HeldSave]:
        """Returns those of the candidates that no newer one among them stands in for."""
        saves = list(candidates)
        newest = newest_of_each_series(saves)
        return [save for save in saves if self.must_be_stored(save) or newest[save.series] is save]

    def records(self, saves: Iterable[HeldSave]) -> list[HeldCheckpoint]:
        return [
            HeldCheckpoint(
                save.checkpoint, self.must_be_stored(save), save.address, save.error, save.was_copied and save.is_copied
            )
            for save in saves
        ]

    def reporting(self) -> list[int]:
        """Returns the agents that have said what they hold."""
        return [agent for agent, holder in self.holders.items() if holder.port is not None]

    def leaving(self) -> list[int]:
        return [agent for agent in self.reporting() if self.holders[agent].is_leaving]

    def staying(self) -> list[int]:
        return [agent for agent in self.reporting() if not self.holders[agent].is_leaving]

    def note(self, agent: int, holding: Holding) -> None:
        self.holders[agent].port = holding.port
        self.holders[agent].room = holding.room
        for part in holding.parts if self.is_inheriting else ():
            self._inherit(part)
        for save in self.all_saves:
            if save.id in holding.files:
                save.note(agent, holding.files[save.id])

    def _inherit(self, part: FileList) -> None:
        if known := self.find(part.checkpoint.id):
            known.file_list.add(part)
        elif self.lineage.position(part.checkpoint.id) is not None:
            self.saves = self._oldest_first([*self.saves, HeldSave(part, needs_new_id=True)])

    def remove_holder(self, agent: int) -> None:
        del self.holders[agent]
        for save in self.all_saves:
            save.forget(agent)
        self._restore_needed()

    def drop(self, saves: Collection[HeldSave]) -> None:
        """Takes these saves from the ranks' sight. Those that the loss of a node would call for become backups."""
        self.backups += [save for save in self.saves if save in saves]
        self.saves = [save for save in self.saves if save not in saves]
        self.note_copies()
        self._restore_needed()

    def note_copies(self) -> None:
        """Marks the saves that have become copied, and drops the backups that are needed no more."""
        for save in () if self.stores_every_save else self.all_saves:
            if not save.was_copied and save.is_copied:
                save.was_copied = True
                self.stored_and_copied.pop(save.series, None)
        copied = newest_of_each_series(save for save in self.all_saves if save.was_copied).values()
        self.backups = [save for save in self.backups if save in copied or save is self.copying]

    def _restore_needed(self) -> None:
        """Brings each backup back for which no newer save is whole, so that it can be stored or handed over."""
        whole = newest_of_each_series(save for save in self.all_saves if save.is_whole).values()
        self._restore([save for save in self.backups if save in whole and not save.error])

    def _restore(self, backups: list[HeldSave]) -> None:
        self._remove(backups)
        self.saves = self._oldest_first(self.saves + backups)

    def _remove(self, saves: Collection[HeldSave]) -> None:
        self.saves = [save for save in self.saves if save not in saves]
        self.backups = [save for save in self.backups if save not in saves]

    def note_stored(self, stored: HeldSave) -> None:
        """Forgets the save, and the older ones of its series."""
        oldest_first = self._oldest_first(dict.fromkeys([*self.all_saves, stored]))
        self._remove([save for save in oldest_first[: oldest_first.index(stored) + 1] if save.series == stored.series])
        self.stored_and_copied.pop(stored.series, None)
        if stored.was_copied and not any(save.was_copied and save.series == stored.series for save in self.all_saves):
            self.stored_and_copied[stored.series] = stored.id

    def drop_outdated(self, newest_stored: Callable[[str | None], str]) -> None:
        """Drops inherited saves that the catalog has passed. The last controller may have stored more than it said."""
        if self.is_inheriting:
            self._remove([save for save in self.all_saves if newest_stored(save.series) not in save.file_list.follows])

    def drop_superseded(self) -> None:
        """Drops the saves that newer ones replace. One that is being uploaded stays, unless its series has too many."""
        newest = newest_of_each_series(self.saves).values()
        needed = [save for save in self.saves if save in newest or (self.must_be_stored(save) and not save.error)]
        self.drop([save for save in self.saves if save not in needed and not save.address])
        self.drop([save for save in self.saves if save not in needed and len(self.of_series(save.series)) > MOST_HELD])

    def begin_round(self, round_id: str) -> list[HeldSave]:
        """Voids the saves that are not whole, and returns those that were newer than all that are."""
        lost = [save for save in newest_of_each_series(self.all_saves).values() if not save.is_whole]
        self._remove([save for save in self.all_saves if not save.is_whole])
        saves = self.all_saves
        bases = newest_of_each_series(saves).values()
        for save in saves:
            save.is_in_use = save in bases
            save.was_copied = False
        for save in bases:
            save.error = ""
        self.lineage = Lineage(round_id, [save.id for save in saves])
        self._restore([save for save in bases if save in self.backups])
        self.note_copies()
        return lost
