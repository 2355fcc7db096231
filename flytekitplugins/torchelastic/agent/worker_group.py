"""A node's workers in one round, as their agent sees them."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import time
from dataclasses import dataclass

import psutil

from ..core.log import log
from ..core.records import Activity, Failure, Kind, Sample, StackDump
from ..diagnosis import hang, stacks
from ..diagnosis.hints import Advisor
from ..worker.main import STACK_SIGNAL, Assignment, Outcome
from .fork_server import ForkServer, kill_group

EXIT_PATIENCE = 30.0
_MOST_EXIT_WAITS = 60
_KILL_PATIENCE = 10.0
_GLANCE = 0.2


@dataclass
class _Worker:
    job: Assignment
    pid: int
    alive: bool = True
    outcome: Outcome | None = None

    def sample(self) -> Sample:
        if self.outcome and self.outcome.sample:
            return self.outcome.sample
        try:
            return Sample.from_json(self.job.file("sample").read_text())
        except FileNotFoundError:
            return Sample()

    def send(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, number)


class Workers:
    def __init__(
        self, server: ForkServer, jobs: list[Assignment], pids: list[int], node: str, advisor: Advisor, interval: float
    ) -> None:
        self._server, self._node, self._advisor, self._interval = server, node, advisor, interval
        self._workers = [_Worker(job, pid) for job, pid in zip(jobs, pids, strict=True)]
        self._stopping = False
        self._all_returned_at: float | None = None
        self._cpu_at_exit: list[float] = []
        advisor.begin_round()

    @property
    def failures(self) -> list[Failure]:
        found = (each.outcome.failure for each in self._workers if each.outcome and each.outcome.failure)
        return sorted(found, key=lambda failure: failure.time)

    @property
    def returned(self) -> list[int]:
        return [each.job.rank for each in self._workers if each.outcome and not each.outcome.failure]

    @property
    def running(self) -> bool:
        return any(each.outcome is None for each in self._workers)

    @property
    def alive(self) -> bool:
        return any(each.alive for each in self._workers)

    async def changed(self) -> None:
        """Returns when a worker has an outcome or has exited."""

        def progress() -> list[tuple[bool, bool]]:
            return [(each.alive, each.outcome is None) for each in self._workers]

        before = progress()
        while progress() == before:
            await self._poll(self._interval)
            if len(self.returned) == len(self._workers):
                self._bound_exit()

    def _bound_exit(self) -> None:
        """Workers that have all returned get their time to join their threads and exit."""
        now = time.monotonic()
        self._all_returned_at = self._all_returned_at or now
        if self.alive and now - self._all_returned_at >= EXIT_PATIENCE * len(self._cpu_at_exit):
            self._cpu_at_exit.append(sum(_cpu_seconds(each.pid) for each in self._workers if each.alive))
            *before, used = self._cpu_at_exit
            # One that is at work may be finishing a save in the background.
            if before and (abs(used - before[-1]) < EXIT_PATIENCE / 50 or len(before) >= _MOST_EXIT_WAITS):
                log.warning("A thread or exit handler keeps a worker alive after its return, so it is killed.")
                self._kill()

    async def _poll(self, timeout: float) -> None:
        exits = {pid: (code, moment) for pid, code, moment in await self._server.exits(timeout)}
        for worker in self._workers:
            worker.alive &= worker.pid not in exits
        if self._stopping:
            return
        self._advisor.watch()
        written = set(os.listdir(self._workers[0].job.folder))
        for worker in self._workers:
            if worker.outcome is not None:
                continue
            if f"{worker.job.rank}.outcome" in written:
                worker.outcome = Outcome.from_json(worker.job.file("outcome").read_text())
            elif worker.pid in exits:
                worker.outcome = Outcome(_death(worker, *exits[worker.pid]))
            if worker.outcome:
                self._complete(worker, worker.outcome)

    def _complete(self, worker: _Worker, outcome: Outcome) -> None:
        job = worker.job
        owes_value = job.rank == 0 and job.setup.has_outputs and not job.file("ignored").exists()
        # A result counts only with the outcome that is written after it.
        if not outcome.failure and owes_value and not (outcome.sample and job.file("result").exists()):
            summary = "exited with code 0 instead of returning the task's outputs"
            outcome.failure = Failure(Kind.EXIT, summary, job.rank, time=time.time())
        if outcome.failure:
            outcome.failure.node = self._node
            outcome.failure.hints = self._advisor.hints(outcome.failure)
        self._advisor.check_memory(f"Rank {job.rank} {outcome.failure.summary if outcome.failure else 'returned'}")

    def activity(self) -> Activity:
        running = [each.sample() for each in self._workers if each.outcome is None]
        done = [each for each in self._workers if each.outcome and not each.outcome.failure]
        returned = {each.job.rank: each.outcome.sample for each in done if each.outcome and each.outcome.sample}
        return hang.activity(running, returned, [each.job.rank for each in done if each.alive], time.monotonic())

    async def stack_dumps(self) -> list[StackDump]:
        """Where the running ranks are now. The stacks come from a signal handler, so they need no GIL."""
        running = [each for each in self._workers if each.outcome is None]
        before = [_cpu_seconds(each.pid) for each in running]
        for worker in running:
            # Until the file is there, neither is the handler.
            if worker.job.file("sample").exists():
                os.truncate(worker.job.file("stack"), 0)
                worker.send(STACK_SIGNAL)
        await asyncio.sleep(_GLANCE)
        return [self._dump(worker, cpu) for worker, cpu in zip(running, before, strict=True)]

    def _dump(self, worker: _Worker, cpu_before: float) -> StackDump:
        state, sample, stack = "idle", worker.sample(), []
        if _cpu_seconds(worker.pid) - cpu_before > _GLANCE / 10:
            state = "busy"
        with contextlib.suppress(psutil.Error):
            status = psutil.Process(worker.pid).status()
            if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                state = "stopped"
            elif status == psutil.STATUS_RUNNING:
                state = "busy"
        with contextlib.suppress(FileNotFoundError):
            stack = stacks.from_faulthandler(worker.job.file("stack").read_text(errors="replace"))
        waiting = state != "stopped" and hang.is_waiting(sample, time.monotonic())
        entered = sample.entered.get("0") if sample.completed is None else None
        return StackDump(worker.job.rank, self._node, state, waiting, stack or sample.stack, entered)

    def terminate(self) -> None:
        """From here on nothing that a worker does counts: one that saves and returns has not finished the task."""
        self._stopping = True
        for worker in self._workers:
            if worker.alive and worker.outcome is None:
                # Not to its group: a DataLoader whose workers die raises in the middle of the save.
                worker.send(signal.SIGTERM)
                worker.send(signal.SIGCONT)

    def _kill(self) -> None:
        self._stopping = True
        for worker in self._workers:
            if worker.alive:
                kill_group(worker.pid)

    async def kill(self) -> None:
        self._kill()
        deadline = time.monotonic() + _KILL_PATIENCE
        while self.alive and time.monotonic() < deadline:
            await self._poll(0.05)
        for worker in self._workers:
            if worker.alive:
                log.warning("Rank %d is stuck in the kernel and does not die. Going on without it.", worker.job.rank)
                worker.alive = False


def _death(worker: _Worker, code: int, moment: float) -> Failure | None:
    """The failure of a worker that ended without a word."""
    if code == 0:
        return None
    failure = Failure(Kind.EXIT, f"exited with code {code}", worker.job.rank, exit_code=code, time=moment)
    stack, sample = [], worker.sample()
    if code < 0:
        name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
        failure.kind, failure.summary = Kind.SIGNAL, f"was killed by {name}"
        with contextlib.suppress(FileNotFoundError):
            stack = stacks.from_faulthandler(worker.job.file("crash").read_text(errors="replace"))
        if code == -signal.SIGABRT and (overdue := hang.overdue(sample, time.monotonic())):
            # That is how NCCL's watchdog reports a timeout.
            failure.kind, failure.summary = Kind.TIMEOUT, f"aborted after {overdue.timeout:g} s in {overdue.operation}"
    if stack or sample.stack:
        heading = "Python stack (most recent call last):" if stack else "Last seen at (most recent call last):"
        failure.detail = "\n".join([heading, *(f"  {frame}" for frame in stack or sample.stack)])
    return failure


def _cpu_seconds(pid: int) -> float:
    try:
        return sum(psutil.Process(pid).cpu_times()[:2])
    except psutil.Error:
        return 0.0
