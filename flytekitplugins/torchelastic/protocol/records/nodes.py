"""What a node tells the others about itself."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from ...core.record import Record


@dataclass
class Check(Record):
    """The result of one check of a node, before its workers start."""

    name: str
    status: str
    """This is one of "ok", "warn" and "fail"."""
    detail: str


@dataclass
class NodeInfo(Record):
    name: str
    workers: int
    versions: dict[str, str] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    machine: str = ""
    """This is equal for pods that share a machine, and empty if it is not known."""
    pod_id: str = ""
    """This tells the pod from its replacement, which has the same name."""

    @property
    def failed(self) -> list[Check]:
        return [check for check in self.checks if check.status == "fail"]


@dataclass(frozen=True)
class Peer(Record):
    """Where a node serves its copies."""

    node: str
    host: str
    """This is empty for the controller's node, whose address each agent knows best."""
    port: int

    def at(self, controllers_host: str) -> Peer:
        """Fills in the host of the controller's node, which is the one at which an agent has reached it."""
        return replace(self, host=self.host or controllers_host)
