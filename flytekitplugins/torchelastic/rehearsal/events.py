"""What a run's workers have noted about the task's calls."""

from __future__ import annotations

import collections
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class Label(NamedTuple):
    """Checkpoints of two runs are compared if they have the same."""

    series: str | None
    step: int


class SaveCall(NamedTuple):
    label: Label
    calls: int
    """The number of calls of `should_stop` that came before it in its round."""
    is_stop: bool


@dataclass
class Events:
    """The saves are rank 0's. A metric that was reported again for a step has its latest value."""

    saves: list[SaveCall] = field(default_factory=list)
    calls: int = 0
    """The number of calls of `should_stop` in the last round. It is 0 unless all ranks have made as many."""
    metrics: dict[tuple[int, str, int], float] = field(default_factory=dict)
    """By step, name and rank."""
    common_metrics: set[str] = field(default_factory=set)
    """The names of those that a round of several ranks has shown to be the same on all."""
    chance: set[str] = field(default_factory=set)
    """What makes a step depend on how its batch is split, in words."""
    autocast: set[str] = field(default_factory=set)
    rounds: set[str] = field(default_factory=set)
    has_loaded: bool = False
    """Whether any rank has loaded or downloaded a checkpoint."""


def read(folder: Path) -> Events:
    events = Events()
    calls: dict[int, int] = {}
    by_ranks: dict[tuple[str, int, str, int], dict[int, float]] = collections.defaultdict(dict)
    for file in sorted(folder.iterdir()):
        # A killed worker may have left half a line.
        for event in map(json.loads, file.read_text().split("\n")[:-1]):
            match event:
                case {"event": "start", "rank": rank, "ranks": ranks, "round": round_id}:
                    events.rounds.add(round_id)
                case {"event": "save"} if rank == 0:
                    label = Label(event["series"], event["step"])
                    events.saves.append(SaveCall(label, event["calls"], event["is_stop"]))
                case {"event": "metric", "step": step, "name": name, "value": value} if value is not None:
                    events.metrics[step, name, rank] = by_ranks[round_id, ranks, name, step][rank] = value
                case {"event": "layers"}:
                    events.chance.update(event["names"])
                case {"event": "end"}:
                    calls[rank] = event["calls"]
                    events.has_loaded |= event["has_loaded"]
                    events.autocast.update(event["autocast"])
                    events.chance.update(["random numbers in each step"] * event["draws"])
    events.calls = calls[0] if len(set(calls.values())) == 1 and 0 in calls else 0
    whole = [(name, set(found.values())) for (_, ranks, name, _), found in by_ranks.items() if len(found) == ranks > 1]
    events.common_metrics = {name for name, _ in whole} - {name for name, numbers in whole if len(numbers) > 1}
    return events
