"""These tests run on the Flyte that the usual config names, with the image that $IMAGE names."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import time
import uuid
from datetime import timedelta

import pytest
import torch
import yaml
from flytekit.configuration import Config
from flytekit.remote import FlyteRemote

from flytekitplugins.torchelastic.flyte.task_template import task_template
from flytekitplugins.torchelastic.spec import manifest
from flytekitplugins.torchelastic.spec.pod import NCCL_VARIABLES
from testing.harness.flyte import BIN, ROOT, wait_until
from testing.programs import sandbox_tasks

pytestmark = [pytest.mark.sandbox, pytest.mark.timeout(900)]
needs_kubectl = pytest.mark.skipif(not shutil.which("kubectl"), reason="needs kubectl, set up for Flyte's cluster")
PROJECT, DOMAIN = os.environ.get("PROJECT", "flytesnacks"), os.environ.get("DOMAIN", "development")
TASKS = "testing/programs/sandbox_tasks.py"
CLUSTERS = ROOT / "docs/guides/clusters.md"


class Execution:
    """An execution that `pyflyte run --remote` has started, with its job and pods."""

    def __init__(self, file, entity, *inputs, **variables):
        self.name = f"e{uuid.uuid4().hex[:15]}"
        self.remote = FlyteRemote(Config.auto(), PROJECT, DOMAIN)
        options = ["--project", PROJECT, "--domain", DOMAIN, "--name", self.name, "--image", os.environ["IMAGE"]]
        options += [f"--env={name}={value}" for name, value in variables.items()]
        subprocess.run([BIN / "pyflyte", "run", "--remote", *options, file, entity, *inputs], cwd=ROOT, check=True)

    def wait(self):
        execution = self.remote.fetch_execution(name=self.name)
        return self.remote.wait(execution, timedelta(minutes=12), timedelta(seconds=1), sync_nodes=False)

    def output(self, kind=str):
        execution = self.wait()
        assert execution.error is None
        return execution.outputs.get("o0", kind)

    def command(self, name, *arguments):
        command = [BIN / "flyte-elastic", name, self.name, "-p", PROJECT, "-d", DOMAIN, *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    def stored_steps(self):
        listed = self.command("checkpoints", "--json")
        assert listed.returncode == 0, listed.stderr
        return [checkpoint["step"] for checkpoint in json.loads(listed.stdout)]

    def kubectl(self, *arguments):
        command = ["kubectl", "--namespace", f"{PROJECT}-{DOMAIN}", *arguments]
        return subprocess.run(command, capture_output=True, text=True).stdout

    def objects(self, kind):
        return json.loads(self.kubectl("get", kind, "-l", f"execution-id={self.name}", "-o", "json"))["items"]

    @property
    def job(self):
        return wait_until(lambda: self.objects("pytorchjobs"), "the job")[0]

    def pod(self, index):
        return f"{self.job['metadata']['name']}-worker-{index}"

    def await_log(self, index, pattern):
        pod = self.pod(index)
        return wait_until(lambda: time.sleep(0.3) or re.search(pattern, self.kubectl("logs", pod)), pattern, 300)


@pytest.mark.parametrize(("name", "ranks"), [("one_node", "2"), ("two_nodes", "4")])
def test_the_pods_have_their_shared_memory_and_variables(name, ranks):
    expected = {"ranks": ranks, "shm": str(256 * 2**20), **dict.fromkeys(NCCL_VARIABLES, "1")}
    assert Execution("examples/smoke.py", name).output(dict[str, str]) == expected


def test_an_nccl_variable_of_the_executions_does_not_clash():
    found = Execution("examples/smoke.py", "two_nodes", NCCL_ASYNC_ERROR_HANDLING=2).output(dict[str, str])
    assert [found[name] for name in NCCL_VARIABLES] == ["2", "2"]


def test_two_nodes_train():
    execution = Execution("examples/digits.py", "train").wait()
    assert execution.error is None
    assert execution.outputs.get("accuracy", float) >= 0.97
    assert execution.outputs.literals["model"].scalar.blob.uri.endswith("model.pt")


@needs_kubectl
def test_a_replacement_and_a_retry_run_the_setup_and_have_the_compile_caches(tmp_path):
    (tmp_path / "data").write_text("rows")
    execution = Execution(TASKS, "set_up_and_compiled", "--data", tmp_path / "data")
    execution.await_log(1, "training")
    execution.kubectl("delete", "pod", execution.pod(1))
    assert execution.output(list[str]) == ["rows compiled"] * 2


def test_a_workflow_trains_and_then_evaluates():
    execution = Execution("examples/fsdp2.py", "train_and_evaluate", "--steps", "60")
    assert execution.output(float) < 1


def test_checkpoints_travel_in_lists_and_dataclasses_through_the_cache_and_from_the_command_line():
    once, again = Execution(TASKS, "checkpoints_travel").output(list[list[int]])
    assert once[:-1] == [40, 10, 20] and again == once
    trained = Execution(TASKS, "count", "--total", "3").output(sandbox_tasks.Trained)
    assert Execution(TASKS, "read_counts", "--checkpoint", trained.newest.uri).output(list[int])[0] == 30
    resumed = Execution(TASKS, "count", "--total", "4", "--earlier", trained.newest.uri)
    assert len(resumed.output(sandbox_tasks.Trained).tagged) == 1
    assert resumed.command("export", target := f"{trained.newest.uri.partition('/_flyte')[0]}/all.pt").returncode == 0
    assert torch.load(resumed.remote.file_access.get_filesystem_for_path(target).open(target)) == {"count": 40}


def test_a_failing_task_shows_its_root_cause_first_and_its_pods_log_stays():
    execution = Execution("examples/smoke.py", "failing")
    message = execution.wait().error.message
    assert re.match(r"Round 1 failed: rank 1 on .* ValueError: this batch is bad", message)
    if shutil.which("kubectl"):
        wait_until(lambda: {pod["status"]["phase"] for pod in execution.objects("pods")} == {"Succeeded"}, "pods", 60)
        assert "[rank1]: ValueError: this batch is bad" in execution.kubectl("logs", execution.pod(1))


def test_a_map_task_makes_a_job_for_each_item():
    assert Execution(TASKS, "mapped").output(list[int]) == [2, 10]


def test_an_out_of_memory_kill_in_a_plain_pod_is_explained():
    error = Execution(TASKS, "out_of_memory").wait().error
    # With cgroup v2 the whole container is killed, and nothing of ours is left to say more.
    is_v2 = os.path.exists("/sys/fs/cgroup/cgroup.controllers")
    assert "OOMKilled" in error.code and (is_v2 or "Rank 0 was killed by SIGKILL. Out of memory" in error.message)


@needs_kubectl
def test_references_expand_and_render_prints_what_the_backend_makes():
    execution = Execution(TASKS, "templated")
    assert execution.output() == "/data/runs"

    def facts(job):
        workers = job["spec"]["pytorchReplicaSpecs"]["Worker"]
        pod = workers["template"]
        marks = [
            {key for kind in ("labels", "annotations") for key in resource["metadata"].get(kind, {})}
            & {"on", "of", "about"}
            for resource in (job, pod)
        ]
        volumes = [volume for volume in pod["spec"]["volumes"] if volume["name"] == "dshm"]
        return marks, volumes, workers["restartPolicy"], job["spec"]["runPolicy"]["cleanPodPolicy"]

    assert facts(execution.job) == facts(manifest.build(task_template(sandbox_tasks.templated)))


@needs_kubectl
def test_a_suspended_job_resumes_from_its_checkpoint_with_no_restarts():
    execution = Execution(TASKS, "no_restarts")
    execution.await_log(1, "training")
    for is_suspended in (True, False):
        patch = json.dumps({"spec": {"runPolicy": {"suspend": is_suspended}}})
        execution.kubectl("patch", "pytorchjob", execution.job["metadata"]["name"], "--type=merge", "-p", patch)
        wait_until(lambda gone=is_suspended: bool(execution.objects("pods")) != gone, "the pods")
    assert execution.output() == "saved, then 2 ranks with rank 0 on worker 0"


@needs_kubectl
@pytest.mark.parametrize(
    ("name", "result"),
    [("one_restart", "2 ranks with rank 0 on worker 0"), ("a_range", "1 ranks with rank 0 on worker 1")],
)
def test_worker_0_is_deleted(name, result):
    execution = Execution(TASKS, name)
    execution.await_log(1, "training")
    pod, start = execution.pod(0), time.time()
    execution.kubectl("delete", "pod", pod, "--wait=false")
    print(f"resumed after {float(execution.await_log(1, r'resumed at ([0-9.]+)')[1]) - start:.1f} s")
    assert execution.output() == f"saved, then {result}"


@needs_kubectl
def test_a_job_has_its_deck_while_it_runs_and_a_preemption_spends_its_own_budget():
    execution = Execution(TASKS, "one_preemption")
    execution.await_log(1, "training")
    remote = execution.remote

    def page():
        time.sleep(0.5)
        nodes, _ = remote.client.list_node_executions(remote.fetch_execution(name=execution.name).id)
        with contextlib.suppress(FileNotFoundError):
            for uri in filter(None, (node.closure.deck_uri for node in nodes)):
                html = remote.file_access.get_filesystem_for_path(uri).cat_file(uri).decode()
                return "Running round 1" in html and "step-10-" in html and "loss=" in html
        return False

    wait_until(page, "the deck", 60)
    execution.kubectl("delete", "pod", execution.pod(0), "--wait=false")
    assert execution.output(int) > 10


@needs_kubectl
@pytest.mark.parametrize(("node", "name"), [(0, "SIGKILL"), (1, "SIGKILL"), (0, "SIGSTOP")])
def test_a_range_goes_on_without_a_node_that_dies_or_goes_silent(node, name):
    execution = Execution(TASKS, "a_stopping_range")
    execution.await_log(1, "training")
    # In the container, -1 is all of its processes but the first.
    strike = f"import os, signal, time; print(time.time(), flush=True); os.kill(-1, signal.{name})"
    start = float(execution.kubectl("exec", execution.pod(node), "--", "python", "-c", strike))
    print(f"resumed after {float(execution.await_log(1 - node, r'resumed at ([0-9.]+)')[1]) - start:.1f} s")
    assert execution.output(int) == 10


@needs_kubectl
def test_under_the_docs_network_policy_a_new_container_gets_a_held_checkpoint_from_its_peer(tmp_path):
    policy = tmp_path / "policy.yaml"
    policy.write_text(re.search(r"```yaml\n(apiVersion: networking.*?)```", CLUSTERS.read_text(), re.DOTALL)[1])
    execution = Execution(TASKS, "only_held")
    assert "created" in execution.kubectl("create", "-f", policy)
    try:
        execution.await_log(0, "Holding the checkpoint of step 3")
        selector = yaml.safe_load(policy.read_text())["spec"]["podSelector"]["matchLabels"]
        assert all(selector.items() <= pod["metadata"]["labels"].items() for pod in execution.objects("pods"))
        execution.kubectl("exec", execution.pod(1), "--", "python", "-c", "import os; os.kill(-1, 9)")
        execution.await_log(1, "with 0 B from the blob store and 8(.0)? MiB from peers")
        execution.kubectl("exec", execution.pod(1), "--", "python", "-c", "open('/dev/shm/release', 'w')")
        assert execution.output(int) == 3
    finally:
        execution.kubectl("delete", "-f", policy)


@needs_kubectl
def test_a_killed_nodes_shards_come_from_its_neighbour():
    execution = Execution(TASKS, "copied_shards")
    execution.await_log(1, "copied")
    execution.kubectl("exec", execution.pod(1), "--", "python", "-c", "import os; os.kill(-1, 9)")
    execution.await_log(1, "with 0 B from the blob store and 8(.0)? MiB from peers")
    execution.kubectl("exec", execution.pod(1), "--", "python", "-c", "open('/dev/shm/release', 'w')")
    assert execution.output(int) == 11


@needs_kubectl
def test_a_bad_node_stays_out_after_its_containers_restart_and_its_replacement_joins():
    execution = Execution(TASKS, "with_a_bad_gpu")
    execution.await_log(1, "training")
    execution.kubectl("exec", execution.pod(1), "--", "python", "-c", "open('/dev/shm/bad', 'w')")
    execution.await_log(0, "Round 3: 1 rank")
    execution.kubectl("exec", execution.pod(1), "--", "python", "-c", "import os; os.kill(-1, 9)")
    execution.await_log(1, r"\A(?![\s\S]*training)[\s\S]*It joins no more rounds")
    execution.kubectl("delete", "pod", execution.pod(1), "--wait=false")
    assert execution.output(int) == 4


@needs_kubectl
def test_a_retry_waits_for_a_slow_save_of_the_attempt_before():
    execution = Execution(TASKS, "a_slow_save")
    execution.await_log(1, "training")
    execution.kubectl("delete", "pod", execution.pod(1), "--wait=false")
    assert execution.output(int) > 10


def test_recover_finds_the_checkpoint_though_the_last_attempt_died_in_its_import():
    execution = Execution(TASKS, "recoverable", BAD_ATTEMPT=1)
    failed = execution.wait()
    assert "dies in its import" in failed.error.message and execution.stored_steps() == [7]
    execution.name = execution.remote.client.recover_execution(failed.id, f"{execution.name}r").name
    assert execution.output(int) == 7


def test_a_dynamic_workflow_sizes_a_task_by_its_input():
    assert Execution(TASKS, "sized").output(list[int]) == [1, 3]


@needs_kubectl
def test_a_lost_pod_with_no_restarts_leaves_no_other_running():
    execution = Execution(TASKS, "no_restarts")
    execution.await_log(1, "training")
    execution.kubectl("delete", "pod", execution.pod(0), "--wait=false")
    assert "replica(s) failed" in execution.wait().error.message
    wait_until(lambda: "Running" not in {pod["status"]["phase"] for pod in execution.objects("pods")}, "pods", 60)


@needs_kubectl
@pytest.mark.parametrize("trouble", ["crashes", "exits 0 on SIGTERM"])
def test_a_bad_pod_neither_ends_a_range_nor_makes_it_succeed(trouble):
    execution = Execution(TASKS, "until_released", BAD_POD="worker-1", TROUBLE=trouble.split()[0])
    execution.await_log(0, "training")
    if trouble == "crashes":
        execution.await_log(1, "has crashed 3 times")
    else:
        execution.await_log(1, "importing")
        execution.kubectl("delete", "pod", execution.pod(1))
        execution.await_log(1, "importing")
    assert not {"Succeeded", "Failed"} & {condition["type"] for condition in execution.job["status"]["conditions"]}
    execution.kubectl("exec", execution.pod(0), "--", "touch", "/dev/shm/release")
    assert execution.wait().error is None


@needs_kubectl
def test_a_spare_takes_a_killed_nodes_place_with_no_restart():
    execution = Execution(TASKS, "with_a_spare")

    def find_spare():
        logs = [execution.kubectl("logs", execution.pod(index)) for index in range(3)]
        spares = [index for index, log in enumerate(logs) if "This node is a spare" in log and "training" not in log]
        return sum("training" in log for log in logs) == 2 and spares

    (spare,) = wait_until(find_spare, "the spare", 300)
    strike = "import os, time; print(time.time(), flush=True); os.kill(-1, 9)"
    start = float(execution.kubectl("exec", execution.pod(1 if spare == 2 else 2), "--", "python", "-c", strike))
    print(f"resumed after {float(execution.await_log(spare, r'resumed at ([0-9.]+)')[1]) - start:.1f} s")
    assert execution.output(int) == 10


@needs_kubectl
def test_an_executions_name_finds_its_model_while_it_runs_and_after_a_timeout(tmp_path):
    execution = Execution(TASKS, "times_out")
    execution.await_log(1, "training")
    assert execution.stored_steps() == [5] and not execution.remote.fetch_execution(name=execution.name).is_done
    assert "timeout" in execution.wait().error.message.lower()
    assert execution.command("export", tmp_path / "model.pt", "--key", "model").returncode == 0
    assert torch.load(tmp_path / "model.pt")["w"].tolist() == [0, 1, 2]


def test_each_elastic_task_of_an_execution_is_listed_and_export_asks_which(tmp_path):
    execution = Execution(TASKS, "several")
    assert execution.wait().error is None and execution.stored_steps() == [1, 2, 3, 4]
    assert "Give the address of one" in execution.command("export", tmp_path / "all.pt").stderr
