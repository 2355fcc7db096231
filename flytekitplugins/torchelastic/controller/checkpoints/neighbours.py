"""Has each file that only one node has copied to one other node, its neighbour, so that a kill costs few steps."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Mapping

from ...core import text
from ...core.concurrency import Clock, in_turns
from ...protocol.messages import Fetch, Fetched
from ...protocol.records.checkpoints import newest_of_each_series, number_in_round
from .fetches import Fetches
from .holdings import HeldSave, Holdings

MOST_OWN = 5
"""A node has its part of so many saves of a series at most: the one being uploaded, the last that was copied, the one
being copied, the newest, and the one being written."""
MOST_OF_NEIGHBOUR = 3
"""It has its neighbour's part of the first three of those."""
# A copy that keeps failing, as at a blocked port, then keeps an older save in memory only for a tenth of the time.
_PAUSE_FACTOR = 10
# The first failures may be a node's loss that the controller has yet to notice.
_FAILURES_TO_WARN = 3
_LEAST_FOR_SMALL_FILES = 2**20
_COST = "a killed node will cost the steps since the last upload"


def choose_neighbours(machines: Mapping[int, str]) -> dict[int, int]:
    """Returns the node to which each node's files go. `machines` has each node's machine, or an empty text.

    The nodes form pairs, with one triple for an odd count. Of all double losses, only those within one cost anything.
    """
    places = {node: machine or node for node, machine in machines.items()}
    by_machine = collections.defaultdict(list)
    for node, place in places.items():
        by_machine[place].append(node)
    # A machine's nodes stand side by side, and partners stand half the line apart.
    line = [node for nodes in sorted(by_machine.values(), key=len, reverse=True) for node in nodes]
    half = len(line) // 2
    groups = [list(pair) for pair in zip(line[:half], line[len(line) - half :], strict=True)]
    if groups and len(line) % 2:
        groups[0].append(line[half])
    neighbours = {}
    for group in groups:
        for position, node in enumerate(group):
            others = group[position + 1 :] + group[:position]
            neighbours[node] = next((other for other in others if places[other] != places[node]), others[0])
    return neighbours


def _small_files(save: HeldSave, names: list[str], room: int) -> list[str]:
    """Returns the smallest of these files, up to a hundredth of a node's room."""
    sizes = save.file_list.files
    limit = max(room // 100, _LEAST_FOR_SMALL_FILES) if room else -1
    smallest_first = sorted(names, key=sizes.__getitem__)
    totals = itertools.accumulate(map(sizes.__getitem__, smallest_first))
    return [name for name, total in zip(smallest_first, totals, strict=True) if total <= limit]


class NeighbourCopier:
    """Has one save copied at a time, and then the newest that is not. So a slow link only makes the copy older."""

    def __init__(
        self,
        holdings: Holdings,
        fetches: Fetches,
        is_round_over: Callable[[], bool],
        publish: Callable[[], None],
        warn: Callable[[str, str], None],
        clock: Clock,
    ) -> None:
        self._holdings = holdings
        self._fetches = fetches
        self._is_round_over = is_round_over
        self._publish = publish
        self._warn = warn
        self._clock = clock
        self._in_round: list[int] = []
        self.has_made_step = False
        """Until the round has, its ranks may be loading, and a copy of the same files would only slow them."""
        self._tried: dict[str | None, str] = {}
        """This has, by series, the last save whose copy has begun in this round. Each gets one try."""
        self._failures = 0
        """So many of the round's copies have failed in a row."""
        self._failed_on = ""
        """This names a node on which the latest copy has failed."""

    def begin_round(self, agents: list[int]) -> None:
        self._in_round = agents
        self.has_made_step = False
        self._tried = {}
        self._failures = 0

    def note_answer(self, agent: int, order: Fetch, answer: Fetched) -> None:
        if len(answer.files) < len(order.files):
            self._failed_on = self._holdings.holders[agent].name

    def _nodes(self) -> list[int]:
        """Returns the nodes to pair: the round's, and for a round of one node, any that waits beside it."""
        staying = self._holdings.staying()
        beside = [agent for agent in staying if agent not in self._in_round]
        nodes = self._in_round + beside[:1] if len(self._in_round) == 1 else self._in_round
        return nodes if len(nodes) > 1 and set(nodes) <= set(staying) else []

    def _next_save(self) -> HeldSave | None:
        """Returns the save to copy now. Of several series, it takes the one that has waited longest."""
        newest = newest_of_each_series(self._holdings.saves).values()
        waiting = [save for save in newest if self._tried.get(save.series) != save.id and not save.was_copied]
        is_training = self.has_made_step and not self._is_round_over()
        if self._holdings.stores_every_save or not (waiting and is_training) or self._fetches.under_way():
            return None
        turns = list(self._tried)
        waiting.sort(key=lambda save: turns.index(save.series) if save.series in turns else -1)
        return waiting[0] if self._nodes() else None

    async def run(self) -> None:
        changes = self._holdings.changes
        while True:
            while not (save := self._next_save()):
                await changes.wait()
            since = self._clock.monotonic()
            in_round = self._in_round
            await self._copy(save)
            self._failures = self._failures + 1 if self._failed_on else 0
            if self._failures == _FAILURES_TO_WARN:
                self._warn(
                    "copies fail",
                    f"{self._failed_on} cannot fetch its neighbour's files, so {_COST}. Unless its own log says why, "
                    "a NetworkPolicy may block the ports between the job's pods.",
                )
            pause = _PAUSE_FACTOR * (self._clock.monotonic() - since)
            await changes.until(lambda: not self._failures or self._in_round is not in_round, pause)  # noqa: B023

    async def _copy(self, save: HeldSave) -> None:
        holdings = self._holdings
        self._failed_on = ""
        self._tried.pop(save.series, None)
        self._tried[save.series] = save.id
        holdings.copying = save
        await self._order_fetches(save)
        await holdings.changes.until(lambda: not any(order.is_copy for order in self._fetches.under_way()))
        holdings.copying = None
        holdings.note_copies()
        self._publish()

    async def _order_fetches(self, save: HeldSave) -> None:
        holdings = self._holdings
        nodes = self._nodes()
        neighbours = choose_neighbours({agent: holdings.holders[agent].machine for agent in nodes})
        sources = collections.defaultdict(list)
        for source in save.files:
            # A node beside the round may still have a part of the save that the round began with.
            sources[neighbours.get(source, nodes[source % len(nodes)])].append(source)
        wanted = {
            agent: sorted(name for source in its_sources for name in save.only_on([source]))
            for agent, its_sources in sources.items()
        }
        async for agent, names in in_turns(self._within_room(save, nodes, wanted).items()):
            if names and holdings.find(save.id) and holdings.holders.keys() >= {agent, *sources[agent]}:
                self._fetches.order(agent, save, names, sources[agent], is_copy=True)

    def _within_room(self, save: HeldSave, nodes: list[int], wanted: dict[int, list[str]]) -> dict[int, list[str]]:
        """Leaves only the small files unless all nodes have room. Each keeps more of its own saves during a copy."""
        holders = self._holdings.holders
        needs = {agent: self._most_held(agent, save, save.size_of(wanted.get(agent, ()))) for agent in nodes}
        agent = max(nodes, key=lambda agent: needs[agent] - holders[agent].room)
        if (missing := needs[agent] - holders[agent].room) <= 0:
            return wanted
        small = {node: _small_files(save, names, holders[node].room) for node, names in wanted.items()}
        # The ranks' loads may have copied the save that the round began with, which nobody has reported yet.
        is_of_round = number_in_round(save.id, self._holdings.lineage.round_id)
        if is_of_round and any(len(small[node]) < len(wanted[node]) for node in wanted):
            self._warn(
                "no room for copies",
                f"{holders[agent].name} has no room for shards to be copied to a neighbour, so {_COST}. Checkpoints "
                f"may take {text.size(holders[agent].room)} of its memory, and would need {text.size(needs[agent])}. "
                f"Raise dshm_size_limit and the memory by {text.size(2 * missing)}, or shorten upload_interval.",
            )
        return small

    def _most_held(self, agent: int, save: HeldSave, fetched: int) -> int:
        """Returns the most bytes that the node may come to hold. With less room, its own saves could go to the disk."""
        others = (other for other in self._holdings.all_saves if other.series != save.series)
        of_other_series = sum(other.size_of(other.files.get(agent, ())) for other in others)
        return MOST_OWN * save.written.get(agent, fetched) + MOST_OF_NEIGHBOUR * fetched + of_other_series
