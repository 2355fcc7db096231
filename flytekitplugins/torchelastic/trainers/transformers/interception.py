"""Gets at a Trainer before its loop starts, which is earlier than any hook of a callback."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from .. import trainings
from ..wrapping import wrapped_for_class
from . import _private
from .run import Run


class Interception:
    """Wraps two methods of the Trainer's class for as long as anything needs that. Other Trainers notice nothing."""

    def __init__(self, callback_class: type) -> None:
        self._callback_class = callback_class
        self._holders = 0
        self._wrappers = contextlib.ExitStack()
        self._is_for_good = False
        self._attached: list[tuple[Any, Any]] = []
        """The callback and the fallback of each `attach` block, the innermost last."""
        self.runs: dict[int, Run] = {}
        """The trainings that are under way, by their callback's id."""

    def _hold(self) -> None:
        from transformers import Trainer

        if not self._holders:
            _private.allow_numbered_cpus()
            self._wrappers.enter_context(wrapped_for_class(Trainer, "train", self._train))
            self._wrappers.enter_context(_private.wrapping_loops(Trainer, self._loop))
        self._holders += 1

    def begin(self) -> None:
        """It is for a callback that the program gives to a Trainer itself, which may train at any time."""
        if not self._is_for_good:
            self._is_for_good = True
            self._hold()

    @contextlib.contextmanager
    def attaching(self, callback: Any, fallback: Any) -> Iterator[None]:
        self._hold()
        self._attached.append((callback, fallback))
        try:
            yield
        finally:
            self._attached.pop()
            self._holders -= 1
            if not self._holders:
                self._wrappers.close()

    def _callback_of(self, trainer: Any) -> Any:
        return next(
            (each for each in trainer.callback_handler.callbacks if isinstance(each, self._callback_class)), None
        )

    def _train(
        self, original: Callable[..., Any], trainer: Any, resume_from_checkpoint: Any = None, *rest: Any, **named: Any
    ) -> Any:
        """The job's own checkpoint wins over the one that `train` has been given."""
        attached, fallback = self._attached[-1] if self._attached else (None, None)
        own = self._callback_of(trainer)
        # One that trains within a step or hook of another is made again after a resume.
        if not (callback := own or (None if self.runs else attached)):
            return original(resume_from_checkpoint, *rest, **named)
        series = trainings.of_series(callback._series)
        with series.attached(fallback):
            training = series.claim(callback)
        if training.start and (training.start.is_own or attached):
            resume_from_checkpoint = str(training.start.folder)
        elif training.earlier and resume_from_checkpoint is True:
            # The output folder of a new pod has no checkpoint.
            resume_from_checkpoint = str(training.earlier.folder)
        if not own:
            trainer.add_callback(callback)
        try:
            with _private.wrapping_loop_of(trainer, self._loop):
                return original(resume_from_checkpoint, *rest, **named)
        finally:
            if not own:
                trainer.remove_callback(callback)

    def _loop(self, original: Callable[..., Any], trainer: Any, *arguments: Any, **named: Any) -> Any:
        if not (callback := self._callback_of(trainer)) or id(callback) in self.runs:
            return original(*arguments, **named)
        series = trainings.of_series(callback._series)
        with contextlib.ExitStack() as stack:
            path = named.get("resume_from_checkpoint")
            self.runs[id(callback)] = Run(trainer, callback, series, path, bool(self._attached), stack)
            stack.callback(self.runs.pop, id(callback))
            stack.callback(series.leave)
            output = original(*arguments, **named)
        series.end(trainer.state.global_step)
        return output
