"""Small scripts end the same as tasks and under torchrun: in their exit, their files and their output."""

import functools
import inspect
import multiprocessing
from pathlib import Path

import pytest
from torch.distributed import run

from flytekitplugins.torchelastic import ElasticError
from testing.harness.modules import copy_program

PROGRAMS = Path(__file__).with_name("programs")
# These are the names of the functions in programs/conformance.py.
SUCCEEDING = ["endings", "children", "variables", "exit_0", "a_thread_fails"]
FAILING = ["exit_3", "exception", "an_exit_handler_exits", "an_exit_handler_crashes"]


def torchrun(script):
    # torchrun only wants a caller's name. Looking for its source would make flytekit's lazy modules load.
    inspect.stack = functools.partial(inspect.stack, 0)
    run.main(
        ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0", "--monitor-interval=0.05", script]
    )


@pytest.mark.parametrize(
    ("parts", "method"),
    [
        *((part, "fork") for part in SUCCEEDING + FAILING),
        ("children endings", "forkserver"),
    ],
)
@pytest.mark.slow
def test_a_script_ends_as_under_torchrun(elastic, tmp_path, monkeypatch, capfd, parts, method):
    script = copy_program(tmp_path, PROGRAMS / "conformance.py")
    monkeypatch.setenv("PARTS", parts)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    @elastic(nproc_per_node=2, start_method=method)
    def work():
        exec(compile(script.read_text(), script, "exec"), {"__name__": "__main__"})

    def under_torchrun():
        process = multiprocessing.get_context("fork").Process(target=torchrun, args=[str(script)])
        process.start()
        process.join()
        return process.exitcode == 0

    def as_a_task():
        try:
            return work() is None
        except ElasticError:
            return False

    def ending(launch):
        (folder := tmp_path / launch.__name__).mkdir()
        monkeypatch.setenv("FOLDER", str(folder))
        succeeded = launch()
        said = sorted(line for line in capfd.readouterr().out.splitlines() if line.startswith("said"))
        return succeeded, {file.name: file.read_text() for file in folder.iterdir()}, said

    succeeded, files, said = ending(under_torchrun)
    assert ending(as_a_task) == (succeeded, files, said)
    # A script that is broken would end the same both ways too.
    assert succeeded == (parts not in FAILING)
    if "endings" in parts:
        assert len(files) == 8
