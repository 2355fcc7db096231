"""A whole rehearsal: two undisturbed runs, and then one for each fault."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from ..core import text
from ..core.streams import silenced
from ..worker import mirror
from ..worker.witness import Place
from . import faults, gaps, nodes, verdicts
from .children import in_child
from .gaps import Comparison
from .runs import Outcome, Run, uninterrupted
from .subject import Source, Subject, describe
from .verdicts import DIFFERS, FAILED, UNKNOWN, Noise, Trial, Verdict

_LEAST_PATIENCE = 300
_PATIENCE_FACTOR = 10
_MOST_ERROR_LINES = 12
_CAUSE_OF_NO_LOAD = "Usually get_checkpoint() or a callback's restore() is never called, or looks at another series."
_CAUSE_OF_FAILURE = "Usually the code that resumes has a bug, or needs a file that was on a lost node's disk."


class Rehearsal:
    def __init__(self, logs: Path, tolerance: float | None) -> None:
        """`logs` is an empty folder. After `close` it has only a folder of logs for each run."""
        self._logs = logs
        self._tolerance = tolerance
        self._scratch = logs / "tmp"
        self._scratch.mkdir()
        mirror.pass_over(self._scratch)

    def prepare(self, source: Source, wanted: Collection[str]) -> None:
        """Raises `ValueError` if the task or its inputs cannot be rehearsed. With no faults, it takes all that fit."""
        self._source = source
        self._subject = in_child(self._scratch, describe, source, self._scratch)
        possible = [each for each in faults.FAULTS if each != faults.RESIZE or self._subject.other_nodes]
        if not set(wanted) <= set(possible):
            raise ValueError(
                f"--fault resize needs a task with several sizes, and this one has only nnodes={self._subject.nodes}. "
                "For example: Elastic(nnodes='2:4')"
            )
        self._faults = [each for each in possible if each in wanted or not wanted]
        with silenced():
            self._forks = nodes.warm_up(self._subject)

    def verdicts(self, show: Callable[[str], None]) -> Iterator[Verdict]:
        self._show = show
        calm = self._calm = self._run("undisturbed")
        has_differed = False
        for fault in self._faults:
            if calm.error:
                lines = _error_lines(calm.error) if fault == self._faults[0] else []
                yield Verdict(fault, FAILED, ": the task fails even with no fault", notes=lines)
                continue
            verdict = self._try(fault, has_differed)
            has_differed |= verdict.verdict == DIFFERS
            yield dataclasses.replace(verdict, notes=[*verdict.notes, *_doubts_about_config(fault, self._subject)])

    def close(self) -> None:
        with uninterrupted():
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _run(self, name: str, fault: str | None = None, places: Sequence[Place] = ()) -> Outcome:
        number = len(list(self._logs.iterdir()))

        def show(progress: str) -> None:
            self._show(f"Run {number} of {len(self._faults) + 2}, {name}: {progress}")

        if number == 1:
            return Run(self._subject, self._logs / name, self._forks, None, show).play()
        patience = max(_LEAST_PATIENCE, _PATIENCE_FACTOR * self._calm.seconds)
        run = Run(self._subject, self._logs / name, self._forks, self._calm.checkpoints, show, patience)
        return run.play(fault, places)

    def _compare(self, outcome: Outcome) -> Comparison | str:
        """Returns a text if it cannot, which says why."""
        self._show(f"Comparing the run {outcome.folder.name}")
        try:
            return in_child(outcome.folder, gaps.compare, self._source, self._calm, outcome)
        except ValueError as error:
            return f"the runs' results cannot be read: {error}"

    @contextlib.contextmanager
    def _further_run(self, name: str, fault: str | None = None, places: Sequence[Place] = ()) -> Iterator[Outcome]:
        """Its files are deleted after the block, so only the first run's and one other's are ever on the disk."""
        outcome = self._run(name, fault, places)
        try:
            yield outcome
        finally:
            shutil.rmtree(outcome.folder, ignore_errors=True)

    @functools.cached_property
    def _noise(self) -> Noise | str:
        """It is a text if the noise cannot be measured, and then says why."""
        with self._further_run("undisturbed-again") as again:
            if again.error:
                return f"a second undisturbed run has failed: {_error_lines(again.error)[0]}"
            comparison = self._compare(again)
        return comparison if isinstance(comparison, str) else Noise(comparison)

    def _try(self, fault: str, has_differed: bool) -> Verdict:
        calm = self._calm.events
        if len(calm.rounds) > 1:
            return Verdict(fault, UNKNOWN, ": the undisturbed run has restarted by itself. Its log says why")
        try:
            places = faults.places(fault, calm, self._calm.checkpoints)
        except faults.NoPlace as reason:
            return Verdict(fault, UNKNOWN, f": {reason}")
        if isinstance(noise := self._noise, str):
            return Verdict(fault, UNKNOWN, f": {noise}")
        with self._further_run(fault, fault, places) as struck:
            if struck.error:
                advice = [] if struck.last_fault is None else [_CAUSE_OF_FAILURE]
                return Verdict(fault, FAILED, ":", notes=[*_error_lines(struck.error), *advice])
            if struck.last_fault is not None and not struck.events.has_loaded:
                return Verdict(
                    fault, FAILED, ": the task began anew, and loaded no checkpoint", notes=[_CAUSE_OF_NO_LOAD]
                )
            if isinstance(comparison := self._compare(struck), str):
                return Verdict(fault, UNKNOWN, f": {comparison}")
        trial = Trial(
            fault,
            # A sum of two is the same in either order. DDP adds in another order in a round's first step.
            rounds_differently=fault == faults.RESIZE or self._subject.nodes * self._subject.workers > 2,
            saved_after_fault={save.label for save in struck.events.saves[struck.last_fault :]},
            tolerance=self._tolerance,
            autocast=calm.autocast,
            chance=calm.chance,
            common_metrics=calm.common_metrics | struck.events.common_metrics,
            differs_without_resize=has_differed,
        )
        verdict = verdicts.judge(trial, comparison, noise)
        if struck.missed_a_place and verdict.verdict != DIFFERS:
            return Verdict(fault, UNKNOWN, ": the run ended before the fault's place, as its calls were not the same")
        return verdict


def _error_lines(error: str) -> list[str]:
    """It leaves out the earlier rounds, and the addresses of checkpoints, which a rehearsal deletes."""
    lines = text.redact(error).strip().partition("\nEarlier:")[0].splitlines()
    return text.clip([line for line in lines if "_flytecheckpoints" not in line], _MOST_ERROR_LINES, head=2)


def _doubts_about_config(fault: str, subject: Subject) -> list[str]:
    """A plain pod that is preempted is run again by Flyte, and a range always survives a resize."""
    if fault == faults.PREEMPT and subject.max_preemptions is not None:
        field, budget = "max_preemptions", subject.max_preemptions
    else:
        field, budget = "max_restarts", subject.max_restarts
    is_plain_pod = subject.nodes == 1 and not subject.other_nodes
    if budget or fault == faults.RESIZE or (fault == faults.PREEMPT and is_plain_pod):
        return []
    size = " at its smallest size" if fault == faults.PREEMPT and subject.other_nodes else ""
    sequel = f", and Flyte would have used one of retries={subject.retries}" if subject.retries else ""
    return [f"With its own {field}=0, the job would not have survived this{size}{sequel}. Set {field}=3, for example."]
