"""Pure functions that say when a running round makes way for more nodes.

A resize stops all of the round's nodes for a restart, to gain a few. Nobody knows whether the next fault, which takes
the newcomers in for nothing, or the job's end is near. So they are taken in once their waiting has cost as much as the
restart will, both in node-seconds. That is the rule for renting skis, and costs at most twice the best choice in
hindsight.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from ..core import text
from ..protocol.records.rounds import History
from . import scaling_policy
from .state import State

_MOST_LAST_CALLS = 10


class Growth(NamedTuple):
    """The nodes that would make the round larger, and whether it should stop for them now."""

    names: list[str]
    is_due: bool
    why_waiting: str = ""


def restart_seconds(history: History) -> float | None:
    """Returns how long a resize keeps the nodes from making steps, or None if no round has told of a first step."""
    latest = history.latest_with_step
    if latest is None:
        return None
    stops = [
        following.started - round_.ended
        for round_, following in itertools.pairwise(history.rounds)
        if round_.ended and not round_.failure and following.number == round_.number + 1
    ]
    return latest.lost_seconds + max([0.0, *stops[-1:]])


def growth(state: State) -> Growth | None:
    """Returns None unless the ready nodes beside the round are enough for a larger one."""
    settings = state.settings
    size = len(state.participants)
    if size >= settings.round_size(settings.max_nodes):
        return None
    members = [state.members[agent] for agent in scaling_policy.ready(state) if agent not in state.participants]
    names = [member.name for member in members[: settings.round_size(size + len(members)) - size]]
    if not names:
        return None
    who = f"{text.listing(names)} can join"
    seconds = restart_seconds(state.history)
    if seconds is None:
        last_call = settings.last_call_timeout
        waits = [state.now - member.came_at for member in members]
        is_full = size + len(members) >= settings.round_size(settings.max_nodes)
        is_due = is_full or min(waits) >= last_call or max(waits) >= _MOST_LAST_CALLS * last_call
        return Growth(names, is_due, f"{who}, but waits until no more nodes have come for {last_call:g} s.")
    waited = _node_seconds_waited(state, [member.ready_at for member in members])
    reason = (
        f"{who}, but a restart would stop {size} node(s) for {text.duration(seconds)}. The job waits until the "
        f"newcomers have been idle for as long, which is {text.duration(size * seconds)} in all, or for the next fault."
    )
    return Growth(names, waited >= size * seconds, reason)


def _node_seconds_waited(state: State, ready_times: list[float]) -> float:
    """A node's waiting counts from when the round could have grown by it, which may take other nodes too."""
    size = len(state.participants)
    waited = 0.0
    for count, ready_at in enumerate(sorted(ready_times), 1):
        gained = state.settings.round_size(size + count) - state.settings.round_size(size + count - 1)
        waited += gained * (state.now - max(ready_at, state.since))
    return waited
