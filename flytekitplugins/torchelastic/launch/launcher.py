"""From a task's inputs to rank 0's return value, or to the job's one error."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import os
import shutil
import socket
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from flytekit import Deck, FlyteContext, FlyteContextManager
from flytekit.deck.deck import TimeLineDeck
from flytekit.extend import IgnoreOutputs

from .. import _flytekit
from ..blob import Blobs
from ..checkpoint.keeper import Keeper
from ..diagnosis import failure, gpus, judge, preflight
from ..diagnosis.hints import Advisor
from ..errors import ElasticError, RetryableError, WorkerError, WorkerLostError
from ..log import log
from ..records import Check, History, Kind, Node
from . import transport
from .context import TaskContext
from .environment import share_machine, task_environment
from .forkserver import ForkServer
from .plan import Plan, in_pod, make_plan, pod_name
from .signals import catching_sigterm
from .verdict import current_ledger
from .worker import Call, Setup

if TYPE_CHECKING:
    from ..task import ElasticTask
    from .agent import Station


def launch(task: ElasticTask, inputs: dict[str, Any]) -> Any:
    ctx = FlyteContextManager.current_context()
    environment = task_environment(task, in_pod(ctx))
    plan = make_plan(task, ctx, environment)
    folder = Path(tempfile.mkdtemp(prefix="elastic-", dir=ctx.file_access.local_sandbox_dir))
    saves_at, saved_before_at = _flytekit.checkpoint_paths(ctx.user_space_params)
    outputs_at = ctx.user_space_params.output_metadata_prefix if plan.in_pod else None
    saves_at = saves_at or f"{outputs_at or folder}/_elastic/checkpoints"
    keeper = Keeper(Blobs(ctx.file_access), saves_at, saved_before_at, outputs_at)
    (folder / "downloads").mkdir()
    context = TaskContext.of(ctx, saves_at, folder / "downloads", getattr(task.security_context, "secrets", None) or [])
    with contextlib.ExitStack() as stack:
        departure = stack.enter_context(catching_sigterm())
        stations = _make_stations(task, Call(task.task_function, inputs), plan, environment, context, folder, stack)
        from . import nodes

        try:
            if ledger := current_ledger.get():
                history = nodes.run_in_job(plan, stations[0], ledger, keeper, departure)
            else:
                history = nodes.run_here(plan, stations, keeper, departure)
        except OSError as error:
            raise RetryableError(f"The node {stations[0].node.name} cannot go on: {error}") from error
    if plan.in_pod:
        # The process ends soon, and would spend most of a second collecting torch's objects first.
        gc.freeze()
    return _conclude(task, ctx, plan, history, stations)


def _make_stations(
    task: ElasticTask,
    call: Call,
    plan: Plan,
    environment: dict[str, str],
    context: TaskContext,
    folder: Path,
    stack: contextlib.ExitStack,
) -> list[Station]:
    config, method = task.config, _start_method(task.config.start_method)
    shares = share_machine(
        environment, config.nproc_per_node, 1 if plan.endpoint else plan.min_nodes, not plan.endpoint
    )
    root = transport.import_root(call.function.__module__)
    path = [root, *sys.path] if root and root not in sys.path else list(sys.path)
    # The servers come first: they import torch while this process does, and a fork finds no agent's threads.
    servers = [
        stack.enter_context(contextlib.closing(ForkServer(method, config.preload, variables, path, call)))
        for _, variables in shares
    ]
    script, call_file = transport.guarded_script(call.function), folder / "call"
    stack.callback(call_file.unlink, missing_ok=True)
    if method != "fork":
        _write_call(call, call_file, script is not None)
    from .agent import Station

    stations = []
    for index, ((workers, variables), server) in enumerate(zip(shares, servers, strict=True)):
        node = Node(_node_name(plan, index), workers or 1)
        if not workers:
            shortage = (
                f"nproc_per_node='gpu' needs a GPU for each of {len(shares)} node(s) on this machine, which shows "
                f"{len(gpus.visible(variables))}. Request GPUs with Resources(gpu=...), or use nproc_per_node='auto'."
            )
            node.checks.append(Check("gpus", "fail", shortage))
        if config.preflight:
            preflight.examine(node, variables, preflight.Wishes.of(task, plan.in_pod))
        if index:
            # As in a pod of its own.
            context = dataclasses.replace(context, working_directory=tempfile.mkdtemp(dir=folder))
        timeout = cast("float | None", config.collective_timeout)
        setup = Setup(context, call_file, script, list(sys.argv), timeout, bool(task.interface.outputs))
        stations.append(Station(node, server, setup, folder / f"node-{index}", Advisor(config)))
    return stations


def _start_method(wanted: str) -> str:
    if wanted == "forkserver" and sys.platform != "linux":
        # macOS's own libraries are not safe to use after a fork.
        return "spawn"
    if wanted == "fork" and gpus.cuda_is_touched():
        log.warning("This process has initialised CUDA, which a fork cannot use. Using 'forkserver' instead.")
        return "forkserver"
    return wanted


def _write_call(call: Call, file: Path, main_is_imported: bool) -> None:
    try:
        transport.dump(call, file, main_is_imported)
    except Exception as error:
        raise ElasticError(
            f"The task's function or inputs cannot be sent to the workers: {error}. Define the task at the top level "
            "of a module and give it inputs that can be pickled, or use start_method='fork'."
        ) from error


def _node_name(plan: Plan, index: int) -> str:
    if plan.endpoint:
        return pod_name(plan.endpoint[0]) or f"{socket.gethostname()}-{os.getpid()}"
    return socket.gethostname() if plan.min_nodes == 1 else f"{socket.gethostname()}-node-{index}"


def _conclude(task: ElasticTask, ctx: FlyteContext, plan: Plan, history: History, stations: list[Station]) -> Any:
    params, files = ctx.user_space_params, stations[0].round_folder
    with contextlib.suppress(Exception):
        params.decks.extend(deck for deck in transport.load(files / "0.decks") if not isinstance(deck, TimeLineDeck))
    if task.enable_deck:
        from ..diagnosis.deck import render

        Deck("Elastic", render(task.config, plan, history))
    if not judge.has_succeeded(history):
        if task.enable_deck and not plan.in_pod:
            # flytekit writes a local deck only on success.
            _flytekit.write_deck(task.name, params)
        error, cause = _error(history, plan), None if plan.in_pod else _users_exception(history, stations)
        for station in stations:
            shutil.rmtree(station.round_folder, ignore_errors=True)
        raise error from cause
    if (files / "0.ignored").exists():
        raise IgnoreOutputs("Rank 0 raised IgnoreOutputs.")
    return _result(ctx, files / "0.result") if task.interface.outputs else None


def _result(ctx: FlyteContext, file: Path) -> Any:
    try:
        value, metadata = transport.load(file)
    except Exception as error:
        raise ElasticError(f"The task's return value cannot be sent from rank 0 to Flyte: {error!r}") from error
    finally:
        file.unlink()
    if ctx.output_metadata_tracker is not None:
        for output, found in metadata:
            ctx.output_metadata_tracker.add(output, found)
    return value


def _error(history: History, plan: Plan) -> ElasticError:
    from .nodes import JoinTimeoutError

    cause = judge.cause(history)
    kind = {
        Kind.EXCEPTION: WorkerError,
        Kind.EXIT: WorkerError,
        Kind.RECOVERABLE: RetryableError,
        Kind.BAD_SETUP: ElasticError,
        Kind.BAD_NODE: RetryableError,
        Kind.ABSENT: JoinTimeoutError,
    }.get(cause.kind, WorkerLostError)
    message = failure.message(history, plan.max_restarts)
    return kind(message, cause.time or None, cause.code, cause.rank or 0, cause.exit_code)


def _users_exception(history: History, stations: list[Station]) -> BaseException | None:
    cause = judge.cause(history)
    if cause.rank is None or cause.kind is Kind.EXIT:
        return None
    for station in stations:
        if (file := station.round_folder / f"{cause.rank}.exception").exists():
            try:
                return transport.load(file)
            except Exception:
                return RuntimeError(cause.summary)
    return None
