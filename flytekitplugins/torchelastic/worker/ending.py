"""What the end of a script does, less taking the modules apart, which with torch takes about a second."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import io
import logging
import multiprocessing.process
import multiprocessing.resource_tracker
import multiprocessing.util
import os
import sys
import threading
import time
import traceback
import weakref
from typing import Any, NoReturn

import psutil


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def forget_parents_clean_up() -> None:
    """In a fork of the task's process. Its exit handlers and children are not this worker's."""
    finalize: Any = weakref.finalize
    multiprocessing_: Any = multiprocessing
    atexit._clear()
    for info in list(finalize._registry.values()):
        info.atexit = False
    finalize._registered_with_atexit = False
    multiprocessing_.process._children.clear()
    multiprocessing_.process.current_process()._config.pop("daemon", None)
    multiprocessing_.resource_tracker._resource_tracker.__init__()
    atexit.register(multiprocessing_.util._exit_function)


def clean_up(joins_threads: bool) -> None:
    """Among the exit handlers is multiprocessing's, which waits for its children."""
    if joins_threads:
        threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    logging.shutdown()
    for each in gc.get_objects():
        if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(Exception):
                each.flush()
    flush_streams()
    ctypes.CDLL(None).fflush(None)


def await_writers(outputs: list[str]) -> None:
    """Python does not wait for a program that it has started, but an output that one has open is not whole."""
    roots = tuple(os.path.join(os.path.realpath(path), "") for path in outputs if os.path.exists(path))

    def writes(process: psutil.Process) -> bool:
        with contextlib.suppress(psutil.Error):
            return any(
                f"{file.path}/".startswith(roots) and getattr(file, "mode", "r") != "r" for file in process.open_files()
            )
        return False

    # The fork server has adopted those whose parent is gone.
    while roots and any(
        writes(each) for each in psutil.Process(os.getppid()).children(True) if each.pid != os.getpid()
    ):
        time.sleep(0.05)


def end_copy(error: BaseException | None) -> NoReturn:
    """The user's code has forked, and this copy of it has come to its end. Its exit code is its parent's to read."""
    code = error.code if isinstance(error, SystemExit) else int(error is not None)
    if error and not isinstance(error, SystemExit):
        traceback.print_exception(error)
    elif not isinstance(code, int | None):
        print(code, file=sys.stderr)
    flush_streams()
    os._exit(code or 0 if isinstance(code, int | None) else 1)
