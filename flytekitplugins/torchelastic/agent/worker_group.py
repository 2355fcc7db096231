"""A node's workers in one round, as their agent sees them."""

from __future__ import annotations

import asyncio
import os
import signal
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import psutil

from ..core import text
from ..core.concurrency import Changes, first
from ..core.log import log
from ..diagnosis import hang
from ..diagnosis.hints import Advisor
from ..protocol.messages import Counted, Message
from ..protocol.progress import Progress
from ..protocol.records.activity import Activity, StackDump
from ..protocol.records.failures import Failure
from ..protocol.records.rounds import ReportedSteps
from ..worker.protocol import CountCalls
from . import processes
from .checkpoints.node_saves import NodeSaves
from .fork_server import ForkServer
from .output import Output
from .termination_log import TerminationLog
from .worker_process import GLANCE, Exit, WorkerProcess

_KILL_PATIENCE = 10.0


class RealWorkerGroup:
    """The `WorkerGroup` of a real node, with a `WorkerProcess` for each rank. It also ends all that they start."""

    def __init__(
        self,
        server: ForkServer,
        node: str,
        advisor: Advisor,
        termination_log: TerminationLog | None,
        output: Output | None,
        saves: NodeSaves,
        relay: Callable[[Message], None],
    ) -> None:
        self._server = server
        self._node = node
        self._advisor = advisor
        self._termination_log = termination_log
        self._saves = saves
        self._relay = relay
        self._output = output
        self._workers: list[WorkerProcess] = []
        self._changes = Changes()
        self._has_news = False
        self._reported: ReportedSteps | None = None
        self._watching: asyncio.Future | None = None
        self._in_thread: list[asyncio.Future] = []
        self._is_stopping = False
        self._may_save: bool | None = None
        """Once the round stops, this says whether the ranks get time to save."""
        self._signalling: asyncio.Future | None = None
        self._programs: list[psutil.Process] = []
        """These are the workers' own programs that were told to stop, and have not."""
        advisor.begin_round()

    async def start(self, rank: int, owes_result: bool, environment: dict[str, str], orders: Sequence[Message]) -> bool:
        """Starts one worker. Returns False if the fork server has died."""
        worker = WorkerProcess(rank, owes_result, self._saves, self._relay, self._note_message)
        self._workers.append(worker)
        for message in orders:
            worker.channel.send(message)
        fds = worker.channel.workers_fds + (self._output.attach(rank) if self._output else [])
        try:
            pid = await self._server.start(environment, fds)
        finally:
            for fd in fds:
                os.close(fd)
        if pid is None:
            return False
        worker.pid = pid
        return True

    def watch(self, interval: float) -> None:
        """Begins to watch for exits. It is called once all workers have started."""
        self._watching = asyncio.ensure_future(self._watch(interval))

    @property
    def failures(self) -> list[Failure]:
        found = (worker.outcome.failure for worker in self._workers if worker.outcome and worker.outcome.failure)
        return sorted(found, key=lambda failure: failure.time)

    @property
    def returned(self) -> list[int]:
        return [worker.rank for worker in self._workers if worker.outcome and not worker.outcome.failure]

    @property
    def running(self) -> bool:
        return any(worker.outcome is None for worker in self._workers)

    @property
    def alive(self) -> bool:
        is_signalling = self._signalling is not None and not self._signalling.done()
        return any(worker.is_alive for worker in self._workers) or is_signalling or bool(self._programs)

    @property
    def calls_should_stop(self) -> bool:
        return all(worker.calls_should_stop for worker in self._workers)

    async def changed(self) -> None:
        assert self._watching
        await first(self._changes.until(lambda: self._has_news), asyncio.shield(self._watching))
        self._has_news = False

    def tell(self, message: Message) -> None:
        for worker in self._workers:
            worker.channel.send(message)

    def _announce(self) -> None:
        self._has_news = True
        self._changes.notify()

    def _run_in_thread(self, function: Callable[..., Any], *arguments: Any) -> asyncio.Future:
        """Runs a function in the fork server's thread. `close` waits for it."""
        self._in_thread.append(self._server.in_thread(function, *arguments))
        return self._in_thread[-1]

    def _note_message(self, worker: WorkerProcess, message: Message) -> None:
        if isinstance(message, Counted):
            self._changes.notify()
        self._judge(worker)

    async def _watch(self, interval: float) -> None:
        while True:
            exits = {pid: Exit(code, moment) for pid, code, moment in await self._server.exits(interval)}
            if exits:
                self._run_in_thread(self._kill_helpers, exits.keys())
            self._advisor.watch()
            for worker in self._workers:
                if worker.is_alive and worker.pid in exits:
                    worker.channel.drain()
                    worker.exit = exits[worker.pid]
                    self._announce()
                self._judge(worker)
                if self._may_save and not worker.is_alive:
                    self._saves.note_stop(worker.rank)
            if self._programs and not any(map(processes.is_running, self._programs)):
                self._programs = []
                self._announce()

    def _descendants(self) -> processes.Descendants:
        return self._server.descendants([worker.pid for worker in self._workers if worker.is_alive])

    def _kill_helpers(self, dead: Collection[int]) -> None:
        """Kills dead ranks' helpers. A DataLoader's workers would keep a rank's sockets open, and its peers waiting."""
        programs = {program.pid for program in self._programs}
        helpers = (helper for helper in self._descendants().helpers if processes.session(helper.pid) in dead)
        processes.send((helper for helper in helpers if not programs & processes.ancestors(helper)), signal.SIGKILL)

    def _judge(self, worker: WorkerProcess) -> None:
        """Fixes a worker's outcome as soon as it has one, unless the workers have been told to stop."""
        if self._is_stopping or worker.outcome:
            return
        worker.outcome = worker.find_outcome()
        if worker.outcome is None:
            return
        if worker.outcome.failure:
            worker.outcome.failure.node = self._node
        else:
            self._saves.note_return(worker.rank)
        self._run_in_thread(self._explain, worker.rank, worker.outcome.failure)
        self._announce()

    def _explain(self, rank: int, failure: Failure | None) -> None:
        """Adds the rank's hidden output and any hints to its failure, and checks the node's memory."""
        if failure:
            if self._output and (lines := self._output.last_lines(rank)):
                told = ["Its last output, which log_ranks hides:", *(f"  {line}" for line in lines)]
                failure.detail = "\n".join([*failure.detail.splitlines(), *told])
            failure.hints += self._advisor.hints(failure)
            # NVML is asked in any case, so that errors which CUDA has reported are not taken for new ones later.
            report = self._advisor.gpu_health.report(failure)
            failure.device_report = failure.device_report or report
        if self._termination_log:
            self._termination_log.write_if_oom_killed(f"Rank {rank} {failure.summary if failure else 'returned'}")

    def activity(self) -> Activity:
        running = [worker.sample for worker in self._workers if worker.outcome is None]
        returned = {
            worker.rank: worker.outcome.collectives if worker.outcome else {}
            for worker in self._workers
            if worker.returned_at
        }
        return hang.activity(running, returned, time.monotonic())

    def progress(self) -> Progress | None:
        reported = [worker.progress for worker in self._workers if worker.progress]
        found = min(reported, key=lambda progress: progress.precedence, default=None)
        if found is None or found.steps == self._reported:
            return None
        self._reported = found.steps
        return found

    async def stack_dumps(self) -> list[StackDump]:
        running = [worker for worker in self._workers if worker.outcome is None]
        for worker in running:
            worker.ask_for_stack()
        await asyncio.sleep(GLANCE)
        self._drain()
        return [worker.stack_dump(self._node) for worker in running]

    def _drain(self) -> None:
        for worker in self._workers:
            worker.channel.drain()

    def terminate(self, may_save: bool) -> bool:
        if self._may_save is None:
            self._may_save = may_save
            self._drain()
            others = [
                worker for worker in self._workers if worker.is_alive and not (may_save and worker.calls_should_stop)
            ]
            if others or not may_save:
                self._begin_to_signal(others)
        return not self._is_stopping

    def _begin_to_signal(self, workers: list[WorkerProcess]) -> None:
        """From here on nothing that a worker does counts: one that saves and returns has not finished the task."""
        self._is_stopping = True
        # A worker that has failed is running its exit handlers, or has had its signal.
        workers = [worker for worker in workers if worker.outcome is None or worker.returned_at]
        self._signalling = self._run_in_thread(self._signal, workers)
        self._signalling.add_done_callback(lambda _: self._announce())

    def _signal(self, workers: list[WorkerProcess]) -> None:
        programs = self._programs = self._descendants().programs
        for number in (signal.SIGTERM, signal.SIGCONT):
            processes.send(programs, number)
            for worker in workers:
                worker.send_signal(number)

    async def count_calls(self) -> Counted:
        self.tell(CountCalls())
        await self._changes.until(
            lambda: all(worker.calls is not None or not worker.is_alive for worker in self._workers)
        )
        self._drain()
        calls = max(worker.calls or 0 for worker in self._workers)
        never_called = [worker.rank for worker in self._workers if not worker.calls_should_stop]
        return Counted(calls, any(worker.returned_at for worker in self._workers), never_called)

    async def kill(self) -> None:
        """Ends all that the round has started. The launcher waits for any that the kernel does not let go."""
        self._is_stopping = True
        deadline = time.monotonic() + _KILL_PATIENCE
        if len(self.returned) == len(self._workers):
            self._run_in_thread(self._name_leftovers)
        have_died = await self._server.in_thread(self._server.kill_descendants, _KILL_PATIENCE)

        def have_exited() -> bool:
            return not any(worker.is_alive for worker in self._workers)

        await self._changes.until(have_exited, max(deadline - time.monotonic(), 0))
        if not (have_died and have_exited()):
            log.warning("Some of the round's processes are stuck, and do not die.")
        self._programs = []
        await self.close()

    def _name_leftovers(self) -> None:
        commands = [text.redact(processes.command(program)) for program in self._descendants().programs]
        if commands:
            names = text.listing([repr(command[:80]) for command in commands], 3)
            log.warning("The workers have ended without waiting for %s, which is killed now.", names)

    async def close(self) -> None:
        if self._watching:
            self._watching.cancel()
        self._is_stopping = True
        for worker in self._workers:
            worker.channel.close()
        if self._output:
            self._run_in_thread(self._output.close)
        await asyncio.shield(asyncio.gather(*self._in_thread))
