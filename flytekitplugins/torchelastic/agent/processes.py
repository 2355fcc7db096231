"""The processes that workers have started. They all stay below the fork server, which adopts orphans."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Iterable
from dataclasses import dataclass, field

import psutil

# torch's waits 2 s for new clients first.
_CLEANER_PATIENCE = 3.5
_CLEANERS = ("resource_tracker import main", "torch_shm_manager")
_HELPERS = ("from multiprocessing.spawn import", "from multiprocessing.forkserver import")


@dataclass
class Descendants:
    programs: list[psutil.Process] = field(default_factory=list)
    """They are told to stop with their worker."""
    helpers: list[psutil.Process] = field(default_factory=list)
    """Forks and multiprocessing's children, such as a DataLoader's, which must work on while their parent saves."""
    cleaners: list[psutil.Process] = field(default_factory=list)
    """Python's and torch's. They empty /dev/shm once the others are gone, and then end by themselves."""

    @property
    def all(self) -> list[psutil.Process]:
        return self.programs + self.helpers + self.cleaners

    def kill(self, waited: float) -> None:
        send(self.all if waited > _CLEANER_PATIENCE else self.programs + self.helpers, signal.SIGKILL)


def command(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        # A process whose first thread has ended is a zombie while the others still hold its memory.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    return False


def descendants(server: int, workers: Iterable[int] = ()) -> Descendants:
    """All below the server, less the workers themselves."""
    found, workers = Descendants(), set(workers)
    with contextlib.suppress(psutil.Error):
        top = psutil.Process(server)
        commands, works_for_helper = {server: command(top)}, set[int]()
        # Parents come before their children.
        for process in filter(is_running, top.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                own, parent = commands.setdefault(process.pid, command(process)), process.ppid()
                is_helper = own == commands.get(parent) or any(sign in own for sign in _HELPERS)
                is_helper |= parent == server and "torchelastic.worker.main" in own
                if process.pid in workers:
                    continue
                if any(sign in own for sign in _CLEANERS):
                    found.cleaners.append(process)
                elif is_helper or parent in works_for_helper:
                    found.helpers.append(process)
                    # What a shell's fork starts is a program, but what a DataLoader's worker starts is not.
                    if "python" in own or parent in workers | works_for_helper:
                        works_for_helper.add(process.pid)
                else:
                    found.programs.append(process)
    return found


def send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def session(process: psutil.Process) -> int | None:
    with contextlib.suppress(OSError):
        return os.getsid(process.pid)
    return None


def ancestors(process: psutil.Process) -> set[int]:
    with contextlib.suppress(psutil.Error):
        return {each.pid for each in process.parents()}
    return set()
