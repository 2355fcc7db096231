"""Saves, and the checkpoints that they become."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from ...core.record import Record
from .compile_caches import CompileCache

FORMAT = 4
"""This release stores its checkpoints in this format."""
MOST_HELD = 2
"""The ranks know of at most so many held checkpoints of a series. The nodes may keep two older ones as backups."""
MOST_HELD_SERIES = 8
"""With so many series held, a save in another waits for an upload. Uploads begin early at half as many, so few do."""

NanSearch = list[str] | None
"""The result of a search for NaN in parameters.

It is None if there was no parameter to look at, empty if none has a NaN, and otherwise names the first that has one.
"""


@dataclass(frozen=True)
class SaveHabits(Record):
    """What a series' saves have been like so far. Each checkpoint has it, so that the next save can be judged."""

    pace: float | None = None
    """This is the most steps for each call of `should_stop` between two saves."""
    longest_gap: int = 0
    """This is the most steps between two saves."""
    began_with_nan: bool | None = None
    """This is None until a save has had parameters to look at."""


@dataclass(frozen=True)
class RankSave(Record):
    """One rank's call of `save_checkpoint`."""

    rank: int
    step: int
    tag: str | None = None
    manifest: str = ""
    """This is the name of the rank's manifest in the node's copy. It is empty if the rank has saved nothing."""
    error: str = ""
    """This is why the rank could not make its copy, if it could not."""
    series: str | None = None
    step_read: int | None = None
    """This is the step that the rank has read from a checkpoint, before the round's first save of the series."""
    has_loaded: bool = False
    """Whether the rank has loaded or downloaded a checkpoint of the series. If one has `step_read`, some rank must."""
    habits: SaveHabits = SaveHabits()
    digests: dict[str, str] = field(default_factory=dict)
    """In a job that can resize, these are the digests of the tensors that must be equal on all ranks."""
    with_nan: NanSearch = None
    """This is the rank's own search. It makes one only for a trainer's folder, in which the agent cannot look."""


def save_id(round_id: str, number: int) -> str:
    """Names the round's save of this number: its copy on each node, and the checkpoint that it becomes."""
    return f"{round_id}-{number}"


def number_in_round(save: str, round_id: str) -> int:
    """Returns the save's number in this round, or 0 if it is of another."""
    its_round, _, number = save.rpartition("-")
    return int(number) if its_round == round_id and number.isdecimal() else 0


@dataclass(frozen=True)
class CheckpointRecord(Record):
    """Describes a whole checkpoint, which is either stored or only held."""

    id: str
    """This is the save's id. An upload that is not the first of its save adds a dot and a suffix."""
    step: int
    tag: str | None
    uri: str
    """This is its address in the blob store, and is empty while it is only held."""
    size: int
    ranks: int
    time: float
    series: str | None = None
    habits: SaveHabits = SaveHabits()

    @property
    def is_stored(self) -> bool:
        return bool(self.uri)

    @property
    def save(self) -> str:
        return self.id.partition(".")[0]

    @property
    def label(self) -> str:
        return checkpoint_label(self.step, self.tag, self.series)


@dataclass(frozen=True)
class HeldCheckpoint(Record):
    """A checkpoint that every rank has saved, and that is not in the catalog."""

    checkpoint: CheckpointRecord
    must_be_stored: bool = False
    """Whether a newer one of its series cannot stand in for it."""
    address: str = ""
    """This is where it is being uploaded to."""
    error: str = ""
    """This is why its upload has failed."""
    is_copied: bool = False
    """Whether each of its files is on two nodes or more."""


@dataclass(frozen=True)
class Lineage(Record):
    """The unstored saves that are not void: the latest round's own, and those that it began with."""

    round_id: str = ""
    inherited: list[str] = field(default_factory=list)
    """The oldest save is first."""

    def position(self, save: str) -> int | None:
        """Returns a number that is higher for a newer save, or None for a save that is void."""
        if save in self.inherited:
            return self.inherited.index(save) - len(self.inherited)
        return number_in_round(save, self.round_id) or None


@dataclass(frozen=True)
class Resume(Record):
    """A checkpoint that a round's ranks have read, and the bytes that their nodes fetched for it."""

    save: str
    step: int
    from_peers: int = 0
    from_store: int = 0
    series: str | None = None


@dataclass(frozen=True)
class Fallback(Record):
    """The job has taken a checkpoint of this series from this address. The tag is the one that it asked for."""

    address: str
    series: str | None = None
    tag: str | None = None


@dataclass(frozen=True)
class CatalogEntry(Record):
    """An attempt's checkpoints that are whole."""

    writer: str = ""
    checkpoints: list[CheckpointRecord] = field(default_factory=list)
    """The newest is last. Any that are older than these are in the pages."""
    pages: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    """These ids are in the pages, and count no more."""
    damaged: list[str] = field(default_factory=list)
    """These are the addresses of the latest few that were found damaged, also at a `fallback`."""
    format: int = FORMAT
    fallbacks: list[Fallback] = field(default_factory=list)
    compile_cache: CompileCache | None = None
    """It is named here since a retry reads the catalog anyway."""


def checkpoint_label(step: int | None, tag: str | None, series: str | None) -> str:
    """Returns, for example, "step 5 with tag 'best' in series 'fold-1'"."""
    label = "any step" if step is None else f"step {step}"
    if tag is not None:
        label += f" with tag {tag!r}"
    if series is not None:
        label += f" in series {series!r}"
    return label


class _InSeries(Protocol):
    @property
    def series(self) -> str | None: ...


_C = TypeVar("_C", bound=_InSeries)


def newest_of_each_series(oldest_first: Iterable[_C]) -> dict[str | None, _C]:
    """Returns each series' newest checkpoint. The series that has saved most recently comes last."""
    newest: dict[str | None, _C] = {}
    for checkpoint in oldest_first:
        newest.pop(checkpoint.series, None)
        newest[checkpoint.series] = checkpoint
    return newest
