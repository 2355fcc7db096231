"""What the controller and the agents tell each other: one line of JSON for each message.

Where a message is said to come from a rank or to go to one, its agent passes it on. A class's name goes over the wire,
but all of a job's nodes run one version, and no message is stored.
"""

from __future__ import annotations

import functools
import hashlib
import hmac
import json
from dataclasses import dataclass, field
from enum import Enum

from ..core.record import Record
from .file_lists import FileList
from .progress import Progress
from .records.activity import Activity, StackDump
from .records.checkpoints import (
    CatalogEntry,
    CheckpointRecord,
    Fallback,
    HeldCheckpoint,
    NanSearch,
    RankSave,
    Resume,
    number_in_round,
)
from .records.compile_caches import CompileCache
from .records.failures import Failure
from .records.nodes import NodeInfo, Peer
from .records.rounds import NodeReport, StartTimes


class StopReason(str, Enum):
    """Why a round is to stop, which decides how much time its workers get."""

    FAULT = "fault"
    """The cause is known, so the workers are stopped at once."""
    PEER = "peer"
    """A rank has lost a peer, which gets a moment to tell why."""
    TIMEOUT = "timeout"
    HANG = "hang"
    STOPPED = "stopped"
    """A rank was told to stop from outside, so all get the grace period to save."""
    RESIZE = "resize"
    """A node leaves or comes, so the workers get the grace period to save."""


class Ending(Enum):
    """Why an agent's connection to the controller has ended."""

    CLOSED = "it closed the connection"
    REFUSED = "it has another node of this name"
    SILENT = "it was silent for longer than the lease"
    LEFT = "this node is leaving"


class Message(Record):
    """The base of all messages. `decode` knows only its direct subclasses."""

    def encode(self) -> bytes:
        return self._line

    @functools.cached_property
    def _line(self) -> bytes:
        """The encoded message, which is made once, since hundreds of nodes may get the same message."""
        return json.dumps([type(self).__name__, self.to_dict()]).encode() + b"\n"

    @staticmethod
    def decode(line: bytes | bytearray) -> Message:
        name, fields = json.loads(line)
        return {kind.__name__: kind for kind in Message.__subclasses__()}[name].from_dict(fields)


# Joining, and heartbeats.


@dataclass(frozen=True)
class Welcome(Message):
    """The controller sends this to whoever connects. It speaks first, since another job's pod may have its address."""

    digest: str

    @classmethod
    def of(cls, controller: str) -> Welcome:
        return cls(hashlib.sha256(controller.encode()).hexdigest())


@dataclass(frozen=True)
class Hello(Message):
    """An agent answers the right controller's `Welcome` with this, and so joins the job."""

    proof: str
    """This shows that the sender can read the job state. The controller's id would not, as the catalog has that too."""
    agent: str
    node: NodeInfo
    has_run: bool = False
    """Whether this pod has been in a round or a spare beside one, or has had a container crash."""
    startup_failure: Failure | None = None
    last_round: int = 0
    """This is the number of the last round that the node was in."""
    last_node_rank: int = 0
    is_setting_up: bool = False

    @staticmethod
    def proof_for(controller: str, token: str) -> str:
        return hmac.new(token.encode(), f"Hello {controller}".encode(), "sha256").hexdigest()


@dataclass(frozen=True)
class Status(Message):
    """An agent sends this to the controller as its heartbeat, and at once when anything but the activity changes."""

    ready: bool = False
    """Whether the node could start its workers at once."""
    startup_failure: Failure | None = None
    """This is why the node will never be ready."""
    leaving: bool = False
    running: bool = False
    activity: Activity = field(default_factory=Activity)
    is_setting_up: bool = False
    """Whether the node has yet to finish the user's setup, which may take an hour."""
    node_start: StartTimes | None = None
    """A ready node says how long its imports and its setup have taken, until it has been in a round."""


@dataclass(frozen=True)
class Heartbeat(Message):
    """The controller answers each `Status` with this."""

    waiting_for: str = ""
    is_spare: bool = False


# A round, from its start to its end.


@dataclass(frozen=True)
class StartRound(Message):
    """The controller sends this to each agent of a round, once that is prepared. The agent starts its workers."""

    number: int
    nodes: int
    node_rank: int
    ranks: int
    first_rank: int
    round_id: str
    store_port: int
    host_name: str = ""
    """This is the name of the controller's machine."""


@dataclass(frozen=True)
class Started(Message):
    """Rank 0 tells the controller that it has made the round's first step, and where the time has gone."""

    times: StartTimes
    lost_seconds: float
    """So much of that time is known to be no useful work. The rank sends the message again once it knows better."""


@dataclass(frozen=True)
class Reported(Message):
    """A rank tells its agent what `report` was given. The agent sends one rank's to the controller now and then."""

    progress: Progress


@dataclass(frozen=True)
class Noticed(Message):
    """A rank tells the controller that something looks wrong. The log and the deck get the first of each topic."""

    topic: str
    text: str


@dataclass(frozen=True)
class DumpStacks(Message):
    """The controller sends this to a round's agents when ranks have waited long. They answer with `Stacks`."""


@dataclass(frozen=True)
class Stacks(Message):
    """An agent answers `DumpStacks` with where its running ranks are."""

    dumps: list[StackDump]


@dataclass(frozen=True)
class MakeRoom(Message):
    """The controller tells a round's agents that nodes wait to join.

    The round runs on, and is watched, until an agent asks for a stop for the resize.
    """


@dataclass(frozen=True)
class StopRound(Message):
    """An agent asks for a stop, and the controller sends each new reason to all. That orders reasons with no clock."""

    reason: StopReason


@dataclass(frozen=True)
class Counted(Message):
    """In a stop, a rank tells its agent how often it has called `should_stop`, and that tells the controller the most.

    The ranks all wait for `StopAt` before their next call.
    """

    calls: int
    has_returned: bool = False
    never_called: list[int] = field(default_factory=list)
    """These are the node's ranks that have made no call."""


@dataclass(frozen=True)
class StopAt(Message):
    """Once all agents have sent `Counted`, the controller tells all ranks at which call `should_stop` turns true."""

    call: int
    """This is 0 if a rank has returned, and so can stop at none. The others then finish too."""


@dataclass(frozen=True)
class RoundEnded(Message):
    """An agent sends this to the controller once the round's workers are gone from its node."""

    report: NodeReport


# A save, from the nodes' copies to the blob store.


@dataclass(frozen=True)
class Copied(Message):
    """An agent tells the controller that all its ranks have made the round's save of this number, in these files."""

    number: int
    saves: list[RankSave]
    files: dict[str, int]
    checksums: dict[str, str]
    with_nan: NanSearch = None
    """This is the agent's search in the node's files."""
    seconds: float = 0.0
    """This is how long the copy has taken, from the first rank's call."""


@dataclass(frozen=True)
class Listed(Message):
    """The controller gives an agent more of a held checkpoint's list of files. The agent answers with `Holding`."""

    part: FileList
    differing: list[str] = field(default_factory=list)
    """These are the node's own files that have another checksum, as after a tensor has changed during the save."""


@dataclass(frozen=True)
class Holding(Message):
    """An agent tells the controller its files of held checkpoints, as it connects and when they may have changed."""

    files: dict[str, list[str]]
    """The names of the files are listed by save."""
    port: int = 0
    parts: list[FileList] = field(default_factory=list)
    """These have the same files' sizes and checksums, for a new controller. An agent gives them only as it connects."""
    room: int = 0
    """In a job that copies to neighbours, checkpoints may take so many bytes of the node's memory."""


@dataclass(frozen=True)
class SaveOutcome(Record):
    """How a save has ended: as a stored checkpoint, or with an error."""

    save: str
    series: str | None
    checkpoint: CheckpointRecord | None = None
    error: str = ""
    is_misuse: bool = False
    was_held: bool = True
    """The outcome of a save that was held also stands for the earlier saves of its series that have no outcome."""
    has_nan: bool = False


@dataclass(frozen=True)
class Settled(Message):
    """The controller tells all agents and ranks which checkpoints are held and stored, whenever that changes.

    The round's saves up to `number` are among them, or never will be.
    """

    number: int
    catalog: CatalogEntry
    round_id: str = ""
    held: list[HeldCheckpoint] = field(default_factory=list)
    """The newest held checkpoint is last."""
    stored_copies: list[str] = field(default_factory=list)
    """The nodes keep their copies of these stored saves, which a resume most likely reads."""
    outcome: SaveOutcome | None = None
    backups: list[HeldCheckpoint] = field(default_factory=list)
    """The nodes keep these older ones for the loss of a node. No rank is given one."""

    def find(self, save: str) -> HeldCheckpoint | None:
        return next((candidate for candidate in self.held if candidate.checkpoint.save == save), None)

    def holds(self, save: str) -> bool:
        """Whether the save is held, be it only as a backup."""
        return any(held.checkpoint.save == save for held in (*self.held, *self.backups))

    def needs(self, save: str) -> bool:
        """Whether the nodes must keep their copies of this save."""
        is_under_way = number_in_round(save, self.round_id) > self.number
        return is_under_way or save in self.stored_copies or self.holds(save)


@dataclass(frozen=True)
class NoMoreSaves(Message):
    """The controller tells all ranks that no save after the first `count` can become whole.

    It does so when an agent has sent it the same, or when a node has left the round.
    """

    count: int
    reason: str
    is_misuse: bool = False


@dataclass(frozen=True)
class Awaited(Message):
    """A rank tells the controller that it waits for this save, or a newer one of its series, to be stored."""

    number: int
    series: str | None


@dataclass(frozen=True)
class InUse(Message):
    """A rank tells the controller that `get_checkpoint` has returned this held checkpoint, so it must be stored."""

    save: str


@dataclass(frozen=True)
class Upload(Message):
    """The controller has an agent upload the files that are named in `checksums`. The agent answers with `Uploaded`."""

    save: str
    uri: str
    checksums: dict[str, str]


@dataclass(frozen=True)
class Uploaded(Message):
    """An agent tells the controller how its latest `Upload` has ended."""

    uri: str
    error: str = ""
    lacking: list[str] = field(default_factory=list)
    """These are the files of which the node has no intact copy after all."""


# Copies to a neighbour, and the handover of a leaving node's files.


@dataclass(frozen=True)
class Fetch(Message):
    """The controller has an agent fetch files from other nodes. The agent answers with `Fetched`."""

    number: int
    save: str
    files: list[str]
    peers: list[Peer]
    is_copy: bool = False
    """Whether the files are a neighbour's, which may come slowly and only into memory. Otherwise it is a handover."""


@dataclass(frozen=True)
class Fetched(Message):
    """An agent tells the controller which files of the `Fetch` of this number have arrived."""

    number: int
    save: str
    files: list[str]


@dataclass(frozen=True)
class Dismissed(Message):
    """The controller tells a leaving node's agent that the job needs nothing more of its copies."""


# Reading checkpoints.


@dataclass(frozen=True)
class Peers(Message):
    """Before a round starts, the controller tells its ranks which nodes they may fetch files from."""

    nodes: list[Peer]
    token: str = field(default="", repr=False)
    """The agent adds the job's token for its workers."""


@dataclass(frozen=True)
class Resumed(Message):
    """A rank tells the controller that it has read a checkpoint. The bytes are those that it has fetched itself."""

    resume: Resume


@dataclass(frozen=True)
class TookFallback(Message):
    """A rank tells the controller that it has taken a checkpoint from a `fallback`, for the catalog to record."""

    fallback: Fallback


@dataclass(frozen=True)
class Damaged(Message):
    """A rank tells the controller that it has read a file of this checkpoint that is not what was stored."""

    uri: str
    problem: str


# Compile caches.


@dataclass(frozen=True)
class Compiled(Message):
    """An agent tells the controller of the newest archive of its compile caches."""

    cache: CompileCache


@dataclass(frozen=True)
class CompileCaches(Message):
    """The controller tells an agent that has been in no round where the job's compile caches are, the best first."""

    caches: list[CompileCache]


@dataclass(frozen=True)
class LastOffer(Message):
    """The controller of a failed job has its own agent store what it has just compiled, for the retry.

    The agent answers with the same message once it has.
    """


# `current_context().checkpoint`.


@dataclass(frozen=True)
class IndexWanted(Message):
    """A rank sends this to the controller as it first uses `current_context().checkpoint`, and awaits the index."""


@dataclass(frozen=True)
class FlytekitIndex(Message):
    """The controller tells all of a round's ranks what `current_context().checkpoint` has, once a rank has asked."""

    round: str = ""
    """The ranks save under this id."""
    text: str = ""
    """This is the index itself where that is small, to spare each worker a request."""
    error: str = ""
