"""A new pod has what the job has compiled before its workers start."""

import os
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from flytekit.exceptions.user import FlyteRecoverableException

from flytekitplugins.torchelastic.storage.blobs import Blobs
from testing.harness import operator
from testing.harness.flyte import Attempt, wait_until


class Pods(operator.Job):
    """Gives each pod new caches, at the same path as every other's."""

    def __init__(self, attempt):
        caches = {"TORCHINDUCTOR_CACHE_DIR": "/dev/shm/inductor", "TRITON_HOME": "/dev/shm"}
        super().__init__(attempt, environment=caches, forked=True)


KERNELS = [Path("/dev/shm/inductor/fxgraph/kernel.so"), Path("/dev/shm/.triton/cache", "A" * 52, "kernel.cubin")]
pytestmark = pytest.mark.skipif(not operator.has_namespaces(), reason="needs user namespaces, for each pod's /dev/shm")


def compile_unless_cached():
    """Returns whether the kernels were there."""
    were_there = all(kernel.exists() and kernel.read_text() == kernel.name for kernel in KERNELS)
    for kernel in () if were_there else KERNELS:
        kernel.parent.mkdir(parents=True)
        kernel.write_text(kernel.name)
    return were_there


def stored(attempt):
    return list(attempt.folder.glob("raw-*/*/_elastic/compiled/*"))


@pytest.mark.slow
def test_a_newcomer_has_them_from_a_peer_and_a_success_leaves_none_in_the_store(elastic, tmp_path):
    @elastic(nnodes="1:2", rdzv_configs={"last_call_timeout": 0.1, "keep_alive_interval": 1})
    def work() -> list[bool]:
        were_there = compile_unless_cached()
        dist.init_process_group("gloo")
        time.sleep(1000 * (dist.get_world_size() == 1))
        dist.all_gather_object(found := [None] * 2, were_there)
        return found

    with Pods(Attempt(tmp_path, work)).start(0) as job:
        wait_until(lambda: stored(job.attempt), "the stored archive")
        assert job.start(1).finish().outputs == {"o0": [True, True]}
    assert "Took the job's compile caches" in job.log(1) and "from job-worker-0" in job.log(1)
    assert not stored(job.attempt)


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_retry_has_them_from_the_store_unless_they_are_damaged(elastic, tmp_path, is_damaged):
    @elastic
    def work() -> bool:
        were_there = compile_unless_cached()
        if os.environ["FLYTE_ATTEMPT_NUMBER"] == "0":
            raise FlyteRecoverableException("again")
        wait_until(lambda: any(tmp_path.glob("raw-1/*/_elastic/compiled/*")), "this attempt's own archive")
        return were_there

    with Pods(first := Attempt(tmp_path, work)).start() as job:
        assert job.finish().retryable
    [archive] = stored(first)
    if is_damaged:
        archive.write_bytes(archive.read_bytes().replace(b"kernel.so", b"kernel.SO"))
    with Pods(Attempt(tmp_path, work, number=1, previous=first)).start() as job:
        assert job.finish().outputs == {"o0": not is_damaged} and not stored(first)
    assert ("is damaged" in job.log()) == is_damaged


def test_a_job_that_compiles_nothing_makes_no_request_for_them(elastic, tmp_path, mocker):
    def noting(request):
        def note_and_make(blobs, uri, *arguments, **options):
            with open(tmp_path / "requests", "a") as file:
                print(uri, file=file)
            return request(blobs, uri, *arguments, **options)

        return note_and_make

    for name in ("read", "create", "get", "put", "names", "sizes", "remove"):
        mocker.patch.object(Blobs, name, noting(getattr(Blobs, name)))
    with Pods(Attempt(tmp_path, elastic(lambda: 1 / 0))).start() as job:
        assert job.finish().error and "/_elastic/catalog" in (requests := (tmp_path / "requests").read_text())
    assert "/_elastic/compiled" not in requests


@pytest.mark.long
def test_inductor_finds_its_graph_in_what_a_retry_has_taken(elastic, tmp_path):
    @elastic
    def work() -> int:
        is_warm = "torch._inductor.compile_fx" in sys.modules and "torch.utils.cpp_extension" in sys.modules
        assert is_warm or os.environ["FLYTE_ATTEMPT_NUMBER"] == "0"
        assert torch.compile(lambda rows: rows.sin() + 1)(torch.zeros(8)).sum() == 8
        if os.environ["FLYTE_ATTEMPT_NUMBER"] == "0":
            raise FlyteRecoverableException("again")
        return torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]

    with Pods(first := Attempt(tmp_path, work)).start() as job:
        assert job.finish().retryable
    with Pods(Attempt(tmp_path, work, number=1, previous=first)).start() as job:
        assert job.finish().outputs == {"o0": 1}
