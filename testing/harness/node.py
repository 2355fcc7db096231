"""A node's real copies and a local store, with the ranks played in this process."""

from flytekit.core.data_persistence import FileAccessProvider

from flytekitplugins.torchelastic.checkpoint.format.contents import CONTENTS, Contents
from flytekitplugins.torchelastic.checkpoint.found import FoundCheckpoint
from flytekitplugins.torchelastic.checkpoint.handle import Checkpoint
from flytekitplugins.torchelastic.checkpoint.save.writing import SaveWriter
from flytekitplugins.torchelastic.checkpoint.tiers.copies import CopyFolders
from flytekitplugins.torchelastic.checkpoint.tiers.rank_storage import RankStorage, ReadingRank, Tiers
from flytekitplugins.torchelastic.protocol.records.checkpoints import CheckpointRecord
from flytekitplugins.torchelastic.storage import checksums
from flytekitplugins.torchelastic.storage.blobs import Blobs


class Node:
    """Saves and loads as a node's ranks would, with no agent and no controller.

    The folder has the copies in `shm/` and `disk/`, and the blob store in `store/`. `stored` is the latest checkpoint.
    """

    def __init__(self, folder, free_memory=2**40):
        self.folder = folder
        self.blobs = Blobs(FileAccessProvider(folder, str(folder)))
        (folder / "shm").mkdir(parents=True)
        self.copies = CopyFolders(folder / "shm", folder / "disk", lambda: free_memory)
        self._writers = {}
        self._count = 0

    def storage(self, rank=0, ranks=1):
        return RankStorage(Tiers(self.blobs, self.copies, self.folder), ReadingRank(rank, ranks))

    def save(self, *states):
        """Saves a dict or a folder for each rank, and returns the checkpoint as rank 0 sees it."""
        return self.store([self.write(state, rank, len(states)) for rank, state in enumerate(states)])

    def write(self, state, rank, ranks, save=None):
        """Writes one rank's part of a save, by default the next, and returns the name of its manifest."""
        writer = self._writers.setdefault((rank, ranks), SaveWriter(self.copies, ranks, rank, ranks))
        name = save or f"round-{self._count + 1}"
        return writer.write_state(name, state).name if isinstance(state, dict) else writer.write_folder(name, state)

    def store(self, manifests):
        """Uploads what the ranks have written, and returns the checkpoint as rank 0 sees it."""
        self._count += 1
        name, ranks = f"round-{self._count}", len(manifests)
        files, uri = self.copies.files(name), self.folder / "store" / f"step-{self._count}-{name}"
        for file in files:
            self.blobs.put(f"{uri}/{file}", str(self.copies.find(name, file)))
        self.stored = CheckpointRecord(name, self._count, None, str(uri), sum(files.values()), ranks, 0)
        sums = {file: checksums.of_file(uri / file) for file in files}
        (uri / CONTENTS).write_bytes(checksums.dump(Contents(self.stored, manifests, files, checksums=sums)))
        self.copies.drop_unused()
        self.copies.retire(name.__eq__)
        return self.checkpoint(0, ranks)

    def checkpoint(self, rank, ranks):
        """Returns the latest checkpoint as this rank of so many sees it."""
        return Checkpoint(FoundCheckpoint(self.stored, self.storage(rank, ranks)))

    def bytes_in(self, tier):
        """Returns the size of the files in "shm" or on "disk"."""
        return sum(file.stat().st_size for file in (self.folder / tier).rglob("*.*"))


def same(first, second):
    """Returns whether two nested values are equal, also in their types, their dtypes and the order of their keys."""
    import torch

    if isinstance(first, torch.Tensor):
        return first.dtype == second.dtype and torch.equal(first, second)
    if type(first) is not type(second):
        return False
    if isinstance(first, dict):
        return list(first) == list(second) and all(same(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(same, first, second))
    return first == second
