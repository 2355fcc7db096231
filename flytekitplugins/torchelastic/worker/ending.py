"""What the end of a script does, less taking the modules apart, which with torch takes about a second."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import io
import logging
import os
import sys
import time
import traceback
from typing import NoReturn

import psutil

from ..core import _cpython


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def clean_up(joins_threads: bool) -> None:
    """Among the exit handlers is multiprocessing's, which waits for its children."""
    if joins_threads:
        _cpython.join_threads()
    _cpython.run_exit_handlers()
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
    code = 0
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        code = error.code or 0
    elif isinstance(error, SystemExit):
        print(error.code, file=sys.stderr)
        code = 1
    elif error:
        traceback.print_exception(error)
        code = 1
    flush_streams()
    os._exit(code)
