"""`report`, and the thread that tells a rank's progress to its agent."""

from __future__ import annotations

import collections
import sys
import threading
import time
from typing import Any

from ..core.log import say_once
from ..core.progress import MOST_METRICS, Progress, Series
from ..core.protocol import Reported
from ..core.records import Steps
from .channel import Channel
from .saving import Saver, whole_number

_INTERVAL, _RATE_WINDOW = 0.5, 30


class _OnItsWay:
    """A GPU's number, copied behind the kernels that make it."""

    def __init__(self, tensor: Any) -> None:
        torch = sys.modules["torch"]
        self.value, self.event = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
        self.event.record(torch.cuda.current_stream(tensor.device))


def _number(name: str, value: Any) -> float | _OnItsWay | None:
    try:
        if hasattr(value, "detach"):
            value = value.detach()
            value = (value.to_local() if hasattr(value, "to_local") else value).reshape(())
            if value.is_cuda:
                return _OnItsWay(value)
        return None if value is None else float(value)
    except (TypeError, ValueError, RuntimeError):
        say_once(f"report(): {name} is not one number, so it is left out.")
        return None


class Reporter:
    def __init__(self, rank: int, channel: Channel, saver: Saver) -> None:
        self._channel, self._saver, self._began = channel, saver, time.monotonic()
        self._queue: collections.deque[tuple[int, float, dict[str, Any]]] = collections.deque()
        self._recent: collections.deque[tuple[int, float]] = collections.deque(maxlen=int(_RATE_WINDOW / _INTERVAL))
        self._progress, self._lock, self._is_started = Progress(rank), threading.Lock(), False

    def add(self, step: int, metrics: dict[str, Any]) -> None:
        self._queue.append((step, time.monotonic(), {name: _number(name, each) for name, each in metrics.items()}))
        if not self._is_started:
            self._is_started = True
            threading.Thread(target=self._run, name="elastic-report", daemon=True).start()

    def _run(self) -> None:
        while True:
            self.publish()
            time.sleep(_INTERVAL)

    def _has_arrived(self) -> bool:
        return all(each.event.query() for each in self._queue[0][2].values() if isinstance(each, _OnItsWay))

    def publish(self) -> None:
        with self._lock:
            progress, before = self._progress, self._progress.steps
            first, last, startup, until = before.first, before.last, before.startup, before.until
            for _ in range(len(self._queue)):
                if not self._has_arrived():
                    break
                last, moment, metrics = self._queue.popleft()
                until = moment - self._began
                if first is None:
                    first, startup = last, until
                    self._recent.append((last, until))
                for name, value in metrics.items():
                    self._record(name, last, value)
            progress.steps = Steps(first, last, startup, until, self._saver.seconds)
            if last is not None and until != before.until:
                self._recent.append((last, until))
                step, moment = self._recent[0]
                progress.rate = max(0.0, (last - step) / (until - moment)) if until > moment else 0.0
            if progress.steps != before:
                self._channel.send(Reported(progress))

    def _record(self, name: str, step: int, value: Any) -> None:
        metrics = self._progress.metrics
        if value is not None and (name in metrics or len(metrics) < MOST_METRICS):
            metrics.setdefault(name, Series()).add(step, float(value.value) if isinstance(value, _OnItsWay) else value)
        elif value is not None:
            say_once(f"report() keeps the first {MOST_METRICS} metrics, and leaves out the others.")


_reporter: Reporter | None = None


def enter(rank: int, channel: Channel, saver: Saver) -> Reporter:
    global _reporter
    _reporter = Reporter(rank, channel, saver)
    return _reporter


def report(step: int, **metrics: Any) -> None:
    """Progress, for the log and the deck. It never waits for a GPU or another rank.

    Each metric is a number, or a tensor of one. Of the ranks that report, the lowest is shown.
    """
    step = whole_number("report", step)
    if _reporter:
        _reporter.add(step, metrics)
    else:
        say_once("report() is called outside an elastic task, so it does nothing.")
