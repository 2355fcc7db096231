"""Works out where in the data a resume goes on, and how many steps and epochs are left from there."""

from __future__ import annotations

import math
from typing import NamedTuple

from .record import Position


class Shape(NamedTuple):
    """How this round goes through the data."""

    samples_a_batch: int
    """On all ranks together."""
    accumulation: int
    batches_an_epoch: int | None
    """It is None for a stream with no length."""
    steps_an_epoch: int
    """For a stream with no length, the Trainer takes `max_steps`."""
    length: int | None
    drops_last: bool

    @property
    def global_batch(self) -> int:
        return self.samples_a_batch * self.accumulation

    def batches_after(self, samples: int) -> int | None:
        """Returns the number of an epoch's batches that are left after these samples."""
        if self.batches_an_epoch is None:
            return None
        done, rest = divmod(samples, self.samples_a_batch)
        if not rest or self.length is None:
            return max(self.batches_an_epoch - done, 0)
        rounded = math.floor if self.drops_last else math.ceil
        return max(rounded((self.length - samples) / self.samples_a_batch), 0)


class Place(NamedTuple):
    passes: int = 0
    samples: int = 0


def by_step(step: int, shape: Shape) -> Place:
    """Returns the place that the Trainer would take by itself."""
    passes, steps = divmod(step, shape.steps_an_epoch) if shape.batches_an_epoch is not None else (0, step)
    return Place(passes, steps * shape.global_batch)


def by_samples(position: Position, step: int, shape: Shape) -> Place:
    if position.samples is not None:
        return Place(position.passes, position.samples)
    # In format 3, the counts are right only for a stream with no length.
    if shape.batches_an_epoch is None:
        return Place(position.passes, position.batches * position.samples_a_batch)
    if position.global_batch == shape.global_batch or shape.length is None:
        return by_step(step, shape)
    passes, steps = divmod(step, math.ceil(shape.length / position.global_batch))
    return Place(passes, steps * position.global_batch)


def step_at(place: Place, step: int, shape: Shape) -> int:
    """Returns the step from which the Trainer would work out this place, or the nearest one before it."""
    steps = min(place.samples // shape.global_batch, shape.steps_an_epoch - 1)
    if shape.batches_an_epoch is None:
        # The Trainer ends a pass after `max_steps`, and must not do so before the training has made them.
        steps = min(steps, step)
    return place.passes * shape.steps_an_epoch + steps


def _steps_left_in_epoch(place: Place, shape: Shape) -> int:
    return math.ceil((shape.batches_after(place.samples) or 0) / shape.accumulation)


def last_step(place: Place, step: int, shape: Shape, steps_of_all_epochs: int) -> int:
    """For `num_train_epochs`: returns the step at which the epochs that are left will have been made."""
    done = (place.passes + 1) * shape.steps_an_epoch - _steps_left_in_epoch(place, shape)
    return step + max(steps_of_all_epochs - done, 0)


def epochs_for(place: Place, step: int, shape: Shape, max_steps: int) -> int:
    """For `max_steps`: returns the number of epochs, counted from the first, in which they will have been made."""
    later_steps = max(max_steps - step - _steps_left_in_epoch(place, shape), 0)
    return place.passes + 1 + math.ceil(later_steps / shape.steps_an_epoch)
