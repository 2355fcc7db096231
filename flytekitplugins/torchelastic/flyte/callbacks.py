"""What the callbacks for Transformers and Lightning share."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..checkpoint.loading import Checkpoint
from ..checkpoint.lookup import newest
from ..core.once import once
from ..worker import saving

BEST = "best"
FRAMEWORKS_TIMEOUT = 1800
_ONE_TRAINING = (
    "A series is one line of checkpoints, so a second training would resume from the first one's. Give each its own. "
    "For example: FlyteCheckpoint(series='fold-2')"
)
_trainers: dict[str | None, object] = {}
"""The callback of each series."""
_ended_at: dict[str | None, int] = {}
"""The step at which each series' training has ended."""
_in_training: set[str | None] = set()


def _newest(series: str | None) -> Checkpoint | None:
    return newest(saving.current.checkpoints() if saving.current else [], None, None, series)


def begin_restore(callback: object, series: str | None) -> Checkpoint | None:
    """Returns the job's own newest checkpoint."""
    if series in _ended_at or series in _in_training:
        raise RuntimeError(_ONE_TRAINING)
    if saving.current:
        _watch_for_training_without(callback, series)
    return _newest(series)


def _watch_for_training_without(callback: object, series: str | None) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    has_looked = False

    def look(*_: object) -> None:
        nonlocal has_looked
        # A step of another series' training says nothing of this one's.
        if has_looked or _in_training - {series}:
            return
        has_looked = True
        if _trainers.get(series) is not callback:
            say(
                "restore() was called, but training runs without this callback, so nothing is stored. Give it to the "
                "trainer. For example: Trainer(..., callbacks=[checkpoints])"
            )

    register_optimizer_step_post_hook(look)


def claim_series(callback: object, series: str | None) -> None:
    if saving.current and _trainers.setdefault(series, callback) is not callback:
        raise RuntimeError(_ONE_TRAINING)


def begin_training(series: str | None, step: int, has_restored: bool, argument: str) -> None:
    """The same callback may go on from where it has ended."""
    if not saving.current:
        return
    if step < _ended_at.get(series, 0):
        raise RuntimeError(_ONE_TRAINING)
    if series in _ended_at:
        say(
            "Training goes on after it had ended. After a fault from now on, the earlier call would get this one's "
            "checkpoint, and may fail on it. Give each its own series. For example: FlyteCheckpoint(series='stage-2')"
        )
    if series not in _ended_at and series not in _in_training:
        saving.current.series.note_start(series, step)
        if not has_restored and (found := _newest(series)) and found._stored.step > step:
            advice = f"Pass {argument}=callback.restore()."
            say(f"There is a checkpoint of step {found._stored.step}, but training begins at {step}. {advice}")
    _in_training.add(series)


def end_training(series: str | None, step: int) -> None:
    if saving.current:
        _in_training.discard(series)
        _ended_at[series] = step


def note_global_batch(before: int, now: int, consequence: str, setting: str) -> None:
    if before != now:
        say(
            f"The global batch was {before} at the checkpoint, and is {now} now. {consequence}. To keep it the same, "
            f"work {setting} out from the world size."
        )


@contextlib.contextmanager
def wrapped(target: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Calls of this one object's method go to `wrapper`, with that method as the first argument."""
    previous = vars(target).get(name)
    ours = functools.partial(wrapper, getattr(target, name))
    setattr(target, name, ours)
    try:
        yield
    finally:
        # Another callback's wrapper may lie over this one, and ends at the same time.
        if previous is None or vars(target).get(name) is not ours:
            vars(target).pop(name, None)
        else:
            setattr(target, name, previous)


def say(message: str) -> None:
    """Once for the job, in its log and its deck."""
    if saving.current and saving.current.storage.rank == 0:
        saving.current.warn(message, f"FlyteCheckpoint: {message}")


def note_timeout(seconds: float, setting: str) -> None:
    if seconds == FRAMEWORKS_TIMEOUT and saving.current and saving.current.storage.ranks > 1:
        say(f"A hung collective waits for 30 minutes, whatever collective_timeout says. Set {setting}.")


def only_note_sigterm(then: Any = None) -> None:
    """The worker notes any signal that has a handler, and `should_stop` then turns true on all ranks."""
    if saving.current and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, then if callable(then) else lambda *_: None)


def once_a_node(key: str, action: Callable[[], object]) -> None:
    assert saving.current and saving.current.storage.shared
    once(saving.current.storage.shared, key, action, lambda: True)


def copy_into_place(source: Path, target: str) -> None:
    """Nodes that share a disk write the same files, and none may be seen half written."""

    def copy(file: Any, to: Any) -> None:
        shutil.copyfile(file, draft := f"{to}.{os.environ['RANK']}.draft")
        os.replace(draft, to)

    os.makedirs(os.path.dirname(os.path.abspath(target)), exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, copy_function=copy, dirs_exist_ok=True)
    else:
        copy(source, target)
