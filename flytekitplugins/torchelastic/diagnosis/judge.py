"""From the nodes' reports to a round's root cause, and from the history to whether the job goes on. Pure."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ..records import Failure, History, Kind, Report, Round
from . import hang, text

if TYPE_CHECKING:
    from ..launch.plan import Plan

_VICTIMS = (Kind.PEER, Kind.TIMEOUT)


def close_round(
    round_: Round,
    reports: Mapping[str, Report | None],
    first_faults: Sequence[str],
    regrouped: bool,
    finding: Failure | None,
    plan: Plan,
) -> None:
    """`first_faults` names nodes in the order in which the store heard of their faults."""
    given = [report for report in reports.values() if report]
    returned = [rank for report in given for rank in report.returned]
    if len(returned) == round_.ranks:
        round_.succeeded = True
        return
    lost = {name: report for name, report in reports.items() if report is None or report.preempted}
    if lost:
        _lose(round_, list(lost), all(lost.values()), plan)
        return
    if regrouped:
        return
    order = {name: place for place, name in reversed(list(enumerate(first_faults)))}
    failures = [failure for report in given for failure in report.failures]
    # The sort is stable, and each node lists its own failures by its own clock.
    failures.sort(key=lambda each: (_blame(each), order.get(each.node, len(order))))
    round_.spends_restart = True
    round_.failure = failures[0] if failures else None
    if round_.failure is None or round_.failure.kind in _VICTIMS:
        sightings = [sighting for report in given for sighting in report.sightings]
        round_.failure = _behind(round_.failure, finding, hang.absent(sightings), returned)
        if round_.failure.kind is not Kind.RETURNED_EARLY:
            round_.evidence = hang.evidence(sightings, returned)
    round_.fell = sorted(each.rank for each in failures if each.rank is not None and each is not round_.failure)


def _blame(failure: Failure) -> int:
    return {Kind.HARDWARE: 1, Kind.TIMEOUT: 2, Kind.PEER: 3}.get(failure.kind, 0)


def _behind(victim: Failure | None, finding: Failure | None, stuck: Sequence, returned: list[int]) -> Failure:
    """The cause of a round in which no rank failed by itself."""
    if finding or victim is None:
        return finding or Failure(Kind.PEER, "the workers stopped with no failure of their own")
    if victim.kind is Kind.TIMEOUT and stuck:
        first = min(stuck, key=lambda each: each.rank)
        summary = f"a collective timed out waiting for {text.ranks(each.rank for each in stuck)}"
        return Failure(Kind.TIMEOUT, f"{summary} on {first.node}", hints=victim.hints, time=victim.time)
    if returned and not stuck:
        return dataclasses.replace(hang.returned_early(returned), detail=f"Rank {victim.rank}: {victim.detail}")
    return victim


def _lose(round_: Round, names: list[str], preempted: bool, plan: Plan) -> None:
    how = "told to stop (SIGTERM), as by a preemption" if preempted else "lost: it died or went silent"
    round_.failure = Failure(Kind.NODE_LOST, f"node {text.listing(names)} was {how}", node=text.listing(names))
    # A range that still has its minimum does what it was asked to.
    round_.spends_restart = len(round_.nodes) - len(names) < plan.min_nodes


def after_host_loss(history: History, plan: Plan, now: float) -> History:
    """Closes the last round of a history whose writer is gone. A success that it did not upload is none."""
    if history.rounds and (history.rounds[-1].ended is None or history.rounds[-1].succeeded):
        last = history.rounds[-1]
        last.ended, last.succeeded = now, False
        _lose(last, last.nodes[:1], False, plan)
    return history


def forget_details(history: History) -> None:
    """Only the last round is ever shown in full."""
    for round_ in history.rounds[-2:-1]:
        round_.evidence, round_.fell = [], []
        if round_.failure:
            round_.failure.detail = ""


def has_succeeded(history: History) -> bool:
    return bool(history.rounds) and history.rounds[-1].succeeded


def is_decided(history: History, plan: Plan) -> bool:
    return has_succeeded(history) or history.obstacle is not None or history.restarts > plan.max_restarts


def cause(history: History) -> Failure:
    failure = history.obstacle or history.rounds[-1].failure
    assert failure is not None
    return failure


def absence(names: Sequence[str], plan: Plan, unreachable: str | None = None) -> Failure:
    came = f"{len(names)} of {plan.min_nodes} nodes came ({text.listing(names)})"
    summary = f"only {came} to {plan.address} in {plan.join_timeout:g} s"
    if unreachable:
        summary = f"worker 0 did not answer at {plan.address} in {plan.join_timeout:g} s ({unreachable}); {came}"
    hint = (
        f"If pods take longer than that to be scheduled, raise rdzv_configs={{'join_timeout': {plan.join_timeout:g}}}. "
        "If they are running, check that DNS, NetworkPolicy or a service mesh lets them reach that address."
    )
    return Failure(Kind.ABSENT, summary, hints=[hint])
