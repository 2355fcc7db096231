"""Moves what only leaving nodes hold to the nodes that stay, which is mostly much quicker than an upload."""

from __future__ import annotations

from ...protocol.messages import Fetch, Fetched
from .fetches import Fetches
from .holdings import HeldSave, Holdings
from .shares import Shares


class Handover:
    """Orders the nodes that stay, the heirs, to fetch those files, and keeps track of their answers."""

    def __init__(self, holdings: Holdings, fetches: Fetches, has_heirs: bool) -> None:
        """Without `has_heirs` the job ends with any one pod, and all that it holds must be stored by then."""
        self._holdings = holdings
        self._has_heirs = has_heirs
        self._fetches = fetches
        self._failed: set[tuple[int, str]] = set()
        """Each pair is an agent and a save whose files it could not fetch."""

    def _heirs(self, save: HeldSave) -> list[int]:
        staying = self._holdings.staying() if self._has_heirs else []
        return [agent for agent in staying if (agent, save.id) not in self._failed]

    def at_risk(self) -> dict[HeldSave, set[str]]:
        """Returns the files that only leaving nodes have, of the checkpoints that may yet be stored or handed over."""
        holdings = self._holdings
        if not (leaving := holdings.leaving()):
            return {}
        found = {}
        for save in holdings.worth_keeping(held for held in holdings.saves if held.is_whole):
            if self._has_heirs:
                names = save.only_on(leaving)
            else:
                names = set().union(*(save.files.get(agent, ()) for agent in leaving))
            if names and (not save.error or self._heirs(save)):
                found[save] = names
        return found

    def note_answer(self, agent: int, order: Fetch, answer: Fetched) -> None:
        if len(answer.files) < len(order.files):
            self._failed.add((agent, order.save))

    def advance(self) -> None:
        """Orders the next fetches, unless some are under way. It moves one checkpoint at a time, the newest first.

        Its orders replace those that copy to a neighbour.
        """
        holders = self._holdings.holders
        if any(not order.is_copy for order in self._fetches.under_way()):
            return
        for save, names in reversed(self.at_risk().items()):
            if heirs := self._heirs(save):
                sources = [agent for agent in save.files if holders[agent].is_leaving]
                load = {agent: save.size_of(save.files.get(agent, ())) for agent in heirs}
                shares = Shares(save.file_list.files, load)
                shares.deal(sorted(names), heirs)
                for agent, share in shares.names.items():
                    self._fetches.order(agent, save, share, sources, is_copy=False)
                return
