"""How each round went, and the job's history of them."""

from __future__ import annotations

import operator
from dataclasses import astuple, dataclass, field
from enum import Enum

from ...core.record import Record
from .activity import Activity, StackDump
from .checkpoints import CheckpointRecord, Resume
from .failures import DeviceFaults, Failure


class NodeLoss(str, Enum):
    """How a node left a round."""

    PREEMPTED = "preempted"
    DIED = "died"
    SILENT = "silent"


@dataclass(frozen=True)
class NodeReport(Record):
    """How a round ended on one node. Nothing counts that a worker did after it was told to stop."""

    loss: NodeLoss | None = None
    returned: list[int] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    stack_dumps: list[StackDump] = field(default_factory=list)
    activity: Activity = field(default_factory=Activity)


@dataclass(frozen=True)
class ReportedSteps(Record):
    """What a rank has reported in a round. Times are seconds, from the rank's start."""

    first: int | None = None
    last: int | None = None
    startup: float = 0.0
    """This is when the rank reported first."""
    until: float = 0.0
    """This is when the rank reported last."""
    saving: float = 0.0


@dataclass(frozen=True)
class StartTimes(Record):
    """Where the seconds went from a start to the end of its first step."""

    imports: float = 0.0
    setup: float = 0.0
    function: float = 0.0
    """This is the user's function up to its load. If it has no checkpoint, it is up to asking for one."""
    load: float = 0.0
    first_step: float = 0.0

    def __add__(self, other: StartTimes) -> StartTimes:
        return StartTimes(*map(operator.add, astuple(self), astuple(other)))

    @property
    def total(self) -> float:
        return sum(astuple(self))


@dataclass(frozen=True)
class RoundRecord(Record):
    """One start of all workers, and how it has ended, if it has."""

    number: int
    nodes: int
    ranks: int
    started: float
    ended: float | None = None
    failure: Failure | None = None
    spends_restart: bool = False
    spends_preemption: bool = False
    succeeded: bool = False
    checkpoint: int | None = None
    """This number tells the checkpoint that the round began with from any other."""
    victims: list[int] = field(default_factory=list)
    """These ranks failed too, after the cause."""
    evidence: list[str] = field(default_factory=list)
    steps: ReportedSteps = field(default_factory=ReportedSteps)
    resume: Resume | None = None
    spares: list[str] = field(default_factory=list)
    """These nodes wait beside the round, now or as it ended."""
    node_start: StartTimes = field(default_factory=StartTimes)
    """The round has waited so long for a node's imports and setup."""
    worker_start: StartTimes | None = None
    """These are rank 0's times, once it has made its first step."""
    lost_seconds: float = 0.0
    """So much of `worker_start` was no useful work."""


@dataclass(frozen=True)
class History(Record):
    """What the job has been through. It is in the job state, so each controller goes on from the last one's."""

    rounds: list[RoundRecord] = field(default_factory=list)
    """A long job keeps only its first few rounds and the latest."""
    restarts: int = 0
    preemptions: int = 0
    startup_failure: Failure | None = None
    """This is what kept the next round from starting."""
    checkpoints: list[CheckpointRecord] = field(default_factory=list)
    """These few are for display, with the newest last. The catalog decides which there are."""
    address: str = ""
    """This is the attempt's checkpoint prefix, once any checkpoint can be found through it."""
    uses_flytekit_checkpoint: bool = False
    """Whether a rank has used `current_context().checkpoint`. `IndexHandshake` sets it as the history is stored."""
    warnings: dict[str, str] = field(default_factory=dict)
    """These are the latest few warnings, by topic."""
    summed_rounds: int = 0
    summed_time: dict[str, float] = field(default_factory=dict)
    """This says where the time of the first `summed_rounds` went, since most of them are in `rounds` no more."""
    device_faults: dict[str, DeviceFaults] = field(default_factory=dict)
    """These are listed by node, until its pod is replaced."""

    @property
    def bad_nodes(self) -> list[str]:
        return [name for name, faults in self.device_faults.items() if faults.is_bad]

    @property
    def last_round(self) -> int:
        return self.rounds[-1].number if self.rounds else 0

    @property
    def latest_with_step(self) -> RoundRecord | None:
        """The latest round that has told of its first step."""
        return next((round_ for round_ in reversed(self.rounds) if round_.worker_start), None)

    @property
    def spares(self) -> list[str]:
        return self.rounds[-1].spares if self.rounds else []

    @property
    def succeeded(self) -> bool:
        return bool(self.rounds) and self.rounds[-1].succeeded

    @property
    def cause(self) -> Failure:
        failure = self.startup_failure or self.rounds[-1].failure
        assert failure is not None
        return failure
