"""Runs on the Flyte that the usual config names, with the image that $IMAGE names."""

import os
import subprocess
import uuid
from datetime import timedelta

import pytest
from flytekit.configuration import Config
from flytekit.remote import FlyteRemote

from flytekitplugins.torchelastic.spec.pod import NCCL_VARIABLES
from tests.harness.flyte import BIN, ROOT

pytestmark = [pytest.mark.sandbox, pytest.mark.timeout(1500)]


def run(file, name):
    project, domain = os.environ.get("PROJECT", "flytesnacks"), os.environ.get("DOMAIN", "development")
    execution = f"e{uuid.uuid4().hex[:15]}"
    options = ["--project", project, "--domain", domain, "--name", execution, "--image", os.environ["IMAGE"]]
    subprocess.run([BIN / "pyflyte", "run", "--remote", *options, f"examples/{file}", name], cwd=ROOT, check=True)
    remote = FlyteRemote(Config.auto(), project, domain)
    return remote.wait(
        remote.fetch_execution(name=execution), timedelta(minutes=20), timedelta(seconds=5), sync_nodes=False
    )


@pytest.mark.parametrize(("name", "ranks"), [("one_node", "2"), ("two_nodes", "4")])
def test_the_pods_have_their_shared_memory_and_variables(name, ranks):
    execution = run("smoke.py", name)
    assert execution.error is None
    expected = {"ranks": ranks, "shm": str(256 * 2**20), **dict.fromkeys(NCCL_VARIABLES, "1")}
    assert execution.outputs.get("o0", dict[str, str]) == expected


def test_two_nodes_train():
    execution = run("digits.py", "train")
    assert execution.error is None
    assert execution.outputs.get("accuracy", float) >= 0.97
    assert execution.outputs.literals["model"].scalar.blob.uri.endswith("model.pt")


def test_a_failing_task_shows_its_root_cause():
    message = run("smoke.py", "failing").error.message
    assert "rank 1 on" in message and "ValueError: this batch is bad" in message and "closed by peer" not in message
