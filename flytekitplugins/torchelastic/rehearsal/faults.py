"""Where each fault comes, going by the calls that the task has made in an undisturbed run. Pure."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from typing import NamedTuple

from ..worker.witness import Place
from .events import Events, Label

KILL = "kill"
PREEMPT = "preempt"
RESIZE = "resize"
FAULTS = (KILL, PREEMPT, RESIZE)
# They are spread over the run, as a mistake may show only at some steps.
_SHARE_OF_RUN = {KILL: 0.5, PREEMPT: 0.65, RESIZE: 0.4}


class NoPlace(Exception):
    """The text says why the task leaves no place for a fault."""


class _Stretch(NamedTuple):
    """The calls from one save to the next, or to the end. A fault can come before any from `first` to `last`."""

    first: int
    last: int
    ends_in_kept_save: bool

    @property
    def middle(self) -> int:
        """It is odd where it can be, which makes it less likely to end an epoch."""
        return min((self.first + self.last) // 2 | 1, self.last)


def places(fault: str, events: Events, kept: Collection[Label]) -> list[Place]:
    """Returns one place, or for a resize the one to leave the size and then the one to go back."""
    if not events.saves:
        raise NoPlace("the task never saves. Use Steps, save_checkpoint or a FlyteCheckpoint callback")
    if stretches := _between_saves(events, kept):
        return _by_should_stop(fault, stretches, events.calls)
    return _by_saves(fault, [save.label in kept for save in events.saves])


def _between_saves(events: Events, kept: Collection[Label]) -> list[_Stretch]:
    """A rank's first call of `should_stop` is what lets it stop in order, and its last comes after the last step."""
    stretches = []
    for save, following in itertools.zip_longest(events.saves, events.saves[1:]):
        last = min(following.calls if following else events.calls, events.calls - 1)
        if (first := max(save.calls + 1, 2)) <= last:
            stretches.append(_Stretch(first, last, following is not None and following.label in kept))
    return stretches


def _by_should_stop(fault: str, stretches: list[_Stretch], calls: int) -> list[Place]:
    """A checkpoint that is compared soon after the fault shows a mistake before rounding has had time to grow."""
    candidates = [each.middle for each in stretches if each.ends_in_kept_save] or [each.middle for each in stretches]
    first = min(candidates, key=lambda call: abs(call - _SHARE_OF_RUN[fault] * calls))
    if fault != RESIZE:
        return [Place("should_stop", first)]
    if first > calls - 3:
        first = stretches[0].first
    if first > calls - 3:
        raise NoPlace("the task has too few steps after its first save. Give it more, or save more often")
    second = next((call for call in candidates if call >= first + 2), max((first + calls) // 2, first + 2))
    return [Place("should_stop", first), Place("should_stop", second - first)]


def _by_saves(fault: str, are_kept: list[bool]) -> list[Place]:
    """The fault comes as a save begins, so the steps since the save before are made again."""
    needed = 3 if fault == RESIZE else 2
    if len(are_kept) < needed:
        raise NoPlace(f"the task saves {len(are_kept)} time(s), which leaves no place for it. Save more often")
    numbers = range(2, len(are_kept) - needed + 3)
    # The last save may come after the last step.
    numbers = numbers[:-1] or numbers
    candidates = [number for number in numbers if are_kept[number - 1]] or numbers
    first = min(candidates, key=lambda number: abs(number - _SHARE_OF_RUN[fault] * len(are_kept)))
    return [Place("save", first), *[Place("save", 2)] * (fault == RESIZE)]
