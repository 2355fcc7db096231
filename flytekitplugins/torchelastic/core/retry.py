"""Waiting out a blob store that is down."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import inspect
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import tenacity

from ..errors import BlobStoreError
from .log import log
from .text import redact

_T = TypeVar("_T")
_LONGEST_PAUSE = 4
_ATTEMPTS_A_WARNING = 20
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


def _never() -> bool:
    return False


class _Retrying:
    """A class, not a closure, since a lazy input takes its provider's methods along to the workers."""

    def __init__(self, target: Any, seconds: float, now: Callable[[], float], is_urgent: Callable[[], bool]) -> None:
        self._target = target
        self._seconds = seconds
        self._now = now
        self._is_urgent = is_urgent

    def __getattr__(self, name: str) -> _Retrying:
        if name.startswith("_"):
            raise AttributeError(name)
        return _Retrying(getattr(self._target, name), self._seconds, self._now, self._is_urgent)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        deadline = self._now() + self._seconds

        def warn(state: Any) -> None:
            if state.attempt_number % _ATTEMPTS_A_WARNING == 1:
                log.warning("%s. Trying again for up to %.0f s.", state.outcome.exception(), deadline - self._now())

        policy: dict[str, Any] = {
            "retry": tenacity.retry_if_exception_type(BlobStoreError),
            "wait": tenacity.wait_random_exponential(0.25, _LONGEST_PAUSE),
            "stop": lambda _: self._now() >= deadline or self._is_urgent(),
            "before_sleep": warn,
            "reraise": True,
        }
        if inspect.iscoroutinefunction(self._target):
            return tenacity.AsyncRetrying(asyncio.sleep, **policy)(self._target, *args, **kwargs)
        return tenacity.Retrying(**policy)(self._target, *args, **kwargs)


def retrying(
    target: _T, seconds: float, now: Callable[[], float] = time.monotonic, is_urgent: Callable[[], bool] = _never
) -> _T:
    """The same function or object, but each call is made again after a `BlobStoreError`, for up to `seconds`."""
    return cast(_T, _Retrying(target, seconds, now, is_urgent))
