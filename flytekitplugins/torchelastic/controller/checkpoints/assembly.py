"""Makes one held checkpoint of the nodes' copies.

No rank begins a save until its last one is held or has failed, so there is only ever one save to assemble.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from dataclasses import replace

from ...checkpoint.objects import rank_differences
from ...core import text
from ...core.concurrency import Clock, in_turns
from ...core.log import log
from ...protocol.file_lists import FileList, ranks_by_manifest
from ...protocol.messages import Copied, Holding, Listed, Message, NoMoreSaves, RoundEnded, SaveOutcome
from ...protocol.records.checkpoints import CheckpointRecord, RankSave, SaveHabits, checkpoint_label, save_id
from .holdings import HeldSave, Holdings


def _find_misuse(saves: list[RankSave]) -> str:
    """Returns how the ranks' calls of one save are wrong, or an empty text if they are right."""
    ranks = collections.defaultdict(list)
    for save in saves:
        ranks[checkpoint_label(save.step, save.tag, save.series)].append(save.rank)
    if len(ranks) > 1:
        named = text.listing([f"{label} on {text.ranks(its_ranks)}" for label, its_ranks in ranks.items()])
        what = "series" if len({save.series for save in saves}) > 1 else "steps or tags"
        return f"the ranks named different {what}: {named}"
    steps_read = [save.step_read for save in saves if save.step_read is not None]
    # One rank may load, and pass the values on.
    if steps_read and not any(save.has_loaded for save in saves):
        return (
            f"the task read .step of its checkpoint of {checkpoint_label(steps_read[0], None, saves[0].series)} "
            "without having loaded or downloaded it, so this save would put a fresh model in the trained one's place. "
            "Call checkpoint.load(state)"
        )
    if subject := rank_differences.first_difference(save.digests for save in saves):
        return (
            f"the ranks have different values for {subject}, which may be shards. This job can resize, and nothing "
            f"would then tell which is whose. {rank_differences.ADVICE}"
        )
    return "" if any(save.manifest for save in saves) else "no rank had anything to save"


def _find_failure(name: str, saves: list[RankSave], with_nan: list[str]) -> SaveOutcome | None:
    """Returns why the save cannot become a checkpoint, if it cannot."""
    series = saves[0].series
    if failed := next((save for save in saves if save.error), None):
        problem = f"rank {failed.rank} could not make its copy: {failed.error}".rstrip(".")
        return SaveOutcome(name, series, error=problem, was_held=False)
    # This comes before the comparison of the ranks, since one rank's NaN makes them differ too.
    if with_nan and saves[0].habits.began_with_nan is False:
        return SaveOutcome(
            name, series, error=text.redact(f"{with_nan[0]} has turned NaN"), was_held=False, has_nan=True
        )
    if problem := text.redact(_find_misuse(saves)):
        return SaveOutcome(name, series, error=problem, is_misuse=True, was_held=False)
    return None


def _searches_for_nan(copies: Iterable[Copied]) -> list[list[str]]:
    """Returns what each agent or rank has found that had parameters to look at."""
    found = [names for copy in copies for names in (copy.with_nan, *(save.with_nan for save in copy.saves))]
    return [names for names in found if names is not None]


def _updated_habits(known: SaveHabits, copies: Iterable[Copied]) -> SaveHabits:
    looked_at = _searches_for_nan(copies)
    if known.began_with_nan is None and looked_at:
        return replace(known, began_with_nan=any(looked_at))
    return known


class SaveAssembler:
    """Waits until all of a round's nodes have copied a save, checks it, and gives each node its part of the list.

    `settle` then gets the held save, or the reason why there is none.
    """

    def __init__(
        self,
        holdings: Holdings,
        predecessors: Callable[[str | None], list[str]],
        send: Callable[[int, Message], None],
        settle: Callable[[HeldSave | SaveOutcome], None],
        clock: Clock,
    ) -> None:
        self._holdings = holdings
        self._changes = holdings.changes
        self._predecessors = predecessors
        self._send = send
        self._settle = settle
        self._clock = clock
        self._is_busy = False
        self._listing: HeldSave | None = None
        self.begin_round("", ())

    def begin_round(self, round_id: str, agents: Iterable[int]) -> None:
        self.round_id = round_id
        self._counts = dict.fromkeys(agents, 0)
        self._present = set(self._counts)
        self.saving = set(self._counts)
        """These are the agents whose workers have not ended."""
        self._copies: dict[int, Copied] = {}
        self._limit: int | None = None
        """No save with a higher number can become whole."""
        self.number = 0
        """This is the number of the last save that is held or has failed."""

    @property
    def is_idle(self) -> bool:
        return not self._copies and not self._is_busy

    def take(self, agent: int, message: Message | None) -> None:
        """Takes an agent's message in. None says that the agent is gone."""
        if agent not in self._present:
            return
        match message:
            case Copied(number):
                self._counts[agent] = number
                if self._limit is None or number <= self._limit:
                    self._copies[agent] = message
            case Holding(files) if self._listing and self._listing.id in files:
                self._listing.note(agent, files[self._listing.id])
            case NoMoreSaves():
                self._refuse_later_saves(message)
            case RoundEnded() | None:
                self.saving.discard(agent)
                if message is None:
                    self._present.remove(agent)
                reason = "the round ended before all ranks had saved it"
                self._refuse_later_saves(NoMoreSaves(self._counts[agent], reason))

    def _refuse_later_saves(self, message: NoMoreSaves) -> None:
        if self._limit is None or message.count < self._limit:
            self._limit = message.count
            if unfinished := [copy for copy in self._copies.values() if copy.number > message.count]:
                log.warning("Step %d has no checkpoint: %s.", unfinished[0].saves[0].step, message.reason)
                self._copies = {}
            for agent in sorted(self._present):
                self._send(agent, message)

    async def run(self) -> None:
        while True:
            await self._changes.until(lambda: self._copies and len(self._copies) == len(self._counts))
            copies = dict(sorted(self._copies.items()))
            self._copies = {}
            self._is_busy = True
            number = next(iter(copies.values())).number
            name = save_id(self.round_id, number)
            saves = sorted((save for copy in copies.values() for save in copy.saves), key=lambda save: save.rank)
            with_nan = [parameter for names in _searches_for_nan(copies.values()) for parameter in names]
            if failure := _find_failure(name, saves, with_nan):
                log.error("Step %d has no checkpoint: %s.", saves[0].step, failure.error)
            result = failure or await self._hold(name, saves, copies)
            self.number = number
            self._is_busy = False
            self._settle(result)

    async def _hold(self, name: str, saves: list[RankSave], copies: dict[int, Copied]) -> HeldSave:
        """Lists the save on all nodes, so that none gives its last copy up before all could tell of this one."""
        file_list = self._file_list(name, saves, copies)
        held = self._listing = HeldSave(file_list, seconds=max(copy.seconds for copy in copies.values()))
        held.written = {agent: sum(copy.files.values()) for agent, copy in copies.items()}
        async for agent in in_turns(sorted(self._present)):
            own = copies[agent].checksums
            differing = [name for name, checksum in own.items() if checksum != file_list.checksums[name]]
            self._send(agent, Listed(file_list.part(own), differing))
        await self._changes.until(lambda: self._present <= held.files.keys())
        self._listing = None
        for agent in held.files.keys() - self._present:
            held.forget(agent)
        held.most_unique = max((held.size_of(held.only_on([agent])) for agent in held.files), default=0)
        return held

    def _file_list(self, name: str, saves: list[RankSave], copies: dict[int, Copied]) -> FileList:
        files: dict[str, int] = {}
        checksums: dict[str, str] = {}
        # Where nodes differ, the first that is still there counts.
        for agent in sorted(copies, key=lambda agent: (agent in self._present, -agent)):
            files |= copies[agent].files
            checksums |= copies[agent].checksums
        labels = saves[0]
        size = sum(files.values())
        habits = _updated_habits(labels.habits, copies.values())
        checkpoint = CheckpointRecord(
            name, labels.step, labels.tag, "", size, len(saves), self._clock.time(), labels.series, habits
        )
        ranks = ranks_by_manifest([save.manifest for save in saves])
        return FileList(checkpoint, self._predecessors(labels.series), len(files), files, checksums, ranks)
