"""How a node's ranks load and save in one round."""

from dataclasses import dataclass

from flytekitplugins.torchelastic.controller.checkpoints.neighbours import MOST_OF_NEIGHBOUR, MOST_OWN
from flytekitplugins.torchelastic.protocol.messages import Awaited, Damaged, InUse, NoMoreSaves, Peers, Settled
from flytekitplugins.torchelastic.protocol.records.checkpoints import RankSave, number_in_round, save_id
from flytekitplugins.torchelastic.worker.checkpoints.waiting import held_in_the_way
from flytekitplugins.torchelastic.worker.protocol import SaveBegun, SaveCopied

from .audit import newest_of


@dataclass(frozen=True)
class Workload:
    """How the task saves, and how its files then travel."""

    is_sharded: bool = True
    is_varied: bool = False
    """Whether some saves have a tag or a series, and the ranks ask for checkpoints."""
    are_peers_blocked: bool = False
    upload_seconds: tuple = (0.1, 0.1, 2)
    """Each upload takes one of these times, chosen by chance."""
    copy_seconds: tuple = (0.2,)
    """Each copy to a neighbour takes one of these times."""
    has_room: bool = True
    """Whether a node has room for its neighbour's shards."""
    data_files: int = 0
    """Each rank has so many files beside its manifest, if the state is sharded."""
    series_each_save: bool = False

    def labels(self, number):
        """Returns the tag and the series of a round's save of this number."""
        if self.series_each_save:
            return None, f"trial-{number}"
        tag = "best" if self.is_varied and number % 5 == 2 else None
        series = "other" if self.is_varied and number % 4 == 3 else None
        return tag, series


class SavingRanks:
    """Plays all of a node's ranks at once, towards the real `NodeSaves` of its agent.

    Every save has the file "equal", which stands for what is the same on all ranks.
    """

    def __init__(self, cluster, copies, round_id, ranks, node_saves, relay):
        self._audit, self._workload = cluster.audit, cluster.workload
        self._stores_every_save = cluster.settings.upload_interval is None
        self.copies, self._round_id, self._ranks = copies, round_id, ranks
        self._node_saves, self._relay = node_saves, relay
        self.settled, self.peers = None, None
        self._made, self._wanted, self._is_refused = 0, 0, False
        self._unended = {}
        """By number, this has the series of each save whose Future is not done."""
        for message in node_saves.first_orders:
            self.hear(message)
        bases = filter(None, (newest_of(self.settled, series) for series in (None, "other")))
        self._latest = {base.series: base.save for base in bases}

    def hear(self, message):
        match message:
            case Settled(outcome=outcome):
                self.settled = message
                if outcome:
                    self._end_futures(number_in_round(outcome.save, self._round_id), outcome.series)
                self._save_if_possible()
            case Peers():
                self.peers = message
            case NoMoreSaves(count):
                self._is_refused = count < self._wanted

    def _end_futures(self, last, ended_series):
        self._unended = {
            number: series for number, series in self._unended.items() if number > last or series != ended_series
        }

    def load(self):
        """Reads the newest checkpoint, if there is one. Returns False if that is damaged."""
        base = newest_of(self.settled)
        if base is None:
            return True
        if base.id in self._audit.damaged:
            self._relay(Damaged(base.uri, "equal does not match its checksum"))
            return False
        has_list = base.uri or self.copies.gather_list(base.save, self.peers)
        if has_list and "equal" in self.copies.served_by(self.peers, base.save):
            self.copies.add(base.save, ["equal"])
        return True

    def await_saves(self):
        """Asks for the saves to be stored, as a task does at its end. Returns whether it must wait on."""
        for number, series in self._unended.items():
            self._relay(Awaited(number, series))
        return bool(self._unended or self._made < self._wanted) and not self._is_refused

    def save(self):
        self._wanted += 1
        self._save_if_possible()

    def _save_if_possible(self):
        """A save waits until the last one is held or has failed, and the node has room."""
        is_last_settled = self.settled.round_id == self._round_id and self.settled.number == self._made
        if self._made == self._wanted or not is_last_settled:
            return
        number = self._made + 1
        tag, series = self._workload.labels(number)
        if held_in_the_way(self.settled, series, tag is not None, self._stores_every_save):
            if not (self._stores_every_save or self._workload.is_varied or self._workload.series_each_save):
                self._audit.findings.append("an untagged save waits for the store")
            return
        if self._workload.is_varied and number % 3 == 0 and (newest := newest_of(self.settled)):
            self._relay(InUse(newest.save))
        self._write(number, tag, series)

    def _write(self, number, tag, series):
        audit, save = self._audit, save_id(self._round_id, number)
        self._made, self._unended[number] = number, series
        manifests = {rank: f"rank{rank}" if self._workload.is_sharded else "equal" for rank in self._ranks}
        data = [f"{name}-{file}" for name in manifests.values() for file in range(self._workload.data_files)]
        names = ["equal", *manifests.values(), *data]
        self.copies.write(save, series, names)
        audit.files.setdefault(save, set()).update(names)
        audit.parents[save], self._latest[series] = self._latest.get(series), save
        self._check_memory(series)
        for rank, manifest in manifests.items():
            self._node_saves.hear_rank(rank, SaveBegun(number, is_folder=False))
            self._node_saves.hear_rank(rank, SaveCopied(number, RankSave(rank, number, tag, manifest, series=series)))

    def _check_memory(self, series):
        known = [*self.settled.held, *self.settled.backups]
        self.copies.series |= {held.checkpoint.save: held.checkpoint.series for held in known}
        series_of_copies = [self.copies.series.get(save) for save in self.copies.saves]
        # A copy whose upload has failed stays while ranks may read it.
        has_failed = any(held.error for held in self.settled.held)
        most = MOST_OWN if not self._stores_every_save else 3 if has_failed else 2
        if series_of_copies.count(series) > most:
            self._audit.findings.append("a node has too many copies")
        if (
            len([save for save in self.copies.of_neighbour() if self.copies.series.get(save) == series])
            > MOST_OF_NEIGHBOUR
        ):
            self._audit.findings.append("a node has too many of its neighbour's copies")
        self._audit.most_series = max(self._audit.most_series, len(set(series_of_copies)))
