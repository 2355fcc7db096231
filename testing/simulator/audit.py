"""The rules that held and stored checkpoints must keep at every moment."""

import collections
import functools

from flytekitplugins.torchelastic.checkpoint.format.contents import CONTENTS, Contents
from flytekitplugins.torchelastic.protocol.records.checkpoints import CatalogEntry

_entry = functools.lru_cache(64)(CatalogEntry.from_json)
_contents = functools.lru_cache(64)(Contents.from_json)


def age(checkpoint):
    """Returns a value that is higher for a later save. A save's id is its attempt's name, its round and its number."""
    attempt, round_, number = checkpoint.save.split("-")
    return attempt != "earlier", int(round_), int(number)


def newest_of(settled, series=None):
    known = [*settled.catalog.checkpoints, *(held.checkpoint for held in settled.held)]
    return next((checkpoint for checkpoint in reversed(known) if checkpoint.series == series), None)


class Audit:
    """Watches one attempt's catalog and what its nodes are told, and adds each broken rule to `findings`."""

    def __init__(self, bucket, timeline, chance, prefix):
        self.bucket, self.timeline, self.chance, self._prefix = bucket, timeline, chance, prefix
        self.findings, self.bases, self._order = [], {}, []
        self.ever_held, self.most_series = set(), 0
        self.confirmed = []
        """Each pair is when a Future was first done, and its checkpoint."""
        self.nodes = []
        """These are the copies of every process that there has been."""
        self.files, self.parents = {}, {}
        """By save, these have the names of its files, and the save of its series that it goes on from."""
        self.newest_held, self.held_before, self.latest_round = {}, {}, None
        """By series, these have the newest held checkpoint now, and as the latest round was prepared."""
        self.newest_copied, self.copied_before = {}, {}
        """These have the newest checkpoint that was said to be copied, likewise."""
        self.ever_copied = set()
        self._is_announced, self.lost_by_leaving = True, []
        self.uploads_to_fail = collections.Counter()
        self.damaged = bucket.damaged
        self.catalog = f"{prefix}/_elastic/catalog"
        bucket.watchers.append(self._check)

    @property
    def newest(self):
        return _entry(entry).checkpoints if (entry := self.bucket.newest(self.catalog)) else []

    def damage_newest(self, is_visible):
        for stored in self.newest[-1:]:
            if stored.id not in self.damaged:
                self.damaged[stored.id] = self.timeline.now, is_visible
                uri = f"{stored.uri}/{self.chance.choice(['equal', CONTENTS]) if is_visible else 'equal'}"
                content = self.bucket.objects[uri]
                self.bucket.objects[uri] = content[:-1] if is_visible else content[::-1]

    def check_inheritance(self, earlier):
        """However late the earlier attempt was told that a save is stored, this one has begun with it."""
        if (first := self.bucket.originals.get(f"{self.catalog}/00000001.json")) and earlier.confirmed:
            inherited = _entry(first).checkpoints
            if not inherited or earlier._order.index(inherited[-1]) < earlier._order.index(earlier.confirmed[-1][1]):
                self.findings.append("an attempt starts behind a checkpoint whose Future was done in the last")

    def _is_whole(self, stored):
        text = self.bucket.objects.get(f"{stored.uri}/{CONTENTS}")
        if not text:
            return False
        needed = {"equal", *_contents(text).manifests}
        has_files = all(self.bucket.objects.get(f"{stored.uri}/{name}") == stored.save.encode() for name in needed)
        return has_files and len(_contents(text).manifests) == stored.ranks

    def _descends(self, save, ancestor):
        while save and save != ancestor:
            save = self.parents.get(save)
        return save == ancestor

    def _check(self):
        listed = [stored for stored in self.newest if stored.id not in self.damaged]
        for new in [stored for stored in self.newest if stored not in self._order]:
            before = [stored for stored in self._order if stored.series == new.series and stored.id not in self.damaged]
            if (
                before
                and {new.save, before[-1].save} <= self.parents.keys()
                and not self._descends(new.save, before[-1].save)
            ):
                self.findings.append("the stored checkpoints are of two histories")
            self._order.append(new)
        # Once the newest few are damaged, those before them have made way already.
        if listed[-1:] != self._order[-1:] and self._order[-1].id not in self.damaged:
            self.findings.append("the newest checkpoint has gone back")
        if not all(map(self._is_whole, listed)):
            self.findings.append("a checkpoint in the catalog is not whole")

    def prepare_round(self, round_id):
        # A round that nobody has heard of may have voided them.
        self.held_before = dict(self.newest_held) if self._is_announced else {}
        self.copied_before = dict(self.newest_copied) if self._is_announced else {}
        self.latest_round, self._is_announced = round_id, False

    def note(self, settled):
        outcome = settled.outcome
        self.ever_held |= {held.checkpoint.save for held in settled.held}
        if outcome and outcome.checkpoint:
            self.confirm(outcome.checkpoint)
        if outcome and outcome.error:
            for held in (self.newest_held, self.held_before):
                if outcome.series in held and held[outcome.series].save == outcome.save:
                    del held[outcome.series]
        if settled.round_id != self.latest_round:
            return
        if not self._is_announced:
            self._is_announced, self.newest_held, self.newest_copied = True, {}, {}
        for held in (*settled.held, *settled.backups):
            if held.is_copied:
                self._note_copied(held.checkpoint)
        for checkpoint in (held.checkpoint for held in settled.held if not held.error):
            if age(checkpoint) >= age(self.newest_held.get(checkpoint.series, checkpoint)):
                self.newest_held[checkpoint.series] = checkpoint

    def _note_copied(self, checkpoint):
        save = checkpoint.save
        if age(checkpoint) >= age(self.newest_copied.get(checkpoint.series, checkpoint)):
            self.newest_copied[checkpoint.series] = checkpoint
        if save not in self.ever_copied:
            self.ever_copied.add(save)
            copies = collections.Counter(name for node in self.nodes for name in node.ever_had[save])
            if min(copies[name] for name in self.files[save]) < 2:
                self.findings.append("a save counts as copied, though one node alone has had some of its files")

    def unstored(self):
        """Returns the newest held checkpoint of each series, unless it is stored or has failed."""
        return [
            held
            for held in self.newest_held.values()
            if not any(stored.series == held.series and age(stored) >= age(held) for stored in self._order)
        ]

    def _is_on(self, nodes, checkpoint):
        return self.files[checkpoint.save] <= {name for node in nodes for name in node.ever_had[checkpoint.save]}

    def unstored_on(self, node):
        return [held for held in self.unstored() if self._is_announced and self._is_on([node], held)]

    def note_leaving(self, node):
        """Notes what is lost with a node that exits of its own accord."""
        alive = [other for other in self.nodes if not other.process.is_dead]
        # A node takes a few requests to go once it is dismissed, and another may have been killed meanwhile.
        others = [
            other
            for other in self.nodes
            if other is not node and (other in alive or other.killed_at > self.timeline.now - 5)
        ]
        if self._is_announced:
            lost = [held for held in self.unstored() if self._is_on(alive, held) and not self._is_on(others, held)]
            self.lost_by_leaving += lost

    def begin_round(self, round_id, settled, prepared_at):
        base = newest_of(settled)
        bases = [base] if base else []
        if [first.save for first in self.bases.setdefault(round_id, bases)] != [own.save for own in bases]:
            self.findings.append("the ranks of a round start from different checkpoints")
        for damaged_at, is_visible in (self.damaged[own.id] for own in bases if own.id in self.damaged):
            if is_visible and damaged_at < prepared_at:
                self.findings.append("a round starts from a checkpoint that is cut short")
        done = [
            stored for moment, stored in self.confirmed if moment < self.timeline.now - 0.1 and stored.series is None
        ]
        if done and done[-1].id in self.damaged:
            done = [stored for stored in done if stored in self.newest and stored.id not in self.damaged]
        is_latest_round = round_id == max(self.bases, key=lambda name: int(name.partition("-")[2]))
        if done and is_latest_round and (not base or age(base) < age(done[-1])):
            self.findings.append("a round starts behind a checkpoint whose Future was done")

    def check_bases(self, settled, ranks_of_nodes):
        """Checks what a round begins with, once all of its nodes have started."""
        nodes = [ranks.copies for ranks in ranks_of_nodes]
        for held in settled.held if settled.round_id == self.latest_round else ():
            save = held.checkpoint.save
            if nodes[0].listed_files(save, ranks_of_nodes[0].peers) != self.files[save]:
                self.findings.append("the parts of a held checkpoint's list do not make the whole")
        is_blameless = self.damaged or self.bucket.has_cut_entries or settled.round_id != self.latest_round
        for series, held in {} if is_blameless else self.held_before.items():
            base = newest_of(settled, series)
            if self._is_on(nodes, held) and (not base or age(base) < age(held)):
                self.findings.append("a round starts behind the newest checkpoint that is whole on its nodes")
        # What was copied has been on two nodes, so this holds after the loss of any one.
        for series, copied in {} if is_blameless else self.copied_before.items():
            base = newest_of(settled, series)
            if self._is_on(nodes, copied) and (not base or age(base) < age(copied)):
                self.findings.append("a round starts behind the newest save that was copied")

    def confirm(self, stored):
        if stored not in self._order:
            self.findings.append("a Future was done before its checkpoint was in the catalog")
        elif all(stored != known for _, known in self.confirmed):
            self.confirmed.append((self.timeline.now, stored))
