"""What `report` was given, in a size that does not grow with the number of steps."""

from __future__ import annotations

from dataclasses import dataclass, field

from .records import Record, Steps

MOST_METRICS = 16
MOST_POINTS = 200
Point = tuple[int, float, int]
"""A step, a value, and the round."""


@dataclass
class Series(Record):
    """Each point is the mean of `stride` values, at the last of their steps."""

    points: list[tuple[int, float]] = field(default_factory=list)
    last: float = 0.0
    stride: int = 1
    filled: int = 0

    def add(self, step: int, value: float) -> None:
        self.last = value
        points = self.points
        if self.filled == self.stride and len(points) == MOST_POINTS:
            points[:] = [
                (later[0], (one[1] + later[1]) / 2) for one, later in zip(points[::2], points[1::2], strict=True)
            ]
            self.filled = self.stride = 2 * self.stride
        if 0 < self.filled < self.stride:
            self.filled += 1
            points[-1] = step, points[-1][1] + (value - points[-1][1]) / self.filled
        else:
            self.filled = 1
            points.append((step, value))


@dataclass
class Progress(Record):
    """One rank's, in one round."""

    rank: int
    steps: Steps = field(default_factory=Steps)
    rate: float = 0.0
    """Steps a second, of late."""
    metrics: dict[str, Series] = field(default_factory=dict)

    def summary(self) -> str:
        values = "".join(f", {name}={series.last:.4g}" for name, series in self.metrics.items())
        rate = f" ({self.rate:.3g} steps/s)" if self.rate else ""
        return f"Step {self.steps.last}{rate}{values}"


Charts = dict[str, list[Point]]


def join(earlier: Charts, later: Charts) -> Charts:
    charts = {}
    for name in list(earlier | later)[:MOST_METRICS]:
        points = earlier.get(name, []) + later.get(name, [])
        if len(points) > 2 * MOST_POINTS:
            # One for each stretch of steps: the latest round's, since that is the one that was kept.
            low = min(points)[0]
            high = max(points)[0]
            points = sorted({MOST_POINTS * (each[0] - low) // (high - low + 1): each for each in points}.values())
        charts[name] = points
    return charts


def charts_of(progress: Progress | None, round_: int) -> Charts:
    metrics = progress.metrics if progress else {}
    return {name: [(step, value, round_) for step, value in series.points] for name, series in metrics.items()}
