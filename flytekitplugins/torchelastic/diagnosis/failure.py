"""Pure functions that turn a failed job's history into its message."""

from __future__ import annotations

from ..core import text
from ..protocol.records.checkpoints import newest_of_each_series
from ..protocol.records.failures import FailureKind
from ..protocol.records.rounds import History, RoundRecord
from ..protocol.settings import Settings

# With the five lines that flytekit adds, an error stays within 60.
_MOST_LINES = 54
_MOST_EARLIER_ROUNDS = 8
_MOST_SERIES = 3
_MOST_BAD_NODES = 4
_VERBS = {FailureKind.PREEMPTED: "was preempted", FailureKind.STOPPED: "was stopped"}


def headline(round_: RoundRecord) -> str:
    failure = round_.failure
    if failure is None:
        return f"Round {round_.number} {'succeeded' if round_.succeeded else 'ended for a resize'}."
    who = "" if failure.rank is None else f"rank {failure.rank} on {failure.node} "
    return f"Round {round_.number} {_VERBS.get(failure.kind, 'failed')}: {who}{failure.summary}"


def budget(history: History, settings: Settings) -> tuple[int, str]:
    """Returns how much is used of the budget that the last round counts against, and its setting."""
    if history.rounds[-1].spends_preemption:
        return history.preemptions, f"max_preemptions={settings.max_preemptions}"
    return history.restarts, f"max_restarts={settings.max_restarts}"


def bad_hardware(history: History, node: str) -> str:
    return f"{node} has bad hardware ({'; '.join(history.device_faults[node].evidence)})."


def left_out(history: History, node: str) -> str:
    return (
        f"{bad_hardware(history, node)} It joins no more rounds, as long as the others reach the minimum. To have it "
        "replaced, cordon its machine and delete the pod."
    )


def message(history: History, settings: Settings) -> str:
    cause = history.cause
    earlier = history.rounds
    if history.startup_failure:
        first = f"The workers could not start{' again' if earlier else ''}: {cause.summary}"
        ending = []
        body = cause.detail.splitlines()
    else:
        *earlier, last = history.rounds
        first = headline(last)
        body = cause.detail.splitlines() + last.evidence
        ending = [f"{text.sentence(text.ranks(last.victims))} then failed too."] if last.victims else []
    ending += cause.hints
    ending += [bad_hardware(history, node) for node in history.bad_nodes[-_MOST_BAD_NODES:]]
    if not history.startup_failure and (earlier or cause.kind.is_loss):
        ending.append(f"No restarts are left ({budget(history, settings)[1]}).")
    for newest in list(newest_of_each_series(history.checkpoints).values())[-_MOST_SERIES:]:
        of_series = "" if newest.series is None else f" in series {newest.series!r}"
        ending.append(f"The newest checkpoint{of_series}, of step {newest.step}, is at {newest.uri}")
    if history.address:
        ending.append(f"To go on from all of the job's checkpoints, give fallback= its address: {history.address}")
    if earlier:
        ending += [
            "Earlier:",
            *text.clip([f"  {headline(round_)}" for round_ in earlier], _MOST_EARLIER_ROUNDS, head=2),
        ]
    lines = [first, *text.clip(body, _MOST_LINES - len(ending) - 1), *ending]
    return text.redact("\n".join(text.clip("\n".join(lines).splitlines(), _MOST_LINES)))
