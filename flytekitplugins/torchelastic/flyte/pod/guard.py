"""Enforces that no pod exits 0, or writes an error, unless that is the job's one result.

The training operator calls a job Succeeded when any pod exits 0, and `pyflyte-execute` exits 0 after any error. However
flytekit enters a task, and wherever that fails, it ends by uploading one folder. The guard stands before that upload.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import flytekit
from flytekit import FlyteContext

from ...agent.interfaces import Launcher
from ...config import Elastic
from ...controller import failure_policy
from ...core.log import log
from ...errors import ElasticError, RetryableError
from ...protocol.records.failures import Failure
from ...protocol.records.nodes import NodeInfo
from ...protocol.settings import Settings
from .. import _flytekit
from ..error_file import read_startup_failure, write_error
from ..node_thread import TERMINATED, NodeThread, checkpoint_prefix, link_attempts
from ..settings import in_pod, make_settings, node_name
from ..task_error import error_of
from .import_exits import guarding_exits
from .restarts import StartMark


class ResultGuard:
    """Takes the place of `put_data` on the pod's `FileAccessProvider`, which is also where it is found again."""

    def __init__(self, ctx: FlyteContext, config: Elastic) -> None:
        self._ctx = ctx
        self._put_data = ctx.file_access.put_data
        self._settings = make_settings(config, ctx, os.environ)
        self._node_thread: NodeThread | None = None
        self.error: ElasticError | None = None
        """If this is set, it replaces the error that flytekit has written."""
        self._name = node_name(self._settings)
        self._is_leaving = False
        output_prefix = ctx.user_space_params.output_metadata_prefix
        self._mark: StartMark | None = None
        if self._settings.endpoint:
            _flytekit.check_last_upload()
            self._mark = StartMark(output_prefix, self._name)
        self._restarts = self._mark.restarts if self._mark else 0
        self._crash_loop = failure_policy.crash_loop(self._name, self._restarts, self._settings)
        _flytekit.wait_out_outages(ctx.file_access, self._settings.blob_patience)
        self._checkpoints = checkpoint_prefix(ctx, output_prefix)
        _, previous_checkpoints = _flytekit.checkpoint_paths(ctx.user_space_params)
        if previous_checkpoints:
            # The user's import may end this attempt, so it is linked now. If that fails, the controller tries again.
            with contextlib.suppress(Exception):
                link_attempts(ctx, self._checkpoints)
        if self._settings.endpoint:
            atexit.register(self._refuse_unearned_exit, os.getpid())

    @classmethod
    def of(cls, ctx: FlyteContext, config: Elastic) -> ResultGuard | None:
        """Returns this pod's guard, which the first call sets up with its config. A local run has none."""
        if not in_pod(ctx):
            return None
        if not isinstance(ctx.file_access.put_data, cls):
            ctx.file_access.put_data = cls(ctx, config)
        guard = ctx.file_access.put_data
        if threading.current_thread() is threading.main_thread():
            # Process 1 of a container ignores a signal that has no handler, and the user's own might exit 0.
            signal.signal(signal.SIGTERM, guard._leave)
        if guard._crash_loop:
            raise RetryableError(guard._crash_loop.summary)
        return guard

    def _leave(self, *_: object) -> NoReturn:
        self._is_leaving = True
        if self._mark:
            self._mark.remove()
        sys.exit(TERMINATED)

    def _refuse_unearned_exit(self, pid: int) -> None:
        """If flytekit has gone round the guard, this process is about to exit 0, which would end the job."""
        node = self._node_thread
        is_accounted_for = self._is_leaving or (node and (node.has_result or node.has_given_up))
        if os.getpid() == pid and not is_accounted_for:
            log.error(
                "This pod ends, though the job has no result, so it exits with 1. Unless an error above says why, "
                "flytekit %s has stored one behind the plugin's back, and is not supported.",
                flytekit.__version__,
            )
            os._exit(1)

    def importing(self) -> contextlib.AbstractContextManager[None]:
        """Returns the context in which to import the user's module."""
        return guarding_exits(self._leave)

    def __reduce__(self) -> tuple:
        """A lazy input takes the provider along to the workers, which get its plain method."""
        return getattr, (self._ctx.file_access, "put_data")

    def join(self, settings: Settings, nodes: Sequence[tuple[NodeInfo, Launcher | Failure]]) -> NodeThread:
        """Starts the pod's node. It lives until the process exits, to answer while flytekit converts the outputs."""
        for node, _ in nodes:
            node.pod_id = self._mark.pod_id if self._mark else ""
        self._node_thread = NodeThread(self._ctx, settings, nodes, self._checkpoints, self._restarts)
        atexit.register(self._close, self._node_thread)
        return self._node_thread

    def _close(self, node_thread: NodeThread) -> None:
        node_thread.close(was_told_to_stop=self._is_leaving)
        if self._mark and node_thread.is_over:
            self._mark.remove()
        if self._mark and node_thread.has_result:
            self._mark.forget_pod()

    def __call__(self, local_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Uploads as `put_data` does. In a job of several pods, the folder with the result goes through the node."""
        if str(local_path) != self._ctx.execution_state.engine_dir:
            return self._put_data(local_path, *args, **kwargs)
        folder = Path(local_path)
        error_file = next(folder.glob("error*.pb"), None)
        if self._settings.endpoint and self._node_thread is None:
            self._report_startup_failure(error_file)
        if error_file and self.error:
            write_error(error_file, self.error)
        if self._node_thread is None:
            return self._put_data(local_path, *args, **kwargs)
        files = (file for file in folder.rglob("*") if file.is_file())
        contents = {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
        if not self._node_thread.store(contents):
            # flytekit would go on to upload this pod's deck.
            raise SystemExit(0)
        return None

    def _report_startup_failure(self, error_file: Path | None) -> None:
        """Tells the controller that the task or its inputs did not load. It decides whether that ends the job."""
        assert error_file
        problem = read_startup_failure(error_file, self._name)
        state = self.join(self._settings, [(NodeInfo(self._name, 0), self._crash_loop or problem)]).run()
        if state is None:
            raise SystemExit(0)
        if state.history.cause != problem:
            self.error = error_of(state.history, self._settings)
