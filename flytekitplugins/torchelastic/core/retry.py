"""Waiting out a blob store that is down."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import time
from collections.abc import Callable, Iterator
from typing import Any

import tenacity

from ..errors import BlobStoreError
from .concurrency import Clock
from .log import log
from .text import redact

_LONGEST_PAUSE = 4
_FINAL_ERRORS = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, ValueError, TypeError)
_FINAL_NUMBERS = (errno.EINVAL, errno.ENOSYS, errno.ENOSPC, errno.EDQUOT, errno.EROFS)


def is_refusal(error: BaseException) -> bool:
    """s3fs raises `PermissionError`, gcsfs says "Forbidden", and adlfs has a status."""
    status = getattr(error, "status_code", None)
    lacks_keys = type(error).__name__ == "NoCredentialsError"
    return (
        isinstance(error, PermissionError) or str(error).startswith("Forbidden") or status in (401, 403) or lacks_keys
    )


@contextlib.contextmanager
def remote_call(operation: str, uri: str) -> Iterator[None]:
    """Turns any error that waiting might cure into a `BlobStoreError`."""
    try:
        yield
    except Exception as error:
        is_final = isinstance(error, _FINAL_ERRORS) or getattr(error, "errno", None) in _FINAL_NUMBERS
        if is_final or is_refusal(error) or isinstance(error, BlobStoreError):
            raise
        raise BlobStoreError(redact(f"The blob store failed to {operation} {uri}: {error!r}")) from error


def _policy(seconds: float, clock: Clock, is_urgent: Callable[[], bool]) -> dict[str, Any]:
    deadline = clock.monotonic() + seconds

    def warn(state: Any) -> None:
        if state.attempt_number % 20 == 1:
            log.warning("%s. Trying again for up to %.0f s.", state.outcome.exception(), deadline - clock.monotonic())

    return {
        "retry": tenacity.retry_if_exception_type(BlobStoreError),
        "wait": tenacity.wait_random_exponential(0.25, _LONGEST_PAUSE),
        "stop": lambda _: clock.monotonic() >= deadline or is_urgent(),
        "before_sleep": warn,
        "reraise": True,
    }


def retrying(seconds: float) -> tenacity.Retrying:
    return tenacity.Retrying(**_policy(seconds, time, bool))


def async_retrying(seconds: float, clock: Clock = time, is_urgent: Callable[[], bool] = bool) -> tenacity.AsyncRetrying:
    return tenacity.AsyncRetrying(asyncio.sleep, **_policy(seconds, clock, is_urgent))
