"""Uploads, and the stored checkpoint that a round or a retry begins with."""

import dataclasses

import pytest

from testing.simulator.faults import Fault
from testing.simulator.results import base_of, outcome
from testing.simulator.saving import Workload
from testing.simulator.scenario import Scenario


@pytest.mark.usefixtures("calling_should_stop")
@pytest.mark.parametrize("node", [0, 1])
@pytest.mark.parametrize("low", [1, 2])
def test_a_preempted_node_stays_until_the_save_of_its_stop_is_stored(low, node):
    cluster = Scenario(low, 2, 1, [Fault(20, "preempt", node)]).run()
    assert [base.id for base in cluster.audit.bases["round-1"]] == ["round-0-1"]


@pytest.mark.parametrize("node", [0, 1])
def test_a_failed_upload_costs_one_checkpoint_and_leaves_none_of_its_files(node):
    cluster = Scenario(faults=[Fault(0, "failed upload", node)], seconds=15).run()
    assert outcome(cluster) == ("outputs.pb", [2], 0)
    assert [stored.id for _, stored in cluster.audit.confirmed] == ["round-0-2", "round-0-3"]
    assert not [uri for uri in cluster.bucket.objects if "round-0-1/" in uri]


@pytest.mark.parametrize("earlier", ["stopping", "out of reach"])
def test_a_retry_begins_with_the_last_save_that_the_attempt_before_was_told_is_stored(earlier):
    for seed in range(5):
        cluster = Scenario(earlier=earlier, seconds=10, seed=seed).run()
        assert cluster.audit.bases["round-0"][0].step >= cluster.earlier.audit.confirmed[-1][1].step


@pytest.mark.parametrize(("wants_index_after", "opened"), [(None, 0), (0, 3), (8, 3)])
def test_the_index_of_flytekits_checkpoint_is_opened_once_a_round_from_its_first_use_on(wants_index_after, opened):
    faults = [Fault(20, "bug"), Fault(30, "kill", 0)]
    cluster = Scenario(2, 2, 2, faults, wants_index_after=wants_index_after).run()
    indexes = {group.index for round_ in cluster.training.rounds.values() for group in round_.groups}
    assert cluster.training.indexes_opened == opened == len(indexes - {None}) and (None in indexes) == (not opened)


@pytest.mark.parametrize(("kind", "restarts"), [("short file", 1), ("flipped byte", 2)])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(kind, restarts):
    cluster = Scenario(2, 2, 2, [Fault(20, kind), Fault(20, "bug")]).run()
    assert (*cluster.result, cluster.history.restarts) == ("outputs.pb", restarts)
    assert cluster.audit.bases[f"round-{restarts}"][0].id == "round-0-1"
    assert "The job goes on from that of step 1." in str(cluster.history.warnings)


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("low", [2, 3])
def test_a_suspended_job_stores_its_newest_save(low, is_sharded):
    for seed in range(5):
        scenario = Scenario(low, 3, 0, [Fault(22, "suspend")], seed=seed, options={"upload_interval": 1000})
        cluster = dataclasses.replace(scenario, workload=Workload(is_sharded)).run()
        resumed = next(name for name, round_ in cluster.training.rounds.items() if (round_.began or 0) > 22 + 35)
        (base,) = cluster.audit.bases[resumed]
        assert base.uri and base.save == max(save for save in cluster.audit.ever_held if save < resumed)


def test_the_newest_save_is_stored_once_an_interval_and_at_the_end():
    cluster = Scenario(seconds=130, options={"upload_interval": 60}, workload=Workload(upload_seconds=(1,))).run()
    (first, _), (second, _), (_, last) = cluster.audit.confirmed
    assert second - first == pytest.approx(60, abs=1) and last.step == len(cluster.audit.files) > 20


def bytes_of_one_commit(nodes):
    cluster = Scenario(nodes, nodes, seconds=15, workload=Workload(upload_seconds=(0.1,), data_files=16)).start()
    cluster.bucket.watchers.clear()
    cluster.wires.bytes, stored = 0, {}

    def note_bytes(checkpoint):
        stored.setdefault(checkpoint.step, cluster.wires.bytes)

    cluster.audit.confirm = note_bytes
    cluster.run(30)
    cluster.close()
    return stored[2] - stored[1]


def test_the_bytes_of_a_commit_grow_with_the_files_and_not_with_the_files_times_the_nodes():
    assert 3 < bytes_of_one_commit(20) / bytes_of_one_commit(5) < 4.4


@pytest.mark.parametrize(("upload_seconds", "most"), [(0.1, 6), (20, 9)])
def test_finished_series_are_stored_before_the_interval_and_a_node_holds_few(upload_seconds, most):
    workload = Workload(upload_seconds=(upload_seconds,), series_each_save=True)
    cluster = Scenario(seconds=80, options={"upload_interval": 1000}, workload=workload).run()
    assert cluster.audit.most_series <= most and len({stored.series for _, stored in cluster.audit.confirmed}) == 16


def test_an_upload_before_a_new_controllers_first_round_keeps_what_a_damaged_entry_had_from_the_last_attempt():
    faults = [
        Fault(22.3, "outage", 1, 20),
        Fault(37.9, "preempt", 3),
        Fault(38, "crash"),
        Fault(45.9, "damaged catalog"),
    ]
    options = {"max_preemptions": 3, "upload_interval": 0}
    cluster = Scenario(
        4, 4, 0, faults, seed=1287, options=options, latency=0.3, is_atomic=False, earlier="out of reach"
    ).run()
    assert base_of(cluster, 1)
