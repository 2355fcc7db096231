"""A thread in each worker that publishes its collective counters, and where its main thread is."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from types import FrameType
from typing import Any

from ..core import _torch
from ..core.log import log
from ..core.records import Pending, Sample
from ..diagnosis import stacks
from ..diagnosis.hang import JOINS

INTERVAL = 1.0
SWITCH = "FLYTE_ELASTIC_PROBE"
# Only a wait this long is worth a copy of the flight recorder.
_LOOK_UP_AFTER = 1.5
_WAITING_FILES = tuple(os.path.join("torch", "distributed", name) for name in ("distributed_c10d.py", "rendezvous.py"))
_DDP_SETUP = ("_verify_param_shape_across_processes", "_sync_params_and_buffers")


class Probe:
    def __init__(self, publish: Callable[[Sample], None], speaks: bool) -> None:
        self._publish, self._speaks = publish, speaks
        self._last = Sample(changed_at=time.monotonic())
        self._counters: object = None
        self._looked_up, self._joins, self._replays = False, 0, 0
        self._call: object = None
        self._pending: list[Pending] | None = None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="elastic-probe", daemon=True)

    def start(self) -> None:
        self._publish(self._last)
        self._is_on = os.environ.get(SWITCH, "1").strip().lower() not in ("0", "false", "no", "off")
        if not self._is_on:
            self._say(f"{SWITCH} has turned the probe off, so no hang is reported, and hang_timeout has no effect.")
            return
        _torch.turn_on_flight_recorder()
        _torch.on_new_default_group(lambda: setattr(self, "_joins", self._joins + 1))
        graph: Any = sys.modules["torch"].cuda.CUDAGraph
        replay = graph.replay

        def counted(*arguments: Any) -> Any:
            # The collectives in a CUDA graph run none of the code that counts them.
            self._replays += 1
            return replay(*arguments)

        graph.replay = counted
        self._thread.start()

    def stop(self) -> dict[str, int]:
        """The counts of collectives that are certain. A group's name means another group after a second join."""
        self._stopped.set()
        with contextlib.suppress(Exception):
            if self._is_on:
                self._thread.join(1)
                return {JOINS: self._joins} | (_torch.collectives_entered(unmixed=True) if self._joins == 1 else {})
        return {}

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
        changed = (entered, counters, self._replays) != self._counters
        self._counters = (entered, counters, self._replays)
        unfinished = counters is not None and counters[0] != counters[1] and bool(entered)
        if changed:
            self._looked_up, self._pending = False, None
        elif unfinished and not self._looked_up and now - last.changed_at > _LOOK_UP_AFTER:
            self._looked_up, self._pending = True, _torch.pending_collectives()
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        # Point-to-point calls, joining a group and NCCL's first collective are in no counter.
        is_in_ddp = bool(frame and frame.f_code.co_name in _DDP_SETUP)
        is_in_call = is_in_ddp or bool(frame and frame.f_code.co_filename.endswith(_WAITING_FILES))
        waiting = is_in_call or (unfinished if self._pending is None else bool(self._pending))
        call, self._call = self._call, frame and is_in_call and (id(frame), frame.f_lasti)
        is_joining = is_in_call and not entered and _joins_all_ranks(frame)
        # NCCL connects the ranks inside a group's first collective, before there is any work for its watchdog to time.
        is_unrecorded = not self._pending and (not any(entered.values()) or _torch.backend_names() != {"gloo"})
        is_uncovered = is_in_call and call == self._call and (is_in_ddp or is_unrecorded)
        pending = self._pending or []
        if self._joins > 1:
            pending = [dataclasses.replace(each, number=0) for each in pending]
        return Sample(
            entered=last.entered | entered,
            completed=counters[1] if counters else None,
            pending=[Pending(JOINS, "init_process_group", self._joins + 1, 0)] if is_joining else pending,
            in_group=bool(entered),
            waiting_since=((None if changed else last.waiting_since) or now) if waiting else None,
            uncovered=_timeout_in_force(frame) if is_uncovered else None,
            stack=stacks.from_frame(frame),
            changed_at=now if changed else last.changed_at,
            taken_at=now,
        )


def _calls_of_torch(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        if frame.f_code.co_filename.endswith(_WAITING_FILES):
            yield frame
        frame = frame.f_back


def _joins_all_ranks(frame: FrameType | None) -> bool:
    calls = (each for each in _calls_of_torch(frame) if each.f_code.co_name == "init_process_group")
    return any(str(each.f_locals.get("world_size")) in ("-1", os.environ["WORLD_SIZE"]) for each in calls)


def _timeout_in_force(frame: FrameType | None) -> float:
    """The longest that could apply, as a framework may have given its own. 0 if one is not known."""
    given = [
        timeout for each in _calls_of_torch(frame) if isinstance(timeout := each.f_locals.get("timeout"), timedelta)
    ]
    timeouts = [*given, *_torch.group_timeouts()]
    return 0 if None in timeouts else max((each.total_seconds() for each in timeouts if each), default=0)
