"""Notes that a worker was told to stop, whichever handler the user or a framework has set, and before that runs."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from typing import Any

from ..core import _cpython

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
noted: list[int] = []


def note_stop_signals(note: Callable[[str], None]) -> None:
    pid = os.getpid()

    class Noting:
        def __init__(self, handler: Callable) -> None:
            self.handler = handler

        def __call__(self, number: int, frame: Any) -> None:
            if os.getpid() == pid:
                noted.append(number)
                note(signal.Signals(number).name)
            self.handler(number, frame)

    def wrap(number: int, handler: Any) -> Any:
        return Noting(handler) if number in _STOP_SIGNALS and callable(handler) else handler

    def unwrap(handler: Any) -> Any:
        return handler.handler if isinstance(handler, Noting) else handler

    _cpython.route_signal_handlers(wrap, unwrap)
    signal.signal(signal.SIGINT, signal.default_int_handler)
