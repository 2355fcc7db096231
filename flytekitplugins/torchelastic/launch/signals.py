"""SIGTERM, by which Kubernetes takes a pod away."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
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
def catching_sigterm() -> Iterator[Departure]:
    departure = Departure()
    if threading.current_thread() is not threading.main_thread():
        yield departure
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: setattr(departure, "is_due", True))
    try:
        yield departure
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)
