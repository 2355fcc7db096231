"""`save_checkpoint`: a rank makes its part of the node's copy, and learns from its agent when that is stored."""

from __future__ import annotations

import contextlib
import itertools
import operator
import os
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from ..checkpoint.loading import Checkpoint, RankStorage
from ..checkpoint.writing import Writer
from ..core import text
from ..core.blobs import Blobs
from ..core.log import log, say_once
from ..core.protocol import NoMoreSaves, Settled
from ..core.records import RankSave, save_id
from ..errors import RetryableError
from .assignment import Assignment

_REMINDER = 30.0
_EVERY_RANK = "Every rank must call save_checkpoint, with None if it has nothing to add."


class _Save(Future):
    def __init__(self, number: int, step: int) -> None:
        super().__init__()
        self.number, self.step, self.is_seen = number, step, False
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_seen = True
        return error


def _wait(condition: Callable[[], object], remind: Callable[[], None] = lambda: None) -> None:
    since, reminders = time.monotonic(), 1
    for polls in itertools.count(1):
        if condition():
            return
        time.sleep(min(0.001 * polls, 0.02))
        if time.monotonic() - since > reminders * _REMINDER:
            reminders *= 2
            remind()


class Saver:
    def __init__(self, assignment: Assignment, blobs: Blobs) -> None:
        ranks, local_rank, local_ranks = (
            int(assignment.environment[name]) for name in ("WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        )
        self.storage = RankStorage(blobs, assignment.setup.copies, assignment.folder, assignment.rank, ranks)
        self._assignment, self._writer = assignment, Writer(self.storage, local_rank, local_ranks)
        self._neighbours = range(assignment.rank - local_rank, assignment.rank - local_rank + local_ranks)
        self._pid, self._lock, self._is_saving, self._speaks = os.getpid(), threading.RLock(), False, local_rank == 0
        self._last: _Save | None = None
        self.seconds = 0.0
        """For how long saves have blocked."""

    def _settled(self) -> Settled:
        return Settled.from_json((self._assignment.folder / Settled.__name__).read_text())

    def checkpoints(self) -> list[Checkpoint]:
        """With this rank's own last save, so that all ranks get the same answer."""
        if os.getpid() == self._pid:
            self._await_last("get_checkpoint")
        return [Checkpoint(stored, self.storage) for stored in self._settled().checkpoints]

    def save(self, state: Any, step: int, tag: str | None) -> Future:
        if os.getpid() != self._pid:
            raise RuntimeError("save_checkpoint must be called in the rank's own process, not in a child of it.")
        since = time.monotonic()
        with self._lock, contextlib.ExitStack() as stack:
            if self._is_saving:
                raise RuntimeError("save_checkpoint was called inside another save. In a signal handler, set a flag.")
            self._is_saving = True
            stack.callback(setattr, self, "_is_saving", False)
            self._await_last(f"The save of step {step}")
            self._raise_unseen(ValueError)
            save = _Save(self._last.number + 1 if self._last else 1, step)
            self._assignment.file(f"arrived.{save.number}").touch()
            manifest, problem = "", ""
            try:
                manifest = self._copy(state, save)
            except BaseException as error:
                problem, save.is_seen = text.clip([text.redact(repr(error))], 1)[0], True
                raise
            finally:
                self._last = save
                self._hand_over(save, RankSave(self._assignment.rank, step, tag, manifest, problem))
                self.seconds += time.monotonic() - since
        return save

    def _copy(self, state: Any, save: _Save) -> str:
        checkpoint = save_id(self._assignment.round_id, save.number)
        if state is None:
            return ""
        if isinstance(state, Mapping):
            return self._writer.write_state(checkpoint, state)

        def absent() -> list[int]:
            return [
                rank
                for rank in self._neighbours
                if not (self._assignment.folder / f"{rank}.arrived.{save.number}").exists()
            ]

        def remind() -> None:
            log.warning("The save of step %d still waits for %s. %s", save.step, text.ranks(absent()), _EVERY_RANK)

        # Until a rank has called, it may be writing into the same folder.
        _wait(lambda: not absent() or self._failure(save), remind)
        return self._writer.write_folder(checkpoint, state)

    def _hand_over(self, save: _Save, part: RankSave) -> None:
        self._assignment.write(f"part.{save.number}", part)
        self._assignment.file(f"arrived.{save.number - 1}").unlink(missing_ok=True)
        with open(os.open(self._assignment.folder / "saves", os.O_WRONLY | os.O_NONBLOCK), "wb") as fifo:
            fifo.write(b".")
        threading.Thread(target=self._follow, args=[save], name="elastic-save", daemon=True).start()

    def _failure(self, save: _Save) -> NoMoreSaves | None:
        with contextlib.suppress(FileNotFoundError):
            closed = NoMoreSaves.from_json((self._assignment.folder / NoMoreSaves.__name__).read_text())
            return closed if closed.count < save.number else None
        return None

    def _follow(self, save: _Save) -> None:
        _wait(lambda: self._failure(save) or self._settled().number == save.number)
        settled, closed = self._settled(), self._failure(save)
        problem, is_misuse = (closed.reason, closed.is_misuse) if closed else (settled.error, settled.is_misuse)
        if problem:
            kind = ValueError if is_misuse else RetryableError
            save.set_exception(kind(f"Step {save.step} has no checkpoint: {problem}."))
        else:
            save.set_result(Checkpoint(settled.checkpoints[-1], self.storage))

    def _await_last(self, who: str) -> None:
        if (last := self._last) is None or last.done():
            return
        since, what = time.monotonic(), f"the checkpoint of step {last.step} to be stored"
        _wait(last.done, lambda: log.warning("%s still waits for %s. %s", who, what, _EVERY_RANK))
        if self._speaks:
            log.info("%s waited %.1f s for %s.", who, time.monotonic() - since, what)

    def _raise_unseen(self, kind: type[Exception]) -> None:
        """Few callers look at the Future."""
        if self._last and not self._last.is_seen and isinstance(error := Future.exception(self._last), kind):
            self._last.is_seen = True
            raise error

    def finish(self) -> None:
        """A rank has not succeeded until its last save is stored, or it has been told why not."""
        self._assignment.file("storing").touch()
        self._await_last("The task's end")
        self._assignment.file("storing").unlink()
        self._raise_unseen(Exception)


current: Saver | None = None


def enter(assignment: Assignment, blobs: Blobs) -> Saver:
    global current
    current = Saver(assignment, blobs)
    return current


def whole_number(function: str, step: Any) -> int:
    with contextlib.suppress(TypeError):
        return int(step) if isinstance(step, float) and step.is_integer() else operator.index(step)
    raise TypeError(f"{function}: step={step!r} is not a whole number. For example: step=100")


def save_checkpoint(
    state: Mapping[str, Any] | str | os.PathLike | None, step: int, *, tag: str | None = None
) -> Future[Checkpoint]:
    """Every rank calls it with the same step. It returns once the node has its own copy.

    Args:
        state: A dict of models, optimizers, other objects with a `state_dict`, tensors and plain values. Or a folder.
            Or `None`, on a rank with nothing to add.
        step: A label, which may repeat or go back.
        tag: The newest checkpoint of each tag is kept, whatever `keep_checkpoints` says.

    Returns:
        A Future that has the `Checkpoint` once that is whole in the blob store.
    """
    if not isinstance(state, Mapping | str | os.PathLike | None):
        raise TypeError(
            f"save_checkpoint: state is of type {type(state).__name__}, not a dict, a folder or None. "
            'For example: save_checkpoint({"model": model}, step)'
        )
    if not isinstance(tag, str | None):
        raise TypeError(f"save_checkpoint: tag={tag!r} is not a string. For example: tag='best'")
    step = whole_number("save_checkpoint", step)
    if current:
        return current.save(state, step, tag)
    say_once("save_checkpoint() is called outside an elastic task, so it stores nothing.")
    (done := Future[Any]()).set_result(None)
    return done
