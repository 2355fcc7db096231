"""Keeps the global batch and the place in the data when the number of ranks changes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from . import ranks


def accumulation_for(global_batch: int, samples_a_batch: int) -> int | None:
    """Returns how many batches on all ranks together make up the global batch, if a whole number of them does."""
    accumulation, rest = divmod(global_batch, samples_a_batch)
    return None if rest else accumulation


def say_kept(global_batch: int, setting: str, accumulation: int) -> None:
    ranks.say(f"The global batch stays {global_batch}, with {setting}={accumulation}.")


def say_changed(before: int, now: int) -> None:
    if before != now:
        ranks.say(
            f"The global batch was {before} at the checkpoint, and is {now} now. The data goes on from the sample "
            "that it had reached, and an epoch has another number of steps."
        )


def refusal_of_stream(reason: str, advice: str) -> ValueError:
    return ValueError(
        f"FlyteCheckpoint: {reason}. This job can resize, and would then skip some samples and repeat others. "
        f"{advice}, or give the job one size. For example: Elastic(nnodes=2)"
    )


class LaterSamples:
    """Stands in for a sampler in an epoch whose first samples are done. It has the whole epoch's length."""

    def __init__(self, sampler: Any, done: int) -> None:
        self.sampler = sampler
        self.done = done

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        return self._after(self.sampler)

    def _after(self, order: Iterable[Any]) -> Iterator[Any]:
        return itertools.islice(order, self.done, None)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)
