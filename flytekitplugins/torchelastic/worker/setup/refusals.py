"""Finds what a setup must not do, since the workers would then fail, hang, or all take themselves for rank 0."""

from __future__ import annotations

import contextlib
import os
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from unittest import mock

from ...core import _cpython
from ...diagnosis import gpus, stacks
from ...errors import SetupRefused

_RANK_VARIABLES = {
    *(f"{scope}{name}" for scope in ("", "LOCAL_", "GROUP_", "ROLE_") for name in ("RANK", "WORLD_SIZE")),
    *("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT"),
}
# Most libraries only look at a rank, to decide who logs. These modules make objects that keep it.
_KEEPERS_OF_A_RANK = {
    "accelerate.state": "TrainingArguments or an Accelerator",
    "torch.distributed.rendezvous": "a process group",
    "flytekitplugins.torchelastic.worker.sampler": "ElasticSampler or ElasticLoader",
    **{f"{package}.connector": "a Fabric" for package in ("lightning.fabric", "lightning_fabric")},
    **{
        f"{package}.trainer.connectors.accelerator_connector": "Lightning's Trainer"
        for package in ("lightning.pytorch", "pytorch_lightning")
    },
}
# Lightning looks at this one to find out who has started it.
_LAUNCHERS_VARIABLE = "TORCHELASTIC_RUN_ID"
_THREAD_PATIENCE = 2.0
_MOVE = "Move that into the task's function."
FUNCTION = "setup runs once a node, and"
MODULE = "The module of setup is imported once a node, and"
"""A refusal begins with one of these two as its `subject`."""


def _frames(frame: FrameType) -> list[FrameType]:
    """Returns the frames from this one outwards, less those of Python's own library."""
    frames = (outer for outer, _ in traceback.walk_stack(frame))
    return [outer for outer in frames if not stacks.is_standard_library(outer.f_code.co_filename)]


def _place(frames: list[FrameType]) -> str:
    users = (frame for frame in frames if stacks.is_users(frame))
    return next((f" at {frame.f_code.co_filename}, line {frame.f_lineno}" for frame in users), "")


@contextlib.contextmanager
def refusing_rank(subject: str) -> Iterator[None]:
    """Raises where the block asks for its rank. It raises again at the end, in case the program has caught that."""
    import torch.distributed as dist

    refusals: list[SetupRefused] = []
    pid = os.getpid()

    def check(name: str, reader: FrameType) -> None:
        is_about_ranks = name in _RANK_VARIABLES or name == _LAUNCHERS_VARIABLE
        if not is_about_ranks or os.getpid() != pid or reader.f_code.co_name == "setdefault":
            return
        frames = _frames(reader)
        modules = [frame.f_globals.get("__name__", "") for frame in frames if frame.f_code.co_name != "<module>"]
        if kept := next(filter(None, map(_KEEPERS_OF_A_RANK.get, modules)), None):
            deed = f"makes {kept}"
        elif frames and stacks.is_users(frames[0]) and name in _RANK_VARIABLES:
            deed = f"reads {name}"
        else:
            return
        refusals.append(SetupRefused(f"{subject} has no rank, but it {deed}{_place(frames)}. {_MOVE}"))
        raise refusals[-1]

    # A spawned worker has them, and a copy of the whole environment would read each.
    hidden = {name: os.environ.pop(name) for name in _RANK_VARIABLES if name in os.environ}
    stop_watching = _cpython.watch_environment_reads(check)
    try:
        yield
    finally:
        stop_watching()
        os.environ.update(hidden)
        if refusals:
            raise refusals[0] from None
    if dist.is_initialized():
        raise SetupRefused(f"{subject} has no rank, but it makes a process group. {_MOVE}")


@contextlib.contextmanager
def refusing_cuda() -> Iterator[None]:
    was_touched = gpus.cuda_is_touched()
    yield
    if gpus.cuda_is_touched() and not was_touched:
        raise SetupRefused(
            "setup has initialised CUDA, which the workers could then not use. Keep its tensors on the CPU. Move each "
            ".cuda(), .to('cuda'), device_map=, pin_memory() and torch.cuda.set_device() into the task's function."
        )


@contextlib.contextmanager
def refusing_threads(subject: str) -> Iterator[None]:
    """Raises if the user's own code leaves a thread running. A library mostly starts its own again after a fork."""
    started: dict[threading.Thread, str] = {}
    of_executors: set[threading.Thread] = set()
    start = threading.Thread.start

    def note_and_start(thread: threading.Thread) -> None:
        caller = _cpython.callers_frame()
        if caller.f_globals.get("__package__") == "concurrent.futures":
            of_executors.add(thread)
        frames = _frames(caller)
        if frames and stacks.is_users(frames[0]):
            started[thread] = _place(frames)
        start(thread)

    with mock.patch.object(threading.Thread, "start", note_and_start):
        yield
    for thread, place in started.items():
        # One that is no daemon is waited for, as at a script's end. But an executor's idle thread would never end.
        has_an_end = not (thread.daemon or thread in of_executors)
        thread.join(None if has_an_end else _THREAD_PATIENCE)
        if thread.is_alive():
            raise SetupRefused(
                f"{subject} leaves the thread {thread.name!r} running, which it has started{place}. The "
                "workers would not have that thread. End it first, or start it in the task's function."
            )


def refuse_broken_autograd() -> None:
    """Raises if a fork of this process could make no backward pass. Only trying shows that."""
    import torch

    def is_broken() -> bool:
        try:
            torch.ones((), requires_grad=True).backward()
        except RuntimeError as error:
            return "fork" in str(error)
        return False

    if gpus.in_fork(is_broken):
        raise SetupRefused(
            "setup or its module has run a backward pass, after which torch allows none in the workers. Move that, and "
            "any first call of a compiled model, into the task's function."
        )
