"""The job's page in Flyte's deck. It loads nothing, and every text in it goes through `escaped`."""

from __future__ import annotations

import dataclasses
import itertools
import time
from collections.abc import Iterable, Sequence

from ...config import Elastic
from ...controller.state import Phase, State
from ...core import text
from ...core.text import natural_sort_key
from ...diagnosis import failure, summary
from ...protocol.progress import Charts
from ...protocol.records.checkpoints import HeldCheckpoint, Resume
from ...protocol.records.failures import FailureKind
from ...protocol.records.rounds import History, RoundRecord
from ...protocol.settings import Settings
from .charts import escaped, line_chart, time_bar

_STYLE = """
.elastic { font: 14px/1.5 system-ui, sans-serif; color: #1f2328; width: min(960px, 92vw); text-align: left }
.elastic h2 { font-size: 20px; margin: 0 } .elastic h3 { font-size: 15px; margin: 24px 0 6px }
.elastic table { border-collapse: collapse; width: 100% }
.elastic th, .elastic td { border-bottom: 1px solid #d8dee4; padding: 4px 12px 4px 0; text-align: left;
  vertical-align: top; overflow-wrap: break-word; max-width: 560px }
.elastic th, .elastic td:nth-child(n+5):nth-last-child(n+3) { white-space: nowrap }
.elastic pre { background: #f6f8fa; padding: 12px; white-space: pre-wrap; overflow-wrap: anywhere; font-size: 12px }
.elastic .chart { width: 49%; font-size: 12px }
.elastic .line { fill: none; stroke-width: 1.5; stroke-linecap: round; stroke-linejoin: round }
"""
_COLOURS = {
    "succeeded": "#1a7f37",
    "failed": "#cf222e",
    "stopped": "#bf8700",
    "resized": "#0969da",
    "running": "#8250df",
    "no workers": "#afb8c1",
}
_WIDTH = 960


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    body = "".join("<tr>" + "".join(f"<td>{escaped(cell)}</td>" for cell in row) + "</tr>" for row in rows)
    return f"<table><tr>{head}</tr>{body}</table>"


def _outcome_name(round_: RoundRecord) -> str:
    if round_.failure is None:
        return "succeeded" if round_.succeeded else "resized"
    return "stopped" if round_.failure.kind in (FailureKind.PREEMPTED, FailureKind.STOPPED) else "failed"


def _headline(round_: RoundRecord, state: State) -> str:
    return "Running." if _is_running(round_, state) else failure.headline(round_)


def _is_running(round_: RoundRecord, state: State) -> bool:
    return round_.number == state.history.last_round and state.phase not in (Phase.GATHERING, Phase.FINISHED)


def _end_time(round_: RoundRecord) -> float:
    return max(round_.ended or 0, round_.started)


def _gaps(rounds: Sequence[RoundRecord]) -> list[float]:
    """Returns, for each round, the time from the first sign of its end to the start of the next."""
    pairs = itertools.pairwise(rounds)
    return [max(0.0, following.started - _end_time(round_)) for round_, following in pairs] + [0.0]


def _timeline(rounds: Sequence[RoundRecord], state: State) -> str:
    start = rounds[0].started
    total = max(_end_time(rounds[-1]) - start, 1e-3)
    shapes = [f'<rect x="0" y="10" width="{_WIDTH}" height="12" fill="{_COLOURS["no workers"]}"/>']
    for round_ in rounds:
        left = (round_.started - start) / total * _WIDTH
        width = (_end_time(round_) - round_.started) / total * _WIDTH
        colour = _COLOURS["running" if _is_running(round_, state) else _outcome_name(round_)]
        shapes.append(
            f'<rect x="{left:.1f}" width="{max(width - 1, 1):.1f}" height="32" fill="{colour}">'
            f"<title>{escaped(_headline(round_, state))}</title></rect>"
        )
        if width > 24:
            shapes.append(f'<text x="{left + 6:.1f}" y="21" fill="#fff">{round_.number}</text>')
    shapes.append(f'<text y="50">0 s</text><text x="{_WIDTH}" y="50" text-anchor="end">{text.duration(total)}</text>')
    for place, (name, colour) in enumerate(_COLOURS.items()):
        left = 160 + 115 * place
        shapes.append(f'<rect x="{left}" y="40" width="11" height="11" fill="{colour}"/>')
        shapes.append(f'<text x="{left + 16}" y="50">{name}</text>')
    return f'<svg viewBox="0 0 {_WIDTH} 56" role="img" aria-label="Timeline of rounds">{"".join(shapes)}</svg>'


def _describe_resume(resume: Resume) -> str:
    sources = {"peers": resume.from_peers, "the blob store": resume.from_store}
    fetched = [f"{text.size(size)} from {source}" for source, size in sources.items() if size]
    return f"step {resume.step}: " + (", ".join(fetched) or "the nodes' own copies")


def _rounds_section(state: State, now: float) -> str:
    rounds = [dataclasses.replace(round_, ended=round_.ended or now) for round_ in state.history.rounds]
    # The timeline would show the rounds that are left out as one long pause.
    rounds = [round_ for round_ in rounds if round_.number > state.history.summed_rounds]
    gaps = _gaps(rounds)
    rows = [
        (
            round_.number,
            _describe_size(round_),
            round_.ranks,
            _describe_resume(round_.resume) if round_.resume else "",
            "" if round_.steps.last is None else f"{round_.steps.first} to {round_.steps.last}",
            text.duration(_end_time(round_) - round_.started),
            f"{gap:.2f} s",
            _headline(round_, state),
        )
        for round_, gap in zip(rounds, gaps, strict=True)
    ]
    return f"<h3>Rounds</h3>{_timeline(rounds, state)}" + _table(
        ["Round", "Nodes", "Ranks", "Resumed from", "Steps", "Ran for", "Pause before the next", "End"], rows
    )


def _starts_section(history: History) -> str:
    rows = [
        (round_.number, *map(text.duration, (*times.values(), sum(times.values()))))
        for round_ in history.rounds
        if (times := summary.start_times(round_))
    ]
    headings = ["Round", *map(text.sentence, summary.START_PARTS), "In all"]
    return "<h3>Where each start's time went</h3>" + _table(headings, rows) if rows else ""


def _describe_held(held: HeldCheckpoint) -> str:
    place = "held and copied" if held.is_copied else "held"
    if held.error:
        return f"{place}; its upload failed: {held.error}"
    return f"{place}, being uploaded" if held.address else place


def _checkpoints_section(state: State) -> str:
    known = [(stored, "stored") for stored in state.history.checkpoints]
    known += [(held.checkpoint, _describe_held(held)) for held in state.held]
    rows = [
        (
            checkpoint.step,
            checkpoint.series or "",
            checkpoint.tag or "",
            text.size(checkpoint.size),
            status,
            _format_time(checkpoint.time),
            checkpoint.uri,
        )
        for checkpoint, status in known
    ]
    headings = ["Step", "Series", "Tag", "Size", "State", "Since", "Address"]
    return "<h3>Checkpoints</h3>" + _table(headings, rows[::-1])


def _warnings_section(history: History) -> str:
    return (
        "<h3>Warnings</h3><ul>"
        + "".join(f"<li>{escaped(warning)}</li>" for warning in history.warnings.values())
        + "</ul>"
    )


def _format_time(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(moment))


def _title(state: State) -> str:
    history = state.history
    if state.phase is Phase.FINISHED:
        return f"{'Succeeded' if history.succeeded else 'Failed'} after {history.last_round} round(s)"
    if state.phase in (Phase.GATHERING, Phase.RESIGNED):
        return state.waiting_for or "Between rounds"
    size = _describe_size(history.rounds[-1], " node(s)")
    return f"{state.phase.value.capitalize()} round {history.last_round} on {size}"


def _describe_size(round_: RoundRecord, unit: str = "") -> str:
    spares = f" and {len(round_.spares)} spare(s)" if round_.spares else ""
    return f"{round_.nodes}{unit}{spares}"


def _nodes_section(state: State) -> str:
    rows = []
    for node in sorted(state.nodes.values(), key=lambda node: natural_sort_key(node.name)):
        versions = ", ".join(f"{library} {version}" for library, version in node.versions.items())
        name = f"{node.name} (spare)" if node.name in state.history.spares else node.name
        rows.append((name, "workers", "", f"{node.workers}; {versions}" if versions else node.workers))
        if node.name in state.history.bad_nodes:
            rows.append(("", "hardware", "fail", failure.bad_hardware(state.history, node.name)))
        rows += [("", check.name, check.status, check.detail) for check in node.checks]
    rows += [("all", "versions", "warn", line) for line in state.differences]
    return "<h3>Nodes</h3>" + _table(["Node", "Check", "Status", "Finding"], rows)


def _settings_section(config: Elastic, in_force: Settings) -> str:
    # A subclass's own fields could hold anything.
    settings = {field.name: getattr(config, field.name) for field in dataclasses.fields(Elastic)}
    settings["setup"] = config.setup and f"{config.setup.__module__}.{config.setup.__name__}"
    settings |= {key: getattr(in_force, key, value) for key, value in settings.pop("rdzv_configs").items()}
    return "<h3>Settings</h3>" + _table(["Setting", "Value"], ((name, repr(value)) for name, value in settings.items()))


def render(config: Elastic, state: State, charts: Charts, now: float) -> str:
    """Returns the page's HTML, for a job that runs or has ended."""
    history = state.history
    progress = state.progress
    has_failed = state.phase is Phase.FINISHED and not history.succeeded
    position = f"{progress.summary()}. " if progress and progress.steps.last is not None else ""
    parts = [
        f"<h2>{escaped(_title(state))}</h2><p>{escaped(position)}As of {_format_time(now)}.</p>",
        f"<h3>Failure</h3><pre>{escaped(failure.message(history, state.settings))}</pre>" if has_failed else "",
        _warnings_section(history) if history.warnings else "",
        *itertools.starmap(line_chart, charts.items()),
        f"<h3>Where the time went</h3>{time_bar(summary.time_spent(history, now), _WIDTH)}" if history.rounds else "",
        _rounds_section(state, now) if history.rounds else "",
        _starts_section(history),
        _checkpoints_section(state) if history.checkpoints or state.held else "",
        _nodes_section(state),
        _settings_section(config, state.settings),
    ]
    return f'<style>{_STYLE}</style><div class="elastic">{"".join(parts)}</div>'
