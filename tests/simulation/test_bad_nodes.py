"""A node whose own hardware keeps ending rounds."""

import pytest

from flytekitplugins.torchelastic.diagnosis import failure
from testing.simulator.faults import Fault
from testing.simulator.results import outcome
from testing.simulator.scenario import Scenario


def run(low, high, faults, restarts=3, seconds=100, **more):
    return Scenario(low, high, restarts, faults, seconds=seconds, **more).run()


def places(cluster):
    rounds = [round_ for round_ in cluster.training.rounds.values() if round_.is_whole]
    return [sorted(int(group.node[-1]) for group in round_.groups) for round_ in rounds]


@pytest.mark.parametrize("bad", [0, 2])
@pytest.mark.parametrize("seed", range(2))
def test_a_range_goes_on_without_a_node_that_has_ended_two_rounds(bad, seed):
    cluster = run(2, 3, [Fault(20, "bad gpu", bad)], seed=seed)
    assert outcome(cluster) == ("outputs.pb", [3, 3, 2], 2) and bad not in places(cluster)[-1]
    second, third = cluster.history.rounds[1:]
    assert third.started - second.ended < 3
    (warning,) = cluster.history.warnings.values()
    assert warning.startswith(
        f"job-worker-{bad} has bad hardware (round 1, rank {2 * bad}: uncorrectable ECC error; round 2"
    )


@pytest.mark.parametrize("bad", [0, 1])
def test_a_spare_takes_a_bad_nodes_place(bad):
    cluster = run(2, 3, [Fault(30, "bad gpu", bad)], arrivals={2: 12}, options={"node_counts": (2,)})
    assert places(cluster) == [[0, 1], [0, 1], [1 - bad, 2]] and cluster.history.spares == []


@pytest.mark.parametrize("fault", [Fault(50, "crash", 3), Fault(50, "kill", 0, None), Fault(50, "crash", 0)])
def test_it_stays_out_after_a_takeover_and_the_restart_of_its_container(fault):
    cluster = run(2, 4, [Fault(20, "bad gpu", 3), fault])
    assert outcome(cluster)[::2] == ("outputs.pb", 2) and all(3 not in nodes for nodes in places(cluster)[2:])


def test_its_replacement_joins():
    cluster = run(2, 3, [Fault(20, "bad gpu", 2), Fault(50, "kill", 2)])
    assert outcome(cluster) == ("outputs.pb", [3, 3, 2, 3], 2) and not cluster.history.device_faults


def test_one_fault_of_a_pod_and_one_of_its_replacement_leave_neither_out(mocker):
    mocker.patch("testing.simulator.workers.Training.break_gpu", break_once)
    cluster = run(2, 3, [Fault(20, "bad gpu", 2), Fault(30, "kill", 2), Fault(70, "bad gpu", 2)])
    assert places(cluster)[-1] == [0, 1, 2] and cluster.history.restarts == 2


def break_once(training, pod_id):
    training.bad_pods.add(pod_id)
    training.strike_bad_gpu()
    training.strike_bad_gpu = lambda: None
    training.timeline.after(20, vars(training).pop, "strike_bad_gpu")


def test_a_job_that_cannot_do_without_it_tries_again_at_once_and_its_error_names_it():
    cluster = run(2, 2, [Fault(20, "bad gpu", 1)])
    assert (
        outcome(cluster) == ("error.pb", [2] * 4, 4)
        and cluster.history.rounds[-1].started < cluster.history.rounds[0].ended + 10
    )
    assert "job-worker-1 has bad hardware (round 3, rank 2: unc" in failure.message(cluster.history, cluster.settings)


@pytest.mark.parametrize(("replaced_after", "next_round"), [(2, [0, 1]), (None, [0, 2])])
def test_it_joins_again_only_if_the_minimum_needs_it_after_the_last_call(replaced_after, next_round):
    cluster = run(2, 3, [Fault(20, "bad gpu", 2), Fault(50, "kill", 1, replaced_after)], restarts=4)
    assert places(cluster)[2:4] == [[0, 1], next_round]
