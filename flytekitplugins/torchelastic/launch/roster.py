"""Which agents are there, by their heartbeats and by the referee's clock alone."""

from __future__ import annotations

import math
import re
import time
from dataclasses import dataclass

from ..records import Beat, Node
from . import board
from .link import Link


@dataclass
class _Entry:
    node: Node
    beat: Beat
    heard_at: float


class Roster:
    def __init__(self, link: Link, lease: float, host: str) -> None:
        self._link, self._lease, self._host = link, lease, host
        self._entries: dict[str, _Entry] = {}
        self._gone: set[str] = set()
        self._refreshed_at = 0.0

    def refresh(self) -> None:
        now = self._refreshed_at = time.monotonic()
        new = [agent for agent in self._link.read(board.ROLL)[0].split() if agent not in self._entries]
        for agent, text in zip(new, self._link.read(*map(board.node_key, new)), strict=True):
            node = Node.from_json(text)
            for entry in self._entries.values():
                if entry.node.name == node.name:
                    # Its replacement is here, so there is no need to wait out its silence.
                    entry.heard_at = -math.inf
            self._entries[agent] = _Entry(node, Beat(), now)
        agents = [agent for agent in self._entries if agent not in self._gone]
        for agent, text in zip(agents, self._link.read(*map(board.beat_key, agents)), strict=True):
            beat, entry = Beat.from_json(text), self._entries[agent]
            if beat.count != entry.beat.count and (entry.heard_at > -math.inf or self._is_last_of_name(agent)):
                entry.heard_at = now
            entry.beat = beat

    def _is_last_of_name(self, agent: str) -> bool:
        name = self._entries[agent].node.name
        return not any(entry.node.name == name and self.is_alive(other) for other, entry in self._entries.items())

    def node(self, agent: str) -> Node:
        return self._entries[agent].node

    def beat(self, agent: str) -> Beat:
        return self._entries[agent].beat

    def dismiss(self, agent: str) -> None:
        self._gone.add(agent)

    def is_alive(self, agent: str) -> bool:
        entry = self._entries[agent]
        heard = entry.node.name == self._host or self._refreshed_at - entry.heard_at < self._lease
        return heard and agent not in self._gone

    def present(self) -> list[str]:
        """The agents that are here to stay: the host's first, then by name, with numbers in their order."""

        def place(agent: str) -> tuple[bool, list[str]]:
            name = self.node(agent).name
            return name != self._host, [part.zfill(9) for part in re.split(r"(\d+)", name)]

        return sorted(
            (each for each in self._entries if self.is_alive(each) and not self.beat(each).leaving), key=place
        )

    def available(self) -> list[str]:
        return [agent for agent in self.present() if self.beat(agent).ready]
