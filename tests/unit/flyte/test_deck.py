"""What a deck is made of: the reported metrics, their charts, the account of the job's time, and when it is sent."""

import contextlib
import math
import random
import re
from types import SimpleNamespace

import pytest
from flytekit import FlyteContext

from flytekitplugins.torchelastic import report
from flytekitplugins.torchelastic.controller import failure_policy
from flytekitplugins.torchelastic.diagnosis.summary import time_spent
from flytekitplugins.torchelastic.flyte.deck import page, watching
from flytekitplugins.torchelastic.flyte.deck.charts import line_chart
from flytekitplugins.torchelastic.protocol import progress
from flytekitplugins.torchelastic.protocol.records.checkpoints import CheckpointRecord, HeldCheckpoint
from flytekitplugins.torchelastic.protocol.records.rounds import History, ReportedSteps, RoundRecord
from testing.harness.flyte import wait_until


def test_a_page_with_no_news_is_published_again_when_its_interval_is_up(mocker, tmp_path):
    now, polls, published = [0.0], [], []
    state = SimpleNamespace(phase="running", history=History(), members={}, progress=None)
    mocker.patch.object(watching, "_POLL", 0.001)
    mocker.patch.object(watching, "time", SimpleNamespace(monotonic=lambda: now[0]))
    mocker.patch.object(watching.DeckPublisher, "_publish", lambda *_: published.append(now[0]))
    publisher = watching.DeckPublisher(None, FlyteContext.current_context(), tmp_path, lambda: polls.append(0) or state)
    with contextlib.closing(publisher):
        for moment in (0, watching.INTERVAL - 1, watching.INTERVAL):
            now[0] = moment
            polls.clear()
            wait_until(lambda: len(polls) > 2, "the publisher to look")
    assert published == [0, watching.INTERVAL]


def test_a_million_steps_in_a_hundred_rounds_make_a_small_chart_with_the_right_means():
    chance, charts = random.Random(0), {}
    for number in range(100):
        series = progress.MetricSeries()
        for step in range(number * 10_000, (number + 1) * 10_000):
            series.add(step, step + chance.random())
        assert all(step - series.stride < value < step + 1 for step, value in series.points)
        charts = progress.join(charts, progress.charts_of(progress.Progress(0, metrics={"x": series}), number))
    steps = [step for step, _, _ in charts["x"]]
    assert min(steps) < 10_000 and max(steps) == 999_999 and len(line_chart("x", charts["x"])) < 15_000


@pytest.mark.parametrize(("steps", "every", "lines"), [(100, 60, 2), (5000, 3000, 2), (5000, 7, 157)])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_value_that_is_not_finite_leaves_a_gap_in_its_chart_and_spoils_no_other(steps, every, lines, bad):
    series = progress.MetricSeries()
    for step in range(1, steps + 1):
        series.add(step, 2.0 if step % every else bad)
    points = progress.charts_of(progress.Progress(0, metrics={"x": series}), 1)["x"]
    assert {value for _, value, _ in points if math.isfinite(value)} == {2} and points[-1][0] == steps
    assert line_chart("x", points).count('class="line"') == lines
    joined = progress.join({"x": points * 5}, {})["x"]
    assert line_chart("x", joined).count('class="line"') >= min(lines, 100) and len(joined) <= 2 * progress.MOST_POINTS


def test_the_page_says_which_held_checkpoints_are_copied():
    records = [CheckpointRecord(f"save-{step}", step, None, "", 1, 2, 0.0) for step in (1, 2)]
    held = [HeldCheckpoint(records[0], is_copied=True), HeldCheckpoint(records[1])]
    table = page._checkpoints_section(SimpleNamespace(history=History(), held=held))
    assert re.findall(r"<tr><td>(\d)</td>.*?<td>(held.*?)</td>", table) == [("2", "held"), ("1", "held and copied")]


def test_where_the_time_went():
    first = RoundRecord(1, 1, 1, 0, 110, steps=ReportedSteps(1, 100, startup=5, until=110, saving=5))
    second = RoundRecord(2, 1, 1, 120, steps=ReportedSteps(81, 130, startup=10, until=60))
    assert time_spent(History([first, second]), 180) == pytest.approx(
        {"training": 130, "saving": 5, "starting and restarting": 25, "steps done again": 20}
    )


def test_the_history_of_a_long_job_stops_growing_and_still_accounts_for_all_its_time():
    history, sizes = History(), []
    for number in range(1, 301):
        start, steps = 120 * (number - 1), ReportedSteps(80 * number, 80 * number + 99, startup=5, until=110, saving=5)
        history = failure_policy.begin(history, RoundRecord(number, 1, 1, start, start + 110, steps=steps))
        sizes.append(len(history.to_json()))
    assert sizes[-1] < 1.2 * sizes[29]
    assert time_spent(history, 0) == pytest.approx(
        {"training": 24_020, "saving": 1500, "starting and restarting": 4490, "steps done again": 5980}
    )


def test_outside_a_task_report_does_nothing_and_says_so_once(capfd):
    report(1, loss=1), report(2)
    assert capfd.readouterr().err.count("outside an elastic task") == 1
