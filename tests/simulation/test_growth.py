"""When a job that knows what its restarts cost takes newcomers in, and how nodes that are in their setup are met."""

import functools
import logging
import math
import random

import pytest

from flytekitplugins.torchelastic.controller import server
from flytekitplugins.torchelastic.controller.state import Log
from testing.simulator.faults import Fault
from testing.simulator.results import outcome
from testing.simulator.scenario import Scenario

pytestmark = pytest.mark.usefixtures("calling_should_stop")
QUICK_START = {"last_call_timeout": 3}


def beginnings(cluster):
    return [round_.began for round_ in cluster.training.rounds.values()]


@pytest.fixture
def said(mocker):
    """Returns a function that gives the lines which the controllers have logged."""
    spy = mocker.spy(server, "step")
    return lambda: [action.text for _, actions in spy.spy_return_list for action in actions if isinstance(action, Log)]


def test_a_newcomer_waits_as_many_node_seconds_as_the_restart_costs_and_the_log_says_why(said):
    cluster = Scenario(3, 4, arrivals={3: 50}, seconds=150, start_up=20, options=QUICK_START).run()
    assert outcome(cluster) == ("outputs.pb", [3, 4], 0) and beginnings(cluster)[1] == pytest.approx(55 + 60, abs=3)
    [line] = [line for line in said() if "can join" in line]
    assert "job-worker-3 can join, but a restart would stop 3 node(s) for 20.0 s" in line and "60.0 s in all" in line


def test_a_fault_takes_it_in_sooner_and_the_jobs_end_spares_the_restart():
    scenario = functools.partial(Scenario, 3, 4, 1, arrivals={3: 50}, start_up=20, options=QUICK_START)
    cluster = scenario([Fault(70, "bug")], seconds=100).run()
    assert outcome(cluster) == ("outputs.pb", [3, 4], 1) and beginnings(cluster)[1] < 75
    assert outcome(scenario(seconds=100).run()) == ("outputs.pb", [3], 0)


@pytest.mark.parametrize("setup", [0, 25], ids=["ready", "in its setup"])
@pytest.mark.parametrize("kind", ["kill", "preempt"])
@pytest.mark.parametrize("lost", [0, 1], ids=["the controller", "another"])
def test_a_waiting_newcomer_counts_towards_the_minimum(lost, kind, setup):
    faults = [Fault(100, kind, lost, None)]
    cluster = Scenario(2, 3, 0, faults, {2: 80}, 150, options=QUICK_START, start_up=20, setup=setup).run()
    assert outcome(cluster) == ("outputs.pb", [2, 2], 0)


@pytest.mark.parametrize("seed", range(3))
def test_a_takeover_takes_a_ready_newcomer_in_and_leaves_no_survivor_behind(seed):
    cluster = Scenario(2, 5, 0, [Fault(100, "kill", 0, None)], {4: 80}, 150, seed, QUICK_START, start_up=20).run()
    assert outcome(cluster) == ("outputs.pb", [4, 4], 0) and beginnings(cluster)[1] < 103


@pytest.mark.parametrize("options", [{}, {"node_counts": (2, 3, 4)}])
def test_a_takeover_waits_for_no_newcomer_that_is_in_its_setup(options):
    cluster = Scenario(2, 4, 0, [Fault(150, "kill", 0, None)], {3: 140}, 150, options=options, setup=60).run()
    assert outcome(cluster)[1][:2] == [3, 2] and beginnings(cluster)[1] < 153


def test_a_spares_waiting_counts_only_from_when_the_job_could_grow():
    options = QUICK_START | {"node_counts": (2, 4)}
    cluster = Scenario(2, 4, arrivals={3: 100}, seconds=150, start_up=20, options=options).run()
    assert outcome(cluster) == ("outputs.pb", [2, 4], 0) and beginnings(cluster)[1] == pytest.approx(105 + 20, abs=3)


def idle_node_seconds(size, ready_times, resizes, restart, end):
    """Returns the node-seconds from the first newcomer to the end in which a node that is ready makes no step."""
    idle = 0
    waiting = sorted(ready_times)
    for moment, following in zip(resizes, [*resizes[1:], end], strict=False):
        taken = [ready for ready in waiting if ready <= moment]
        waiting = waiting[len(taken) :]
        size += len(taken)
        idle += sum(moment - ready for ready in taken) + size * min(restart, following - moment)
    return idle + sum(end - ready for ready in waiting if ready < end)


def least_idle(size, ready_times, restart, end):
    """Tries every choice in hindsight. It never pays to resize at any other moment than a node's coming."""
    moments = sorted(ready for ready in ready_times if ready < end)
    choices = ([at for place, at in enumerate(moments) if mask >> place & 1] for mask in range(2 ** len(moments)))
    return min(idle_node_seconds(size, moments, resizes, restart, end) for resizes in choices)


@pytest.mark.parametrize("seed", range(8))
def test_it_is_never_worse_than_twice_the_best_choice_in_hindsight(mocker, seed):
    """The job's end, or a fault that takes all waiting nodes in for nothing, may come at any second."""
    chance = random.Random(seed)
    size, restart, spread = chance.randint(1, 3), chance.choice([5, 15, 30]), chance.choice([10, 60, 120])
    arrivals = {node: 50 + chance.uniform(0, spread) for node in range(size, size + chance.randint(1, 4))}
    scenario = Scenario(size, size + len(arrivals), 0, [], arrivals, math.inf, seed, QUICK_START, start_up=restart)
    mocker.patch.object(logging.Logger, "handle")
    cluster = scenario.start()
    cluster.run(330)
    cluster.close()
    ready_times = [cluster.pods[node].launcher.ready_at for node in arrivals]
    resizes = beginnings(cluster)[1:]
    assert list(cluster.training.rounds.values())[-1].ranks == 2 * scenario.high
    for end in range(50, 330):
        ours = idle_node_seconds(size, ready_times, [at for at in resizes if at < end], restart, end)
        # The controller decides once a second, and a resize takes a moment more than the workers' start.
        assert ours <= 2 * least_idle(size, ready_times, restart, end) + 2 * scenario.high


def test_a_setup_of_an_hour_is_not_cut_short_and_the_job_says_what_it_waits_for(mocker):
    spy = mocker.spy(server, "step")
    options = {"join_timeout": 60, "keep_alive_interval": 5}
    mocker.patch("flytekitplugins.torchelastic.protocol.settings.Settings.heartbeat_interval", 5)
    cluster = Scenario(2, 2, setup=3600, options=options).run()
    assert outcome(cluster) == ("outputs.pb", [2], 0) and cluster.history.rounds[0].node_start.setup == 3600
    waits = {state.waiting_for for state, _ in spy.spy_return_list}
    assert any(wait.endswith("The setup still runs on job-worker-0, job-worker-1.") for wait in waits)


@pytest.mark.parametrize("lost", [0, 1])
def test_a_node_that_is_lost_in_a_long_setup_has_all_of_join_timeout_to_come_back(lost):
    def run(comes_after):
        return Scenario(
            2, 2, 1, [Fault(100, "preempt", lost, comes_after)], setup=200, options={"join_timeout": 60}
        ).run()

    assert outcome(run(40)) == ("outputs.pb", [2], 0)
    assert "only 1 of 2 nodes came" in run(None).history.startup_failure.summary


@pytest.mark.parametrize("seed", range(3))
def test_a_node_that_takes_over_during_its_setup_keeps_no_ready_node_waiting(seed):
    faults = [Fault(220, "kill", 1), Fault(240, "kill", 0, None)]
    cluster = Scenario(1, 3, 0, faults, seconds=150, seed=seed, setup=200).run()
    assert outcome(cluster)[1][:3] == [3, 2, 1] and beginnings(cluster)[2] < 275


def test_a_restart_is_charged_the_setup_only_as_far_as_it_has_waited_for_one():
    fixed, in_range = (Scenario(low, 2, 1, [Fault(50, "kill", 1)], seconds=150, setup=30).run() for low in (2, 1))
    assert [round_.node_start.setup for round_ in fixed.history.rounds] == [30, 30]
    assert [round_.node_start.setup for round_ in in_range.history.rounds] == [30, 0, 0]
