"""What the referee and the agents tell each other, and under which keys of the store."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum

from ..records import Record, Sighting

BOARD = "elastic/board"
ROLL = "elastic/roll"
"""The ids of all agents that have come, each followed by a space."""
REMINDER_INTERVAL = 30.0


def node_key(agent: str) -> str:
    return f"elastic/node/{agent}"


def beat_key(agent: str) -> str:
    return f"elastic/beat/{agent}"


def report_key(agent: str) -> str:
    return f"elastic/report/{agent}"


def sightings_key(agent: str) -> str:
    return f"elastic/sightings/{agent}"


def call_key(call: int) -> str:
    return f"elastic/call/{call}"


def alarms_key(call: int) -> str:
    return f"elastic/alarms/{call}"


@dataclass
class Board(Record):
    """What every agent polls. Its size does not grow with the job."""

    call: int = 0
    look: int = 0
    """Raised to ask every node where its ranks are."""
    waiting_for: str = ""
    over: bool = False


@dataclass
class RoundCall(Record):
    call: int
    agents: list[str]
    """In the order of their ranks. The first is on the store's host."""
    restart_count: int
    round_id: str
    master_port: int


@dataclass
class Look(Record):
    number: int = 0
    sightings: list[Sighting] = field(default_factory=list)


class Alarm(str, Enum):
    """Ends a round on all nodes. The store keeps alarms in the order of their arrival, which needs no clock."""

    FAULT = "fault"
    """The cause is known, so the workers are stopped at once."""
    PEER = "peer"
    """A rank has lost a peer, which gets a moment to tell why."""
    TIMEOUT = "timeout"
    HANG = "hang"
    REGROUP = "regroup"
    """A node leaves or comes, so the workers get the grace period to save."""

    def entry(self, agent: str) -> str:
        return f"{agent}:{self.value} "


def parse_alarms(text: str) -> list[tuple[str, Alarm]]:
    return [(agent, Alarm(kind)) for agent, _, kind in (entry.partition(":") for entry in text.split())]
