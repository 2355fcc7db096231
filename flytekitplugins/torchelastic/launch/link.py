"""torch's TCPStore: serving it, and calling it without ever waiting for good on a host that has gone silent."""

from __future__ import annotations

import concurrent.futures
import math
import queue
import socket
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import TCPStore

from .plan import LOOPBACK

_SLICE = 0.25


class StoreLost(Exception):
    """The store has closed its connection or does not answer."""


def serve(port: int, loopback_only: bool) -> TCPStore:
    if not loopback_only:
        return TCPStore("localhost", port, is_master=True, wait_for_workers=False)
    # Left to itself, TCPStore listens on every interface, whatever host it is given.
    listener = socket.create_server((LOOPBACK, port), backlog=socket.SOMAXCONN)
    port, fd = listener.getsockname()[1], listener.detach()
    # In older versions of torch, only the server without libuv takes a socket.
    libuv = torch.__version__ >= "2.13"
    return TCPStore(LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=fd, use_libuv=libuv)


class Link:
    """A client whose calls run in a thread of their own, because TCPStore's timeouts need the host's answer."""

    def __init__(self, host: str, port: int, patience: float, connect_timeout: float) -> None:
        self.patience = patience
        self._lost = False
        self._requests: queue.SimpleQueue = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="elastic-store", daemon=True)
        self._thread.start()
        self._store: Any = None
        try:
            self._store = self._run(lambda: TCPStore(host, port, timeout=timedelta(seconds=connect_timeout)))
        except StoreLost:
            self.close()
            raise

    def _work(self) -> None:
        while request := self._requests.get():
            future, action = request
            try:
                future.set_result(action())
            except Exception as error:
                future.set_exception(StoreLost(str(error).partition("\n")[0]))
            del request, future, action

    def _run(self, action: Callable[[], Any]) -> Any:
        future: concurrent.futures.Future = concurrent.futures.Future()
        if not self._lost:
            self._requests.put((future, action))
        # Counted in slices, so that time in which this process was itself frozen is not held against the host.
        slices = 0
        while not self._lost and slices < math.ceil(self.patience / _SLICE):
            try:
                return future.result(_SLICE)
            except concurrent.futures.TimeoutError:
                slices += 1
            except StoreLost:
                self._lost = True
                raise
        self._lost = True
        raise StoreLost(f"no answer for {self.patience:g} s")

    def call(self, method: str, *arguments: Any) -> Any:
        return self._run(lambda: getattr(self._store, method)(*arguments))

    def read(self, *keys: str) -> list[str]:
        """The values of keys that are known to be there."""
        return [value.decode() for value in self.call("multi_get", list(keys))] if keys else []

    def close(self) -> None:
        self._lost = True
        self._requests.put(None)
        self._thread.join(_SLICE)
        self._store = None


class Pause:
    """Polls fast at first, when an answer is likely, and slower the longer it takes."""

    def __init__(self, longest: float = 0.25) -> None:
        self._since, self._longest = time.monotonic(), longest

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._since

    def __call__(self) -> None:
        time.sleep(min(max(self.elapsed / 10, 0.004), self._longest))
