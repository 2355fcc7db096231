"""Pure functions that say which nodes make the next round and which of them leads it."""

from __future__ import annotations

import math
from dataclasses import replace

from ..core import text
from ..protocol.records.failures import Failure, FailureKind
from ..protocol.records.rounds import StartTimes
from .state import Member, Phase, State

_SHORT_STAY = 120
_FIRST_HOLD = 30
_LONGEST_HOLD = 600


def present(state: State) -> list[int]:
    """Returns the agents that are here to stay, in the order of their ranks: the controller's own, then by name."""
    staying = {agent: member.name for agent, member in state.members.items() if not member.status.leaving}
    return sorted(staying, key=lambda agent: (staying[agent] != state.name, text.natural_sort_key(staying[agent])))


def _startable(state: State) -> list[int]:
    return [agent for agent in present(state) if not state.members[agent].status.startup_failure]


def left_out(state: State) -> list[int]:
    """Returns the agents whose hardware is bad, less those that the minimum needs.

    Other nodes that could make up the minimum get the last call to come, as another failure would use a restart.
    """
    if not (bad_names := state.history.bad_nodes):
        return []
    settings = state.settings
    startable = _startable(state)
    bad = [agent for agent in startable if state.members[agent].name in bad_names]
    if state.phase is not Phase.GATHERING:
        return [agent for agent in bad if agent not in state.participants]
    has_waited = state.now - state.since >= min(settings.last_call_timeout, settings.join_timeout)
    possible = len(startable) if has_waited else settings.max_nodes - len(present(state)) + len(startable)
    return bad[max(0, settings.min_nodes - (possible - len(bad))) :]


def _healthy(state: State) -> list[int]:
    bad = left_out(state)
    return [agent for agent in _startable(state) if agent not in bad]


def _names(state: State, agents: list[int]) -> list[str]:
    return [state.members[agent].name for agent in agents]


def _hold(state: State, name: str) -> float:
    """Returns how long a node that keeps coming and going must stay before the job stops for it again."""
    stays = state.short_stays.get(name, 0)
    return 0 if stays < 2 else min(_FIRST_HOLD * 2 ** min(stays - 2, 10), _LONGEST_HOLD)


def short_stays(state: State, leaver: Member) -> dict[str, int]:
    is_short = state.now - leaver.came_at < _hold(state, leaver.name) + _SHORT_STAY
    return state.short_stays | {leaver.name: state.short_stays.get(leaver.name, 0) + 1 if is_short else 0}


def ready(state: State) -> list[int]:
    """Returns the agents that could start a round now. One that is held back counts only if the minimum needs it."""
    members = {agent: state.members[agent] for agent in _healthy(state) if state.members[agent].status.ready}
    steady = [
        agent
        for agent, member in members.items()
        if agent in state.participants or state.now - member.came_at >= _hold(state, member.name)
    ]
    is_needed = state.phase is Phase.GATHERING and len(steady) < state.settings.min_nodes
    return (list(members) if is_needed else steady)[: state.settings.max_nodes]


def has_minimum(state: State) -> bool:
    """Whether enough nodes are here, though they may not be ready."""
    return len(_healthy(state)) >= state.settings.min_nodes


def has_quorum(state: State) -> bool:
    """Whether enough nodes are ready. The controller's must be, as it serves the store and has rank 0's value."""
    agents = ready(state)
    return len(agents) >= state.settings.min_nodes and state.members[agents[0]].name == state.name


def awaited(state: State) -> int:
    """Returns how many nodes are worth the last call."""
    settings = state.settings
    rounds = state.history.rounds
    if state.participants:
        count = len(state.participants.keys() & set(_healthy(state)) | set(ready(state)))
    elif rounds:
        count = rounds[-1].nodes + len({*rounds[-1].spares} - {*_setting_up(state)}) - state.has_survivor
    else:
        unhealthy = len(present(state)) - len(_healthy(state))
        count = settings.round_size(settings.max_nodes - unhealthy)
    return max(count, settings.min_nodes)


def next_round(state: State) -> list[int] | None:
    """Returns the next round's agents in the order of their ranks, or None if it is not to start yet."""
    # After a pause, a node may have hung up, and that news is still unread.
    if state.quorum_since is None or state.now - state.thawed_at < state.settings.heartbeat_interval:
        return None
    agents = ready(state)
    has_waited = state.now - state.quorum_since >= state.settings.last_call_timeout
    if not (has_waited or len(agents) >= awaited(state) or _lacks_only_needless_spares(state, agents)):
        return None
    return _fit_to_node_counts(state, agents) if state.settings.node_counts else agents


def _last_node_ranks(state: State) -> dict[int, int]:
    """Returns the node ranks of the agents that were in the last round, under this controller or the one before."""
    hellos = {agent: member.hello for agent, member in state.members.items()}
    last_round = state.history.last_round
    told = {
        agent: hello.last_node_rank for agent, hello in hellos.items() if last_round and hello.last_round == last_round
    }
    return told | {agent: node_rank for node_rank, agent in enumerate(state.participants)}


def _lacks_only_needless_spares(state: State, agents: list[int]) -> bool:
    """Whether the round can do without all that have not come. After a takeover, a spare may be gone unnoticed."""
    if state.participants or not state.history.spares:
        return False
    settings = state.settings
    survivors = _last_node_ranks(state).keys() & agents
    has_all_survivors = len(survivors) >= state.history.rounds[-1].nodes - 1
    return has_all_survivors and settings.round_size(len(agents)) >= settings.round_size(awaited(state))


def _fit_to_node_counts(state: State, agents: list[int]) -> list[int]:
    """Takes the controller's node, then the last round's, then spares. A node keeps its ranks, for their shards."""
    own, *others = agents
    size = state.settings.round_size(len(agents))
    last_node_ranks = _last_node_ranks(state)
    others.sort(key=lambda agent: last_node_ranks.get(agent, math.inf))
    chosen = others[: size - 1]
    kept = {last_node_ranks[agent]: agent for agent in chosen if 0 < last_node_ranks.get(agent, 0) < size}
    moved = (agent for agent in chosen if agent not in kept.values())
    return [own, *(kept[node_rank] if node_rank in kept else next(moved) for node_rank in range(1, size))]


def spares(state: State) -> list[str]:
    """Returns the live nodes beside the round: those that `node_counts` leaves over, and newcomers that wait.

    The replacement of a node that the round has lost is not yet among them.
    """
    in_round = {node.name for node in state.participants.values()}
    return [name for name in _names(state, _healthy(state)) if name not in in_round]


def successor(state: State) -> str | None:
    """Returns a node that should lead instead: worker 0 before a first round, or any if this one cannot run.

    A round needs the controller's node, so one that is still in its setup does not keep enough ready nodes waiting.
    """
    names = _names(state, _healthy(state))
    if not state.settings.endpoint or state.name not in _names(state, present(state)) or not names:
        return None
    if state.name not in names:
        return names[0]
    settings = state.settings
    is_range = settings.min_nodes < settings.max_nodes
    setting_up = _setting_up(state)
    if state.name in setting_up and len(others := ready(state)) >= settings.min_nodes:
        # Before the first round, it is worth the last call like any other node.
        since = sorted(state.members[agent].ready_at for agent in others)[settings.min_nodes - 1]
        is_due = state.history.rounds or state.now - since >= settings.last_call_timeout
        return state.members[others[0]].name if is_due else None
    # In a range, another takeover would only hold up the next round.
    has_begun = state.participants or (state.has_survivor and is_range)
    first = settings.first_node
    can_lead = first in names and not (is_range and first in setting_up)
    return first if first != state.name and can_lead and not has_begun else None


def _setting_up(state: State) -> list[str]:
    return _names(state, [agent for agent in _healthy(state) if state.members[agent].status.is_setting_up])


def is_cut_off(state: State) -> bool:
    """Whether the range could go on with the nodes that have fallen silent, and not with those that have not."""
    settings = state.settings
    heard = {
        member.name
        for member in state.members.values()
        if state.now - member.heard_at < 3 * settings.heartbeat_interval
    }
    in_round = [node.name for node in state.participants.values()]
    silent = {*in_round, *state.history.spares} - heard
    return len(heard) < settings.min_nodes and len(silent) >= settings.min_nodes


def startup_failure(state: State) -> Failure | None:
    """Returns why no round will start, if none will."""
    settings = state.settings
    waited = state.now - state.since
    failures = [failure for agent in present(state) if (failure := state.members[agent].status.startup_failure)]
    names = _names(state, _healthy(state))
    # Pods that may yet come are given up early only where several have failed, and none has ever run the task.
    is_shared = len(failures) > 1 and not state.history.rounds
    all_failed = not names and waited >= (settings.last_call_timeout if is_shared else settings.join_timeout)
    if failures and (all_failed or settings.max_nodes - len(failures) < settings.min_nodes):
        # The same code has run here before, so another attempt may do better.
        return replace(failures[0], kind=FailureKind.BAD_NODE) if state.history.rounds else failures[0]
    if has_minimum(state) or state.now - max(state.since, state.had_minimum_at) < settings.join_timeout:
        return None
    came = f"only {len(names)} of {settings.min_nodes} nodes came ({text.listing(names)})"
    hints = [
        f"If pods take longer than that to be scheduled, raise join_timeout, for example with "
        f"rdzv_configs={{'join_timeout': {2 * settings.join_timeout:g}}}. If they are running, check that "
        "NetworkPolicy or a service mesh lets them reach each other."
    ]
    hints += [f"Left out: {failure.summary}" for failure in failures[:1]]
    return Failure(
        FailureKind.ABSENT, f"{came} to the controller on {state.name} in {settings.join_timeout:g} s", hints=hints
    )


def waiting_for(state: State) -> str:
    names = _names(state, _healthy(state))
    line = (
        f"Waiting for nodes: {len(names)} of {awaited(state)} are here ({text.listing(names)}), and "
        f"{len(ready(state))} are ready."
    )
    if setting_up := _setting_up(state):
        line += f" The setup still runs on {text.listing(setting_up)}."
    is_only_setup = setting_up and has_minimum(state)
    return line if is_only_setup else f"{line} join_timeout is {state.settings.join_timeout:g} s."


def node_start(state: State) -> StartTimes:
    """Returns how long the round that is being prepared has waited for a new node's imports and setup."""
    found = [StartTimes()]
    for member in (state.members[agent] for agent in state.participants):
        if times := member.status.node_start:
            # The first round has waited for all of it, though that has begun before there was a controller.
            waited = max(0.0, member.ready_at - state.since) if state.history.rounds else math.inf
            setup = min(times.setup, waited)
            found.append(StartTimes(min(times.imports, waited - setup), setup))
    return max(found, key=lambda times: times.total)
