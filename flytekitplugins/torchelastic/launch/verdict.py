"""The rule that no pod exits 0 until the job has one verdict in the blob store, and how an error is worded there.

The training operator calls a job Succeeded when any pod exits 0. `pyflyte-execute` exits 0 on `IgnoreOutputs` and
after writing an error; only `SystemExit` gets past it.
"""

from __future__ import annotations

import contextlib
import contextvars
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn

from flytekit import FlyteContext
from flytekit.exceptions.user import FlyteUserRuntimeException
from flytekit.extend import IgnoreOutputs

from ..blob import Blobs
from ..errors import ElasticError
from ..log import log
from .ledger import SharedLedger
from .plan import in_job, in_pod
from .signals import Leaving, leaving_on_sigterm

if TYPE_CHECKING:
    from ..task import ElasticTask

OWNER_PATIENCE = 30.0
current_ledger: contextvars.ContextVar[SharedLedger | None] = contextvars.ContextVar("ledger", default=None)


class VerdictIsWritten(IgnoreOutputs):
    def __init__(self) -> None:
        super().__init__("Another pod has written the job's verdict.")


@contextlib.contextmanager
def guarded(task: ElasticTask, ctx: FlyteContext) -> Iterator[None]:
    """Around all that flytekit does before it writes outputs or an error, the upload of output files included."""
    if not in_pod(ctx):
        yield
        return
    with leaving_on_sigterm(), _one_verdict(ctx) if in_job(task, ctx) else contextlib.nullcontext(), _worded():
        yield


@contextlib.contextmanager
def _one_verdict(ctx: FlyteContext) -> Iterator[None]:
    ledger = SharedLedger(Blobs(ctx.file_access), ctx.user_space_params.output_metadata_prefix)
    if _has_verdict(ledger):
        _leave_quietly()
    token = current_ledger.set(ledger)
    try:
        yield
    except Exception as error:
        reason = error.value if isinstance(error, FlyteUserRuntimeException) else error
        if isinstance(reason, VerdictIsWritten):
            raise
        _require_right_to_write(ledger, error)
        if isinstance(reason, IgnoreOutputs):
            ledger.mark_ignored()
        raise
    else:
        _require_right_to_write(ledger, None)
    finally:
        current_ledger.reset(token)


def _require_right_to_write(ledger: SharedLedger, error: Exception | None) -> None:
    if _has_verdict(ledger):
        _leave_quietly()
    with _leaving_if_unreadable():
        if not ledger.has_claimed and not ledger.owner():
            # No job has formed, and whatever stops this pod here stops them all.
            ledger.take_over()
        if ledger.is_owner():
            return
    if not ledger.has_claimed:
        log.error("This pod cannot go on, and leaves the verdict to the others: %s", error)
        raise Leaving
    deadline = time.monotonic() + OWNER_PATIENCE
    while time.monotonic() < deadline:
        time.sleep(0.5)
        if _has_verdict(ledger):
            _leave_quietly()
    log.error("Another pod has taken over the job, so this one leaves.")
    raise Leaving


def _has_verdict(ledger: SharedLedger) -> bool:
    with _leaving_if_unreadable():
        return ledger.has_verdict()


@contextlib.contextmanager
def _leaving_if_unreadable() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.error("The blob store does not answer, so this pod cannot know the job's verdict: %s", error)
        raise Leaving from None


def _leave_quietly() -> NoReturn:
    raise FlyteUserRuntimeException(VerdictIsWritten())


@contextlib.contextmanager
def _worded() -> Iterator[None]:
    """flytekit prints the cause's traceback and then the message. Ours would show our frames, and all text twice."""
    try:
        yield
    except FlyteUserRuntimeException as wrapper:
        if not isinstance(wrapper.value, ElasticError):
            raise
        raise wrapper from RuntimeError("the elastic job failed")
