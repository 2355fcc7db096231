"""Keeps code that runs on after a stop from labelling half a model as a whole one.

It goes by steps and by counts of `should_stop`, which are the same on all ranks, so all decide alike.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from ..core.records import checkpoint_label

_ADVICE = "After the save at a stop, leave the function with `raise SystemExit`, and not just the loop with `break`."


class Moment(NamedTuple):
    step: int
    calls: int
    """Of `should_stop`."""


class StopSaves:
    def __init__(self) -> None:
        self._latest: dict[str | None, Moment] = {}
        """By series: the round's last save, or else where it was asked for."""
        self._steps_a_call: dict[str | None, float] = {}
        self._stop_saves: dict[str | None, Moment] = {}

    def note_start(self, series: str | None, moment: Moment) -> None:
        if series not in self._steps_a_call:
            self._latest[series] = moment

    def refusal(self, series: str | None, moment: Moment, known: Collection[str | None]) -> str | None:
        """`known` are the series that have ever been saved."""
        if series in self._stop_saves:
            latest = self._latest[series]
            if moment.step > latest.step and moment.calls == latest.calls:
                return f"should_stop() turned true, and the training stopped at step {latest.step}. {_ADVICE}"
        for other, stop_save in self._stop_saves.items():
            if series not in known and moment.calls > stop_save.calls:
                label = checkpoint_label(stop_save.step, None, other)
                return f"it begins a series, though the training before it stopped unfinished at {label}. {_ADVICE}"
        return None

    def doubt(self, series: str | None, moment: Moment, stopped_at: int, known: Collection[str | None]) -> str | None:
        """Of a save after a stop that is not refused. `stopped_at` is the call that turned true."""
        label = checkpoint_label(moment.step, None, series)
        if known and series not in known and moment.calls > stopped_at and not self._stop_saves:
            return f"The save of {label} begins a series after a stop. The stage before it may be unfinished. {_ADVICE}"
        latest = self._latest.get(series, Moment(0, 0))
        calls = moment.calls - latest.calls
        if moment.step - latest.step > self._steps_a_call.get(series, 1) * (calls + 1):
            return (
                f"The save of {label} comes after should_stop() turned true, only {calls} call(s) of it since step "
                f"{latest.step}. If the loop was left early, the next round takes half a model for that step's. "
                f"{_ADVICE}"
            )
        return None

    def note_save(self, series: str | None, moment: Moment, may_be_stop_save: bool) -> None:
        latest = self._latest.get(series, Moment(0, 0))
        rate = (moment.step - latest.step) / max(moment.calls - latest.calls, 1)
        self._steps_a_call[series] = max(self._steps_a_call.get(series, 1), rate)
        self._latest[series] = moment
        if may_be_stop_save:
            self._stop_saves.setdefault(series, moment)
