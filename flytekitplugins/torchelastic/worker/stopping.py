"""`should_stop`, and the thread through which a rank's agent asks for its count of calls and tells it where to stop."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable
from pathlib import Path

from ..core.log import say_once


class Calls:
    def __init__(self, file: Callable[[str], Path]) -> None:
        self._file, self._lock, self._count, self._stop_at = file, threading.RLock(), 0, math.inf

    def make(self) -> bool:
        with self._lock:
            self._count += 1
            if self._count == 1:
                # Opened for writing too, so that the agent's closing is no end of file. Its name comes last.
                os.mkfifo(draft := self._file("orders.draft"))
                orders = os.open(draft, os.O_RDWR)
                draft.replace(self._file("orders"))
                threading.Thread(target=self._agree, args=[orders], name="elastic-stop", daemon=True).start()
            if self._count == self._stop_at:
                self._file("stopped").touch()
            return self._count >= self._stop_at

    @property
    def has_stopped(self) -> bool:
        return self._count >= self._stop_at

    def _agree(self, fd: int) -> None:
        with open(fd) as orders:
            orders.readline()
            # No call returns between this rank's answer and the agreement, so none can pass the agreed one.
            with self._lock:
                self._file(f"calls.{self._count}").touch()
                self._stop_at = int(orders.readline()) or math.inf


_calls: Calls | None = None


def enter(file: Callable[[str], Path]) -> None:
    global _calls
    _calls = Calls(file)


def has_stopped() -> bool:
    return _calls is not None and _calls.has_stopped


def should_stop() -> bool:
    """Every rank calls it once a step. It makes no collective, and waits for no GPU.

    After a preemption, or before a resize, it turns true at the same call on all ranks: save then, and leave the
    function. From then on the round is void, whatever the function returns.
    """
    if _calls:
        return _calls.make()
    say_once("should_stop() is called outside an elastic task, so it is always false.")
    return False
