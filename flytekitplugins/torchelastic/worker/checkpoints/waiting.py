"""A rank's waits for other ranks' saves and for uploads. A long one says in the log what it is waiting for."""

from __future__ import annotations

import concurrent.futures
import contextlib
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future

from ...core import text
from ...core.log import log
from ...protocol.messages import NoMoreSaves, Settled
from ...protocol.records.checkpoints import MOST_HELD, MOST_HELD_SERIES, HeldCheckpoint, newest_of_each_series
from ..channel import Channel
from ..protocol import Assignment, AwaitsSave, SavesBegun
from .futures import SaveFuture
from .known_checkpoints import KnownCheckpoints

_FIRST_REMINDER = 30.0
_NOTICEABLE = 0.1
_THE_END = "The task's end"
_EVERY_RANK = "Every rank must call save_checkpoint, with None if it has nothing to add."
_Wait = Callable[[float], object]
"""Such a function takes a timeout, and returns whether the wait is over."""


def held_in_the_way(
    settled: Settled, series: str | None, is_tagged: bool, stores_every_save: bool
) -> list[HeldCheckpoint]:
    """Returns the held checkpoints that must be stored before a node has room for another save.

    Room is a count of held saves and series, and not of bytes.
    """
    held = [waiting for waiting in settled.held if not waiting.error]
    if stores_every_save:
        return held
    if len({series, *(waiting.checkpoint.series for waiting in held)}) > MOST_HELD_SERIES:
        return held[:1]
    held = [waiting for waiting in held if waiting.checkpoint.series == series]
    # A tagged save waits for these however few are held. It must be stored itself, so it could not make way for the
    # untagged saves after it, and those would have to wait instead.
    is_full = is_tagged or len(held) > MOST_HELD
    return [waiting for waiting in held if waiting.must_be_stored and is_full]


def _wait_with_reminders(wait: _Wait, remind: Callable[[], None]) -> None:
    timeout = _FIRST_REMINDER
    while not wait(timeout):
        remind()
        timeout *= 2


def _wait_for(future: Future) -> _Wait:
    return lambda timeout: concurrent.futures.wait([future], timeout).done


class SaveWaiter:
    """Has a method for each thing that a rank waits for. `who` is the subject of the lines that it logs."""

    def __init__(self, assignment: Assignment, channel: Channel, known: KnownCheckpoints) -> None:
        self._stores_every_save = assignment.stores_every_save
        self._speaks_for_node = assignment.local_rank == 0
        self._channel = channel
        self._known = known

    def await_save(self, who: str, save: SaveFuture) -> None:
        """Waits until the save is stored, or only held if the job has an `upload_interval`."""
        with save.awaited():
            if self._stores_every_save:
                self._await_stored(who, save)
            else:
                self._await_held(who, save)

    def await_room(self, who: str, tag: str | None, series: str | None) -> None:
        """Waits for the held checkpoints that must be stored before the node has room for another save."""

        def in_the_way() -> list[HeldCheckpoint]:
            return held_in_the_way(self._known.settled, series, tag is not None, self._stores_every_save)

        def wait(timeout: float) -> bool:
            return self._channel.wait(lambda: not in_the_way() or self._channel.latest(NoMoreSaves), timeout)

        if held := in_the_way():
            self._await(who, wait, f"the checkpoint of step {held[0].checkpoint.step} to be stored")

    def await_local_ranks(self, save: SaveFuture) -> None:
        """Waits until the node's other ranks have begun this save. Before that, they may write into its folder."""

        def absent() -> list[int]:
            return [rank for rank, begun in self._channel.receive(SavesBegun).numbers.items() if begun < save.number]

        def is_refused() -> bool:
            closed = self._channel.latest(NoMoreSaves)
            return closed is not None and closed.count < save.number

        def wait(timeout: float) -> bool:
            return self._channel.wait(lambda: not absent() or is_refused(), timeout)

        def remind() -> None:
            log.warning("The save of step %d still waits for %s. %s", save.step, text.ranks(absent()), _EVERY_RANK)

        with save.awaited():
            _wait_with_reminders(wait, remind)

    def await_at_end(self, saves: list[SaveFuture]) -> None:
        """Has these saves uploaded at once, and waits until each has its result."""
        if not saves:
            return
        with self._telling_agent():
            # The newest goes first, so that it stands in for the others.
            for save in reversed(saves):
                self._await_held(_THE_END, save)
                save.hasten()
            for save in saves:
                self._await_stored(_THE_END, save)

    def await_inherited(self, saved_series: Collection[str | None]) -> None:
        """Waits for the upload of each held checkpoint that the round began with, and has had no save to replace."""
        settled = self._channel.latest(Settled)
        newest = newest_of_each_series(held.checkpoint for held in (settled.held if settled else ()))
        for series, checkpoint in newest.items():
            if series not in saved_series:
                with self._telling_agent():
                    self._known.await_stored(checkpoint)

    def _await_held(self, who: str, save: SaveFuture) -> None:
        self._await(who, _wait_for(save.held), f"all ranks to save step {save.step}", _EVERY_RANK)

    def _await_stored(self, who: str, save: SaveFuture) -> None:
        self._await(who, _wait_for(save), f"the checkpoint of step {save.step} to be stored", _EVERY_RANK)

    def _await(self, who: str, wait: _Wait, what: str, advice: str = "") -> None:
        if wait(0):
            return
        since = time.monotonic()
        _wait_with_reminders(wait, lambda: log.warning("%s still waits for %s. %s", who, what, advice))
        seconds = time.monotonic() - since
        if self._speaks_for_node and seconds >= _NOTICEABLE:
            log.info("%s waited %.1f s for %s.", who, seconds, what)

    @contextlib.contextmanager
    def _telling_agent(self) -> Iterator[None]:
        """Lets the agent know why the process does not exit, though the user's function has returned."""
        self._channel.send(AwaitsSave(True))
        try:
            yield
        finally:
            self._channel.send(AwaitsSave(False))
