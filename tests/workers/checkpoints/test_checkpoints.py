"""`save_checkpoint` and `get_checkpoint` in real workers."""

import os
import pickle
import re
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from flytekit import current_context

from flytekitplugins.torchelastic import (
    RetryableError,
    WorkerError,
    get_checkpoint,
    save_checkpoint,
    should_stop,
)
from flytekitplugins.torchelastic.checkpoint.save.writing import SaveWriter
from flytekitplugins.torchelastic.errors import BlobStoreError
from flytekitplugins.torchelastic.storage.blobs import Blobs
from testing.harness import operator
from testing.harness.archives import unpack
from testing.harness.flyte import ROOT, Attempt, wait_until
from testing.harness.worker import await_folder_save


@pytest.mark.slow
def test_fsdp2_loads_at_any_world_size_and_in_a_plain_model(elastic):
    pytest.importorskip("torch.distributed.fsdp._fully_shard")
    from torch.distributed.fsdp import fully_shard

    def run(shape, earlier, sharded=True):
        """Returns the new checkpoint's address, the values that it holds, and the values one step later."""
        names = ("dp", "shard")[-len(shape) :]
        nodes, ranks = (1, *shape)[-2:]

        @elastic(nnodes=nodes, nproc_per_node=ranks)
        def work() -> tuple[str, list[float], list[float]]:
            dist.init_process_group("gloo")
            # A run that loads begins with other weights than the first run did.
            torch.manual_seed(len(earlier))
            model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 1))
            if sharded:
                fully_shard(model, mesh=dist.init_device_mesh("cpu", shape, mesh_dim_names=names))
            optimizer = torch.optim.AdamW(model.parameters())
            state = {"model": model, "optimizer": optimizer}

            def step():
                model(torch.ones(2, 5)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()

            def values():
                moments = [optimizer.state[parameter]["exp_avg"] for parameter in model.parameters()]
                tensors = [tensor.full_tensor() if sharded else tensor for tensor in [*model.parameters(), *moments]]
                return torch.cat([tensor.flatten() for tensor in tensors]).tolist()

            if checkpoint := get_checkpoint(fallback=earlier):
                checkpoint.load(state)
            else:
                step()
            saved, uri = values(), save_checkpoint(state, 1).result().uri
            step()
            return uri, saved, values()

        return work()

    uri, saved, after = run((2,), "")
    for shape, sharded in [((3,), True), ((2, 2), True), ((1,), False), ((2,), True)]:
        uri, loaded, following = run(shape, uri, sharded)
        assert loaded == saved and following == pytest.approx(after, abs=1e-6)


def test_a_save_survives_a_crash_right_after_the_call_and_comes_back_with_no_download(elastic, capfd):
    @elastic(nnodes=2, nproc_per_node=2, max_restarts=1)
    def work(rank) -> int:
        dist.init_process_group("gloo")
        state = {"model": torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(600, 600)), "rank": -1}
        checkpoint = get_checkpoint()
        if not checkpoint:
            for step in (9, 8, 7):
                state["model"].module.weight.data.fill_(step)
                save_checkpoint(state | {"rank": rank}, step)
                state["model"].module.weight.data.zero_()
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        checkpoint.load(state)
        assert state["rank"] == rank and (state["model"].module.weight == 7).all()
        return checkpoint.step

    assert work() == 7
    log = capfd.readouterr().err
    assert len(re.findall(r"Stored the checkpoint of step \d \(1.4 MiB\) in [\d.]+ s: /", log)) == 3
    assert log.count("Loaded the checkpoint of step 7 (1.4 MiB, with 0 B from") == 2


def test_the_newest_few_stay_with_the_newest_of_each_tag_and_the_one_that_the_round_began_with(elastic):
    @elastic(max_restarts=1, keep_checkpoints=3)
    def work(attempt) -> str:
        if not attempt:
            save_checkpoint({"x": 0}, 0).result()
            raise RuntimeError
        base = get_checkpoint()
        for step in range(1, 8):
            save_checkpoint({"x": step}, step, tag="best" if step < 3 else None)
        assert [get_checkpoint().step, get_checkpoint(tag="best").step, get_checkpoint(step=1)] == [7, 2, None]
        base.load(state := {})
        assert state == {"x": 0} and get_checkpoint(step=5, tag="best") is None
        return base.uri

    folder = Path(work()).parent
    assert sorted(stored.name.split("-")[1] for stored in folder.iterdir()) == ["2", "5", "6", "7"]


def test_a_checkpoint_can_be_sent_to_another_process(elastic):
    @elastic
    def work() -> int:
        checkpoint = save_checkpoint({"model": torch.nn.Linear(1, 1), "x": 7}, 1).result()
        checkpoint.load({"x": 0})
        pickle.loads(pickle.dumps(checkpoint)).load(state := {"x": 0})
        return state["x"]

    assert work() == 7


def test_a_damaged_checkpoint_gives_way_to_the_one_before(elastic, capfd):
    @elastic(max_restarts=1)
    def work(attempt) -> int:
        if attempt:
            return get_checkpoint().step
        save_checkpoint({"x": 1}, 1)
        newest = Path(save_checkpoint({"x": 2}, 2).result().uri)
        os.truncate(next(newest.glob("*.distcp")), 10)
        raise RuntimeError

    assert work() == 1 and "goes on from that of step 1" in capfd.readouterr().err


@pytest.mark.parametrize("passing_ranks", [{0, 1, 2, 3}, {0, 2}], ids=["all pass it", "one of each node passes it"])
def test_a_folder_that_a_nodes_ranks_share_is_whole_and_may_be_deleted_at_once(elastic, passing_ranks):
    @elastic(nnodes=2, nproc_per_node=2)
    def work(rank) -> list[str]:
        (shared := Path(current_context().working_directory, "out")).mkdir(exist_ok=True)
        with open(shared / f"rank{rank}", "w", buffering=1) as file:
            print("half", file=file)
            if rank % 2:
                await_folder_save(rank - 1)
            print("whole", file=file)
        saved = save_checkpoint(shared if rank in passing_ranks else None, 1)
        if rank % 2 == 0:
            shutil.rmtree(shared)
        return [file.read_text() for file in saved.result().download().iterdir()]

    assert work() == ["half\nwhole\n"] * 4


MISUSES = {
    "different steps": (
        lambda rank: save_checkpoint({"x": 1}, rank // 2),
        "different steps or tags: step 0 on ranks 0-1, step 1 on ranks 2-3",
    ),
    "different tags, twice": (
        lambda rank: [save_checkpoint({"x": 1}, 1, tag=str(rank)) for _ in range(2)],
        "step 1 with tag '0' on rank 0",
    ),
    "a dict on rank 0 alone": (
        lambda rank: save_checkpoint({"x": 1}, 1) if rank == 0 else None,
        "returned without saving it. Every rank must call",
    ),
    "a file on rank 0 alone": (
        lambda rank: save_checkpoint(__file__, 1) if rank == 0 else None,
        "returned without saving it. Every rank must call",
    ),
    "nothing on any rank": (lambda rank: save_checkpoint(None, 1), "no rank had anything to save"),
    "a missing folder": (
        lambda rank: save_checkpoint("/no/such", 1),
        "/no/such does not exist. A rank with nothing to add passes None",
    ),
}


@pytest.mark.parametrize(("misuse", "message"), MISUSES.values(), ids=MISUSES)
def test_misuse_fails_the_task_though_nobody_looks_at_the_future(elastic, misuse, message):
    @elastic(nnodes=2, nproc_per_node=2)
    def work(rank):
        misuse(rank)

    with pytest.raises(WorkerError, match=re.escape(message)):
        work()


def test_a_folders_files_are_copied_side_by_side(elastic, tmp_path):
    @elastic
    def work() -> str:
        copy, together = SaveWriter._copy_file, threading.Barrier(4, timeout=60)

        def copy_together(*arguments):
            together.wait()
            return copy(*arguments)

        SaveWriter._copy_file = copy_together
        (own := tmp_path / "own").mkdir()
        for number in range(4):
            (own / str(number)).write_text(str(number % 3))
        copied = save_checkpoint(own, 1).result().download()
        return "".join((copied / str(number)).read_text() for number in range(4))

    assert work() == "0120"


def test_a_failed_upload_is_tried_again_and_never_passes_for_a_checkpoint(elastic, mocker, capfd):
    put, failures = Blobs.put, iter(range(3))

    def flaky(self, uri, *rest):
        if "step-1-" not in uri:
            raise PermissionError("denied")
        if next(failures, None) is not None:
            raise BlobStoreError("down")
        put(self, uri, *rest)

    mocker.patch.object(Blobs, "put", flaky)

    @elastic
    def work():
        save_checkpoint({"x": 1}, 1)
        assert "denied" in str(save_checkpoint({"x": 2}, 2).exception()) and get_checkpoint().step == 1
        save_checkpoint({"x": 3}, 3)

    with pytest.raises(RetryableError, match=r"(?s)Step 3 has no checkpoint.*newest checkpoint, of step 1, is at /"):
        work()
    assert "ERROR Step 2 has no checkpoint" in capfd.readouterr().err


@pytest.mark.slow
def test_a_retry_waits_for_the_last_attempts_save_on_sigterm_and_recover_outlives_a_failed_import(elastic, tmp_path):
    @elastic
    def work() -> int:
        if checkpoint := get_checkpoint():
            return checkpoint.step
        should_stop()
        save_checkpoint({"x": 1}, 1).result()
        while not should_stop():
            time.sleep(0.01)
        while not (tmp_path / "release").exists():
            time.sleep(0.01)
        save_checkpoint({"x": 2}, 2)
        raise SystemExit

    first = Attempt(tmp_path, work)
    second = Attempt(tmp_path, work, number=1, previous=first)
    recovered = Attempt(tmp_path / "recovered", work, previous=second)
    module_file = Path(sys.modules[work.task_function.__module__].__file__)
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / module_file.name).write_text("import os; os.abort()")
    with operator.Job(first, forked=True) as old, operator.Job(recovered, forked=True) as new:
        old.start()
        wait_until(lambda: "Stored the checkpoint" in old.log(), "a save")
        old.delete(0, signal.SIGTERM)
        assert operator.run(second, environment={"PYTHONPATH": f"{tmp_path}/broken:{ROOT}"}, forked=True).result.error
        new.start()
        wait_until(lambda: "may still be saving" in new.log(), "the wait")
        (tmp_path / "release").touch()
        assert new.finish().outputs == {"o0": 2} and old.finish().retryable
    assert get_checkpoint(fallback=second.checkpoints).step == 2


@pytest.mark.parametrize("ranks", [4, 2])
@pytest.mark.slow
def test_format_2_opens_and_its_experts_are_not_mixed_up(elastic, tmp_path, ranks):
    pytest.importorskip("torch.distributed.fsdp._fully_shard")
    unpack("format2", tmp_path)
    prefix = str(tmp_path / "raw-0/_flytecheckpoints")
    layouts = [
        ("stages", {"stage": 2, "data": -1}),
        ("tp", {"data": -1, "tp": 2}),
        ("hsdp", {"data": 2, "shard": -1}),
        ("experts", {"expert": 2, "part": -1}),
    ]

    @elastic(nproc_per_node=ranks)
    def work(rank) -> list[str]:
        from testing.programs import parallel

        dist.init_process_group("gloo")
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        model[1].weight = model[0].weight
        optimizer = torch.optim.AdamW(model.parameters())
        state = {"parts": (model, optimizer), **dict.fromkeys(["rank", "sum", "pair", "sparse"])}
        get_checkpoint(fallback=prefix).load(state)
        assert model(torch.ones(2)).sum() == state["sum"] and optimizer.state[model[0].weight]["step"] == 1
        assert state["rank"] == (rank if dist.get_world_size() == 4 else 0) and optimizer.param_groups[0]["lr"] == 0.5
        assert state["pair"] == (torch.ones(1), 2) and state["sparse"].to_dense().equal(torch.eye(2))
        verdicts = []
        for kind, sizes in layouts:
            verdicts += parallel.load(get_checkpoint(tag=repr((kind, sizes)), fallback=prefix).uri, kind, **sizes)
        return verdicts

    *others, experts = work()
    assert others == ["right"] * 3 and ("right" if ranks == 4 else "nothing tells which belongs here") in experts


def test_what_the_released_code_and_the_stock_plugin_wrote_opens(elastic, tmp_path):
    unpack("format1", tmp_path)

    def contents(folder):
        return {str(file.relative_to(folder)): file.read_text() for file in folder.rglob("*") if file.is_file()}

    shards = {f"layer{layer}_rank{rank}.pt": "3" for layer in (0, 1) for rank in (0, 1)}
    expected = {"released": shards | {"sub/config": "first attempt", "_dst_cp": "bytes"}, "stock": {"a/b": "1"}}
    for name, files in expected.items():
        assert contents(get_checkpoint(fallback=tmp_path / name / "raw-1/_flytecheckpoints").download()) == files

    @elastic
    def work(folder: str) -> str:
        return str(current_context().checkpoint.restore(folder))

    previous = Attempt(tmp_path / "released", work, {"folder": ""}, 1)
    operator.run(Attempt(tmp_path / "released", work, {"folder": str(tmp_path / "out")}, 2, previous), forked=True)
    assert contents(tmp_path / "out") == expected["released"]
