"""A node's copies of checkpoints, which are only the names of their files."""

import asyncio
import collections
import math

from flytekitplugins.torchelastic.agent.checkpoints.copy_keeper import FinishedCopy
from flytekitplugins.torchelastic.protocol.messages import Fetched
from flytekitplugins.torchelastic.storage.retry import retrying


class Copies:
    """One process's `CopyKeeper`. Its port is its place among the audit's nodes, by which its peers find it."""

    def __init__(self, audit, node, workload, process):
        self._audit, self._node, self._workload, self.process = audit, node, workload, process
        self._files, self.ever_had = {}, collections.defaultdict(set)
        self._written, self.series = {}, {}
        """By save, these have the files that the node's own ranks have written, and the series."""
        self._parts, self._gathered = {}, {}
        """By save, these have the node's part of the list of files, and what its ranks have gathered of the whole."""
        self._token, self._copied_to_it = None, set()
        self.killed_at = -math.inf
        audit.nodes.append(self)
        self.port = len(audit.nodes)

    # What the node's ranks do with the copies.

    @property
    def saves(self):
        return list(self._files)

    def of_neighbour(self):
        """Returns the saves of which the node has been told to fetch its neighbour's files."""
        return self._copied_to_it & self._files.keys()

    def write(self, save, series, names):
        self._written[save], self.series[save] = names, series
        self.add(save, names)

    def add(self, save, names):
        self._files.setdefault(save, set()).update(names)
        self.ever_had[save].update(names)

    def listed_files(self, save, peers):
        """Returns the names in its own part of the list and in its peers', whether or not those can be reached."""
        nodes = [self, *self._nodes_of(peers)]
        return {name for node in nodes if save in node._parts for name in node._parts[save].files}

    def gather_list(self, save, peers):
        """Joins the parts of the list that can be reached, and returns whether they make the whole."""
        parts = [node._parts[save] for node in [self, *self._serving(peers)] if save in node._parts]
        for part in parts:
            self._gathered.setdefault(save, part.part(())).add(part)
        return bool(parts) and self._gathered[save].is_complete

    def served_by(self, peers, save):
        """Returns the files of a save that the peers would give."""
        return {name for node in self._serving(peers) for name in node._files.get(save, ())}

    def _nodes_of(self, peers):
        return [self._audit.nodes[peer.port - 1] for peer in peers.nodes]

    def _serving(self, peers):
        nodes = [] if self._workload.are_peers_blocked else self._nodes_of(peers)
        return [node for node in nodes if not node.process.is_dead and node._token == peers.token]

    # What its agent does with them.

    def admit(self, token):
        self._token = token

    async def finish(self, save, parameters):
        names = self._written.pop(save)
        return FinishedCopy(dict.fromkeys(names, len(save)), dict.fromkeys(names, "checksum"), None)

    async def keep_list(self, part, differing):
        await asyncio.sleep(0.001)
        self._parts[part.checkpoint.id] = part

    async def gathered_list(self, save):
        return self._gathered.get(save)

    async def room(self):
        return 2**30 if self._workload.has_room else 0

    async def files(self, save):
        return sorted(self._files.get(save, ()))

    async def retire(self, settled):
        self._files = {save: names for save, names in self._files.items() if settled.needs(save)}
        self._audit.note(settled)

    async def upload(self, order):
        await asyncio.sleep(self._audit.chance.choice(self._workload.upload_seconds))
        bucket = retrying(self._audit.bucket, 150, self.process.monotonic)
        fails = self._audit.uploads_to_fail[self._node] > 0
        names = [name for name in order.checksums if name in self._files.get(order.save, ())]
        sent = names[:-1] if fails else names
        await asyncio.gather(*(bucket.create(f"{order.uri}/{name}", order.save.encode()) for name in sent))
        if fails:
            self._audit.uploads_to_fail[self._node] -= 1
            raise PermissionError("the upload was refused")
        return [name for name in order.checksums if name not in names]

    async def fetch(self, order, peers):
        workload = self._workload
        is_blocked, names = workload.are_peers_blocked, order.files
        seconds = self._audit.chance.choice(workload.copy_seconds) if order.is_copy else 0.2
        self._copied_to_it |= {order.save} if order.is_copy else set()
        await asyncio.sleep(3 if is_blocked else 0)
        # The files arrive one by one, so that a loss may leave a part of them.
        for name in names:
            await asyncio.sleep(seconds / len(names))
            self.add(order.save, self.served_by(peers, order.save) & {name})
        arrived = [name for name in names if name in self._files.get(order.save, ())]
        return Fetched(order.number, order.save, arrived)
