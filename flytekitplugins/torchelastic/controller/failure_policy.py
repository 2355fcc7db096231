"""Pure functions that find a round's root cause in the nodes' reports, and say whether the job goes on."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..core import text
from ..diagnosis import hang, summary
from ..protocol.messages import StopReason
from ..protocol.records.activity import StackDump
from ..protocol.records.failures import FAULTS_OF_A_BAD_NODE, DeviceFaults, Failure, FailureKind
from ..protocol.records.nodes import NodeInfo
from ..protocol.records.rounds import History, NodeLoss, NodeReport, RoundRecord
from ..protocol.settings import Settings, crash_limit
from .state import State

_FIRST_ROUNDS = 2
_LATEST_ROUNDS = 30
_QUICK = 30
_FREE_QUICK_FAILURES = 3
_LONGEST_BACKOFF = 10
_MOST_FRUITLESS_SUSPENSIONS = 10
# Another rank's failure may bring these about, so any other kind is taken for the cause first.
_LATER_CAUSES = {FailureKind.HARDWARE: 1, FailureKind.TIMEOUT: 2, FailureKind.PEER: 3}
_OOM_HINT = (
    "One possible cause is running out of memory, which `kubectl describe pod` shows as OOMKilled. "
    "Then raise Resources(mem=...)."
)
_LOSSES = {
    NodeLoss.PREEMPTED: "was told to stop (SIGTERM), as by a preemption",
    NodeLoss.DIED: "was lost: its container or its machine died",
    NodeLoss.SILENT: "was lost: it, or the network to it, was silent for longer than the lease",
}


def close_round(
    round_: RoundRecord,
    reports: Mapping[str, NodeReport],
    reasons: Sequence[tuple[str, StopReason]],
    finding: Failure | None,
    settings: Settings,
) -> RoundRecord:
    """Returns the round with its success, or with the cause of its end and what that costs."""
    returned = [rank for report in reports.values() for rank in report.returned]
    if len(returned) == round_.ranks:
        return replace(round_, succeeded=True)
    if losses := {name: report.loss for name, report in reports.items() if report.loss}:
        return lose(round_, losses, settings)
    if reasons and reasons[0][1] is StopReason.RESIZE:
        return round_
    faulty = [name for name, reason in reasons if reason in (StopReason.FAULT, StopReason.STOPPED)]
    failures = [failure for report in reports.values() for failure in report.failures]

    def order(failure: Failure) -> tuple[bool, int, int]:
        asked_at = faulty.index(failure.node) if failure.node in faulty else len(faulty)
        return not failure.device_report, _LATER_CAUSES.get(failure.kind, 0), asked_at

    # The sort is stable, and each node lists its own failures by its own clock.
    failures.sort(key=order)
    cause = failures[0] if failures else None
    evidence = []
    if cause is None or cause.kind in (FailureKind.PEER, FailureKind.TIMEOUT):
        dumps = [dump for report in reports.values() for dump in report.stack_dumps]
        cause = _cause_behind(cause, finding, hang.absent_ranks(dumps), returned)
        if cause.kind is not FailureKind.RETURNED_EARLY:
            evidence = hang.evidence(dumps, returned)
    victims = sorted(failure.rank for failure in failures if failure.rank is not None and failure is not cause)
    return replace(round_, failure=cause, spends_restart=True, victims=victims, evidence=evidence)


def _cause_behind(
    victim: Failure | None, finding: Failure | None, stuck: list[StackDump], returned: list[int]
) -> Failure:
    """Returns what ended a round in which no rank failed by itself."""
    if finding or victim is None:
        return finding or Failure(FailureKind.PEER, "the workers stopped with no failure of their own")
    if victim.kind is FailureKind.TIMEOUT and stuck:
        first = min(stuck, key=lambda dump: dump.rank)
        waited = f"a collective timed out waiting for {text.ranks(dump.rank for dump in stuck)}"
        return Failure(FailureKind.TIMEOUT, f"{waited} on {first.node}", hints=victim.hints, time=victim.time)
    if returned and not stuck:
        return replace(hang.returned_early(returned), detail=f"Rank {victim.rank}: {victim.detail}")
    return victim


def lose(round_: RoundRecord, losses: Mapping[str, NodeLoss], settings: Settings) -> RoundRecord:
    """Returns the round as ended by the loss of these nodes."""
    loss = next((found for found in losses.values() if found is not NodeLoss.PREEMPTED), NodeLoss.PREEMPTED)
    names = [name for name in losses if losses[name] is loss]
    kind = FailureKind.PREEMPTED if loss is NodeLoss.PREEMPTED else FailureKind.NODE_LOST
    hints = [_OOM_HINT] if loss is NodeLoss.DIED else []
    failure = Failure(kind, f"node {text.listing(names)} {_LOSSES[loss]}", node=names[0], hints=hints)
    # A range that still has its minimum does what it was asked to.
    spends = round_.nodes + len(round_.spares) - len(losses) < settings.min_nodes
    has_budget = settings.max_preemptions is not None
    charges: dict[str, Any] = {"spends_restart": spends and not has_budget, "spends_preemption": spends and has_budget}
    return replace(round_, failure=failure, succeeded=False, **charges)


def begin(history: History, round_: RoundRecord) -> History:
    """Adds a round, and trims the earlier ones.

    Only the last round is ever shown in full, and every entry of the job state holds the whole history.
    """
    earlier = history.rounds[:-1] + [
        replace(last, evidence=[], victims=[], failure=last.failure and replace(last.failure, detail="", hints=[]))
        for last in history.rounds[-1:]
    ]
    if left_out := earlier[_FIRST_ROUNDS:-_LATEST_ROUNDS]:
        last = left_out[-1].number
        history = replace(history, summed_rounds=last, summed_time=summary.time_spent(history, round_.started, last))
    return replace(history, rounds=[*earlier[:_FIRST_ROUNDS], *earlier[_FIRST_ROUNDS:][-_LATEST_ROUNDS:], round_])


def record(history: History, last: RoundRecord) -> History:
    """Replaces the last round, and brings the counts of restarts and preemptions in line with that."""
    restarts = history.restarts - history.rounds[-1].spends_restart + last.spends_restart
    preemptions = history.preemptions - history.rounds[-1].spends_preemption + last.spends_preemption
    return replace(history, rounds=[*history.rounds[:-1], last], restarts=restarts, preemptions=preemptions)


def note_device_fault(history: History, nodes: Iterable[NodeInfo]) -> History:
    """Holds the last round against a node, if that one's own hardware was its root cause."""
    last = history.rounds[-1]
    if not (last.failure and last.failure.device_report):
        return history
    name = last.failure.node
    earlier = history.device_faults[name].evidence if name in history.device_faults else []
    evidence = [*earlier, f"round {last.number}, rank {last.failure.rank}: {last.failure.device_report}"]
    pod_id = next(node.pod_id for node in nodes if node.name == name)
    faults = DeviceFaults(pod_id, evidence[-FAULTS_OF_A_BAD_NODE:])
    return replace(history, device_faults=history.device_faults | {name: faults})


def forget_replaced_pod(history: History, node: NodeInfo) -> History:
    """Clears a node's record once a new pod has its name, since that may be on another machine."""
    faults = history.device_faults
    if node.name not in faults or faults[node.name].pod_id == node.pod_id:
        return history
    return replace(history, device_faults={name: faults[name] for name in faults if name != node.name})


def inherit(history: History, node: str, loss: NodeLoss, settings: Settings, time: float) -> History:
    """Closes the round of a controller that is gone. A success whose outputs it did not store is none."""
    if history.rounds and (history.rounds[-1].ended is None or history.succeeded):
        return record(history, lose(replace(history.rounds[-1], ended=time), {node: loss}, settings))
    return history


def crash_loop(node: str, restarts: int, settings: Settings) -> Failure | None:
    """Ends a pod's restarts before they reach the backoff limit, at which the operator deletes all pods and logs."""
    if restarts < crash_limit(settings.budget):
        return None
    hints = [_OOM_HINT, f"`kubectl logs --previous {node}` has the log of the last crash."]
    return Failure(
        FailureKind.BAD_NODE, f"the container of {node} has crashed {restarts} times", node=node, hints=hints
    )


def tries_again(history: History, restarts: int, settings: Settings) -> bool:
    """Whether a pod that could not load the task restarts, as others could. After its last try it stays, to say why."""
    return bool(history.rounds) and settings.replaces_pods and restarts + 1 < crash_limit(settings.budget)


def is_decided(history: History, settings: Settings) -> bool:
    is_spent = history.restarts > settings.max_restarts or history.preemptions > (settings.max_preemptions or 0)
    return history.succeeded or history.startup_failure is not None or is_spent


def _is_forgivable(history: History) -> bool:
    """Whether the last round was charged for a loss of nodes, which is taken back if that proves a suspension.

    Nothing is taken back once many rounds in a row have begun from the same checkpoint.
    """
    last = history.rounds[-1] if history.rounds and not history.startup_failure else None
    # Pods that are all evicted at the same step, again and again, look like suspensions too.
    latest = history.rounds[-_MOST_FRUITLESS_SUSPENSIONS - 1 :]
    is_stuck = len(latest) > _MOST_FRUITLESS_SUSPENSIONS and len({round_.checkpoint for round_ in latest} - {None}) <= 1
    return last is not None and (last.spends_restart or last.spends_preemption) and is_loss(last) and not is_stuck


def may_be_suspension(state: State) -> bool:
    """Whether the last loss may yet prove a suspension, in which all pods are stopped in turn and then made again."""
    quiet_for = state.now - max(state.since, state.departed_at)
    is_open = not state.has_survivor or quiet_for < state.settings.keep_alive_interval
    return bool(state.settings.endpoint) and _is_forgivable(state.history) and is_open


def forgive_suspension(state: State) -> History:
    """Takes back what the last round has spent, if all its pods left it together."""
    if state.has_survivor or not _is_forgivable(state.history):
        return state.history
    failure = Failure(FailureKind.PREEMPTED, "all its pods were stopped, as when a job is suspended")
    last = replace(state.history.rounds[-1], failure=failure, spends_restart=False, spends_preemption=False)
    return record(state.history, last)


def fruitless_losses(history: History) -> int:
    """Returns how often the job has lost nodes since it first began from the checkpoint that it begins from now."""
    *earlier, current = history.rounds
    same = itertools.takewhile(lambda round_: round_.checkpoint in (None, current.checkpoint), reversed(earlier))
    return sum(map(is_loss, same))


def is_quick_failure(round_: RoundRecord) -> bool:
    is_bug = round_.spends_restart and not is_loss(round_)
    return is_bug and (round_.ended or 0) - round_.started < _QUICK


def is_loss(round_: RoundRecord) -> bool:
    return round_.failure is not None and round_.failure.kind.is_loss


def backoff(quick_failures: int) -> float:
    """Returns the pause before the next round."""
    excess = min(quick_failures - _FREE_QUICK_FAILURES, 10)
    return min(0.25 * 2**excess, _LONGEST_BACKOFF) if excess > 0 else 0
