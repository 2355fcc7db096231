"""What becomes of a checkpoint that is only held in the nodes' memory when pods are killed, preempted or suspended."""

import re
import signal

import pytest

from flytekitplugins.torchelastic.checkpoint.tiers import peers
from flytekitplugins.torchelastic.checkpoint.tiers.copies import CopyFolders
from testing.harness.deck import Page
from testing.harness.flyte import wait_until
from testing.harness.pods import Pods
from testing.harness.uploads import gated_uploads, stored_steps


@pytest.fixture
def gate(tmp_path, mocker):
    with gated_uploads(tmp_path, mocker) as file:
        yield file


@pytest.mark.slow
@pytest.mark.parametrize("lost", [0, 1])
def test_a_killed_pods_replacement_gets_the_held_checkpoint_from_its_peer(elastic, gate, tmp_path, lost):
    with Pods(elastic, tmp_path, False, nnodes=2, max_restarts=1) as job:
        job.start().resumed(0)
        job.delete(lost)
        assert job.resumed(1) == (2, 2) and stored_steps(job.logs) == []
        assert job.end() == 4
    assert "with 0 B from the blob store and 2.3 MiB from peers" in job.log(lost)
    deck = (job.attempt.prefix / "deck.html").read_text()
    assert "step 2: 2.3 MiB from peers" in Page(deck).text and "|stored|" in Page(deck).text
    entries = "".join(file.read_text() for file in job.attempt.prefix.rglob("log/*.json"))
    (token,) = set(re.findall(r'"token": ?"([^"]+)"', entries))
    assert token not in deck + job.logs


@pytest.mark.slow
@pytest.mark.parametrize("lost", [0, 2])
def test_a_preempted_pods_shards_reach_its_peers_though_no_upload_ends(elastic, gate, tmp_path, lost):
    with Pods(elastic, tmp_path, True) as job:
        job.start().resumed(0)
        job.delete(lost, signal.SIGTERM, replace=False)
        assert job.resumed(1) == (2, 12)
        wait_until(lambda: job.exits, "the pod to leave")
        assert job.exits == [(lost, 143)] and stored_steps(job.logs) == []
        assert job.end() == 14


@pytest.mark.parametrize("lost", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_killed_pods_shards_come_from_its_neighbour_though_no_upload_ends(elastic, gate, tmp_path, lost):
    with Pods(elastic, tmp_path, True, awaits_copy=True) as job:
        job.start().resumed(0)
        job.delete(lost, replace=False)
        assert job.resumed(1) == (2, 2) and stored_steps(job.logs) == []
        assert job.end() == 4
    assert re.findall(r"Loaded the checkpoint of step 2 .* with (.*) from the blob store", job.logs) == ["0 B"] * 2


@pytest.mark.slow
def test_with_no_room_for_copies_the_job_says_so_once_and_falls_back_to_the_store(elastic, tmp_path, mocker):
    mocker.patch.object(CopyFolders, "room", return_value=0)
    with Pods(elastic, tmp_path, True, stores=1) as job:
        job.start().resumed(0)
        job.delete(1, replace=False)
        assert job.resumed(1) == (2, 1) and job.end() == 3
    assert "The held checkpoint of step 2 is lost" in job.logs
    assert job.logs.count("a killed node will cost the steps since the last upload") == 1
    # Of the three shards, each node still has its own.
    downloads = re.findall(r"Loaded the checkpoint of step 1 .* with ([\d.]+ \w+) from the blob store", job.logs)
    assert downloads and all(size.endswith(("KiB", " B")) for size in downloads)


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [False, True])
def test_a_suspended_job_stores_its_newest_save(elastic, tmp_path, sharded):
    with Pods(elastic, tmp_path, sharded, nnodes=2) as job:
        job.start().resumed(0)
        job.suspend()
        assert stored_steps(job.logs)[-1] == 12
        assert job.start().resumed(1) == (2, 12) and job.end() == 14


@pytest.mark.slow
def test_where_the_peers_port_is_blocked_the_job_says_so_once_and_uses_the_store(elastic, tmp_path, mocker):
    mocker.patch.object(peers.http.client.HTTPConnection, "connect", side_effect=TimeoutError("timed out"))
    with Pods(elastic, tmp_path, True) as job:
        job.start().resumed(0)
        job.delete(2, signal.SIGTERM, replace=False)
        assert job.resumed(1) == (2, 12) and job.end() == 14
    assert job.logs.count("NetworkPolicy") == 1 and "and 0 B from peers" in job.log(1)
