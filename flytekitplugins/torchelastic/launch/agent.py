"""One node: it joins each round that it is called to, runs its workers, and reports how they ended."""

from __future__ import annotations

import contextlib
import itertools
import math
import shutil
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from torch.distributed.elastic.agent.server.api import (
    RunResult,
    SimpleElasticAgent,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.events import Event, EventSource

from ..diagnosis.hints import Advisor
from ..diagnosis.text import redact
from ..errors import ElasticError, RetryableError
from ..log import log
from ..records import Activity, Beat, Failure, Kind, Node, Report, Sighting
from . import board, transport, worker
from .board import Alarm, Board, Look, RoundCall
from .forkserver import ForkServer
from .link import Link, Pause, StoreLost
from .plan import Plan
from .ranks import Ranks
from .rendezvous import RoundRendezvous
from .signals import Departure, Leaving

# How long the ranks get to fail on their own, so that the cause is not mistaken for a rank that we stopped.
_SETTLE = {Alarm.PEER: 5.0, Alarm.TIMEOUT: 1.0}
_FAULT_GRACE = 2.0
_LONE_POLL = 0.5


class _CalledOff(Exception):
    """The round has ended before this node's workers began."""


@dataclass
class Station:
    """What a node keeps from one connection to the next."""

    node: Node
    server: ForkServer
    setup: worker.Setup
    folder: Path
    advisor: Advisor

    @property
    def round_folder(self) -> Path:
        return self.folder / "round"


class Agent(SimpleElasticAgent):
    """Serves one connection to the store. `run` returns when the job is over, or raises `StoreLost` or `Leaving`."""

    def __init__(
        self, plan: Plan, station: Station, link: Link, departure: Departure, nudge: Callable[[], None] = lambda: None
    ) -> None:
        spec = WorkerSpec(
            role="default",
            local_world_size=station.node.workers,
            rdzv_handler=cast(Any, None),
            entrypoint=worker.main,
            max_restarts=plan.max_restarts,
            monitor_interval=plan.monitor_interval,
        )
        super().__init__(spec)
        self.id = uuid.uuid4().hex[:12]
        self._plan, self._station, self._link, self._departure, self._nudge = plan, station, link, departure, nudge
        self._call = RoundCall(0, [], 0, "", 0)
        self._board = Board()
        self._alarms: list[Alarm] = []
        self._raised: set[Alarm] = set()
        self._ranks: Ranks | None = None
        self._ready = False
        self._obstacle: Failure | None = None
        self._beats, self._beating = itertools.count(1), threading.Lock()
        self._stopped = threading.Event()
        self._heart = threading.Thread(target=self._keep_beating, name="elastic-heart", daemon=True)

    def _invoke_run(self, role: str = "default") -> RunResult:
        self._enrol()
        self._prepare()
        group = self.get_worker_group()
        while self._await_call():
            group.spec.rdzv_handler = RoundRendezvous(self._plan, self._link, self._call, self.id, self._check)
            try:
                self._initialize_workers(group)
                report = self._supervise(group)
            except _CalledOff:
                report = Report(preempted=self._departure.is_due)
                self._raise(Alarm.REGROUP if report.preempted else None)
            self._report(report)
            self._ranks = None
        return RunResult(WorkerState.SUCCEEDED, dict.fromkeys(each.global_rank for each in group.workers))

    def _enrol(self) -> None:
        values = {
            board.node_key(self.id): self._station.node,
            board.beat_key(self.id): Beat(),
            board.report_key(self.id): Report(),
            board.sightings_key(self.id): Look(),
        }
        self._link.call("multi_set", list(values), [value.to_json() for value in values.values()])
        self._link.call("append", board.ROLL, f"{self.id} ")
        self._heart.start()
        self._nudge()

    def _prepare(self) -> None:
        """A node is not called before its libraries are imported, or a running job would stop to wait for that."""
        node = self._station.node
        if node.failed:
            self._obstacle = Failure(Kind.BAD_NODE, f"{node.name}: {node.failed[0].detail}", node=node.name)
        try:
            while not (self._ready or self._obstacle or self._departure.is_due):
                self._ready = self._station.server.is_ready(0.1)
        except ElasticError as error:
            kind = Kind.BAD_NODE if isinstance(error, RetryableError) else Kind.BAD_SETUP
            self._obstacle = Failure(kind, f"{node.name}: {redact(str(error))}", node=node.name)
        self._beat()
        self._nudge()

    def _beat(self) -> None:
        with self._beating:
            call, ranks = self._call.call, self._ranks
            activity = ranks.activity() if ranks else Activity()
            beat = Beat(next(self._beats), call, self._ready, self._obstacle, self._departure.is_due, activity)
            self._link.call("set", board.beat_key(self.id), beat.to_json())

    def _keep_beating(self) -> None:
        with contextlib.suppress(StoreLost):
            while not self._stopped.wait(self._plan.beat_interval):
                self._beat()

    def _await_call(self) -> bool:
        pause, reminders, seen = Pause(), 0, self._call.call
        while True:
            self._board = Board.from_json(self._link.read(board.BOARD)[0])
            if self._board.over:
                return False
            if self._departure.is_due:
                raise Leaving
            if self._board.call > seen:
                seen = self._board.call
                call = RoundCall.from_json(self._link.read(board.call_key(seen))[0])
                if self.id in call.agents:
                    self._call, self._alarms, self._raised = call, [], set()
                    return True
            if pause.elapsed > (reminders + 1) * board.REMINDER_INTERVAL:
                reminders += 1
                log.info("%s", self._board.waiting_for or "Waiting for the running round to end.")
            pause()

    def _listen(self) -> None:
        text, alarms = self._link.read(board.BOARD, board.alarms_key(self._call.call))
        before, self._board = self._board, Board.from_json(text)
        self._alarms = [alarm for _, alarm in board.parse_alarms(alarms)]
        if self._board.look > before.look and self._ranks:
            look = Look(self._board.look, self._ranks.sightings())
            self._link.call("set", board.sightings_key(self.id), look.to_json())

    @property
    def _round_is_over(self) -> bool:
        return bool(self._alarms) or self._board.over or self._departure.is_due

    def _check(self) -> None:
        self._listen()
        if self._round_is_over:
            raise _CalledOff

    def _raise(self, alarm: Alarm | None) -> None:
        if alarm is not None and alarm not in self._raised:
            self._raised.add(alarm)
            self._link.call("append", board.alarms_key(self._call.call), alarm.entry(self.id))
            self._listen()
            self._nudge()

    def _report(self, report: Report) -> None:
        report.call = self._call.call
        self._link.call("set", board.report_key(self.id), report.to_json())
        self._nudge()

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        station, folder = self._station, self._station.round_folder
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True, exist_ok=True)
        jobs = [
            worker.Assignment(station.setup, each.global_rank, self._call.round_id, folder, self._variables(each))
            for each in worker_group.workers
        ]
        for job in jobs:
            transport.dump(job, job.file("assignment"))
        pids = None
        while pids is None:
            while not station.server.is_ready(self._plan.monitor_interval):
                self._check()
            pids = station.server.start([str(job.file("assignment")) for job in jobs])
        self._ranks = Ranks(station.server, jobs, pids, station.node.name, station.advisor)
        return dict(enumerate(pids))

    def _variables(self, rank: Any) -> dict[str, str]:
        """What torchrun gives a worker."""
        group = self.get_worker_group()
        variables = {
            "RANK": rank.global_rank,
            "LOCAL_RANK": rank.local_rank,
            "GROUP_RANK": group.group_rank,
            "ROLE_RANK": rank.role_rank,
            "ROLE_NAME": group.spec.role,
            "WORLD_SIZE": rank.world_size,
            "LOCAL_WORLD_SIZE": group.spec.local_world_size,
            "GROUP_WORLD_SIZE": group.group_world_size,
            "ROLE_WORLD_SIZE": rank.role_world_size,
            "MASTER_ADDR": group.master_addr,
            "MASTER_PORT": group.master_port,
            "TORCHELASTIC_RESTART_COUNT": self._call.restart_count,
            "TORCHELASTIC_MAX_RESTARTS": self._plan.max_restarts,
            "TORCHELASTIC_RUN_ID": self._plan.run_id,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCHELASTIC_ERROR_FILE": self._station.round_folder / f"{rank.global_rank}.error.json",
        }
        return {name: str(value) for name, value in variables.items()}

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        ranks = cast(Ranks, self._ranks)
        # A worker's exit ends the wait at once, so a node on its own has little to poll for.
        ranks.poll(self._plan.monitor_interval if len(self._call.agents) > 1 else _LONE_POLL)
        if kinds := {failure.kind for failure in ranks.failures}:
            own_fault = kinds - {Kind.PEER, Kind.TIMEOUT}
            self._raise(Alarm.FAULT if own_fault else Alarm.TIMEOUT if Kind.TIMEOUT in kinds else Alarm.PEER)
            return RunResult(WorkerState.FAILED)
        return RunResult(WorkerState.SUCCEEDED if ranks.finished else WorkerState.HEALTHY)

    def _supervise(self, group: WorkerGroup) -> Report:
        ranks = cast(Ranks, self._ranks)
        returned: list[int] = []
        while not self._round_is_over:
            returned = ranks.returned
            if self._monitor_workers(group).state == WorkerState.SUCCEEDED and not self._departure.is_due:
                return Report(returned=ranks.returned, activity=ranks.activity())
            self._listen()
        sightings = self._settle(group)
        # A machine that shuts down signals the workers too, so one that returned with the signal has not finished.
        preempted = self._departure.is_due
        report = Report(preempted, returned if preempted else ranks.returned, ranks.failures, sightings)
        self._raise(Alarm.REGROUP if report.preempted else None)
        self._stop_workers(group)
        return report

    def _settle(self, group: WorkerGroup) -> list[Sighting]:
        """Waits for the cause of the round's end to show itself. If it does not, looks where the ranks are."""
        ranks, since = cast(Ranks, self._ranks), time.monotonic()
        while ranks.running and not self._departure.is_due:
            if time.monotonic() - since >= min((_SETTLE.get(alarm, 0) for alarm in self._alarms), default=0):
                break
            self._monitor_workers(group)
            self._listen()
        explained = self._departure.is_due or self._board.over or {Alarm.FAULT, Alarm.REGROUP} & {*self._alarms}
        return ranks.sightings() if ranks.running and not explained else []

    def _stop_workers(self, worker_group: WorkerGroup, *args: Any, **kwargs: Any) -> None:
        ranks, since = cast(Ranks, self._ranks), time.monotonic()
        ranks.terminate()
        while ranks.alive and time.monotonic() - since < self._grace():
            ranks.poll(self._plan.monitor_interval)
            if self._departure.is_due:
                # The store going away is no reason to cut this pod's own save short.
                with contextlib.suppress(StoreLost):
                    self._listen()
            else:
                self._listen()
        ranks.kill()

    def _grace(self) -> float:
        if self._departure.is_urgent:
            return 0
        if self._departure.is_due and self._plan.in_pod:
            # Only the kubelet knows the pod's real grace period, and it will enforce it.
            return math.inf
        regroups = self._alarms[:1] == [Alarm.REGROUP]
        return self._plan.grace if regroups or self._departure.is_due else _FAULT_GRACE

    def _shutdown(self, *args: Any, **kwargs: Any) -> None:
        if self._ranks and self._departure.is_due and not self._departure.is_urgent:
            self._stop_workers(self.get_worker_group())
        elif self._ranks:
            # Cut off from the store, workers must be gone before the others go on without them.
            self._ranks.kill()
        self._stopped.set()
        if self._heart.is_alive():
            self._heart.join()

    def _construct_event(self, state: str, source: EventSource, *args: Any, **kwargs: Any) -> Event:
        """torch looks up the host's name for every event, which takes seconds where DNS is slow."""
        return Event(f"torchelastic.worker.status.{state}", source, metadata={"run_id": self._plan.run_id})
