"""Notes that a worker was told to stop, whichever handler the user or a framework has set, and before that runs."""

from __future__ import annotations

import _signal
import os
import signal
from collections.abc import Callable
from typing import Any

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
noted: list[int] = []


def note_stop_signals(note: Callable[[str], None]) -> None:
    """`signal.signal` and `signal.getsignal` call these two, also where they were imported by name."""
    install, current, pid = _signal.signal, _signal.getsignal, os.getpid()

    class Noting:
        def __init__(self, handler: Callable) -> None:
            self.handler = handler

        def __call__(self, number: int, frame: Any) -> None:
            if os.getpid() == pid:
                noted.append(number)
                note(signal.Signals(number).name)
            self.handler(number, frame)

    def unwrapped(handler: Any) -> Any:
        return handler.handler if isinstance(handler, Noting) else handler

    def set_handler(number: int, handler: Any) -> Any:
        return unwrapped(install(number, Noting(handler) if number in _STOP_SIGNALS and callable(handler) else handler))

    _signal.signal, _signal.getsignal = set_handler, lambda number: unwrapped(current(number))
    signal.signal(signal.SIGINT, signal.default_int_handler)
