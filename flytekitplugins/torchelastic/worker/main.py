"""One rank: it runs the user's function, and leaves its result or its failure in files for the agent."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import io
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from flytekit.extend import IgnoreOutputs
from flytekit.interfaces.random import random as flyte_random

from ..core import _torch
from ..core.records import Failure, Kind, Record
from ..core.text import redact
from ..diagnosis import exceptions
from ..errors import ConfigWarning
from . import ending, reporting, saving, serialization, signals, stopping, store, variables
from .assignment import STREAMS, Assignment, Setup
from .probe import Probe

# Frameworks use SIGUSR1 and SIGUSR2.
STACK_SIGNAL = signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else signal.SIGPROF
# In thousandths of the memory limit.
_OOM_BIAS = 100


class Invocation(NamedTuple):
    function: Callable
    inputs: dict[str, Any]


@dataclass
class Outcome(Record):
    failure: Failure | None = None
    collectives: dict[str, int] = field(default_factory=dict)
    """The counts at the process's end."""


def main(
    assignment_file: str, inherited: Invocation | None = None, readers: variables.Readers | None = None
) -> NoReturn:
    assignment, pid = Assignment.load(assignment_file), os.getpid()
    _prepare_process(assignment, inherited is not None)
    saver = saving.enter(
        assignment,
        assignment.setup.context.enter(assignment.round_id, assignment.index, assignment.rank, assignment.folder),
    )
    reporter = reporting.enter(assignment, saver)
    assignment.setup.context.on_publish(lambda: _leave_decks(assignment))
    probe = Probe(
        lambda sample: assignment.write("sample", sample), speaks=assignment.rank == 0 and assignment.is_first_round
    )
    try:
        probe.start()
        if readers is not None:
            variables.follow(readers)
        try:
            outputs = _run(assignment, inherited)
        finally:
            if os.getpid() == pid:
                _leave_decks(assignment)
                with contextlib.suppress(Exception):
                    reporter.publish()
        if os.getpid() != pid:
            ending.end_copy(None)
        assignment.file("returned").touch()
        ending.clean_up(joins_threads=True)
        if not stopping.has_stopped():
            saver.finish()
        ending.await_writers(outputs)
        _torch.synchronize_gpus()
        assignment.write("outcome", Outcome(None, probe.stop()))
        os._exit(0)
    except BaseException as error:
        if os.getpid() != pid:
            ending.end_copy(error)
        try:
            failure = _record(assignment, error)
            ending.flush_streams()
            assignment.write("outcome", Outcome(failure))
            ending.clean_up(joins_threads=False)
        finally:
            os._exit(1)


def _leave_decks(assignment: Assignment) -> None:
    if assignment.rank == 0:
        with contextlib.suppress(Exception):
            serialization.dump(assignment.setup.context.decks(), assignment.file("decks.draft"))
            assignment.file("decks.draft").replace(assignment.file("decks"))


def _prepare_process(assignment: Assignment, forked_from_task: bool) -> None:
    os.environ.update(assignment.environment)
    sys.argv[:] = assignment.setup.argv
    for fd, name in STREAMS.items() if assignment.setup.log_ranks is not None else ():
        os.dup2(pipe := os.open(assignment.file(name), os.O_WRONLY), fd)
        os.close(pipe)
        if forked_from_task:
            # A test runner or a notebook has put its own in their place.
            setattr(sys, name, getattr(sys, f"__{name}__"))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True)
    # The task is defined again in every worker, and its warnings have been given.
    warnings.simplefilter("ignore", ConfigWarning)
    signals.note_stop_signals(lambda name: assignment.file(name).touch())
    stopping.enter(assignment.file)
    with contextlib.suppress(OSError):
        # In a small pod the agent is about as large, and it can say what happened only if the kernel picks a worker.
        score = Path("/proc/self/oom_score_adj")
        score.write_text(str(min(int(score.read_text()) + _OOM_BIAS, 1000)))
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    faulthandler.enable(os.open(assignment.file("crash"), flags), all_threads=True)
    # Other threads' frames cannot be read safely while they run.
    faulthandler.register(STACK_SIGNAL, os.open(assignment.file("stack"), flags), all_threads=False)

    import torch

    gc.freeze()
    gc.enable()
    if assignment.setup.collective_timeout is not None:
        _torch.set_default_collective_timeout(assignment.setup.collective_timeout)
    _torch.keep_gloo_groups_of_ddp()
    store.route_stores(assignment.setup.spans_machines)
    # A fork has what its parent read from the environment, and drew at random, when it imported a library.
    flyte_random.seed()
    if forked_from_task:
        ending.forget_parents_clean_up()
        if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdigit() and int(threads):
            torch.set_num_threads(int(threads))
    else:
        torch.default_generator.seed()
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed()
    if lightning := sys.modules.get("lightning_utilities.core.rank_zero"):
        lightning.rank_zero_only.rank = assignment.rank


def _run(assignment: Assignment, inherited: Invocation | None) -> list[str]:
    """Returns the files and folders among the task's outputs."""
    pid = os.getpid()
    function, inputs = inherited or _load_call(assignment.setup)
    try:
        value = function(**inputs)
    except IgnoreOutputs:
        assignment.file("ignored").touch()
        return []
    except SystemExit as exit_:
        if exit_.code not in (None, 0):
            raise
        return []
    if os.getpid() == pid:
        # Kernels run after their calls have returned, and may yet fail.
        _torch.synchronize_gpus()
        if assignment.rank == 0 and assignment.setup.has_outputs:
            return _send(assignment, value)
    return []


def _load_call(setup: Setup) -> Invocation:
    if setup.script:
        from multiprocessing.spawn import import_main_path

        import_main_path(setup.script)
    return serialization.load(setup.call_file)


def _send(assignment: Assignment, value: Any) -> list[str]:
    # The tracker knows outputs by identity, which holds only within one pickle.
    outputs = [value, *value] if isinstance(value, tuple) else [value]
    metadata = [(each, found) for each in outputs if (found := assignment.setup.context.output_metadata(each))]
    try:
        paths = serialization.dump((value, metadata), assignment.file("result"))
    except OSError:
        raise
    except Exception as error:
        raise TypeError(
            f"The task's return value, of type {type(value).__name__}, cannot be sent from rank 0 to Flyte: "
            f"{error}. Return values that can be pickled, or write a file and return a FlyteFile."
        ) from None
    # flytekit takes a plain string for a file too.
    return paths + [each for each in outputs if isinstance(each, str) and os.path.isfile(each)]


def _record(assignment: Assignment, error: BaseException) -> Failure:
    moment, secrets = time.time(), assignment.setup.context.secret_values()
    failure = exceptions.describe(error, secrets)
    failure.rank, failure.time = assignment.rank, moment
    with contextlib.suppress(Exception):
        # The log has the whole traceback; a rank that merely lost its peer would bury it.
        text = failure.summary if failure.kind is Kind.PEER else exceptions.full_traceback(error)
        sys.stderr.write("".join(f"[rank{assignment.rank}]: {line}\n" for line in redact(text, secrets).splitlines()))
    with contextlib.suppress(Exception):
        serialization.dump(error, assignment.file("exception"))
    return failure
