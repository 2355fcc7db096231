"""In a pod, the fork server's interpreter starts early, and imports flytekit while the task imports the user's module.

flytekit loads this file as a plugin, in every process and before any user code, so it needs only the standard library.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Mapping

_PATIENCE = 120.0
"""An interpreter that nobody has taken by then is in another plugin's pod, and ends."""
_READ_AT_START = ("LD_", "MALLOC_", "GLIBC_", "PYTHON", "LC_", "LANG", "TZ", "FLYTE", "GRPC_")

_spares: list[tuple[subprocess.Popen, socket.socket, float]] = []


def command(path: list[str], module: str, function: str, *arguments: object) -> list[str]:
    """A new interpreter that calls a function."""
    code = (
        "import gc, json, sys; gc.disable(); sys.path[:], arguments = json.loads(sys.argv[1]); "
        f"from {module} import {function}; {function}(*arguments)"
    )
    return [sys.executable, *["-O"] * sys.flags.optimize, "-c", code, json.dumps([list(map(str, path)), arguments])]


def _start_spare() -> None:
    ours, theirs = socket.socketpair()
    with theirs:
        arguments = command(sys.path, __name__, "await_orders", theirs.fileno())
        process = subprocess.Popen(arguments, pass_fds=[theirs.fileno()], start_new_session=True)
    _spares.append((process, ours, time.monotonic()))


def take_spare(
    method: str, environment: Mapping[str, str], preload: list[str], path: list[str]
) -> tuple[subprocess.Popen, socket.socket] | None:
    """Makes a fork server of the interpreter that started early. One that cannot be that is ended."""
    if not _spares:
        return None
    process, connection, since = _spares.pop()
    if method == "forkserver" and process.poll() is None and time.monotonic() - since < _PATIENCE / 2:
        with contextlib.suppress(OSError):
            orders = [dict(environment), os.getcwd(), os.getpid(), method, preload, list(map(str, path))]
            connection.sendall(json.dumps(orders).encode() + b"\n")
            return process, connection
    connection.close()
    process.kill()
    process.wait()
    return None


def await_orders(fd: int) -> None:
    """Runs in the early interpreter. torch comes only after the orders, since it reads variables on import."""
    import select

    from .. import config  # noqa: F401
    from .forkserver import serve

    with open(fd, "rb", closefd=False) as connection:
        # The agent says no more until this has answered, so the buffer takes nothing but the orders.
        if not (select.select([connection], [], [], _PATIENCE)[0] and (orders := connection.readline())):
            return
    environment, folder, agent, method, preload, path = json.loads(orders)
    os.chdir(folder)
    changed = {name for name, _ in dict(os.environ).items() ^ environment.items()}
    # Another plugin of flytekit's may have imported numpy, which sizes its thread pool at once.
    if any(name.startswith(_READ_AT_START) or "numpy" in sys.modules for name in changed):
        arguments = command(path, serve.__module__, "serve", fd, agent, method, preload, path)
        os.execve(sys.executable, arguments, environment)
    os.environ.clear()
    os.environ.update(environment)
    serve(fd, agent, method, preload, path)


def _is_training_pod() -> bool:
    """The task is not loaded yet. The two variables together are the mark of our pod template."""
    has_mark = {"NCCL_ASYNC_ERROR_HANDLING", "TORCH_NCCL_ASYNC_ERROR_HANDLING"} <= os.environ.keys()
    return has_mark and any(os.path.basename(script) == "pyflyte-execute" for script in sys.orig_argv[1:2])


if _is_training_pod():
    with contextlib.suppress(OSError):
        _start_spare()
