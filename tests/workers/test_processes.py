"""Restarts, the fork server, and the ends of processes."""

import contextlib
import gc
import os
import shutil
import signal
import subprocess
import sys
import time
import weakref
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from flytekit import FlyteFile

from flytekitplugins.torchelastic import ElasticError, WorkerError
from flytekitplugins.torchelastic.agent import forking
from flytekitplugins.torchelastic.core import machine
from flytekitplugins.torchelastic.flyte.run import start_method
from testing.harness.flyte import BIN, ROOT, wait_until
from testing.harness.modules import MODULE_PREFIX

PROGRAMS = Path(__file__).with_name("programs")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's fork server")


def test_max_restarts_is_for_the_job_whichever_node_fails(elastic):
    @elastic(nnodes=2, max_restarts=2)
    def work(rank, attempt) -> int:
        dist.init_process_group("gloo")
        if rank == attempt % 2:
            raise ValueError(attempt)
        dist.barrier()
        return 1

    with pytest.raises(WorkerError, match=r"Round 3 failed: rank 0 .* ValueError: 2"):
        work()


def test_stuck_and_stopped_workers_do_not_hold_up_a_restart(elastic):
    @elastic(nproc_per_node=3, max_restarts=1)
    def work(rank, attempt) -> int:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        dist.init_process_group("gloo")
        dist.barrier()
        if attempt == 0:
            if rank == 0:
                raise ZeroDivisionError
            if rank == 2:
                os.kill(os.getpid(), signal.SIGSTOP)
            while True:
                signal.pause()
        return attempt

    assert work() == 1


def test_a_killed_fork_server_is_replaced(elastic):
    @elastic(max_restarts=1)
    def work(attempt) -> int:
        if attempt == 0:
            os.kill(os.getppid(), signal.SIGKILL)
            signal.pause()
        return attempt

    assert work() == 1


def test_a_stopped_fork_server_is_replaced(elastic, mocker):
    for name in (
        "controller.hang_watch._START_PATIENCE",
        "agent.supervisor._ABANDON_START_AFTER",
        "agent.worker_group._KILL_PATIENCE",
    ):
        mocker.patch(f"flytekitplugins.torchelastic.{name}", 1)

    @elastic(max_restarts=2)
    def work(attempt) -> int:
        if attempt == 0:
            os.kill(os.getppid(), signal.SIGSTOP)
            raise KeyError
        return attempt

    assert work() == 2


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.slow
def test_no_process_outlives_its_agent(elastic, tmp_path):
    @elastic(nnodes=2, start_method="forkserver")
    def work(rank):
        subprocess.Popen(["sleep", "1000"], start_new_session=True)
        (tmp_path / f"ready-{rank}").touch()
        while True:
            time.sleep(1)

    command = [BIN / "pyflyte", "run", work.task_function.__code__.co_filename, "work"]
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{os.environ['PYTHONPATH']}"}
    with psutil.Popen(command, start_new_session=True, env=environment) as agent:
        try:
            wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == 2, "the workers")
            tree = agent.children(recursive=True)
            os.killpg(agent.pid, signal.SIGKILL)
            assert agent.wait(60) != 0
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                agent.kill()
    assert len(tree) == 6
    wait_until(lambda: all(map(is_gone, tree)), "all processes to end", 30)


@linux_only
@pytest.mark.slow
def test_the_fork_server_holds_what_preload_names_and_no_user_code(elastic, tmp_path):
    shutil.copy(PROGRAMS / "heavy.py", tmp_path)

    @elastic(start_method="forkserver", preload=("heavy",))
    def work() -> list[bool]:
        import heavy

        has_libraries = [name in heavy.MODULES for name in ("torch._dynamo", "flytekit")]
        has_the_tasks_module = any(name.startswith(MODULE_PREFIX) for name in heavy.MODULES)
        return [os.getppid() == heavy.PID, *has_libraries, has_the_tasks_module]

    assert work() == [True, True, True, False]


@linux_only
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler for the stand-in driver")
@pytest.mark.slow
def test_a_preload_that_touches_cuda_falls_back_to_spawn(elastic, tmp_path, capfd):
    compiler = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run([*compiler, PROGRAMS / "cuda_driver.c", "-o", tmp_path / "libcuda.so.1"], check=True)
    shutil.copy(PROGRAMS / "loads_cuda.py", tmp_path)
    shutil.copy(PROGRAMS / "touches_cuda.py", tmp_path)

    @elastic(start_method="forkserver", preload=("loads_cuda", "touches_cuda"))
    def work() -> bool:
        return "loads_cuda" in sys.modules

    assert work() is False
    assert "Importing 'touches_cuda' initialised CUDA" in capfd.readouterr().err


def test_a_preload_that_fails_is_named(elastic):
    @elastic(preload=("no_such_module",))
    def work() -> int:
        return 1

    with pytest.raises(ElasticError, match=r"preload: importing 'no_such_module' failed: ModuleNotFoundError"):
        work()


@pytest.mark.slow
def test_on_macos_what_needs_linux_steps_aside(elastic, mocker, tmp_path, capfd):
    macos = mocker.Mock(
        wraps=sys, platform="darwin", path=sys.path, argv=[], flags=sys.flags, executable=sys.executable
    )
    for module in (start_method, forking):
        mocker.patch.object(module, "sys", macos)
    mocker.patch.object(start_method, "active_patch", return_value=None)
    mocker.patch.object(machine, "MEMBERSHIP", tmp_path / "absent")
    mocker.patch.object(machine.shutil, "disk_usage", side_effect=FileNotFoundError)

    @elastic(start_method="forkserver")
    def is_spawned() -> bool:
        return "worker.main import main" in " ".join(psutil.Process().cmdline())

    assert is_spawned() is True
    assert "WARNING" not in capfd.readouterr().err


def test_ddp_is_never_the_last_owner_of_a_gloo_group_which_can_deadlock(elastic):
    @elastic
    def work() -> bool:
        dist.init_process_group("gloo")
        group = weakref.ref(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1)).process_group)
        dist.destroy_process_group()
        gc.collect()
        return group() is not None

    assert work() is True


def test_forked_ranks_draw_different_paths(elastic):
    @elastic(nproc_per_node=2)
    def work() -> int:
        dist.init_process_group("gloo")
        paths = [None, None]
        dist.all_gather_object(paths, FlyteFile.new_remote_file().path)
        return len(set(paths))

    assert work() == 2


@linux_only
def test_openmps_files_for_a_worker_and_its_fork_server_are_removed(elastic):
    @elastic
    def work() -> list[str]:
        # The worker makes the files itself, since only some builds of torch do.
        files = [f"/dev/shm/__KMP_REGISTERED_LIB_{pid}_{os.getuid()}" for pid in (os.getpid(), os.getppid())]
        for file in files:
            Path(file).touch()
        return files

    assert [os.path.exists(file) for file in work()] == [False, False]
