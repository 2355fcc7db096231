"""Checkpoints that are only on the nodes, through failures, preemptions and takeovers."""

import pytest

from flytekitplugins.torchelastic.core.log import log
from testing.simulator.faults import Fault
from testing.simulator.results import base_of
from testing.simulator.saving import Workload
from testing.simulator.scenario import Scenario

CRAWLING = (100,)


@pytest.mark.parametrize("interval", [None, 0])
@pytest.mark.parametrize(("kind", "node"), [("bug", 0), ("kill", 0), ("kill", 2), ("preempt", 0), ("preempt", 2)])
def test_a_round_starts_from_the_newest_replicas_while_their_upload_crawls(mocker, kind, node, interval):
    mocker.patch("testing.simulator.workers.Group._exit_soon", lambda group: group.end(True))
    workload = Workload(is_sharded=False, upload_seconds=CRAWLING)
    cluster = Scenario(
        2, 3, 1, [Fault(22, kind, node, None)], options={"upload_interval": interval}, workload=workload
    ).run()
    newest = max(save for save in cluster.audit.files if save.startswith("round-0"))
    assert base_of(cluster, 1) == [newest] and cluster.training.rounds["round-1"].began < 22 + 5
    assert (newest == "round-0-1") == (interval is None) and "outputs.pb" in cluster.result


@pytest.mark.parametrize("node", [0, 2])
@pytest.mark.parametrize("are_peers_blocked", [False, True])
def test_a_preempted_nodes_shards_reach_its_peers_or_else_the_store(node, are_peers_blocked):
    workload = Workload(are_peers_blocked=are_peers_blocked, upload_seconds=(10,) if are_peers_blocked else CRAWLING)
    options = {"upload_interval": 1000}
    cluster = Scenario(2, 3, 0, [Fault(22, "preempt", node, None)], options=options, workload=workload).run()
    assert base_of(cluster, 1) == [max(save for save in cluster.audit.files if save.startswith("round-0"))]


def test_a_preempted_node_does_not_leave_its_replicas_to_one_that_has_gone_silent():
    faults = [Fault(22, "lose machine", 1), Fault(23, "preempt", 0)]
    for seed in range(4):
        cluster = Scenario(
            2, 2, 2, faults, seed=seed, options={"upload_interval": 1000}, workload=Workload(False)
        ).run()
        assert base_of(cluster, 1) == [max(save for save in cluster.audit.ever_held if save.startswith("round-0"))]


def test_with_no_room_for_copies_a_killed_nodes_shards_fall_back_to_the_stored_checkpoint():
    faults, workload = [Fault(38, "kill", 2, None)], Workload(has_room=False)
    cluster = Scenario(2, 3, 0, faults, seconds=60, options={"upload_interval": 22}, workload=workload).run()
    first_stored = cluster.audit.confirmed[0][1].save
    assert base_of(cluster, 1) == [first_stored] and "round-0-6" in cluster.audit.files.keys() - {first_stored}


def test_a_newcomer_that_has_fetched_a_held_checkpoint_can_tell_a_new_controller_of_it(mocker):
    mocker.patch("testing.simulator.workers.Group._exit_soon", lambda group: group.end(True))
    mocker.patch("testing.simulator.workers.SAVE_EVERY", 50)
    workload = Workload(is_sharded=False, upload_seconds=CRAWLING)
    faults = [Fault(70, "kill", 1), Fault(90, "kill", 0)]
    cluster = Scenario(2, 2, 2, faults, seconds=100, workload=workload).run()
    assert base_of(cluster, 1) == base_of(cluster, 2) == ["round-0-1"] and not cluster.audit.bases["round-2"][0].uri


@pytest.mark.parametrize(
    ("is_sharded", "max_restarts", "upload_seconds", "warnings"),
    [(True, 1, 100, 1), (True, 1, 20, 0), (False, 1, 100, 0), (False, 0, 100, 1)],
)
def test_a_job_says_once_that_a_stop_would_not_fit_its_grace_period(
    mocker, is_sharded, max_restarts, upload_seconds, warnings
):
    said = mocker.spy(log, "log")
    Scenario(2, 2, max_restarts, seconds=15, workload=Workload(is_sharded, upload_seconds=(upload_seconds,))).run()
    assert sum("may not fit the grace period of 30 s" in call.args[2] for call in said.call_args_list) == warnings
