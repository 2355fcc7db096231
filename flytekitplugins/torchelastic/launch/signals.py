"""SIGTERM, by which Kubernetes takes a pod away."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass


class Leaving(SystemExit):
    """Ends the process with no verdict. flytekit would turn any `Exception` into an error file and exit code 0."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


@dataclass
class Departure:
    """Plain flags, since a signal handler cannot safely take the lock of an `Event`."""

    is_due: bool = False
    is_urgent: bool = False


@contextlib.contextmanager
def _on_sigterm(handler: Callable[..., None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)


@contextlib.contextmanager
def catching_sigterm() -> Iterator[Departure]:
    departure = Departure()
    with _on_sigterm(lambda *_: setattr(departure, "is_due", True)):
        yield departure


def leaving_on_sigterm() -> contextlib.AbstractContextManager[None]:
    """Process 1 of a container ignores a signal that it has no handler for."""

    def leave(*_: object) -> None:
        raise Leaving

    return _on_sigterm(leave)
