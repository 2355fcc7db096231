"""A node's workers in one round, as their agent sees them."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from ..core import text
from ..core.log import log
from ..core.progress import Progress
from ..core.protocol import Counted
from ..core.records import Activity, Failure, Kind, Sample, StackDump
from ..diagnosis import hang, stacks
from ..diagnosis.hints import Advisor
from ..worker.assignment import Assignment
from ..worker.main import STACK_SIGNAL, Outcome
from . import processes
from .fork_server import ForkServer
from .output import Output

EXIT_PATIENCE = 1800.0
_EXIT_REMINDER = 30.0
_KILL_PATIENCE = 10.0
_GLANCE = 0.2


@dataclass
class _Worker:
    assignment: Assignment
    pid: int
    alive: bool = True
    outcome: Outcome | None = None
    """A failure as soon as it is known. A success only once the process has exited with 0."""
    returned_at: float | None = None
    is_reminded: bool = False

    def sample(self) -> Sample:
        try:
            return Sample.from_json(self.assignment.file("sample").read_text())
        except FileNotFoundError:
            return Sample()

    def order(self, line: object) -> None:
        with (
            contextlib.suppress(OSError),
            open(os.open(self.assignment.file("orders"), os.O_WRONLY | os.O_NONBLOCK), "w") as fifo,
        ):
            print(line, file=fifo)

    def send(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, number)


class Workers:
    def __init__(
        self,
        server: ForkServer,
        assignments: list[Assignment],
        pids: list[int],
        node: str,
        advisor: Advisor,
        interval: float,
        output: Output | None,
    ) -> None:
        self._server, self._node, self._advisor, self._interval = server, node, advisor, interval
        self._workers = [_Worker(assignment, pid) for assignment, pid in zip(assignments, pids, strict=True)]
        self._stopping, self._output = False, output
        self._reported: object = None
        self._callers: list[_Worker] | None = None
        """Once the round stops, the ranks that learn of it through `should_stop`."""
        self._programs: list[psutil.Process] = []
        advisor.begin_round()

    @property
    def failures(self) -> list[Failure]:
        found = (each.outcome.failure for each in self._workers if each.outcome and each.outcome.failure)
        return sorted(found, key=lambda failure: failure.time)

    @property
    def returned(self) -> list[int]:
        return [each.assignment.rank for each in self._workers if each.outcome and not each.outcome.failure]

    @property
    def running(self) -> bool:
        return any(each.outcome is None for each in self._workers)

    @property
    def alive(self) -> bool:
        return any(each.alive for each in self._workers) or any(map(processes.is_running, self._programs))

    async def changed(self) -> None:
        """Returns when a worker has an outcome or has exited."""

        def progress() -> list[object]:
            return [self.alive, *((each.alive, each.outcome is None) for each in self._workers)]

        before = progress()
        while progress() == before:
            await self._poll(self._interval)

    def _descendants(self) -> processes.Descendants:
        return processes.descendants(self._server.pid, (each.pid for each in self._workers if each.alive))

    async def _poll(self, timeout: float) -> None:
        exits = {pid: (code, moment) for pid, code, moment in await self._server.exits(timeout)}
        for worker in self._workers:
            worker.alive &= worker.pid not in exits
        if exits:
            # A dead rank's DataLoader workers would keep its sockets open, and its peers waiting.
            programs = {each.pid for each in self._programs}
            helpers = (each for each in self._descendants().helpers if processes.session(each) in exits)
            processes.send((each for each in helpers if not programs & processes.ancestors(each)), signal.SIGKILL)
        if self._stopping:
            return
        self._advisor.watch()
        written = set(os.listdir(self._workers[0].assignment.folder))
        for worker in self._workers:
            if worker.outcome is None:
                worker.outcome = _outcome(worker, written, exits.get(worker.pid)) or self._overstay(worker)
                if worker.outcome:
                    self._complete(worker, worker.outcome)

    def _overstay(self, worker: _Worker) -> Outcome | None:
        """Python waits without limit for threads, children and exit handlers, which may be writing the outputs."""
        if worker.returned_at and worker.assignment.file("storing").exists():
            worker.returned_at = time.monotonic()
        waited = time.monotonic() - (worker.returned_at or math.inf)
        what = "returned {:g} s ago, and still waits for a thread, a child process or an exit handler"
        if waited > _EXIT_REMINDER and not worker.is_reminded:
            worker.is_reminded = True
            log.warning(
                "Rank %d %s. It has up to %g s.", worker.assignment.rank, what.format(_EXIT_REMINDER), EXIT_PATIENCE
            )
        if waited < EXIT_PATIENCE:
            return None
        hint = "What it was writing may be incomplete. End such work before the return, or make it a daemon."
        return Outcome(
            Failure(Kind.EXIT, what.format(EXIT_PATIENCE), worker.assignment.rank, hints=[hint], time=time.time())
        )

    def _complete(self, worker: _Worker, outcome: Outcome) -> None:
        assignment = worker.assignment
        owes_value = assignment.rank == 0 and assignment.setup.has_outputs and not assignment.file("ignored").exists()
        # A result counts only with the mark that is made after it.
        if not outcome.failure and owes_value and not (worker.returned_at and assignment.file("result").exists()):
            summary = "exited with code 0 instead of returning the task's outputs"
            outcome.failure = Failure(Kind.EXIT, summary, assignment.rank, time=time.time())
        if outcome.failure:
            outcome.failure.node = self._node
            if self._output and (lines := self._output.last_lines(assignment.rank)):
                told = ["Its last output, which log_ranks hides:", *(f"  {line}" for line in lines)]
                outcome.failure.detail = "\n".join([*outcome.failure.detail.splitlines(), *told])
            outcome.failure.hints += self._advisor.hints(outcome.failure)
        self._advisor.check_memory(
            f"Rank {assignment.rank} {outcome.failure.summary if outcome.failure else 'returned'}"
        )

    def activity(self) -> Activity:
        running = [each.sample() for each in self._workers if each.outcome is None]
        returned = {
            each.assignment.rank: each.outcome.collectives if each.outcome else {}
            for each in self._workers
            if each.returned_at
        }
        return hang.activity(running, returned, time.monotonic())

    def progress(self) -> Progress | None:
        found = None
        for file in filter(Path.exists, (each.assignment.file("progress") for each in self._workers)):
            # A rank that only saves has no step.
            if (own := Progress.from_json(file.read_text())).steps.last is not None:
                found = own
                break
            found = found or own
        known, self._reported = self._reported, found and found.steps
        return found if self._reported != known else None

    async def stack_dumps(self) -> list[StackDump]:
        """Where the running ranks are now. The stacks come from a signal handler, so they need no GIL."""
        running = [each for each in self._workers if each.outcome is None]
        before = [_cpu_seconds(each.pid) for each in running]
        for worker in running:
            # Until the file is there, neither is the handler.
            if worker.assignment.file("sample").exists():
                os.truncate(worker.assignment.file("stack"), 0)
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
            stack = stacks.from_faulthandler(worker.assignment.file("stack").read_text(errors="replace"))
        waiting = state != "stopped" and hang.is_waiting(sample, time.monotonic())
        entered = sample.entered.get("0") if sample.completed is None else None
        return StackDump(worker.assignment.rank, self._node, state, waiting, stack or sample.stack, entered)

    def terminate(self, may_save: bool) -> bool:
        if self._callers is None:
            alive = [each for each in self._workers if each.alive]
            self._callers = [each for each in alive if may_save and each.assignment.file("orders").exists()]
            for worker in self._callers:
                worker.order("count")
            if len(self._callers) < len(alive) or not may_save:
                self._signal([each for each in alive if each not in self._callers])
        return not self._stopping

    async def count_calls(self) -> Counted:
        callers, folder = self._callers or [], self._workers[0].assignment.folder
        while True:
            counts = {int(file.name.partition(".")[0]): int(file.suffix[1:]) for file in folder.glob("*.calls.*")}
            if all(each.assignment.rank in counts or not each.alive for each in callers):
                return Counted(max(counts.values(), default=0), any(folder.glob("*.returned")))
            await asyncio.sleep(0.005)

    def stop_at(self, call: int) -> None:
        for worker in self._callers or []:
            worker.order(call)

    def _signal(self, workers: list[_Worker]) -> None:
        """From here on nothing that a worker does counts: one that saves and returns has not finished the task."""
        self._stopping, self._programs = True, self._descendants().programs
        # A worker that has failed is running its exit handlers, or has had its signal.
        workers = [each for each in workers if each.outcome is None or each.returned_at]
        for number in (signal.SIGTERM, signal.SIGCONT):
            processes.send(self._programs, number)
            for worker in workers:
                worker.send(number)

    async def kill(self) -> None:
        """Ends all that the round has started. The launcher waits for any that the kernel does not let go."""
        if len(self.returned) == len(self._workers) and (left := self._descendants().programs):
            names = text.listing(
                [repr(text.clip([text.redact(processes.command(each))], 1)[0][:80]) for each in left], 3
            )
            log.warning("The workers have ended without waiting for %s, which is killed now.", names)
        self._stopping, since = True, time.monotonic()
        while (found := self._descendants()).all or any(each.alive for each in self._workers):
            waited = time.monotonic() - since
            if waited > _KILL_PATIENCE:
                log.warning("Some of the round's processes are stuck, and do not die.")
                break
            for worker in self._workers:
                if worker.alive:
                    worker.send(signal.SIGKILL)
            found.kill(waited)
            await self._poll(0.01)
        if self._output:
            self._output.close()


def _outcome(worker: _Worker, written: set[str], exit_: tuple[int, float] | None) -> Outcome | None:
    assignment = worker.assignment
    if f"{assignment.rank}.returned" in written:
        worker.returned_at = worker.returned_at or time.monotonic()
    said = (
        Outcome.from_json(assignment.file("outcome").read_text())
        if f"{assignment.rank}.outcome" in written
        else Outcome()
    )
    if name := next((name for name in ("SIGTERM", "SIGINT") if f"{assignment.rank}.{name}" in written), None):
        hint = "The signal did not come from its agent. Look for a `kill`, or a watchdog such as earlyoom."
        return Outcome(
            Failure(Kind.STOPPED, f"was told to stop by {name}", assignment.rank, hints=[hint], time=time.time())
        )
    if f"{assignment.rank}.stopped" in written:
        return Outcome(Failure(Kind.STOPPED, "was told to stop by should_stop()", assignment.rank, time=time.time()))
    if said.failure or not exit_:
        return said if said.failure else None
    return Outcome(_death(worker, *exit_), said.collectives)


def _death(worker: _Worker, code: int, moment: float) -> Failure | None:
    """The failure of a worker that ended without a word."""
    if code == 0:
        return None
    failure = Failure(Kind.EXIT, f"exited with code {code}", worker.assignment.rank, exit_code=code, time=moment)
    stack, sample = [], worker.sample()
    if code < 0:
        name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
        failure.kind, failure.summary = Kind.SIGNAL, f"was killed by {name}"
        with contextlib.suppress(FileNotFoundError):
            stack = stacks.from_faulthandler(worker.assignment.file("crash").read_text(errors="replace"))
        if code == -signal.SIGABRT and (overdue := hang.overdue(sample, time.monotonic())):
            # That is how NCCL's watchdog reports a timeout.
            failure.kind, failure.summary = Kind.TIMEOUT, f"aborted after {overdue.timeout:g} s in {overdue.operation}"
    failure.summary += " after its function had returned" * bool(worker.returned_at)
    if stack or sample.stack:
        heading = "Python stack (most recent call last):" if stack else "Last seen at (most recent call last):"
        failure.detail = "\n".join([heading, *(f"  {frame}" for frame in stack or sample.stack)])
    return failure


def _cpu_seconds(pid: int) -> float:
    try:
        return sum(psutil.Process(pid).cpu_times()[:2])
    except psutil.Error:
        return 0.0
