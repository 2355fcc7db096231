"""Which files are copied to a neighbour, by the room that the nodes have."""

import asyncio
import time

import pytest

from flytekitplugins.torchelastic.controller.checkpoints.fetches import Fetches
from flytekitplugins.torchelastic.controller.checkpoints.holdings import HeldSave, Holder, Holdings
from flytekitplugins.torchelastic.controller.checkpoints.neighbours import NeighbourCopier
from flytekitplugins.torchelastic.protocol.file_lists import FileList
from flytekitplugins.torchelastic.protocol.records.checkpoints import CheckpointRecord, Lineage

GIB = 2**30
SIZES = {"replica": GIB, "shard 0": GIB, "shard 1": GIB, "random 0": 5000, "random 1": 5000}
SHARDED = [["shard 0", "random 0"], ["shard 1", "random 1"]]
SMALL = [["random 1"], ["random 0"]]


@pytest.mark.parametrize(
    ("files", "rooms", "fetched", "lacking"),
    [
        (SHARDED, (8.1, 8.1), [["random 1", "shard 1"], ["random 0", "shard 0"]], None),
        (SHARDED, (8.1, 7.9), SMALL, 1),
        (SHARDED, (0, 8.1), [["random 0"]], 0),
        ([["shard 0", "random 0"], ["random 1"]], (3.5, 3.5), SMALL, 0),
        ([["replica", "random 0"], ["replica", "random 1"]], (3, 3), SMALL, None),
    ],
)
def test_shards_need_room_on_all_nodes_and_small_values_are_copied_anyway(files, rooms, fetched, lacking):
    holdings, warnings = Holdings(Lineage("round"), stores_every_save=False), []
    sizes = {name: SIZES[name] for names in files for name in names}
    record = CheckpointRecord("round-1", 1, None, "", 0, 2, 0)
    holdings.saves.append(save := HeldSave(FileList(record, [], len(sizes), sizes, dict.fromkeys(sizes, ""))))
    for agent, (names, room) in enumerate(zip(files, rooms, strict=True)):
        holdings.holders[agent] = Holder(f"node-{agent}", "", "", 1, room=int(room * GIB))
        save.note(agent, names)
        save.written[agent] = save.size_of(names)
    fetches = Fetches(holdings, lambda *_: None)
    copier = NeighbourCopier(holdings, fetches, bool, print, lambda _, text: warnings.append(text), time)
    copier.begin_round([0, 1])
    asyncio.run(copier._order_fetches(save))
    assert sorted(order.files for order in fetches.under_way()) == sorted(fetched)
    assert [warning.split()[0] for warning in warnings] == ([] if lacking is None else [f"node-{lacking}"])
