"""Real failures of real workers, and what is said of them."""

import ctypes
import mmap
import os
import pickle
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from flytekit import Resources, Secret, current_context
from flytekit.exceptions.user import FlyteRecoverableException, FlyteUserRuntimeException

from flytekitplugins.torchelastic import ElasticError, RetryableError, WorkerError, save_checkpoint
from testing.harness import operator
from testing.harness.flyte import Attempt, wait_until
from testing.harness.hosts import has_namespaces


def failure_of(work):
    with pytest.raises(ElasticError) as caught:
        work()
    # The error shows no frame of the plugin. The path of this file may have the project's name in it, though.
    assert "flytekitplugins" not in str(caught.value).replace(__file__, "")
    return caught.value


class Odd(Exception):
    def __str__(self):
        raise ZeroDivisionError


class Mine(Exception):
    error_code = "MY:Code"


# An error quotes the lines that led to it. So no strike is a lambda, whose line would have the expected words in it.
def raising(error):
    def strike():
        raise error

    return strike


def refuse_the_batch():
    raise ValueError("bad batch")


def exit_with_a_message():
    sys.exit("no data")


def exit_with_7():
    os._exit(7)


def get_killed():
    os.kill(os.getpid(), signal.SIGKILL)


def get_terminated():
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(60)


def read_address_0():
    ctypes.string_at(0)


def abort():
    os.abort()


STRIKES = {
    "an exception": (
        refuse_the_batch,
        False,
        ["raised ValueError: bad batch", "in refuse_the_batch\n    raise ValueError("],
    ),
    "the user's own reset connection": (
        raising(ConnectionResetError("Connection reset by peer")),
        False,
        ["raised ConnectionResetError"],
    ),
    "a recoverable exception": (raising(FlyteRecoverableException("again")), True, ["again"]),
    "KeyboardInterrupt": (raising(KeyboardInterrupt), False, ["raised KeyboardInterrupt"]),
    "an exception that cannot be printed": (raising(Odd), False, ["Odd"]),
    "a message that cannot be encoded": (raising(ValueError("\udc80 \0")), False, ["raised ValueError"]),
    "sys.exit": (exit_with_a_message, False, ["called sys.exit('no data')"]),
    "os._exit": (exit_with_7, False, ["exited with code 7"]),
    "SIGKILL": (get_killed, True, ["killed by SIGKILL", "/dev/shm held"]),
    "SIGTERM": (get_terminated, True, ["killed by SIGTERM"]),
    "SIGSEGV": (read_address_0, True, ["killed by SIGSEGV", "in read_address_0: ctypes.string_at(0)"]),
    "SIGABRT": (abort, True, ["killed by SIGABRT", "in abort: os.abort()"]),
    "CUDA is out of memory": (
        raising(torch.cuda.OutOfMemoryError("CUDA out of memory.")),
        False,
        ["GPU's memory has run out, with nproc_per_node=2"],
    ),
    "NCCL has a system error": (
        raising(dist.DistBackendError("NCCL error: unhandled system error")),
        True,
        ["flyte-elastic doctor"],
    ),
    "NCCL finds two ranks on one GPU": (
        raising(dist.DistBackendError("NCCL error: Duplicate GPU detected : rank 1 and 0")),
        False,
        ["set_device"],
    ),
    "NCCL is out of memory": (
        raising(dist.DistBackendError("NCCL error: Cuda failure 2 out of memory")),
        False,
        ["memory has run out"],
    ),
    "a class is not fork-safe": (
        raising(RuntimeError("This class is not fork-safe")),
        False,
        ["multiprocessing_context='spawn'"],
    ),
    "an ECC error": (raising(RuntimeError("CUDA error: uncorrectable ECC error encountered")), True, ["ECC"]),
}


@pytest.mark.parametrize(("strike", "retryable", "said"), STRIKES.values(), ids=STRIKES)
def test_the_rank_that_failed_is_named_and_not_those_that_failed_after_it(elastic, strike, retryable, said):
    @elastic(nnodes=2, nproc_per_node=2)
    def work(rank) -> int:
        dist.init_process_group("gloo")
        dist.barrier()
        if rank == 3:
            strike()
        dist.all_reduce(torch.ones(1))
        dist.all_reduce(torch.ones(1))
        return 1

    error = failure_of(work)
    assert "Round 1 failed: rank 3 on " in str(error) and "-node-1 " in str(error)
    assert all(part in str(error) for part in said), error
    assert isinstance(error, FlyteRecoverableException) == isinstance(error, RetryableError) == retryable
    assert "closed by peer" not in str(error)
    str(error).encode()


def test_a_culprit_that_is_slow_to_unwind_is_still_the_cause(elastic, tmp_path):
    @elastic(nnodes=2)
    def work(rank):
        try:
            # Rank 0 may still be in here when rank 1 closes its connections.
            dist.init_process_group("gloo")
            if rank == 1:
                raise KeyError("the real one")
            dist.barrier()
        except RuntimeError as error:
            (tmp_path / "victim").touch()
            raise ValueError("step failed") from error
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()
            wait_until((tmp_path / "victim").exists, "rank 0 to fail")
            time.sleep(0.5 * rank)

    error = failure_of(work)
    assert "rank 1 on" in str(error) and "the real one" in str(error) and "Rank 0 then failed too." in str(error)


def test_callers_of_the_stock_plugin_catch_the_same_and_get_the_users_exception(elastic):
    @elastic
    def work():
        raise Mine(1, 2)

    with pytest.raises(FlyteUserRuntimeException) as caught:
        work()
    error = caught.value
    assert type(error) is WorkerError and error.error_code == "MY:Code"
    assert type(error.__cause__) is Mine and error.__cause__.args == (1, 2)
    assert type(error.value).__name__ == "ChildFailedError" and "Mine" in error.value.get_first_failure()[1].message
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


@pytest.mark.parametrize("leave", [sys.exit, os._exit], ids=["sys.exit", "os._exit"])
def test_exiting_0_is_no_result(elastic, leave):
    @elastic
    def rank_0_leaves() -> int:
        leave(0)
        return 1

    @elastic(nproc_per_node=2)
    def rank_1_leaves(rank) -> int:
        if rank:
            leave(0)
        return 1

    @elastic
    def has_no_outputs():
        leave(0)

    assert "instead of returning" in str(failure_of(rank_0_leaves))
    assert rank_1_leaves() == 1
    assert has_no_outputs() is None


def test_as_flyte_shows_it_a_huge_deep_error_after_some_rounds_is_60_lines_with_no_secret(elastic, tmp_path):
    @elastic(max_restarts=3, task={"secret_requests": [Secret("group", "key")], "enable_deck": True})
    def work():
        secret = current_context().secrets.get("group", "key")

        def ping(depth):
            if depth == 0:
                raise ValueError(f"key {secret} {os.environ['HF_TOKEN']}\n" + "line\n" * 10**4 + "x" * 10**6)
            pong(depth - 1)

        def pong(depth):
            ping(depth)

        ping(100)

    (tmp_path / "group").mkdir()
    (tmp_path / "group" / "key").write_text("from-a-file")
    environment = {"FLYTE_SECRETS_DEFAULT_DIR": str(tmp_path), "HF_TOKEN": "from-a-variable"}
    job = operator.run(Attempt(tmp_path, work), environment=environment, forked=True)
    error = job.result.error
    assert len(error.splitlines()) <= 60 and len(error) < 10_000
    assert "Round 4 failed" in error and "Round 1 failed" in error
    assert "ping(100)" in error and "raise ValueError" in error
    for shown in (error, job.log(), (job.attempt.prefix / "deck.html").read_text()):
        assert "key [secret] [secret]" in shown and "from-a-" not in shown


@pytest.mark.skipif(not has_namespaces(), reason="needs user namespaces, for a small /dev/shm")
def test_running_out_of_shared_memory_gives_its_size_the_setting_and_the_file(elastic, tmp_path):
    @elastic(dshm_size_limit="1Gi")
    def work():
        with open("/dev/shm/big", "w+b") as file:
            file.truncate(2**25)
            mmap.mmap(file.fileno(), 0).write(bytes(2**25))

    job = operator.run(Attempt(tmp_path, work), setup="mount -t tmpfs -o size=8m tmpfs /dev/shm", forked=True)
    assert "SIGBUS" in job.result.error and "taken by /dev/shm/big (8 MiB)" in job.result.error
    assert "/dev/shm has 8 MiB. Raise dshm_size_limit (now '1Gi')" in job.result.error
    assert "/dev/shm has 8 MiB, and 1Gi was asked for" in job.log()


@pytest.mark.skipif(not has_namespaces(), reason="needs user namespaces, for a small temporary folder")
def test_a_full_temporary_folder_does_not_hide_the_error(elastic, tmp_path):
    @elastic
    def work():
        Path(os.environ["TMPDIR"], "big").write_bytes(bytes(2**24))

    small = 'mount -t tmpfs -o size=8m tmpfs "$TMPDIR"'
    result = operator.run(Attempt(tmp_path, work), setup=small, forked=True).result
    assert "raised OSError: [Errno 28] No space left on device" in result.error and "/tmp/big (" in result.error
    assert result.retryable


@pytest.mark.skipif(not has_namespaces(), reason="needs user namespaces, for a small /dev/shm")
def test_a_save_that_would_pass_the_pods_ephemeral_storage_is_refused_and_the_job_is_retried(elastic, tmp_path):
    @elastic(task={"requests": Resources(ephemeral_storage="12Mi")})
    def work():
        save_checkpoint({"weight": torch.ones(2**20)}, 1).result()
        save_checkpoint({"weight": torch.ones(2**20)}, 2)

    result = operator.run(Attempt(tmp_path, work), setup="mount -t tmpfs -o size=1m tmpfs /dev/shm", forked=True).result
    assert result.retryable and "50% of ephemeral_storage=12 MiB" in result.error and "of step 1" in result.error
