"""Starts a node's workers as processes, with the variables that torchrun would give them."""

from __future__ import annotations

import asyncio
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from ..core.protocol import StartRound
from ..core.records import Failure, Kind, NodeInfo
from ..core.settings import Settings
from ..core.text import redact
from ..diagnosis.hints import Advisor
from ..errors import ElasticError, RetryableError
from ..worker import serialization
from ..worker.assignment import Assignment, Setup
from . import processes
from .fork_server import ForkServer
from .output import Output
from .uploader import Uploader
from .worker_group import Workers

_OUTCOME_SIZE = 2**16
_LEFTOVER_PATIENCE = 300


@dataclass
class ProcessLauncher:
    node: NodeInfo
    server: ForkServer
    setup: Setup
    folder: Path
    """Holds the files of the latest round."""
    advisor: Advisor
    run_id: str
    settings: Settings
    monitor_interval: float
    uploads: Uploader

    async def prepare(self) -> Failure | None:
        name = self.node.name
        if self.node.failed:
            return Failure(Kind.BAD_NODE, f"{name}: {self.node.failed[0].detail}", node=name)
        try:
            await self.server.ready()
            await self._await_leftovers()
        except ElasticError as error:
            kind = Kind.BAD_NODE if isinstance(error, RetryableError) else Kind.BAD_SETUP
            return Failure(kind, f"{name}: {redact(str(error))}", node=name)
        return None

    async def _await_leftovers(self) -> None:
        deadline = time.monotonic() + _LEFTOVER_PATIENCE
        while stuck := processes.descendants(self.server.pid).all:
            if time.monotonic() > deadline:
                raise RetryableError(f"Process {stuck[0].pid} of the last round does not die, and may hold its GPU.")
            await asyncio.sleep(0.25)

    async def start(self, round_: StartRound, store_host: str) -> Workers:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True, exist_ok=True)
        assignments = [self._assign(round_, store_host, local_rank) for local_rank in range(self.node.workers)]
        for assignment in assignments:
            serialization.dump(assignment, assignment.file("assignment"))
            assignment.file("outcome.draft").write_bytes(bytes(_OUTCOME_SIZE))
        self.uploads.begin_round(round_, assignments)
        output = None if self.setup.log_ranks is None else Output(assignments, self.setup.log_ranks)
        while (
            pids := await self.server.start([str(assignment.file("assignment")) for assignment in assignments])
        ) is None:
            await self.server.ready()
        return Workers(self.server, assignments, pids, self.node.name, self.advisor, self.monitor_interval, output)

    def _assign(self, round_: StartRound, store_host: str, local_rank: int) -> Assignment:
        rank = round_.first_rank + local_rank
        variables = {
            "RANK": rank,
            "LOCAL_RANK": local_rank,
            "GROUP_RANK": round_.node_rank,
            "ROLE_RANK": rank,
            "ROLE_NAME": "default",
            "WORLD_SIZE": round_.ranks,
            "LOCAL_WORLD_SIZE": self.node.workers,
            "GROUP_WORLD_SIZE": round_.nodes,
            "ROLE_WORLD_SIZE": round_.ranks,
            "MASTER_ADDR": store_host,
            "MASTER_PORT": round_.store_port,
            "TORCHELASTIC_RESTART_COUNT": round_.number - 1,
            "TORCHELASTIC_MAX_RESTARTS": self.settings.max_restarts,
            "TORCHELASTIC_RUN_ID": self.run_id,
            "TORCHELASTIC_USE_AGENT_STORE": self.settings.shares_store,
            "TORCHELASTIC_ERROR_FILE": self.folder / f"{rank}.error.json",
        }
        environment = {name: str(value) for name, value in variables.items()}
        return Assignment(self.setup, rank, round_.round_id, round_.index, self.folder, environment)
