"""Running this process's nodes until the job is decided: all of them on loopback, or one pod's."""

from __future__ import annotations

import contextlib
from concurrent.futures import ThreadPoolExecutor

from torch.distributed import TCPStore
from torch.distributed.elastic.rendezvous import RendezvousTimeoutError

from ..checkpoint.keeper import Keeper
from ..errors import RetryableError
from ..log import log
from ..records import History
from .agent import Agent, Station
from .ledger import Ledger, SharedLedger
from .link import Link, StoreLost, serve
from .plan import LOOPBACK, Plan
from .referee import Referee
from .signals import Departure, Leaving
from .standby import GaveUp, Standby

# The other pods take the store's closing for the sign that the verdict has been uploaded.
_served_until_exit: list[TCPStore] = []


class JoinTimeoutError(RetryableError, RendezvousTimeoutError):
    """Too few nodes came. The stock plugin raises torch's error for that."""


def run_here(plan: Plan, stations: list[Station], keeper: Keeper, departure: Departure) -> History:
    return _host(plan, serve(0, loopback_only=True), stations, Ledger(), keeper, departure)


def run_in_job(plan: Plan, station: Station, ledger: SharedLedger, keeper: Keeper, departure: Departure) -> History:
    """Returns only in the pod that owes the verdict."""
    standby = Standby(plan, station.node.name, ledger, departure)
    while True:
        try:
            reached = standby.reach()
        except GaveUp as end:
            return end.history
        if not isinstance(reached, Link):
            _served_until_exit.append(reached)
            ledger.keep_pulse(min(plan.keep_alive_interval, plan.lease / 3))
            return _host(plan, reached, [station], ledger, keeper, departure)
        try:
            with contextlib.closing(reached):
                Agent(plan, station, reached, departure).run()
        except StoreLost as error:
            log.warning("Lost the store at %s (%s). This node's workers are stopped.", plan.address, error)
        else:
            standby.await_host_exit()


def _host(
    plan: Plan, store: TCPStore, stations: list[Station], ledger: Ledger, keeper: Keeper, departure: Departure
) -> History:
    with contextlib.ExitStack() as stack:

        def connect() -> Link:
            # A store in this very process is never lost, however busy the machine.
            link = Link(LOOPBACK if plan.endpoint is None else "localhost", store.port, 3600, plan.read_timeout)
            return stack.enter_context(contextlib.closing(link))

        referee = Referee(plan, connect(), stations[0].node.name, ledger, keeper, departure)
        links = {station.node.name: connect() for station in stations}

        def attend(station: Station) -> None:
            try:
                Agent(plan, station, links[station.node.name], departure, referee.nudge).run()
            except Leaving:
                pass
            except Exception:
                # Nothing replaces a node in this process, so the others must not wait for one.
                departure.is_due = departure.is_urgent = True
                raise

        pool = stack.enter_context(ThreadPoolExecutor(len(stations), "elastic-agent"))
        referee.start()
        stack.callback(referee.dismiss)
        try:
            others = [pool.submit(attend, station) for station in stations[1:]]
            attend(stations[0])
            referee.join()
            for other in others:
                other.result()
        except BaseException:
            departure.is_due = departure.is_urgent = True
            raise
    if referee.error:
        raise RetryableError(
            f"The job cannot go on: {type(referee.error).__name__}: {referee.error}"
        ) from referee.error
    if not referee.decided:
        raise Leaving
    return referee.history
