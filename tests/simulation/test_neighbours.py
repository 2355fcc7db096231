"""Copies of shards on a neighbour, through kills, takeovers and slow links."""

import collections
import itertools

import pytest

from flytekitplugins.torchelastic.controller.checkpoints.neighbours import choose_neighbours
from testing.simulator.faults import Fault
from testing.simulator.results import base_of
from testing.simulator.saving import Workload
from testing.simulator.scenario import Scenario

RARELY = {"upload_interval": 1000}


def run(low, high, faults, options=RARELY, restarts=1, **workload):
    return Scenario(low, high, restarts, faults, seconds=60, options=options, workload=Workload(**workload)).run()


def number(save):
    return int(save.rpartition("-")[2])


def newest(saves):
    return max((save for save in saves if save.startswith("round-0")), key=number)


@pytest.mark.parametrize("kind", ["kill", "crash", "lose machine"])
@pytest.mark.parametrize(("low", "high", "node"), [(2, 2, 1), (2, 3, 0), (3, 4, 1)])
def test_a_killed_nodes_shards_come_from_its_neighbour(kind, low, high, node):
    cluster = run(low, high, [Fault(32, kind, node)], upload_seconds=(100,))
    (base,) = cluster.audit.bases["round-1"]
    assert base.save == newest(cluster.audit.ever_held) and not base.is_stored


@pytest.mark.parametrize("node", [0, 2])
@pytest.mark.parametrize("moment", [30, 34, 38])
def test_a_kill_during_a_slow_copy_leads_back_to_the_last_that_was_finished(node, moment):
    cluster = run(2, 3, [Fault(moment, "kill", node, None)], copy_seconds=(12,), upload_seconds=(100,))
    copied = newest(cluster.audit.ever_copied)
    assert base_of(cluster, 1) == [copied] and number(copied) < number(newest(cluster.audit.ever_held))


def test_a_copied_save_whose_upload_has_failed_still_serves_after_a_kill():
    faults = [Fault(5, "failed upload", 0), Fault(24, "kill", 2, None)]
    cluster = run(2, 3, faults, {"upload_interval": 12}, copy_seconds=(4,), upload_seconds=(4,))
    assert base_of(cluster, 1) == ["round-0-2"]


def test_a_job_that_waits_for_a_replacement_stores_the_copied_save_meanwhile():
    faults = [Fault(32, "kill", 1, 40), Fault(50, "kill", 0, 22)]
    cluster = run(2, 2, faults, restarts=2, copy_seconds=(12,))
    assert base_of(cluster, 1) == [newest(cluster.audit.ever_copied)]


@pytest.mark.parametrize(("lost", "is_one_pair"), [((0, 1), False), ((1, 2), False), ((1, 3), True), ((0, 2), True)])
def test_of_double_losses_only_that_of_a_pair_costs_anything(lost, is_one_pair):
    cluster = run(2, 4, [Fault(32, "kill", node, None) for node in lost])
    assert base_of(cluster, 1) == ([] if is_one_pair else [newest(cluster.audit.ever_held)])


def test_the_loss_of_a_machine_with_two_pods_costs_nothing():
    faults = [Fault(32, "kill", node, None) for node in (1, 3)]
    cluster = Scenario(2, 4, 0, faults, options=RARELY, machines={0: "a", 1: "b", 2: "a", 3: "b"}).run()
    assert base_of(cluster, 1) == [newest(cluster.audit.ever_held)]


def test_a_lone_node_copies_to_its_spare():
    cluster = Scenario(1, 2, 0, [Fault(42, "kill", 0, None)], {1: 12}, 60, options=RARELY | {"node_counts": (1,)}).run()
    assert base_of(cluster, 1) == [newest(cluster.audit.ever_held)]


def test_the_save_that_a_round_begins_with_is_copied_again(mocker):
    mocker.patch("testing.simulator.workers.SAVE_EVERY", 30)
    mocker.patch("testing.simulator.workers.Round.calls_should_stop", mocker.PropertyMock(), create=True)
    faults = [Fault(45, "kill", 2, None), Fault(55, "kill", 0, None)]
    workload = Workload(upload_seconds=(100,))
    cluster = Scenario(1, 3, 0, faults, seconds=60, options=RARELY, workload=workload, start_up=1).run()
    assert base_of(cluster, 1) == base_of(cluster, 2) == ["round-0-1"]


@pytest.mark.parametrize(
    ("workload", "words"), [({"has_room": False}, "has no room"), ({"are_peers_blocked": True}, "cannot fetch")]
)
def test_a_job_that_cannot_copy_says_what_a_kill_will_cost(workload, words):
    cluster = Scenario(2, 2, seconds=100, options=RARELY, workload=Workload(**workload)).run()
    (warning,) = cluster.history.warnings.values()
    assert words in warning and "steps since the last upload" in warning and not cluster.audit.ever_copied


def test_a_job_that_stores_every_save_copies_nothing():
    assert not run(2, 2, [], options={}).audit.ever_copied


@pytest.mark.parametrize("count", range(2, 8))
def test_nodes_form_pairs_across_machines_wherever_they_can(count):
    for machines in itertools.combinations_with_replacement(["a", "b", "c", ""], count):
        neighbours = choose_neighbours(dict(enumerate(machines)))
        assert sorted(neighbours) == list(range(count)) and all(node != other for node, other in neighbours.items())
        unpaired = [node for node in neighbours if neighbours[neighbours[node]] != node]
        assert len(unpaired) in ((1, 3) if count % 2 else (0,))
        crowd = max(collections.Counter(filter(None, machines)).values(), default=0)
        together = [node for node, other in neighbours.items() if machines[node] and machines[node] == machines[other]]
        assert len(together) <= max(0, 2 * crowd - count) and (not together or 2 * crowd > count + 1)
