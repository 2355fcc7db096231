"""Why a rank or a round has failed."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum

from ...core.record import Record

FAULTS_OF_A_BAD_NODE = 2


class FailureKind(str, Enum):
    """Why a rank, or a whole round, ended badly. `flyte/task_error.py` says for each whether Flyte retries."""

    EXCEPTION = "exception"
    """A rank has raised an exception that is of none of the other kinds."""
    RECOVERABLE = "recoverable"
    """A rank has raised an exception that asks for a retry, or that came from an outage or a damaged checkpoint."""
    EXIT = "exit"
    """A rank has exited with a code other than 0 or without the task's outputs, or does not exit after its return."""
    SIGNAL = "signal"
    """A signal has killed a rank, or a worker of its DataLoader."""
    STOPPED = "told to stop"
    """A rank has had a signal to stop, or `should_stop` has turned true for it."""
    HARDWARE = "hardware"
    """NCCL or CUDA has reported a fault of a device or the network."""
    FULL_DISK = "full disk"
    """A rank has found a disk full. Shared memory does not count."""
    TIMEOUT = "timeout"
    """A collective, or a wait at the workers' store, has lasted longer than its timeout."""
    PEER = "peer"
    """A rank has lost its connection to another, and so is probably only a victim."""
    HANG = "hang"
    """No collective has completed within `hang_timeout`, or a node has not started its workers in time."""
    RETURNED_EARLY = "returned early"
    """A rank has returned while others wait for it in a collective."""
    LONE_SAVE = "lone save"
    """Some ranks wait for a save that the others have not made, while those wait in a collective."""
    NODE_LOST = "node lost"
    """A node has died, or was silent for longer than the lease."""
    PREEMPTED = "preempted"
    """A pod was told to stop, or all pods were, as in a suspension."""
    BAD_NODE = "bad node"
    """A node cannot start its workers, for a reason that another node or a later attempt may not have."""
    BAD_START = "bad start"
    """The workers cannot start for a reason that any attempt would meet, such as an import that fails."""
    ABSENT = "nodes absent"
    """Too few nodes have come within `join_timeout`."""

    @property
    def is_loss(self) -> bool:
        """Whether a whole node has gone, with or without notice."""
        return self in (FailureKind.NODE_LOST, FailureKind.PREEMPTED)


@dataclass
class Failure(Record):
    """What went wrong, as the job's error will say it. With a rank, `summary` is the rest of a sentence about that."""

    kind: FailureKind
    summary: str
    rank: int | None = None
    node: str = ""
    detail: str = ""
    hints: list[str] = field(default_factory=list)
    code: str | None = None
    exit_code: int = 1
    time: float = 0.0
    """This serves for display and for the order within one node. Clocks of different nodes are never compared."""
    device_report: str = ""
    """With these words CUDA or NVML has reported a fault of the node's GPU. NCCL's errors may be those of a victim."""


@dataclass(frozen=True)
class DeviceFaults(Record):
    """The rounds that a pod's own hardware has ended."""

    pod_id: str
    evidence: list[str]
    """These say for the latest two what was reported, and in which round."""

    @property
    def is_bad(self) -> bool:
        return len(self.evidence) >= FAULTS_OF_A_BAD_NODE
