"""The process that makes a node's workers, and ends them when its agent is gone.

The start methods differ only in how it comes to be, and in whether its children start a new interpreter:

    forkserver   a new interpreter that has imported torch and flytekit, and no user code
    fork         a fork of the task's process, made before the agent has threads or sockets
    spawn        the same fork, whose children exec

multiprocessing's fork server would not do: it is one for the whole process, keeps the first task's imports and
variables, runs `__main__` again, and its children outlive a killed parent.
"""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import gc
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

from ..core.concurrency import readable
from ..core.log import log
from ..diagnosis import gpus
from ..errors import ElasticError, RetryableError
from ..worker import ending, variables
from ..worker import main as worker
from ..worker.assignment import Assignment
from . import processes

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_IMPORT_PATIENCE = 900
# The first optimizer imports torch._dynamo, which takes seconds.
_ALWAYS_PRELOADED = ("torch", "torch.distributed", "torch._dynamo")


class ForkServer:
    """The agent's end. `call` is inherited by workers that are forked from the task's process."""

    def __init__(
        self, method: str, preload: Sequence[str], environment: dict[str, str], path: list[str], call: worker.Invocation
    ) -> None:
        self._method, self._preload, self._path, self._call = method, list(preload), path, call
        self._environment = environment
        self._exits: list[tuple[int, int, float]] = []
        self._children: set[int] = set()
        self._launch()

    def _launch(self) -> None:
        self._ready = False
        self._process: subprocess.Popen | None = None
        ours, theirs = socket.socketpair()
        arguments = (theirs.fileno(), os.getpid(), self._method, self._preload, self._path)
        if self._method == "forkserver":
            self._process = subprocess.Popen(
                _command(self._path, __name__, "serve", *arguments),
                env=self._environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
            self.pid = self._process.pid
        else:
            self.pid = _fork()
            if self.pid == 0:
                with _never_returning():
                    ours.close()
                    os.setsid()
                    os.environ.clear()
                    os.environ.update(self._environment)
                    serve(*arguments, call=self._call)
        theirs.close()
        self._connection = Connection(ours.detach())

    async def _readable(self, timeout: float | None) -> bool:
        await readable(self._connection.fileno(), timeout)
        return self._connection.poll()

    async def ready(self) -> None:
        if self._connection.closed:
            self._launch()
        if self._ready:
            return
        if not await self._readable(_IMPORT_PATIENCE):
            raise RetryableError(f"Importing torch and {self._preload} has not ended in {_IMPORT_PATIENCE} s.")
        try:
            error, note = self._connection.recv()
        except (EOFError, OSError):
            raise RetryableError(f"The fork server died while importing torch and {self._preload}.") from None
        if error:
            raise ElasticError(error)
        if note:
            log.warning(note)
        self._ready = True

    async def start(self, assignments: Sequence[str]) -> list[int] | None:
        """The workers' process ids, or None if the server has died."""
        try:
            self._connection.send(list(assignments))
            while await self._readable(None) and not isinstance(message := self._connection.recv(), list):
                self._note_exit(message)
        except (EOFError, OSError):
            self.close()
            return None
        except asyncio.CancelledError:
            self._ready = False
            self.close()
            raise
        self._children.update(message)
        return message

    async def exits(self, timeout: float) -> list[tuple[int, int, float]]:
        """The process id, exit code and time of each worker that has ended since the last call."""
        if not self._exits:
            await (asyncio.sleep(timeout) if self._connection.closed else self._readable(timeout))
        try:
            while not self._connection.closed and self._connection.poll():
                self._note_exit(self._connection.recv())
        except (EOFError, OSError):
            self.close()
        exits, self._exits = self._exits, []
        return exits

    def _note_exit(self, message: tuple[int, int, float]) -> None:
        if message[0] in self._children:
            self._children.remove(message[0])
            self._exits.append(message)

    def close(self) -> None:
        if self._connection.closed:
            return
        for pid in list(self._children):
            kill_group(pid)
            self._note_exit((pid, -signal.SIGKILL, time.time()))
        with contextlib.suppress(OSError):
            self._connection.send(None)
        if self._ready:
            # It closes its end once it has reaped every descendant.
            with contextlib.suppress(EOFError, OSError):
                while self._connection.poll(5):
                    self._connection.recv()
        self._connection.close()
        kill_group(self.pid)
        with contextlib.suppress(ChildProcessError):
            self._process.wait() if self._process else os.waitpid(self.pid, 0)


def _command(path: list[str], module: str, function: str, *arguments: object) -> list[str]:
    """A new interpreter that calls a function."""
    code = (
        "import gc, json, sys; gc.disable(); sys.path[:], arguments = json.loads(sys.argv[1]); "
        f"from {module} import {function}; {function}(*arguments)"
    )
    return [sys.executable, *["-O"] * sys.flags.optimize, "-c", code, json.dumps([list(map(str, path)), arguments])]


def kill_group(pid: int) -> None:
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            return kill(pid, signal.SIGKILL)
    return None


def serve(fd: int, agent: int, method: str, preload: list[str], path: list[str], call: Any = None) -> NoReturn:
    with _never_returning():
        # Only the agent decides when this ends. Until it can see the agent's socket close, the kernel does.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        _die_with(agent)
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        sys.path[:] = path
        connection = Connection(fd)
        with variables.recording([*_ALWAYS_PRELOADED, *preload]) as readers:
            error, note = (None, None) if method == "spawn" else _import_libraries(preload, method == "fork")
        _prctl(_PR_SET_PDEATHSIG, 0)
        with contextlib.suppress(EOFError, ConnectionError):
            connection.send((error, note))
            _answer(connection, method == "spawn" or (method == "forkserver" and note is not None), call, readers)
        _end_descendants()
    raise AssertionError("unreachable")


def _import_libraries(preload: list[str], forked: bool) -> tuple[str | None, str | None]:
    """Returns an error, or else why workers cannot be forked from here, or neither."""
    gc.disable()
    note = None
    with gpus.cuda_checks_through_nvml():
        for name in (*_ALWAYS_PRELOADED, *preload):
            try:
                with contextlib.nullcontext() if name in _ALWAYS_PRELOADED else _one_thread():
                    importlib.import_module(name)
            except BaseException as error:
                reason = "".join(traceback.format_exception_only(error)).strip()
                return f"preload: importing {name!r} failed: {reason}", None
            if gpus.cuda_is_touched():
                note = f"Importing {name!r} initialised CUDA, which a forked process cannot use."
                if forked:
                    return f"{note} Leave it out of preload, or use start_method='spawn'.", None
                note += " The workers start with 'spawn' instead."
                break
    # The collector would otherwise write to every object, and so copy its page into every worker.
    gc.freeze()
    gc.enable()
    return None, note


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """A fork deadlocks in OpenMP if its parent has run a parallel operation."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def _answer(
    connection: Connection, fresh_interpreter: bool, call: worker.Invocation | None, readers: variables.Readers
) -> None:
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    server = os.getpid()

    def start(assignment: str) -> int:
        if pid := _fork():
            return pid
        with _never_returning():
            os.setsid()
            signal.set_wakeup_fd(-1)
            connection.close()
            os.close(woken)
            os.close(wake)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            _die_with(server)
            if fresh_interpreter:
                os.environ.update(Assignment.load(assignment).environment)
                os.execv(sys.executable, _command(sys.path, worker.__name__, "main", assignment))
            worker.main(assignment, call, readers)
        raise AssertionError("unreachable")

    while True:
        ready = wait([connection, woken])
        if woken in ready:
            os.read(woken, 4096)
        for pid, code in _reaped():
            connection.send((pid, code, time.time()))
        if connection in ready:
            if (assignments := connection.recv()) is None:
                return
            connection.send([start(assignment) for assignment in assignments])


def _reaped() -> Iterator[tuple[int, int]]:
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])


def _end_descendants() -> None:
    since = time.monotonic()
    while (found := processes.descendants(os.getpid())).all and (waited := time.monotonic() - since) < 4:
        found.kill(waited)
        time.sleep(0.005)
    list(_reaped())


def _fork() -> int:
    ending.flush_streams()
    with warnings.catch_warnings():
        # Python 3.12 warns of any thread. Those here are idle event loops and thread pools.
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


@contextlib.contextmanager
def _never_returning() -> Iterator[None]:
    """A forked process must not unwind into its parent's code."""
    try:
        yield
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def _die_with(parent: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
