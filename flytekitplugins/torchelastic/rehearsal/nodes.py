"""Starts a rehearsal's nodes. Each is a process with a disk of its own, which goes when the node does."""

from __future__ import annotations

import functools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from ..agent import forking, processes
from ..agent.preparing import Preparation
from ..checkpoint.tiers.copies import memory_folder
from ..core.machine import SHM_PATH
from ..flyte.pod.restarts import marks_of
from ..protocol.network import LOOPBACK
from ..worker.rehearsal import mirror
from .cluster.attempt import Attempt
from .cluster.forked import ForkedCommand
from .cluster.job import Job, Pod, Process
from .rehearsed_task import RehearsedTask

# A long lease keeps a busy laptop from losing nodes by itself, and nothing here waits for one to run out.
_TIMEOUTS = "last_call_timeout=0.1,keep_alive_interval=1,keep_alive_max_attempt=60"


def warm_up(task: RehearsedTask) -> bool:
    """Imports the libraries once for all nodes. Returns whether those can be forks of this process."""
    if sys.platform != "linux":
        return False
    before = dict(os.environ)
    os.environ.update(task.variables_of_import)
    try:
        preparation = Preparation("fork")
        preparation.import_libraries(task.libraries)
        return not preparation.error
    finally:
        os.environ.clear()
        os.environ.update(before)


class LocalJob(Job):
    """A job whose pods are processes on this machine, which talk over loopback."""

    def __init__(
        self, attempt: Attempt, task: RehearsedTask, logs: Path, variables: dict[str, str], forks: bool
    ) -> None:
        """`variables` are added to each pod's. `forks` says whether the pods can be forks of this process."""
        # With this host, no pod is special and all listen on loopback only, at ports that they find free.
        super().__init__(attempt, LOOPBACK, logs)
        self._task = task
        self._own_variables = variables | {"PET_RDZV_CONF": _TIMEOUTS}
        self._forks = forks

    def _new_pod(self, index: int) -> Pod:
        marks = functools.partial(marks_of, str(self.attempt.prefix), self.pod_name(index))
        variables = self._task.variables[index] | self._own_variables
        return _LocalPod(variables, self._forks, marks)


class _LocalPod(Pod):
    """A pod whose disk is a temporary folder, and which works in a mirror of the user's folder there."""

    def __init__(self, variables: dict[str, str], forks: bool, marks: Callable[[], list[Path]]) -> None:
        """`marks` finds the files in /dev/shm by which the pod knows of its earlier containers."""
        super().__init__()
        # The disk is apart from the rehearsal's files, as a DataLoader makes a socket here, whose path must be short.
        self._disk = Path(tempfile.mkdtemp(prefix="node-"))
        self._folder = mirror.make(Path.cwd(), self._disk)
        path = os.pathsep.join(map(self._mirrored_path, variables["PYTHONPATH"].split(os.pathsep)))
        self._variables = variables | {"TMPDIR": str(self._disk), "PWD": str(self._folder), "PYTHONPATH": path}
        self._forks = forks
        self._marks = marks
        self._seen_processes: set[psutil.Process] = set()

    def _mirrored_path(self, path: str) -> str:
        is_inside = Path(path).is_relative_to(Path.cwd())
        return str(self._folder / Path(path).relative_to(Path.cwd())) if is_inside else path

    def launch(self, command: list[str], environment: dict[str, str], log: Path) -> Process:
        environment = self._variables | environment
        if self._forks:
            return ForkedCommand(
                command, environment, self._folder, log, functools.partial(forking.die_with, os.getpid())
            )
        with open(log, "a") as output:
            return subprocess.Popen(
                command,
                env=environment,
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def tree(self) -> list[psutil.Process]:
        """Returns the pod's processes, and remembers them, as they cannot be found once the pod's own is gone."""
        found = super().tree()
        self._seen_processes.update(found)
        return found

    def remove(self) -> None:
        """Kills the pod's own process, waits a while for the others, and deletes the pod's disk and shared memory.

        With its agent gone, a fork server ends the workers and lets their libraries empty /dev/shm.
        """
        self.signal(signal.SIGSTOP, everyone=False)
        self.process.kill()
        self.process.wait()
        deadline = time.monotonic() + 2 * forking.KILL_PATIENCE
        while any(map(processes.is_running, self._seen_processes)) and time.monotonic() < deadline:
            time.sleep(0.01)
        processes.send(self._seen_processes, signal.SIGKILL)
        for pid in (self.process.pid, *(process.pid for process in self._seen_processes)):
            processes.unregister_from_openmp(pid)
        for mark in self._marks():
            mark.unlink()
        # Making a folder in memory clears away those of processes that have died.
        with memory_folder(SHM_PATH):
            shutil.rmtree(self._disk, ignore_errors=True)
