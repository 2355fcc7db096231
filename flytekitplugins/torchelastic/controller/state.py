"""The controller's states, the events that it takes, and the actions that it asks for."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import Enum

from ..protocol.messages import Counted, Hello, Message, Status, StopReason
from ..protocol.progress import Charts, Progress
from ..protocol.records.activity import StackDump
from ..protocol.records.checkpoints import CheckpointRecord, HeldCheckpoint
from ..protocol.records.failures import Failure
from ..protocol.records.nodes import NodeInfo
from ..protocol.records.rounds import History, NodeReport
from ..protocol.settings import Settings


class Phase(Enum):
    """Where the controller is in its work. docs/internals/architecture.md has a diagram of the transitions."""

    GATHERING = "gathering"
    PREPARING = "preparing"
    RUNNING = "running"
    STOPPING = "stopping"
    FINISHED = "finished"
    RESIGNED = "resigned"


@dataclass(frozen=True)
class Member:
    """A connected agent."""

    hello: Hello
    status: Status
    heard_at: float
    came_at: float
    ready_at: float = 0.0
    """This is when it last became ready."""

    @property
    def name(self) -> str:
        return self.hello.node.name


@dataclass(frozen=True)
class StallReport:
    """How far the controller is with its next log entry about ranks that wait long in a collective."""

    due_after: float = 0.0
    """Once a wait has had an entry, the next is due when it has lasted for so many seconds."""
    asked_at: float | None = None
    """This is when the agents were asked for their ranks' stacks, until the entry has been logged."""
    stacks: dict[int, list[StackDump]] = field(default_factory=dict)


@dataclass
class State:
    """All that the controller knows. Agents go by the numbers of their connections, and all times are its own."""

    settings: Settings
    name: str
    """This is the node that the controller is on."""
    history: History
    since: float
    """This is when the phase began."""
    now: float
    phase: Phase = Phase.GATHERING
    members: dict[int, Member] = field(default_factory=dict)
    replaced: frozenset[str] = frozenset()
    """These are the ids of the agents whose node's name a later agent has taken."""
    nodes: dict[str, NodeInfo] = field(default_factory=dict)
    """These are all the nodes that have ever come, by name."""
    differences: list[str] = field(default_factory=list)
    """These lines say how the versions on the round's nodes differ."""
    leaving: bool = False
    successor: str | None = None
    waiting_for: str = ""
    quorum_since: float | None = None
    had_minimum_at: float = -math.inf
    """This is when enough nodes were last here between two rounds. A setup may keep them from one for long."""
    departed_at: float = -math.inf
    """This is when a node last went, or said that it would."""
    thawed_at: float = -math.inf
    """This is when the controller last went on after standing still."""
    short_stays: dict[str, int] = field(default_factory=dict)
    """This counts how often in a row each node has gone soon after it came."""
    quick_failures: int = 0
    """So many rounds in a row have failed soon after their start, with no new checkpoint."""
    first_round: int = 0
    """This is the number of the first round under this controller."""
    charts: Charts = field(default_factory=dict)
    """These are the metrics of this controller's earlier rounds."""
    held: list[HeldCheckpoint] = field(default_factory=list)

    # The rest is about the current round, or else the last.
    progress: Progress | None = None
    progress_logged_at: float = -math.inf
    participants: dict[int, NodeInfo] = field(default_factory=dict)
    reports: dict[int, NodeReport] = field(default_factory=dict)
    reasons: tuple[tuple[str, StopReason], ...] = ()
    """This says which node gave which reason to stop, in the order of their arrival."""
    is_making_room: bool = False
    """Whether the round has been asked to stop for newcomers, at its next call of `should_stop`."""
    counts: dict[int, Counted] = field(default_factory=dict)
    """These are the counts of the agents that wait to be told at which call of `should_stop` to stop."""
    finding: Failure | None = None
    """This is why the controller itself stopped the round."""
    stood_still: bool = False
    """Whether the controller itself was silent for longer than the lease."""
    stall: StallReport = StallReport()

    @property
    def has_workers(self) -> bool:
        """Whether a round has started, and has not been closed."""
        return self.phase in (Phase.RUNNING, Phase.STOPPING)

    @property
    def has_survivor(self) -> bool:
        """Whether any pod is known to have been in an earlier round."""
        return bool(self.participants) or any(member.hello.has_run for member in self.members.values())

    @property
    def busy(self) -> list[int]:
        """The agents that have yet to report on the round."""
        return [agent for agent in self.participants if agent not in self.reports]


# The events.


@dataclass(frozen=True)
class Received:
    agent: int
    message: Message


@dataclass(frozen=True)
class Disconnected:
    agent: int


@dataclass(frozen=True)
class Prepared:
    """`Prepare` has succeeded, so the round can start."""

    round_id: str
    store_port: int
    fingerprint: int = 0
    """This stands for anything that the round resumes from beside the held and stored checkpoints."""


@dataclass(frozen=True)
class FingerprintFound:
    """The running round resumes from something more than `Prepared` knew of."""

    fingerprint: int


@dataclass(frozen=True)
class Catalogued:
    """The checkpoints that are stored or held have changed."""

    checkpoints: list[CheckpointRecord]
    held: list[HeldCheckpoint]
    address: str


@dataclass(frozen=True)
class Suspected:
    """Something about a checkpoint looks wrong, or is."""

    topic: str
    text: str


@dataclass(frozen=True)
class PreparationFailed:
    error: str


class Tick:
    """Time has passed."""


class ShutdownRequested:
    """This process's own pod is being taken away."""


# The actions.


@dataclass(frozen=True)
class Send:
    agent: int
    message: Message


@dataclass(frozen=True)
class Disconnect:
    agent: int


@dataclass(frozen=True)
class SaveHistory:
    history: History


@dataclass(frozen=True)
class Prepare:
    """Save the history, fix the checkpoint of its last round, and serve a store for that round's workers."""

    history: History


@dataclass(frozen=True)
class Log:
    level: int
    text: str


Event = (
    Received
    | Disconnected
    | Prepared
    | FingerprintFound
    | Catalogued
    | Suspected
    | PreparationFailed
    | Tick
    | ShutdownRequested
)
Action = Send | Disconnect | SaveHistory | Prepare | Log
