"""`node_counts` and the nodes that it leaves over."""

import pytest

from testing.simulator.faults import Fault
from testing.simulator.results import outcome
from testing.simulator.saving import Workload
from testing.simulator.scenario import Scenario

LOSSES = ["crash", "kill", "preempt", "lose machine", "freeze", "partition"]


def run(low, high, counts, faults=(), restarts=0, arrivals=None, **more):
    """Runs a job whose last node comes a little later, so that it is the one that is left over."""
    arrivals = arrivals or {high - 1: 12}
    options = {"node_counts": counts} | more.pop("options", {})
    return Scenario(low, high, restarts, list(faults), arrivals, **{"seconds": 150} | more, options=options).run()


def places(cluster):
    """Returns, for each round, the pods' numbers in the order of their ranks."""
    return [
        [int(group.node[-1]) for group in sorted(round_.groups, key=lambda group: min(group.ranks))]
        for round_ in cluster.training.rounds.values()
    ]


def test_a_job_starts_without_its_spare_and_is_not_stopped_for_it():
    cluster = run(2, 3, (2,))
    assert outcome(cluster) == ("outputs.pb", [2], 0) and cluster.history.spares == ["job-worker-2"]
    assert cluster.history.rounds[0].started < cluster.history.rounds[0].ended - 150 + 1


@pytest.mark.parametrize("kind", LOSSES)
@pytest.mark.parametrize("lost", [0, 1])
def test_a_spare_takes_a_lost_nodes_place_and_no_restart_is_used(kind, lost):
    cluster = run(2, 3, (2,), [Fault(40, kind, lost, 60)])
    assert outcome(cluster) == ("outputs.pb", [2, 2], 0) and sorted(places(cluster)[1]) == [1 - lost, 2]
    first, second = cluster.history.rounds
    assert second.started - first.ended < 3


@pytest.mark.parametrize("kind", [*LOSSES, "flap", "abandon"])
def test_a_spares_own_loss_disturbs_nobody(kind):
    assert outcome(run(2, 3, (2,), [Fault(40, kind, 2, 30)])) == ("outputs.pb", [2], 0)


@pytest.mark.parametrize("kind", ["import fails", "crash loop"])
def test_a_spare_that_cannot_start_does_not_end_the_job(kind):
    assert outcome(run(2, 3, (2,), [Fault(0, kind, 2, None)])) == ("outputs.pb", [2], 0)


def test_a_spare_that_goes_while_the_store_is_down_for_long_does_not_end_the_job():
    faults = [Fault(35, "outage", seconds=100), Fault(40, "kill", 2, None)]
    assert outcome(run(2, 3, (2,), faults, options={"join_timeout": 30})) == ("outputs.pb", [2], 0)


@pytest.mark.parametrize("lost", [0, 1])
def test_with_the_spare_gone_a_loss_uses_a_restart(lost):
    cluster = run(2, 3, (2,), [Fault(30, "kill", 2, None), Fault(40, "kill", lost)], restarts=1)
    assert outcome(cluster) == ("outputs.pb", [2, 2], 1)


def test_after_a_bug_the_last_rounds_nodes_go_on_though_a_spare_has_a_lower_number():
    cluster = run(2, 3, (2,), [Fault(40, "bug")], restarts=1, arrivals={1: 12})
    assert places(cluster) == [[0, 2], [0, 2]]


def test_a_spare_takes_the_lost_nodes_ranks_and_the_others_keep_theirs():
    cluster = run(4, 5, (4,), [Fault(40, "kill", 1, None)])
    assert places(cluster) == [[0, 1, 2, 3], [0, 4, 2, 3]]


@pytest.mark.parametrize("seed", range(4))
def test_after_a_takeover_the_last_rounds_nodes_come_before_the_spares(seed):
    cluster = run(3, 6, (3,), [Fault(40, "kill", 0, None)], arrivals={1: 12, 2: 12, 3: 12}, seed=seed)
    before, after = places(cluster)
    assert before == [0, 4, 5] and {4, 5} < set(after)


@pytest.mark.parametrize(("low", "high", "lost"), [(1, 2, [0]), (2, 4, [0, 3])])
def test_a_takeover_waits_for_no_node_that_the_round_can_do_without(low, high, lost):
    arrivals = dict.fromkeys(range(low, high), 12)
    cluster = run(low, high, (low,), [Fault(40, "kill", node, None) for node in lost], arrivals=arrivals)
    first, second = cluster.history.rounds
    assert outcome(cluster) == ("outputs.pb", [low, low], 0) and second.started - first.ended < 3


def test_a_spare_that_stays_shows_that_the_others_going_was_no_suspension():
    cluster = run(2, 3, (2,), [Fault(40, "preempt", 0, 20), Fault(40, "preempt", 1, 20)], restarts=1)
    assert outcome(cluster) == ("outputs.pb", [2, 2], 1)


def test_a_suspension_with_a_spare_uses_no_restart():
    for seed in range(6):
        assert outcome(run(2, 3, (2,), [Fault(40, "suspend")], seed=seed))[::2] == ("outputs.pb", 0)


def test_a_job_grows_only_when_the_next_count_is_reached_and_shrinks_to_the_one_below():
    cluster = run(2, 4, (2, 4), [Fault(200, "kill", 3, None)], arrivals={2: 50, 3: 150}, seconds=300)
    assert outcome(cluster) == ("outputs.pb", [2, 4, 2], 0) and cluster.history.spares == ["job-worker-2"]
    assert cluster.history.rounds[0].ended - cluster.history.rounds[0].started > 100


def test_a_preempted_nodes_shards_reach_the_round_that_its_spare_joins():
    workload = Workload(is_sharded=True, upload_seconds=(40,))
    cluster = run(2, 3, (2,), [Fault(40, "preempt", 1, None)], workload=workload, options={"upload_interval": 1000})
    assert outcome(cluster) == ("outputs.pb", [2, 2], 0) and list(cluster.audit.bases.values())[1]


@pytest.mark.parametrize("setup", [0, 25])
def test_a_new_pod_with_the_name_of_a_spare_is_no_survivor_of_a_suspension(setup):
    faults = [Fault(70, "preempt", 0, 50), Fault(70, "preempt", 1, 40), Fault(71, "preempt", 2, 41)]
    assert outcome(run(2, 3, (2,), faults, arrivals={2: 5}, seconds=100, setup=setup)) == ("outputs.pb", [2, 2], 0)
