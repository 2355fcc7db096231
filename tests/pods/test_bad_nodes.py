"""A pod whose GPU is broken. tests/simulation/test_bad_nodes.py has the protocol's many cases."""

import signal
import socket
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from flytekitplugins.torchelastic import should_stop
from flytekitplugins.torchelastic.controller import scaling_policy
from testing.harness import operator
from testing.harness.deck import Page
from testing.harness.flyte import Attempt, wait_until

ECC = "CUDA error: uncorrectable ECC error encountered"


@pytest.mark.slow
@pytest.mark.skipif(not operator.has_namespaces(), reason="needs user namespaces, for each pod's name and /dev/shm")
def test_it_stays_out_when_its_container_restarts_and_its_replacement_joins(elastic, tmp_path, mocker):
    # A name that has gone twice in a short time would be held back for half a minute.
    mocker.patch.object(scaling_policy, "_FIRST_HOLD", 0)

    @elastic(nnodes="1:2", max_restarts=2, rdzv_configs={"keep_alive_interval": 1}, task={"enable_deck": True})
    def work(folder: str) -> int:
        dist.init_process_group("gloo")
        if socket.gethostname() == "job-worker-0" and not Path(folder, "mended").exists():
            raise RuntimeError(ECC)
        dist.all_reduce(torch.ones(1))
        while dist.get_world_size() == 1 and not should_stop():
            time.sleep(0.02)
        return dist.get_world_size()

    with operator.Job(Attempt(tmp_path, work, {"folder": str(tmp_path)}), forked=True).start() as job:
        wait_until(lambda: "Round 3: 1 rank(s)" in job.log(1), "a round without it")
        reminders = job.log(0).count("It joins no more rounds")
        job.pods[0].signal(signal.SIGKILL)
        wait_until(lambda: job.log(0).count("It joins no more rounds") > reminders, "its next container's reminder")
        assert "Round 4" not in job.log(1)
        (tmp_path / "mended").touch()
        job.delete(0)
        assert job.finish().outputs == {"o0": 2}
    evidence = (
        f"job-worker-0 has bad hardware (round 1, rank 0: RuntimeError: {ECC}; round 2, rank 0: RuntimeError: {ECC})"
    )
    assert evidence in job.log(1) and evidence in Page((job.attempt.prefix / "deck.html").read_text()).text
