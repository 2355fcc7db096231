"""What the fork server leaves undone, and what it keeps from its workers."""

import functools
import os
import shutil
from pathlib import Path

import pytest

from flytekitplugins.torchelastic.agent import preparing
from flytekitplugins.torchelastic.worker.setup import process_state


@pytest.mark.parametrize("touches_cuda", [False, True])
def test_the_compiler_is_not_imported_where_that_would_initialise_cuda(mocker, touches_cuda):
    mocker.patch("torch.cuda.is_available", return_value=True)
    mocker.patch.object(preparing.Preparation, "_importing")
    warm = mocker.patch.object(preparing._torch, "warm_compiler")
    mocker.patch.object(preparing.gpus, "cuda_is_touched", lambda: warm.called and touches_cuda)
    preparing.Preparation("forkserver").warm_compiler(for_cpu=False)
    assert warm.called != touches_cuda


@pytest.mark.parametrize(
    ("handler", "deletes"),
    [
        (os.remove, True),
        (functools.partial(shutil.rmtree, "folder"), True),
        (lambda: os.remove("file"), True),
        (lambda: Path("file").unlink(), True),
        (lambda hook: hook.remove(), False),
        ([].remove, False),
        (print, False),
    ],
)
def test_only_an_exit_handler_that_deletes_files_is_kept_from_the_workers(handler, deletes):
    assert process_state._deletes(handler) == deletes
