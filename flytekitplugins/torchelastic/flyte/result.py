"""The rule that no pod exits 0, or writes an error, unless that is the job's one result.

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
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from flyteidl.core.errors_pb2 import ContainerError, ErrorDocument
from flytekit import FlyteContext
from flytekit.extend import IgnoreOutputs

from ..agent.interfaces import Launcher
from ..config import Elastic
from ..controller import failure_policy
from ..core import text
from ..core.records import Failure, History, Kind, NodeInfo
from ..core.settings import Settings
from ..diagnosis import failure
from ..errors import ElasticError, JoinTimeoutError, RetryableError, WorkerError, WorkerLostError
from . import _flytekit
from .node_thread import TERMINATED, NodeThread, checkpoint_prefix, link_attempts
from .restarts import StartMark
from .settings import in_pod, make_settings, node_name


def error_of(history: History, settings: Settings) -> ElasticError:
    cause = history.cause
    kind = {
        Kind.EXCEPTION: WorkerError,
        Kind.EXIT: WorkerError,
        Kind.RECOVERABLE: RetryableError,
        Kind.BAD_SETUP: ElasticError,
        Kind.BAD_NODE: RetryableError,
        Kind.ABSENT: JoinTimeoutError,
    }.get(cause.kind, WorkerLostError)
    return kind(failure.message(history, settings), cause.time or None, cause.code, cause.rank or 0, cause.exit_code)


class ResultGuard:
    """Takes the place of `put_data` on the pod's `FileAccessProvider`, which is also where it is found again."""

    def __init__(self, ctx: FlyteContext, config: Elastic) -> None:
        self._ctx, self._put_data = ctx, ctx.file_access.put_data
        self._settings = make_settings(config, ctx, os.environ)
        self._node_thread: NodeThread | None = None
        self.error: ElasticError | None = None
        self._name = node_name(self._settings)
        self._mark = (
            StartMark(ctx.user_space_params.output_metadata_prefix, self._name) if self._settings.endpoint else None
        )
        self._restarts = self._mark.restarts if self._mark else 0
        self._crash_loop = failure_policy.crash_loop(self._name, self._restarts, self._settings)
        _flytekit.wait_out_outages(ctx.file_access, self._settings.join_timeout)
        self._checkpoints = checkpoint_prefix(ctx, ctx.user_space_params.output_metadata_prefix)
        if _flytekit.checkpoint_paths(ctx.user_space_params)[1]:
            # Before the user's import, which may end the attempt. The controller tries again.
            with contextlib.suppress(Exception):
                link_attempts(ctx, self._checkpoints)

    @classmethod
    def of(cls, ctx: FlyteContext, config: Elastic) -> ResultGuard | None:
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
        if self._mark:
            self._mark.remove()
        sys.exit(TERMINATED)

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        """The user's module may exit while it is imported, as a SIGTERM handler of its own would make it."""
        pid, exit_now = os.getpid(), os._exit
        os._exit = lambda code: exit_now(code or TERMINATED * (os.getpid() == pid))  # type: ignore[assignment]
        # Python writes the number of each signal here, whichever handler takes it.
        signals, wake = os.pipe()
        os.set_blocking(wake, False)
        previous = signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        try:
            yield
        except SystemExit as exit_:
            os.write(wake, b"\0")
            if signal.SIGTERM not in os.read(signals, 2**16):
                raise ElasticError(
                    f"The task's module called sys.exit({exit_.code!r}) while it was imported."
                ) from exit_
            self._leave()
        except IgnoreOutputs as error:
            raise ElasticError("The task's module raised IgnoreOutputs while it was imported.") from error
        finally:
            os._exit = exit_now
            signal.set_wakeup_fd(previous)
            os.close(signals)
            os.close(wake)
            signal.signal(signal.SIGTERM, self._leave)

    def __reduce__(self) -> tuple:
        """A lazy input takes the provider along to the workers, which get its plain method."""
        return getattr, (self._ctx.file_access, "put_data")

    def join(self, settings: Settings, nodes: Sequence[tuple[NodeInfo, Launcher | Failure]]) -> NodeThread:
        """The node lives until the process exits, so its controller answers while flytekit converts the outputs."""
        self._node_thread = NodeThread(self._ctx, settings, nodes, self._checkpoints, self._restarts)
        atexit.register(self._close, self._node_thread)
        return self._node_thread

    def _close(self, node_thread: NodeThread) -> None:
        node_thread.close()
        if self._mark and node_thread.is_over:
            self._mark.remove()

    def __call__(self, local_path: Any, *args: Any, **kwargs: Any) -> Any:
        if str(local_path) == self._ctx.execution_state.engine_dir:
            folder = Path(local_path)
            error_file = next(folder.glob("error*.pb"), None)
            if self._settings.endpoint and self._node_thread is None:
                self._report_startup_failure(error_file)
            if error_file and self.error:
                _write_error(error_file, self.error)
            if self._node_thread:
                files = (each for each in folder.rglob("*") if each.is_file())
                if not self._node_thread.store(
                    {each.relative_to(folder).as_posix(): each.read_bytes() for each in files}
                ):
                    # flytekit would go on to upload this pod's deck.
                    raise SystemExit(0)
                return None
        return self._put_data(local_path, *args, **kwargs)

    def _report_startup_failure(self, error_file: Path | None) -> None:
        """The import or the inputs have failed. Whether that ends the job is for the controller to say."""
        assert error_file
        error = ErrorDocument.FromString(error_file.read_bytes()).error
        trace, _, message = text.redact(error.message).rpartition("\nMessage:\n")
        problem = Failure(
            Kind.BAD_NODE if error.kind == ContainerError.RECOVERABLE else Kind.BAD_SETUP,
            text.clip([f"{self._name}: {' '.join(message.split())}"], 1)[0],
            node=self._name,
            detail="\n".join(text.clip([line[4:] for line in trace.splitlines()[2:] if line], 20, head=1)),
        )
        state = self.join(self._settings, [(NodeInfo(self._name, 0), self._crash_loop or problem)]).run()
        if state is None:
            raise SystemExit(0)
        if state.history.cause != problem:
            self.error = error_of(state.history, self._settings)


def _write_error(file: Path, error: ElasticError) -> None:
    """flytekit's own wording opens with our frames, and has the message twice."""
    document = ErrorDocument.FromString(file.read_bytes())
    document.error.message, document.error.code = str(error), error.error_code
    is_retryable = isinstance(error, RetryableError)
    document.error.kind = ContainerError.RECOVERABLE if is_retryable else ContainerError.NON_RECOVERABLE
    file.write_bytes(document.SerializeToString())
