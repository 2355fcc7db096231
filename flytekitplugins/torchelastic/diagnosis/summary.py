"""Works out where a job's time went, and the line that sums the job up. Its functions are pure."""

from __future__ import annotations

import dataclasses
import itertools
import math

from ..core import text
from ..protocol.records.checkpoints import checkpoint_label
from ..protocol.records.rounds import History, RoundRecord

START_PARTS = ("imports", "setup", "the function up to its load", "the load", "the first step")


def time_spent(history: History, now: float, last_round: float = math.inf) -> dict[str, float]:
    """Returns the seconds that each activity has taken, up to `last_round`. `now` ends a round that still runs."""
    spent = dict.fromkeys(["training", "saving", "starting and restarting", "steps done again"], 0.0)
    spent |= history.summed_time
    for round_, following in itertools.zip_longest(history.rounds, history.rounds[1:]):
        if not history.summed_rounds < round_.number <= last_round:
            continue
        steps = round_.steps
        ran = max(0.0, (round_.ended or now) - round_.started)
        # After a stop was asked for, the ranks may have gone on for a step and a save.
        ran = max(ran, steps.until)
        is_next = following is not None and following.number == round_.number + 1
        pause = max(0.0, following.started - round_.started - ran) if is_next else 0.0
        startup = min(steps.startup, ran)
        again = 0.0
        saving = min(steps.saving, ran - startup)
        later = (other.steps.first for other in history.rounds if other.number > round_.number)
        resumed = next((step for step in later if step is not None), None)
        if resumed is not None and steps.first is not None and steps.last is not None:
            share = (steps.last - resumed + 1) / max(1, steps.last - steps.first + 1)
            again = (ran - startup - saving) * min(max(share, 0.0), 1.0)
        for name, seconds in zip(spent, (ran - startup - saving - again, saving, startup + pause, again), strict=True):
            spent[name] += seconds
    return spent


def start_times(round_: RoundRecord) -> dict[str, float]:
    """Returns the seconds of each part of a round's start, or nothing if it has told of no first step."""
    if round_.worker_start is None:
        return {}
    return dict(zip(START_PARTS, dataclasses.astuple(round_.node_start + round_.worker_start), strict=True))


def last_line(history: History, now: float) -> str:
    """Returns what the log says at the job's end."""
    rounds = history.rounds
    spent = time_spent(history, now)
    if not rounds:
        return "The job failed before its first round."
    facts = [f"{history.last_round} round(s)"]
    if last_steps := [round_.steps.last for round_ in rounds if round_.steps.last is not None]:
        total = sum(spent.values()) or 1
        shares = [f"{seconds / total:.0%} {name}" for name, seconds in spent.items() if seconds]
        facts += [f"step {last_steps[-1]}", ", ".join(shares)]
    if latest := history.latest_with_step:
        times = start_times(latest)
        parts = ", ".join(f"{name} {text.duration(seconds)}" for name, seconds in times.items())
        what = "the start" if latest.number == 1 else "the last restart"
        facts.append(f"{what} took {text.duration(sum(times.values()))} ({parts})")
    if history.checkpoints:
        newest = history.checkpoints[-1]
        facts.append(f"newest checkpoint: {checkpoint_label(newest.step, None, newest.series)}, {newest.uri}")
    took = text.duration((rounds[-1].ended or now) - rounds[0].started)
    return f"The job {'succeeded' if history.succeeded else 'failed'} after {took}: {'; '.join(facts)}"
