"""Puts together what each node of this process needs to start its workers. A pod has one node, a local run several."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any, cast

from flytekit import FlyteContextManager
from fsspec.utils import get_protocol

from ...agent import preflight
from ...agent.checkpoints.copy_keeper import RealCopyKeeper
from ...agent.compile_caches.keeper import CompileCacheKeeper
from ...agent.fork_server import ForkServer
from ...agent.forking import Calls, Orders
from ...agent.launcher import RealLauncher
from ...agent.termination_log import TerminationLog
from ...checkpoint.tiers.copies import CopyFolders, memory_folder
from ...checkpoint.tiers.disk_bound import DiskBound
from ...core import machine
from ...diagnosis import exceptions, gpus
from ...diagnosis.hints import Advisor
from ...diagnosis.start_advice import Remedies
from ...errors import ElasticError, RetryableError
from ...protocol.records.nodes import Check, NodeInfo
from ...protocol.settings import Settings, replaces_pods
from ...spec import values
from ...storage.blobs import Blobs
from ...worker import serialization
from ...worker.setup.running import Invocation
from ...worker.worker_config import SetupSource, WorkerConfig, setup_folder
from ..definition import TaskDefinition
from ..settings import node_name
from .context import TaskContext
from .environment import share_machine
from .start_method import choose_start_method

_BLOB_CLIENTS = {"s3": "s3fs", "gs": "gcsfs", "abfs": "adlfs", "abfss": "adlfs"}


class LauncherFactory:
    """Makes the launchers of one run. Their files go into `folder`, and `stack` closes all that they have opened."""

    def __init__(
        self, task: TaskDefinition, settings: Settings, context: TaskContext, folder: Path, stack: contextlib.ExitStack
    ) -> None:
        self._task = task
        self._config = task.config
        self._settings = settings
        self._context = context
        self._folder = folder
        self._stack = stack
        self._has_all_nodes = not settings.endpoint
        self._node_count = settings.min_nodes if self._has_all_nodes else 1
        self._call_file = folder / "call"
        self._setup_file = folder / "call-of-setup"
        functions = filter(None, [task.function, task.config.setup])
        self._script = next(filter(None, map(serialization.guarded_script, functions)), None)

    def make_launchers(self, inputs: dict[str, Any], environment: dict[str, str]) -> list[RealLauncher]:
        """Returns a launcher for each node, whose workers call the task's function with these inputs."""
        shares = share_machine(environment, self._config.nproc_per_node, self._node_count, self._has_all_nodes)
        workers, _ = shares[0]
        environments = [variables for _, variables in shares]
        method = choose_start_method(self._config, self._settings)
        if method == "fork" and self._config.start_method != "fork":
            # A fork deadlocks in OpenMP if the test's process has run a parallel operation.
            environments = [variables | {"OMP_NUM_THREADS": "1"} for variables in environments]
        self._method = method
        calls = Calls(Invocation(self._task.function, inputs), self._call_of_setup(inputs))
        # The servers come first: they import torch while this process does, and a fork finds no agent's threads.
        servers = [self._start_server(variables, calls) for variables in environments]
        for call, file in zip(calls, (self._call_file, self._setup_file), strict=True):
            if call and method != "fork":
                self._write_call(call, file)
        return [
            self._make_launcher(index, self._examine_node(index, workers, variables), variables, server)
            for index, (variables, server) in enumerate(zip(environments, servers, strict=True))
        ]

    def _call_of_setup(self, inputs: dict[str, Any]) -> Invocation | None:
        if (setup := self._config.setup) is None:
            return None
        return Invocation(setup, {name: inputs[name] for name in inspect.signature(setup).parameters if name in inputs})

    def _start_server(self, variables: dict[str, str], calls: Calls) -> ForkServer:
        roots = [serialization.import_root(call.function.__module__) for call in calls if call]
        path = [*(root for root in roots if root and root not in sys.path), *sys.path]
        orders = Orders(self._method, variables, [*self._blob_clients(), *self._config.preload], path)
        return self._stack.enter_context(contextlib.closing(ForkServer(orders, calls, calls.setup is not None)))

    def _blob_clients(self) -> list[str]:
        """Returns the modules of the blob stores in use, which each worker would otherwise import in every round."""
        stores = {get_protocol(uri) for uri in (self._context.upload_prefix, self._context.checkpoint_prefix)}
        return [module for protocol, module in _BLOB_CLIENTS.items() if protocol in stores]

    def _write_call(self, call: Invocation, file: Path) -> None:
        """Pickles the function and its inputs, for workers that are not forks of this process."""
        self._stack.callback(file.unlink, missing_ok=True)
        try:
            serialization.dump(call, file, self._script is not None, self._task.function)
        except Exception as error:
            if exceptions.is_full_disk(error):
                raise RetryableError(f"The task's inputs cannot be written for the workers: {error}") from error
            raise ElasticError(
                f"The task's function or inputs cannot be sent to the workers: {error}. Define the task at the top "
                "level of a module and give it inputs that can be pickled, or use start_method='fork'."
            ) from error

    def _examine_node(self, index: int, workers: int, variables: dict[str, str]) -> NodeInfo:
        """Returns the node's description, with the results of its checks."""
        node = NodeInfo(node_name(self._settings, index), workers or 1, machine=machine.boot_id() or "")
        if not workers:
            shortage = (
                f"nproc_per_node='gpu' needs a GPU for each of {self._node_count} node(s) on this machine, which shows "
                f"{len(gpus.visible(variables))}. Request GPUs with Resources(gpu=...), or use nproc_per_node='auto'."
            )
            node.checks.append(Check("gpus", "fail", shortage))
        if self._config.preflight:
            preflight.examine(node, variables, self._requirements())
        return node

    def _requirements(self) -> preflight.Requirements:
        by_gpu = self._config.nproc_per_node == "gpu"
        if not self._settings.in_pod:
            return preflight.Requirements(needs_gpus=by_gpu)
        shm = self._task.shm_memory_limit or self._config.dshm_size_limit
        needs_gpus = by_gpu or self._task.requested_gpus > 0
        return preflight.Requirements(self._config.dshm_mount_path, str(shm) if shm else None, needs_gpus)

    def _make_launcher(self, index: int, node: NodeInfo, variables: dict[str, str], server: ForkServer) -> RealLauncher:
        copies = self._make_copies(index)
        blobs = Blobs(FlyteContextManager.current_context().file_access)
        is_plain_pod = self._settings.in_pod and self._has_all_nodes
        advisor = Advisor(self._config)
        keeper = self._stack.enter_context(contextlib.closing(RealCopyKeeper(copies, blobs, self._settings)))
        compile_caches = None
        if self._settings.in_pod:
            prefix = self._context.checkpoint_prefix
            versions = preflight.Build.installed().versions
            compile_caches = CompileCacheKeeper(
                versions, variables, self._folder / "compiled", blobs, prefix, keeper.server, server.warm_compiler
            )
        return RealLauncher(
            node=node,
            server=server,
            config=self._make_worker_config(index, copies),
            folder=self._folder / f"node-{index}",
            advisor=advisor,
            termination_log=TerminationLog(self._task.termination_log, advisor) if is_plain_pod else None,
            run_id=self._context.execution_id.name or "local",
            settings=self._settings,
            # The stock plugin's default was 5 s, which configs that were copied from it would only wait out.
            monitor_interval=min(cast(float, self._config.monitor_interval), 1.0),
            copies=keeper,
            compile_caches=compile_caches,
        )

    def _make_copies(self, index: int) -> CopyFolders:
        """Returns the places, in memory and on disk, where the node keeps its copies of checkpoints."""
        in_pod = self._settings.in_pod
        volume = self._config.dshm_mount_path if in_pod else machine.SHM_PATH
        copies = CopyFolders(
            self._stack.enter_context(memory_folder(volume)),
            self._folder / f"copies-{index}",
            machine.free_memory,
            DiskBound.of(self._folder, self._task.disk_limit) if in_pod and sys.platform == "linux" else None,
        )
        self._stack.callback(shutil.rmtree, copies.disk, ignore_errors=True)
        return copies

    def _make_worker_config(self, index: int, copies: CopyFolders) -> WorkerConfig:
        context = self._context
        if index > 0:
            # Each node has a working directory of its own, as it would in a pod.
            context = dataclasses.replace(context, working_directory=tempfile.mkdtemp(dir=self._folder))
        may_restart = replaces_pods(*values.node_range("nnodes", self._config.nnodes), self._settings.budget)
        may_help = may_restart and self._method != "spawn"
        return WorkerConfig(
            context=context,
            call_file=self._call_file,
            script=self._script,
            argv=list(sys.argv),
            collective_timeout=cast("float | None", self._config.collective_timeout),
            has_outputs=self._task.has_outputs,
            spans_machines=not self._has_all_nodes,
            copies=copies,
            log_ranks=cast(Any, self._config.log_ranks),
            setup=self._source_of_setup(index),
            remedies=Remedies(preload=may_help, setup=may_help and self._config.setup is None),
        )

    def _source_of_setup(self, index: int) -> SetupSource | None:
        if (setup := self._config.setup) is None:
            return None
        folder = setup_folder(self._folder / f"node-{index}")
        folder.mkdir()
        return SetupSource(setup.__name__, setup.__module__, self._setup_file, folder)
