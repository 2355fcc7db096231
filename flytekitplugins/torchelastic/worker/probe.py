"""A thread in each worker that publishes its collective counters, and where its main thread is."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

from ..core import _torch
from ..core.log import log
from ..core.records import Pending, Sample
from ..diagnosis import stacks
from ..diagnosis.hang import JOINING

INTERVAL = 1.0
# Only a wait this long is worth a copy of the flight recorder.
_LOOK_UP_AFTER = 1.5
_WAITING_FILES = tuple(os.path.join("torch", "distributed", name) for name in ("distributed_c10d.py", "rendezvous.py"))


class Probe:
    def __init__(self, publish: Callable[[Sample], None], speaks: bool) -> None:
        self._publish, self._speaks = publish, speaks
        self._last = Sample(changed_at=time.monotonic())
        self._counters: object = None
        self._looked_up = False
        self._pending: list[Pending] | None = None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="elastic-probe", daemon=True)

    def start(self) -> None:
        self._publish(self._last)
        self._thread.start()

    def stop(self) -> Sample:
        self._stopped.set()
        with contextlib.suppress(Exception):
            self._thread.join(1)
            self._last.entered |= _torch.collectives_entered()
        return self._last

    def _run(self) -> None:
        while not self._stopped.wait(INTERVAL):
            try:
                self._last = self._take()
                self._publish(self._last)
            except Exception as error:
                self._say(f"Hangs cannot be looked into here: {error!r}")

    def _say(self, message: str) -> None:
        if self._speaks:
            self._speaks = False
            log.info("%s", message)

    def _take(self) -> Sample:
        now, last = time.monotonic(), self._last
        entered, counters = _torch.collectives_entered(), _torch.collective_counters()
        if counters is None and any(entered.values()) and entered == last.entered:
            self._say("This torch or backend does not count completed collectives, so hang reports will say less.")
        changed = (entered, counters) != self._counters
        self._counters = (entered, counters)
        unfinished = counters is not None and counters[0] != counters[1] and bool(entered)
        if changed:
            self._looked_up, self._pending = False, None
        elif unfinished and not self._looked_up and now - last.changed_at > _LOOK_UP_AFTER:
            self._looked_up, self._pending = True, _torch.pending_collectives()
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        # Point-to-point calls and joining a group are in no counter.
        waiting = bool(frame and frame.f_code.co_filename.endswith(_WAITING_FILES))
        waiting |= unfinished if self._pending is None else bool(self._pending)
        return Sample(
            entered=last.entered | entered,
            completed=counters[1] if counters else None,
            pending=[JOINING] if waiting and not entered and _joins_all_ranks(frame) else self._pending or [],
            in_group=bool(entered),
            waiting_since=((None if changed else last.waiting_since) or now) if waiting else None,
            stack=stacks.from_frame(frame),
            changed_at=now if changed else last.changed_at,
            taken_at=now,
        )


def _joins_all_ranks(frame: FrameType | None) -> bool:
    while frame and not (
        frame.f_code.co_name == "init_process_group" and frame.f_code.co_filename.endswith(_WAITING_FILES)
    ):
        frame = frame.f_back
    return frame is not None and str(frame.f_locals.get("world_size")) in ("-1", os.environ["WORLD_SIZE"])
