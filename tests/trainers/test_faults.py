"""What both callbacks do when a save fails, a node is killed, a parameter turns NaN, or a checkpoint lacks one."""

import os
import re

import pytest

from flytekitplugins.torchelastic import WorkerError
from flytekitplugins.torchelastic.storage.blobs import Blobs
from flytekitplugins.torchelastic.trainers import best
from testing.harness import operator
from testing.harness.flyte import Attempt, wait_until
from testing.harness.uploads import stored_steps
from testing.programs.trainers import counting

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("library", ["transformers", "lightning"])]


@pytest.fixture
def training(elastic, library, tmp_path):
    pytest.importorskip(f"testing.programs.trainers.{library}_options")

    def run(scores, nproc_per_node=1, **faults):
        @elastic(nproc_per_node=nproc_per_node, max_restarts=1)
        def work(attempt) -> list[int]:
            return getattr(counting, library)(tmp_path / str(attempt), scores, **faults)

        return work()

    return run


def fail_uploads(mocker, step, saves):
    """Makes the store refuse `saves` saves of the step. Returns the set to which their addresses are added."""
    put, refused = Blobs.put, set()

    def flaky(self, uri, *rest):
        save = uri.rpartition("/")[0]
        if f"step-{step}-" in uri and (save in refused or len(refused) < saves):
            refused.add(save)
            raise PermissionError("denied")
        put(self, uri, *rest)

    mocker.patch.object(Blobs, "put", flaky)
    return refused


@pytest.mark.parametrize("kill_at", [None, 5])
def test_a_best_model_whose_save_has_failed_is_saved_again(training, mocker, kill_at):
    refused = fail_uploads(mocker, step=2, saves=1)
    assert training(scores=[2, 1, 3, 3, 3], kill_at=kill_at) == [2, 2] and refused


def test_a_best_model_that_is_lost_never_lends_its_name_to_an_older_one(training, mocker, capfd):
    fail_uploads(mocker, step=2, saves=1)
    # This is what happens when the upload fails only after the next save, and the node goes before another.
    mocker.patch.object(
        best,
        "is_of_step",
        lambda found, step, real=best.is_of_step: os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" or real(found, step),
    )
    assert training(scores=[2, 1, 3, 3, 3], kill_at=5) == [1, 1]
    assert "of step 2, was lost" in capfd.readouterr().err


def test_a_killed_node_costs_no_save_that_its_neighbour_has(elastic, library, tmp_path):
    pytest.importorskip(f"testing.programs.trainers.{library}_options")

    @elastic(nnodes=2, max_restarts=1, upload_interval=3600, rdzv_configs={"keep_alive_interval": 1})
    def work(rank, attempt) -> list[int]:
        return getattr(counting, library)(tmp_path / f"{attempt}-{rank}", [1, 2, 3, 4, 0], stall=(4, tmp_path))

    with operator.Job(Attempt(tmp_path, work, {}), forked=True).start() as job:
        wait_until(lambda: len(list(tmp_path.glob("copied-*"))) == 2, "the copies")
        assert 4 not in stored_steps(job.log(0))
        job.delete(0)
        assert job.finish().outputs == {"o0": [5, 5]}
    loads = re.findall(r"Downloaded the checkpoint of step 4 .* with (.*) from the blob", job.log(0) + job.log(1))
    assert loads == ["0 B"] * 2


def test_nan_is_not_stored_and_costs_a_restart(training, capfd):
    assert training(scores=[5, 4, 3, 2, 1], nan_at=3, nproc_per_node=2) == [5, 5]
    log = capfd.readouterr().err
    assert "nothing is stored" not in log
    assert "FloatingPointError" in log and "other has turned NaN" in log and "good checkpoint is that of step 2" in log


def test_a_parameter_that_the_checkpoint_lacks_is_named(training):
    with pytest.raises(WorkerError, match=r"step 2, the model's .*count is not what it was at the save"):
        training(scores=[5, 4, 3], kill_at=3, drops_count=True)
