"""The orders with which nodes fetch a held checkpoint's files from each other."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable

from ...protocol.messages import Fetch, Fetched, Listed, Message
from .holdings import HeldSave, Holdings


class Fetches:
    """Sends those orders, and notes what has arrived. An agent's new order replaces its last."""

    def __init__(self, holdings: Holdings, send: Callable[[int, Message], None]) -> None:
        self._holdings = holdings
        self._send = send
        self._orders: dict[int, Fetch] = {}
        self._numbers = itertools.count()

    def under_way(self) -> list[Fetch]:
        """Returns the orders that await an answer. An agent gives its order up once the save is held no more."""
        holdings = self._holdings
        self._orders = {
            agent: order
            for agent, order in self._orders.items()
            if agent in holdings.holders and holdings.find(order.save)
        }
        return list(self._orders.values())

    def order(self, agent: int, save: HeldSave, names: list[str], sources: Iterable[int], is_copy: bool) -> None:
        """A copy to a neighbour replaces no other order."""
        if is_copy and agent in self._orders:
            return
        peers = [self._holdings.holders[source].peer for source in sources]
        self._orders[agent] = Fetch(next(self._numbers), save.id, names, peers, is_copy)
        self._send(agent, Listed(save.file_list.part(names)))
        self._send(agent, self._orders[agent])

    def note_answer(self, agent: int, answer: Fetched) -> Fetch | None:
        """Returns the order that has been answered, unless another has replaced it."""
        if save := self._holdings.find(answer.save):
            save.note(agent, save.files.get(agent, set()).union(answer.files))
        is_latest = agent in self._orders and self._orders[agent].number == answer.number
        return self._orders.pop(agent) if is_latest else None
