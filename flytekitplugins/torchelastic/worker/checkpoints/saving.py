"""A rank's saves: each makes its part of the node's copy, and tells the agent, which has it stored."""

from __future__ import annotations

import concurrent.futures
import functools
import os
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from ...checkpoint.format.manifest import Manifest
from ...checkpoint.objects import rank_differences
from ...checkpoint.save.writing import SaveWriter, WrittenState
from ...checkpoint.tiers.rank_storage import RankStorage
from ...core import text
from ...core.machine import FULL_DISK_ERRNOS
from ...protocol.records.activity import AwaitedSave
from ...protocol.records.checkpoints import NanSearch, RankSave, SaveHabits, checkpoint_label, save_id
from .. import fatal
from ..channel import Channel
from ..protocol import Assignment, SaveBegun, SaveCopied
from ..stopping import StopCalls
from .futures import SaveFollower, SaveFuture
from .known_checkpoints import KnownCheckpoints
from .series import SeriesRecords
from .waiting import SaveWaiter


class Saver:
    """Makes a rank's saves one at a time, and keeps those whose fate still matters."""

    def __init__(
        self,
        assignment: Assignment,
        channel: Channel,
        stop_calls: StopCalls,
        known: KnownCheckpoints,
        series: SeriesRecords,
        storage: RankStorage,
        writer: SaveWriter,
        can_resize: bool,
    ) -> None:
        self.seconds = 0.0
        """The saves have blocked the rank for so long."""
        self.last: SaveFuture | None = None
        """This is the last save that has made its copy, or has failed to."""
        self._assignment = assignment
        self._channel = channel
        self._stop_calls = stop_calls
        self._series = series
        self._storage = storage
        self._writer = writer
        self._can_resize = can_resize
        self._waiter = SaveWaiter(assignment, channel, known)
        self._steps_read: dict[str | None, int | None] = {}
        """For each series, this has the step that the user had read from a checkpoint before the round's first save."""
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._is_saving = False
        self._begun: SaveFuture | None = None
        self._unended: list[SaveFuture] = []
        """These saves have no result yet, or their callbacks may still run."""
        self._last_of_series: dict[str | None, SaveFuture] = {}

    @functools.cached_property
    def _follower(self) -> SaveFollower:
        return SaveFollower(self._channel, self._assignment.round_id, self._storage)

    def save(self, state: Any, step: int, tag: str | None, series: str | None, with_nan: NanSearch = None) -> Future:
        """Copies this rank's part of a save, and returns the Future of its checkpoint.

        `with_nan` is the caller's own search, since the agent cannot find the parameters in a folder.
        """
        if os.getpid() != self._pid:
            raise RuntimeError("save_checkpoint must be called in the rank's own process, not in a child of it.")
        since = time.monotonic()
        self._stop_calls.announce_stop()
        with self._lock:
            if self._is_saving:
                raise RuntimeError("save_checkpoint was called inside another save. In a signal handler, set a flag.")
            self._is_saving = True
            try:
                who = f"The save of step {step}"
                self.await_last(who)
                fatal.raise_if_any()
                _raise_if_unseen(self.last, ValueError)
                self._waiter.await_room(who, tag, series)
                return self._refused_after_stop(step, tag, series) or self._save(state, step, tag, series, with_nan)
            finally:
                self._is_saving = False
                self.seconds += time.monotonic() - since

    def _refused_after_stop(self, step: int, tag: str | None, series: str | None) -> Future | None:
        """Returns a Future that has failed, if the round is stopping and a save of this step cannot be right."""
        if (reason := self._series.refusal(series, step)) is None:
            return None
        error = ValueError(f"The save of {checkpoint_label(step, tag, series)} is refused: {reason}")
        self._storage.job.warn(f"refused {self._assignment.round_id} {series!r}", str(error))
        refused: Future = Future()
        refused.set_exception(error)
        return refused

    def _save(self, state: Any, step: int, tag: str | None, series: str | None, with_nan: NanSearch) -> SaveFuture:
        previous = self._series.newest(series)
        habits = self._series.note_save(series, step, previous)
        save = self._begun = SaveFuture(self.last.number + 1 if self.last else 1, step, series, self._channel)
        if previous:
            address = f", at {previous.uri}" if previous.is_stored else "."
            save.last_good = f"The last good checkpoint is that of {previous.label}{address}"
        written = WrittenState("", Manifest(), [])
        problem = ""
        try:
            written = self._copy(state, save) or written
        except BaseException as error:
            problem = text.clip([text.redact(repr(error))], 1)[0]
            # Like a failed upload, a full disk may pass, and is no reason to stop training.
            if not (isinstance(error, OSError) and error.errno in FULL_DISK_ERRNOS):
                save.is_seen = True
                raise
        finally:
            self.last = save
            self._follower.follow(save)
            self._unended = [earlier for earlier in self._unended if not earlier.ended.done()] + [save]
            self._last_of_series[series] = save
            self._announce(save, tag, habits, written, problem, with_nan)
        return save

    def _copy(self, state: Any, future: SaveFuture) -> WrittenState | None:
        save = save_id(self._assignment.round_id, future.number)
        self._channel.send(SaveBegun(future.number, is_folder=not isinstance(state, Mapping | None)))
        if state is None:
            return None
        if isinstance(state, Mapping):
            written = self._writer.write_state(save, state, self._can_resize)
            self._series.optimizers.note(future.series, state)
            return written
        self._waiter.await_local_ranks(future)
        return WrittenState(self._writer.write_folder(save, state), Manifest(), [])

    def _announce(
        self,
        save: SaveFuture,
        tag: str | None,
        habits: SaveHabits,
        written: WrittenState,
        problem: str,
        with_nan: NanSearch,
    ) -> None:
        series = save.series
        history = self._storage.history
        own = RankSave(
            self._assignment.rank,
            save.step,
            tag,
            written.name,
            problem,
            series,
            step_read=self._steps_read.setdefault(series, history.steps.get(series)),
            has_loaded=series in history.loaded_series,
            habits=habits,
            digests=rank_differences.digests_to_compare(written.manifest) if self._can_resize else {},
            with_nan=with_nan,
        )
        self._channel.send(SaveCopied(save.number, own, written.parameters))

    def activity(self) -> tuple[int, AwaitedSave | None]:
        """Returns the number of saves that have begun, and the one that the main thread needs all ranks to make."""
        save = self._begun
        if save and save.holds_main_thread and not save.held.done():
            return save.number, AwaitedSave(self._assignment.rank, save.number, save.step)
        return save.number if save else 0, None

    def await_last(self, who: str) -> None:
        """Waits for this rank's last save, if it has made one. `who` names the waiter in the log."""
        if last := self.last:
            self._waiter.await_save(who, last)

    def await_callbacks(self) -> None:
        """Waits until the callbacks of the saves' Futures have run. Those may save again."""
        while saves := [save for save in self._unended if save.has_callbacks and not save.ended.done()]:
            self._waiter.await_at_end(saves)
            concurrent.futures.wait([save.ended for save in saves])

    def await_all(self) -> None:
        """Waits until each series' newest checkpoint is stored. If one is not, it raises what the user has not seen."""
        self._waiter.await_at_end([save for save in self._unended if not save.done()])
        fatal.raise_if_any()
        for save in self._last_of_series.values():
            _raise_if_unseen(save, Exception)
        self._waiter.await_inherited(self._last_of_series.keys())


def _raise_if_unseen(save: SaveFuture | None, kind: type[Exception]) -> None:
    """Raises the save's error once, if it is of this kind. Few callers look at the Future."""
    if save and not save.is_seen and isinstance(save.error, kind):
        save.is_seen = True
        raise save.error
