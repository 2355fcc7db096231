"""Images and registrations are upgraded apart, so a command that a release has registered must keep running."""

import json

import pytest

from flytekitplugins.torchelastic import CleanPodPolicy, Elastic, RunPolicy
from flytekitplugins.torchelastic.flyte.resolver import resolver
from tests.harness import operator
from tests.harness.flyte import ROOT, Attempt

SOURCE = """
@task(task_config=Elastic(nnodes=2, max_restarts=1, start_method="fork"))
def work() -> int:
    return int(os.environ["WORLD_SIZE"])
"""
OVERRIDE = {"nproc_per_node": 3, "start_method": "fork", "keep_checkpoints": 7, "log_ranks": [0], "max_preemptions": 2}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "ranks"), [("as defined", 2), ("overridden", 3)])
def test_a_command_of_0_2_0_runs(define, tmp_path, name, ranks):
    module = define(SOURCE)
    task = module.work
    if name == "overridden":
        task = task.with_config(Elastic(**OVERRIDE, run_policy=RunPolicy(CleanPodPolicy.ALL)))
    command = json.loads((ROOT / "tests/data/commands-0.2.0.json").read_text())[name]
    command[command.index("task-module") + 1] = module.__name__
    assert resolver.load_task(command[command.index("--") + 1 :]).task_config == task.task_config
    attempt = Attempt(tmp_path, task)
    attempt.template.k8s_pod.pod_spec["containers"][0]["args"] = command
    assert operator.run(attempt, forked=True).result.outputs == {"o0": ranks}
