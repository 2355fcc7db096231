"""A pod that has no connection to the store: before worker 0 is there, after it is lost, and at the job's end."""

from __future__ import annotations

import contextlib
import select
import socket
import time
from typing import TYPE_CHECKING

from ..diagnosis import judge
from ..log import log
from ..records import History
from . import board
from .ledger import SharedLedger
from .link import Link, StoreLost, serve
from .plan import Plan, pod_name
from .signals import Departure, Leaving
from .verdict import VerdictIsWritten

if TYPE_CHECKING:
    from torch.distributed import TCPStore

_POLL = 0.25
# Long enough for another pod's claim, made at the same moment, to land.
_CLAIM_SETTLE = 1.5
_DECK_PATIENCE = 15.0


class GaveUp(Exception):
    """Worker 0 is not coming, and this pod is the one to say so."""

    def __init__(self, history: History) -> None:
        self.history = history


class Standby:
    def __init__(self, plan: Plan, name: str, ledger: SharedLedger, departure: Departure) -> None:
        assert plan.endpoint is not None
        self._plan, self._name, self._ledger, self._departure = plan, name, ledger, departure
        self._endpoint = plan.endpoint
        self._pulse: bytes | None = None
        self._pulse_at = time.monotonic()
        self._has_connected = False

    def try_to_host(self) -> TCPStore | None:
        host, port = self._endpoint
        # All pods of a job get the same settings, so a pod's name outranks is_host.
        certain = name.endswith("-worker-0") if (name := pod_name(host)) else self._plan.is_host
        if certain:
            return serve(port, loopback_only=False)
        # With no name to go by: the first process to take the port on the machine that has the address.
        if certain is None and not self._has_connected and _is_free_here(host, port):
            with contextlib.suppress(RuntimeError):
                return serve(port, loopback_only=False)
        return None

    def reach(self) -> Link | TCPStore:
        """A connection to the store, or the store itself if this pod turns out to be its host."""
        plan, since = self._plan, time.monotonic()
        reminded = checked = since - board.REMINDER_INTERVAL
        self._pulse_at, signed_in = since, False
        while True:
            if self._departure.is_due:
                raise Leaving
            if (store := self.try_to_host()) is not None:
                return store
            try:
                # torch would back off for ever longer while the name does not resolve or the port is closed.
                socket.create_connection(self._endpoint, timeout=2).close()
                link = Link(*self._endpoint, plan.lease * 2 / 3, plan.read_timeout)
                self._has_connected = True
                return link
            except (OSError, StoreLost) as error:
                reason = "its name does not resolve" if isinstance(error, socket.gaierror) else str(error)
            now = time.monotonic()
            if now - checked >= plan.beat_interval:
                checked = now
                if self._ledger.has_verdict():
                    raise VerdictIsWritten
                if not signed_in:
                    signed_in = True
                    self._ledger.sign_in(self._name)
                self._give_up_if_due(now - since, reason)
            if now - reminded >= board.REMINDER_INTERVAL:
                reminded = now
                log.info(
                    "Waiting for worker 0 at %s (%s): %d s of join_timeout=%g.",
                    *(plan.address, reason, now - since, plan.join_timeout),
                )
            time.sleep(_POLL)

    def _owner_is_silent(self) -> bool:
        pulse = self._ledger.pulse()
        if pulse != self._pulse:
            self._pulse, self._pulse_at = pulse, time.monotonic()
        return pulse is None or time.monotonic() - self._pulse_at > self._plan.lease

    def _give_up_if_due(self, waited: float, reason: str) -> None:
        # An owner that lives, out of this pod's reach, will write the real verdict.
        if not self._owner_is_silent():
            return
        history = judge.after_host_loss(self._ledger.history(), self._plan, time.time())
        if not judge.is_decided(history, self._plan):
            if waited < self._plan.join_timeout:
                return
            history.obstacle = judge.absence(self._ledger.signed_in(), self._plan, reason)
        self._ledger.take_over()
        time.sleep(_CLAIM_SETTLE)
        if self._ledger.is_owner():
            raise GaveUp(history)

    def await_host_exit(self) -> None:
        """Worker 0 uploads the outputs and then the deck, for as long as that takes, and exits."""
        self._pulse_at, written_at, pause = time.monotonic(), None, 0.0
        with contextlib.suppress(OSError), socket.create_connection(self._endpoint, timeout=2) as connection:
            while not self._departure.is_due and not select.select([connection], [], [], _POLL)[0]:
                pause += _POLL
                if pause < self._plan.beat_interval:
                    continue
                pause = 0.0
                written_at = written_at or (time.monotonic() if self._ledger.has_verdict() else None)
                if time.monotonic() - written_at > _DECK_PATIENCE if written_at else self._owner_is_silent():
                    break
        if self._ledger.has_verdict():
            raise VerdictIsWritten


def _is_free_here(host: str, port: int) -> bool:
    with contextlib.suppress(OSError):
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(address, family=family).close()
        return True
    return False
