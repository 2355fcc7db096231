"""An error that must fail the round, and was found where it could not be raised."""

from __future__ import annotations

_errors: list[Exception] = []


def note(error: Exception) -> None:
    _errors.append(error)


def raise_if_any() -> None:
    """The rank's next `should_stop`, save or look-up calls it, and so does its end. Catching it once is no way out."""
    if _errors:
        raise _errors[0]
