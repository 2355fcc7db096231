"""Each private name of torch and flytekit that the plugin leans on, so that a move shows here first."""

import inspect
import pickle

import pytest
import torch.distributed.distributed_c10d as c10d
from flytekit import FlyteContextManager, FlyteDirectory, FlyteFile
from flytekit.bin import entrypoint
from flytekit.configuration import StatsConfig
from flytekit.core.checkpointer import SyncCheckpoint
from flytekit.core.data_persistence import FileAccessProvider
from flytekit.interfaces.stats.taggable import get_stats

from flytekitplugins.torchelastic.agent.preflight import Build
from flytekitplugins.torchelastic.core import _torch
from flytekitplugins.torchelastic.flyte import _flytekit


def test_torch_has():
    assert {"default_pg_timeout", "default_pg_nccl_timeout", "_world", "_update_default_pg"} <= vars(c10d).keys()
    assert hasattr(c10d.torch._C, "_cuda_hasPrimaryContext") or not c10d.torch.version.cuda


def test_the_nccl_default_is_read_when_a_group_is_made():
    assert "default_pg_nccl_timeout" in inspect.getsource(c10d._get_default_timeout)


def test_a_cuda_build_lists_its_architectures_and_a_cpu_build_none():
    assert bool(_torch.compiled_architectures()) == bool(Build.installed().cuda or Build.installed().hip)


def test_the_collective_counters_count(elastic):
    body = """
        from flytekitplugins.torchelastic.core import _torch
        dist.init_process_group("gloo")
        group = dist.new_group()
        for each in (None, None, group):
            dist.all_reduce(torch.ones(1), group=each)
        return repr((_torch.collectives_entered(), _torch.backend_names()))
        """
    assert elastic(body, "str")() == repr(({"0": 2, "1": 1}, {"gloo"}))


@pytest.mark.skipif(c10d.torch.__version__ < "2.8", reason="this torch has no flight recorder for gloo")
def test_even_the_first_collective_shows_as_unfinished(elastic):
    body = """
        from flytekitplugins.torchelastic.core import _torch
        from tests.harness.flyte import wait_until
        dist.init_process_group("gloo")
        store, seen = dist.distributed_c10d._get_default_store(), None
        if rank == 1:
            store.wait(["seen"])
        work = dist.all_reduce(torch.ones(1), async_op=True)
        if rank == 0:
            seen = _torch.collective_counters(), [each.number for each in _torch.pending_collectives()]
            store.set("seen", "")
        work.wait()
        wait_until(lambda: len(set(_torch.collective_counters())) == 1, "it to count as completed")
        return seen and [seen[0][0] > 0, seen[0][1] == 0, seen[1] == [1]]
        """
    assert elastic(body, "list[bool]", nproc_per_node=2)() == [True, True, True]


def test_a_backend_with_a_recorder_of_its_own_is_read_too(mocker):
    def dump(*_, backend="gloo"):
        """Takes a backend."""
        status = {"0": {"last_enqueued_collective": 4, "last_completed_collective": 3}}
        return pickle.dumps({"pg_status": status} if backend == "nccl2" else {})

    mocker.patch("torch._C._distributed_c10d._dump_fr_trace", dump, create=True)
    mocker.patch.object(_torch, "backend_names", return_value={"gloo", "nccl2"})
    assert _torch.collective_counters() == (5, 4)


def test_flytekit_has(tmp_path):
    builder = FlyteContextManager.current_context().user_space_params.builder()
    builder.checkpoint = SyncCheckpoint("to", "from")
    assert _flytekit.checkpoint_paths(builder.build()) == ("to", "from")
    assert _flytekit.stats_tags(get_stats(StatsConfig(), "prefix", {"a": "b"})) == {"a": "b"}
    assert _flytekit.upload_metadata(FileAccessProvider(tmp_path, str(tmp_path), execution_metadata={"a": "b"})) == {
        "a": "b"
    }
    assert all(
        inspect.iscoroutinefunction(inspect.unwrap(getattr(FileAccessProvider, name))) for name in ("get", "_put")
    )
    assert "file_access.put_data(ctx.execution_state.engine_dir" in inspect.getsource(entrypoint._dispatch_execute)
    for lazy in (FlyteFile("a"), FlyteDirectory("a")):
        assert {"_remote_source", "_downloaded"} <= vars(lazy).keys()


def test_the_names_of_distributed_checkpoint():
    from torch.distributed.checkpoint import FileSystemWriter, filesystem

    assert filesystem._StorageInfo("file", 1, 2).length == 2 and callable(FileSystemWriter("").fs.create_stream)
