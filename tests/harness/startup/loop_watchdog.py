"""Notes any callback that holds a node's event loop for long.

It counts its own ticks, so a process that is frozen, or a machine that is busy, raises no alarm.
"""

import gc
import os
import sys
import threading
import time
import traceback

FILE_VARIABLE = "ELASTIC_TEST_STALLS"
CALLBACK = ("asyncio.events", "_run")
TICK, MOST_TICKS = 0.1, 10


def _frames():
    """A collection during the call can deadlock Python 3.11 before 3.11.9."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        if was_enabled:
            gc.enable()


def _running_callback(thread):
    """The frame of `Handle._run`, and the innermost one."""
    innermost = _frames().get(thread.ident)
    frames = [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []
    callbacks = (each for each in frames if (each.f_globals.get("__name__"), each.f_code.co_name) == CALLBACK)
    return next(callbacks, None), innermost


def _watch(thread, file):
    last, ticks = None, 0
    while thread.is_alive():
        callback, innermost = _running_callback(thread)
        ticks = ticks + 1 if callback and callback is last else 0
        last = callback
        if ticks == MOST_TICKS:
            with open(file, "a") as stalls:
                stalls.write("The event loop was held at:\n" + "".join(traceback.format_stack(innermost, 8)))
        time.sleep(TICK)


def _start_watched(thread, start=threading.Thread.start):
    start(thread)
    if thread.name == "elastic-node" and FILE_VARIABLE in os.environ:
        start(threading.Thread(target=_watch, args=[thread, os.environ[FILE_VARIABLE]], daemon=True))


threading.Thread.start = _start_watched
