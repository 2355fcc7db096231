"""Keeps the fork server fit to fork while the user's code runs in it, and sorts out what that code leaves behind."""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import os
import signal
import traceback
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from ...core import _cpython
from .. import ending
from . import refusals, unsharing

# The fork server has uses of its own for these.
_SIGNALS = {signal.SIGTERM: signal.SIG_DFL, signal.SIGINT: signal.default_int_handler, signal.SIGCHLD: signal.SIG_DFL}
_DELETING = {"rmtree", "rmdir", "unlink"}


class ProcessState:
    """The signal handlers and torch's number of threads pass on to the workers. What tidies up stays with the server.

    Otherwise the first worker to exit would delete a temporary folder that all rounds need.
    """

    def __init__(self) -> None:
        self._handlers: dict[signal.Signals, Any] = dict(_SIGNALS)
        self._exit_handlers: list[Callable[[], object]] = []

    @contextlib.contextmanager
    def kept_fit_to_fork(self, subject: str) -> Iterator[None]:
        with (
            one_thread(),
            self._usual_signal_handlers(),
            _cpython.taking_finalizers(self._exit_handlers.append),
            self._keeping_exit_handlers(),
            refusals.refusing_threads(subject),
        ):
            yield
        ending.keep_flushing_open_files()

    @contextlib.contextmanager
    def _usual_signal_handlers(self) -> Iterator[None]:
        """A child that inherited the server's deafness to SIGTERM would keep a `Pool` from ever ending."""
        servers = {number: signal.signal(number, handler) for number, handler in self._handlers.items()}
        try:
            yield
        finally:
            self._handlers = {number: signal.signal(number, handler) for number, handler in servers.items()}

    @contextlib.contextmanager
    def _keeping_exit_handlers(self) -> Iterator[None]:
        """Keeps the handlers that the block registers. Those of an import are each worker's, unless they delete."""
        register = atexit.register
        depth = _depth_of_imports()

        def keep(function: Callable, /, *arguments: Any, **options: Any) -> Callable:
            if _depth_of_imports() > depth and not _deletes(function):
                return register(function, *arguments, **options)
            self._exit_handlers.append(functools.partial(function, *arguments, **options))
            return function

        with mock.patch.object(atexit, "register", keep):
            yield

    def prepare_to_fork(self) -> None:
        # The garbage is freed once here, and the collector then writes to no page that the workers share.
        gc.collect()
        gc.freeze()
        refusals.refuse_broken_autograd()

    def give_to_worker(self) -> None:
        unsharing.unshare()
        for number, handler in self._handlers.items():
            if handler is not None and handler != _SIGNALS[number]:
                signal.signal(number, handler)

    def clean_up(self) -> None:
        for handler in reversed(self._exit_handlers):
            try:
                handler()
            except Exception:
                traceback.print_exc()
        ending.flush_streams()


def _deletes(handler: Any) -> bool:
    """Returns whether an exit handler is, or itself calls, a function that deletes files."""
    function = getattr(handler, "func", handler)
    called = getattr(getattr(function, "__code__", None), "co_names", ())
    # Lists, hooks and loggers have a `remove` too.
    has_os_remove = "remove" in called and ("os" in called or function.__globals__.get("remove") is os.remove)
    return (
        function is os.remove or has_os_remove or not _DELETING.isdisjoint([getattr(function, "__name__", ""), *called])
    )


def _depth_of_imports() -> int:
    return sum(frame.f_code.co_name == "<module>" for frame, _ in traceback.walk_stack(_cpython.callers_frame()))


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Keeps torch to one thread, since a fork deadlocks in OpenMP if its parent has run a parallel operation.

    A number of threads that is set within the block takes effect after it.
    """
    import torch

    wanted = [torch.get_num_threads()]
    torch.set_num_threads(1)
    set_num_threads = torch.set_num_threads

    def note(count: int) -> None:
        if torch.set_num_threads is note:
            wanted.append(count)
        else:
            # A module has imported this by name, and calls it after the block.
            set_num_threads(count)

    try:
        with mock.patch.object(torch, "set_num_threads", note):
            yield
    finally:
        torch.set_num_threads(wanted[-1])
