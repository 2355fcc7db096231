"""Multi-node jobs under the operator's rules: real pods' processes, one output prefix, and Flyte's reading of it."""

import sys
import tarfile

import pytest

from tests.harness import operator, training
from tests.harness.flyte import FORKED, Attempt, wait_until
from tests.harness.hosts import has_namespaces, has_networks
from tests.harness.operator import Job
from tests.harness.scenario import NodeFault, Scenario

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="pods are Linux")
needs_network = pytest.mark.skipif(not has_networks(), reason="needs network namespaces and iproute2")
needs_names = pytest.mark.skipif(not has_namespaces(), reason="needs user namespaces, for host names")
QUICK = {"keep_alive_interval": 2, "last_call_timeout": 60}
STEPS = 12


def scenario(folder, faults=(), script=None, rendezvous=None, own_network=False, **config):
    config = {**FORKED, "rdzv_configs": QUICK | (rendezvous or {}), **config}
    return Scenario(folder, config, {"steps": STEPS, **(script or {})}, faults, own_network=own_network)


def assert_trained(job, verdict):
    assert verdict.error is None
    assert verdict.outputs["o0"] == pytest.approx(training.expected(STEPS), abs=1e-12)
    assert job.files_at_verdict == job.attempt.verdict_files == ["outputs.pb"]


def one_error(job):
    assert job.attempt.verdict_files == ["error.pb"]
    return job.attempt.read()


def test_a_fixed_job_waits_for_each_replacement_worker_0_included_and_resumes(tmp_path):
    faults = [NodeFault(3, "crash", 1, 2), NodeFault(6, "delete", 0, 2)]
    with scenario(tmp_path, faults, nnodes=2, max_restarts=2) as job:
        assert_trained(job, job.start().play())
        assert [each["step"] for each in job.events("resumed", rank=0)] == [0, 3, 6]


def test_preempted_pods_let_all_ranks_save_and_exit_non_zero_with_no_error(tmp_path):
    faults = [NodeFault(3, "preempt", 1, 2), NodeFault(7, "preempt", 0, 2)]
    with scenario(tmp_path, faults, {"saves_on_sigterm": True, "save_every": 100}, nnodes=2, max_restarts=2) as job:
        assert_trained(job, job.start().play())
        assert job.exits[:2] == [(1, 143), (0, 143)]
        assert [each["step"] for each in job.events("resumed", rank=0)] == [0, 3, 7]


def test_a_range_shrinks_and_grows_without_spending_a_restart(tmp_path):
    faults = [
        NodeFault(2, "add", 2, 3),
        NodeFault(4, "lose", 1, 2),
        NodeFault(6, "add", 1, 3),
        NodeFault(8, "reclaim", 2, 2),
    ]
    with scenario(tmp_path, faults, rendezvous={"last_call_timeout": 1}, nnodes="2:3") as job:
        assert_trained(job, job.start(0, 1).play())
        assert [(each["step"], each["world"]) for each in job.events("resumed", rank=0)] == [
            (0, 2),
            (2, 3),
            (4, 2),
            (6, 3),
            (8, 2),
        ]


def test_a_frozen_node_is_left_behind_and_taken_back(tmp_path):
    with scenario(tmp_path, [NodeFault(3, "freeze", 1, 1), NodeFault(6, "thaw", 1, 2)], nnodes="1:2") as job:
        assert_trained(job, job.start().play())


@needs_network
def test_a_partitioned_node_stops_its_workers_writes_no_error_and_is_taken_back(tmp_path):
    faults = [NodeFault(3, "unplug", 1), NodeFault(6, "plug", 1)]
    with scenario(tmp_path, faults, rendezvous={"join_timeout": 8}, own_network=True, nnodes="1:2") as job:
        job.start().await_hold(3, 2)
        job.hosts.plug(1, False)
        job.await_hold(3, 1, after=0)
        assert "This node's workers are stopped" in job.log(1)
        job.release(3)
        wait_until(lambda: "Waiting for worker 0" in job.log(1).partition("Lost the store")[2], "worker 1 to wait")
        job.await_hold(6, 1)
        job.hosts.plug(1, True)
        job.await_hold(6, 2)
        job.release(6)
        assert_trained(job, job.finish())


@needs_network
def test_worker_0_cut_off_and_replaced_never_makes_a_second_group_that_writes(tmp_path):
    with scenario(tmp_path, [NodeFault(3, "unplug", 0)], own_network=True, nnodes="1:2", max_restarts=1) as job:
        job.start().await_hold(3, 2)
        job.hosts.plug(0, False)
        alone = job.await_hold(3, 1, after=0)
        stray = job.abandon(0)
        job.hosts.move(0)
        job.start(0).await_hold(3, 2, after=alone)
        job.release(3)
        assert_trained(job, job.finish())
        stray.process.wait(60)
        assert job.attempt.verdict_files == ["outputs.pb"]
        assert {each["world"] for each in job.events("saved") if each["step"] > 3} == {2}


@pytest.mark.parametrize("node", [0, 1])
@pytest.mark.parametrize(("max_restarts", "reason"), [(0, "No restarts are left"), (1, "join_timeout")])
def test_a_lost_node_that_is_not_made_good_is_named_in_one_retryable_error(tmp_path, node, max_restarts, reason):
    with scenario(
        tmp_path, [NodeFault(3, "lose", node)], rendezvous={"join_timeout": 12}, nnodes=2, max_restarts=max_restarts
    ) as job:
        job.start().play()
        verdict = one_error(job)
        assert verdict.retryable and f"node job-worker-{node} was lost" in verdict.error and reason in verdict.error


def test_no_pod_leaves_before_a_slow_upload_and_a_late_replacement_changes_nothing(define, tmp_path):
    module = define(
        f"""
        from flytekit.core.data_persistence import FileAccessProvider
        upload = FileAccessProvider.put_data

        def held_back(self, *arguments, **options):
            Path({str(tmp_path)!r}, "uploading").touch()
            while not Path({str(tmp_path)!r}, "release").exists():
                time.sleep(0.05)
            return upload(self, *arguments, **options)

        if "PET_NNODES" in os.environ:
            FileAccessProvider.put_data = held_back

        @task(task_config=Elastic(nnodes=2, start_method="fork", rdzv_configs={{"keep_alive_interval": 1}}))
        def work() -> None:
            pass
        """
    )
    attempt = Attempt(tmp_path, module.work)
    with Job(attempt).start() as job:
        wait_until((tmp_path / "uploading").exists, "the upload")
        pulses = set()
        # Five pulses outlast the lease, which is the longest that any pod waits for a silent one.
        wait_until(lambda: pulses.add((attempt.prefix / "_elastic" / "pulse").read_text()) or len(pulses) > 5, "pulses")
        assert not job.exits
        (tmp_path / "release").touch()
        assert job.finish().outputs == {} and job.files_at_verdict == ["outputs.pb"]
        before = {file: file.stat().st_mtime_ns for file in attempt.prefix.rglob("*")}
        job.start(0).finish()
        assert job.exits[-1] == (0, 0) and before == {
            file: file.stat().st_mtime_ns for file in attempt.prefix.rglob("*")
        }


def test_worker_0_dying_before_it_has_uploaded_is_a_loss_like_any_other(define, tmp_path):
    module = define(
        f"""
        from flytekit.core.data_persistence import FileAccessProvider
        once = Path({str(tmp_path)!r}, "died")
        if "PET_NNODES" in os.environ and not once.exists():
            FileAccessProvider.put_data = lambda *_, **__: (once.touch(), os._exit(137))

        @task(task_config=Elastic(nnodes=2, max_restarts=1, start_method="fork"))
        def work() -> int:
            return int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        """
    )
    job = operator.run(Attempt(tmp_path, module.work))
    assert (job.exits[0], job.verdict.outputs) == ((0, 137), {"o0": 1})


@pytest.mark.parametrize("aggregated", [False, True])
def test_a_rank_that_fails_after_the_others_have_finished_fails_the_job_in_one_short_error(
    elastic, tmp_path, aggregated
):
    body = """
        if rank == 0:
            Path(folder, "finished").touch()
            return
        while not Path(folder, "finished").exists():
            time.sleep(0.05)
        raise ValueError("late")
        """
    attempt = Attempt(tmp_path, elastic(body, "None", takes="folder: str", nnodes=2), {"folder": str(tmp_path)})
    job = operator.run(attempt, environment={"_F_DES": "Earliest"} if aggregated else {})
    assert len(job.files_at_verdict) == 1 and job.files_at_verdict == attempt.verdict_files
    assert "rank 1 on job-worker-1 raised ValueError: late" in job.verdict.error and not job.verdict.retryable
    assert len(job.verdict.error.splitlines()) < 15 and "torchelastic" not in job.verdict.error


def test_ignore_outputs_ends_all_pods(elastic, tmp_path):
    body = "from flytekit.extend import IgnoreOutputs\nraise IgnoreOutputs"
    job = operator.run(Attempt(tmp_path, elastic(body, "None", nnodes=2)))
    assert (job.verdict.outputs, job.attempt.verdict_files, sorted(job.exits)) == ({}, [], [(0, 0), (1, 0)])


def test_preemption_and_the_verdict_under_fast_execute(tmp_path):
    with tarfile.open(tmp_path / "code.tar.gz", "w:gz"):
        pass
    fast = [
        "pyflyte-fast-execute",
        "--additional-distribution",
        str(tmp_path / "code.tar.gz"),
        "--dest-dir",
        str(tmp_path / "tmp"),
        "--",
    ]
    config = {"nnodes": 2, "max_restarts": 1, "start_method": "fork"}
    with Scenario(tmp_path, config, {"steps": STEPS}, [NodeFault(3, "preempt", 1, 2)], prefix=fast) as job:
        assert_trained(job, job.start().play())
        assert job.exits[0] == (1, 143)


def test_a_single_pod_that_saves_and_returns_on_sigterm_has_not_succeeded(tmp_path):
    with scenario(tmp_path, [NodeFault(3, "preempt", 0)], {"saves_on_sigterm": True, "save_every": 100}) as job:
        assert job.start().play().retryable
        assert (job.exits, job.attempt.verdict_files) == ([(0, 143)], [])
        assert [each["step"] for each in job.events("saved")] == [3]


@needs_names
def test_worker_0_may_come_last_and_later_than_the_read_timeout(tmp_path):
    with scenario(tmp_path, rendezvous={"read_timeout": 1}, nnodes=2) as job:
        job.start(1)
        wait_until(lambda: "Waiting for worker 0 at job-worker-0" in job.log(1), "worker 1 to wait")
        assert "its name does not resolve" in job.log(1)
        # Starting a pod takes longer than the read timeout.
        assert_trained(job, job.start(0).finish())


@pytest.mark.parametrize("present", [0, 1])
def test_a_node_that_waits_in_vain_says_who_came_where_and_what_to_raise(tmp_path, present):
    config = {"nnodes": 2, "start_method": "fork", "rdzv_configs": {"join_timeout": 36000}}
    with Scenario(tmp_path, config, {"steps": 1}, environment={"PET_RDZV_CONF": "timeout=2"}) as job:
        verdict = job.start(present).finish()
        assert verdict.retryable and one_error(job) == verdict
        for part in (
            f"1 of 2 nodes came (job-worker-{present})",
            f":{job.port} in 2 s",
            "raise rdzv_configs={'join_timeout'",
        ):
            assert part in verdict.error


def test_a_pod_outside_its_pytorchjob_fails_at_once(elastic, tmp_path):
    with Job(Attempt(tmp_path, elastic("return 1", nnodes=2)), environment={"PET_RDZV_ENDPOINT": ""}) as job:
        verdict = job.start(0).finish()
    assert "training operator" in verdict.error and "pytorch plugin" in verdict.error and not verdict.retryable
